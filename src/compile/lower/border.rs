//! A convolution's padding is a border of zeros around its input. The kernel that makes that input
//! leaves room for it where it can.

use super::window::is_depthwise;
use super::{Border, Borders, Contents, Lowering};
use crate::compile::fusion::Stage;
use crate::compile::kernel::Instruction;
use crate::compile::strided::Strided;
use crate::graph::{Node, NodeId, Op, Stride};
use crate::tensor::{DType, Dim};
use std::collections::HashMap;

fn border(strides: &[Stride]) -> Option<Border> {
    let border: Border = strides.iter().map(|stride| stride.padding.clone()).collect();
    border.iter().flatten().any(|side| !side.is(0)).then_some(border)
}

impl Borders {
    pub(super) fn new(nodes: &[Node]) -> Self {
        let wanted = nodes.iter().rev().filter_map(|node| match &node.op {
            Op::Conv { strides, .. } if !is_depthwise(node, nodes) => {
                Some((node.operands[0], border(strides)?))
            }
            _ => None,
        });
        // Another entry, which lacks a border's named sizes, may need the value too.
        let wanted =
            wanted.filter(|(_, border)| border.iter().flatten().all(|side| side.fixed().is_some()));
        Self { wanted: wanted.collect(), made: HashMap::new(), copies: HashMap::new() }
    }

    /// Whether there are that many zeros around a view, whose batch and channels may be regrouped.
    fn surround(&self, value: &Strided, wanted: &Border) -> bool {
        let Some((inside, made)) = self.made.get(&value.buffer) else { return false };
        let suffices = |(made, wanted): (&Dim, &Dim)| (made - wanted).as_usize().is_some();
        value.offset == inside.offset
            && value.shape[2..] == inside.shape[2..]
            && value.strides[2..] == inside.strides[2..]
            && made.iter().flatten().zip(wanted.iter().flatten()).all(suffices)
    }
}

impl Lowering<'_> {
    /// A place for a node's value, inside the border that it will need.
    pub(super) fn result_in_order(&mut self, id: NodeId, order: &[usize]) -> Strided {
        match self.borders.wanted.get(&id).cloned() {
            Some(border) => self.bordered(id, border, order),
            None => self.buffer_in_order(id, order),
        }
    }

    /// A node's value with the zeros around it that a convolution needs.
    pub(super) fn padded(&mut self, id: NodeId, strides: &[Stride]) -> Strided {
        let mut value = self.values[&id].clone();
        let Some(border) = border(strides) else { return value };
        if !self.borders.surround(&value, &border) {
            let key = (id, border.clone());
            if !self.borders.copies.contains_key(&key) {
                let order = self.order_among(id, std::slice::from_ref(&value));
                let inside = self.bordered(id, border.clone(), &order);
                self.copy(&value, &inside);
                self.borders.copies.insert(key.clone(), inside);
            }
            value = self.borders.copies[&key].clone();
        }
        for (axis, [before, after]) in (2..).zip(&border) {
            value = value.sliced(axis, &-before, &(&value.shape[axis] + before + after), 1);
        }
        value
    }

    /// A place for a node's value inside a border of zeros.
    fn bordered(&mut self, id: NodeId, border: Border, order: &[usize]) -> Strided {
        let mut shape = self.nodes[id].ty.shape.clone();
        for (length, [before, after]) in shape[2..].iter_mut().zip(&border) {
            *length = &*length + before + after;
        }
        let is_fixed = shape.iter().all(|length| length.fixed().is_some());
        let stage = self.fusion.stages[id].max(if is_fixed { Stage::Assign } else { Stage::Step });
        let buffer = self.buffer(Contents::Computed, stage, DType::F32, &shape).buffer;
        let mut inside = Strided::in_order(buffer, DType::F32, &shape, order);
        for (axis, [before, after]) in (2..).zip(&border) {
            let length = &self.nodes[id].ty.shape[axis];
            for (start, count) in [(Dim::ZERO, before), (before + length, after)] {
                if !count.is(0) {
                    let side = inside.sliced(axis, &start, count, 1).transposed(order);
                    self.emit_map(vec![(Instruction::Zero, DType::F32)], &side);
                }
            }
            inside = inside.sliced(axis, before, length, 1);
        }
        self.borders.made.insert(buffer, (inside.clone(), border));
        inside
    }
}
