//! How far a loader has come, as numbers to store.

use crate::error::{Result, ensure, error};
use crate::stored;

#[derive(Clone, Copy, Default)]
pub(super) struct LoaderPosition {
    pub(super) epoch: u64,
    /// The samples of this epoch that have been given out or skipped.
    pub(super) offset: u64,
    pub(super) skipped_in_epoch: u64,
    /// The most samples that were skipped in any one epoch.
    pub(super) max_skipped: u64,
}

/// All that the order of the samples depends on. A position means nothing under other settings.
pub(super) struct OrderSettings {
    pub(super) samples: u64,
    pub(super) identity: u64,
    pub(super) seed: u64,
    pub(super) rank: u64,
    pub(super) ranks: u64,
    pub(super) run_len: u64,
    pub(super) windows: u64,
}

impl OrderSettings {
    pub(super) fn encode(&self, position: LoaderPosition) -> [u64; 12] {
        let Self { samples, identity, seed, rank, ranks, run_len: run, windows } = *self;
        let LoaderPosition { epoch, offset, skipped_in_epoch: skipped, max_skipped: most } =
            position;
        let version = stored::POSITION.version;
        [version, samples, identity, seed, rank, ranks, run, windows, epoch, offset, skipped, most]
    }

    /// `length` is the number of samples in an epoch.
    pub(super) fn decode(&self, numbers: &[u64], length: u64) -> Result<LoaderPosition> {
        stored::POSITION.check(numbers.first().copied())?;
        let &[_, samples, identity, seed, rank, ranks, run, windows, epoch, offset, skipped, most] =
            numbers
        else {
            return Err(error!(Corrupt, "its position in the data is damaged"));
        };
        ensure!(
            samples == self.samples,
            Mismatch,
            "it was made from a data set of {samples} samples, and this one has {}",
            self.samples
        );
        ensure!(
            identity == self.identity,
            Mismatch,
            "it was made from other files or labels, or with another size, crop or flip"
        );
        ensure!(seed == self.seed, Mismatch, "it was made with the seed {seed}, not {}", self.seed);
        let is_same_rank = (rank, ranks) == (self.rank, self.ranks);
        ensure!(is_same_rank, Mismatch, "it was made as rank {rank} of {ranks}");
        let is_same_shuffle = (run, windows) == (self.run_len, self.windows);
        ensure!(is_same_shuffle, Mismatch, "it was made with another shuffle bound");
        let is_possible =
            offset <= length && skipped <= offset && epoch < u64::MAX / 2 / windows.max(length);
        ensure!(is_possible, Corrupt, "its position lies beyond the data");
        Ok(LoaderPosition { epoch, offset, skipped_in_epoch: skipped, max_skipped: most })
    }
}
