//! Keeps a model on the newest checkpoint of a location.
//!
//! A follower's thread runs a `Poller` again and again, and posts each result to a `SharedStatus`.

mod follower;
mod logging;
mod options;
mod poller;
mod status;

pub use follower::Follower;
pub use options::FollowOptions;
pub use status::{FollowStatus, FollowUpdate};

pub(crate) use status::Followers;

pub use follower::{StartReason, StartingFollower};

use super::{RestoreReport, Version};
use crate::checkpoint::{Binding, FilesRead, FoundFile, Variables};
use crate::error::Result;
use std::time::{Duration, SystemTime};

/// What a follower restores checkpoints into: a model, or candle's variables.
pub(crate) trait FollowTarget: Send + Sync {
    fn variables(&self) -> &Variables;

    fn served(&self) -> ServedWeights;

    fn followers(&self) -> &Followers;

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
