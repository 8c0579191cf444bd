//! Compiles a sealed graph to programs that a back end runs.
//!
//! 1. [`passes`] simplify the graph. They know constants, and never a variable's value. One of them
//!    matches [`patterns`] that have a fused kernel, such as attention.
//! 2. [`fusion`] decides which nodes share a kernel.
//! 3. [`lower`] turns nodes into kernels over buffers. Layout ops become strided views.
//! 4. [`storage`] decides which weights are kept only packed, and which in a narrow type.
//! 5. [`split`] sends what depends on weights alone to the assign program, and the rest to one step
//!    program per entry.
//! 6. [`grouping`] finds the kernels that a thread can run on a [`microbatch`] of its own.
//! 7. [`planner`] lets buffers that are never live together share an arena.
//! 8. If that arena does not fit a training step's budget, [`recompute`] trades time for memory.
#![forbid(unsafe_code)]

mod accesses;
#[cfg(test)]
mod audit;
mod cost;
mod fusion;
mod grouping;
pub(crate) mod kernel;
mod layout;
mod lower;
mod lowered;
pub(crate) mod microbatch;
mod passes;
mod patterns;
mod planner;
mod program;
mod recompute;
mod registers;
mod reshapes;
mod split;
mod storage;
mod strided;
mod tables;
mod target;
mod working_graph;

pub(crate) use kernel::Packing;
pub(crate) use layout::Layout;
pub(crate) use planner::ByteRange;
pub(crate) use program::{Compiled, Program, Space, StateBuffers, WeightLocation};
pub(crate) use target::Target;

use crate::error::Result;
use crate::graph::Structure;
use crate::memory::check_room;
use crate::tensor::DType;

/// `dtype` is the type in which the weights of products and embeddings are stored.
pub(crate) fn compile(graph: &Structure, target: Target, dtype: DType) -> Result<Compiled> {
    // A failed heap allocation aborts, so each stage first checks for its measured peak per node.
    let check = |nodes: usize, bytes_each: usize| {
        check_room(nodes * bytes_each)
            .map_err(|it| it.context(format_args!("compiling {nodes} nodes")))
    };
    check(graph.nodes.len(), 1024)?;
    let optimised = passes::optimise(graph)?;
    check(optimised.nodes.len(), 2560)?;
    let mut lowered = lower::lower(&optimised, graph, target);
    if target.gathers_packed {
        storage::gather_from_packed(&mut lowered);
    }
    storage::pack_in_place(&mut lowered);
    let dtype = if target.has_narrow_weights { dtype } else { DType::F32 };
    let dtypes = storage::narrow(&mut lowered, graph, dtype);
    Ok(split::split(lowered, &graph.entries, &dtypes, target))
}

#[cfg(test)]
mod tests;
