//! The bound on an import's memory and time. One short node can stand for thousands of primitives,
//! or for much arithmetic on constants.

use crate::error::{Result, ensure};
use crate::graph::Node;
use crate::tensor::Dim;

const BASE_BYTES: usize = 64 << 20;
/// The densest of ONNX's own node tests, a resize and the recurrent layers, take about a hundred
/// bytes per byte of their file.
const BYTES_PER_FILE_BYTE: usize = 1000;
const MAX_BYTES: usize = 2 << 30;
/// The limit on [`Dim::work_done`], which takes about half a second to reach.
const MAX_SYMBOLIC_WORK: u64 = 20_000_000;
/// The limit on a node's inputs, on its outputs, and on the entries of a list of axes or lengths.
const MAX_LIST_LENGTH: usize = 1 << 16;

/// Counts the bytes that an import allocates or reads. The file's own tensors do not count.
pub(super) struct ImportBudget {
    limit: usize,
    charged: usize,
    work_at_start: u64,
}

impl ImportBudget {
    pub(super) fn for_file(length: usize) -> Self {
        let limit = (BASE_BYTES + BYTES_PER_FILE_BYTE * length).min(MAX_BYTES);
        Self { limit, charged: 0, work_at_start: Dim::work_done() }
    }

    pub(super) fn charge(&mut self, bytes: usize) -> Result<()> {
        self.charged = self.charged.saturating_add(bytes);
        ensure!(
            self.charged <= self.limit,
            Unsupported,
            "the graph grows too large: the limit for a file of its size is {} MiB",
            self.limit >> 20
        );
        self.check_steps()
    }

    pub(super) fn check_steps(&self) -> Result<()> {
        ensure!(
            self.has_steps_left(),
            Unsupported,
            "its arithmetic on named sizes takes too long: the limit is {} million steps",
            MAX_SYMBOLIC_WORK / 1_000_000
        );
        Ok(())
    }

    /// This limit does not rise with the file's size, since padding a file costs nothing.
    pub(super) fn has_steps_left(&self) -> bool {
        Dim::work_done() - self.work_at_start <= MAX_SYMBOLIC_WORK
    }

    pub(super) fn charge_nodes(&mut self, nodes: &[Node]) -> Result<()> {
        let dims = |node: &Node| dim_bytes(&node.ty.shape) + dim_bytes(node.op.hidden_dims());
        self.charge(size_of_val(nodes) + nodes.iter().map(dims).sum::<usize>())
    }
}

/// Estimates the bytes that these dimensions take.
pub(super) fn dim_bytes<'a>(dims: impl IntoIterator<Item = &'a Dim>) -> usize {
    dims.into_iter().map(Dim::complexity).sum::<usize>() * size_of::<Dim>()
}

pub(super) fn check_list_length(count: usize, things: &str) -> Result<()> {
    check_count(count, MAX_LIST_LENGTH, things)
}

pub(super) fn check_count(count: usize, limit: usize, things: &str) -> Result<()> {
    ensure!(count <= limit, Unsupported, "it has too many {things}: the limit is {limit}");
    Ok(())
}
