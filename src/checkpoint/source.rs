//! Where new weights come from: a checkpoint or tensors in memory, bound to a model's variables.

use super::read::rearrange::Transposing;
use super::{
    Binding, BoundTensors, Catalog, FilesRead, HostCopies, InMemory, ReadBuffers, Reader, Stamp,
    TensorData, Variables,
};
use crate::error::Result;
use crate::memory::Region;
use std::time::{Instant, SystemTime};

/// Tensors whose names, shapes and types fit the model. Their values have not been read yet.
pub(crate) struct WeightSource<'a> {
    pub(crate) bound: BoundTensors,
    /// Gives the values as the variables need them, transposed where a rule says so.
    pub(crate) data: Box<dyn TensorData + 'a>,
    pub(crate) stamp: Stamp,
    /// It lists no files for tensors in memory.
    pub(crate) files_read: FilesRead,
    pub(crate) opened: Instant,
    /// An adapter is merged into the values, so they must not be rounded.
    pub(crate) has_adapter: bool,
}

impl<'a> WeightSource<'a> {
    pub(crate) fn file(
        (mut reader, catalog): (Reader<'a>, Catalog),
        variables: &Variables,
        binding: &Binding,
    ) -> Result<Self> {
        let mut bound = reader.bind(binding, variables, catalog)?;
        let (stamp, files_read, opened) = (reader.stamp, reader.files_read(), reader.started);
        let scratch = reader.take_scratch()?;
        let data = Transposing::wrap(reader, &mut bound.tensors, &bound.transposed, scratch);
        Ok(Self { bound, data, stamp, files_read, opened, has_adapter: false })
    }

    pub(crate) fn memory(
        (tensors, catalog): (InMemory<'a>, Catalog),
        variables: &Variables,
        binding: &Binding,
        buffers: &'a mut ReadBuffers,
    ) -> Result<Self> {
        let mut bound = buffers.caches.bind(binding, variables, catalog)?;
        let scratch = &mut buffers.transposed;
        let data = Transposing::wrap(tensors, &mut bound.tensors, &bound.transposed, scratch);
        Ok(Self::new(bound, data))
    }

    /// Tensors that are the model's variables, in order.
    pub(crate) fn in_order((tensors, catalog): (impl TensorData + 'a, Catalog)) -> Self {
        Self::new(BoundTensors::in_order(catalog), Box::new(tensors))
    }

    fn new(bound: BoundTensors, data: Box<dyn TensorData + 'a>) -> Self {
        let files_read = FilesRead { files: Vec::new() };
        Self {
            bound,
            data,
            stamp: Stamp::default(),
            files_read,
            opened: Instant::now(),
            has_adapter: false,
        }
    }

    /// When the checkpoint was written. Tensors in memory count as new.
    pub(crate) fn written(&self) -> SystemTime {
        self.files_read.written().unwrap_or_else(SystemTime::now)
    }

    /// Reads a file's tensors into `memory`, so that a second pass sees the same values whatever
    /// becomes of the file. Tensors in memory stay where they are. `is_patched` says for each feed
    /// whether only its changes will be read.
    pub(crate) fn detach_from_file(&mut self, memory: Region, is_patched: &[bool]) -> Result<()> {
        if self.bound.path.is_none() {
            return Ok(());
        }
        let bound = &self.bound;
        let used = bound.feeds.iter().zip(is_patched).flat_map(|(feed, &is_patched)| {
            let compared = bound.ties_to_compare(feed).map(|other| (other, false));
            [(feed.tensor, is_patched)].into_iter().chain(compared)
        });
        let mut copies = HostCopies::new(memory);
        let copied = copies.fill(&bound.tensors, used, &mut *self.data);
        self.conclude(copied)?;
        self.data = Box::new(copies);
        Ok(())
    }

    /// Ends a pass over the values, whose results count only if this succeeds. A file that changed
    /// meanwhile is refused, and an error gains the file's path.
    pub(crate) fn conclude(&mut self, outcome: Result<()>) -> Result<()> {
        match &self.bound.path {
            Some(path) => self.data.conclude(path, outcome),
            None => outcome,
        }
    }
}
