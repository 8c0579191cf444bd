//! Epilogues, and the row-wise kernel for softmax and normalisation.

use super::{BufferKind, Lowering};
use crate::compile::fusion::{Chain, Stage};
use crate::compile::kernel::{Epilogue, Kernel, RowWise};
use crate::compile::strided::{Strided, with_last};
use crate::graph::{Composite, NodeId};
use crate::tensor::element_count;

impl Lowering<'_> {
    /// `row_starts` maps a value of the result's shape to the starts of the kernel's rows.
    pub(super) fn epilogue(
        &mut self,
        chain: Chain,
        row_starts: impl Fn(&Strided) -> Strided,
    ) -> Epilogue {
        let [bias, scale, shift] =
            chain.affine.map(|row| row.map(|row| self.whole_buffer(&self.values[&row].clone())));
        let residual = chain.residual.map(|residual| {
            let residual = self.dense_along(self.values[&residual].clone(), chain.columns);
            self.view(&row_starts(&residual))
        });
        let Chain { gate, activation, clamp, .. } = chain;
        Epilogue { bias, scale, shift, residual, gate, activation, clamp }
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

    pub(super) fn rowwise(&mut self, last: NodeId, chain: Chain, function: Composite) -> Strided {
        let input = self.dense(self.operand(chain.head, 0));
        let output = self.buffer_for(last, BufferKind::Computed);
        let kernel = RowWise {
            function,
            input: self.view(&input),
            count: self.size(&element_count(&input.shape[..chain.columns])),
            length: self.size(&input.shape[chain.columns]),
            epilogue: self.epilogue(chain, |value| value.leading(chain.columns)),
            output: output.buffer,
        };
        self.emit(Kernel::RowWise(kernel));
        output
    }
}
