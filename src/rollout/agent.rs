//! What a learning algorithm has to offer.

use super::{Batch, Env, Exploration};
use crate::error::{Result, ensure, error};
use crate::graph::{Graph, GraphBuilder, Value};
use crate::runtime::Trainer;

/// Learns from workers' experience. [`Dqn`](super::Dqn) and [`Ppo`](super::Ppo) are two.
pub trait Agent<E: Env> {
    /// Its first entry is the policy that [workers](super::Worker) run. A job publishes from it
    /// and resumes into it, so schedules should follow from its step.
    fn trainer(&mut self) -> &mut Trainer;

    /// The experience that it wants next.
    fn request(&self) -> Request;

    /// Learns from one batch of each worker, and gives the last loss if it took a step.
    fn learn(&mut self, batches: &[Batch<E>]) -> Result<Option<f32>>;
}

/// What workers are asked for.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Request {
    /// How many transitions at least, over all environments.
    pub transitions: usize,
    /// How to choose the actions.
    pub exploration: Exploration,
}

impl Request {
    /// At least this many transitions, chosen in this way.
    pub fn new(transitions: usize, exploration: Exploration) -> Self {
        Self { transitions, exploration }
    }
}

/// An input like the network's own, for a batch of any size.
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

/// Of `[batch, choices]`, the value for each action.
pub(super) fn pick(g: &mut GraphBuilder, values: Value, actions: Value) -> Result<Value> {
    let actions = g.unsqueeze(actions, 1)?;
    let picked = g.gather_elements(values, actions, 1)?;
    g.squeeze(picked, 1)
}

/// Goes from `start` to `end` in `steps`, and stays there.
pub(super) fn ramp([start, end]: [f32; 2], step: u64, steps: u64) -> f32 {
    start + (end - start) * (step as f32 / steps.max(1) as f32).min(1.0)
}

pub(super) fn check_share(name: &str, value: f32) -> Result<()> {
    ensure!((0.0..=1.0).contains(&value), InvalidArgument, "`{name}` must be 0 to 1, not {value}");
    Ok(())
}

/// Settings by name: shares, which are 0 to 1; sizes, which are not negative; and counts.
pub(super) fn check_settings(
    shares: &[(&str, f32)],
    sizes: &[(&str, f32)],
    counts: &[(&str, usize)],
) -> Result<()> {
    shares.iter().try_for_each(|&(name, share)| check_share(name, share))?;
    for &(name, size) in sizes {
        let fits = size >= 0.0 && size.is_finite();
        ensure!(fits, InvalidArgument, "`{name}` must be finite and at least 0, not {size}");
    }
    for &(name, count) in counts {
        ensure!(count > 0, InvalidArgument, "`{name}` must be at least 1");
    }
    Ok(())
}
