//! `train` for a Gymnasium environment, which the Python package carries out.

use super::report::Report;
use crate::error::{Result, error};
use serde_json::Value;
use std::sync::OnceLock;

/// Takes the command's arguments as JSON, and gives `[text, figures]` as JSON.
pub type GymnasiumTrainer = fn(&str) -> Result<String>;

pub(crate) static GYMNASIUM_TRAINER: OnceLock<GymnasiumTrainer> = OnceLock::new();

#[derive(Clone, Copy, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub(super) enum Algorithm {
    Ppo,
    Sac,
    Dqn,
}

#[derive(clap::Args, serde::Serialize)]
#[command(next_help_heading = "For a Gymnasium environment")]
pub(super) struct GymnasiumArgs {
    /// The algorithm [default: ppo]
    #[arg(long, value_name = "NAME", ignore_case = true)]
    algorithm: Option<Algorithm>,
    /// Stop after this many steps of the environments; schedules span them [default: 1000000]
    #[arg(long, value_name = "N")]
    timesteps: Option<u64>,
    /// A setting of the agent, by Stable-Baselines3's name, such as n_envs=16 or gamma=0.98
    #[arg(long = "set", value_name = "NAME=VALUE")]
    settings: Vec<String>,
}

impl GymnasiumArgs {
    pub(super) fn is_given(&self) -> bool {
        self.algorithm.is_some() || self.timesteps.is_some() || !self.settings.is_empty()
    }
}

pub(super) fn train(env: &str, arguments: &Value) -> Result<Report> {
    let trainer = GYMNASIUM_TRAINER.get().ok_or_else(|| {
        error!(
            Unsupported,
            "`{env}` is not built in, as cartpole and taxi are; for a Gymnasium environment, install \
             the Python package with its `rollout` extra, and run `python -m steadygraph train`"
        )
    })?;
    let (text, figures) = serde_json::from_str(&trainer(&arguments.to_string())?)
        .map_err(|cause| error!(Io, "the training's report is unreadable: {cause}"))?;
    Ok(Report::new(text, figures))
}
