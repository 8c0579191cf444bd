//! Reinforcement learning: environments, workers that act in them, two algorithms, and a [`Job`]
//! that joins a trainer to worker processes.
#![forbid(unsafe_code)]

mod agent;
mod batch;
mod cartpole;
mod dqn;
mod env;
mod job;
mod policy;
mod ppo;
mod recent_returns;
mod replay;
mod taxi;
mod worker;

pub use agent::{Agent, Request};
pub use batch::Batch;
pub use cartpole::CartPole;
pub use dqn::{Dqn, DqnSettings};
pub use env::{Env, Step};
pub use job::{Goal, Job, Process, Progress, stop_on_signals};
pub use policy::Exploration;
pub use ppo::{Ppo, PpoSettings};
pub use replay::Replay;
pub use taxi::Taxi;
pub use worker::{Worker, evaluate};

pub(crate) use job::start_workers_with;
pub(crate) use recent_returns::RecentReturns;
