//! The arena planner: a pure function from sizes and lifetimes to offsets.
//!
//! Sizes are symbolic, so planning has two parts. [`ArenaPlan::new`] packs the buffers once, at
//! nominal sizes, and keeps only *which buffer lies directly above which*. [`ArenaPlan::place`]
//! then stacks them at a run's real sizes in one pass. That allocates nothing, is free of overlap
//! at any sizes, and never needs more room for smaller buffers, so a smaller batch is always warm.

mod occupancy;

use crate::memory::ALIGNMENT;
use occupancy::Occupancy;
use smallvec::SmallVec;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

/// The steps that all searches for gaps may take together before they start to skip ahead. With up
/// to 2,048 buffers none skips.
const SEARCH_BUDGET: usize = 1 << 22;
/// Each search gets this many steps, however many buffers there are.
const MIN_SEARCH_BUDGET: usize = 32;

#[derive(Clone, Debug)]
pub(super) struct LiveBuffer {
    pub(super) buffer: usize,
    pub(super) nominal_bytes: usize,
    /// Inclusive ranges of kernel positions. A recomputed buffer has two.
    pub(super) live_ranges: SmallVec<[[usize; 2]; 1]>,
}

/// Where a buffer starts, and how long it is without its padding.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ByteRange {
    pub(crate) start: usize,
    pub(crate) bytes: usize,
}

impl ByteRange {
    #[inline]
    pub(crate) fn range(self) -> Range<usize> {
        self.start..self.start + self.bytes
    }

    #[inline(always)]
    pub(crate) fn padded_end(self) -> usize {
        self.start.saturating_add(self.bytes.next_multiple_of(ALIGNMENT))
    }
}

/// The buffers from the lowest address up, each with the buffers that lie directly below it.
#[derive(Clone, Debug)]
pub(super) struct ArenaPlan(Vec<(usize, SmallVec<[usize; 2]>)>);

impl ArenaPlan {
    pub(super) fn new(buffers: &[LiveBuffer]) -> Self {
        let starts = pack(buffers, (SEARCH_BUDGET / buffers.len().max(1)).max(MIN_SEARCH_BUDGET));
        // At any moment the live buffers form one stack, so its neighbours order them all.
        let mut below_each = vec![SmallVec::new(); buffers.len()];
        let mut stack = BTreeSet::<(usize, usize)>::new();
        for (index, begins) in events(buffers) {
            let key = (starts[index], index);
            if !begins {
                stack.remove(&key);
                continue;
            }
            if let Some(&(_, below)) = stack.range(..key).next_back() {
                below_each[index].push(buffers[below].buffer);
            }
            if let Some(&(_, above)) = stack.range(key..).next() {
                below_each[above].push(buffers[index].buffer);
            }
            stack.insert(key);
        }
        let mut order: Vec<usize> = (0..buffers.len()).collect();
        order.sort_by_key(|&index| (starts[index], index));
        let entry = |index: usize| (buffers[index].buffer, std::mem::take(&mut below_each[index]));
        Self(order.into_iter().map(entry).collect())
    }

    /// Sets the range of each planned buffer, and returns the size of the arena.
    pub(super) fn place(&self, bytes: impl Fn(usize) -> usize, ranges: &mut [ByteRange]) -> usize {
        let mut top = 0;
        for (buffer, below_each) in &self.0 {
            let start = below_each.iter().map(|&below| ranges[below].padded_end()).max();
            ranges[*buffer] = ByteRange { start: start.unwrap_or(0), bytes: bytes(*buffer) };
            top = top.max(ranges[*buffer].padded_end());
        }
        top
    }
}

/// Yields `(index, whether a live range begins)` by time. In one kernel, beginnings come first.
fn events(buffers: &[LiveBuffer]) -> impl Iterator<Item = (usize, bool)> {
    let mut events = Vec::new();
    for (index, buffer) in buffers.iter().enumerate() {
        for &[first, last] in &buffer.live_ranges {
            events.extend([(first, false, index), (last, true, index)]);
        }
    }
    events.sort_unstable();
    events.into_iter().map(|(_, ends, index)| (index, !ends))
}

/// Greedy by size: each buffer takes the lowest gap among the buffers that are live with it.
fn pack(buffers: &[LiveBuffer], budget: usize) -> Vec<usize> {
    let lasts = buffers.iter().flat_map(|buffer| &buffer.live_ranges).map(|span| span[1]);
    let mut occupancy = Occupancy::new(lasts.max().unwrap_or(0) + 1);
    let mut order: Vec<usize> = (0..buffers.len()).collect();
    order.sort_by_key(|&index| Reverse(buffers[index].nominal_bytes));
    let mut starts = vec![0; buffers.len()];
    for index in order {
        let LiveBuffer { nominal_bytes, live_ranges, .. } = &buffers[index];
        let bytes = (*nominal_bytes).max(1).next_multiple_of(ALIGNMENT);
        starts[index] = occupancy.gap(live_ranges, bytes, budget);
        occupancy.take(live_ranges, starts[index]..starts[index].saturating_add(bytes));
    }
    starts
}

#[cfg(test)]
mod tests;
