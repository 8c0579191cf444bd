//! Runs a graph with the reference evaluator, as it was built and before any pass.

use crate::graph::evaluate::evaluate;
use crate::graph::{NodeId, Op, ScanOp};
use crate::{Dim, Graph, Tensor};
use std::collections::HashMap;

pub(super) struct Reference<'a> {
    pub(super) graph: &'a Graph,
    pub(super) sizes: &'a HashMap<String, i64>,
    /// This starts with the inputs.
    pub(super) values: HashMap<NodeId, Tensor>,
    /// What a node is given in place of an operand's value.
    pub(super) operand_of: &'a dyn Fn(NodeId, Tensor) -> Tensor,
}

impl Reference<'_> {
    pub(super) fn value(&mut self, id: NodeId) -> Tensor {
        if let Some(known) = self.values.get(&id) {
            return known.clone();
        }
        let node = &self.graph.structure.nodes[id];
        let value = match &node.op {
            Op::Variable(index) => self.graph.initial.0[*index].tensor().clone(),
            Op::Scan(_) => self.result_of_scan(id),
            _ => {
                let operands: Vec<Tensor> =
                    node.operands.iter().map(|&it| (self.operand_of)(id, self.value(it))).collect();
                let size = |name: &str| self.sizes.get(name).copied();
                evaluate(node, &operands.iter().collect::<Vec<_>>(), &size).unwrap()
            }
        };
        self.values.insert(id, value.clone());
        value
    }

    fn length(&self, dim: &Dim) -> usize {
        dim.evaluate(&|name| self.sizes.get(name).copied()).unwrap() as usize
    }

    fn result_of_scan(&mut self, id: NodeId) -> Tensor {
        let nodes = &self.graph.structure.nodes;
        let (result, whole, wanted) =
            (&nodes[id], &nodes[nodes[id].operands[0]], nodes[id].operands[1]);
        let Op::Scan(ScanOp::Loop { scan, length, carries, reverse }) = &whole.op else { panic!() };
        let (iterations, pairs) = (self.length(length), whole.operands[..2 * carries].chunks(2));
        let items = (0..id).filter(|&id| nodes[id].op == Op::Scan(ScanOp::Item { scan: *scan }));
        let items: Vec<_> = items.map(|id| (id, self.value(nodes[id].operands[0]))).collect();
        let mut carried: HashMap<NodeId, Tensor> =
            pairs.clone().map(|pair| (pair[0], self.value(nodes[pair[0]].operands[0]))).collect();
        let mut stack = vec![Vec::new(); iterations];
        for iteration in (0..iterations)
            .map(|iteration| if *reverse { iterations - 1 - iteration } else { iteration })
        {
            let mut inside = Reference { values: self.values.clone(), ..*self };
            inside.values.extend(carried);
            for (item, sequence) in &items {
                let width = sequence.bytes().len() / iterations;
                let bytes = &sequence.bytes()[iteration * width..][..width];
                inside.values.insert(
                    *item,
                    Tensor::from_bytes(sequence.dtype(), bytes, &sequence.shape()[1..]).unwrap(),
                );
            }
            stack[iteration] = inside.value(wanted).bytes().to_vec();
            carried = pairs.clone().map(|pair| (pair[0], inside.value(pair[1]))).collect();
        }
        if result.op == Op::Scan(ScanOp::Last) {
            return carried[&wanted].clone();
        }
        let shape: Vec<usize> = result.ty.shape.iter().map(|dim| self.length(dim)).collect();
        Tensor::from_bytes(result.ty.dtype, &stack.concat(), &shape).unwrap()
    }
}
