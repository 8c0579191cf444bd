//! Attention, which reads its operands in place: in a projection's result, or in a KV cache.

use super::Lowering;
use crate::compile::kernel::{Attention, Kernel, Matrices};
use crate::compile::strided::{AxisOrder, Strided};
use crate::graph::NodeId;
use crate::tensor::element_count;

impl Lowering<'_> {
    pub(super) fn attention(
        &mut self,
        id: NodeId,
        scale: f32,
        keys_are_transposed: bool,
        zeroes_nan: bool,
    ) -> Strided {
        let swapping = |rank: usize, axis: usize| {
            let mut order: AxisOrder = (0..rank).collect();
            order.swap(axis, axis + 1);
            order
        };
        let mut keys = self.operand(id, 1);
        if keys_are_transposed {
            keys = keys.transposed(&swapping(keys.shape.len(), keys.shape.len() - 2));
        }
        let has_mask = self.nodes[id].operands.len() > 3;
        // The next projection wants the output stored as `[batch, queries, heads, width]`.
        let output = match self.nodes[id].ty.shape.len() {
            4 => self.buffer_in_order(id, &swapping(4, 1)),
            _ => self.buffer_for(id, super::BufferKind::Computed),
        };
        let kernel = Attention {
            batch: self.size(&element_count(&output.shape[..output.shape.len() - 2])),
            queries: self.matrices(self.operand(id, 0)),
            keys: self.matrices(keys),
            values: self.matrices(self.operand(id, 2)),
            mask: has_mask.then(|| self.matrices(self.operand(id, 3))),
            scale,
            zeroes_nan,
            output: self.matrices(output.clone()),
        };
        self.emit(Kernel::Attention(kernel));
        output
    }

    fn matrices(&mut self, value: Strided) -> Matrices {
        let rows = value.shape.len() - 2;
        let value = self.dense_along(value, rows + 1);
        Matrices {
            starts: self.view(&value.leading(rows)),
            rows: self.axis(&value.shape[rows], &value.strides[rows]),
            width: self.size(&value.shape[rows + 1]),
        }
    }
}
