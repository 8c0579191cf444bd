//! Finds the subgraphs that have a fused kernel. A composite op carries a marker that names its
//! kernel. Exporters decompose attention, in several ways, so it is matched from its softmax.

use super::kernel::MAX_HEAD_DIM;
use super::working_graph::{Rewrite, WorkingGraph, splat_value};
use crate::graph::{BinaryOp, Composite, FloatBits, Fused, Node, NodeId, Op, UnaryOp};
use smallvec::{SmallVec, smallvec};

pub(super) fn match_fused_kernels(graph: &mut WorkingGraph) {
    graph.rewrite(|_, node, nodes| {
        if let Op::Composite(kind) = node.op {
            node.op = Op::Fused(Fused::RowWise(kind));
            node.operands.remove(0);
        } else if let Op::MaxPoolGradient { .. } = node.op {
            node.operands.remove(0);
        } else if let Some((fused, operands)) = attention(node, nodes) {
            (node.op, node.operands) = (Op::Fused(fused), operands);
        }
        Rewrite::Keep
    });
}

fn attention(node: &Node, nodes: &[Node]) -> Option<(Fused, SmallVec<[NodeId; 3]>)> {
    let [weights, values] = batched_product(node, nodes)?;
    let softmax = without_nan_guard(weights, nodes);
    if nodes[softmax].op != Op::Fused(Fused::RowWise(Composite::Softmax)) {
        return None;
    }
    let scores = nodes[softmax].operands[0];
    let readings = match (&nodes[scores].op, &nodes[scores].operands[..]) {
        (Op::Binary(BinaryOp::Add), &[a, b]) => vec![(a, Some(b)), (b, Some(a))],
        _ => vec![(scores, None)],
    };
    readings.into_iter().find_map(|(scores, mask)| {
        let scores = MatrixSource::of(scores, nodes, true, false);
        let [queries, keys] = batched_product(&nodes[scores.node], nodes)?;
        let (queries, keys) = (
            MatrixSource::of(queries, nodes, true, false),
            MatrixSource::of(keys, nodes, true, true),
        );
        let values = MatrixSource::of(values, nodes, false, false);
        let is_narrow = |id: NodeId| {
            let width = nodes[id].ty.shape.last().and_then(|width| width.as_usize());
            width.is_some_and(|width| (1..=MAX_HEAD_DIM).contains(&width))
        };
        let fused = Fused::Attention {
            scale: FloatBits::new((scores.scale * queries.scale * keys.scale) as f32),
            keys_are_transposed: !keys.is_transposed,
            zeroes_nan: softmax != weights,
        };
        let operands = [queries.node, keys.node, values.node].into_iter().chain(mask).collect();
        (is_narrow(queries.node) && is_narrow(values.node)).then_some((fused, operands))
    })
}

/// The operands of a batched matmul that broadcasts neither of them.
fn batched_product(node: &Node, nodes: &[Node]) -> Option<[NodeId; 2]> {
    let (Op::MatMul, &[a, b]) = (&node.op, &node.operands[..]) else { return None };
    (nodes[a].ty.shape.len() == nodes[b].ty.shape.len()).then_some([a, b])
}

/// `x`, if the value is `select(x != x, 0, x)`.
fn without_nan_guard(id: NodeId, nodes: &[Node]) -> NodeId {
    let equality = |id: NodeId| match (&nodes[id].op, &nodes[id].operands[..]) {
        (Op::Binary(BinaryOp::Equal), &[a, b]) => Some((a, b)),
        _ => None,
    };
    let is_zero = |id: NodeId| splat_value(nodes, id) == Some(0.0);
    let (Op::Select, &[condition, zero, x]) = (&nodes[id].op, &nodes[id].operands[..]) else {
        return id;
    };
    match equality(condition) {
        Some((same, no)) if equality(same) == Some((x, x)) && is_zero(no) && is_zero(zero) => x,
        _ => id,
    }
}

/// An operand of attention before it was scaled, transposed, or had its leading axes reshaped.
/// Reading it there saves a copy of a KV cache whose heads are shared or whose rows are strided.
struct MatrixSource {
    node: NodeId,
    scale: f64,
    is_transposed: bool,
}

impl MatrixSource {
    fn of(node: NodeId, nodes: &[Node], may_scale: bool, may_transpose: bool) -> Self {
        let mut source = Self { node, scale: 1.0, is_transposed: false };
        loop {
            let Node { op, operands, ty, .. } = &nodes[source.node];
            let factor = || splat_value(nodes, operands[1]).filter(|x| may_scale && x.is_normal());
            match op {
                Op::Binary(op @ (BinaryOp::Mul | BinaryOp::Div)) => {
                    let Some(factor) = factor().map(f64::from) else { return source };
                    source.scale *= if *op == BinaryOp::Mul { factor } else { factor.recip() };
                }
                Op::Reshape(_)
                    if nodes[operands[0]].ty.shape.ends_with(&ty.shape[ty.shape.len() - 2..]) => {}
                Op::Transpose(order) if may_transpose && swaps_last_two(order) => {
                    source.is_transposed ^= true
                }
                _ => return source,
            }
            source.node = operands[0];
        }
    }
}

fn swaps_last_two(order: &[usize]) -> bool {
    let rank = order.len();
    order.iter().copied().eq((0..rank - 2).chain([rank - 1, rank - 2]))
}

/// The gradient of an activation's input, in terms of the activation's result.
pub(super) struct ActivationGradient {
    pub(super) activation: UnaryOp,
    pub(super) result: NodeId,
    /// The nodes between that result and the gradient.
    pub(super) inner: SmallVec<[NodeId; 3]>,
}

/// Matches a node against the gradient rules of ReLU, tanh and ELU, with `dy` as the result's gradient.
pub(super) fn activation_gradient(
    dy: NodeId,
    node: &Node,
    nodes: &[Node],
) -> Option<ActivationGradient> {
    use BinaryOp::{Add, LessEqual, Mul, Sub};
    let is = |id, number: f32| splat_value(nodes, id).map(f32::to_bits) == Some(number.to_bits());
    let binary = |id: NodeId, op| match nodes[id].operands[..] {
        [a, b] if nodes[id].op == Op::Binary(op) => Some((a, b)),
        _ => None,
    };
    let left_of = |id, op, number| binary(id, op).filter(|&(_, b)| is(b, number)).map(|(a, _)| a);
    let (activation, result, inner) = match (&node.op, &node.operands[..]) {
        (Op::Select, &[test, zero, passed]) if passed == dy && is(zero, 0.0) => {
            (UnaryOp::Relu, left_of(test, LessEqual, 0.0)?, smallvec![test])
        }
        (Op::Binary(Mul), &[passed, slope]) if passed == dy => {
            match (&nodes[slope].op, &nodes[slope].operands[..]) {
                (Op::Binary(Sub), &[one, square]) if is(one, 1.0) => {
                    let (y, _) = binary(square, Mul).filter(|(a, b)| a == b)?;
                    (UnaryOp::Tanh, y, smallvec![slope, square])
                }
                (Op::Select, &[test, sum, one]) if is(one, 1.0) => {
                    let y = left_of(test, LessEqual, 0.0)
                        .filter(|&y| left_of(sum, Add, 1.0) == Some(y))?;
                    (UnaryOp::Elu, y, smallvec![slope, test, sum])
                }
                _ => return None,
            }
        }
        _ => return None,
    };
    (nodes[result].ty == node.ty).then_some(ActivationGradient { activation, result, inner })
}
