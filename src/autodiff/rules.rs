//! The gradient rule of each primitive. Where a function has a kink, they choose as PyTorch does.

use super::scatter::Scatter;
use super::{windows, zeros};
use crate::error::{Result, error};
use crate::graph::BinaryOp::{self, Add, Div, Equal, Less, Mul, Sub};
use crate::graph::{Composite, GraphBuilder, NodeId, Op, ReduceOp, UnaryOp, Value};
use crate::tensor::{DType, Dim, element_count};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// What the node `id`, whose own gradient is `dy`, adds to that of its operand at `position`.
/// The sweep itself takes loops and concatenations, which may have any number of operands.
pub(super) fn gradient(
    g: &mut GraphBuilder,
    id: NodeId,
    position: usize,
    dy: Value,
) -> Result<Option<Value>> {
    let (node, y) = (g.nodes()[id].clone(), g.value(id));
    let operands: Vec<Value> = node.operands.iter().map(|&operand| g.value(operand)).collect();
    let (x, shape) = (operands[position], g.shape(operands[position])?);
    let share = match (&node.op, position) {
        (Op::StopGradient | Op::Unary(UnaryOp::Floor | UnaryOp::Round), _) => return Ok(None),
        (Op::Composite(_), 0) | (Op::BatchNorm { .. }, 1..) => return Ok(None),
        (Op::TrainedNorm, 0 | 4..) | (Op::Unpool { .. } | Op::ByMode, 1..) => return Ok(None),
        (Op::Dropout(_) | Op::ByMode, _) => Ok(dy),
        (Op::Cast(_) | Op::Assume(_) | Op::BatchNorm { .. } | Op::Unpool { .. }, _) => Ok(dy),
        (Op::TrainedNorm, _) => trained_norm(g, position, &operands, dy),
        (Op::Unary(op), _) => unary(g, *op, x, y, dy),
        (Op::Binary(op), _) => binary(g, *op, position, [operands[0], operands[1]], y, dy),
        (Op::Select, _) => {
            let zero = g.scalar_like(dy, 0.0)?;
            if position == 1 {
                g.select(operands[0], dy, zero)
            } else {
                g.select(operands[0], zero, dy)
            }
        }
        (Op::Composite(kind), _) => composite(g, *kind, x, y, dy),
        (Op::Reduce { op: ReduceOp::Sum, .. }, _) => g.broadcast(dy, &shape),
        (Op::Reduce { axis, .. }, _) => {
            let is_extreme = g.equal(x, y)?;
            let hits = g.cast(is_extreme, DType::F32)?;
            let count = g.reduce(ReduceOp::Sum, hits, &[*axis as isize], true)?;
            let each = g.div(dy, count)?;
            g.mul(hits, each)
        }
        (Op::MatMul, 0) => {
            let turned = swap_last_two(g, operands[1])?;
            g.matmul(dy, turned)
        }
        (Op::MatMul, _) => right_factor(g, operands[0], x, dy),
        (Op::Conv { strides, groups }, 0) => {
            windows::conv_input(g, x, operands[1], strides, *groups, dy)
        }
        (Op::Conv { strides, groups }, _) => {
            windows::conv_weight(g, operands[0], x, strides, *groups, dy)
        }
        (Op::Pool { op: ReduceOp::Sum, kernel, strides }, _) => {
            windows::sum_pool(g, x, kernel, strides, dy)
        }
        (Op::Pool { kernel, strides, .. }, _) => windows::max_pool(g, x, y, kernel, strides, dy),
        (Op::Reshape(_), _) => g.reshape(dy, &shape),
        (Op::Transpose(order), _) => {
            let mut back: Vec<usize> = (0..order.len()).collect();
            back.sort_by_key(|&axis| order[axis]);
            g.transpose(dy, &back)
        }
        (Op::Broadcast(wide), _) => {
            let added = wide.len() - shape.len();
            let is_stretched =
                |&axis: &usize| !wide[axis].is(1) && (axis < added || shape[axis - added].is(1));
            let axes: Vec<isize> =
                (0..wide.len()).filter(is_stretched).map(|axis| axis as isize).collect();
            let sums = g.reduce(ReduceOp::Sum, dy, &axes, true)?;
            g.reshape(sums, &shape)
        }
        (Op::Slice { axis, start, length, step }, _) => {
            slice(g, &shape[*axis], *axis, [start, length], *step, dy)
        }
        (Op::Gather { axis } | Op::GatherElements { axis }, _) => {
            let (nothing, per_element) =
                (zeros(g, x)?, matches!(node.op, Op::GatherElements { .. }));
            g.scatter([nothing, operands[1], dy], *axis, per_element, Some(Add))
        }
        (&Op::Scatter { axis, per_element, combine }, _) => {
            let scatter = Scatter { indices: operands[1], axis, per_element };
            scatter.gradient(g, combine, [operands[0], operands[2]], position > 0, y, dy)
        }
        (op, _) => Err(error!(Unsupported, "{}: {op} has no gradient", node.origin)),
    };
    share.map(Some)
}

/// Applies each op with its number in turn.
fn chain(g: &mut GraphBuilder, x: Value, steps: &[(BinaryOp, f64)]) -> Result<Value> {
    steps.iter().try_fold(x, |x, &(op, number)| g.with_number(op, x, number))
}

/// `factor * exp(-spread * x²)`
fn bell(g: &mut GraphBuilder, x: Value, spread: f64, factor: f64) -> Result<Value> {
    let square = g.mul(x, x)?;
    let exponent = g.with_number(Mul, square, -spread)?;
    let height = g.exp(exponent)?;
    g.with_number(Mul, height, factor)
}

/// 1 where `a < b`, else 0.
fn is_less(g: &mut GraphBuilder, a: Value, b: Value) -> Result<Value> {
    let holds = g.binary(Less, a, b)?;
    g.cast(holds, DType::F32)
}

fn unary(g: &mut GraphBuilder, op: UnaryOp, x: Value, y: Value, dy: Value) -> Result<Value> {
    let (zero, one) = (g.scalar_like(dy, 0.0)?, g.scalar_like(dy, 1.0)?);
    // Where the result will do, the operand is not used, so that it need not be kept.
    let (apply, factor) = match op {
        UnaryOp::Neg => return g.neg(dy),
        UnaryOp::Relu => {
            let is_off = g.less_equal(y, zero)?;
            return g.select(is_off, zero, dy);
        }
        UnaryOp::Floor | UnaryOp::Round => (Mul, zero),
        UnaryOp::Abs => {
            let (above, below) = (is_less(g, zero, x)?, is_less(g, x, zero)?);
            (Mul, g.sub(above, below)?)
        }
        UnaryOp::Sqrt => (Div, g.add(y, y)?),
        UnaryOp::Exp => (Mul, y),
        UnaryOp::Log => (Div, x),
        UnaryOp::Log1p => (Div, g.add(x, one)?),
        UnaryOp::Tanh => {
            let square = g.mul(y, y)?;
            (Mul, g.sub(one, square)?)
        }
        UnaryOp::Sigmoid => {
            let rest = g.sub(one, y)?;
            (Mul, g.mul(y, rest)?)
        }
        UnaryOp::Erf => (Mul, bell(g, x, 1.0, FRAC_2_SQRT_PI)?),
        UnaryOp::Gelu => {
            let scaled = g.with_number(Mul, x, FRAC_1_SQRT_2)?;
            let (step, density) =
                (g.erf(scaled)?, bell(g, x, 0.5, FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0)?);
            let (below, moment) = (chain(g, step, &[(Add, 1.0), (Mul, 0.5)])?, g.mul(x, density)?);
            (Mul, g.add(below, moment)?)
        }
        UnaryOp::Sin => (Mul, g.cos(x)?),
        UnaryOp::Cos => {
            let sine = g.sin(x)?;
            (Mul, g.neg(sine)?)
        }
    };
    g.binary(apply, dy, factor)
}

fn binary(
    g: &mut GraphBuilder,
    op: BinaryOp,
    position: usize,
    [a, b]: [Value; 2],
    y: Value,
    dy: Value,
) -> Result<Value> {
    let (own, other, zero) = ([a, b][position], [b, a][position], g.scalar_like(dy, 0.0)?);
    let factor = match (op, position) {
        (Add, _) | (Sub | BinaryOp::Rem, 0) => return Ok(dy),
        (Sub, _) => return g.neg(dy),
        (Div, 0) => return g.div(dy, b),
        (Mul, _) => other,
        (Div, _) => {
            let ratio = g.div(y, b)?;
            g.neg(ratio)?
        }
        (BinaryOp::Rem, _) => {
            let removed = g.sub(y, a)?;
            let times = g.div(removed, b)?;
            g.round(times)?
        }
        (BinaryOp::Pow, 0) => {
            let lower = g.with_number(Sub, b, 1.0)?;
            let (is_flat, power) = (g.equal(b, zero)?, g.pow(a, lower)?);
            let slope = g.mul(b, power)?;
            g.select(is_flat, zero, slope)?
        }
        (BinaryOp::Pow, _) => {
            let (log, vanishes) = (g.log(a)?, g.equal(a, zero)?);
            let slope = g.mul(y, log)?;
            g.select(vanishes, zero, slope)?
        }
        // Equal operands share the gradient.
        (BinaryOp::Max | BinaryOp::Min, _) => {
            let (low, high) = if op == BinaryOp::Max { (other, own) } else { (own, other) };
            let (wins, loses) = (is_less(g, low, high)?, is_less(g, high, low)?);
            let lead = g.sub(wins, loses)?;
            chain(g, lead, &[(Add, 1.0), (Mul, 0.5)])?
        }
        (Equal | Less | BinaryOp::LessEqual, _) => zero,
    };
    g.mul(dy, factor)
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
            let centred = g.sub(dy, total)?;
            g.mul(y, centred)
        }
        Composite::LogSoftmax => {
            let (chances, total) = (g.exp(y)?, g.reduce(ReduceOp::Sum, dy, &[-1], true)?);
            let spread = g.mul(chances, total)?;
            g.sub(dy, spread)
        }
        Composite::Normalize { epsilon } => {
            let mean = g.average(x, &[-1], true)?;
            let centred = g.sub(x, mean)?;
            let deviation = g.root_mean_square(centred, &[-1], epsilon.get())?;
            let (shift, stretch) = (g.average(dy, &[-1], true)?, g.average(weighted, &[-1], true)?);
            let (unshifted, along) = (g.sub(dy, shift)?, g.mul(y, stretch)?);
            let across = g.sub(unshifted, along)?;
            g.div(across, deviation)
        }
    }
}

/// The gradient of `x`, the weight or the bias. All three come from the same two sums.
fn trained_norm(
    g: &mut GraphBuilder,
    position: usize,
    operands: &[Value],
    dy: Value,
) -> Result<Value> {
    let [x, weight, mean, deviation] = [1, 2, 4, 5].map(|position| operands[position]);
    let mut shape = g.shape(x)?;
    let axes: Vec<isize> = (0..shape.len() as isize).filter(|&axis| axis != 1).collect();
    let total = g.reduce(ReduceOp::Sum, dy, &axes, true)?;
    let centred = g.sub(x, mean)?;
    let products = g.mul(dy, centred)?;
    let moment = g.reduce(ReduceOp::Sum, products, &axes, true)?;
    let of_weight = g.div(moment, deviation)?;
    if position > 1 {
        let sums = if position == 2 { of_weight } else { total };
        return g.reshape(sums, &g.shape(operands[position])?);
    }
    shape.remove(1);
    let count = g.float_size(element_count(&shape))?;
    let (shift, spread) = (g.div(total, count)?, g.mul(deviation, count)?);
    let (stretch, scale) = (g.div(of_weight, spread)?, g.div(weight, deviation)?);
    let (unshifted, along) = (g.sub(dy, shift)?, g.mul(centred, stretch)?);
    let across = g.sub(unshifted, along)?;
    g.mul(across, scale)
}

fn swap_last_two(g: &mut GraphBuilder, x: Value) -> Result<Value> {
    let last = g.rank(x)? - 1;
    g.move_axis(x, last, last - 1)
}

fn right_factor(g: &mut GraphBuilder, mut a: Value, b: Value, mut dy: Value) -> Result<Value> {
    if g.rank(b)? == 2 {
        for matrices in [&mut a, &mut dy] {
            let shape = g.shape(*matrices)?;
            let (rows, columns) = shape.split_at(shape.len() - 1);
            *matrices = g.reshape(*matrices, &[element_count(rows), columns[0].clone()])?;
        }
    }
    // The gradient of a transposed weight is computed transposed, and so lies as the weight does.
    let is_transposed = matches!(g.node(b)?.op, Op::Transpose(_));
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
        dy = g.spread(dy, axis, step.unsigned_abs() as usize)?;
    }
    let after = whole - &start - &g.shape(dy)?[axis];
    g.pad(dy, axis, [&start, &after], None)
}
