//! Reinforcement learning: environments, workers that act in them, three algorithms, and a [`Job`]
//! that joins a trainer to worker processes.
#![forbid(unsafe_code)]

mod agent;
mod batch;
mod cartpole;
mod collector;
mod column;
mod dqn;
mod env;
#[doc(hidden)]
mod folder;
mod job;
mod networks;
mod normalization;
mod observing;
mod off_policy;
mod policy;
#[doc(hidden)]
mod pool;
mod ppo;
mod recent_returns;
mod replay;
mod sac;
mod settings;
mod spaces;
mod taxi;
mod worker;

pub use agent::{Agent, Request};
pub use batch::Batch;
pub use cartpole::CartPole;
pub use column::Column;
pub use dqn::{Dqn, DqnSettings};
pub use env::{Env, Step};
pub use job::{Goal, Job, Process, Progress, stop_on_signals};
pub use networks::Networks;
pub use normalization::Normalization;
pub use policy::Exploration;
pub use ppo::{Ppo, PpoSettings};
pub use replay::Replay;
pub use sac::{Sac, SacSettings};
pub use spaces::{ActionSpace, ObservationSpace, Spaces};
pub use taxi::Taxi;
pub use worker::{Worker, evaluate};

use env::VectorEnv;
pub(crate) use job::start_workers_with;
pub(crate) use recent_returns::RecentReturns;

/// What the Python package's agents are made of. It is public only for the binding.
#[doc(hidden)]
pub mod parts {
    pub use super::agent::{PREDICT, SAMPLE};
    pub use super::batch::first_unusable;
    pub use super::collector::Collector;
    pub use super::env::{ObservationRow, VectorEnv};
    pub use super::folder::AgentFolder;
    pub use super::off_policy::Experience;
    pub use super::pool::{Assignment, PoolSettings, PoolWithWeights, RestoringWorker, serve};
    pub use crate::rundir::EventFile;
}
