//! What the agents that learn from a replay buffer share.

use super::agent::check_batches;
use super::normalization::Normalizer;
use super::observing::{Observed, Observer, batch_input, floats_input};
use super::policy::Views;
use super::{Batch, Column, Replay, Spaces};
use crate::error::Result;
use crate::graph::{GraphBuilder, RESERVED, Value};
use crate::runtime::Trainer;
use crate::tensor::{DType, TensorView};

/// A replay buffer, and the minibatch that was last sampled from it.
#[doc(hidden)]
#[derive(Debug)]
pub struct Experience {
    pub replay: Replay,
    /// Its rewards are normalised, if the agent does that.
    pub minibatch: Batch,
    normalizer: Normalizer,
    warmup: usize,
}

impl Experience {
    pub(super) fn new(
        spaces: &Spaces,
        [capacity, warmup]: [usize; 2],
        preallocates: bool,
        normalizer: Normalizer,
        seed: u64,
    ) -> Result<Self> {
        let mut replay = Replay::on_demand(spaces.clone(), capacity, seed)?;
        replay.reserve(if preallocates { capacity } else { 0 })?;
        Ok(Self { replay, minibatch: Batch::new(spaces), normalizer, warmup })
    }

    pub(super) fn add(&mut self, trainer: &mut Trainer, batches: &[Batch]) -> Result<()> {
        check_batches(&self.minibatch, batches)?;
        self.normalizer.observe(trainer, batches)?;
        batches.iter().try_for_each(|batch| self.replay.add(batch))
    }

    /// Whether enough has been added to learn from. A resumed buffer may have lost some of it.
    pub(super) fn is_warm(&self) -> bool {
        let (replay, warmup) = (&self.replay, self.warmup);
        replay.held().end >= warmup && replay.len() >= warmup.min(replay.capacity()).max(1)
    }

    /// Samples a minibatch, and gives it in the order of [`Transitions::inputs`].
    pub(super) fn sample(&mut self, rows: usize) -> Result<Views<'_>> {
        let Self { replay, minibatch, normalizer, .. } = self;
        replay.sample(rows, minibatch)?;
        minibatch.rewards.iter_mut().for_each(|reward| *reward = normalizer.reward(*reward));
        let mut inputs = Views::from_iter(minibatch.columns().map(Column::view));
        inputs.push(TensorView::new(&minibatch.rewards, &[rows])?);
        inputs.push(TensorView::new(&minibatch.terminated, &[rows])?);
        Ok(inputs)
    }
}

/// A minibatch, as a graph takes it.
pub(super) struct Transitions {
    pub(super) observed: Observed,
    pub(super) next: Observed,
    pub(super) action: Value,
    reward: Value,
    terminated: Value,
}

impl Transitions {
    pub(super) fn new(g: &mut GraphBuilder, spaces: &Spaces, observer: &Observer) -> Result<Self> {
        Ok(Self {
            observed: observer.current(g)?,
            next: observer.next(g)?,
            action: batch_input(g, &format!("{RESERVED}action"), spaces.action.layout())?,
            reward: floats_input(g, "reward")?,
            terminated: batch_input(
                g,
                &format!("{RESERVED}terminated"),
                (DType::Bool, Vec::new()),
            )?,
        })
    }

    /// The inputs of an entry that takes the minibatch and then `more`.
    pub(super) fn inputs(&self, more: &[Value]) -> Vec<Value> {
        let own = [self.action, self.reward, self.terminated];
        [&self.observed.inputs[..], &self.next.inputs, &own, more].concat()
    }

    /// The temporal-difference target. A truncated episode would have gone on, so only a terminated
    /// one has no next value.
    pub(super) fn target(
        &self,
        g: &mut GraphBuilder,
        next_value: Value,
        discount: f32,
    ) -> Result<Value> {
        g.expr(
            self.terminated
                .select(self.reward, self.reward + next_value * discount)
                .stop_gradient(),
        )
    }
}
