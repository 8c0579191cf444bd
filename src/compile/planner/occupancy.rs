//! Which addresses are taken when, kept so that a search does not meet every live buffer.
//!
//! Time is halved again and again, into a binary tree of periods. A life is made of a few whole
//! periods, and two lives meet just if a period of one lies in a period of the other.

use crate::memory::ALIGNMENT;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::Range;

/// From the end of each stretch of addresses to its start. No two touch.
#[derive(Clone, Default)]
struct Stretches(BTreeMap<usize, usize>);

impl Stretches {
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

    /// The start and end of the lowest that ends past the address.
    fn first_past(&self, address: usize) -> Option<[usize; 2]> {
        self.0.range((Excluded(address), Unbounded)).next().map(|(&end, &start)| [start, end])
    }

    fn top(&self) -> usize {
        self.0.last_key_value().map_or(0, |(&end, _)| end)
    }
}

/// Period 1 is all of time, and the halves of `p` are `2 p` and `2 p + 1`.
pub(super) struct Occupancy {
    moments: usize,
    /// Per period: the buffers whose lives have it among their whole periods.
    throughout: Vec<Stretches>,
    /// Per period: those, and the buffers whose lives begin or end in it.
    within: Vec<Stretches>,
}

impl Occupancy {
    pub(super) fn new(moments: usize) -> Self {
        let moments = moments.next_power_of_two();
        let empty = vec![Stretches::default(); 2 * moments];
        Self { moments, throughout: empty.clone(), within: empty }
    }

    /// Visits the fewest periods that make up the lives, with `true`, and those around them.
    fn periods(moments: usize, lives: &[[usize; 2]], mut visit: impl FnMut(usize, bool)) {
        let mut pending = Vec::new();
        for &[first, last] in lives {
            pending.push((1, 0, moments));
            while let Some((period, start, length)) = pending.pop() {
                let is_whole = first <= start && start + length - 1 <= last;
                visit(period, is_whole);
                let (half, middle) = (length / 2, start + length / 2);
                pending.extend((!is_whole && first < middle).then_some((2 * period, start, half)));
                pending.extend((!is_whole && last >= middle).then_some((
                    2 * period + 1,
                    middle,
                    half,
                )));
            }
        }
    }

    pub(super) fn take(&mut self, lives: &[[usize; 2]], addresses: Range<usize>) {
        Self::periods(self.moments, lives, |period, is_whole| {
            self.within[period].add(addresses.clone());
            if is_whole {
                self.throughout[period].add(addresses.clone());
            }
        });
    }

    /// The lowest start of so many bytes that are free during the lives. Once it has passed
    /// `patience` stretches, it skips ahead in ever shorter leaps, and may miss the lowest.
    pub(super) fn gap(&self, lives: &[[usize; 2]], bytes: usize, mut patience: usize) -> usize {
        const STEPS_PER_LEAP: usize = 4;
        let mut sets = Vec::new();
        Self::periods(self.moments, lives, |period, is_whole| {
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
                patience = patience.checked_sub(1).unwrap_or_else(|| {
                    start += (top - start) / 2 / ALIGNMENT * ALIGNMENT;
                    STEPS_PER_LEAP
                });
            }
            ahead.extend(next(set, start));
        }
        start
    }
}
