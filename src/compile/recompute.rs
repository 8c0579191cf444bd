//! Activation recomputation (gradient checkpointing): fits a training step into a smaller arena by
//! dropping activations after the forward pass, and computing them again in the backward pass.
//!
//! The same kernels see the same operands and the same random key, and no variable is written
//! before the last of them. So no bit of any result changes. No kernel runs more than twice.

use super::kernel::{BufferId, Kernel};
use super::layout::Layout;
use super::planner::{ArenaPlan, LiveBuffer};
use super::program::{Program, Space};
use smallvec::SmallVec;
use std::cmp::Reverse;

/// Each candidate costs a walk over the program in every round, so only the largest are tried.
const MAX_CANDIDATES: usize = 512;
const MAX_ROUNDS: usize = 12;
/// A value this many times smaller than what it helps to recompute, such as a norm's scale, is kept.
const NEGLIGIBLE: usize = 16;
/// Moving a byte takes about as long as this many floating-point operations.
const OPERATIONS_PER_BYTE: f64 = 8.0;

impl Program {
    /// The step with about the least recomputation that brings its arena down to `wanted_bytes` at
    /// the layout's sizes, or else with the smallest arena that was found.
    pub(crate) fn recomputing(&self, layout: &Layout, wanted_bytes: usize) -> Self {
        let analysis = UseAnalysis::new(self, layout);
        let (candidates, mut dropped) = (analysis.candidates(), vec![false; self.spaces.len()]);
        let (mut best, mut limit) = (self.clone(), wanted_bytes);
        let mut fewest_bytes = best.placed(layout).arena_bytes();
        for _ in 0..MAX_ROUNDS {
            let changed = analysis.improve(&candidates, &mut dropped, limit);
            let order = analysis.order(&dropped);
            let program = Self {
                kernels: order.iter().map(|&kernel| self.kernels[kernel].clone()).collect(),
                plan: ArenaPlan::new(&analysis.live_buffers(&order)),
                groups: Vec::new(),
                ..self.clone()
            };
            let (bytes, is_within_limit) =
                (program.placed(layout).arena_bytes(), analysis.excess(&dropped, limit) == 0);
            if bytes < fewest_bytes {
                (best, fewest_bytes) = (program, bytes);
            }
            if fewest_bytes <= wanted_bytes || !(changed || is_within_limit) {
                break;
            }
            if is_within_limit {
                // The plan has gaps, so the live bytes have to fall further.
                limit = limit.saturating_sub((bytes - wanted_bytes).max(limit / 64));
            }
        }
        best
    }
}

/// Which kernels use which buffers of the arena. Kernels are numbered as in the program.
struct UseAnalysis<'a> {
    program: &'a Program,
    layout: &'a Layout,
    /// For each kernel, the arena buffers that it reads or writes.
    touches: Vec<SmallVec<[BufferId; 4]>>,
    buffers: Vec<BufferUses>,
    /// The first kernel that guards or writes variables.
    commit: usize,
}

#[derive(Clone, Default)]
struct BufferUses {
    bytes: usize,
    writers: SmallVec<[usize; 1]>,
    /// The two consecutive uses that lie furthest apart.
    idle: [usize; 2],
    last: Option<usize>,
    /// The buffer is an output, is written by a loop, or is used by a guard or an update.
    must_stay: bool,
}

impl<'a> UseAnalysis<'a> {
    fn new(program: &'a Program, layout: &'a Layout) -> Self {
        let sized = |&bytes| BufferUses { bytes: layout.size(bytes), ..BufferUses::default() };
        let mut buffers: Vec<BufferUses> = program.buffer_bytes.iter().map(sized).collect();
        let commits = |kernel: &Kernel| matches!(kernel, Kernel::Guard(_) | Kernel::Update(_));
        // A state is written in place, so with one nothing is recomputed.
        let commit = program.kernels.iter().position(commits).filter(|_| program.state.is_empty());
        let (commit, mut touches) = (commit.unwrap_or(0), Vec::new());
        for (time, kernel) in program.kernels.iter().enumerate() {
            let mut touched = kernel.reads();
            for buffer in kernel.writes() {
                buffers[buffer].writers.push(time);
                buffers[buffer].must_stay |= matches!(kernel, Kernel::Loop(_));
                touched.push(buffer);
            }
            touched.retain(|buffer| program.spaces[*buffer] == Space::Arena);
            for &buffer in &touched {
                let uses = &mut buffers[buffer];
                let before = uses.last.replace(time).unwrap_or(time);
                if time - before > uses.idle[1] - uses.idle[0] {
                    uses.idle = [before, time];
                }
                uses.must_stay |= time >= commit;
            }
            touches.push(touched);
        }
        program.outputs.iter().for_each(|output| buffers[output.buffer].must_stay = true);
        Self { program, layout, touches, buffers, commit }
    }

    /// The buffers that sit idle until a later use, the cheapest to recompute per byte first.
    fn candidates(&self) -> Vec<BufferId> {
        let is_idle = |&buffer: &BufferId| {
            let BufferUses { writers, idle: [from, to], must_stay, bytes, .. } =
                &self.buffers[buffer];
            !must_stay
                && *bytes > 0
                && to - from > 1
                && writers.last().is_some_and(|last| last <= from)
        };
        let mut candidates: Vec<BufferId> = (0..self.buffers.len()).filter(is_idle).collect();
        candidates.sort_by_key(|&buffer| Reverse(self.buffers[buffer].bytes));
        candidates.truncate(MAX_CANDIDATES);
        let largest = candidates.first().map_or(0, |&buffer| self.buffers[buffer].bytes);
        candidates.retain(|&buffer| self.buffers[buffer].bytes >= largest / 256);
        let cost = |&kernel: &usize| {
            let kernel = &self.program.kernels[kernel];
            let bytes = self.program.bytes_touched(kernel, self.layout) as f64;
            kernel.operations(self.layout) + OPERATIONS_PER_BYTE * bytes
        };
        candidates.sort_by_cached_key(|&buffer| {
            let BufferUses { writers, bytes, .. } = &self.buffers[buffer];
            ((writers.iter().map(cost).sum::<f64>() / *bytes as f64) as u64, buffer)
        });
        candidates
    }

    /// Toggles each candidate if that lowers the excess, and says whether any did.
    fn improve(&self, candidates: &[BufferId], dropped: &mut [bool], limit: usize) -> bool {
        let before = self.excess(dropped, limit);
        let mut least = before;
        for &buffer in candidates {
            if least == 0 {
                break;
            }
            dropped[buffer] ^= true;
            match self.excess(dropped, limit) {
                excess if excess < least => least = excess,
                _ => dropped[buffer] ^= true,
            }
        }
        least < before
    }

    /// The square of the live bytes above the limit, summed over the program's original kernels.
    fn excess(&self, dropped: &[bool], limit: usize) -> u128 {
        let order = self.order(dropped);
        let mut changes = vec![0i128; order.len() + 2];
        for LiveBuffer { nominal_bytes, live_ranges, .. } in self.live_buffers(&order) {
            for [first, last] in live_ranges {
                changes[first] += nominal_bytes as i128;
                changes[last + 1] -= nominal_bytes as i128;
            }
        }
        let (mut live, mut highest, mut next, mut excess) = (0, 0, 0, 0u128);
        for (kernel, change) in order.into_iter().zip(changes) {
            live += change;
            highest = live.max(highest);
            // What is recomputed for a kernel counts with it.
            if kernel == next {
                let above = (std::mem::take(&mut highest) - limit as i128).max(0).unsigned_abs();
                (excess, next) = (excess.saturating_add(above.saturating_mul(above)), next + 1);
            }
        }
        excess
    }

    /// The kernels in the order in which they run. A recomputed buffer stays until its last use.
    fn order(&self, dropped: &[bool]) -> Vec<usize> {
        let (mut order, mut is_recomputed) = (Vec::new(), vec![false; self.buffers.len()]);
        let mut missing: Vec<BufferId> = Vec::new();
        for (time, touched) in self.touches.iter().enumerate() {
            let is_dropped =
                |buffer: BufferId| dropped[buffer] && self.buffers[buffer].idle[0] < time;
            let start = order.len();
            missing
                .extend(touched.iter().filter(|&&buffer| time < self.commit && is_dropped(buffer)));
            while let Some(buffer) = missing.pop() {
                if std::mem::replace(&mut is_recomputed[buffer], true) {
                    continue;
                }
                let BufferUses { writers, bytes, .. } = &self.buffers[buffer];
                order.extend(writers);
                let is_gone = |&&other: &&BufferId| {
                    let uses: &BufferUses = &self.buffers[other];
                    let is_dead = uses.last.is_some_and(|last| last < time) && !uses.must_stay;
                    is_dropped(other) || (is_dead && uses.bytes > bytes / NEGLIGIBLE)
                };
                missing.extend(
                    writers.iter().flat_map(|&writer| &self.touches[writer]).filter(is_gone),
                );
            }
            order[start..].sort_unstable();
            order.push(time);
        }
        order
    }

    /// A buffer begins a live range whenever its first writer runs.
    fn live_buffers(&self, order: &[usize]) -> Vec<LiveBuffer> {
        let unused = |(buffer, uses): (_, &BufferUses)| LiveBuffer {
            buffer,
            nominal_bytes: uses.bytes,
            live_ranges: SmallVec::new(),
        };
        let mut live_buffers: Vec<LiveBuffer> =
            self.buffers.iter().enumerate().map(unused).collect();
        for (time, &kernel) in order.iter().enumerate() {
            for &buffer in &self.touches[kernel] {
                let (live_ranges, first_writer) =
                    (&mut live_buffers[buffer].live_ranges, self.buffers[buffer].writers.first());
                match live_ranges.last_mut() {
                    Some(life) if first_writer != Some(&kernel) || life[1] == time => {
                        life[1] = time
                    }
                    _ => live_ranges.push([time; 2]),
                }
            }
        }
        for output in &self.program.outputs {
            live_buffers[output.buffer]
                .live_ranges
                .last_mut()
                .into_iter()
                .for_each(|life| life[1] = order.len());
        }
        live_buffers.retain(|unused| !unused.live_ranges.is_empty());
        live_buffers
    }
}
