//! Groups of consecutive kernels that treat each item of a batch on its own, so that a thread
//! can take a few items through all of them. Such a *microbatch* needs no barrier, and what its kernels
//! pass to each other stays in one core's cache.
//!
//! A group keeps its kernels, and gets copies of them for a microbatch. Those see only their own items
//! of each buffer, so a thread cannot touch another's. They give the same bits as the whole batch does.

use super::kernel::{BufferId, Kernel, SizeId};
use super::layout::Layout;
use super::planner::{ArenaPlan, ByteRange};
use crate::memory::ALIGNMENT;
use std::ops::Range;

/// A workspace has room for the padding of this many microbatches. More seldom need it all.
const PADDED_SLOTS: usize = 16;

/// How a back end sizes microbatches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MicrobatchPolicy {
    pub(crate) threads: usize,
    /// Gives the items in a microbatch, or `None` to run the kernels on the whole batch.
    pub(crate) choose: fn(&GroupAtSizes<'_>, usize) -> Option<usize>,
}

/// A group's work at a run's sizes.
pub(crate) struct GroupAtSizes<'a> {
    pub(crate) kernels: &'a [Kernel],
    pub(crate) layout: &'a Layout,
    pub(crate) items: usize,
    /// The most that the local buffers hold at once, for the whole batch.
    pub(crate) local_bytes: usize,
}

/// Whatever comes as a pair is for a full microbatch, and for the last one, which may be smaller.
#[derive(Clone)]
pub(crate) struct KernelGroup {
    /// The positions of the group's kernels in the program.
    pub(crate) kernels: Range<usize>,
    pub(crate) bodies: [Vec<Kernel>; 2],
    pub(crate) items: SizeId,
    /// The items in a microbatch. It is 0 if the batch is run whole.
    pub(crate) microbatch: SizeId,
    /// The buffer in which the local buffers lie: those that no other kernel uses.
    pub(crate) workspace: BufferId,
    /// How much of the workspace a full microbatch takes.
    pub(crate) microbatch_bytes: SizeId,
    pub(super) workspace_bytes: SizeId,
    /// Each length that grows with the items: for one item, and in the two bodies.
    pub(super) lengths: Vec<(SizeId, [SizeId; 2])>,
    /// Each local buffer, with its bytes for one item.
    pub(super) locals: Vec<(BufferId, SizeId)>,
    /// The first of the consecutive buffers that stand for the local ones in each body.
    pub(super) first_locals: [BufferId; 2],
    /// It places the local buffers by their positions in `locals`.
    pub(super) plan: ArenaPlan,
    pub(super) policy: MicrobatchPolicy,
}

impl KernelGroup {
    pub(super) fn locals(&self) -> impl Iterator<Item = BufferId> {
        self.locals.iter().map(|local| local.0)
    }

    /// Sets the sizes of the workspace and of the bodies, and places the local buffers from 0 on.
    pub(super) fn bind(&self, kernels: &[Kernel], layout: &mut Layout) {
        let items = layout.signed(self.items).max(0) as usize;
        let local_bytes = self.place_locals(0, items, layout);
        for (position, &(buffer, _)) in self.locals.iter().enumerate() {
            layout.ranges[buffer] = layout.ranges[self.first_locals[0] + position];
        }
        // Microbatches hold no more than the batch does, but for each one's padding. So the arena depends
        // neither on their size nor on the threads, and a smaller batch stays warm.
        let padding =
            if items > 1 { items.min(PADDED_SLOTS) * self.locals.len() * ALIGNMENT } else { 0 };
        let workspace_bytes = local_bytes.saturating_add(padding);
        layout.set(self.workspace_bytes, workspace_bytes);

        let work =
            GroupAtSizes { kernels: &kernels[self.kernels.clone()], layout, items, local_bytes };
        let full = (items > 1).then(|| (self.policy.choose)(&work, self.policy.threads));
        layout.set(self.microbatch, 0);
        let Some(full) = full.flatten().filter(|full| (1..items).contains(full)) else { return };
        let [full_bytes, last_bytes] =
            [(0, full), (1, (items - 1) % full + 1)].map(|(body, count)| {
                for &(each, scaled) in &self.lengths {
                    layout.set(scaled[body], layout.size(each).saturating_mul(count));
                }
                self.place_locals(body, count, layout)
            });
        // Each thread has a slot, unless there are so few microbatches that each of those has one.
        let (count, threads) = (items.div_ceil(full), self.policy.threads);
        let needed = match count > threads {
            true => full_bytes.saturating_mul(threads),
            false => full_bytes.saturating_mul(count - 1).saturating_add(last_bytes),
        };
        if needed <= workspace_bytes {
            layout.set(self.microbatch, full);
            layout.set(self.microbatch_bytes, full_bytes);
            layout.has_microbatches = true;
        }
    }

    /// Moves the local buffers of the whole batch into the workspace, once that has its place.
    pub(super) fn enter_workspace(&self, ranges: &mut [ByteRange]) {
        let start = ranges[self.workspace].start;
        for &(buffer, _) in &self.locals {
            ranges[buffer].start = ranges[buffer].start.saturating_add(start);
        }
    }

    fn place_locals(&self, body: usize, items: usize, layout: &mut Layout) -> usize {
        let Layout { sizes, ranges, .. } = layout;
        let bytes = |position: usize| {
            let each = sizes[self.locals[position].1.0].max(0);
            each.saturating_mul(items as i64) as usize
        };
        self.plan.place(bytes, &mut ranges[self.first_locals[body]..])
    }
}
