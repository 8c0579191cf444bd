//! The interface of a learning algorithm, and what the built-in ones share.

use super::{Batch, Env, Exploration};
use crate::error::{Result, ensure, error};
use crate::graph::{Graph, GraphBuilder, Value};
use crate::runtime::Trainer;

/// Learns from workers' experience. [`Dqn`](super::Dqn) and [`Ppo`](super::Ppo) are two.
pub trait Agent<E: Env> {
    /// The agent's trainer, whose first entry is the policy that [workers](super::Worker) run. A
    /// job publishes from it and resumes into it, so schedules should follow from its step.
    fn trainer(&mut self) -> &mut Trainer;

    /// The experience that the agent wants next.
    fn request(&self) -> Request;

    /// Learns from one batch of each worker. Returns the last loss, if the optimizer took a step.
    fn learn(&mut self, batches: &[Batch<E>]) -> Result<Option<f32>>;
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

/// Adds an input like the network's own, for a batch of any size.
pub(super) fn observation_input(
    g: &mut GraphBuilder,
    name: &str,
    network: &Graph,
) -> Result<Value> {
    match network.entries()[0].inputs() {
        [input] if !input.shape().is_empty() => {
            g.input(name, input.dtype(), &[&["batch".into()], &input.shape()[1..]].concat())
        }
        inputs => Err(error!(
            InvalidArgument,
            "the network must take one batch of observations, not {inputs:?}"
        )),
    }
}

/// Gathers the value of each row's action from `[batch, actions]`.
pub(super) fn pick(g: &mut GraphBuilder, values: Value, actions: Value) -> Result<Value> {
    g.expr(values.gather_elements(actions.unsqueeze(1), 1).squeeze(1))
}

/// A linear schedule from `start` to `end` over `steps`, which then stays at `end`.
pub(super) fn ramp([start, end]: [f32; 2], step: u64, steps: u64) -> f32 {
    start + (end - start) * (step as f32 / steps.max(1) as f32).min(1.0)
}

pub(super) fn check_fraction(name: &str, value: f32) -> Result<()> {
    ensure!((0.0..=1.0).contains(&value), InvalidArgument, "`{name}` must be 0 to 1, not {value}");
    Ok(())
}

/// Checks named settings: fractions are 0 to 1, and counts are at least 1.
pub(super) fn check_settings(
    fractions: &[(&str, f32)],
    non_negative: &[(&str, f32)],
    counts: &[(&str, usize)],
) -> Result<()> {
    fractions.iter().try_for_each(|&(name, fraction)| check_fraction(name, fraction))?;
    for &(name, size) in non_negative {
        let fits = size >= 0.0 && size.is_finite();
        ensure!(fits, InvalidArgument, "`{name}` must be finite and at least 0, not {size}");
    }
    for &(name, count) in counts {
        ensure!(count > 0, InvalidArgument, "`{name}` must be at least 1");
    }
    Ok(())
}
