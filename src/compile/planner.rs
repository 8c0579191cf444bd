//! The arena planner: a pure function from sizes and lifetimes to offsets.
//!
//! Sizes are symbolic, so planning has two parts. [`Plan::new`] packs the buffers once, at nominal
//! sizes, and keeps only *which buffer lies directly on which*. [`Plan::place`] then stacks them
//! at a run's real sizes in one pass. That allocates nothing, is free of overlap at any sizes, and
//! never needs more room for smaller buffers, which is why a smaller batch is always warm.

mod occupancy;

use crate::memory::ALIGNMENT;
use occupancy::Occupancy;
use smallvec::SmallVec;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

/// The steps that all searches for gaps have together before they leap. With up to 2,048 buffers
/// none does.
const PATIENCE: usize = 1 << 22;
/// What each search has, however many there are.
const LEAST_PATIENCE: usize = 32;

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub(super) buffer: usize,
    pub(super) nominal_bytes: usize,
    /// Each is from a first kernel to a last, both included. A recomputed buffer has two.
    pub(super) lives: SmallVec<[[usize; 2]; 1]>,
}

/// Where a buffer starts, and how long it is without its padding.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extent {
    pub(crate) start: usize,
    pub(crate) bytes: usize,
}

impl Extent {
    #[inline]
    pub(crate) fn range(self) -> Range<usize> {
        self.start..self.start + self.bytes
    }

    #[inline(always)]
    pub(crate) fn padded_end(self) -> usize {
        self.start.saturating_add(self.bytes.next_multiple_of(ALIGNMENT))
    }
}

/// Buffers from the bottom of the arena up, each with those that it lies directly on.
#[derive(Clone, Debug)]
pub(super) struct Plan(Vec<(usize, SmallVec<[usize; 2]>)>);

impl Plan {
    pub(super) fn new(requests: &[Request]) -> Self {
        let starts = pack(requests, (PATIENCE / requests.len().max(1)).max(LEAST_PATIENCE));
        // At any moment the live buffers form one stack, so its neighbours order them all.
        let mut supports = vec![SmallVec::new(); requests.len()];
        let mut stack = BTreeSet::new();
        for (index, begins) in events(requests) {
            let key = (starts[index], index);
            if !begins {
                stack.remove(&key);
                continue;
            }
            if let Some(&(_, below)) = stack.range(..key).next_back() {
                let below: usize = below;
                supports[index].push(requests[below].buffer);
            }
            if let Some(&(_, above)) = stack.range(key..).next() {
                supports[above].push(requests[index].buffer);
            }
            stack.insert(key);
        }
        let mut order: Vec<usize> = (0..requests.len()).collect();
        order.sort_by_key(|&index| (starts[index], index));
        let entry = |index: usize| (requests[index].buffer, std::mem::take(&mut supports[index]));
        Self(order.into_iter().map(entry).collect())
    }

    /// Sets the extent of each planned buffer, and gives the size of the arena.
    pub(super) fn place(&self, bytes: impl Fn(usize) -> usize, extents: &mut [Extent]) -> usize {
        let mut top = 0;
        for (buffer, supports) in &self.0 {
            let start = supports.iter().map(|&below| extents[below].padded_end()).max();
            extents[*buffer] = Extent { start: start.unwrap_or(0), bytes: bytes(*buffer) };
            top = top.max(extents[*buffer].padded_end());
        }
        top
    }
}

/// `(request, whether it begins)` in order of time. Within a kernel, beginnings come first.
fn events(requests: &[Request]) -> impl Iterator<Item = (usize, bool)> {
    let mut events = Vec::new();
    for (index, request) in requests.iter().enumerate() {
        events
            .extend(request.lives.iter().flat_map(|&[a, b]| [(a, false, index), (b, true, index)]));
    }
    events.sort_unstable();
    events.into_iter().map(|(_, ends, index)| (index, !ends))
}

/// Largest first, each buffer takes the lowest gap among those that it is live with.
fn pack(requests: &[Request], patience: usize) -> Vec<usize> {
    let lasts = requests.iter().flat_map(|request| &request.lives).map(|life| life[1]);
    let mut occupancy = Occupancy::new(lasts.max().unwrap_or(0) + 1);
    let mut order: Vec<usize> = (0..requests.len()).collect();
    order.sort_by_key(|&index| Reverse(requests[index].nominal_bytes));
    let mut starts = vec![0; requests.len()];
    for index in order {
        let Request { nominal_bytes, lives, .. } = &requests[index];
        let bytes = (*nominal_bytes).max(1).next_multiple_of(ALIGNMENT);
        starts[index] = occupancy.gap(lives, bytes, patience);
        occupancy.take(lives, starts[index]..starts[index].saturating_add(bytes));
    }
    starts
}

#[cfg(test)]
mod tests;
