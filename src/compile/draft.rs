//! The compiler's own copy of a graph, which the passes rewrite.

use crate::graph::{Node, NodeId, Op, Scalar};

pub(super) struct Draft {
    pub(super) nodes: Vec<Node>,
    /// Per entry, each followed by its state.
    pub(super) inputs: Vec<Vec<NodeId>>,
    pub(super) outputs: Vec<Vec<NodeId>>,
    /// Per entry: updates and guards.
    pub(super) effects: Vec<Vec<NodeId>>,
}

pub(super) enum Verdict {
    Keep,
    ReplaceWith(NodeId),
    Drop,
}

impl Draft {
    /// Visits the nodes in order. Each comes with its old id, its operands renumbered, and the
    /// nodes kept so far, to which it may add.
    pub(super) fn rewrite(
        &mut self,
        mut judge: impl FnMut(NodeId, &mut Node, &mut Vec<Node>) -> Verdict,
    ) {
        let mut new_ids = Vec::with_capacity(self.nodes.len());
        for (id, mut node) in std::mem::take(&mut self.nodes).into_iter().enumerate() {
            node.operands.iter_mut().for_each(|operand| *operand = new_ids[*operand]);
            new_ids.push(match judge(id, &mut node, &mut self.nodes) {
                Verdict::Keep => {
                    self.nodes.push(node);
                    self.nodes.len() - 1
                }
                Verdict::ReplaceWith(other) => other,
                Verdict::Drop => NodeId::MAX,
            });
        }
        for id in self.inputs.iter_mut().chain(&mut self.outputs).chain(&mut self.effects).flatten()
        {
            *id = new_ids[*id];
        }
    }
}

/// The one number that a value repeats, if it is such a constant.
pub(super) fn filling(nodes: &[Node], id: NodeId) -> Option<f32> {
    match &nodes[id].op {
        Op::Broadcast(_) => filling(nodes, nodes[id].operands[0]),
        Op::Constant(tensor) if tensor.len() == 1 => {
            Some(Scalar::read(tensor.dtype(), tensor.bytes(), 0).float())
        }
        _ => None,
    }
}
