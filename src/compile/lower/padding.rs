//! A convolution's padding is stored as zeros around its input. Where it can, the kernel that
//! produces that input writes into the interior of a padded buffer, which saves a copy.

use super::conv::is_depthwise;
use super::{BufferKind, Lowering, PaddedBuffers, Padding};
use crate::compile::fusion::Stage;
use crate::compile::kernel::Instruction;
use crate::compile::strided::Strided;
use crate::graph::{Node, NodeId, Op, WindowAxis};
use crate::tensor::{DType, Dim};
use std::collections::HashMap;

fn padding(strides: &[WindowAxis]) -> Option<Padding> {
    let padding: Padding = strides.iter().map(|stride| stride.padding.clone()).collect();
    padding.iter().flatten().any(|side| !side.is(0)).then_some(padding)
}

impl PaddedBuffers {
    pub(super) fn new(nodes: &[Node]) -> Self {
        let wanted = nodes.iter().rev().filter_map(|node| match &node.op {
            Op::Conv { strides, .. } if !is_depthwise(node, nodes) => {
                Some((node.operands[0], padding(strides)?))
            }
            _ => None,
        });
        // Another entry, which lacks the padding's named sizes, may need the value too.
        let wanted = wanted
            .filter(|(_, padding)| padding.iter().flatten().all(|side| side.fixed().is_some()));
        Self { wanted: wanted.collect(), made: HashMap::new(), copies: HashMap::new() }
    }

    /// Whether there are that many zeros around a view, whose batch and channels may be regrouped.
    fn has_padding(&self, value: &Strided, wanted: &Padding) -> bool {
        let Some((inside, made)) = self.made.get(&value.buffer) else { return false };
        let suffices = |(made, wanted): (&Dim, &Dim)| (made - wanted).as_usize().is_some();
        value.offset == inside.offset
            && value.shape[2..] == inside.shape[2..]
            && value.strides[2..] == inside.strides[2..]
            && made.iter().flatten().zip(wanted.iter().flatten()).all(suffices)
    }
}

impl Lowering<'_> {
    /// Allocates a node's result, inside the padding that a later convolution needs.
    pub(super) fn result_in_order(&mut self, id: NodeId, order: &[usize]) -> Strided {
        match self.padded_buffers.wanted.get(&id).cloned() {
            Some(padding) => self.allocate_padded(id, padding, order),
            None => self.buffer_in_order(id, order),
        }
    }

    /// A node's value with the zeros around it that a convolution needs.
    pub(super) fn padded(&mut self, id: NodeId, strides: &[WindowAxis]) -> Strided {
        let mut value = self.values[&id].clone();
        let Some(padding) = padding(strides) else { return value };
        if !self.padded_buffers.has_padding(&value, &padding) {
            let key = (id, padding.clone());
            if !self.padded_buffers.copies.contains_key(&key) {
                let order = self.order_among(id, std::slice::from_ref(&value));
                let inside = self.allocate_padded(id, padding.clone(), &order);
                self.copy(&value, &inside);
                self.padded_buffers.copies.insert(key.clone(), inside);
            }
            value = self.padded_buffers.copies[&key].clone();
        }
        for (axis, [before, after]) in (2..).zip(&padding) {
            value = value.sliced(axis, &-before, &(&value.shape[axis] + before + after), 1);
        }
        value
    }

    /// Allocates a padded buffer for a node, zeroes the padding, and returns the interior.
    fn allocate_padded(&mut self, id: NodeId, padding: Padding, order: &[usize]) -> Strided {
        let mut shape = self.nodes[id].ty.shape.clone();
        for (length, [before, after]) in shape[2..].iter_mut().zip(&padding) {
            *length = &*length + before + after;
        }
        let is_fixed = shape.iter().all(|length| length.fixed().is_some());
        let stage = self.fusion.stages[id].max(if is_fixed { Stage::Assign } else { Stage::Step });
        let buffer = self.buffer(BufferKind::Computed, stage, DType::F32, &shape).buffer;
        let mut inside = Strided::in_order(buffer, DType::F32, &shape, order);
        for (axis, [before, after]) in (2..).zip(&padding) {
            let length = &self.nodes[id].ty.shape[axis];
            for (start, count) in [(Dim::ZERO, before), (before + length, after)] {
                if !count.is(0) {
                    let side = inside.sliced(axis, &start, count, 1).transposed(order);
                    self.emit_map(vec![(Instruction::Zero, DType::F32)], &side);
                }
            }
            inside = inside.sliced(axis, before, length, 1);
        }
        self.padded_buffers.made.insert(buffer, (inside.clone(), padding));
        inside
    }
}
