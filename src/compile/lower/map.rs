//! Lowers a group of elementwise nodes to the code of one kernel.

use super::Lowering;
use crate::compile::fusion::{NodeRole, Stage};
use crate::compile::kernel::{Code, Instruction, Kernel, MapSum, Registers, SizeId};
use crate::compile::registers::allocate;
use crate::compile::strided::{AxisOrder, Strided};
use crate::graph::{NodeId, Op};
use crate::tensor::{DType, element_count};

impl Lowering<'_> {
    pub(super) fn map(&mut self, root: NodeId) -> Strided {
        let (code, order) = self.code(root);
        let output = self.result_in_order(root, &order);
        self.emit_map(code, &output.transposed(&order));
        output
    }

    /// Emits an elementwise node fused with the sum that follows it, if there is one over
    /// contiguous columns, and says whether it did. The nodes up to that sum then need no kernel.
    pub(super) fn try_map_sum(&mut self, id: NodeId) -> bool {
        /// Fewer columns are no faster this way.
        const MIN_COLUMNS: usize = 8;
        let Some(&sum) = self.fusion.sums.get(&id) else { return false };
        let (node, (code, order)) = (&self.nodes[sum], self.code(id));
        let terms = Strided::in_order(0, DType::F32, &self.nodes[id].ty.shape, &order);
        let terms = terms.reshaped(&self.nodes[node.operands[0]].ty.shape);
        let (Op::Reduce { axis, .. }, Some(terms)) = (&node.op, terms) else { return false };
        let order = self.order_among(sum, std::slice::from_ref(&terms));
        let (stored, at) = (terms.transposed(&order), order.iter().position(|other| other == axis));
        let Some(at) = at.filter(|_| stored.is_dense()) else { return false };
        let lengths = [0..at, at..at + 1, at + 1..order.len()];
        let lengths = lengths.map(|axes| element_count(&stored.shape[axes]));
        if lengths[2].as_usize().is_none_or(|inner| inner < MIN_COLUMNS) {
            return false;
        }
        let output = self.buffer_in_order(sum, &order);
        let (registers, lengths) =
            (self.registers(&code, [code.len() - 1]), lengths.map(|length| self.size(&length)));
        self.emit(Kernel::MapSum(MapSum { code, registers, lengths, output: output.buffer }));
        self.values.insert(sum, output);
        self.fusion.roles[sum] = NodeRole::FusedInto(id);
        self.fusion.roles[node.operands[0]] = NodeRole::FusedInto(id);
        true
    }

    /// The code of a group, and the order in which it visits the axes.
    fn code(&mut self, root: NodeId) -> (Code, AxisOrder) {
        let mut listed = Vec::new();
        self.list(root, root, &mut listed);
        let loaded = listed.iter().filter_map(|id| self.values.get(id).cloned());
        let order = self.order_among(root, &loaded.collect::<Vec<_>>());
        let mut code = Vec::new();
        for &id in &listed {
            let instruction = match self.values.get(&id) {
                Some(value) => {
                    let value = self.in_rows(value.transposed(&order));
                    Instruction::Load(self.view(&value))
                }
                None => self.instruction(id, &listed),
            };
            code.push((instruction, self.nodes[id].ty.dtype));
        }
        (code, order)
    }

    /// Copies a value that lies transposed, so that elementwise code can load it by vectors.
    pub(super) fn in_rows(&mut self, value: Strided) -> Strided {
        let axes = value.merged_axes();
        let is_transposed = value.order().is_some()
            && axes.split_last().is_some_and(|(_, outer)| outer.iter().any(|axis| axis.1.is(1)));
        match self.target.has_transposing_copy && is_transposed && value.dtype == DType::F32 {
            true => self.dense_copy(&value, Stage::Assign),
            false => value,
        }
    }

    /// A broadcast scalar or short row gets a dedicated register, so that it is loaded only once.
    /// So does a variable's current value.
    pub(super) fn registers(
        &self,
        code: &Code,
        results: impl IntoIterator<Item = usize>,
    ) -> Registers {
        let size = |size: SizeId| self.out.sizes[size.0].as_usize();
        allocate(code, results, |instruction| match (self.target.register_length, instruction) {
            (None, _) => false,
            (Some(length), Instruction::Load(view)) => match &view.axes[..] {
                [axis] => size(axis.stride) == Some(0),
                [axis, row] => {
                    size(axis.stride) == Some(0)
                        && size(row.length).is_some_and(|row| length.is_multiple_of(row))
                }
                _ => false,
            },
            (_, other) => matches!(other, Instruction::Zero | Instruction::Current(_)),
        })
    }

    /// Lists the nodes that the kernel computes or loads, each once and after its operands.
    pub(super) fn list(&self, id: NodeId, root: NodeId, listed: &mut Vec<NodeId>) {
        if listed.contains(&id) {
            return;
        }
        if id == root || !self.values.contains_key(&id) {
            self.nodes[id].operands.iter().for_each(|&operand| self.list(operand, root, listed));
        }
        listed.push(id);
    }

    pub(super) fn instruction(&mut self, id: NodeId, listed: &[NodeId]) -> Instruction {
        let node = &self.nodes[id];
        let position = |operand: &NodeId| listed.iter().position(|other| other == operand);
        let operands: Vec<usize> = node.operands.iter().filter_map(position).collect();
        match (&node.op, &operands[..]) {
            (Op::Size(dim), []) => Instruction::Size(self.size(dim)),
            (Op::Iota(_), []) => Instruction::Position,
            (Op::Random { stream, .. }, []) => Instruction::Random(*stream),
            (Op::Unary(op), &[x]) => Instruction::Unary(*op, x),
            (Op::Binary(op), &[a, b]) => Instruction::Binary(*op, a, b),
            (Op::Select, &[condition, a, b]) => Instruction::Select(condition, a, b),
            (Op::Cast(_), &[x]) => Instruction::Cast(x),
            (op, _) => unreachable!("{op} is not elementwise"),
        }
    }
}
