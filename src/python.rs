//! What the Python binding needs beyond the public interface. It is public only for that to call.

pub use crate::backend::cuda::{LocalCaptureMode, wait_for_stream};
pub use crate::fork::hooks::{
    after_fork_in_child, after_fork_in_parent, before_fork, between_forks,
};
pub use crate::interrupt::Interrupt;
pub use crate::onnx::outline::{fill_outline, load_with_outline};
pub use crate::runtime::{DeviceOutput, Start, Starting};

use crate::checkpoint::Stamp;
use crate::memory::SCRIPT_LINE;
use crate::{
    Error, FollowOptions, FollowUpdate, Follower, Graph, Model, Options, Result, Trainer, Version,
};
use std::path::Path;
use std::time::Duration;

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

/// For a trainer whose graph the binding has built, so that no user has chosen the builder's seed.
pub fn seed_from_system(trainer: &mut Trainer) {
    trainer.seed_from_system();
}

/// The first round of following.
pub fn start_following(
    model: &Model,
    location: &Path,
    options: FollowOptions,
    start: Start<'_>,
) -> Result<Starting> {
    model.start_following(location, options, start)
}

/// Waits until a version like this is being served.
pub fn wait_until(
    follower: &Follower,
    timeout: Duration,
    is_awaited: impl Fn(Version) -> bool,
) -> FollowUpdate {
    follower.wait_until(timeout, is_awaited)
}

/// Says whether the follower has restored a checkpoint.
pub fn wait_for_first(follower: &Follower, timeout: Duration) -> bool {
    follower.wait_for_first(timeout)
}

/// Why nothing was restored in this time.
pub fn timed_out(follower: &Follower, timeout: Duration) -> Error {
    follower.timed_out(timeout)
}

/// Whether the follower has been closed or replaced.
pub fn is_closed(follower: &Follower) -> bool {
    follower.is_closed()
}

/// Ends the following.
pub fn close(follower: &Follower) {
    follower.close();
}

/// Finishes for a publisher that has been closed, unless another has come since.
pub fn finish_closed(folder: &Path, generation: u64) -> Result<()> {
    crate::checkpoint::publish::publisher::finish_closed(folder, generation)
}

/// Enters what `work` makes in the ledger under a line of the script.
pub fn on_behalf_of<T>(line: &'static str, work: impl FnOnce() -> T) -> T {
    let former = SCRIPT_LINE.replace(Some(line));
    let made = work();
    SCRIPT_LINE.set(former);
    made
}

/// Runs the command line inside an interpreter. `restart` is the program and arguments that would
/// do the same in a new process.
#[cfg(feature = "cli")]
pub fn command(arguments: Vec<std::ffi::OsString>, restart: Vec<std::ffi::OsString>) -> u8 {
    crate::rollout::start_workers_with(restart);
    let code = crate::cli::run(arguments);
    // An `ExitCode` does not tell its number.
    (0..=u8::MAX).find(|&number| std::process::ExitCode::from(number) == code).unwrap_or(1)
}

/// All the memory that the machine has.
pub fn host_bytes() -> usize {
    crate::memory::host_bytes()
}

/// Reads a size as `--memory-limit` does.
#[cfg(feature = "cli")]
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    crate::cli::parse_size(text)
}
