//! The end of a training step: its guards, and then its updates, which write in place.

use super::{BufferKind, Lowering};
use crate::compile::fusion::Stage;
use crate::compile::kernel::{BufferId, Guard, Instruction, Kernel, Update};
use crate::graph::{NodeId, Op};
use crate::tensor::{DType, Dim, element_count};
use std::collections::HashSet;

impl Lowering<'_> {
    /// The guards and updates, which follow all other kernels of an entry.
    pub(super) fn commit(&mut self, effects: &[NodeId]) -> Vec<Kernel> {
        let updates = effects.iter().copied().filter(|&id| self.nodes[id].op == Op::Update);
        let updates: Vec<NodeId> = updates.collect();
        let written: HashSet<BufferId> = updates.iter().flat_map(|&id| self.targets(id)).collect();
        let mut kernels = Vec::new();
        for &id in effects {
            if let Op::AssertFinite(subject) = &self.nodes[id].op {
                let value = self.in_rows(self.operand(id, 0));
                let stored = value.transposed(&self.order_among(id, std::slice::from_ref(&value)));
                let values = self.dense(stored);
                let (count, values) =
                    (self.size(&element_count(&values.shape)), self.view(&values));
                let empty =
                    self.buffer(BufferKind::Computed, Stage::Step, DType::Bool, &[Dim::ZERO]);
                let subject = subject.clone();
                kernels.push(Kernel::Guard(Guard { count, values, subject, output: empty.buffer }));
            }
        }
        kernels.extend(updates.into_iter().map(|id| Kernel::Update(self.update(id, &written))));
        kernels
    }

    fn targets(&self, id: NodeId) -> Vec<BufferId> {
        let variables = self.nodes[id].operands.iter().step_by(2);
        variables.map(|variable| self.values[variable].buffer).collect()
    }

    fn update(&mut self, id: NodeId, written: &HashSet<BufferId>) -> Update {
        let (node, targets, mut listed) = (&self.nodes[id], self.targets(id), Vec::new());
        let values = || node.operands.iter().skip(1).step_by(2);
        values().for_each(|&value| self.list(value, id, &mut listed));
        let mut code = Vec::new();
        for &id in &listed {
            let instruction = match self.values.get(&id).cloned() {
                None => self.instruction(id, &listed),
                Some(value) => match targets.iter().position(|&target| target == value.buffer) {
                    Some(store) if self.fills_buffer(&value) => Instruction::Current(store),
                    // An earlier update may have overwritten it, so its old value is copied first.
                    _ if written.contains(&value.buffer) => {
                        let copy = self.dense_copy(&value, Stage::Step);
                        Instruction::Load(self.view(&copy))
                    }
                    _ => {
                        let value = self.in_rows(value);
                        Instruction::Load(self.view(&value))
                    }
                },
            };
            code.push((instruction, self.nodes[id].ty.dtype));
        }
        let positions = values().filter_map(|value| listed.iter().position(|id| id == value));
        Update {
            count: self.size(&element_count(&node.ty.shape)),
            registers: self.registers(&code, positions.clone()),
            code,
            stores: targets.into_iter().zip(positions).collect(),
        }
    }
}
