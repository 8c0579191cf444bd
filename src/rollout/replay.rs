//! A replay buffer.

use super::{Batch, Env};
use crate::error::{Result, ensure};

/// A replay buffer that keeps the newest transitions. It allocates all its memory at the start.
#[derive(Debug)]
pub struct Replay<E: Env> {
    stored: Batch<E>,
    added: usize,
    rng: fastrand::Rng,
}

impl<E: Env> Replay<E> {
    /// An empty buffer for environments like this one. The seed decides what is sampled.
    pub fn new(env: &E, capacity: usize, seed: u64) -> Result<Self> {
        let mut stored = Batch::new(env);
        ensure!(capacity > 0, InvalidArgument, "a replay buffer needs room for a transition");
        stored.resize(capacity).map_err(|cause| cause.context("the replay buffer"))?;
        Ok(Self { stored, added: 0, rng: fastrand::Rng::with_seed(seed) })
    }

    /// The number of transitions that it holds.
    pub fn len(&self) -> usize {
        self.added.min(self.stored.len())
    }

    /// Whether the buffer has no transitions.
    pub fn is_empty(&self) -> bool {
        self.added == 0
    }

    /// Adds transitions, which replace the oldest once the buffer is full.
    pub fn add(&mut self, batch: &Batch<E>) -> Result<()> {
        self.stored.check_source(batch)?;
        let mut done = 0;
        while done < batch.len() {
            let to = self.added % self.stored.len();
            let count = (batch.len() - done).min(self.stored.len() - to);
            self.stored.copy(to, batch, done..done + count);
            (done, self.added) = (done + count, self.added + count);
        }
        Ok(())
    }

    /// Fills `batch` with a uniform sample, with replacement. An empty buffer gives an empty batch.
    pub fn sample(&mut self, count: usize, batch: &mut Batch<E>) -> Result<()> {
        let (held, count) = (self.len(), if self.is_empty() { 0 } else { count });
        batch.select(&self.stored, (0..count).map(|_| self.rng.usize(..held)))
    }
}
