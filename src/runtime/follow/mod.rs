//! Keeping a model on the newest checkpoint of a location.
// The Python binding, which comes with `cli`, starts a follower in two steps.
#![cfg_attr(not(feature = "cli"), allow(unreachable_pub))]

mod board;
mod follower;
mod journal;
mod options;
mod tracker;

pub use board::{FollowStatus, FollowUpdate};
pub use follower::Follower;
pub use options::FollowOptions;

pub(crate) use board::Followers;
pub use follower::{Start, Starting};

use super::{RestoreReport, Version};
use crate::checkpoint::{Binding, Found, Provenance, Variables};
use crate::error::Result;
use std::time::{Duration, SystemTime};

/// What checkpoints are restored into.
pub(crate) trait Target: Send + Sync {
    fn variables(&self) -> &Variables;

    fn served(&self) -> Served;

    fn followers(&self) -> &Followers;

    fn restore(&self, found: Found<'_>, binding: &Binding) -> Result<(RestoreReport, Provenance)>;
}

/// The weights that runs use now, however they came.
#[derive(Clone, Copy, Default)]
pub(crate) struct Served {
    pub(crate) version: Version,
    /// When their checkpoint was written, or when they were assigned.
    pub(crate) written: Option<SystemTime>,
    pub(crate) restore_time: Option<Duration>,
}
