//! A copy of an output that stays on the GPU, for callers that cannot borrow from a session.

use super::workspace::Workspace;
use crate::backend::cuda::{ForeignStreams, ForeignWork};
use crate::error::Result;
use crate::memory::{Owner, Purpose, Region};
use crate::sync::lock;
use crate::tensor::{DType, Elements, Extents, TensorView};
use smallvec::SmallVec;
use std::sync::{Arc, Mutex, Weak};

/// A copy's memory, which another library's kernels may go on reading after the copy is dropped.
struct CopyMemory {
    region: Region,
    readers: ForeignWork,
}

impl Drop for CopyMemory {
    fn drop(&mut self) {
        self.readers.wait().ok();
    }
}

/// The memory of a dropped copy, which the next copy of that output takes over.
type Spare = Mutex<Option<CopyMemory>>;

/// An output that no later run changes.
pub struct DeviceOutput {
    dtype: DType,
    shape: Extents,
    /// It points into `memory`.
    elements: Elements<'static>,
    memory: Option<CopyMemory>,
    spare: Weak<Spare>,
}

impl DeviceOutput {
    /// The elements, on the GPU.
    pub fn view(&self) -> TensorView<'_> {
        TensorView::of(self.dtype, &self.shape, self.elements)
    }

    /// Keeps the elements as they are, even after a drop, until these streams have done what they have
    /// been given so far.
    pub fn keep_for(&mut self, streams: &ForeignStreams<'_>) -> Result<()> {
        match (&mut self.memory, self.elements) {
            (Some(memory), Elements::Gpu { index, .. }) => memory.readers.record(index, streams),
            _ => Ok(()),
        }
    }
}

impl Drop for DeviceOutput {
    fn drop(&mut self) {
        if let Some(spare) = self.spare.upgrade() {
            // The spare before is freed outside the lock, since that may wait.
            let former = std::mem::replace(&mut *lock(&spare), self.memory.take());
            drop(former);
        }
    }
}

/// With these, a loop that drops each copy after the next run takes no further memory.
pub(super) struct Spares {
    owner: Owner,
    /// One for each output, from the first copy on.
    each: Vec<Arc<Spare>>,
}

impl Spares {
    pub(super) fn new(owner: Owner) -> Self {
        Self { owner, each: Vec::new() }
    }

    pub(super) fn trim(&mut self) {
        self.each.clear();
    }
}

impl Workspace {
    /// Gives a copy for each output that stays on the GPU. The next run, of these inputs, fills them.
    pub(super) fn ask_for_copies(
        &mut self,
        inputs: &[TensorView<'_>],
    ) -> Result<Vec<DeviceOutput>> {
        self.bind(inputs)?;
        self.spares.each.resize_with(self.output_shapes.len(), Arc::default);
        let mut copies = Vec::with_capacity(self.spares.each.len());
        for (position, spare) in self.spares.each.iter().enumerate() {
            let view = self.output(position);
            let Elements::Gpu { index, length, .. } = view.elements() else { continue };
            let reused = lock(spare).take();
            let mut memory = reused.unwrap_or_else(|| CopyMemory {
                region: self.engine.region(&self.spares.owner, Purpose::Arena),
                readers: ForeignWork::default(),
            });
            if length > memory.region.len() {
                // Growing may move it.
                memory.readers.wait()?;
            }
            memory.region.regrow_to(length)?;
            let elements = Elements::Gpu { index, address: memory.region.address(), length };
            let (dtype, shape) = (view.dtype(), view.shape().into());
            let (memory, spare) = (Some(memory), Arc::downgrade(spare));
            copies.push(DeviceOutput { dtype, shape, elements, memory, spare });
        }
        let memories = copies.iter().filter_map(|copy| copy.memory.as_ref());
        let targets: SmallVec<[_; 8]> =
            memories.map(|memory| (memory.region.address(), &memory.readers)).collect();
        self.queue.copy_outputs_to(&targets)?;
        drop(targets);
        Ok(copies)
    }
}
