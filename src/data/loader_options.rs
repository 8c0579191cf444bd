//! The options of a [`Loader`](super::Loader).

use crate::error::Error;
use std::fmt;
use std::sync::Arc;

pub(super) type OnSkip = Arc<dyn Fn(&Error) + Send + Sync>;

/// How a [`Loader`](super::Loader) makes batches. Only the seed, the rank and the shuffle memory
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
    /// The default options, with this batch size.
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

    /// Seeds the shuffle and the augmentation. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The number of threads that read and decode. By default there is one per core, from 2 to 8.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Reads only part `rank` of `ranks`, as PyTorch's `DistributedSampler` does. With the same
    /// seed, the ranks together see each sample once in an epoch.
    pub fn rank(self, rank: usize, ranks: usize) -> Self {
        Self { rank, ranks, ..self }
    }

    /// The size in bytes of the buffer in which small samples are shuffled, 64 MiB by default. A
    /// larger one allows longer sequential reads.
    pub fn shuffle_memory(self, shuffle_memory: usize) -> Self {
        Self { shuffle_memory, ..self }
    }

    /// The model's number of classes. A sample whose label is not below it is bad.
    pub fn classes(self, classes: usize) -> Self {
        Self { classes: Some(classes), ..self }
    }

    /// Skips bad samples, and calls `on_skip` for each, in every epoch. Without this, the first one
    /// is an error.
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
