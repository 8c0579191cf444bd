//! Reductions, gathers and scatters, which all work along one axis of a dense tensor.

use super::{BufferKind, Lowering};
use crate::compile::kernel::{
    ErrorContext, Gather, Indexing, Kernel, Reduce, Scatter, SplitAtAxis,
};
use crate::compile::strided::Strided;
use crate::graph::{BinaryOp, NodeId, Op, ReduceOp};
use crate::tensor::element_count;
use std::sync::Arc;

impl Lowering<'_> {
    pub(super) fn reduce(&mut self, id: NodeId, op: ReduceOp, axis: usize) -> Strided {
        let x = self.operand(id, 0);
        let order = self.order_among(id, std::slice::from_ref(&x));
        let stored_axis = order.iter().position(|&other| other == axis).unwrap_or(axis);
        let input = self.split_at_axis(x.transposed(&order), stored_axis);
        let output = self.buffer_in_order(id, &order);
        self.emit(Kernel::Reduce(Reduce { op, input, output: output.buffer }));
        output
    }

    pub(super) fn gather(&mut self, id: NodeId, axis: usize, per_element: bool) -> Strided {
        let indexing = self.indexing(id, self.operand(id, 0), axis, per_element);
        let output = self.buffer_for(id, BufferKind::Computed);
        self.emit(Kernel::Gather(Gather { indexing, packing: None, output: output.buffer }));
        output
    }

    pub(super) fn scatter(
        &mut self,
        id: NodeId,
        axis: usize,
        per_element: bool,
        combine: Option<BinaryOp>,
    ) -> Strided {
        let output = self.buffer_for(id, BufferKind::Computed);
        self.copy(&self.operand(id, 0), &output);
        let (indexing, updates) =
            (self.indexing(id, output.clone(), axis, per_element), self.dense(self.operand(id, 2)));
        let kernel = Scatter { indexing, updates: self.view(&updates), combine };
        self.emit(Kernel::Scatter(kernel));
        output
    }

    fn indexing(&mut self, id: NodeId, data: Strided, axis: usize, per_element: bool) -> Indexing {
        let (data, indices) = (self.split_at_axis(data, axis), self.dense(self.operand(id, 1)));
        let count = match per_element {
            true => indices.shape[axis].clone(),
            false => element_count(&indices.shape),
        };
        let node = &self.nodes[id];
        let [data_name, indices_name] = [0, 1].map(|at| self.source_name(node.operands[at]));
        let subject = match &node.op {
            Op::AssertZero(reason) => ErrorContext::Requirement(Arc::clone(reason)),
            _ => ErrorContext::Indexing(
                format!("{indices_name} indexes axis {axis} of {data_name} ({})", node.origin)
                    .into(),
            ),
        };
        let (indices, count) = (self.view(&indices), self.size(&count));
        Indexing { data, indices, per_element, count, subject }
    }

    pub(super) fn split_at_axis(&mut self, value: Strided, axis: usize) -> SplitAtAxis {
        let value = self.dense(value);
        SplitAtAxis {
            view: self.view(&value),
            outer: self.size(&element_count(&value.shape[..axis])),
            length: self.size(&value.shape[axis]),
            inner: self.size(&element_count(&value.shape[axis + 1..])),
        }
    }

    /// The input or variable that a value is, or was lightly derived from, for error messages.
    fn source_name(&self, id: NodeId) -> String {
        const MAX_STEPS: usize = 16;
        let lineage = std::iter::successors(Some(&self.nodes[id]), |node| match node.op {
            Op::MatMul | Op::Conv { .. } | Op::Reduce { .. } => None,
            _ => node.operands.first().map(|&operand| &self.nodes[operand]),
        });
        let named = lineage.take(MAX_STEPS).find_map(|node| match &node.op {
            Op::Input(name) => Some(format!("input `{name}`")),
            Op::Variable(index) => Some(format!("variable `{}`", self.variables[*index].name())),
            _ => None,
        });
        named.unwrap_or_else(|| format!("a value of type {}", self.nodes[id].ty))
    }
}
