//! Elementwise arithmetic, comparisons, logic and casts.

use super::Handler::One;
use super::{NodeContext, OpTable, float64};
use crate::error::Result;
use crate::graph::BinaryOp::{self, Add, Div, Equal, Less, LessEqual, Max, Min, Mul, Rem, Sub};
use crate::graph::{Expr, Op, ReduceOp, UnaryOp, Value};
use crate::onnx::partial_eval::scalars;
use crate::onnx::proto::mark;
use crate::onnx::tensors;
use crate::tensor::DType;

pub(super) const OPS: OpTable = &[
    ("Abs", One(|c| unary(c, UnaryOp::Abs))),
    ("Add", One(|c| fold_inputs(c, Add))),
    ("And", One(|c| fold_inputs(c, Min))),
    ("Cast", One(|c| cast(c, tensors::dtype(c.int("to", 0))?))),
    ("CastLike", One(|c| cast(c, c.type_in_file(1)?))),
    ("Ceil", One(|c| formula(c, |x| -(-x).floor()))),
    ("Clip", One(clip)),
    ("Cos", One(|c| unary(c, UnaryOp::Cos))),
    ("Div", One(|c| scale(c, Div))),
    ("Equal", One(|c| fold_inputs(c, Equal))),
    ("Erf", One(|c| unary(c, UnaryOp::Erf))),
    ("Exp", One(|c| unary(c, UnaryOp::Exp))),
    ("Floor", One(|c| unary(c, UnaryOp::Floor))),
    ("Greater", One(|c| swapped(c, Less))),
    ("GreaterOrEqual", One(|c| swapped(c, LessEqual))),
    ("IsInf", One(is_inf)),
    ("IsNaN", One(|c| differ(c, c.arg(0)?, c.arg(0)?))),
    ("Less", One(|c| fold_inputs(c, Less))),
    ("LessOrEqual", One(|c| fold_inputs(c, LessEqual))),
    ("Log", One(log)),
    ("Max", One(|c| fold_inputs(c, Max))),
    ("Mean", One(mean)),
    ("Min", One(|c| fold_inputs(c, Min))),
    ("Mod", One(modulo)),
    ("Mul", One(|c| scale(c, Mul))),
    ("Neg", One(|c| unary(c, UnaryOp::Neg))),
    ("Not", One(|c| formula(c, |x| x.equal(0)))),
    ("Or", One(|c| fold_inputs(c, Max))),
    ("Pow", One(pow)),
    ("Reciprocal", One(|c| formula(c, |x| 1 / x))),
    ("Round", One(|c| unary(c, UnaryOp::Round))),
    ("Sign", One(sign)),
    ("Sin", One(|c| unary(c, UnaryOp::Sin))),
    ("Sqrt", One(|c| unary(c, UnaryOp::Sqrt))),
    ("Sub", One(subtract)),
    ("Sum", One(|c| fold_inputs(c, Add))),
    ("Tan", One(|c| formula(c, |x| x.sin() / x.cos()))),
    ("Where", One(select)),
    ("Xor", One(|c| differ(c, c.arg(0)?, c.arg(1)?))),
];

pub(super) fn unary(c: &mut NodeContext, op: UnaryOp) -> Result<Value> {
    let x = c.arg(0)?;
    c.unary(op, x)
}

pub(super) fn formula(c: &mut NodeContext, function: fn(Value) -> Expr) -> Result<Value> {
    let x = c.arg(0)?;
    c.expr(function(x))
}

fn fold_inputs(c: &mut NodeContext, op: BinaryOp) -> Result<Value> {
    let args = c.args()?;
    args[1..].iter().try_fold(args[0], |total, &x| c.binary(op, total, x))
}

/// ONNX has no `Log1p`, so exporters write `Log(x + 1)`, which would round a small `x` away.
fn log(c: &mut NodeContext) -> Result<Value> {
    let (sum, nodes) = (c.arg(0)?, c.nodes());
    let is_one = |mut id: usize| {
        while matches!(nodes[id].op, Op::Broadcast(_) | Op::Reshape(_) | Op::Cast(_)) {
            id = nodes[id].operands[0];
        }
        matches!(&nodes[id].op, Op::Constant(one) if one.len() == 1 && scalars(one).all(|x| x.float() == 1.0))
    };
    let x = match (&nodes[sum.node].op, &nodes[sum.node].operands[..]) {
        (Op::Binary(Add), &[x, one] | &[one, x]) if is_one(one) => c.value(x),
        _ => return c.log(sum),
    };
    c.log1p(x)
}

/// A hand-written `x - log(sum(exp(x)))` gets the kernel and the accuracy of log-softmax.
fn subtract(c: &mut NodeContext) -> Result<Value> {
    let (x, nodes) = (c.arg(0)?, c.nodes());
    let ancestors =
        std::iter::successors(Some(c.arg(1)?.node), |&id| nodes[id].operands.first().copied());
    if let [log, sum, exp, source] = ancestors.take(4).collect::<Vec<_>>()[..]
        && let Op::Reduce { op: ReduceOp::Sum, axis } = nodes[sum].op
        && (&nodes[log].op, &nodes[exp].op, source)
            == (&Op::Unary(UnaryOp::Log), &Op::Unary(UnaryOp::Exp), x.node)
    {
        return c.log_softmax(x, axis as isize);
    }
    match c.args()?[..] {
        [a, b] if c.type_in_file(0)? == DType::F64 => float64::subtract(c, a, b),
        _ => fold_inputs(c, Sub),
    }
}

fn scale(c: &mut NodeContext, op: BinaryOp) -> Result<Value> {
    match c.args()?[..] {
        [a, b] => float64::scale(c, op, a, b),
        _ => fold_inputs(c, op),
    }
}

fn swapped(c: &mut NodeContext, op: BinaryOp) -> Result<Value> {
    let (a, b) = (c.arg(0)?, c.arg(1)?);
    c.binary(op, b, a)
}

fn differ(c: &mut NodeContext, a: Value, b: Value) -> Result<Value> {
    c.expr(a.equal(b).equal(0))
}

/// A cast to a narrow float rounds to that type, and then goes on as `f32`.
fn cast(c: &mut NodeContext, dtype: DType) -> Result<Value> {
    // These two attributes concern only 8-bit floats.
    c.ignore_attributes(&["saturate", "round_mode"]);
    c.float_type = Some(dtype);
    let x = c.arg(0)?;
    if c.type_in_file(0)? == dtype {
        return Ok(x);
    }
    let rounded = c.cast(x, if dtype == DType::F64 { DType::F32 } else { dtype })?;
    c.cast(rounded, dtype.computed_as())
}

fn clip(c: &mut NodeContext) -> Result<Value> {
    let mut x = c.arg(0)?;
    for (position, name, op) in [(1, "min", Max), (2, "max", Min)] {
        let stated = (c.opset() < 11).then(|| c.optional_float(name)).flatten();
        let stated = stated.map(|bound| c.scalar_like(x, bound.into())).transpose()?;
        if let Some(bound) = c.optional(position)?.or(stated) {
            x = c.binary(op, x, bound)?;
        }
    }
    Ok(x)
}

fn is_inf(c: &mut NodeContext) -> Result<Value> {
    let x = c.arg(0)?;
    // Nothing equals NaN.
    let sought = |name, infinity| if c.flag(name, true) { infinity } else { f64::NAN };
    let (low, high) =
        (sought("detect_negative", f64::NEG_INFINITY), sought("detect_positive", f64::INFINITY));
    let (low, high) = (c.with_number(Equal, x, low)?, c.with_number(Equal, x, high)?);
    c.maximum(low, high)
}

fn mean(c: &mut NodeContext) -> Result<Value> {
    let (sum, count) = (fold_inputs(c, Add)?, c.args()?.len());
    c.with_number(Div, sum, count as f64)
}

/// Unless `fmod` is set, the result has the sign of the divisor.
fn modulo(c: &mut NodeContext) -> Result<Value> {
    let (remainder, divisor) = (fold_inputs(c, Rem)?, c.arg(1)?);
    if c.flag("fmod", false) {
        return Ok(remainder);
    }
    // Written with the comparisons below, the remainder of a named size would soon be too complex
    // to evaluate symbolically.
    let dividend = c.arg(0)?;
    if let (Some(a), Some(b)) = (&c.static_integer(dividend)?, &c.static_integer(divisor)?)
        && b.at_least(1)
        && c.dtype(remainder)? == DType::I64
    {
        let (size, shape) = (c.size(a - a.floor_div(b) * b)?, c.shape(remainder)?);
        return c.reshape(size, &shape);
    }
    let has_right_sign = remainder.less(0).equal(divisor.less(0)).maximum(remainder.equal(0));
    c.expr(has_right_sign.select(remainder, remainder + divisor))
}

/// The exponent may have another type than the base.
fn pow(c: &mut NodeContext) -> Result<Value> {
    let (base, exponent) = (c.arg(0)?, c.arg(1)?);
    let dtype = c.dtype(base)?;
    let common = if c.dtype(exponent)?.is_float() { DType::F32 } else { dtype };
    c.expr(base.cast(common).pow(exponent.cast(common)).cast(dtype))
}

fn sign(c: &mut NodeContext) -> Result<Value> {
    let x = c.arg(0)?;
    let (zero, one, minus_one) =
        (c.scalar_like(x, 0.0)?, c.scalar_like(x, 1.0)?, c.scalar_like(x, -1.0)?);
    let (positive, negative) = (c.less(zero, x)?, c.less(x, zero)?);
    let rest = c.select(negative, minus_one, x)?;
    c.select(positive, one, rest)
}

fn select(c: &mut NodeContext) -> Result<Value> {
    let (condition, a, b) = (c.arg(0)?, c.arg(1)?, c.arg(2)?);
    if c.node.has_mark(mark::BY_MODE) {
        let in_training = c.shape(b).and_then(|shape| c.broadcast(a, &shape))?;
        return c.apply(Op::SelectByMode, &[b, in_training]);
    }
    c.select(condition, a, b)
}
