//! The bound on an import's memory and time. One short node can stand for thousands of primitives,
//! or for much arithmetic on constants.

use crate::error::{Result, ensure};
use crate::graph::Node;
use crate::tensor::Dim;

const FOR_ANY_FILE: usize = 64 << 20;
/// The densest of ONNX's own node tests, a resize and the recurrent layers, take about a hundred.
const PER_BYTE: usize = 1000;
const MOST: usize = 2 << 30;
/// Of [`Dim::work_done`]: about half a second.
const MOST_SYMBOLIC_WORK: u64 = 20_000_000;
/// A node's inputs, its outputs, and the entries of a list of axes, lengths or the like.
const MOST_LISTED: usize = 1 << 16;

/// In bytes that are made or passed over. The file's own tensors do not count.
pub(super) struct Allowance {
    most: usize,
    spent: usize,
    work_at_start: u64,
}

impl Allowance {
    pub(super) fn for_file(length: usize) -> Self {
        let most = (FOR_ANY_FILE + PER_BYTE * length).min(MOST);
        Self { most, spent: 0, work_at_start: Dim::work_done() }
    }

    pub(super) fn spend(&mut self, bytes: usize) -> Result<()> {
        self.spent = self.spent.saturating_add(bytes);
        ensure!(
            self.spent <= self.most,
            Unsupported,
            "the graph grows too large: the limit for a file of its size is {} MiB",
            self.most >> 20
        );
        self.check_steps()
    }

    pub(super) fn check_steps(&self) -> Result<()> {
        ensure!(
            self.has_steps_left(),
            Unsupported,
            "its arithmetic on named sizes takes too long: the limit is {} million steps",
            MOST_SYMBOLIC_WORK / 1_000_000
        );
        Ok(())
    }

    /// This limit does not rise with the file's size, which costs nothing to pad.
    pub(super) fn has_steps_left(&self) -> bool {
        Dim::work_done() - self.work_at_start <= MOST_SYMBOLIC_WORK
    }

    pub(super) fn spend_on_nodes(&mut self, nodes: &[Node]) -> Result<()> {
        let dims = |node: &Node| weight(&node.ty.shape) + weight(node.op.hidden_dims());
        self.spend(size_of_val(nodes) + nodes.iter().map(dims).sum::<usize>())
    }
}

/// About the bytes of these expressions.
pub(super) fn weight<'a>(dims: impl IntoIterator<Item = &'a Dim>) -> usize {
    dims.into_iter().map(Dim::complexity).sum::<usize>() * size_of::<Dim>()
}

pub(super) fn check_listed(count: usize, things: &str) -> Result<()> {
    ensure!(
        count <= MOST_LISTED,
        Unsupported,
        "it has too many {things}: the limit is {MOST_LISTED}"
    );
    Ok(())
}
