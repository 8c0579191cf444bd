//! Compiles a sealed graph to programs that a back end runs.
//!
//! 1. [`passes`] simplify the graph. They know constants, and never a variable's value. One of them
//!    matches [`patterns`] that have a fused kernel, such as attention.
//! 2. [`fusion`] decides which nodes share a kernel.
//! 3. [`lower`] turns nodes into kernels over buffers. Layout ops become strided views.
//! 4. [`split`] sends what depends on weights alone to the assign program, and the rest to one step
//!    program per entry.
//! 5. [`planner`] lets buffers that are never live together share an arena.
//! 6. If that arena does not fit a training step's budget, [`recompute`] trades time for memory.
#![forbid(unsafe_code)]

#[cfg(test)]
mod audit;
mod cost;
mod fusion;
pub(crate) mod kernel;
mod lower;
mod lowered;
mod passes;
mod patterns;
mod planner;
mod program;
mod recompute;
mod registers;
mod split;
mod strided;
mod target;
mod working_graph;

pub(crate) use planner::ByteRange;
pub(crate) use program::{Compiled, Layout, Packing, Program, Space, StateBuffers, WeightLocation};
pub(crate) use target::Target;

use crate::error::Result;
use crate::graph::Structure;
use crate::memory::check_room;

pub(crate) fn compile(graph: &Structure, target: Target) -> Result<Compiled> {
    // A failed heap allocation aborts, so each stage first checks for its measured peak per node.
    let check = |nodes: usize, bytes_each: usize| {
        check_room(nodes * bytes_each)
            .map_err(|it| it.context(format_args!("compiling {nodes} nodes")))
    };
    check(graph.nodes.len(), 1024)?;
    let optimised = passes::optimise(graph)?;
    check(optimised.nodes.len(), 2560)?;
    let lowered = lower::lower(&optimised, graph, target);
    Ok(split::split(lowered, &graph.entries))
}

#[cfg(test)]
mod tests;
