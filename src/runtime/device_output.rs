//! A copy of an output that stays on the GPU, for callers that cannot borrow from a session.

use super::workspace::Workspace;
use crate::error::Result;
use crate::memory::{Owner, Purpose, Region};
use crate::sync::lock;
use crate::tensor::{DType, Elements, Extents, TensorView};
use smallvec::SmallVec;
use std::sync::{Arc, Mutex, Weak};

/// The memory of a dropped copy, which the next copy of that output takes over.
type Spare = Mutex<Option<Region>>;

/// An output that no later run changes.
pub struct DeviceOutput {
    dtype: DType,
    shape: Extents,
    /// It points into `memory`.
    elements: Elements<'static>,
    memory: Option<Region>,
    spare: Weak<Spare>,
}

impl DeviceOutput {
    /// The elements, on the GPU.
    pub fn view(&self) -> TensorView<'_> {
        TensorView::of(self.dtype, &self.shape, self.elements)
    }
}

impl Drop for DeviceOutput {
    fn drop(&mut self) {
        if let Some(spare) = self.spare.upgrade() {
            *lock(&spare) = self.memory.take();
        }
    }
}

/// Makes a session's copies. A loop that drops each after the next run takes no further memory.
pub(super) struct DeviceOutputs {
    owner: Owner,
    /// One for each output, from the first copy on.
    spares: Vec<Arc<Spare>>,
}

impl DeviceOutputs {
    pub(super) fn new(owner: Owner) -> Self {
        Self { owner, spares: Vec::new() }
    }

    /// Gives a copy for each output that stays on the GPU. The next run, of these inputs, fills them.
    pub(super) fn ask_for_copies(
        &mut self,
        workspace: &mut Workspace,
        inputs: &[TensorView<'_>],
    ) -> Result<Vec<DeviceOutput>> {
        workspace.bind(inputs)?;
        let mut addresses = SmallVec::<[u64; 8]>::new();
        self.spares.resize_with(workspace.output_shapes.len(), Arc::default);
        let mut copies = Vec::with_capacity(self.spares.len());
        for (position, spare) in self.spares.iter().enumerate() {
            let view = workspace.output(position);
            let Elements::Gpu { index, length, .. } = view.elements() else { continue };
            let (dtype, shape) = (view.dtype(), view.shape().into());
            let reused = lock(spare).take();
            let mut memory =
                reused.unwrap_or_else(|| workspace.engine.region(&self.owner, Purpose::Arena));
            memory.regrow_to(length)?;
            addresses.push(memory.address());
            let elements = Elements::Gpu { index, address: memory.address(), length };
            let (memory, spare) = (Some(memory), Arc::downgrade(spare));
            copies.push(DeviceOutput { dtype, shape, elements, memory, spare });
        }
        workspace.queue.copy_outputs_to(&addresses);
        Ok(copies)
    }

    pub(super) fn trim(&mut self) {
        self.spares.clear();
    }
}
