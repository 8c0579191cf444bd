//! Keeps a model on the newest checkpoint of a location.
//!
//! A follower's thread polls again and again, and posts each result to a `StatusBoard`. It is
//! either a `Poller`, which restores for itself, or a member of a `group`, which shares its banks.

mod follower;
#[cfg_attr(not(target_os = "linux"), path = "group/unsupported.rs")]
mod group;
mod logging;
mod options;
mod poller;
mod status;

pub use follower::Follower;
pub use options::FollowOptions;
pub use status::{FollowStatus, FollowUpdate};

pub(crate) use status::Followers;

pub use follower::{StartReason, StartingFollower};

use super::{Model, RestoreReport, Version};
use crate::checkpoint::{Binding, FilesRead, FoundFile, Variables};
use crate::error::{Result, error};
use poller::{LastRestored, PollResult};
use status::StatusBoard;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant, SystemTime};

/// What a follower keeps up to date: a model, or candle's variables.
pub(crate) trait FollowTarget: RestoreTarget {
    fn followers(&self) -> &Followers;

    /// Only a model has banks to share.
    fn as_model(&self) -> Option<&Model> {
        None
    }
}

/// What a poller restores checkpoints into.
pub(crate) trait RestoreTarget: Send + Sync {
    fn variables(&self) -> &Variables;

    fn served(&self) -> ServedWeights;

    fn restore(
        &self,
        found: FoundFile<'_>,
        binding: &Binding,
    ) -> Result<(RestoreReport, FilesRead)>;
}

/// The weights that runs use now, however they came.
#[derive(Clone, Copy, Default)]
pub(crate) struct ServedWeights {
    pub(crate) version: Version,
    /// When their checkpoint was written, or when they were assigned.
    pub(crate) written: Option<SystemTime>,
    pub(crate) restore_time: Option<Duration>,
}

/// How a follower's thread comes by new weights.
trait Polling: Send {
    fn poll(&mut self) -> PollResult;

    /// Returns when the next poll is due, or the follower is closed.
    fn wait(&mut self, board: &StatusBoard);

    /// Forgets what has been restored, so that the next poll restores the newest checkpoint again.
    fn start_over(&mut self);

    fn progress(&mut self) -> &mut Progress;
}

#[derive(Default)]
struct Progress {
    last_restored: LastRestored,
    result: PollResult,
    /// The last restore, until the log and the callback have been told of it.
    unreported: Option<(RestoreReport, ServedWeights)>,
}

/// The last checkpoint that a model took from a shared bank.
#[derive(Clone, Copy)]
struct Taken {
    /// A digest of its path and of the state of its files.
    checkpoint: u64,
    /// A digest of its path alone.
    path: u64,
    /// The id of the last restorer that has offered it.
    restorer: u64,
    written: Option<SystemTime>,
    version: Version,
}

fn poll_without_panic(
    poll: impl FnOnce() -> PollResult,
    former: impl FnOnce() -> PollResult,
) -> PollResult {
    catch_unwind(AssertUnwindSafe(poll)).unwrap_or_else(|_| {
        let last_error = Some(error!(Unsupported, "following has panicked; please report this"));
        let mut result = PollResult { last_error, ..former() };
        result.note_staleness(Instant::now());
        result
    })
}

impl Model {
    /// Whether this system and the model's device allow [shared](FollowOptions::shared) banks.
    pub(crate) fn can_share(&self) -> bool {
        group::check_shareable(self).is_ok()
    }
}
