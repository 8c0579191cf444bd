//! Layers, distributions, losses and optimizers, with PyTorch's names, layouts and initial weights,
//! so that checkpoints pass both ways.
//!
//! A layer makes its variables once, and its `forward` may be called in any number of entries.
//! Activations and pools have no variables, and are methods of [`GraphBuilder`](crate::GraphBuilder). For a whole
//! example see [`Trainer`](crate::Trainer).
#![forbid(unsafe_code)]

mod attention;
mod checks;
mod distributions;
mod init;
mod layers;
mod losses;
mod network;
mod norms;
mod optimizer;
mod recurrent;
mod resnet;
mod training;

pub use attention::MultiheadAttention;
pub use distributions::{Categorical, Distribution, Gaussian, MultiCategorical, SquashedGaussian};
pub use layers::{Conv, Embedding, Linear, dropout};
pub use losses::{cross_entropy, huber, mse};
pub use network::Network;
pub use norms::{BatchNorm, LayerNorm};
pub use optimizer::{Accumulation, Optimizer};
pub use recurrent::{Recurrent, RecurrentShape};
pub use resnet::ResNet;
// These are public only for the Python binding.
#[doc(hidden)]
pub use training::{Loss, TrainingGraph};

pub(crate) use init::{Init, parameter, standard_normal};

use init::qualified_name;

/// Whether dropout drops and batch norm uses the batch's statistics, as after `train()` and not
/// after `eval()` in PyTorch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// For acting and evaluating.
    Eval,
    /// For a training entry.
    Train,
}
