//! A round's transitions with their advantages, and the minibatches that are cut from them.

use super::graph::VALUE;
use crate::error::Result;
use crate::rollout::normalization::Normalizer;
use crate::rollout::policy::Views;
use crate::rollout::{Batch, Column, Spaces};
use crate::runtime::Trainer;
use crate::tensor::TensorView;

/// Values are computed for this many rows at a time, which bounds the memory that images take.
const VALUE_ROWS: usize = 256;

/// What is estimated for each transition.
#[derive(Debug, Default)]
struct Estimates {
    advantages: Vec<f32>,
    returns: Vec<f32>,
    values: Vec<f32>,
}

#[derive(Debug)]
pub(super) struct Round {
    estimates: Estimates,
    /// The rows to learn from.
    pub(super) valid_rows: Vec<usize>,
    /// The rows whose next observation starts no later row, and their values.
    last_rows: Vec<usize>,
    last_values: Vec<f32>,
    /// Only the lists that the loss reads are filled.
    minibatch: Batch,
    minibatch_estimates: Estimates,
}

impl Round {
    pub(super) fn new(spaces: &Spaces) -> Self {
        Self {
            estimates: Estimates::default(),
            valid_rows: Vec::new(),
            last_rows: Vec::new(),
            last_values: Vec::new(),
            minibatch: Batch::new(spaces),
            minibatch_estimates: Estimates::default(),
        }
    }

    pub(super) fn clear(&mut self) {
        self.estimates.values.clear();
        self.valid_rows.clear();
    }

    /// Adds a batch's rows, with their generalised advantage estimates.
    pub(super) fn add(
        &mut self,
        trainer: &mut Trainer,
        batch: &Batch,
        normalizer: &Normalizer,
        [discount, lambda]: [f32; 2],
    ) -> Result<()> {
        let Estimates { advantages, returns, values } = &mut self.estimates;
        let (start, count, scratch) = (values.len(), batch.len(), &mut self.minibatch.observations);
        self.valid_rows.extend((0..count).filter(|&row| batch.valid[row]).map(|row| start + row));
        self.last_rows.clear();
        self.last_rows.extend(0..count);
        append_values(trainer, &batch.observations, &self.last_rows, scratch, values)?;
        // A truncated episode would have gone on, so only a terminated one has no next value.
        let is_last = |row: usize| batch.truncated[row] || row + batch.envs >= count;
        self.last_rows.retain(|&row| is_last(row) && !batch.terminated[row]);
        self.last_values.clear();
        self.last_values.reserve(count);
        append_values(
            trainer,
            &batch.next_observations,
            &self.last_rows,
            scratch,
            &mut self.last_values,
        )?;

        advantages.resize(start + count, 0.0);
        returns.resize(start + count, 0.0);
        for row in (0..count).rev() {
            let (at, next) = (start + row, start + row + batch.envs);
            let ahead = match (batch.terminated[row], is_last(row)) {
                (true, _) => 0.0,
                (false, true) => self.last_values.pop().unwrap_or_default(),
                (false, false) => values[next] + lambda * advantages[next],
            };
            advantages[at] = normalizer.reward(batch.rewards[row]) + discount * ahead - values[at];
            returns[at] = values[at] + advantages[at];
        }
        Ok(())
    }

    /// The share of the returns' variance that the values explain.
    pub(super) fn explained_variance(&self) -> f32 {
        let variance = |list: &[f32]| moments(self.valid_rows.iter().map(|&row| list[row])).1;
        1.0 - variance(&self.estimates.advantages) / variance(&self.estimates.returns)
    }

    /// Gathers some of the valid rows, as the first inputs of the training entry. `all` has the
    /// added batches, one after the other.
    pub(super) fn minibatch(
        &mut self,
        all: &Batch,
        chosen: std::ops::Range<usize>,
        normalizes: bool,
    ) -> Result<Views<'_>> {
        let (rows, own) = (&self.valid_rows[chosen], &mut self.minibatch_estimates);
        let Batch { observations, actions, log_probs, .. } = &mut self.minibatch;
        observations.iter_mut().zip(&all.observations).for_each(|(to, from)| to.gather(from, rows));
        actions.gather(&all.actions, rows);
        let lists = [
            (log_probs, &all.log_probs),
            (&mut own.advantages, &self.estimates.advantages),
            (&mut own.returns, &self.estimates.returns),
            (&mut own.values, &self.estimates.values),
        ];
        let lists = lists.map(|(to, from)| {
            to.clear();
            to.extend(rows.iter().map(|&row| from[row]));
            to
        });
        if normalizes && rows.len() > 1 {
            let (mean, variance) = moments(lists[1].iter().copied());
            let scale = (variance.sqrt() + 1e-8).recip();
            lists[1].iter_mut().for_each(|advantage| *advantage = (*advantage - mean) * scale);
        }
        let mut inputs = Views::from_iter(observations.iter().chain([&*actions]).map(Column::view));
        for list in lists {
            inputs.push(TensorView::new(list, &[rows.len()])?);
        }
        Ok(inputs)
    }
}

/// The mean and the unbiased variance.
fn moments(values: impl ExactSizeIterator<Item = f32> + Clone) -> (f32, f32) {
    let (count, values) = (values.len() as f64, values.map(f64::from));
    let mean = values.clone().sum::<f64>() / count;
    (mean as f32, (values.map(|x| (x - mean) * (x - mean)).sum::<f64>() / (count - 1.0)) as f32)
}

fn append_values(
    trainer: &mut Trainer,
    observations: &[Column],
    rows: &[usize],
    scratch: &mut [Column],
    values: &mut Vec<f32>,
) -> Result<()> {
    for rows in rows.chunks(VALUE_ROWS) {
        scratch.iter_mut().zip(observations).for_each(|(to, from)| to.gather(from, rows));
        let inputs = Views::from_iter(scratch.iter().map(Column::view));
        values.extend(trainer.run(VALUE, &inputs)?.get(0)?.as_slice::<f32>()?);
    }
    Ok(())
}
