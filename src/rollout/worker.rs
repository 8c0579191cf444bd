//! A policy acting in a batch of environments.

use super::agent::check_fraction;
use super::policy::{Policy, first};
use super::{Batch, Env, Exploration};
use crate::error::Result;
use crate::graph::mix;
use crate::runtime::{Model, Version};
use std::fmt;

/// Steps a vector of environments with one run of the policy for all, and resets each when its
/// episode ends. It always acts on the model's live weights, so a restore takes effect by itself.
///
/// The policy is the model's first entry. It takes observations, `[environments, ..]`, and its
/// first output is actions or a score for each choice. A recurrent one has its
/// [state](crate::Graph::with_state) reset with each episode.
///
/// ```
/// use steadygraph::rollout::{Batch, CartPole, Exploration, Worker};
/// use steadygraph::{Model, Options, onnx};
///
/// let model = Model::new(&onnx::load("examples/cartpole/policy.onnx")?, Options::default())?;
/// let mut worker = Worker::new(&model, vec![CartPole::default(); 8], 0)?;
/// let mut batch = Batch::new(&CartPole::default());
/// worker.collect(100, Exploration::Greedy, &mut batch)?;
/// assert_eq!(batch.len(), 800);
/// # Ok::<(), steadygraph::Error>(())
/// ```
pub struct Worker<E: Env> {
    policy: Policy,
    envs: Vec<E>,
    observations: Vec<E::Observation>,
    /// The return so far of each environment's episode.
    returns: Vec<f32>,
    seed: u64,
    episodes: u64,
}

impl<E: Env> Worker<E> {
    /// Starts an episode in each environment. The seed decides the episodes and the exploration.
    pub fn new(model: &Model, mut envs: Vec<E>, seed: u64) -> Result<Self> {
        let (policy, observations) =
            (Policy::new(model, first(&envs)?, seed)?, reset_all(&mut envs, seed)?);
        Ok(Self {
            policy,
            observations,
            returns: vec![0.0; envs.len()],
            seed,
            episodes: envs.len() as u64,
            envs,
        })
    }

    /// Fills `batch` with the next `steps` steps of every environment, each tagged with the version
    /// that took it. Returns the last of those versions or, for no steps, the live one.
    pub fn collect(
        &mut self,
        steps: usize,
        exploration: Exploration,
        batch: &mut Batch<E>,
    ) -> Result<Version> {
        let (count, all_len) = (self.envs.len(), self.observations.len());
        let (obs_len, act_len, mut last) = (all_len / count, self.envs[0].action_length(), None);
        if let Exploration::Epsilon(epsilon) = exploration {
            check_fraction("epsilon", epsilon)?;
        }
        batch.check_shape(self.envs[0].observation_shape(), act_len)?;
        batch.resize(steps.saturating_mul(count))?;
        batch.episode_returns.clear();
        batch.episode_returns.reserve(steps * count);
        batch.envs = count;
        for first in (0..steps * count).step_by(count) {
            batch.observations[first * obs_len..][..all_len].copy_from_slice(&self.observations);
            let (actions, log_probs) = (
                &mut batch.actions[first * act_len..][..count * act_len],
                &mut batch.log_probs[first..][..count],
            );
            let version =
                self.policy.act::<E>(&self.observations, exploration, actions, log_probs)?;
            last = Some(version);
            batch.versions[first..][..count]
                .fill(version.step().unwrap_or(version.sequence()).cast_signed());
            for (index, env) in self.envs.iter_mut().enumerate() {
                let (at, observation) =
                    (first + index, &mut self.observations[index * obs_len..][..obs_len]);
                let step = env.step(&actions[index * act_len..][..act_len], observation)?;
                batch.next_observations[at * obs_len..][..obs_len].copy_from_slice(observation);
                (batch.rewards[at], batch.terminated[at], batch.truncated[at]) =
                    (step.reward, step.terminated, step.truncated);
                self.returns[index] += step.reward;
                if step.terminated || step.truncated {
                    batch.episode_returns.push(std::mem::take(&mut self.returns[index]));
                    env.reset(mix(self.seed, self.episodes), observation)?;
                    self.episodes += 1;
                    self.policy.forget(index)?;
                }
            }
        }
        Ok(last.unwrap_or_else(|| self.policy.live_version()))
    }
}

impl<E: Env> fmt::Debug for Worker<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("envs", &self.envs.len()).finish_non_exhaustive()
    }
}

/// Starts an episode in each environment, and returns the first observations.
fn reset_all<E: Env>(envs: &mut [E], seed: u64) -> Result<Vec<E::Observation>> {
    let obs_len = envs.first().map_or(0, |env| env.observation_shape().iter().product());
    let mut observations = vec![Default::default(); envs.len() * obs_len];
    for (index, env) in envs.iter_mut().enumerate() {
        env.reset(mix(seed, index as u64), &mut observations[index * obs_len..][..obs_len])?;
    }
    Ok(observations)
}

/// The mean return of one greedy episode in each environment. The seed decides the episodes.
pub fn evaluate<E: Env>(model: &Model, envs: &mut [E], seed: u64) -> Result<f64> {
    Ok(evaluate_while(model, envs, seed, || Ok(true))?.unwrap_or(f64::NAN))
}

/// Asks `keep_going` before each step, and returns `None` if that says no.
pub(super) fn evaluate_while<E: Env>(
    model: &Model,
    envs: &mut [E],
    seed: u64,
    mut keep_going: impl FnMut() -> Result<bool>,
) -> Result<Option<f64>> {
    let mut policy = Policy::new(model, first(envs)?, seed)?;
    let (count, act_len, mut observations) =
        (envs.len(), envs[0].action_length(), reset_all(envs, seed)?);
    let (obs_len, mut total) = (observations.len() / count, 0.0);
    let (mut actions, mut log_probs) =
        (vec![Default::default(); count * act_len], vec![0.0; count]);
    // The environment behind each row of the batch, while its episode lasts.
    let mut rows: Vec<Option<usize>> = (0..count).map(Some).collect();
    while rows.iter().any(Option::is_some) {
        if !keep_going()? {
            return Ok(None);
        }
        let count = rows.len();
        policy.act::<E>(
            &observations[..count * obs_len],
            Exploration::Greedy,
            &mut actions[..count * act_len],
            &mut log_probs[..count],
        )?;
        for row in (0..count).rev() {
            let Some(env) = rows[row] else { continue };
            let step = envs[env].step(
                &actions[row * act_len..][..act_len],
                &mut observations[row * obs_len..][..obs_len],
            )?;
            total += f64::from(step.reward);
            if step.terminated || step.truncated {
                rows[row] = None;
                // The last row takes its place, unless the policy keeps state for each row.
                if !policy.is_recurrent() {
                    rows.swap_remove(row);
                    let last = rows.len() * obs_len;
                    observations.copy_within(last..last + obs_len, row * obs_len);
                }
            }
        }
    }
    Ok(Some(total / count as f64))
}
