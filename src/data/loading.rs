//! The choices of a loader.

use crate::error::Error;
use std::fmt;
use std::sync::Arc;

pub(super) type OnSkip = Arc<dyn Fn(&Error) + Send + Sync>;

/// How a [`Loader`](super::Loader) makes batches. Only the seed, the rank and the shuffle's bound
/// change the order.
#[derive(Clone)]
#[must_use]
pub struct Loading {
    pub(super) batch: usize,
    pub(super) seed: u64,
    pub(super) threads: usize,
    pub(super) rank: usize,
    pub(super) ranks: usize,
    pub(super) shuffle_memory: usize,
    pub(super) classes: Option<usize>,
    pub(super) on_skip: Option<OnSkip>,
}

impl Loading {
    /// With so many samples in a batch.
    pub fn batches_of(batch: usize) -> Self {
        Self {
            batch,
            seed: 0,
            threads: std::thread::available_parallelism().map_or(1, usize::from).clamp(2, 8),
            rank: 0,
            ranks: 1,
            shuffle_memory: 64 << 20,
            classes: None,
            on_skip: None,
        }
    }

    /// That of the order and the augmentation. It is 0 by default.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// How many read and decode. By default there is one per core, from 2 to 8.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Takes share number `rank` of `ranks`. With one seed, they have each sample once in an epoch.
    pub fn rank(self, rank: usize, ranks: usize) -> Self {
        Self { rank, ranks, ..self }
    }

    /// The memory in which small samples are mixed, 64 MiB by default. More makes reads longer.
    pub fn shuffle_memory(self, shuffle_memory: usize) -> Self {
        Self { shuffle_memory, ..self }
    }

    /// The model's number of classes. A sample whose label is not below it is bad.
    pub fn classes(self, classes: usize) -> Self {
        Self { classes: Some(classes), ..self }
    }

    /// Passes over bad samples, and tells `on_skip` of each, in each epoch. Without this, the first
    /// one is an error.
    pub fn skip_bad(self, on_skip: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        Self { on_skip: Some(Arc::new(on_skip)), ..self }
    }
}

impl fmt::Debug for Loading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Loading");
        fields.field("batch", &self.batch).field("seed", &self.seed).finish_non_exhaustive()
    }
}
