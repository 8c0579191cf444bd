//! Rewrites of the whole graph. The verifier runs after each.

use super::patterns::match_fused_kernels;
use super::reshapes::cancel_reshapes;
use super::working_graph::{Rewrite, WorkingGraph, splat_value};
use crate::error::Result;
use crate::graph::evaluate::fold;
use crate::graph::{BinaryOp, Node, NodeId, Op, Structure, TensorInfo, Type};
use crate::graph::{reachable, verify_nodes};
use crate::tensor::{Dim, Shape, Tensor};
use smallvec::{SmallVec, smallvec};
use std::collections::HashMap;
use std::sync::Arc;

type GraphPass = fn(&mut WorkingGraph);

const PASSES: [(&str, GraphPass); 11] = [
    ("dead-code removal", remove_dead_code),
    ("slicing of concatenations", slice_concatenations),
    ("broadcast sinking", sink_broadcasts),
    ("constant folding", fold_constants),
    ("simplification", simplify),
    ("cancelling of reshapes", cancel_reshapes),
    ("common subexpressions", merge_common_subexpressions),
    ("the choice of fused kernels", match_fused_kernels),
    ("dead-code removal", remove_dead_code),
    ("duplication of subtractions", duplicate_subtractions),
    ("dead-code removal", remove_dead_code),
];

pub(super) fn optimise(sealed: &Structure) -> Result<WorkingGraph> {
    let ids =
        |a: &[TensorInfo], b: &[TensorInfo]| a.iter().chain(b).map(|info| info.node).collect();
    let entries = || sealed.entries.iter();
    let mut graph = WorkingGraph {
        nodes: sealed.nodes.clone(),
        inputs: entries().map(|entry| ids(entry.inputs(), entry.state())).collect(),
        outputs: entries().map(|entry| ids(entry.outputs(), &entry.next_state)).collect(),
        effects: entries().map(|entry| entry.updates.nodes.clone()).collect(),
    };
    for (name, pass) in PASSES {
        pass(&mut graph);
        verify_nodes(&graph.nodes).map_err(|cause| {
            cause.context(format_args!("the graph contradicts itself, as {name} shows"))
        })?;
    }
    Ok(graph)
}

/// Assign ops are roots, so a variable that no entry reads is still checked, kept and saved.
fn remove_dead_code(graph: &mut WorkingGraph) {
    let assigns = (0..graph.nodes.len()).filter(|&id| graph.nodes[id].op == Op::Assign);
    let roots = graph.inputs.iter().chain(&graph.outputs).chain(&graph.effects).flatten().copied();
    let live = reachable(&graph.nodes, assigns.chain(roots));
    graph.rewrite(|id, _, _| if live[id] { Rewrite::Keep } else { Rewrite::Drop });
}

/// A slice that is one whole part of a concatenation is that part. Exporters take a fixed length out
/// of a shape so, and it is then a constant although the shape is not.
fn slice_concatenations(graph: &mut WorkingGraph) {
    const MAX_PARTS: usize = 16;
    graph.rewrite(|_, node, nodes| {
        let Op::Slice { axis, start, step: 1, .. } = &node.op else { return Rewrite::Keep };
        let (whole, mut end) = (&nodes[node.operands[0]], Dim::ZERO);
        if whole.op != (Op::Concat { axis: *axis }) {
            return Rewrite::Keep;
        }
        let is_it = |&&part: &&NodeId| {
            let next = &end + &nodes[part].ty.shape[*axis];
            std::mem::replace(&mut end, next) == *start && nodes[part].ty == node.ty
        };
        let part = whole.operands.iter().take(MAX_PARTS).find(is_it);
        part.map_or(Rewrite::Keep, |&part| Rewrite::ReplaceWith(part))
    });
}

/// Turns an elementwise op of broadcast scalars, common in gradients, into a broadcast of one op.
fn sink_broadcasts(graph: &mut WorkingGraph) {
    graph.rewrite(|_, node, nodes| {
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
        Rewrite::Keep
    });
}

fn fold_constants(graph: &mut WorkingGraph) {
    let mut known: Vec<Option<Arc<Tensor>>> = Vec::new();
    graph.rewrite(|_, node, _| {
        let value = fold(node, |operand| known[operand].as_deref());
        // A broadcast costs nothing as a view, and fusion looks for it.
        if let Some(value) = value.clone().filter(|_| !matches!(node.op, Op::Broadcast(_))) {
            node.op = Op::Constant(value);
            node.operands.clear();
        }
        known.push(value);
        Rewrite::Keep
    });
}

/// Applies only identities that hold bit for bit, but for a cube, which rounds twice as in PyTorch.
fn simplify(graph: &mut WorkingGraph) {
    graph.rewrite(|_, node, nodes| {
        let Some(&first) = node.operands.first() else { return Rewrite::Keep };
        match (&mut node.op, &nodes[first].op) {
            (Op::Reshape(_), Op::Reshape(_)) | (Op::Broadcast(_), Op::Broadcast(_)) => {
                node.operands[0] = nodes[first].operands[0];
            }
            (Op::Transpose(outer), Op::Transpose(inner)) => {
                outer.iter_mut().for_each(|axis| *axis = inner[*axis]);
                node.operands[0] = nodes[first].operands[0];
            }
            (Op::Binary(BinaryOp::Pow), _) if splat_value(nodes, node.operands[1]) == Some(2.0) => {
                (node.op, node.operands) = (Op::Binary(BinaryOp::Mul), smallvec![first, first]);
            }
            (Op::Binary(BinaryOp::Pow), _) if splat_value(nodes, node.operands[1]) == Some(3.0) => {
                (node.op, node.operands) = (Op::Binary(BinaryOp::Mul), smallvec![first, first]);
                nodes.push(node.clone());
                node.operands[0] = nodes.len() - 1;
            }
            _ => {}
        }
        let source = node.operands[usize::from(node.op == Op::Select)];
        let changes_nothing = match &node.op {
            Op::Reshape(_) | Op::Broadcast(_) | Op::Cast(_) | Op::Concat { .. } => true,
            Op::StopGradient | Op::Assume(_) | Op::BatchNorm { .. } | Op::BatchNormInTraining => {
                true
            }
            Op::Dropout(_) | Op::SelectByMode => true,
            Op::Select => node.operands[2] == source,
            Op::Slice { start, step, .. } => start.is(0) && *step == 1,
            Op::Transpose(order) => order.is_sorted(),
            Op::Binary(BinaryOp::Mul | BinaryOp::Div | BinaryOp::Pow) => {
                splat_value(nodes, node.operands[1]) == Some(1.0)
            }
            _ => false,
        };
        match changes_nothing && nodes[source].ty == node.ty {
            true => Rewrite::ReplaceWith(source),
            false => Rewrite::Keep,
        }
    });
}

fn merge_common_subexpressions(graph: &mut WorkingGraph) {
    let mut seen = HashMap::new();
    graph.rewrite(|_, node, nodes| {
        if matches!(node.op, Op::Input(_)) {
            return Rewrite::Keep;
        }
        match *seen.entry((node.op.clone(), node.operands.clone())).or_insert(nodes.len()) {
            earlier if earlier < nodes.len() => Rewrite::ReplaceWith(earlier),
            _ => Rewrite::Keep,
        }
    });
}

/// `x - mean` is as quick to compute as to load, so each elementwise user fuses its own copy of the
/// node, as long as `x` is stored anyway. That saves a pass and a tensor kept for gradients.
fn duplicate_subtractions(graph: &mut WorkingGraph) {
    let nodes = &graph.nodes;
    let (mut uses, mut is_stored) = (vec![0; nodes.len()], vec![false; nodes.len()]);
    let mut varies = Vec::with_capacity(nodes.len());
    graph.outputs.iter().flatten().for_each(|&output| is_stored[output] = true);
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
    graph.rewrite(|id, node, nodes| {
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
        Rewrite::Keep
    });
}
