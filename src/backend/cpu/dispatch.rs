//! Hands each kernel of a program to its implementation.

use super::elementwise::{map, map_sum, update};
use super::frame::Frame;
use super::isa::Isa;
use super::matmul::{self, pack};
use super::threads::Team;
use super::{attention, gather, paged_attention, pool, reduce, rowwise, sample, unpool};
use crate::compile::Layout;
use crate::compile::kernel::{Kernel, Loop, Map, Update};
use crate::error::Result;

pub(super) fn cost(kernel: &Kernel, layout: &Layout) -> usize {
    match kernel {
        Kernel::Map(Map { count, code, .. }) | Kernel::Update(Update { count, code, .. }) => {
            map::cost(*count, code, layout)
        }
        Kernel::MatMul(kernel) => matmul::cost(kernel, layout),
        Kernel::Pool(kernel) => pool::cost(kernel, layout),
        Kernel::MapSum(kernel) => map_sum::cost(kernel, layout),
        Kernel::Unpool(kernel) => unpool::cost(kernel, layout),
        Kernel::RowWise(kernel) => rowwise::cost(kernel, layout),
        Kernel::Attention(kernel) => attention::cost(kernel, layout),
        Kernel::Reduce(kernel) => reduce::cost(kernel, layout),
        Kernel::Pack(kernel) => pack::cost(kernel, layout),
        // The products beside these cost more.
        Kernel::PagedAttention(_) | Kernel::Sample(_) => 0,
        Kernel::Gather(_) | Kernel::Scatter(_) | Kernel::Guard(_) | Kernel::Loop(_) => 0,
    }
}

#[inline(never)]
pub(super) fn run_kernels<I: Isa>(
    isa: I,
    kernels: &[Kernel],
    frame: &mut Frame,
    team: &mut Team,
) -> Result<()> {
    for kernel in kernels {
        let (inputs, output) = frame.open(kernel.output());
        match kernel {
            Kernel::Map(kernel) => map::run(isa, kernel, inputs, output, team),
            Kernel::Pack(kernel) => pack::run(isa, kernel, inputs, output, team),
            Kernel::MatMul(kernel) => matmul::run(isa, kernel, inputs, output, team),
            Kernel::Pool(kernel) => pool::run(isa, kernel, inputs, output, team),
            Kernel::MapSum(kernel) => map_sum::run(isa, kernel, inputs, output, team),
            Kernel::Unpool(kernel) => unpool::run(isa, kernel, inputs, output, team),
            Kernel::RowWise(kernel) => rowwise::run(isa, kernel, inputs, output, team),
            Kernel::Attention(kernel) => attention::run(isa, kernel, inputs, output, team),
            Kernel::PagedAttention(kernel) => {
                paged_attention::run(isa, kernel, inputs, output, team)?
            }
            Kernel::Sample(kernel) => sample::run(isa, kernel, inputs, output, team),
            Kernel::Reduce(kernel) => reduce::run(isa, kernel, inputs, output, team),
            Kernel::Gather(kernel) => gather::gather(kernel, inputs, output, I::PANEL)?,
            Kernel::Scatter(kernel) => gather::scatter(kernel, inputs, output)?,
            Kernel::Guard(kernel) => update::guard(isa, kernel, inputs, team)?,
            Kernel::Update(kernel) => update::run(isa, kernel, frame, team),
            Kernel::Loop(kernel) => run_loop(isa, kernel, frame, team)?,
        }
    }
    Ok(())
}

#[inline(never)]
fn run_loop<I: Isa>(isa: I, kernel: &Loop, frame: &mut Frame, team: &mut Team) -> Result<()> {
    let (Loop { reverse, items, carries, body, stacks, .. }, iterations) =
        (kernel, frame.size(kernel.iterations));
    for carry in carries {
        frame.copy((carry.initial, 0), (carry.current, 0), frame.size(carry.bytes));
    }
    for iteration in (0..iterations)
        .map(|iteration| if *reverse { iterations - 1 - iteration } else { iteration })
    {
        for item in items {
            let bytes = frame.size(item.slice_bytes);
            frame.copy((item.whole, iteration * bytes), (item.slice, 0), bytes);
        }
        run_kernels(isa, body, frame, team)?;
        for stack in stacks {
            let bytes = frame.size(stack.slice_bytes);
            frame.copy((stack.slice, 0), (stack.whole, iteration * bytes), bytes);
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
