//! Models, their banks of weights, the sessions that run them, and followers that keep them fresh.
#![forbid(unsafe_code)]

mod decoding;
#[cfg(feature = "cuda")]
mod device_output;
mod engine;
mod estimate;
mod follow;
mod inputs;
mod model;
mod options;
mod outputs;
mod profile;
mod recompute;
mod report;
mod session;
mod sizes;
mod state;
mod state_age;
mod trainer;
mod trainer_state;
mod version;
mod weights;
mod workspace;

#[cfg(feature = "cuda")]
pub use device_output::DeviceOutput;
pub use estimate::Estimate;
pub use follow::{FollowOptions, FollowStatus, FollowUpdate, Follower};
pub use model::Model;
pub use options::{Options, RestorePolicy, parse_dtype};
pub use outputs::Outputs;
pub use report::RestoreReport;
pub use session::{OnSwap, Session};
pub use trainer::Trainer;
pub use version::Version;

pub(crate) use follow::{FollowTarget, Followers, RestoreTarget, ServedWeights};
pub use follow::{StartReason, StartingFollower};
pub(crate) use profile::TimedKernel;
