//! Runs a [group of kernels](crate::compile::microbatch) a few items at a time, and chooses how few.
#![allow(unsafe_code)]

use super::dispatch::{cost, run_kernels};
use super::frame::Frame;
use super::isa::Isa;
use super::threads::Team;
use super::threads::partition::{Batch, items_per_microbatch};
use crate::compile::kernel::Kernel;
use crate::compile::microbatch::{GroupAtSizes, KernelGroup};
use crate::compile::{Layout, Program};
use crate::error::Result;

#[cfg(test)]
thread_local! {
    /// Tests set this to cut even the smallest batch.
    pub(super) static FORCED: std::cell::Cell<Option<usize>> = const { std::cell::Cell::new(None) };
}

pub(super) fn choose(group: &GroupAtSizes<'_>, threads: usize) -> Option<usize> {
    #[cfg(test)]
    if let Some(items) = FORCED.get() {
        return Some(items);
    }
    let &GroupAtSizes { kernels, layout, items, local_bytes } = group;
    let efficient_items = |kernel: &Kernel| {
        let Kernel::MatMul(product) = kernel else { return None };
        let rows = (layout.size(product.m) / items).max(1);
        Some(super::matmul::efficient_rows(product, layout).div_ceil(rows))
    };
    let efficient_items = kernels.iter().filter_map(efficient_items).max().unwrap_or(1);
    let cost = total_cost(kernels, layout);
    items_per_microbatch(Batch { items, cost, local_bytes, efficient_items }, threads)
}

pub(super) fn total_cost(kernels: &[Kernel], layout: &Layout) -> usize {
    kernels.iter().map(|kernel| cost(kernel, layout)).fold(0, usize::saturating_add)
}

#[inline(never)]
pub(super) fn run_program<I: Isa>(
    isa: I,
    program: &Program,
    frame: &mut Frame,
    team: &mut Team,
) -> Result<()> {
    let mut done = 0;
    for group in &program.groups {
        if frame.size(group.microbatch) > 0 {
            run_kernels(isa, &program.kernels[done..group.kernels.start], frame, team)?;
            let cost = total_cost(&program.kernels[group.kernels.clone()], frame);
            run_group(isa, group, cost, frame, team);
            done = group.kernels.end;
        }
    }
    run_kernels(isa, &program.kernels[done..], frame, team)
}

fn run_group<I: Isa>(isa: I, group: &KernelGroup, cost: usize, frame: &mut Frame, team: &mut Team) {
    let (items, full) = (frame.size(group.items), frame.size(group.microbatch));
    let (count, threads, frame) = (items.div_ceil(full), team.threads_for(cost), &*frame);
    team.spread(threads, count, move |index, thread, scratch| {
        // A thread reuses its memory, which is then in its cache. If there are few microbatches, the
        // workspace has room only for each at its own size.
        let slot = if count > threads { thread } else { index };
        let own = index * full..items.min((index + 1) * full);
        // SAFETY: the frame was borrowed mutably, and no other task has these items or this slot.
        let mut frame = unsafe { frame.for_microbatch(group, own, slot) };
        let body = &group.bodies[usize::from(index + 1 == count)];
        run_kernels(isa, body, &mut frame, &mut Team::alone(scratch))
            .expect("no kernel of a group can refuse its data");
    });
}
