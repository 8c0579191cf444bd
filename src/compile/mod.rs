//! From a sealed graph to programs that a back end runs.
//!
//! 1. [`passes`] simplify the graph. They know constants, and never a variable's value. The last
//!    one makes the [`choice`] of fused kernels.
//! 2. [`fusion`] decides which nodes share a kernel.
//! 3. [`lower`] turns nodes into kernels over buffers. Layout ops become strided views.
//! 4. [`split`] sends what depends on weights alone to the assign program, and the rest to one
//!    step program per entry.
//! 5. [`planner`] lets buffers that are never live together share an arena.
//! 6. If that arena does not fit a training step's budget, [`recompute`] trades time for it.
#![forbid(unsafe_code)]

#[cfg(test)]
mod audit;
mod choice;
mod fusion;
pub(crate) mod kernel;
mod lower;
mod passes;
mod planner;
mod program;
mod recompute;
pub(crate) mod registers;
mod split;
mod strided;
mod work;

pub(crate) use planner::Extent;
pub(crate) use program::{Compiled, Home, Layout, Packing, Program, Space, StateBuffers};

use crate::error::Result;
use crate::graph::Structure;
use crate::memory::check_room;

/// What the compiler has to know about a back end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    /// Columns per panel of a packed matrix.
    pub(crate) panel_width: usize,
    /// Whether a packed matrix is row-major, with its rows padded to whole panels. Otherwise one
    /// panel follows another.
    pub(crate) packs_row_major: bool,
    /// The elements in a register, where elementwise code is interpreted a block at a time. A load
    /// that gives the same values for every block then keeps its register.
    pub(crate) register_length: Option<usize>,
    /// Whether an epilogue can clamp to [`Bounds`](kernel::Bounds).
    pub(crate) fuses_clamp: bool,
    /// Whether there is a kernel for [`Sums`](kernel::Sums), which never stores its terms.
    pub(crate) fuses_sum: bool,
    /// Whether a product can take an [`Unpacked`](kernel::Unpacked) right operand.
    pub(crate) packs_on_the_fly: bool,
    /// Whether 3×3 convolutions can use Winograd's algorithm.
    pub(crate) has_winograd: bool,
}

pub(crate) fn compile(graph: &Structure, target: Target) -> Result<Compiled> {
    // The heap aborts when it is full. These are the most that each stage was seen to take of it.
    let check = |nodes: usize, bytes_each: usize| {
        check_room(nodes * bytes_each)
            .map_err(|it| it.context(format_args!("compiling {nodes} nodes")))
    };
    check(graph.nodes.len(), 1024)?;
    let draft = passes::optimise(graph)?;
    check(draft.nodes.len(), 2560)?;
    let lowered = lower::lower(&draft, graph, target);
    Ok(split::split(lowered, &graph.entries))
}

#[cfg(test)]
mod tests;
