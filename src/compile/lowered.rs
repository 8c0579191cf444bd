//! What lowering produces: one list of kernels for all entries, over buffers that have no place yet.

use super::fusion::Stage;
use super::kernel::{BufferId, Kernel, Packing, SizeId};
use super::program::{OutputBuffer, StateBuffers};
use crate::graph::Origin;
use crate::tensor::{Dim, Tensor};
use std::collections::HashMap;
use std::sync::Arc;

pub(super) enum BufferKind {
    Input,
    State,
    Constant(Arc<Tensor>),
    Variable,
    Computed,
}

pub(super) struct BufferInfo {
    pub(super) kind: BufferKind,
    pub(super) stage: Stage,
    pub(super) bytes: SizeId,
    pub(super) origin: Option<Origin>,
}

#[derive(Default)]
pub(super) struct Lowered {
    pub(super) sizes: Vec<Dim>,
    pub(super) buffers: Vec<BufferInfo>,
    pub(super) kernels: Vec<Kernel>,
    /// For each variable in order, the buffer that a restore fills.
    pub(super) variables: Vec<BufferId>,
    /// The packed buffers that only rearrange another whole buffer.
    pub(super) packings: HashMap<BufferId, Packing>,
    /// There is one for each entry.
    pub(super) io: Vec<EntryIo>,
}

#[derive(Default)]
pub(super) struct EntryIo {
    pub(super) inputs: Vec<BufferId>,
    pub(super) outputs: Vec<OutputBuffer>,
    pub(super) state: Vec<StateBuffers>,
    /// The guards and updates of a training entry.
    pub(super) commit: Vec<Kernel>,
}
