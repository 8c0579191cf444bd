//! What a bank remembers of where each variable's value came from, so that a delta can be applied to it.

use super::Bank;
use crate::checkpoint::{Feed, WeightSource};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

/// A place in the series of one published tensor: its base, and the deltas that follow that.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(in crate::runtime) struct Lineage {
    /// A digest of what identifies the base's tensor.
    base: u64,
    /// Two publishers may write the same base at the same moment, and then different deltas.
    series: u64,
    /// It is 0 for the base.
    sequence: u64,
}

impl Lineage {
    /// Only a tensor that a publisher wrote has one.
    pub(super) fn of(source: &WeightSource<'_>, feed: &Feed) -> Option<Self> {
        let (generation, stored) = (source.stamp.generation?, &source.bound.tensors[feed.tensor]);
        let (base_step, base_crc32, series, sequence) = match stored.changes {
            Some(list) => (list.base_step, list.base_crc32, list.series, list.sequence),
            None => (source.stamp.step?, stored.stored_crc32()?, 0, 0),
        };
        // The values that a delta leaves alone are not checked again, so the rules must be the same.
        let base = (generation, base_step, base_crc32, &stored.name, feed.allow_infinite);
        let base = BuildHasherDefault::<DefaultHasher>::default().hash_one(base);
        Some(Self { base, series, sequence })
    }

    /// Whether a feed has changes that turn what the bank holds into its tensor.
    pub(super) fn can_patch(source: &WeightSource<'_>, feed: &Feed, bank: &Bank) -> bool {
        let stored = &source.bound.tensors[feed.tensor];
        let is_patch =
            stored.changes.is_some_and(|it| it.count == 0 || stored.dtype.as_float().is_some());
        let held = bank.lineages.get(feed.variable).copied().flatten().filter(|_| is_patch);
        held.is_some_and(|held| Self::of(source, feed).is_some_and(|new| held.leads_to(new)))
    }

    fn leads_to(self, new: Self) -> bool {
        let is_earlier = self.series == new.series && self.sequence <= new.sequence;
        self.base == new.base && (self.sequence == 0 || is_earlier)
    }
}
