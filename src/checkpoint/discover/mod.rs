//! Finding the newest checkpoint of a location.

pub(super) mod candidate;
pub(crate) mod location;
pub(super) mod markers;
pub(super) mod names;
#[cfg(feature = "rollout")]
pub(crate) mod recovery;
mod survey;
