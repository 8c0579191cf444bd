//! Models, their banks of weights, the sessions that run them, and followers that keep them fresh.
#![forbid(unsafe_code)]

mod bank;
mod engine;
mod estimate;
mod follower;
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
mod tracker;
mod trainer;
mod version;
mod workspace;

pub use estimate::Estimate;
pub use follower::{FollowStatus, FollowUpdate, Follower};
pub use model::Model;
pub use options::{Options, RestorePolicy};
pub use outputs::Outputs;
pub use report::RestoreReport;
pub use session::{OnSwap, Session};
pub use trainer::Trainer;
pub use version::Version;

#[cfg(feature = "cli")]
pub(crate) use profile::TimedKernel;
#[cfg(feature = "candle")]
pub(crate) use tracker::Target;
