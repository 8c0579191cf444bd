//! What the compiler produces. It is immutable and shared; what depends on a run's sizes is a
//! [`Layout`], which each session keeps for itself.

use super::kernel::{BufferId, Kernel, Size};
use super::planner::{Extent, Plan};
use crate::graph::Origin;
use crate::tensor::{DType, Dim, Tensor};
use std::sync::Arc;

/// A size's value when the compiler has to compare it, with every named size at one guess.
pub(super) fn nominal(dim: &Dim) -> i64 {
    dim.evaluate(&|_| Some(64)).unwrap_or(0)
}

pub(crate) struct Compiled {
    /// Per variable: where its assign op puts what its slot is fed.
    pub(crate) homes: Vec<Home>,
    /// Derives the rest of a bank from the homes. Its sizes are all fixed.
    pub(crate) assign: Program,
    /// Per entry.
    pub(crate) steps: Vec<Program>,
    pub(crate) bank_bytes: usize,
    /// Each constant, and where it goes in the block of constants.
    pub(crate) constants: Vec<(Arc<Tensor>, Extent)>,
    pub(crate) constant_bytes: usize,
}

/// The one place in a bank from which a variable's value can be read back.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Home {
    pub(crate) extent: Extent,
    /// Set if the variable is kept only as panels for the matrix kernel.
    pub(crate) packing: Option<Packing>,
}

/// How a dense tensor maps to the panels of a `[k, n]` matrix.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packing {
    pub(crate) k: usize,
    pub(crate) n: usize,
    /// The tensor is `[n, k]`, as PyTorch's weights are.
    pub(crate) by_columns: bool,
    /// As for [`Pack`](super::kernel::Pack). More than one only with `by_columns`.
    pub(crate) taps: usize,
}

/// The block of memory that a buffer lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Arena,
    Bank,
    Constants,
    Input(usize),
    /// What a session keeps between runs.
    State,
}

/// Where a step finds a state, and where it leaves the next. They are one if it appends.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StateBuffers {
    pub(crate) current: BufferId,
    pub(crate) next: BufferId,
    /// At its capacity.
    pub(crate) bytes: Size,
}

#[derive(Clone)]
pub(crate) struct Output {
    pub(crate) buffer: BufferId,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<Size>,
}

#[derive(Clone)]
pub(crate) struct Program {
    pub(crate) kernels: Vec<Kernel>,
    /// The bytes of each input.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(crate) inputs: Vec<Size>,
    pub(crate) outputs: Vec<Output>,
    pub(crate) state: Vec<StateBuffers>,
    /// Per buffer.
    pub(crate) spaces: Vec<Space>,
    pub(super) buffer_bytes: Vec<Size>,
    /// Per buffer, where the node that it was made for comes from.
    pub(crate) origins: Vec<Option<Origin>>,
    /// The sizes that depend on this program's inputs.
    pub(super) varying_sizes: Vec<(Size, Dim)>,
    pub(super) plan: Plan,
    /// Holds all that is the same in every run.
    pub(super) template: Layout,
}

/// A program's sizes and offsets for one set of input shapes.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub(super) sizes: Vec<i64>,
    pub(super) extents: Vec<Extent>,
    pub(super) arena_bytes: usize,
}

impl Program {
    /// Visits every kernel, those inside loops too.
    pub(crate) fn all_kernels(&self) -> impl Iterator<Item = &Kernel> {
        self.kernels.iter().flat_map(|kernel| match kernel {
            Kernel::Loop(repeated) => &repeated.body[..],
            _ => std::slice::from_ref(kernel),
        })
    }

    /// Whether the values that it meets can make a run fail.
    pub(crate) fn may_refuse(&self) -> bool {
        self.all_kernels().any(|kernel| {
            matches!(kernel, Kernel::Gather(_) | Kernel::Scatter(_) | Kernel::Guard(_))
        })
    }

    /// Those of the buffers that a kernel reads or writes, each counted once and whole.
    pub(crate) fn bytes_touched(&self, kernel: &Kernel, layout: &Layout) -> usize {
        let mut buffers = kernel.reads();
        buffers.extend(kernel.writes());
        buffers.sort_unstable();
        buffers.dedup();
        if let Kernel::Update(update) = kernel {
            buffers.extend(update.stores.iter().map(|store| store.0));
            buffers.extend(update.stores[1..].iter().map(|store| store.0));
        }
        let bytes = buffers.into_iter().map(|buffer| layout.size(self.buffer_bytes[buffer]));
        bytes.fold(0, usize::saturating_add)
    }

    /// A layout to [`bind`](Self::bind). That of the assign program is ready as it is.
    pub(crate) fn layout(&self) -> Layout {
        self.template.clone()
    }

    /// Evaluates the sizes and places the buffers, allocating nothing. `None` if a size overflows
    /// or divides by zero.
    pub(crate) fn bind(
        &self,
        layout: &mut Layout,
        size: &impl Fn(&str) -> Option<i64>,
    ) -> Option<()> {
        for (slot, dim) in &self.varying_sizes {
            layout.sizes[slot.0] = dim.evaluate(size)?;
        }
        self.place(layout);
        Some(())
    }

    /// Places the state, and gives the size of its block. Runs take turns at being `flipped`, so
    /// that each finds its state where the one before has left it.
    pub(crate) fn place_state(&self, layout: &mut Layout, flipped: bool) -> usize {
        let mut top = 0;
        for &StateBuffers { current, next, bytes } in &self.state {
            let order = if flipped { [next, current] } else { [current, next] };
            for &buffer in &order[..if current == next { 1 } else { 2 }] {
                layout.extents[buffer] = Extent { start: top, bytes: layout.size(bytes) };
                top = layout.extents[buffer].padded_end();
            }
        }
        top
    }

    /// Where [`place_state`](Self::place_state) puts state number `index`, or past the last one the
    /// size of the block. It needs no layout, and only the sizes of the state.
    pub(crate) fn state_start(
        &self,
        index: usize,
        size: &impl Fn(&str) -> Option<i64>,
        flipped: bool,
    ) -> usize {
        let mut top = 0usize;
        for (other, state) in self.state.iter().enumerate() {
            let varying = self.varying_sizes.iter().find(|varying| varying.0 == state.bytes);
            let bytes = varying.map_or(Some(self.template.sizes[state.bytes.0]), |varying| {
                varying.1.evaluate(size)
            });
            let room = Extent { start: 0, bytes: bytes.unwrap_or(i64::MAX) as usize }.padded_end();
            let spare = if state.current == state.next { 0 } else { room };
            if other == index {
                return top + if flipped { spare } else { 0 };
            }
            top = top.saturating_add(room).saturating_add(spare);
        }
        top
    }

    pub(super) fn place(&self, layout: &mut Layout) {
        let Layout { sizes, extents, arena_bytes } = layout;
        let bytes = |buffer: BufferId| sizes[self.buffer_bytes[buffer].0].max(0) as usize;
        *arena_bytes = self.plan.place(bytes, extents);
    }
}

impl Layout {
    /// An offset or a stride.
    #[inline(always)]
    pub(crate) fn signed(&self, size: Size) -> isize {
        self.sizes[size.0] as isize
    }

    /// A length or a count.
    #[inline(always)]
    pub(crate) fn size(&self, size: Size) -> usize {
        self.sizes[size.0] as usize
    }

    /// Where a buffer lies in its space. An input is all of its own space, and has no extent.
    #[inline(always)]
    pub(crate) fn extent(&self, buffer: BufferId) -> Extent {
        self.extents[buffer]
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn sizes(&self) -> &[i64] {
        &self.sizes
    }

    #[inline]
    pub(crate) fn arena_bytes(&self) -> usize {
        self.arena_bytes
    }
}
