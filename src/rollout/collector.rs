//! The loop between a policy and its environments, which are in Rust or in Python.

use super::policy::{Chooser, Policy};
use super::settings::check_fraction;
use super::{Batch, Column, Exploration, VectorEnv};
use crate::error::Result;
use crate::graph::{Entry, mix};
use crate::runtime::Version;
use crate::tensor::fixed_extents;
use std::iter::zip;

/// Steps environments with one run of a policy for all.
#[doc(hidden)]
pub struct Collector<V> {
    pub envs: V,
    chooser: Chooser,
    /// An empty batch with the environments' own shapes.
    layout: Batch,
    /// A row for each environment.
    observations: Vec<Column>,
    actions: Column,
    /// The return and the length so far of each environment's episode.
    episodes: Vec<(f32, i64)>,
    seed: u64,
    episodes_started: u64,
}

impl<V: VectorEnv> Collector<V> {
    /// For a policy with this entry. Call [`restart`](Self::restart) before the first step.
    pub fn new(envs: V, entry: &Entry, seed: u64) -> Result<Self> {
        let spaces = envs.spaces()?;
        let layout = Batch::new(&spaces);
        let mut observations = layout.observations.clone();
        for (column, input) in observations.iter_mut().zip(entry.inputs()) {
            let wanted = input.shape().get(1..).and_then(fixed_extents);
            wanted.into_iter().for_each(|shape| column.adopt_shape(shape));
        }
        Ok(Self {
            chooser: Chooser::new(spaces.action, entry, seed)?,
            observations,
            actions: layout.actions.clone(),
            episodes: vec![(0.0, 0); envs.count()],
            layout,
            envs,
            seed,
            episodes_started: 0,
        })
    }

    /// Starts a new episode in each environment.
    pub fn restart(&mut self) -> Result<()> {
        let count = self.episodes.len();
        self.observations.iter_mut().for_each(|column| column.resize(count));
        (0..count).try_for_each(|env| self.start_episode(env))
    }

    fn start_episode(&mut self, env: usize) -> Result<()> {
        let seed = mix(self.seed, self.episodes_started);
        (self.episodes[env], self.episodes_started) = ((0.0, 0), self.episodes_started + 1);
        self.envs.reset(env, seed, (&mut self.observations, env))
    }

    /// Fills `batch` with the next `steps` steps of every environment, and resets each when its
    /// episode ends. Returns the version that took the last step.
    pub fn collect(
        &mut self,
        policy: &mut impl Policy,
        steps: usize,
        exploration: Exploration,
        batch: &mut Batch,
    ) -> Result<Option<Version>> {
        if let Exploration::Epsilon(epsilon) = exploration {
            check_fraction("epsilon", epsilon)?;
        }
        let (count, mut last) = (self.episodes.len(), None);
        batch.check_layout(&self.layout)?;
        batch.resize(steps.saturating_mul(count))?;
        batch.episode_returns.clear();
        batch.episode_returns.reserve(steps * count);
        batch.episode_lengths.clear();
        batch.episode_lengths.reserve(steps * count);
        batch.valid.fill(true);
        batch.envs = count;
        for first in (0..steps * count).step_by(count) {
            let chosen = (&mut self.actions, &mut batch.log_probs[first..][..count]);
            let version = self.chooser.act(policy, &self.observations, exploration, chosen)?;
            last = Some(version);
            batch.versions[first..][..count]
                .fill(version.step().unwrap_or(version.sequence()).cast_signed());
            copy_all(&mut batch.observations, first, &self.observations);
            batch.actions.copy(first, &self.actions, 0..count);
            self.chooser.clip(&mut self.actions)?;
            let rows = first..first + count;
            let ends = zip(&mut batch.terminated[rows.clone()], &mut batch.truncated[rows.clone()]);
            let outcomes = zip(&mut batch.rewards[rows], ends).zip(&mut self.episodes);
            for (env, ((reward, (terminated, truncated)), episode)) in outcomes.enumerate() {
                let action = self.actions.bytes(env..env + 1);
                let step = self.envs.step(env, action, (&mut self.observations, env))?;
                (*reward, *terminated, *truncated) = (step.reward, step.terminated, step.truncated);
                *episode = (episode.0 + step.reward, episode.1 + 1);
            }
            copy_all(&mut batch.next_observations, first, &self.observations);
            for (env, at) in (first..first + count).enumerate() {
                if batch.terminated[at] || batch.truncated[at] {
                    batch.episode_returns.push(self.episodes[env].0);
                    batch.episode_lengths.push(self.episodes[env].1);
                    self.start_episode(env)?;
                    policy.forget(env)?;
                }
            }
        }
        Ok(last)
    }

    /// Plays one new episode in each environment, and gives their returns. It asks `keep_going`
    /// before each step, and gives `None` if that says no.
    pub fn play(
        &mut self,
        policy: &mut impl Policy,
        exploration: Exploration,
        mut keep_going: impl FnMut() -> Result<bool>,
    ) -> Result<Option<Vec<f64>>> {
        self.restart()?;
        let (count, is_recurrent) = (self.episodes.len(), !policy.entry().state().is_empty());
        let (mut returns, mut log_probs) = (vec![0.0; count], vec![0.0; count]);
        // The environment behind each row of the batch, while its episode lasts.
        let mut rows: Vec<Option<usize>> = (0..count).map(Some).collect();
        while rows.iter().any(Option::is_some) {
            if !keep_going()? {
                return Ok(None);
            }
            let chosen = (&mut self.actions, &mut log_probs[..rows.len()]);
            self.chooser.act(policy, &self.observations, exploration, chosen)?;
            self.chooser.clip(&mut self.actions)?;
            for row in (0..rows.len()).rev() {
                let Some(env) = rows[row] else { continue };
                let action = self.actions.bytes(row..row + 1);
                let step = self.envs.step(env, action, (&mut self.observations, row))?;
                returns[env] += f64::from(step.reward);
                if step.terminated || step.truncated {
                    rows[row] = None;
                    // The last row takes its place, unless the policy keeps state for each row.
                    if !is_recurrent {
                        rows.swap_remove(row);
                        self.observations.iter_mut().for_each(|column| column.swap_remove(row));
                    }
                }
            }
        }
        Ok(Some(returns))
    }
}

#[inline]
fn copy_all(to: &mut [Column], first: usize, from: &[Column]) {
    to.iter_mut().zip(from).for_each(|(to, from)| to.copy(first, from, 0..from.rows()));
}
