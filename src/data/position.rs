//! How far a loader has come, as numbers to store.

use crate::error::{Result, ensure, error};
use crate::stored;

#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    pub(super) epoch: u64,
    /// The samples of this epoch that have been given out or skipped.
    pub(super) offset: u64,
    pub(super) skipped_in_epoch: u64,
    /// In any one epoch.
    pub(super) most_skipped: u64,
}

/// All that the order follows from. A position means nothing under other terms.
pub(super) struct Terms {
    pub(super) samples: u64,
    pub(super) identity: u64,
    pub(super) seed: u64,
    pub(super) rank: [u64; 2],
    /// The length of a run, and the number of windows.
    pub(super) shuffle: [u64; 2],
}

impl Terms {
    pub(super) fn encode(&self, position: Position) -> [u64; 12] {
        let Self { samples, identity, seed, rank: [rank, ranks], shuffle: [run, windows] } = *self;
        let Position { epoch, offset, skipped_in_epoch: skipped, most_skipped: most } = position;
        let version = stored::POSITION.version;
        [version, samples, identity, seed, rank, ranks, run, windows, epoch, offset, skipped, most]
    }

    /// `length` is that of an epoch.
    pub(super) fn decode(&self, numbers: &[u64], length: u64) -> Result<Position> {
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
        ensure!([rank, ranks] == self.rank, Mismatch, "it was made as rank {rank} of {ranks}");
        ensure!([run, windows] == self.shuffle, Mismatch, "it was made with another shuffle bound");
        let is_possible =
            offset <= length && skipped <= offset && epoch < u64::MAX / 2 / windows.max(length);
        ensure!(is_possible, Corrupt, "its position lies beyond the data");
        Ok(Position { epoch, offset, skipped_in_epoch: skipped, most_skipped: most })
    }
}
