//! What the Python binding needs beyond the public interface. It is public only for that to call.

pub use crate::backend::cuda::{ForeignStreams, LocalCaptureMode, wait_for_stream};
pub use crate::fork::hooks::{
    after_fork_in_child, after_fork_in_parent, before_fork, between_forks,
};
pub use crate::interrupt::Interrupt;
pub use crate::memory::host::host_bytes;
pub use crate::onnx::stripped::{load_and_strip, load_bytes_and_strip, load_stripped};
pub use crate::runtime::{DeviceOutput, StartReason, StartingFollower, parse_dtype};

use crate::checkpoint::Stamp;
use crate::memory::SCRIPT_LINE;
use crate::{Graph, Model, Options, Result, Tensor, Version};
use std::collections::BTreeMap;

/// A shape that takes no allocation.
pub type Extents = crate::tensor::Extents;

/// A model whose initial weights count as another model's version.
#[track_caller]
pub fn model_at(
    graph: &Graph,
    options: Options,
    (sequence, step, generation): (u64, Option<u64>, Option<u64>),
) -> Result<Model> {
    let version = Version::new(sequence, Stamp { generation, step });
    Model::on(graph, options.backend()?, options, version)
}

/// [`Model::weights`] with all floats as `f32`, and their version.
#[track_caller]
pub fn widened_weights(model: &Model) -> Result<(BTreeMap<String, Tensor>, Version)> {
    let (weights, version) = model.versioned_weights()?;
    let widened = weights.into_iter().map(|(name, weight)| Ok((name, weight.widened()?)));
    Ok((widened.collect::<Result<_>>()?, version))
}

/// Enters what `work` makes in the ledger under a line of the script.
pub fn on_behalf_of<T>(line: &'static str, work: impl FnOnce() -> T) -> T {
    let former = SCRIPT_LINE.replace(Some(line));
    let made = work();
    SCRIPT_LINE.set(former);
    made
}

/// The error for one of the package's exceptions, whose `kind` is a name.
pub fn error_of_kind(kind: &str, message: String) -> crate::Error {
    let kind = serde_json::from_value(kind.into()).unwrap_or(crate::ErrorKind::Unsupported);
    crate::Error::new(kind, message)
}

/// Runs the command line inside an interpreter. `restart` is the program and arguments that would
/// do the same in a new process.
#[cfg(feature = "cli")]
pub fn command(
    arguments: Vec<std::ffi::OsString>,
    restart: Vec<std::ffi::OsString>,
    train_in_gymnasium: crate::cli::GymnasiumTrainer,
) -> u8 {
    crate::cli::GYMNASIUM_TRAINER.get_or_init(|| train_in_gymnasium);
    crate::rollout::start_workers_with(restart);
    let code = crate::cli::run(arguments);
    // An `ExitCode` does not tell its number.
    (0..=u8::MAX).find(|&number| std::process::ExitCode::from(number) == code).unwrap_or(1)
}
