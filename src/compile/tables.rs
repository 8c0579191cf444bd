//! One program's sizes and buffers, to which its groups of kernels add their own.

use super::kernel::{BufferId, SizeId};
use super::program::{Space, nominal};
use crate::tensor::Dim;

pub(super) struct Tables {
    pub(super) sizes: Vec<Dim>,
    pub(super) spaces: Vec<Space>,
    pub(super) buffer_bytes: Vec<SizeId>,
}

impl Tables {
    pub(super) fn dim(&self, size: SizeId) -> &Dim {
        &self.sizes[size.0]
    }

    pub(super) fn bytes(&self, buffer: BufferId) -> &Dim {
        self.dim(self.buffer_bytes[buffer])
    }

    pub(super) fn nominal_bytes(&self, buffer: BufferId) -> usize {
        nominal(self.bytes(buffer)).max(0) as usize
    }

    pub(super) fn add_size(&mut self, dim: Dim) -> SizeId {
        self.sizes.push(dim);
        SizeId(self.sizes.len() - 1)
    }

    pub(super) fn add_buffer(&mut self, space: Space, bytes: SizeId) -> BufferId {
        self.spaces.push(space);
        self.buffer_bytes.push(bytes);
        self.spaces.len() - 1
    }
}
