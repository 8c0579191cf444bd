//! Which weights an output came from.

use crate::checkpoint::Stamp;
use std::fmt;

/// One set of a model's weights. Versions of one model order by when it took them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    sequence: u64,
    stamp: Stamp,
}

impl Version {
    pub(crate) fn new(sequence: u64, stamp: Stamp) -> Self {
        Self { sequence, stamp }
    }

    /// The version of a model whose first restore is to count as version 0.
    pub(super) fn before_first() -> Self {
        Self::new(u64::MAX, Stamp::default())
    }

    pub(crate) fn next(self, stamp: Stamp) -> Self {
        Self::new(self.sequence.wrapping_add(1), stamp)
    }

    pub(super) fn stamp(self) -> Stamp {
        self.stamp
    }

    /// The version of a trainer's weights after this many steps.
    pub(super) fn of_step(step: u64) -> Self {
        Self { sequence: step, stamp: Stamp { generation: None, step: Some(step) } }
    }

    /// 0 for the graph's own weights, and one more with each restore.
    pub fn sequence(self) -> u64 {
        self.sequence
    }

    /// The generation of the [`Publisher`](crate::Publisher) that wrote the weights, if one did.
    pub fn generation(self) -> Option<u64> {
        self.stamp.generation
    }

    /// The training step, if a publisher recorded it or the file's name has it beside "step".
    pub fn step(self) -> Option<u64> {
        self.stamp.step
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.step() {
            Some(step) => f.pad(&format!("{} (step {step})", self.sequence)),
            None => self.sequence.fmt(f),
        }
    }
}
