//! The gradient rule of each primitive. Where a function has a kink, they choose as PyTorch does.

use super::scatter::ScatterRule;
use super::windows::WindowRule;
use super::zeros;
use crate::error::{Result, error};
use crate::graph::BinaryOp::{self, Add, Div, Equal, Less, Mul, Sub};
use crate::graph::{Composite, Expr, GraphBuilder, NodeId, Op, ReduceOp, UnaryOp, Value};
use crate::tensor::{DType, Dim, element_count};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// Gives what the node `id`, whose own gradient is `dy`, adds to that of its operand at `position`.
/// Loops and concatenations, which may have any number of operands, are left to the caller.
pub(super) fn gradient(
    g: &mut GraphBuilder,
    id: NodeId,
    position: usize,
    dy: Value,
) -> Result<Option<Value>> {
    let (node, y) = (g.nodes()[id].clone(), g.value(id));
    let operands: Vec<Value> = node.operands.iter().map(|&operand| g.value(operand)).collect();
    let (x, shape) = (operands[position], g.shape(operands[position])?);
    let window = |strides| WindowRule { x: operands[0], strides, dy };
    let contribution = match (&node.op, position) {
        (Op::StopGradient | Op::Unary(UnaryOp::Floor | UnaryOp::Round), _) => return Ok(None),
        (Op::Composite(_), 0) | (Op::BatchNorm { .. }, 1..) => return Ok(None),
        (Op::BatchNormInTraining, 0 | 4..)
        | (Op::MaxPoolGradient { .. } | Op::SelectByMode, 1..) => return Ok(None),
        (Op::Dropout(_) | Op::SelectByMode | Op::Cast(_) | Op::Assume(_), _)
        | (Op::BatchNorm { .. } | Op::MaxPoolGradient { .. }, _) => Ok(dy),
        (Op::BatchNormInTraining, _) => batch_norm_in_training(g, position, &operands, dy),
        (Op::Unary(op), _) => g.expr(unary(*op, x, y, dy)),
        (Op::Binary(op), _) => g.expr(binary(*op, position, [operands[0], operands[1]], y, dy)),
        (Op::Select, 1) => g.expr(operands[0].select(dy, 0.0)),
        (Op::Select, _) => g.expr(operands[0].select(0.0, dy)),
        (Op::Composite(kind), _) => composite(g, *kind, x, y, dy),
        (Op::Reduce { op: ReduceOp::Sum, .. }, _) => g.broadcast(dy, &shape),
        (Op::Reduce { axis, .. }, _) => {
            let hits = g.expr(x.equal(y).cast(DType::F32))?;
            let count = g.reduce(ReduceOp::Sum, hits, &[*axis as isize], true)?;
            g.expr(hits * (dy / count))
        }
        (Op::MatMul, 0) => {
            let transposed = swap_last_two(g, operands[1])?;
            g.matmul(dy, transposed)
        }
        (Op::MatMul, _) => matmul_right(g, operands[0], x, dy),
        (Op::Conv { strides, groups }, 0) => window(strides).conv_input(g, operands[1], *groups),
        (Op::Conv { strides, groups }, _) => window(strides).conv_weight(g, x, *groups),
        (Op::Pool { op: ReduceOp::Sum, kernel, strides }, _) => window(strides).sum_pool(g, kernel),
        (Op::Pool { kernel, strides, .. }, _) => window(strides).max_pool(g, y, kernel),
        (Op::Reshape(_), _) => g.reshape(dy, &shape),
        (Op::Transpose(order), _) => {
            let mut back: Vec<usize> = (0..order.len()).collect();
            back.sort_by_key(|&axis| order[axis]);
            g.transpose(dy, &back)
        }
        (Op::Broadcast(wide), _) => {
            let added = wide.len() - shape.len();
            let is_broadcast =
                |&axis: &usize| !wide[axis].is(1) && (axis < added || shape[axis - added].is(1));
            let axes: Vec<isize> =
                (0..wide.len()).filter(is_broadcast).map(|axis| axis as isize).collect();
            let sums = g.reduce(ReduceOp::Sum, dy, &axes, true)?;
            g.reshape(sums, &shape)
        }
        (Op::Slice { axis, start, length, step }, _) => {
            slice(g, &shape[*axis], *axis, [start, length], *step, dy)
        }
        (Op::Gather { axis } | Op::GatherElements { axis }, _) => {
            let (zero_gradient, per_element) =
                (zeros(g, x)?, matches!(node.op, Op::GatherElements { .. }));
            g.scatter([zero_gradient, operands[1], dy], *axis, per_element, Some(Add))
        }
        (&Op::Scatter { axis, per_element, combine }, _) => {
            let scatter = ScatterRule { indices: operands[1], axis, per_element };
            scatter.gradient(g, combine, [operands[0], operands[2]], position > 0, y, dy)
        }
        (op, _) => Err(error!(Unsupported, "{}: {op} has no gradient", node.origin)),
    };
    contribution.map(Some)
}

/// `exp(-rate * x²)`
fn gaussian(x: Value, rate: f32) -> Expr {
    (x.square() * -rate).exp()
}

/// 1 where `a > b`, -1 where `a < b`, and 0 elsewhere.
fn compare(a: impl Into<Expr> + Copy, b: impl Into<Expr> + Copy) -> Expr {
    b.into().less(a).cast(DType::F32) - a.into().less(b).cast(DType::F32)
}

/// A rule uses the result `y` in place of `x` where it can, so that `x` need not be kept.
fn unary(op: UnaryOp, x: Value, y: Value, dy: Value) -> Expr {
    match op {
        UnaryOp::Neg => -dy,
        UnaryOp::Relu => y.less_equal(0.0).select(0.0, dy),
        UnaryOp::Floor | UnaryOp::Round => dy * 0.0,
        UnaryOp::Abs => dy * compare(x, 0.0),
        UnaryOp::Sqrt => dy / (y + y),
        UnaryOp::Exp => dy * y,
        UnaryOp::Log => dy / x,
        UnaryOp::Log1p => dy / (x + 1.0),
        UnaryOp::Tanh => dy * (1.0 - y.square()),
        UnaryOp::Sigmoid => dy * (y * (1.0 - y)),
        UnaryOp::Erf => dy * (gaussian(x, 1.0) * FRAC_2_SQRT_PI),
        UnaryOp::Gelu => {
            let cdf = ((x * FRAC_1_SQRT_2).erf() + 1.0) * 0.5;
            let pdf = gaussian(x, 0.5) * (FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0);
            dy * (cdf + x * pdf)
        }
        UnaryOp::Elu => dy * y.less_equal(0.0).select(y + 1.0, 1.0),
        UnaryOp::Sin => dy * x.cos(),
        UnaryOp::Cos => dy * -x.sin(),
    }
}

fn binary(op: BinaryOp, position: usize, [a, b]: [Value; 2], y: Value, dy: Value) -> Expr {
    let (own, other) = ([a, b][position], [b, a][position]);
    match (op, position) {
        (Add, _) | (Sub | BinaryOp::Rem, 0) => dy.into(),
        (Sub, _) => -dy,
        (Mul, _) => dy * other,
        (Div, 0) => dy / b,
        (Div, _) => dy * -(y / b),
        (BinaryOp::Rem, _) => dy * ((y - a) / b).round(),
        (BinaryOp::Pow, 0) => dy * b.equal(0).select(0.0, b * a.pow(b - 1)),
        (BinaryOp::Pow, _) => dy * a.equal(0).select(0.0, y * a.log()),
        // Equal operands share the gradient.
        (BinaryOp::Max, _) => dy * ((compare(own, other) + 1.0) * 0.5),
        (BinaryOp::Min, _) => dy * ((compare(other, own) + 1.0) * 0.5),
        (Equal | Less | BinaryOp::LessEqual, _) => dy * 0.0,
    }
}

fn composite(
    g: &mut GraphBuilder,
    kind: Composite,
    x: Value,
    y: Value,
    dy: Value,
) -> Result<Value> {
    let weighted = g.mul(dy, y)?;
    match kind {
        Composite::Softmax => {
            let total = g.reduce(ReduceOp::Sum, weighted, &[-1], true)?;
            g.expr(y * (dy - total))
        }
        Composite::LogSoftmax => {
            let (probabilities, total) = (g.exp(y)?, g.reduce(ReduceOp::Sum, dy, &[-1], true)?);
            g.expr(dy - probabilities * total)
        }
        Composite::Normalize { epsilon } => {
            let mean = g.reduce_mean(x, &[-1], true)?;
            let centred = g.sub(x, mean)?;
            let std_dev = g.root_mean_square(centred, &[-1], epsilon.get())?;
            let (shift, slope) =
                (g.reduce_mean(dy, &[-1], true)?, g.reduce_mean(weighted, &[-1], true)?);
            g.expr((dy - shift - y * slope) / std_dev)
        }
        Composite::RmsNormalize { epsilon } => {
            let root = g.root_mean_square(x, &[-1], epsilon.get())?;
            let slope = g.reduce_mean(weighted, &[-1], true)?;
            g.expr((dy - y * slope) / root)
        }
    }
}

/// Gives a training-mode batch norm's gradient for `x`, the weight or the bias. All three come from
/// the same two sums.
fn batch_norm_in_training(
    g: &mut GraphBuilder,
    position: usize,
    operands: &[Value],
    dy: Value,
) -> Result<Value> {
    let [x, weight, mean, std_dev] = [1, 2, 4, 5].map(|position| operands[position]);
    let mut shape = g.shape(x)?;
    let axes: Vec<isize> = (0..shape.len() as isize).filter(|&axis| axis != 1).collect();
    let total = g.reduce(ReduceOp::Sum, dy, &axes, true)?;
    let centred = g.sub(x, mean)?;
    let products = g.mul(dy, centred)?;
    let moment = g.reduce(ReduceOp::Sum, products, &axes, true)?;
    let of_weight = g.div(moment, std_dev)?;
    if position > 1 {
        let sums = if position == 2 { of_weight } else { total };
        return g.reshape(sums, &g.shape(operands[position])?);
    }
    shape.remove(1);
    let count = g.float_size(element_count(&shape))?;
    let (shift, slope) = (g.div(total, count)?, g.expr(of_weight / (std_dev * count))?);
    let scale = g.div(weight, std_dev)?;
    g.expr((dy - shift - centred * slope) * scale)
}

fn swap_last_two(g: &mut GraphBuilder, x: Value) -> Result<Value> {
    let last = g.rank(x)? - 1;
    g.move_axis(x, last, last - 1)
}

fn matmul_right(g: &mut GraphBuilder, mut a: Value, b: Value, mut dy: Value) -> Result<Value> {
    if g.rank(b)? == 2 {
        for matrices in [&mut a, &mut dy] {
            let shape = g.shape(*matrices)?;
            let (rows, columns) = shape.split_at(shape.len() - 1);
            *matrices = g.reshape(*matrices, &[element_count(rows), columns[0].clone()])?;
        }
    }
    // The gradient of a transposed weight is computed transposed, so that it has the weight's
    // layout. But a product with very few columns would leave most lanes of a vector empty.
    let [inputs, outputs] = [g.shape(a)?, g.shape(dy)?].map(|shape| shape.last()?.as_usize());
    let is_transposed = match inputs.zip(outputs) {
        Some((inputs, outputs)) if inputs.min(outputs) < 8 && inputs.max(outputs) >= 32 => {
            outputs < inputs
        }
        _ => matches!(g.node(b)?.op, Op::Transpose(_)),
    };
    let (left, right) = if is_transposed { (dy, a) } else { (a, dy) };
    let left = swap_last_two(g, left)?;
    let product = g.matmul(left, right)?;
    if is_transposed { swap_last_two(g, product) } else { Ok(product) }
}

fn slice(
    g: &mut GraphBuilder,
    whole: &Dim,
    axis: usize,
    [start, length]: [&Dim; 2],
    step: i64,
    mut dy: Value,
) -> Result<Value> {
    let mut start = start.clone();
    if step < 0 {
        (dy, start) = (g.reverse(dy, axis)?, start + (length - 1) * Dim::int(step));
    }
    if length.is(0) {
        start = Dim::ZERO;
    } else if step.unsigned_abs() > 1 {
        dy = g.dilate(dy, axis, step.unsigned_abs() as usize)?;
    }
    let after = whole - &start - &g.shape(dy)?[axis];
    g.pad(dy, axis, [&start, &after], None)
}
