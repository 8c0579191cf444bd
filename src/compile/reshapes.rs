//! Moves reshapes that split an axis up to the reshapes that merged it, where the two cancel.
//!
//! PyTorch's `MultiheadAttention` merges the batch with the heads, and later with the positions, only
//! to split them again. Merged axes must lie together in memory, so each such pair would cost a copy,
//! and would keep a batch's items from staying apart.

use super::working_graph::{Rewrite, WorkingGraph};
use crate::graph::{BinaryOp, Node, NodeId, Op, Type};
use crate::tensor::{Dim, Shape};
use smallvec::smallvec;
use std::ops::Range;

pub(super) fn cancel_reshapes(graph: &mut WorkingGraph) {
    let mut uses = vec![0usize; graph.nodes.len()];
    let operands = graph.nodes.iter().flat_map(|node| &node.operands);
    operands.chain(graph.outputs.iter().flatten()).for_each(|&id| uses[id] += 1);
    // A layer is a product, or a sum with a product as its first operand. If either had other users, the
    // product would be computed twice.
    let is_unshared = |node: &Node| {
        let chain =
            std::iter::successors(node.operands.first(), |&&id| graph.nodes[id].operands.first());
        chain.take(2).all(|&id| uses[id] == 1)
    };
    let is_unshared = Vec::from_iter(graph.nodes.iter().map(is_unshared));
    graph.rewrite(|id, node, nodes| {
        let (Op::Reshape(_), Some(&operand)) = (&node.op, node.operands.first()) else {
            return Rewrite::Keep;
        };
        let mut mover = Mover { reshape: node, nodes };
        let moved = mover.above_transpose(operand);
        let moved = moved.or_else(|| is_unshared[id].then(|| mover.above_layer(operand))?);
        moved.map_or(Rewrite::Keep, Rewrite::ReplaceWith)
    });
}

/// The axes of `parts` that each axis of `whole` is split into, if that is all that happens.
fn splits(whole: &[Dim], parts: &[Dim]) -> Option<Vec<Range<usize>>> {
    let mut end = 0;
    let split = |length: &Dim| {
        let (start, mut covered) = (end, Dim::ONE);
        while end == start || covered != *length {
            (covered, end) = (covered * parts.get(end)?, end + 1);
        }
        Some(start..end)
    };
    let ranges: Option<Vec<_>> = whole.iter().map(split).collect();
    ranges.filter(|_| end == parts.len() && parts.len() > whole.len())
}

struct Mover<'a> {
    reshape: &'a Node,
    nodes: &'a mut Vec<Node>,
}

impl Mover<'_> {
    fn add(&mut self, op: Op, operands: &[NodeId], shape: Shape) -> NodeId {
        let ty = Type { dtype: self.reshape.ty.dtype, shape };
        self.nodes.push(Node {
            op,
            operands: operands.into(),
            ty,
            origin: self.reshape.origin.clone(),
        });
        self.nodes.len() - 1
    }

    /// What a reshape has as its operand.
    fn before_reshape(&self, id: NodeId) -> Option<NodeId> {
        matches!(self.nodes[id].op, Op::Reshape(_)).then(|| self.nodes[id].operands[0])
    }

    fn above_transpose(&mut self, id: NodeId) -> Option<NodeId> {
        let (Node { op: Op::Transpose(order), operands, ty, .. }, shape) =
            (&self.nodes[id], &self.reshape.ty.shape)
        else {
            return None;
        };
        let (source, splits) = (self.before_reshape(operands[0])?, splits(&ty.shape, shape)?);
        // These are the result's axes in the order that they have before the transpose.
        let mut sorted = Vec::from_iter(order.iter().zip(splits));
        sorted.sort_by_key(|(axis, _)| **axis);
        let before = Vec::from_iter(sorted.into_iter().flat_map(|(_, axes)| axes));
        let mut order = Vec::from_iter(0..before.len());
        order.sort_by_key(|&position| before[position]);
        let finer: Shape = before.iter().map(|&axis| shape[axis].clone()).collect();
        let split = self.add(Op::Reshape(finer.clone()), &[source], finer);
        Some(self.add(Op::Transpose(order.into()), &[split], shape.clone()))
    }

    /// Splits the rows of a product with a matrix, which may have a bias, before it and not after.
    fn above_layer(&mut self, id: NodeId) -> Option<NodeId> {
        let (product, bias) = match (&self.nodes[id].op, &self.nodes[id].operands[..]) {
            (Op::Binary(BinaryOp::Add), &[product, bias]) => (product, Some(&self.nodes[bias])),
            _ => (id, None),
        };
        let is_row = |bias: &Node| {
            matches!(bias.op, Op::Broadcast(_)) && self.nodes[bias.operands[0]].ty.shape.len() < 2
        };
        let (Node { op: Op::MatMul, operands, ty, .. }, true) =
            (&self.nodes[product], bias.is_none_or(is_row))
        else {
            return None;
        };
        let (shape, rows, matrix) = (&self.reshape.ty.shape, operands[0], operands[1]);
        if ty.shape.len() != 2 || splits(&ty.shape, shape)?[1].len() != 1 {
            return None;
        }
        let (source, bias) = (self.before_reshape(rows)?, bias.map(|bias| bias.operands[0]));
        let mut finer = shape.clone();
        finer[shape.len() - 1] = self.nodes[rows].ty.shape[1].clone();
        let rows = self.add(Op::Reshape(finer.clone()), &[source], finer);
        let (operands, ty) = (smallvec![rows, matrix], self.reshape.ty.clone());
        self.nodes.push(Node { operands, ty, ..self.nodes[product].clone() });
        let product = self.nodes.len() - 1;
        let Some(bias) = bias else { return Some(product) };
        let bias = self.add(Op::Broadcast(shape.clone()), &[bias], shape.clone());
        Some(self.add(Op::Binary(BinaryOp::Add), &[product, bias], shape.clone()))
    }
}
