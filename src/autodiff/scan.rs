//! The gradient of a scan is a scan the other way. Each of its turns computes the forward turn
//! again from the carries that were kept, so nothing else has to be.

use super::{Sweep, zeros};
use crate::error::Result;
use crate::graph::{GraphBuilder, Node, NodeId, Op, ScanOp, Value};
use std::collections::{BTreeSet, HashMap, HashSet};

/// The parts of a forward scan.
struct Forward {
    items: Vec<NodeId>,
    /// Each with its next value.
    carries: Vec<[NodeId; 2]>,
    /// The other nodes of a turn, in order.
    body: Vec<NodeId>,
    /// What a turn reads from outside and needs a gradient, such as weights.
    shared: Vec<NodeId>,
}

impl Sweep {
    pub(super) fn through_loop(&mut self, g: &mut GraphBuilder, id: NodeId) -> Result<()> {
        let Op::Scan(ScanOp::Loop { length, reverse, .. }) = g.nodes()[id].op.clone() else {
            return Ok(());
        };
        let Some(results) = self.results.remove(&id) else { return Ok(()) };
        let (stacks, lasts): (Vec<_>, Vec<_>) =
            results.into_iter().rev().partition(|result| result.1);
        let forward = self.parts(g, id)?;
        let source = |g: &GraphBuilder, id: NodeId| g.value(g.nodes()[id].operands[0]);
        let carried: Vec<[NodeId; 2]> =
            forward.carries.iter().copied().filter(|pair| self.varies[pair[0]]).collect();
        let varying: Vec<NodeId> =
            forward.items.iter().copied().filter(|&item| self.varies[item]).collect();

        let mut sequences: Vec<Value> = forward.items.iter().map(|&item| source(g, item)).collect();
        for &[carry, _] in &forward.carries {
            let op = Op::Scan(ScanOp::Stacked { length: length.clone() });
            sequences.push(g.apply(op, &[g.value(id), g.value(carry)])?);
        }
        let replayed = sequences.len();
        sequences.extend(stacks.iter().map(|stack| stack.2));
        let mut initial = Vec::new();
        for node in carried.iter().map(|pair| pair[0]).chain(forward.shared.iter().copied()) {
            let mut given = lasts.iter().filter(|last| last.0 == node);
            let nothing = zeros(g, g.value(node))?;
            initial.push(given.try_fold(nothing, |sum, last| g.add(sum, last.2))?);
        }

        let (totals, stacked) = g.scan(&sequences, &initial, !reverse, |g, slices, carries| {
            let copies = forward.replay(g, &slices[..replayed])?;
            let copy = |id: NodeId| copies.get(&id).map_or(id, |copy| copy.node);
            let mut turn = Sweep { varies: std::mem::take(&mut self.varies), ..Sweep::default() };
            turn.varies.resize(g.nodes().len(), false);
            copies.iter().for_each(|(&id, copy)| turn.varies[copy.node] = turn.varies[id]);
            let seeds = stacks.iter().map(|stack| stack.0).zip(&slices[replayed..]);
            for (id, &gradient) in carried.iter().map(|pair| pair[1]).zip(carries).chain(seeds) {
                turn.add(g, copy(id), gradient)?;
            }
            for (&shared, &so_far) in forward.shared.iter().zip(&carries[carried.len()..]) {
                turn.add(g, shared, so_far)?;
            }
            turn.run(g, forward.body.iter().map(|&id| copy(id)))?;
            self.varies = turn.varies;
            let mut found = |id: &NodeId| {
                turn.gradients
                    .get(&copy(*id))
                    .map_or_else(|| zeros(g, g.value(*id)), |&found| Ok(found))
            };
            let next = carried
                .iter()
                .map(|pair| &pair[0])
                .chain(&forward.shared)
                .map(&mut found)
                .collect::<Result<_>>()?;
            Ok((next, varying.iter().map(found).collect::<Result<_>>()?))
        })?;

        let receivers = carried
            .iter()
            .map(|pair| source(g, pair[0]).node)
            .chain(forward.shared.iter().copied());
        let receivers: Vec<NodeId> =
            receivers.chain(varying.iter().map(|&item| source(g, item).node)).collect();
        for (receiver, gradient) in receivers.into_iter().zip(totals.into_iter().chain(stacked)) {
            if self.varies[receiver] {
                self.add(g, receiver, gradient)?;
            }
        }
        Ok(())
    }

    fn parts(&self, g: &GraphBuilder, id: NodeId) -> Result<Forward> {
        let (nodes, whole) = (&g.nodes()[..=id], &g.nodes()[id]);
        let Op::Scan(ScanOp::Loop { scan, carries, .. }) = whole.op else {
            return Err(g.invalid("it is no loop"));
        };
        // A scan is numbered by its first node, so no earlier one has to be looked at.
        let (mut in_turn, mut used) = (HashSet::new(), HashSet::from([id]));
        for (node, Node { op, operands, .. }) in (scan..).zip(&nodes[scan..id]) {
            let is_start = matches!(op, Op::Scan(ScanOp::Item { .. } | ScanOp::Carry { .. }));
            if is_start || operands.iter().any(|operand| in_turn.contains(operand)) {
                in_turn.insert(node);
            }
        }
        for node in (scan..=id).rev() {
            if used.contains(&node) {
                used.extend(&nodes[node].operands);
            }
        }
        let inside = (scan..id).filter(|node| in_turn.contains(node) && used.contains(node));
        let items =
            inside.clone().filter(|&node| matches!(nodes[node].op, Op::Scan(ScanOp::Item { .. })));
        let body: Vec<NodeId> =
            inside.filter(|&node| !matches!(nodes[node].op, Op::Scan(_))).collect();
        let read = body.iter().chain([&id]).flat_map(|&node| &nodes[node].operands).copied();
        let shared: BTreeSet<NodeId> =
            read.filter(|node| !in_turn.contains(node) && self.varies[*node]).collect();
        let carries =
            whole.operands.chunks_exact(2).take(carries).map(|pair| [pair[0], pair[1]]).collect();
        Ok(Forward { items: items.collect(), carries, body, shared: shared.into_iter().collect() })
    }
}

impl Forward {
    /// Builds a turn again, from values for its items and then its carries.
    fn replay(&self, g: &mut GraphBuilder, given: &[Value]) -> Result<HashMap<NodeId, Value>> {
        let starts = self.items.iter().copied().chain(self.carries.iter().map(|pair| pair[0]));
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
