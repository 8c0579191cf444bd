//! Paged attention and sampling, which read dense operands.

use super::{BufferKind, Lowering};
use crate::compile::kernel::{Kernel, PagedAttention, Sample, View};
use crate::compile::strided::Strided;
use crate::graph::NodeId;
use crate::graph::decoding::DecodingOp;

impl Lowering<'_> {
    pub(super) fn decoding(&mut self, id: NodeId, op: DecodingOp) -> Strided {
        let result = self.buffer_for(id, BufferKind::Computed);
        let (output, first) = (result.buffer, self.operand(id, 0));
        let kernel = match op {
            DecodingOp::PagedAttention(layer) => Kernel::PagedAttention(PagedAttention {
                layer,
                queries: self.dense_operand(id, 0),
                keys: self.dense_operand(id, 1),
                values: self.dense_operand(id, 2),
                spans: self.dense_operand(id, 3),
                pages: self.dense_operand(id, 4),
                rotations: (self.nodes[id].operands.len() > 5).then(|| self.dense_operand(id, 5)),
                span_count: self.size(&self.operand(id, 3).shape[0]),
                output,
            }),
            DecodingOp::Sample => Kernel::Sample(Sample {
                logits: self.dense_operand(id, 0),
                settings: self.dense_operand(id, 1),
                rows: self.size(&first.shape[0]),
                vocabulary: self.size(&first.shape[1]),
                output,
            }),
        };
        self.emit(kernel);
        result
    }

    fn dense_operand(&mut self, id: NodeId, position: usize) -> View {
        let value = self.dense(self.operand(id, position));
        self.view(&value)
    }
}
