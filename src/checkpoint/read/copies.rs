//! Copies of a checkpoint's tensors in the host's memory, which stay as they are whatever becomes
//! of their source.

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

    /// Replaces the copies with those of the tensors that are `wanted`.
    pub(crate) fn fill(
        &mut self,
        tensors: &[StoredTensor],
        wanted: impl Iterator<Item = usize> + Clone,
        source: &mut dyn TensorData,
    ) -> Result<()> {
        self.starts.resize(tensors.len(), 0);
        let mut end = 0;
        for index in wanted.clone() {
            self.starts[index] = end;
            end += tensors[index].byte_length()?.next_multiple_of(ALIGNMENT);
        }
        self.memory.grow_to(end)?;
        for index in wanted {
            let to = &mut self.memory.bytes_mut()[self.starts[index]..];
            tensors[index].read_into(index, source, to)?;
        }
        Ok(())
    }
}

impl TensorData for HostCopies {
    fn read(&mut self, tensor: usize, range: Range<usize>) -> Result<&[u8]> {
        SharedData::read(self, tensor, range, &mut [])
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
        Ok(&self.memory.bytes()[self.starts[tensor]..][range])
    }
}
