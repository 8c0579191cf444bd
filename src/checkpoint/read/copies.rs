//! Copies of a checkpoint's tensors in the host's memory, which stay as they are whatever becomes
//! of their source.

use super::window::READ_AHEAD;
use crate::checkpoint::{SharedData, StoredTensor, TensorData};
use crate::error::Result;
use crate::memory::{ALIGNMENT, Region};
use std::ops::Range;

pub(crate) struct HostCopies {
    memory: Region,
    /// Per tensor.
    starts: Vec<usize>,
}

impl HostCopies {
    pub(crate) fn new(memory: Region) -> Self {
        Self { memory, starts: Vec::new() }
    }

    /// Replaces the copies with those of the tensors that are `wanted`. Each comes with whether its
    /// changes are wanted in place of its data.
    pub(crate) fn fill(
        &mut self,
        tensors: &[StoredTensor],
        wanted: impl Iterator<Item = (usize, bool)> + Clone,
        source: &mut dyn TensorData,
    ) -> Result<()> {
        self.starts.resize(tensors.len(), 0);
        let mut end = 0;
        for (index, as_changes) in wanted.clone() {
            let stored = &tensors[index];
            let bytes = if as_changes { stored.changes_bytes() } else { stored.byte_length() };
            self.starts[index] = end;
            end += bytes?.next_multiple_of(ALIGNMENT);
        }
        self.memory.grow_to(end)?;
        for (index, as_changes) in wanted {
            let (stored, to) = (&tensors[index], self.bytes_mut(index));
            if !as_changes {
                stored.read_into(index, source, to)?;
                continue;
            }
            let parts = to[..stored.changes_bytes()?].chunks_mut(READ_AHEAD);
            for (part, start) in parts.zip((0..).step_by(READ_AHEAD)) {
                part.copy_from_slice(source.read_changes(index, start..start + part.len())?);
            }
        }
        Ok(())
    }

    /// A tensor's copy, and all that lies after it.
    pub(crate) fn bytes(&self, tensor: usize) -> &[u8] {
        &self.memory.bytes()[self.starts[tensor]..]
    }

    pub(crate) fn bytes_mut(&mut self, tensor: usize) -> &mut [u8] {
        &mut self.memory.bytes_mut()[self.starts[tensor]..]
    }
}

impl TensorData for HostCopies {
    fn read(&mut self, tensor: usize, range: Range<usize>) -> Result<&[u8]> {
        Ok(&self.bytes(tensor)[range])
    }

    fn read_changes(&mut self, tensor: usize, range: Range<usize>) -> Result<&[u8]> {
        Ok(&self.bytes(tensor)[range])
    }

    fn share(&mut self, _tensors: &[usize]) -> Result<Option<Box<dyn SharedData + '_>>> {
        Ok(Some(Box::new(&*self)))
    }
}

impl SharedData for HostCopies {
    fn has(&self, _tensor: usize) -> bool {
        true
    }

    fn read<'a>(&'a self, tensor: usize, range: Range<usize>, _: &'a mut [u8]) -> Result<&'a [u8]> {
        Ok(&self.bytes(tensor)[range])
    }
}
