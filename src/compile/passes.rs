//! Rewrites of the whole graph. The verifier runs after each.

use super::draft::{Draft, Verdict, filling};
use super::patterns::choose_kernels;
use crate::error::Result;
use crate::graph::evaluate::fold;
use crate::graph::{BinaryOp, Node, NodeId, Op, Structure, TensorInfo, Type};
use crate::graph::{reachable, verify_nodes};
use crate::tensor::{Shape, Tensor};
use smallvec::{SmallVec, smallvec};
use std::collections::HashMap;
use std::sync::Arc;

type Pass = fn(&mut Draft);

const PASSES: [(&str, Pass); 9] = [
    ("dead-code removal", remove_dead_code),
    ("narrowing", narrow_elementwise),
    ("constant folding", fold_constants),
    ("simplification", simplify),
    ("common subexpressions", merge_common_subexpressions),
    ("the choice of fused kernels", choose_kernels),
    ("dead-code removal", remove_dead_code),
    ("unsharing", unshare_shifts),
    ("dead-code removal", remove_dead_code),
];

pub(super) fn optimise(graph: &Structure) -> Result<Draft> {
    let ids =
        |a: &[TensorInfo], b: &[TensorInfo]| a.iter().chain(b).map(|info| info.node).collect();
    let entries = || graph.entries.iter();
    let mut draft = Draft {
        nodes: graph.nodes.clone(),
        inputs: entries().map(|entry| ids(entry.inputs(), entry.state())).collect(),
        outputs: entries().map(|entry| ids(entry.outputs(), &entry.next_state)).collect(),
        effects: entries().map(|entry| entry.updates.nodes.clone()).collect(),
    };
    for (name, pass) in PASSES {
        pass(&mut draft);
        verify_nodes(&draft.nodes).map_err(|cause| {
            cause.context(format_args!("the graph contradicts itself, as {name} shows"))
        })?;
    }
    Ok(draft)
}

/// Assign ops are roots, so a variable that no entry reads is still checked, kept and saved.
fn remove_dead_code(draft: &mut Draft) {
    let assigns = (0..draft.nodes.len()).filter(|&id| draft.nodes[id].op == Op::Assign);
    let ends = draft.inputs.iter().chain(&draft.outputs).chain(&draft.effects).flatten().copied();
    let live = reachable(&draft.nodes, assigns.chain(ends));
    draft.rewrite(|id, _, _| if live[id] { Verdict::Keep } else { Verdict::Drop });
}

/// An elementwise op of repeated numbers is computed once, and its result repeated. Gradients are
/// full of those.
fn narrow_elementwise(draft: &mut Draft) {
    draft.rewrite(|_, node, nodes| {
        let single = |mut id: NodeId| {
            while let Op::Broadcast(_) = nodes[id].op {
                id = nodes[id].operands[0];
            }
            nodes[id].ty.shape.is_empty().then_some(id)
        };
        let singles = node.operands.iter().map(|&operand| single(operand)).collect::<Option<_>>();
        if let Some(operands) = singles.filter(|_| {
            node.op.is_elementwise()
                && !node.ty.shape.is_empty()
                && node.ty.dtype == node.ty.dtype.computed_as()
        }) {
            let ty = Type { dtype: node.ty.dtype, shape: Shape::new() };
            let op = std::mem::replace(&mut node.op, Op::Broadcast(node.ty.shape.clone()));
            nodes.push(Node { op, operands, ty, origin: node.origin.clone() });
            node.operands = smallvec![nodes.len() - 1];
        }
        Verdict::Keep
    });
}

fn fold_constants(draft: &mut Draft) {
    let mut known: Vec<Option<Arc<Tensor>>> = Vec::new();
    draft.rewrite(|_, node, _| {
        let value = fold(node, |operand| known[operand].as_deref());
        // A broadcast costs nothing as a view, and fusion looks for it.
        if let Some(value) = value.clone().filter(|_| !matches!(node.op, Op::Broadcast(_))) {
            node.op = Op::Constant(value);
            node.operands.clear();
        }
        known.push(value);
        Verdict::Keep
    });
}

/// Only identities that hold bit for bit, but for a cube, which rounds twice as it does in PyTorch.
fn simplify(draft: &mut Draft) {
    draft.rewrite(|_, node, nodes| {
        let Some(&first) = node.operands.first() else { return Verdict::Keep };
        match (&mut node.op, &nodes[first].op) {
            (Op::Reshape(_), Op::Reshape(_)) | (Op::Broadcast(_), Op::Broadcast(_)) => {
                node.operands[0] = nodes[first].operands[0];
            }
            (Op::Transpose(outer), Op::Transpose(inner)) => {
                outer.iter_mut().for_each(|axis| *axis = inner[*axis]);
                node.operands[0] = nodes[first].operands[0];
            }
            (Op::Binary(BinaryOp::Pow), _) if filling(nodes, node.operands[1]) == Some(2.0) => {
                (node.op, node.operands) = (Op::Binary(BinaryOp::Mul), smallvec![first, first]);
            }
            (Op::Binary(BinaryOp::Pow), _) if filling(nodes, node.operands[1]) == Some(3.0) => {
                (node.op, node.operands) = (Op::Binary(BinaryOp::Mul), smallvec![first, first]);
                nodes.push(node.clone());
                node.operands[0] = nodes.len() - 1;
            }
            _ => {}
        }
        let source = node.operands[usize::from(node.op == Op::Select)];
        let changes_nothing = match &node.op {
            Op::Reshape(_) | Op::Broadcast(_) | Op::Cast(_) | Op::Concat { .. } => true,
            Op::StopGradient | Op::Assume(_) | Op::BatchNorm { .. } | Op::TrainedNorm => true,
            Op::Dropout(_) | Op::ByMode => true,
            Op::Select => node.operands[2] == source,
            Op::Slice { start, step, .. } => start.is(0) && *step == 1,
            Op::Transpose(order) => order.is_sorted(),
            Op::Binary(BinaryOp::Mul | BinaryOp::Div | BinaryOp::Pow) => {
                filling(nodes, node.operands[1]) == Some(1.0)
            }
            _ => false,
        };
        match changes_nothing && nodes[source].ty == node.ty {
            true => Verdict::ReplaceWith(source),
            false => Verdict::Keep,
        }
    });
}

fn merge_common_subexpressions(draft: &mut Draft) {
    let mut seen = HashMap::new();
    draft.rewrite(|_, node, nodes| {
        if matches!(node.op, Op::Input(_)) {
            return Verdict::Keep;
        }
        match *seen.entry((node.op.clone(), node.operands.clone())).or_insert(nodes.len()) {
            earlier if earlier < nodes.len() => Verdict::ReplaceWith(earlier),
            _ => Verdict::Keep,
        }
    });
}

/// `x - mean` is as quick to compute as to load, so each elementwise user gets one of its own to
/// fuse with, as long as `x` is stored anyway. That spares a pass, and a tensor kept for gradients.
fn unshare_shifts(draft: &mut Draft) {
    let nodes = &draft.nodes;
    let (mut uses, mut is_stored) = (vec![0; nodes.len()], vec![false; nodes.len()]);
    let mut varies = Vec::with_capacity(nodes.len());
    draft.outputs.iter().flatten().for_each(|&output| is_stored[output] = true);
    for node in nodes {
        for &operand in &node.operands {
            uses[operand] += 1;
            is_stored[operand] |= !node.op.is_elementwise();
        }
        let inherits = node.operands.iter().any(|&operand| varies[operand]);
        varies.push(inherits || matches!(node.op, Op::Input(_)));
    }
    let is_unshared = |id: NodeId| match (&nodes[id].op, &nodes[id].operands[..]) {
        (Op::Binary(BinaryOp::Sub), &[x, shift]) => {
            let is_repeated = matches!(nodes[shift].op, Op::Broadcast(_));
            is_repeated && is_stored[x] && varies[x] && !is_stored[id] && uses[id] > 1
        }
        _ => false,
    };
    let shared_operands = |node: &Node| {
        let positions = 0..node.operands.len();
        positions.filter(|&at| is_unshared(node.operands[at])).collect::<SmallVec<[_; 2]>>()
    };
    let positions: Vec<_> = nodes.iter().map(shared_operands).collect();
    draft.rewrite(|id, node, nodes| {
        let shared = node.operands.clone();
        for &position in &positions[id] {
            let first = shared.iter().position(|&other| other == shared[position]);
            node.operands[position] = match first.filter(|&first| first < position) {
                Some(first) => node.operands[first],
                None => {
                    nodes.push(nodes[shared[position]].clone());
                    nodes.len() - 1
                }
            };
        }
        Verdict::Keep
    });
}
