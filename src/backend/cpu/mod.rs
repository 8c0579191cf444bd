//! The CPU back end. Each kernel is written once, over [`Isa`], and compiled for every
//! instruction set.

#[cfg(test)]
mod apart;
mod attention;
mod block;
#[cfg(feature = "cuda")]
mod bulk;
mod epilogue;
mod floats;
mod frame;
mod gather;
mod isa;
mod lanes;
mod lines;
mod map;
mod math;
mod matmul;
mod outliers;
mod pack;
#[cfg(target_arch = "x86_64")]
mod pinned;
mod queue;
mod reduce;
mod row;
mod staging;
mod steps;
mod strided;
mod sums;
mod target;
mod threads;
mod tile;
mod transpose;
mod unpool;
mod update;
mod window;
mod winograd;

pub use isa::InstructionSet;
#[cfg(feature = "data")]
pub(crate) use lanes::prefetch;
pub(super) use pack::unpack;

use super::Memory;
use crate::compile::kernel::{Kernel, Loop, Map, Update};
use crate::compile::{Layout, Packing, Program};
use crate::error::Result;
use frame::Frame;
use isa::{Chosen, Isa, with_isa};
use threads::{Crew, FEWEST_SCRATCH_ROWS, Pool, ScratchRow};

/// An instruction set and a pool of threads.
pub(crate) struct Cpu {
    isa: Chosen,
    pool: Pool,
}

impl Cpu {
    /// Starts no thread: that waits for work that is worth it.
    pub(crate) fn new(wanted: Option<InstructionSet>, threads: usize) -> Result<Self> {
        Ok(Self { isa: Chosen::new(wanted)?, pool: Pool::new(threads) })
    }

    pub(crate) fn instruction_set(&self) -> InstructionSet {
        self.isa.instruction_set()
    }

    #[inline]
    fn run(&self, program: &Program, layout: &Layout, memory: Memory<'_>) -> Result<()> {
        let (mut frame, scratch) = Frame::new(program, layout, memory);
        #[cfg(test)]
        if let Some(guard) = apart::GUARD.get() {
            return apart::run(self, guard, program, frame);
        }
        let mut crew = Crew::new(&self.pool, scratch);
        with_isa!(self.isa, isa => run_kernels(isa, &program.kernels, &mut frame, &mut crew))
    }

    /// Calls `lap` before the first kernel and after each, so that a profiler can time them.
    fn run_one_by_one(
        &self,
        program: &Program,
        layout: &Layout,
        memory: Memory<'_>,
        lap: &mut dyn FnMut(),
    ) -> Result<()> {
        let (mut frame, scratch) = Frame::new(program, layout, memory);
        let mut crew = Crew::new(&self.pool, scratch);
        lap();
        program.kernels.chunks(1).try_for_each(|kernel| {
            with_isa!(self.isa, isa => run_kernels(isa, kernel, &mut frame, &mut crew))
                .map(|()| lap())
        })
    }

    /// Starts the worker threads if a kernel of the program is large enough to be split.
    fn start_threads_for(&self, program: &Program, layout: &Layout) {
        self.pool.start_if_worth(|| largest_cost(&program.kernels, layout));
    }

    fn pack_rows(&self, packing: Packing, first: usize, values: &[f32], to: &mut [f32]) {
        with_isa!(self.isa, isa => pack::pack_rows(isa, packing, first, values, to))
    }

    pub(crate) fn all_finite(&self, values: &[f32]) -> bool {
        with_isa!(self.isa, isa => math::all_below(isa, values, f32::INFINITY))
    }
}

/// What a caller's arena needs beyond the program's buffers.
fn scratch_bytes(program: &Program) -> usize {
    let rows = program.all_kernels().map(|kernel| match kernel {
        Kernel::MatMul(product) => matmul::scratch_rows(product),
        _ => 0,
    });
    rows.fold(FEWEST_SCRATCH_ROWS, usize::max) * size_of::<ScratchRow>()
}

fn largest_cost(kernels: &[Kernel], layout: &Layout) -> usize {
    let cost = |kernel: &Kernel| match kernel {
        Kernel::Map(Map { count, code, .. }) | Kernel::Update(Update { count, code, .. }) => {
            map::cost(*count, code, layout)
        }
        Kernel::MatMul(kernel) => matmul::cost(kernel, layout),
        Kernel::Pool(kernel) => window::cost(kernel, layout),
        Kernel::Sums(kernel) => sums::cost(kernel, layout),
        Kernel::Unpool(kernel) => unpool::cost(kernel, layout),
        Kernel::Lines(kernel) => lines::cost(kernel, layout),
        Kernel::Attention(kernel) => attention::cost(kernel, layout),
        Kernel::Reduce(kernel) => reduce::cost(kernel, layout),
        Kernel::Loop(kernel) => largest_cost(&kernel.body, layout),
        Kernel::Pack(kernel) => pack::cost(kernel, layout),
        Kernel::Gather(_) | Kernel::Scatter(_) | Kernel::Guard(_) => 0,
    };
    kernels.iter().map(cost).max().unwrap_or(0)
}

#[inline(never)]
fn run_kernels<I: Isa>(
    isa: I,
    kernels: &[Kernel],
    frame: &mut Frame,
    crew: &mut Crew,
) -> Result<()> {
    for kernel in kernels {
        let (inputs, output) = frame.open(kernel.output());
        match kernel {
            Kernel::Map(kernel) => map::run(isa, kernel, inputs, output, crew),
            Kernel::Pack(kernel) => pack::run(isa, kernel, inputs, output, crew),
            Kernel::MatMul(kernel) => matmul::run(isa, kernel, inputs, output, crew),
            Kernel::Pool(kernel) => window::run(isa, kernel, inputs, output, crew),
            Kernel::Sums(kernel) => sums::run(isa, kernel, inputs, output, crew),
            Kernel::Unpool(kernel) => unpool::run(isa, kernel, inputs, output, crew),
            Kernel::Lines(kernel) => lines::run(isa, kernel, inputs, output, crew),
            Kernel::Attention(kernel) => attention::run(isa, kernel, inputs, output, crew),
            Kernel::Reduce(kernel) => reduce::run(isa, kernel, inputs, output, crew),
            Kernel::Gather(kernel) => gather::gather(kernel, inputs, output)?,
            Kernel::Scatter(kernel) => gather::scatter(kernel, inputs, output)?,
            Kernel::Guard(kernel) => update::guard(isa, kernel, inputs, crew)?,
            Kernel::Update(kernel) => update::run(isa, kernel, frame, crew),
            Kernel::Loop(kernel) => run_loop(isa, kernel, frame, crew)?,
        }
    }
    Ok(())
}

#[inline(never)]
fn run_loop<I: Isa>(isa: I, kernel: &Loop, frame: &mut Frame, crew: &mut Crew) -> Result<()> {
    let (Loop { reverse, items, carries, body, stacks, .. }, turns) =
        (kernel, frame.size(kernel.turns));
    for carry in carries {
        frame.copy((carry.initial, 0), (carry.current, 0), frame.size(carry.bytes));
    }
    for turn in (0..turns).map(|turn| if *reverse { turns - 1 - turn } else { turn }) {
        for item in items {
            let bytes = frame.size(item.slice_bytes);
            frame.copy((item.whole, turn * bytes), (item.slice, 0), bytes);
        }
        run_kernels(isa, body, frame, crew)?;
        for stack in stacks {
            let bytes = frame.size(stack.slice_bytes);
            frame.copy((stack.slice, 0), (stack.whole, turn * bytes), bytes);
        }
        for carry in carries {
            frame.copy((carry.next, 0), (carry.current, 0), frame.size(carry.bytes));
        }
    }
    for carry in carries {
        frame.copy((carry.current, 0), (carry.last, 0), frame.size(carry.bytes));
    }
    Ok(())
}

#[cfg(test)]
mod tests;
