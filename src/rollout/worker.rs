//! A policy acting in a batch of environments.

use super::agent::check_share;
use super::policy::{Policy, first};
use super::{Batch, Env, Exploration};
use crate::error::Result;
use crate::graph::mix;
use crate::runtime::{Model, Version};
use std::fmt;

/// Steps environments together, one run of the policy for all, and starts each again when its
/// episode ends. It always acts on the model's live weights, so it needs no word of a restore.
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
    /// Of the episodes under way.
    returns: Vec<f32>,
    seed: u64,
    episodes: u64,
}

impl<E: Env> Worker<E> {
    /// Starts an episode in each environment. The seed decides the episodes and the exploring.
    pub fn new(model: &Model, mut envs: Vec<E>, seed: u64) -> Result<Self> {
        let (policy, observations) =
            (Policy::new(model, first(&envs)?, seed)?, start(&mut envs, seed)?);
        Ok(Self {
            policy,
            observations,
            returns: vec![0.0; envs.len()],
            seed,
            episodes: envs.len() as u64,
            envs,
        })
    }

    /// Makes `batch` the next `steps` steps of every environment, each tagged with the version that
    /// took it. Gives the last of those versions or, for no steps, the live one.
    pub fn collect(
        &mut self,
        steps: usize,
        exploration: Exploration,
        batch: &mut Batch<E>,
    ) -> Result<Version> {
        let (count, all) = (self.envs.len(), self.observations.len());
        let (width, length, mut last) = (all / count, self.envs[0].action_length(), None);
        if let Exploration::Epsilon(chance) = exploration {
            check_share("epsilon", chance)?;
        }
        batch.check_shape(self.envs[0].observation_shape(), length)?;
        batch.resize(steps.saturating_mul(count))?;
        batch.episode_returns.clear();
        batch.episode_returns.reserve(steps * count);
        batch.envs = count;
        for first in (0..steps * count).step_by(count) {
            batch.observations[first * width..][..all].copy_from_slice(&self.observations);
            let (actions, log_probs) = (
                &mut batch.actions[first * length..][..count * length],
                &mut batch.log_probs[first..][..count],
            );
            let version =
                self.policy.act::<E>(&self.observations, exploration, actions, log_probs)?;
            last = Some(version);
            batch.versions[first..][..count]
                .fill(version.step().unwrap_or(version.sequence()).cast_signed());
            for (index, env) in self.envs.iter_mut().enumerate() {
                let (at, observation) =
                    (first + index, &mut self.observations[index * width..][..width]);
                let step = env.step(&actions[index * length..][..length], observation)?;
                batch.next_observations[at * width..][..width].copy_from_slice(observation);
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

/// The first observations of a new episode in each environment.
fn start<E: Env>(envs: &mut [E], seed: u64) -> Result<Vec<E::Observation>> {
    let width = envs.first().map_or(0, |env| env.observation_shape().iter().product());
    let mut observations = vec![Default::default(); envs.len() * width];
    for (index, env) in envs.iter_mut().enumerate() {
        env.reset(mix(seed, index as u64), &mut observations[index * width..][..width])?;
    }
    Ok(observations)
}

/// The mean return of one greedy episode in each environment. The seed decides the episodes.
pub fn evaluate<E: Env>(model: &Model, envs: &mut [E], seed: u64) -> Result<f64> {
    Ok(evaluate_while(model, envs, seed, || Ok(true))?.unwrap_or(f64::NAN))
}

/// Asks before each step whether to go on, and gives nothing if not.
pub(super) fn evaluate_while<E: Env>(
    model: &Model,
    envs: &mut [E],
    seed: u64,
    mut goes_on: impl FnMut() -> Result<bool>,
) -> Result<Option<f64>> {
    let mut policy = Policy::new(model, first(envs)?, seed)?;
    let (count, length, mut observations) =
        (envs.len(), envs[0].action_length(), start(envs, seed)?);
    let (width, mut total) = (observations.len() / count, 0.0);
    let (mut actions, mut unused) = (vec![Default::default(); count * length], vec![0.0; count]);
    // The environment behind each row of the batch, while its episode lasts.
    let mut rows: Vec<Option<usize>> = (0..count).map(Some).collect();
    while rows.iter().any(Option::is_some) {
        if !goes_on()? {
            return Ok(None);
        }
        let count = rows.len();
        policy.act::<E>(
            &observations[..count * width],
            Exploration::Greedy,
            &mut actions[..count * length],
            &mut unused[..count],
        )?;
        for row in (0..count).rev() {
            let Some(env) = rows[row] else { continue };
            let step = envs[env].step(
                &actions[row * length..][..length],
                &mut observations[row * width..][..width],
            )?;
            total += f64::from(step.reward);
            if step.terminated || step.truncated {
                rows[row] = None;
                // The last row takes its place, unless the policy remembers its rows.
                if !policy.is_recurrent() {
                    rows.swap_remove(row);
                    observations
                        .copy_within(rows.len() * width..(rows.len() + 1) * width, row * width);
                }
            }
        }
    }
    Ok(Some(total / count as f64))
}
