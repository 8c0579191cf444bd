//! What lowering produces: one list of kernels for all entries, over buffers that have no place yet.

use super::fusion::Stage;
use super::kernel::{BufferId, Kernel, Size};
use super::program::{Output, Packing, StateBuffers};
use crate::graph::Origin;
use crate::tensor::{Dim, Tensor};
use std::collections::HashMap;
use std::sync::Arc;

pub(super) enum Contents {
    Input,
    State,
    Constant(Arc<Tensor>),
    Variable,
    Computed,
}

pub(super) struct Buffer {
    pub(super) contents: Contents,
    pub(super) stage: Stage,
    pub(super) bytes: Size,
    pub(super) origin: Option<Origin>,
}

#[derive(Default)]
pub(super) struct Lowered {
    pub(super) sizes: Vec<Dim>,
    pub(super) buffers: Vec<Buffer>,
    pub(super) kernels: Vec<Kernel>,
    /// Per assign op, in the order of the variables: the buffer that its slot feeds.
    pub(super) variables: Vec<BufferId>,
    /// Packed buffers that are nothing but a whole buffer rearranged.
    pub(super) packings: HashMap<BufferId, Packing>,
    /// Per entry.
    pub(super) ends: Vec<Ends>,
}

#[derive(Default)]
pub(super) struct Ends {
    pub(super) inputs: Vec<BufferId>,
    pub(super) outputs: Vec<Output>,
    pub(super) state: Vec<StateBuffers>,
    /// The guards and updates of a training entry.
    pub(super) commit: Vec<Kernel>,
}
