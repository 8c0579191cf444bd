//! Layers, losses and optimizers, with PyTorch's names, layouts and initial weights, so that
//! checkpoints pass both ways.
//!
//! A layer makes its variables once, and its `forward` may be called in any number of entries.
//! Activations and pools have no variables, and are methods of [`GraphBuilder`]. For a whole
//! example see [`Trainer`](crate::Trainer).
#![forbid(unsafe_code)]

mod attention;
mod checks;
mod layers;
mod losses;
mod network;
mod norms;
mod optimizer;
mod recurrent;
mod resnet;
mod training;

pub use attention::MultiheadAttention;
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

use crate::error::Result;
use crate::graph::{GraphBuilder, Value, mix, uniform};
use crate::tensor::{DType, Tensor};
use std::f32::consts::TAU;

/// Whether dropout drops and batch norm uses the batch's statistics, as after `train()` and not
/// after `eval()` in PyTorch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// For acting and evaluating.
    Eval,
    /// For a training entry.
    Train,
}

#[derive(Clone, Copy)]
enum Init {
    Constant(f32),
    /// Uniform between minus and plus this bound.
    Uniform(f32),
    /// Normal around 0, with this standard deviation.
    Normal(f32),
}

impl Init {
    /// PyTorch's default for weights and biases alike.
    fn for_fan_in(inputs: usize) -> Self {
        Self::Uniform((inputs.max(1) as f32).sqrt().recip())
    }
}

fn qualified_name(layer: &str, part: &str) -> String {
    if layer.is_empty() { part.into() } else { format!("{layer}.{part}") }
}

/// Makes the variable `layer.part`. Its values depend on the seed and that name, and not on the
/// layers made before.
#[track_caller]
fn parameter(
    g: &mut GraphBuilder,
    layer: &str,
    part: &str,
    shape: &[usize],
    init: Init,
) -> Result<Value> {
    let name = qualified_name(layer, part);
    let key = name.bytes().fold(mix(2, g.seed), |key, byte| mix(key, byte.into()));
    let initial = Tensor::filled(DType::F32, shape, |bytes| {
        for (value, at) in bytemuck::cast_slice_mut::<_, f32>(bytes).iter_mut().zip(0..) {
            let (u, v) = (uniform(key, 2 * at), uniform(key, 2 * at + 1));
            *value = match init {
                Init::Constant(value) => value,
                Init::Uniform(bound) => (2.0 * u - 1.0) * bound,
                Init::Normal(std_dev) => {
                    (-2.0 * libm::logf(u)).sqrt() * libm::cosf(TAU * v) * std_dev
                }
            };
        }
        Ok(())
    })?;
    g.variable(&name, initial)
}
