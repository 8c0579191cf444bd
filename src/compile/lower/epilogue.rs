//! The nodes that follow a kernel's own, and the kernel that does nothing but lines.

use super::{Contents, Lowering};
use crate::compile::fusion::{Chain, Stage};
use crate::compile::kernel::{Epilogue, Kernel, Lines};
use crate::compile::strided::{Strided, with_last};
use crate::graph::{Composite, NodeId};
use crate::tensor::element_count;

impl Lowering<'_> {
    /// `row_starts` says how the kernel walks a value of its result's shape.
    pub(super) fn epilogue(
        &mut self,
        chain: Chain,
        row_starts: impl Fn(&Strided) -> Strided,
    ) -> Epilogue {
        let [bias, scale, shift] =
            chain.rows.map(|row| row.map(|row| self.own_buffer(&self.values[&row].clone())));
        let addend = chain.addend.map(|addend| {
            let addend = self.dense_along(self.values[&addend].clone(), chain.columns);
            self.view(&row_starts(&addend))
        });
        Epilogue { bias, scale, shift, addend, activation: chain.activation, bounds: chain.bounds }
    }

    /// The value, or a copy of it, with no gaps along the axis.
    pub(super) fn dense_along(&mut self, value: Strided, axis: usize) -> Strided {
        if value.is_dense_along(axis) {
            return value;
        }
        let order = with_last(axis, value.shape.len());
        let copy = self.dense_copy(&value.transposed(&order), Stage::Assign);
        Strided::in_order(copy.buffer, value.dtype, &value.shape, &order)
    }

    pub(super) fn lines(&mut self, last: NodeId, chain: Chain, function: Composite) -> Strided {
        let input = self.dense(self.operand(chain.head, 0));
        let output = self.buffer_for(last, Contents::Computed);
        let kernel = Lines {
            function,
            input: self.view(&input),
            count: self.size(&element_count(&input.shape[..chain.columns])),
            length: self.size(&input.shape[chain.columns]),
            epilogue: self.epilogue(chain, |value| value.leading(chain.columns)),
            output: output.buffer,
        };
        self.emit(Kernel::Lines(kernel));
        output
    }
}
