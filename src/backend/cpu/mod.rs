//! The CPU back end. Each kernel is written once, over [`Isa`], and compiled for every
//! instruction set.

mod attention;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod dispatch;
mod elementwise;
mod epilogue;
mod finite_weights;
mod frame;
mod gather;
#[cfg(test)]
mod guard_pages;
mod isa;
mod math;
mod matmul;
mod microbatch;
mod narrow;
mod paged_attention;
mod pool;
mod queue;
mod reduce;
mod restore;
mod rowwise;
mod sample;
mod simd;
mod strided;
mod target;
mod threads;
mod unpool;
#[cfg(feature = "cuda")]
mod upload;
mod vector;

pub use isa::InstructionSet;
pub(super) use matmul::pack::unpack;
pub(crate) use simd::prefetch;

use super::RunMemory;
use crate::compile::kernel::Kernel;
use crate::compile::{Layout, Program};
use crate::error::Result;
use dispatch::{cost, run_kernels};
use finite_weights::FiniteWeights;
use frame::Frame;
use isa::{AnyIsa, with_isa};
use matmul::row_layers::RowLayers;
use threads::{MIN_SCRATCH_ROWS, ScratchRow, Team, ThreadPool};

pub(crate) struct Cpu {
    isa: AnyIsa,
    pool: ThreadPool,
}

impl Cpu {
    /// Starts no thread. The pool's workers start with the first run that is large enough for them.
    pub(crate) fn new(wanted: Option<InstructionSet>, threads: usize) -> Result<Self> {
        Ok(Self { isa: AnyIsa::new(wanted)?, pool: ThreadPool::new(threads) })
    }

    pub(crate) fn instruction_set(&self) -> InstructionSet {
        self.isa.instruction_set()
    }

    #[inline]
    fn run(
        &self,
        program: &Program,
        layout: &Layout,
        row_layers: &RowLayers,
        finite_weights: &mut FiniteWeights,
        memory: RunMemory<'_>,
    ) -> Result<()> {
        let (mut frame, scratch) = Frame::new(program, layout, memory, finite_weights);
        #[cfg(test)]
        if let Some(fence) = guard_pages::FENCE.get() {
            return guard_pages::run(self, fence, program, frame);
        }
        let mut team = Team::new(&self.pool, scratch);
        if layout.has_microbatches {
            return with_isa!(self.isa, isa => microbatch::run_program(isa, program, &mut frame, &mut team));
        }
        let (before, after) = (
            &program.kernels[..row_layers.kernels.start],
            &program.kernels[row_layers.kernels.end..],
        );
        with_isa!(self.isa, isa => {
            if !before.is_empty() {
                run_kernels(isa, before, &mut frame, &mut team)?;
            }
            row_layers.run(isa, &mut frame);
            if after.is_empty() { Ok(()) } else { run_kernels(isa, after, &mut frame, &mut team) }
        })
    }

    /// Calls `lap` before the first kernel and after each, so that a profiler can time them.
    fn run_one_by_one(
        &self,
        program: &Program,
        layout: &Layout,
        finite_weights: &mut FiniteWeights,
        memory: RunMemory<'_>,
        lap: &mut dyn FnMut(),
    ) -> Result<()> {
        let (mut frame, scratch) = Frame::new(program, layout, memory, finite_weights);
        let mut team = Team::new(&self.pool, scratch);
        lap();
        program.kernels.chunks(1).try_for_each(|kernel| {
            with_isa!(self.isa, isa => run_kernels(isa, kernel, &mut frame, &mut team))
                .map(|()| lap())
        })
    }

    /// Starts the worker threads if a kernel of the program, or a group of them, is large enough to be split.
    fn start_threads_for(&self, program: &Program, layout: &Layout) {
        self.pool.start_if_worthwhile(|| {
            // A group that takes this batch whole may cut a smaller one, whose run must start nothing.
            let groups = program.groups.iter().filter(|group| layout.size(group.items) > 1);
            let costs = groups
                .map(|it| microbatch::total_cost(&program.kernels[it.kernels.clone()], layout));
            costs.chain(program.all_kernels().map(|kernel| cost(kernel, layout))).max().unwrap_or(0)
        });
    }

    pub(crate) fn threads(&self) -> usize {
        self.pool.threads()
    }
}

/// The calling thread's scratch memory, which follows the program's buffers in the arena.
fn scratch_bytes(program: &Program) -> usize {
    let rows = program.all_kernels().map(|kernel| match kernel {
        Kernel::MatMul(product) => matmul::scratch_rows(product),
        _ => 0,
    });
    rows.fold(MIN_SCRATCH_ROWS, usize::max) * size_of::<ScratchRow>()
}

#[cfg(test)]
mod tests;
