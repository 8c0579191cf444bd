//! A replay buffer.

use super::{Batch, Spaces};
use crate::error::{Result, ensure};
use crate::memory::check_room;
use std::ops::Range;

/// A replay buffer that keeps the newest transitions. It allocates all its memory at the start.
#[derive(Debug)]
pub struct Replay {
    /// A ring, which is shorter than the capacity until the memory for all of it has been taken.
    stored: Batch,
    capacity: usize,
    /// The number of transitions that went into this ring.
    written: usize,
    /// The number that came before those, and were lost when the buffer was read from files.
    skipped: usize,
    rng: fastrand::Rng,
    sampled_rows: Vec<usize>,
}

impl Replay {
    /// An empty buffer for an environment, or for [`Spaces`]. The seed decides what is sampled.
    pub fn new(env: impl Into<Spaces>, capacity: usize, seed: u64) -> Result<Self> {
        let mut replay = Self::on_demand(env.into(), capacity, seed)?;
        replay.reserve(capacity).map(|()| replay)
    }

    /// A buffer that takes memory only as it fills, or as it is reserved.
    pub(super) fn on_demand(spaces: Spaces, capacity: usize, seed: u64) -> Result<Self> {
        ensure!(capacity > 0, InvalidArgument, "a replay buffer needs room for a transition");
        let (stored, rng) = (Batch::new(spaces), fastrand::Rng::with_seed(seed));
        Ok(Self { stored, capacity, written: 0, skipped: 0, rng, sampled_rows: Vec::new() })
    }

    /// Takes the memory for this many more transitions now, up to the capacity.
    #[doc(hidden)]
    pub fn reserve(&mut self, more: usize) -> Result<()> {
        let length = self.written.saturating_add(more).clamp(self.stored.len(), self.capacity);
        self.stored.resize(length).map_err(|cause| cause.context("the replay buffer"))
    }

    /// The number of transitions that it holds.
    pub fn len(&self) -> usize {
        self.written.min(self.capacity)
    }

    /// Whether the buffer has no transitions.
    pub fn is_empty(&self) -> bool {
        self.written == 0
    }

    /// Adds the valid transitions, which replace the oldest once the buffer is full.
    pub fn add(&mut self, batch: &Batch) -> Result<()> {
        self.stored.check_source(batch)?;
        self.reserve(batch.len())?;
        let mut done = 0;
        for run in batch.valid.chunk_by(|a, b| a == b) {
            let end = done + run.len();
            while run[0] && done < end {
                let to = self.written % self.capacity;
                let count = (end - done).min(self.capacity - to);
                self.stored.copy(to, batch, done..done + count);
                (done, self.written) = (done + count, self.written + count);
            }
            done = end;
        }
        Ok(())
    }

    /// Fills `batch` with a uniform sample, with replacement. An empty buffer gives an empty batch.
    pub fn sample(&mut self, count: usize, batch: &mut Batch) -> Result<()> {
        let (held, count) = (self.len(), if self.is_empty() { 0 } else { count });
        batch.check_layout(&self.stored)?;
        if count > self.sampled_rows.capacity() {
            check_room(count.saturating_mul(size_of::<usize>()))?;
        }
        self.sampled_rows.clear();
        self.sampled_rows.extend((0..count).map(|_| self.rng.usize(..held)));
        batch.gather(&self.stored, &self.sampled_rows)
    }

    /// The numbers of the transitions that it holds, counted over all that were ever added.
    pub(super) fn held(&self) -> Range<usize> {
        let added = self.skipped + self.written;
        added - self.len()..added
    }

    /// Makes the newest transition count as number `added - 1`.
    pub(super) fn continue_count_from(&mut self, added: usize) {
        self.skipped = added.saturating_sub(self.written);
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(super) fn stored(&self) -> &Batch {
        &self.stored
    }

    /// The rows of [`stored`](Self::stored) for as many of these held transitions as lie together.
    pub(super) fn rows_of(&self, numbers: Range<usize>) -> Range<usize> {
        let first = (numbers.start - self.skipped) % self.capacity;
        first..(first + numbers.len()).min(self.capacity)
    }
}
