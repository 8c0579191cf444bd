//! The checks that a graph passes when it is sealed, and again after each compiler pass.

use super::{Condition, Node, NodeId, Op, Origin, ScanOp, Structure, TensorInfo, reachable};
use crate::error::{Result, ensure, error};
use crate::tensor::Dim;
use std::collections::HashSet;

/// Checks that operands come before their users, and that each node's type is the inferred one.
pub(crate) fn verify_nodes(nodes: &[Node]) -> Result<()> {
    for (id, node) in nodes.iter().enumerate() {
        let ordered = node.operands.iter().all(|&operand| operand < id);
        ensure!(ordered, InvalidGraph, "{}: node %{id} uses a later node", node.origin);
        if !node.op.is_fed() && !matches!(node.op, Op::Fused(_)) {
            let inferred = node.op.infer(&node.operand_types(nodes));
            let (ty, _) = inferred.map_err(|cause| cause.context(&node.origin))?;
            let Node { origin, ty: stored, .. } = node;
            ensure!(ty == *stored, InvalidGraph, "{origin}: node %{id} is {ty}, not {stored}");
        }
    }
    scans_of(nodes).map(drop)
}

/// Gives for each node the scan whose body it is in. Fails if a node outside a body uses a value
/// from inside.
pub(crate) fn scans_of(nodes: &[Node]) -> Result<Vec<Option<usize>>> {
    let (mut scans, mut open): (Vec<Option<usize>>, _) = (Vec::with_capacity(nodes.len()), None);
    for node in nodes {
        let inherited = node.operands.iter().filter_map(|&operand| scans[operand]);
        let (allowed, own) = match node.op {
            Op::Scan(ScanOp::Item { scan } | ScanOp::Carry { scan, .. }) => {
                open = Some(scan);
                (None, open)
            }
            Op::Scan(ScanOp::Loop { .. }) => (open.take(), None),
            Op::Scan(_) => (inherited.clone().next(), None),
            _ => (open, inherited.clone().next()),
        };
        let is_in_scope = { inherited }.all(|scan| Some(scan) == allowed);
        ensure!(is_in_scope, InvalidGraph, "{}: it uses a value from inside a scan", node.origin);
        scans.push(own);
    }
    Ok(scans)
}

/// Runs [`verify_nodes`], and checks that each variable has exactly one assign op, fed by its own
/// slot, and that nothing else reads a slot.
pub(super) fn verify_structure(graph: &Structure) -> Result<()> {
    verify_nodes(&graph.nodes)?;
    let mut assigns = vec![0usize; graph.variables.len()];
    for node in &graph.nodes {
        let operands: Vec<&Op> = node.operands.iter().map(|&id| &graph.nodes[id].op).collect();
        match (&node.op, &operands[..]) {
            (Op::Assign, [Op::Variable(variable), Op::Slot(slot)]) if variable == slot => {
                assigns[*variable] += 1;
            }
            (op, _) => {
                let misused = *op == Op::Assign
                    || operands.iter().any(|op| matches!(op, Op::Slot(_) | Op::Assign));
                ensure!(!misused, InvalidGraph, "{}: {op} misuses a slot", node.origin);
            }
        }
    }
    for (variable, count) in graph.variables.iter().zip(assigns) {
        ensure!(count == 1, InvalidGraph, "variable `{}` has {count} assign ops", variable.name);
    }
    Ok(())
}

/// Checks that an entry's inputs supply every tensor and size that its outputs need, and collects
/// the conditions on those sizes. They are taken before any pass can remove their nodes.
pub(super) fn entry_conditions(
    inputs: &[TensorInfo],
    outputs: &[TensorInfo],
    updates: &[NodeId],
    nodes: &[Node],
) -> Result<Vec<(Condition, Origin)>> {
    ensure!(!(outputs.is_empty() && updates.is_empty()), InvalidGraph, "it does nothing");
    for (side, tensors) in [("inputs", inputs), ("outputs", outputs)] {
        let mut seen = HashSet::new();
        if let Some(twice) = tensors.iter().find(|tensor| !seen.insert(tensor.name())) {
            return Err(error!(InvalidGraph, "two {side} are called `{}`", twice.name));
        }
    }
    let scans = scans_of(nodes)?;
    if let Some(inside) = outputs.iter().find(|output| scans[output.node].is_some()) {
        return Err(error!(InvalidGraph, "`{}` is a value from inside a scan", inside.name));
    }
    let assigns_in_scan = updates.iter().any(|&id| scans[id].is_some());
    ensure!(!assigns_in_scan, InvalidGraph, "it assigns inside a scan");
    let input_dims = inputs.iter().flat_map(TensorInfo::shape);
    let sizes: HashSet<&str> = input_dims.filter_map(Dim::name).collect();
    let tensors = outputs.iter().chain(inputs).map(|tensor| tensor.node);
    let needed = reachable(nodes, tensors.chain(updates.iter().copied()));
    let input_nodes: HashSet<NodeId> = inputs.iter().map(|input| input.node).collect();
    let (mut conditions, mut seen) = (Vec::new(), HashSet::new());
    // What a node states outright explains a refusal better than what follows from it.
    let (stated, others): (Vec<_>, Vec<_>) = (0..nodes.len())
        .filter(|&id| needed[id])
        .partition(|&id| matches!(nodes[id].op, Op::Assume(_)));
    for (id, node) in stated.into_iter().chain(others).map(|id| (id, &nodes[id])) {
        match &node.op {
            Op::Input(name) => {
                let listed = input_nodes.contains(&id);
                ensure!(listed, InvalidGraph, "it needs the input `{name}` and does not list it");
            }
            Op::Variable(_) => {}
            op => {
                let (_, required) = op.infer(&node.operand_types(nodes))?;
                let new = required.into_iter().filter(|condition| seen.insert(condition.clone()));
                conditions.extend(new.map(|condition| (condition, node.origin.clone())));
            }
        }
        check_sizes_are_known(node, &sizes)?;
    }
    Ok(conditions)
}

fn check_sizes_are_known(node: &Node, sizes: &HashSet<&str>) -> Result<()> {
    let mut unknown = None;
    for dim in node.ty.shape.iter().chain(node.op.hidden_dims()) {
        dim.for_each_name(&mut |name| {
            if !sizes.contains(name) {
                unknown = Some(name.to_owned());
            }
        });
    }
    unknown.map_or(Ok(()), |name| {
        let origin = &node.origin;
        Err(error!(InvalidGraph, "{origin}: no axis of its inputs has the length `{name}`"))
    })
}
