//! What the compiler produces. It is immutable and shared; what depends on a run's sizes is a
//! [`Layout`], which each session keeps for itself.

use super::kernel::{BufferId, Kernel, Packing, SizeId};
use super::layout::Layout;
use super::microbatch::KernelGroup;
use super::planner::{ArenaPlan, ByteRange};
use crate::graph::Origin;
use crate::tensor::{DType, Dim, Tensor};
use std::sync::Arc;

/// Evaluates a size with a fixed guess for every name, so that the compiler can compare sizes.
pub(super) fn nominal(dim: &Dim) -> i64 {
    dim.evaluate(&|_| Some(64)).unwrap_or(0)
}

pub(crate) struct Compiled {
    /// For each variable, where a restore writes it.
    pub(crate) weights: Vec<WeightLocation>,
    /// Computes the rest of a bank from the variables. Its sizes are all fixed.
    pub(crate) assign: Program,
    /// There is one program for each entry.
    pub(crate) steps: Vec<Program>,
    pub(crate) bank_bytes: usize,
    /// Each constant, and where it goes in the block of constants.
    pub(crate) constants: Vec<(Arc<Tensor>, ByteRange)>,
    pub(crate) constant_bytes: usize,
}

/// Where in a bank a variable is stored, and from where it can be read back.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WeightLocation {
    pub(crate) range: ByteRange,
    /// The variable's own type, or the narrow type that it is stored in.
    pub(crate) dtype: DType,
    /// Set if the variable is kept only as panels for the matrix kernel.
    pub(crate) packing: Option<Packing>,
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
    /// A microbatch's own part of its group's workspace.
    Local,
    /// A microbatch's items in a buffer of the whole batch.
    Slab {
        whole: BufferId,
        item_bytes: SizeId,
    },
}

/// The buffers from which a run reads a state and to which it writes the next. They are the same
/// buffer if the state is only appended to, as a KV cache is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StateBuffers {
    pub(crate) current: BufferId,
    pub(crate) next: BufferId,
}

#[derive(Clone)]
pub(crate) struct OutputBuffer {
    pub(crate) buffer: BufferId,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<SizeId>,
}

#[derive(Clone)]
pub(crate) struct Program {
    pub(crate) kernels: Vec<Kernel>,
    /// The runs of those kernels that can take a batch in parts, in their order.
    pub(crate) groups: Vec<KernelGroup>,
    /// The size of each input, in bytes.
    pub(crate) inputs: Vec<SizeId>,
    pub(crate) outputs: Vec<OutputBuffer>,
    pub(crate) state: Vec<StateBuffers>,
    /// The space of each buffer, by its id.
    pub(crate) spaces: Vec<Space>,
    pub(super) buffer_bytes: Vec<SizeId>,
    /// For each buffer, the origin of the node that it was made for.
    pub(crate) origins: Vec<Option<Origin>>,
    /// The sizes that depend on this program's inputs.
    pub(super) varying_sizes: Vec<(SizeId, Dim)>,
    pub(super) plan: ArenaPlan,
    /// The part of a layout that is the same in every run.
    pub(super) template: Layout,
}

impl Program {
    /// Visits every kernel, those inside loops too.
    pub(crate) fn all_kernels(&self) -> impl Iterator<Item = &Kernel> {
        self.kernels.iter().flat_map(|kernel| match kernel {
            Kernel::Loop(repeated) => &repeated.body[..],
            _ => std::slice::from_ref(kernel),
        })
    }

    /// Whether a run can fail because of its data: a bad index, or a value that is not finite.
    pub(crate) fn may_refuse(&self) -> bool {
        self.all_kernels().any(|kernel| {
            matches!(kernel, Kernel::Gather(_) | Kernel::Scatter(_) | Kernel::Guard(_))
        })
    }

    /// The bytes of the buffers that a kernel reads or writes, each counted once and whole.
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

    /// A new layout to [`bind`](Self::bind). The assign program's needs no binding.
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

    /// A copy of the layout, with the buffers where this program's plan puts them.
    pub(super) fn placed(&self, layout: &Layout) -> Layout {
        let mut layout = layout.clone();
        self.place(&mut layout);
        layout
    }

    fn place(&self, layout: &mut Layout) {
        layout.has_microbatches = false;
        self.groups.iter().for_each(|group| group.bind(&self.kernels, layout));
        let Layout { sizes, ranges, arena_bytes, .. } = layout;
        let bytes = |buffer: BufferId| sizes[self.buffer_bytes[buffer].0].max(0) as usize;
        *arena_bytes = self.plan.place(bytes, ranges);
        self.groups.iter().for_each(|group| group.enter_workspace(ranges));
    }
}
