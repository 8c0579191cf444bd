//! The arena planner: a pure function from sizes and lifetimes to offsets.
//!
//! Sizes are symbolic, so planning has two parts. [`Plan::new`] packs the buffers once, at nominal
//! sizes, and keeps only *which buffer lies directly on which*. [`Plan::place`] then stacks them
//! at a run's real sizes in one pass. That allocates nothing, is free of overlap at any sizes, and
//! never needs more room for smaller buffers, which is why a smaller batch is always warm.

use crate::memory::ALIGNMENT;
use smallvec::SmallVec;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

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
        let starts = pack(requests);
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
fn pack(requests: &[Request]) -> Vec<usize> {
    let rank = |index: usize| (Reverse(requests[index].nominal_bytes), index);
    let mut placed_earlier: Vec<Vec<usize>> = vec![Vec::new(); requests.len()];
    let mut live = BTreeSet::new();
    for (index, begins) in events(requests) {
        if begins {
            for &other in &live {
                let (early, late) = (rank(index).min(rank(other)), rank(index).max(rank(other)));
                placed_earlier[late.1].push(early.1);
            }
            live.insert(index);
        } else {
            live.remove(&index);
        }
    }
    let mut order: Vec<usize> = (0..requests.len()).collect();
    order.sort_by_key(|&index| rank(index));
    let mut extents = vec![Extent::default(); requests.len()];
    for index in order {
        let mut extent = Extent { start: 0, bytes: requests[index].nominal_bytes.max(1) };
        placed_earlier[index].sort_by_key(|&other| extents[other].start);
        for &other in &placed_earlier[index] {
            if extent.padded_end() <= extents[other].start {
                break;
            }
            extent.start = extent.start.max(extents[other].padded_end());
        }
        extents[index] = extent;
    }
    extents.into_iter().map(|extent| extent.start).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placed(plan: &Plan, sizes: &[usize]) -> (Vec<Extent>, usize) {
        let mut extents = vec![Extent::default(); sizes.len()];
        let total = plan.place(|buffer| sizes[buffer], &mut extents);
        (extents, total)
    }

    #[test]
    fn live_buffers_never_overlap_at_any_sizes_and_smaller_sizes_need_no_more_room() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..300 {
            let requests: Vec<Request> = (0..rng.usize(1..40))
                .map(|buffer| {
                    let (count, mut now) = (rng.usize(1..3), rng.usize(..20));
                    let life = |_| {
                        let first = now + rng.usize(1..6);
                        now = first + rng.usize(..8);
                        [first, now]
                    };
                    let lives = (0..count).map(life).collect();
                    Request { buffer, nominal_bytes: rng.usize(..5000), lives }
                })
                .collect();
            let plan = Plan::new(&requests);
            let sizes: Vec<usize> = requests.iter().map(|_| rng.usize(..5000)).collect();
            let (extents, total) = placed(&plan, &sizes);
            for (a, b) in
                requests.iter().flat_map(|a| requests[..a.buffer].iter().map(move |b| (a, b)))
            {
                let (x, y) = (extents[a.buffer].start, extents[b.buffer].start);
                let apart = x + sizes[a.buffer] <= y || y + sizes[b.buffer] <= x;
                let meets = |x: &[usize; 2]| b.lives.iter().any(|y| x[1] >= y[0] && y[1] >= x[0]);
                assert!(apart || !a.lives.iter().any(meets), "{a:?} meets {b:?}");
            }
            assert!(extents.iter().all(|e| e.start % ALIGNMENT == 0 && e.start + e.bytes <= total));
            let smaller: Vec<usize> = sizes.iter().map(|&size| rng.usize(..=size)).collect();
            assert!(placed(&plan, &smaller).1 <= total);
        }
    }

    #[test]
    fn a_chain_needs_room_for_two() {
        let link =
            |buffer| Request { buffer, nominal_bytes: 640, lives: [[buffer, buffer + 1]].into() };
        let plan = Plan::new(&(0..100).map(link).collect::<Vec<_>>());
        assert_eq!(placed(&plan, &[6400; 100]).1, 2 * 6400);
    }
}
