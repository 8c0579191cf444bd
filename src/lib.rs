//! A static-graph runtime whose memory stays flat however often its weights are replaced.
//!
//! A graph is built or imported, and then *sealed*: each variable gets one placeholder slot and
//! one assign op, and nothing can add a node any more. A restore only feeds those slots, into a
//! standby bank that is checked whole before it is swapped in.
//!
//! ```
//! # #[cfg(feature = "onnx")] {
//! use steadygraph::{Model, Options, TensorView};
//!
//! let graph = steadygraph::onnx::load("examples/cartpole/policy.onnx")?;
//! let model = Model::new(&graph, Options::default())?;
//! let follower = model.follow("examples/cartpole/checkpoints")?;
//!
//! let mut session = model.session()?;
//! let observation = [0.0f32, 0.1, 0.02, -0.1];
//! let outputs = session.run(&[TensorView::new(&observation, &[1, 4])?])?;
//! let logits: &[f32] = outputs.named("logits")?.as_slice()?;
//! assert_eq!((logits.len(), outputs.version().step()), (2, Some(20224)));
//! # }
//! # Ok::<(), steadygraph::Error>(())
//! ```
//!
//! To build a graph in Rust, see [`GraphBuilder`]. To write the checkpoints that workers follow,
//! see [`Publisher`]. To train, see [`Trainer`] and [`nn`].
//!
//! What is documented here keeps working in later releases. Items that are hidden from these
//! pages serve the command and the Python package, and may change.

// The lower layers do not know who calls them. The build with all callers finds what is unused.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unreachable_pub))]
#![cfg_attr(not(all(feature = "candle", feature = "cli")), allow(unused_imports))]

#[cfg(not(all(unix, target_endian = "little", target_pointer_width = "64")))]
compile_error!("steadygraph needs a 64-bit little-endian Unix");

// Public only for the Python binding, which is released with this crate.
#[cfg(all(feature = "cuda", feature = "onnx"))]
#[doc(hidden)]
#[path = "python.rs"]
pub mod __python;
mod autodiff;
mod backend;
#[cfg(feature = "candle")]
pub mod candle;
pub mod checkpoint;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod compile;
#[cfg(feature = "data")]
pub mod data;
mod device;
mod dot;
mod error;
mod files;
#[cfg(feature = "cli")]
mod fit;
mod fork;
#[cfg(feature = "generate")]
pub mod generate;
mod graph;
mod interrupt;
pub mod memory;
#[cfg(feature = "cli")]
mod monitor;
pub mod nn;
#[cfg(feature = "onnx")]
pub mod onnx;
#[cfg(feature = "rollout")]
pub mod rollout;
#[cfg(feature = "rollout")]
mod rundir;
mod runtime;
mod seed;
mod stored;
mod sync;
mod tensor;
#[cfg(test)]
mod tests;

pub use backend::cpu::InstructionSet;
#[cfg(feature = "cuda")]
pub use backend::cuda::api as cuda;
pub use checkpoint::publish::hold::{hold, release};
pub use checkpoint::{bind::binding::Binding, publish::publisher::Publisher};
pub use device::{Device, Precision};
pub use error::{Error, ErrorKind, Result};
#[cfg(feature = "generate")]
pub use generate::LanguageModel;
pub use graph::{Entry, Expr, Graph, GraphBuilder, State, TensorInfo, Updates, Value, Window};
pub use runtime::{
    Estimate, FollowOptions, FollowStatus, FollowUpdate, Follower, Model, OnSwap, Options, Outputs,
    RestorePolicy, RestoreReport, Session, Trainer, Version,
};
pub use tensor::{DType, Dim, Element, Tensor, TensorView};
