//! The gradient of a scan is a scan in the other direction. Each of its iterations recomputes the
//! forward one from the saved carries, so nothing else has to be saved.

use super::{BackwardPass, zeros};
use crate::error::Result;
use crate::graph::{GraphBuilder, Node, NodeId, Op, ScanOp, Value};
use std::collections::{BTreeSet, HashMap, HashSet};

struct ForwardScan {
    items: Vec<NodeId>,
    carries: Vec<Carry>,
    /// The other nodes of an iteration, in order.
    body: Vec<NodeId>,
    /// The loop-invariant values that the body reads and that need gradients, such as weights.
    invariants: Vec<NodeId>,
}

#[derive(Clone, Copy)]
struct Carry {
    node: NodeId,
    next: NodeId,
}

impl BackwardPass {
    pub(super) fn through_loop(&mut self, g: &mut GraphBuilder, id: NodeId) -> Result<()> {
        let Op::Scan(ScanOp::Loop { length, reverse, .. }) = g.nodes()[id].op.clone() else {
            return Ok(());
        };
        let Some(results) = self.loop_results.remove(&id) else { return Ok(()) };
        let (stacks, lasts): (Vec<_>, Vec<_>) =
            results.into_iter().rev().partition(|result| result.is_stacked);
        let forward = self.forward_scan(g, id)?;
        let source = |g: &GraphBuilder, id: NodeId| g.value(g.nodes()[id].operands[0]);
        let (mut carries, mut items) = (forward.carries.clone(), forward.items.clone());
        carries.retain(|carry| self.requires_grad[carry.node]);
        items.retain(|&item| self.requires_grad[item]);

        // The backward scan reads the forward items and carries, and the stacked results' gradients.
        let mut sequences: Vec<Value> = forward.items.iter().map(|&item| source(g, item)).collect();
        for carry in &forward.carries {
            let op = Op::Scan(ScanOp::Stacked { length: length.clone() });
            sequences.push(g.apply(op, &[g.value(id), g.value(carry.node)])?);
        }
        let saved = sequences.len();
        sequences.extend(stacks.iter().map(|stack| stack.gradient));
        // It carries the gradients of the forward carries, and the sums for the invariants.
        let invariants = forward.invariants.iter().copied();
        let carried = carries.iter().map(|carry| carry.node).chain(invariants.clone());
        let mut initial = Vec::new();
        for node in carried.clone() {
            let mut given = lasts.iter().filter(|last| last.node == node);
            let zero = zeros(g, g.value(node))?;
            initial.push(given.try_fold(zero, |sum, last| g.add(sum, last.gradient))?);
        }

        let (totals, stacked) = g.scan(&sequences, &initial, !reverse, |g, slices, later| {
            let copies = forward.recompute(g, &slices[..saved])?;
            let copy = |id: NodeId| copies.get(&id).map_or(id, |copy| copy.node);
            let mut requires_grad = std::mem::take(&mut self.requires_grad);
            requires_grad.resize(g.nodes().len(), false);
            copies.iter().for_each(|(&id, copy)| requires_grad[copy.node] = requires_grad[id]);
            let mut pass = BackwardPass { requires_grad, ..BackwardPass::default() };
            let of_carries = carries.iter().map(|carry| carry.next).zip(later);
            let of_stacks = stacks.iter().map(|stack| stack.node).zip(&slices[saved..]);
            let sums = invariants.clone().zip(&later[carries.len()..]);
            for (id, &gradient) in of_carries.chain(of_stacks).chain(sums) {
                pass.add(g, copy(id), gradient)?;
            }
            pass.run(g, forward.body.iter().map(|&id| copy(id)))?;
            self.requires_grad = pass.requires_grad;
            let mut gradient = |id: NodeId| match pass.gradients.get(&copy(id)) {
                Some(&gradient) => Ok(gradient),
                None => zeros(g, g.value(id)),
            };
            let next = carried.map(&mut gradient).collect::<Result<_>>()?;
            Ok((next, items.iter().copied().map(gradient).collect::<Result<_>>()?))
        })?;

        let mut receivers = Vec::from_iter(carries.iter().map(|carry| source(g, carry.node).node));
        receivers.extend(invariants.chain(items.iter().map(|&item| source(g, item).node)));
        for (receiver, gradient) in receivers.into_iter().zip(totals.into_iter().chain(stacked)) {
            if self.requires_grad[receiver] {
                self.add(g, receiver, gradient)?;
            }
        }
        Ok(())
    }

    fn forward_scan(&self, g: &GraphBuilder, id: NodeId) -> Result<ForwardScan> {
        let (nodes, loop_node) = (&g.nodes()[..=id], &g.nodes()[id]);
        let Op::Scan(ScanOp::Loop { scan, carries, .. }) = loop_node.op else {
            return Err(g.invalid("it is not a loop"));
        };
        // A scan is numbered by its first node, so no earlier one has to be looked at.
        let (mut in_body, mut used) = (HashSet::new(), HashSet::from([id]));
        for (node, Node { op, operands, .. }) in (scan..).zip(&nodes[scan..id]) {
            let is_start = matches!(op, Op::Scan(ScanOp::Item { .. } | ScanOp::Carry { .. }));
            if is_start || operands.iter().any(|operand| in_body.contains(operand)) {
                in_body.insert(node);
            }
        }
        for node in (scan..=id).rev() {
            if used.contains(&node) {
                used.extend(&nodes[node].operands);
            }
        }
        let inside = (scan..id).filter(|node| in_body.contains(node) && used.contains(node));
        let items =
            inside.clone().filter(|&node| matches!(nodes[node].op, Op::Scan(ScanOp::Item { .. })));
        let body: Vec<NodeId> =
            inside.filter(|&node| !matches!(nodes[node].op, Op::Scan(_))).collect();
        let read = body.iter().chain([&id]).flat_map(|&node| &nodes[node].operands).copied();
        let invariants = read.filter(|node| !in_body.contains(node) && self.requires_grad[*node]);
        let invariants = Vec::from_iter(BTreeSet::from_iter(invariants));
        let pairs = loop_node.operands.chunks_exact(2).take(carries);
        let carries = pairs.map(|pair| Carry { node: pair[0], next: pair[1] }).collect();
        Ok(ForwardScan { items: items.collect(), carries, body, invariants })
    }
}

impl ForwardScan {
    fn recompute(&self, g: &mut GraphBuilder, given: &[Value]) -> Result<HashMap<NodeId, Value>> {
        let starts = self.items.iter().copied().chain(self.carries.iter().map(|carry| carry.node));
        let mut copies: HashMap<NodeId, Value> = starts.zip(given.iter().copied()).collect();
        for &id in &self.body {
            let node = g.nodes()[id].clone();
            let operands =
                node.operands.iter().map(|id| copies.get(id).copied().unwrap_or(g.value(*id)));
            let operands: Vec<Value> = operands.collect();
            copies.insert(id, g.apply(node.op, &operands)?);
        }
        Ok(copies)
    }
}
