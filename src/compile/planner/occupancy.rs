//! Which addresses are taken when, indexed so that a search does not visit every live buffer.
//!
//! This is a segment tree over time, whose nodes are *periods*. A live range is the union of a few
//! periods, and two ranges overlap exactly if a period of one lies within a period of the other.

use crate::memory::ALIGNMENT;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::Range;

/// Maps the end of each range of addresses to its start. Ranges that touch are merged.
#[derive(Clone, Default)]
struct RangeSet(BTreeMap<usize, usize>);

impl RangeSet {
    fn add(&mut self, Range { mut start, mut end }: Range<usize>) {
        while let Some((&other_end, &other_start)) = self.0.range(start..).next()
            && other_start <= end
        {
            if other_start <= start && end <= other_end {
                return;
            }
            self.0.remove(&other_end);
            (start, end) = (start.min(other_start), end.max(other_end));
        }
        self.0.insert(end, start);
    }

    /// The start and end of the lowest range that ends past the address.
    fn first_past(&self, address: usize) -> Option<[usize; 2]> {
        self.0.range((Excluded(address), Unbounded)).next().map(|(&end, &start)| [start, end])
    }

    fn top(&self) -> usize {
        self.0.last_key_value().map_or(0, |(&end, _)| end)
    }
}

/// Period 1 is all of time, and the halves of `p` are `2 p` and `2 p + 1`.
pub(super) struct Occupancy {
    duration: usize,
    /// For each period, the addresses of the buffers whose live ranges are made of it.
    throughout: Vec<RangeSet>,
    /// For each period, those addresses and the ones whose live ranges begin or end in it.
    within: Vec<RangeSet>,
}

impl Occupancy {
    pub(super) fn new(duration: usize) -> Self {
        let duration = duration.next_power_of_two();
        let empty = vec![RangeSet::default(); 2 * duration];
        Self { duration, throughout: empty.clone(), within: empty }
    }

    /// Visits the fewest periods that make up the ranges with `true`, and ancestors with `false`.
    fn periods(duration: usize, live_ranges: &[[usize; 2]], mut visit: impl FnMut(usize, bool)) {
        let mut pending = Vec::new();
        for &[first, last] in live_ranges {
            pending.push((1, 0, duration));
            while let Some((period, start, length)) = pending.pop() {
                let is_whole = first <= start && start + length - 1 <= last;
                visit(period, is_whole);
                let (half, middle) = (length / 2, start + length / 2);
                let (lower, upper) = ((2 * period, start, half), (2 * period + 1, middle, half));
                pending.extend((!is_whole && first < middle).then_some(lower));
                pending.extend((!is_whole && last >= middle).then_some(upper));
            }
        }
    }

    pub(super) fn take(&mut self, live_ranges: &[[usize; 2]], addresses: Range<usize>) {
        Self::periods(self.duration, live_ranges, |period, is_whole| {
            self.within[period].add(addresses.clone());
            if is_whole {
                self.throughout[period].add(addresses.clone());
            }
        });
    }

    /// The lowest address at which `bytes` are free during the live ranges. After `budget` occupied
    /// ranges, the search skips half the way to the top at a time, and may miss the lowest gap.
    pub(super) fn gap(&self, live_ranges: &[[usize; 2]], bytes: usize, mut budget: usize) -> usize {
        const STEPS_PER_SKIP: usize = 4;
        let mut sets = Vec::new();
        Self::periods(self.duration, live_ranges, |period, is_whole| {
            let set = if is_whole { &self.within[period] } else { &self.throughout[period] };
            sets.extend((!set.0.is_empty()).then_some(set));
        });
        let top = sets.iter().map(|set| set.top()).max().unwrap_or(0);
        let next = |set: usize, start| Some(Reverse((sets[set].first_past(start)?, set)));
        let mut ahead: BinaryHeap<_> = (0..sets.len()).filter_map(|set| next(set, 0)).collect();
        let mut start = 0usize;
        while let Some(Reverse(([taken, end], set))) = ahead.pop()
            && taken < start.saturating_add(bytes)
        {
            if end > start {
                start = end;
                budget = budget.checked_sub(1).unwrap_or_else(|| {
                    start += (top - start) / 2 / ALIGNMENT * ALIGNMENT;
                    STEPS_PER_SKIP
                });
            }
            ahead.extend(next(set, start));
        }
        start
    }
}
