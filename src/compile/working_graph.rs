//! The compiler's own copy of a graph, which the passes rewrite.

use crate::graph::{Node, NodeId, Op, Scalar};

pub(super) struct WorkingGraph {
    pub(super) nodes: Vec<Node>,
    /// For each entry, its inputs followed by its state. `outputs` has the next state likewise.
    pub(super) inputs: Vec<Vec<NodeId>>,
    pub(super) outputs: Vec<Vec<NodeId>>,
    /// For each entry, its updates and guards.
    pub(super) effects: Vec<Vec<NodeId>>,
}

pub(super) enum Rewrite {
    Keep,
    ReplaceWith(NodeId),
    Drop,
}

impl WorkingGraph {
    /// Rebuilds the graph in topological order. `visit` gets each node's old id, the node with its
    /// operands renumbered, and the nodes kept so far, to which it may add.
    pub(super) fn rewrite(
        &mut self,
        mut visit: impl FnMut(NodeId, &mut Node, &mut Vec<Node>) -> Rewrite,
    ) {
        let mut new_ids = Vec::with_capacity(self.nodes.len());
        for (id, mut node) in std::mem::take(&mut self.nodes).into_iter().enumerate() {
            node.operands.iter_mut().for_each(|operand| *operand = new_ids[*operand]);
            new_ids.push(match visit(id, &mut node, &mut self.nodes) {
                Rewrite::Keep => {
                    self.nodes.push(node);
                    self.nodes.len() - 1
                }
                Rewrite::ReplaceWith(other) => other,
                Rewrite::Drop => NodeId::MAX,
            });
        }
        for id in self.inputs.iter_mut().chain(&mut self.outputs).chain(&mut self.effects).flatten()
        {
            *id = new_ids[*id];
        }
    }
}

/// The scalar that a value broadcasts, if the value is such a constant.
pub(super) fn splat_value(nodes: &[Node], id: NodeId) -> Option<f32> {
    match &nodes[id].op {
        Op::Broadcast(_) => splat_value(nodes, nodes[id].operands[0]),
        Op::Constant(tensor) if tensor.len() == 1 => {
            Some(Scalar::read(tensor.dtype(), tensor.bytes(), 0).float())
        }
        _ => None,
    }
}
