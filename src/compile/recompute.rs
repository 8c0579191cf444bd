//! Fitting a training step into a smaller arena, by dropping activations after the forward pass
//! and running their kernels again when the backward pass needs them.
//!
//! The same kernels see the same operands and the same random key, and no variable is written
//! before the last of them. So no bit of any result changes. No kernel runs more than twice.

use super::kernel::{BufferId, Kernel};
use super::planner::{Plan, Request};
use super::program::{Layout, Program, Space};
use smallvec::SmallVec;
use std::cmp::Reverse;

/// Each costs a walk over the program in every round, so only the largest are tried.
const MOST_CANDIDATES: usize = 512;
const MOST_ROUNDS: usize = 12;
/// A value this many times smaller than what it helps to recompute, such as a norm's scale, is kept.
const NEGLIGIBLE: usize = 16;
/// Moving a byte takes about as long as this many floating-point operations.
const OPERATIONS_PER_BYTE: f64 = 8.0;

impl Program {
    /// The step with little more recomputation than brings its buffers, at the layout's sizes, down
    /// to `wanted_bytes`; or else with the smallest arena that was found.
    pub(crate) fn recomputing(&self, layout: &Layout, wanted_bytes: usize) -> Self {
        let step = Step::new(self, layout);
        let (candidates, mut dropped) = (step.candidates(), vec![false; self.spaces.len()]);
        let (mut best, mut level) = (self.clone(), wanted_bytes);
        let mut fewest_bytes = best.arena_bytes_at(layout);
        for _ in 0..MOST_ROUNDS {
            let changed = step.improve(&candidates, &mut dropped, level);
            let order = step.order(&dropped);
            let program = Self {
                kernels: order.iter().map(|&kernel| self.kernels[kernel].clone()).collect(),
                plan: Plan::new(&step.requests(&order)),
                ..self.clone()
            };
            let (bytes, is_level) =
                (program.arena_bytes_at(layout), step.excess(&dropped, level) == 0);
            if bytes < fewest_bytes {
                (best, fewest_bytes) = (program, bytes);
            }
            if fewest_bytes <= wanted_bytes || !(changed || is_level) {
                break;
            }
            if is_level {
                // The plan has gaps, so less may be live.
                level = level.saturating_sub((bytes - wanted_bytes).max(level / 64));
            }
        }
        best
    }

    fn arena_bytes_at(&self, layout: &Layout) -> usize {
        let mut layout = layout.clone();
        self.place(&mut layout);
        layout.arena_bytes()
    }
}

/// Who uses which buffer of the arena. Kernels are numbered as in the program.
struct Step<'a> {
    program: &'a Program,
    layout: &'a Layout,
    /// Per kernel: what it reads or writes in the arena.
    touches: Vec<SmallVec<[BufferId; 4]>>,
    buffers: Vec<Uses>,
    /// The first kernel that guards or writes variables.
    commit: usize,
}

#[derive(Clone, Default)]
struct Uses {
    bytes: usize,
    writers: SmallVec<[usize; 1]>,
    /// The uses before and after the longest wait between two.
    wait: [usize; 2],
    last: Option<usize>,
    /// An output, a loop's, or used by the commit.
    must_stay: bool,
}

impl<'a> Step<'a> {
    fn new(program: &'a Program, layout: &'a Layout) -> Self {
        let sized = |&bytes| Uses { bytes: layout.size(bytes), ..Uses::default() };
        let mut buffers: Vec<Uses> = program.buffer_bytes.iter().map(sized).collect();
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
                if time - before > uses.wait[1] - uses.wait[0] {
                    uses.wait = [before, time];
                }
                uses.must_stay |= time >= commit;
            }
            touches.push(touched);
        }
        program.outputs.iter().for_each(|output| buffers[output.buffer].must_stay = true);
        Self { program, layout, touches, buffers, commit }
    }

    /// The buffers that wait for a later use, those first that are the cheapest per byte to make.
    fn candidates(&self) -> Vec<BufferId> {
        let waits = |&buffer: &BufferId| {
            let Uses { writers, wait: [from, to], must_stay, bytes, .. } = &self.buffers[buffer];
            !must_stay
                && *bytes > 0
                && to - from > 1
                && writers.last().is_some_and(|last| last <= from)
        };
        let mut candidates: Vec<BufferId> = (0..self.buffers.len()).filter(waits).collect();
        candidates.sort_by_key(|&buffer| Reverse(self.buffers[buffer].bytes));
        candidates.truncate(MOST_CANDIDATES);
        let largest = candidates.first().map_or(0, |&buffer| self.buffers[buffer].bytes);
        candidates.retain(|&buffer| self.buffers[buffer].bytes >= largest / 256);
        let cost = |&kernel: &usize| {
            let kernel = &self.program.kernels[kernel];
            let bytes = self.program.bytes_touched(kernel, self.layout) as f64;
            kernel.operations(self.layout) + OPERATIONS_PER_BYTE * bytes
        };
        candidates.sort_by_cached_key(|&buffer| {
            let Uses { writers, bytes, .. } = &self.buffers[buffer];
            ((writers.iter().map(cost).sum::<f64>() / *bytes as f64) as u64, buffer)
        });
        candidates
    }

    /// Drops or keeps each candidate in turn if that helps, and says whether any did.
    fn improve(&self, candidates: &[BufferId], dropped: &mut [bool], level: usize) -> bool {
        let before = self.excess(dropped, level);
        let mut least = before;
        for &buffer in candidates {
            if least == 0 {
                break;
            }
            dropped[buffer] ^= true;
            match self.excess(dropped, level) {
                excess if excess < least => least = excess,
                _ => dropped[buffer] ^= true,
            }
        }
        least < before
    }

    /// The squares of the live bytes above the level, summed over the program's own kernels.
    fn excess(&self, dropped: &[bool], level: usize) -> u128 {
        let order = self.order(dropped);
        let mut changes = vec![0i128; order.len() + 2];
        for Request { nominal_bytes, lives, .. } in self.requests(&order) {
            for [first, last] in lives {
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
                let above = (std::mem::take(&mut highest) - level as i128).max(0).unsigned_abs();
                (excess, next) = (excess.saturating_add(above.saturating_mul(above)), next + 1);
            }
        }
        excess
    }

    /// The kernels as they run. What has been recomputed stays for as long as it is needed.
    fn order(&self, dropped: &[bool]) -> Vec<usize> {
        let (mut order, mut is_back) = (Vec::new(), vec![false; self.buffers.len()]);
        let mut missing: Vec<BufferId> = Vec::new();
        for (time, touched) in self.touches.iter().enumerate() {
            let is_dropped =
                |buffer: BufferId| dropped[buffer] && self.buffers[buffer].wait[0] < time;
            let start = order.len();
            missing
                .extend(touched.iter().filter(|&&buffer| time < self.commit && is_dropped(buffer)));
            while let Some(buffer) = missing.pop() {
                if std::mem::replace(&mut is_back[buffer], true) {
                    continue;
                }
                let Uses { writers, bytes, .. } = &self.buffers[buffer];
                order.extend(writers);
                let is_gone = |&&other: &&BufferId| {
                    let uses: &Uses = &self.buffers[other];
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

    /// A buffer begins a life whenever its first writer runs.
    fn requests(&self, order: &[usize]) -> Vec<Request> {
        let request = |(buffer, uses): (_, &Uses)| Request {
            buffer,
            nominal_bytes: uses.bytes,
            lives: SmallVec::new(),
        };
        let mut requests: Vec<Request> = self.buffers.iter().enumerate().map(request).collect();
        for (time, &kernel) in order.iter().enumerate() {
            for &buffer in &self.touches[kernel] {
                let (lives, first_writer) =
                    (&mut requests[buffer].lives, self.buffers[buffer].writers.first());
                match lives.last_mut() {
                    Some(life) if first_writer != Some(&kernel) || life[1] == time => {
                        life[1] = time
                    }
                    _ => lives.push([time; 2]),
                }
            }
        }
        for output in &self.program.outputs {
            requests[output.buffer]
                .lives
                .last_mut()
                .into_iter()
                .for_each(|life| life[1] = order.len());
        }
        requests.retain(|request| !request.lives.is_empty());
        requests
    }
}
