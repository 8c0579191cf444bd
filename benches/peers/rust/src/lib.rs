//! What the Rust contestants share: reading a task, and timing it for the harness.
//!
//! Each contestant is a binary in `src/bin`. `benches/peers/run` builds and starts them.

#![forbid(unsafe_code)]

mod serve;
mod task;

pub use serve::{Probe, serve, serve_outputs, serve_reloads};
pub use task::{Case, Job, Layer, Task, Training, Values};
