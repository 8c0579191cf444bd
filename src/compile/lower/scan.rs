//! Scans. The kernels of a scan's body are collected until the node of its loop is reached.

use super::{BufferKind, Lowering, Scans};
use crate::compile::fusion::Stage;
use crate::compile::kernel::{BufferId, Kernel, Loop, LoopCarry, Sliced};
use crate::compile::strided::Strided;
use crate::graph::{Node, NodeId, Op, ScanOp};
use crate::tensor::Dim;
use std::collections::HashSet;

impl Scans {
    pub(super) fn new(nodes: &[Node]) -> Self {
        let stacked =
            nodes.iter().filter(|node| matches!(node.op, Op::Scan(ScanOp::Stacked { .. })));
        Self {
            stacked: stacked.map(|node| (node.operands[0], node.operands[1])).collect(),
            ..Self::default()
        }
    }
}

impl Lowering<'_> {
    pub(super) fn scan(&mut self, id: NodeId, op: &ScanOp) -> Option<Strided> {
        let operands = &self.nodes[id].operands;
        Some(match op {
            ScanOp::Item { .. } => {
                let whole = self.whole_buffer(&self.operand(id, 0));
                let item = self.buffer_for(id, BufferKind::Computed);
                let sliced = self.sliced(whole, item.buffer);
                self.scans.items.push(sliced);
                item
            }
            ScanOp::Carry { .. } => self.buffer_for(id, BufferKind::Computed),
            ScanOp::Loop { length, carries, reverse, .. } => {
                self.close_loop(id, length, *carries, *reverse);
                return None;
            }
            ScanOp::Last | ScanOp::Stacked { .. } => {
                self.scans.results[&(operands[0], operands[1], *op != ScanOp::Last)].clone()
            }
        })
    }

    fn sliced(&self, whole: BufferId, slice: BufferId) -> Sliced {
        Sliced { whole, slice, slice_bytes: self.out.buffers[slice].bytes }
    }

    fn close_loop(&mut self, id: NodeId, length: &Dim, carries: usize, reverse: bool) {
        let pairs = &self.nodes[id].operands[..2 * carries];
        let kept: Vec<_> = self.scans.stacked.range((id, 0)..(id + 1, 0)).copied().collect();
        let currents: HashSet<BufferId> =
            pairs.iter().step_by(2).map(|id| self.values[id].buffer).collect();
        let mut carries = Vec::new();
        for pair in pairs.chunks_exact(2) {
            let current = self.values[&pair[0]].buffer;
            let (initial, next) = (self.operand(pair[0], 0), self.values[&pair[1]].clone());
            let last = self.buffer(BufferKind::Computed, Stage::Step, next.dtype, &next.shape);
            // The carries are replaced one by one, so none may be the source of another.
            let next = match currents.contains(&next.buffer) {
                true => self.dense_copy(&next, Stage::Iteration).buffer,
                false => self.whole_buffer(&next),
            };
            let (initial, bytes) = (self.whole_buffer(&initial), self.out.buffers[current].bytes);
            carries.push(LoopCarry { initial, current, next, last: last.buffer, bytes });
            self.scans.results.insert((id, pair[0], false), last);
        }
        let mut stacks = Vec::new();
        for (_, node) in kept {
            let value = self.values[&node].clone();
            let shape = [std::slice::from_ref(length), &value.shape].concat();
            let whole = self.buffer(BufferKind::Computed, Stage::Step, value.dtype, &shape);
            let slice = self.whole_buffer(&value);
            stacks.push(self.sliced(whole.buffer, slice));
            self.scans.results.insert((id, node, true), whole);
        }
        let (items, body) =
            (std::mem::take(&mut self.scans.items), std::mem::take(&mut self.scans.body));
        let iterations = self.size(length);
        self.emit(Kernel::Loop(Loop { iterations, reverse, items, carries, body, stacks }));
    }
}
