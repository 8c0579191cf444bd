//! The interface of a learning algorithm, and what the built-in ones share.

use super::{Batch, Exploration};
use crate::error::{Result, ensure};
use crate::runtime::{Outputs, Trainer};

/// The first entry of a built-in agent's trainer, which workers run.
pub(super) const ACT: &str = "act";
/// The entry that gives the greedy `actions`, ready for the environment.
pub const PREDICT: &str = "predict";
/// The entry that samples `actions`, ready for the environment.
pub const SAMPLE: &str = "sample";

/// Learns from workers' experience, as [`Ppo`](super::Ppo), [`Sac`](super::Sac) and
/// [`Dqn`](super::Dqn) do.
///
/// The trainer of each of those also has an entry `predict`, which maps observations to the greedy
/// `actions`. That is the one to [export](crate::onnx::save) for other runtimes.
pub trait Agent {
    /// The agent's trainer, whose first entry is the policy that [workers](super::Worker) run. A
    /// job publishes from it and resumes into it, so schedules should follow from its step.
    fn trainer(&mut self) -> &mut Trainer;

    /// The experience that the agent wants next.
    fn request(&self) -> Request;

    /// Learns from one batch of each worker. Returns the last loss, if the optimizer took a step.
    fn learn(&mut self, batches: &[Batch]) -> Result<Option<f32>>;

    /// Figures of the last `learn` that took a step, by name. Losses are means over its steps.
    fn metrics(&self) -> Vec<(&'static str, f32)> {
        Vec::new()
    }
}

/// What workers are asked for.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Request {
    /// The least number of transitions, over all environments.
    pub transitions: usize,
    /// How to choose the actions.
    pub exploration: Exploration,
}

impl Request {
    /// Asks for at least this many transitions, with this kind of exploration.
    pub fn new(transitions: usize, exploration: Exploration) -> Self {
        Self { transitions, exploration }
    }
}

/// Checks all the batches before an agent takes anything from one, so that a refusal changes nothing.
pub(super) fn check_batches(layout: &Batch, batches: &[Batch]) -> Result<()> {
    for batch in batches {
        layout.check_source(batch)?;
        batch.check_finite()?;
        let (count, envs) = (batch.len(), batch.envs);
        ensure!(
            envs > 0 && count.is_multiple_of(envs),
            InvalidArgument,
            "{count} transition(s) are not whole steps of the batch's {envs} `envs`"
        );
    }
    Ok(())
}

/// The means of an entry's outputs, each one number, over the steps of a round.
#[derive(Debug)]
pub(super) struct Means<const N: usize> {
    names: [&'static str; N],
    sums: [f32; N],
    steps: u32,
}

impl<const N: usize> Means<N> {
    pub(super) fn new(names: [&'static str; N]) -> Self {
        Self { names, sums: [0.0; N], steps: 0 }
    }

    pub(super) fn clear(&mut self) {
        *self = Self::new(self.names);
    }

    /// Returns the first output.
    pub(super) fn add(&mut self, outputs: Outputs<'_>) -> Result<f32> {
        for (position, sum) in self.sums.iter_mut().enumerate() {
            *sum += outputs.get(position)?.as_slice::<f32>()?[0];
        }
        self.steps += 1;
        Ok(outputs.get(0)?.as_slice()?[0])
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&'static str, f32)> {
        let means = self.sums.iter().map(|sum| sum / self.steps as f32);
        self.names.into_iter().zip(means).filter(|_| self.steps > 0)
    }
}
