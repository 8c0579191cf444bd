//! Running statistics of observations and rewards. They are variables, so they are published with
//! the weights, and a worker never pairs a network with another version's statistics.

use super::observing::{batch_input, floats_input};
use super::policy::Views;
use super::settings::check_non_negative;
use super::{Batch, Column, ObservationSpace, Spaces};
use crate::error::Result;
use crate::graph::{GraphBuilder, Updates, Value};
use crate::nn::{Init, parameter};
use crate::runtime::Trainer;
use crate::tensor::{DType, TensorView};

const OBSERVE: &str = "observe";
const REWARD_SCALE: &str = "reward_scale";
const EPSILON: f64 = 1e-8;

/// What an agent normalises, as Stable-Baselines3's `VecNormalize` does. By default it is nothing.
///
/// The statistics take in each batch just before the agent learns from it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Normalization {
    /// Standardises the parts of an observation that are floats, and clips them to ± this. Their
    /// statistics are the variables under `obs_rms`.
    pub observations: Option<f32>,
    /// Divides rewards by the standard deviation of the discounted return, and clips them to ±
    /// this. Its statistics are under `ret_rms`.
    pub rewards: Option<f32>,
}

#[derive(Clone, Copy)]
struct Moments {
    mean: Value,
    variance: Value,
    count: Value,
}

impl Moments {
    fn new(g: &mut GraphBuilder, name: &str, shape: &[usize]) -> Result<Self> {
        let moments = Self {
            mean: parameter(g, name, "mean", shape, Init::Constant(0.0))?,
            variance: parameter(g, name, "var", shape, Init::Constant(1.0))?,
            count: parameter(g, name, "count", &[], Init::Constant(1e-4))?,
        };
        for variable in [moments.mean, moments.variance, moments.count] {
            g.naming.untrained.insert(g.variable_name(variable)?);
        }
        Ok(moments)
    }

    /// Merges the moments of a batch into these, by Chan's formula.
    fn update(&self, g: &mut GraphBuilder, batch: Value, subject: &str) -> Result<Updates> {
        let rows = g.float_size("batch".into())?;
        let count = g.expr(self.count + rows)?;
        let (share, own_mean) = (g.div(rows, count)?, g.mean(batch, &[0])?);
        let (shift, kept) = (g.sub(own_mean, self.mean)?, g.div(self.count, count)?);
        let own_variance = (batch - own_mean).square().mean(&[0]);
        let mean = g.expr(self.mean + shift * share)?;
        let variance =
            g.expr(self.variance * kept + (own_variance + shift.square() * kept) * share)?;
        let deviation = g.sqrt(variance)?;
        Ok(g.require_finite(deviation, &format!("the variance of {subject}"))?
            .and(g.assign_together(&[(self.mean, mean), (self.variance, variance)])?)
            .and(g.assign(self.count, count)?))
    }
}

/// The statistics in an agent's graph.
pub(super) struct Statistics {
    settings: Normalization,
    /// For each part of the observation.
    observations: Vec<Option<Moments>>,
    returns: Option<Moments>,
}

impl Statistics {
    pub(super) fn new(
        g: &mut GraphBuilder,
        spaces: &Spaces,
        settings: Normalization,
    ) -> Result<Self> {
        let clips = [settings.observations, settings.rewards].into_iter().flatten();
        { clips }.try_for_each(|clip| check_non_negative("normalization", clip))?;
        let mut observations = Vec::new();
        for (name, space) in &spaces.observations {
            let name = match spaces.observations.len() {
                1 => "obs_rms".into(),
                _ => format!("obs_rms.{name}"),
            };
            observations.push(match (space, settings.observations) {
                (ObservationSpace::Array(DType::F32, shape), Some(_)) => {
                    Some(Moments::new(g, &name, shape)?)
                }
                _ => None,
            });
        }
        let returns = settings.rewards.map(|_| Moments::new(g, "ret_rms", &[])).transpose()?;
        Ok(Self { settings, observations, returns })
    }

    pub(super) fn normalize(&self, g: &mut GraphBuilder, part: usize, x: Value) -> Result<Value> {
        let Some((it, clip)) = self.observations[part].zip(self.settings.observations) else {
            return Ok(x);
        };
        g.expr(((x - it.mean) / (it.variance + EPSILON).sqrt()).clamp(-clip, clip))
    }

    /// Adds the entries that keep the statistics, and gives what runs them.
    pub(super) fn finish(
        self,
        g: &mut GraphBuilder,
        spaces: &Spaces,
        discount: f32,
    ) -> Result<Normalizer> {
        let (mut inputs, mut updates) = (Vec::new(), Updates::default());
        for ((name, space), moments) in spaces.observations.iter().zip(&self.observations) {
            let Some(moments) = moments else { continue };
            let batch = batch_input(g, name, space.layout())?;
            updates = updates.and(moments.update(g, batch, &format!("`{name}`"))?);
            inputs.push(batch);
        }
        if let Some(moments) = self.returns {
            let batch = floats_input(g, "returns")?;
            updates = updates.and(moments.update(g, batch, "the returns")?);
            inputs.push(batch);
            let scale = g.expr(1.0 / (moments.variance + EPSILON).sqrt())?;
            g.entry(REWARD_SCALE, &[], &[("scale", scale)])?;
        }
        if !inputs.is_empty() {
            g.training_entry(OBSERVE, &inputs, &[], updates)?;
        }
        let columns = Batch::new(spaces).observations.into_iter().enumerate();
        Ok(Normalizer {
            parts: columns.filter(|(part, _)| self.observations[*part].is_some()).collect(),
            reward_clip: self.settings.rewards,
            reward_scale: 1.0,
            discount,
            running_returns: Vec::new(),
            returns: Vec::new(),
            valid_rows: Vec::new(),
        })
    }
}

/// Feeds the statistics, and scales rewards by them.
#[derive(Debug)]
pub(super) struct Normalizer {
    /// The position of each part that is normalised, with room for its valid rows.
    parts: Vec<(usize, Column)>,
    reward_clip: Option<f32>,
    reward_scale: f32,
    discount: f32,
    /// The discounted return so far in each environment, over all workers.
    running_returns: Vec<f32>,
    returns: Vec<f32>,
    valid_rows: Vec<usize>,
}

impl Normalizer {
    /// Takes in one batch of each worker. They have passed their checks.
    pub(super) fn observe(&mut self, trainer: &mut Trainer, batches: &[Batch]) -> Result<()> {
        if self.parts.is_empty() && self.reward_clip.is_none() {
            return Ok(());
        }
        self.running_returns.resize(batches.iter().map(|batch| batch.envs).sum(), 0.0);
        let mut first_env = 0;
        for batch in batches {
            self.valid_rows.clear();
            self.valid_rows.extend((0..batch.len()).filter(|&row| batch.valid[row]));
            self.returns.clear();
            for &row in &self.valid_rows {
                let running = &mut self.running_returns[first_env + row % batch.envs];
                *running = *running * self.discount + batch.rewards[row];
                self.returns.push(*running);
                if batch.terminated[row] || batch.truncated[row] {
                    *running = 0.0;
                }
            }
            first_env += batch.envs;
            for (part, column) in &mut self.parts {
                column.gather(&batch.observations[*part], &self.valid_rows);
            }
            let mut inputs = Views::from_iter(self.parts.iter().map(|part| part.1.view()));
            if self.reward_clip.is_some() {
                inputs.push(TensorView::new(&self.returns, &[self.returns.len()])?);
            }
            if !self.valid_rows.is_empty() {
                trainer.run(OBSERVE, &inputs)?;
            }
        }
        if self.reward_clip.is_some() {
            self.reward_scale = trainer.run(REWARD_SCALE, &[])?.get(0)?.as_slice()?[0];
        }
        Ok(())
    }

    #[inline]
    pub(super) fn reward(&self, reward: f32) -> f32 {
        self.reward_clip.map_or(reward, |clip| (reward * self.reward_scale).clamp(-clip, clip))
    }
}
