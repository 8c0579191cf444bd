//! Models, their banks of weights, the sessions that run them, and followers that keep them fresh.
#![forbid(unsafe_code)]

mod bank;
mod engine;
mod estimate;
mod follow;
mod loader;
mod model;
mod options;
mod outputs;
#[cfg(feature = "cli")]
mod profile;
mod report;
mod session;
mod sizes;
mod squeeze;
mod state;
mod state_age;
mod trainer;
mod version;
mod workspace;

pub use estimate::Estimate;
pub use follow::{FollowOptions, FollowStatus, FollowUpdate, Follower};
pub use model::Model;
pub use options::{Options, RestorePolicy};
pub use outputs::Outputs;
pub use report::RestoreReport;
pub use session::{OnSwap, Session};
pub use trainer::Trainer;
pub use version::Version;

#[cfg(feature = "candle")]
pub(crate) use follow::{Followers, Served, Target};
#[cfg(any(feature = "candle", feature = "cli"))]
pub use follow::{Start, Starting};
#[cfg(feature = "cli")]
pub(crate) use profile::TimedKernel;
