//! Elementwise arithmetic, comparisons, logic and casts.

use super::Handler::One;
use super::{Call, Table, float64};
use crate::error::Result;
use crate::graph::BinaryOp::{
    self, Add, Div, Equal, Less, LessEqual, Max, Min, Mul, Pow, Rem, Sub,
};
use crate::graph::{Op, ReduceOp, UnaryOp, Value};
use crate::onnx::proto::mark;
use crate::onnx::tensors;
use crate::tensor::DType;

pub(super) const OPS: Table = &[
    ("Abs", One(|c| unary(c, UnaryOp::Abs))),
    ("Add", One(|c| chain(c, Add))),
    ("And", One(|c| chain(c, Min))),
    ("Atanh", One(atanh)),
    ("Cast", One(|c| cast(c, tensors::dtype(c.int("to", 0))?))),
    ("CastLike", One(|c| cast(c, c.type_in_file(1)?))),
    ("Ceil", One(ceil)),
    ("Clip", One(clip)),
    ("Cos", One(|c| unary(c, UnaryOp::Cos))),
    ("Div", One(|c| scale(c, Div))),
    ("Equal", One(|c| chain(c, Equal))),
    ("Erf", One(|c| unary(c, UnaryOp::Erf))),
    ("Exp", One(|c| unary(c, UnaryOp::Exp))),
    ("Floor", One(|c| unary(c, UnaryOp::Floor))),
    ("Greater", One(|c| swapped(c, Less))),
    ("GreaterOrEqual", One(|c| swapped(c, LessEqual))),
    ("IsInf", One(is_inf)),
    ("IsNaN", One(|c| differ(c, c.arg(0)?, c.arg(0)?))),
    ("Less", One(|c| chain(c, Less))),
    ("LessOrEqual", One(|c| chain(c, LessEqual))),
    ("Log", One(|c| unary(c, UnaryOp::Log))),
    ("Max", One(|c| chain(c, Max))),
    ("Mean", One(mean)),
    ("Min", One(|c| chain(c, Min))),
    ("Mod", One(modulo)),
    ("Mul", One(|c| scale(c, Mul))),
    ("Neg", One(|c| unary(c, UnaryOp::Neg))),
    ("Not", One(|c| not(c, c.arg(0)?))),
    ("Or", One(|c| chain(c, Max))),
    ("Pow", One(pow)),
    ("Reciprocal", One(reciprocal)),
    ("Round", One(|c| unary(c, UnaryOp::Round))),
    ("Sign", One(sign)),
    ("Sin", One(|c| unary(c, UnaryOp::Sin))),
    ("Sqrt", One(|c| unary(c, UnaryOp::Sqrt))),
    ("Sub", One(subtract)),
    ("Sum", One(|c| chain(c, Add))),
    ("Tan", One(tan)),
    ("Where", One(select)),
    ("Xor", One(|c| differ(c, c.arg(0)?, c.arg(1)?))),
];

pub(super) fn unary(c: &mut Call, op: UnaryOp) -> Result<Value> {
    let x = c.arg(0)?;
    c.unary(op, x)
}

fn chain(c: &mut Call, op: BinaryOp) -> Result<Value> {
    let args = c.args()?;
    args[1..].iter().try_fold(args[0], |total, &x| c.binary(op, total, x))
}

/// `x - log(sum(exp(x)))`, as it is written by hand, gets the kernel and the accuracy of log-softmax.
fn subtract(c: &mut Call) -> Result<Value> {
    let (x, nodes) = (c.arg(0)?, c.nodes());
    let lineage =
        std::iter::successors(Some(c.arg(1)?.node), |&id| nodes[id].operands.first().copied());
    if let [log, sum, exp, source] = lineage.take(4).collect::<Vec<_>>()[..]
        && let Op::Reduce { op: ReduceOp::Sum, axis } = nodes[sum].op
        && (&nodes[log].op, &nodes[exp].op, source)
            == (&Op::Unary(UnaryOp::Log), &Op::Unary(UnaryOp::Exp), x.node)
    {
        return c.log_softmax(x, axis as isize);
    }
    match c.args()?[..] {
        [a, b] if c.type_in_file(0)? == DType::F64 => float64::subtract(c, a, b),
        _ => chain(c, Sub),
    }
}

fn scale(c: &mut Call, op: BinaryOp) -> Result<Value> {
    match c.args()?[..] {
        [a, b] => float64::scale(c, op, a, b),
        _ => chain(c, op),
    }
}

fn tan(c: &mut Call) -> Result<Value> {
    let (sine, cosine) = (unary(c, UnaryOp::Sin)?, unary(c, UnaryOp::Cos)?);
    c.div(sine, cosine)
}

fn atanh(c: &mut Call) -> Result<Value> {
    let (above, negated) = (unary(c, UnaryOp::Log1p)?, unary(c, UnaryOp::Neg)?);
    let below = c.log1p(negated)?;
    let difference = c.sub(above, below)?;
    c.with_number(Mul, difference, 0.5)
}

fn swapped(c: &mut Call, op: BinaryOp) -> Result<Value> {
    let (a, b) = (c.arg(0)?, c.arg(1)?);
    c.binary(op, b, a)
}

fn not(c: &mut Call, x: Value) -> Result<Value> {
    c.with_number(Equal, x, 0.0)
}

fn differ(c: &mut Call, a: Value, b: Value) -> Result<Value> {
    let equal = c.equal(a, b)?;
    not(c, equal)
}

/// A narrow float keeps its rounding, and goes on as `f32`.
fn cast(c: &mut Call, dtype: DType) -> Result<Value> {
    // Both are about 8-bit floats.
    c.disregard(&["saturate", "round_mode"]);
    c.float_type = Some(dtype);
    let x = c.arg(0)?;
    if c.type_in_file(0)? == dtype {
        return Ok(x);
    }
    let rounded = c.cast(x, if dtype == DType::F64 { DType::F32 } else { dtype })?;
    c.cast(rounded, dtype.computed_as())
}

fn ceil(c: &mut Call) -> Result<Value> {
    let negated = unary(c, UnaryOp::Neg)?;
    let floor = c.floor(negated)?;
    c.neg(floor)
}

fn clip(c: &mut Call) -> Result<Value> {
    let mut x = c.arg(0)?;
    for (position, op) in [(1, Max), (2, Min)] {
        if let Some(bound) = c.optional(position)? {
            x = c.binary(op, x, bound)?;
        }
    }
    Ok(x)
}

fn is_inf(c: &mut Call) -> Result<Value> {
    let x = c.arg(0)?;
    // Nothing equals NaN.
    let sought = |name, infinity| if c.flag(name, true) { infinity } else { f64::NAN };
    let (low, high) =
        (sought("detect_negative", f64::NEG_INFINITY), sought("detect_positive", f64::INFINITY));
    let (low, high) = (c.with_number(Equal, x, low)?, c.with_number(Equal, x, high)?);
    c.maximum(low, high)
}

fn mean(c: &mut Call) -> Result<Value> {
    let (sum, count) = (chain(c, Add)?, c.args()?.len());
    c.with_number(Div, sum, count as f64)
}

/// Unless `fmod` is set, the result has the sign of the divisor.
fn modulo(c: &mut Call) -> Result<Value> {
    let (remainder, divisor) = (chain(c, Rem)?, c.arg(1)?);
    if c.flag("fmod", false) {
        return Ok(remainder);
    }
    // Spelled out with signs, the remainder of a size would soon be too long to follow.
    let dividend = c.arg(0)?;
    if let (Some(a), Some(b)) = (&c.known_single(dividend)?, &c.known_single(divisor)?)
        && b.at_least(1)
        && c.dtype(remainder)? == DType::I64
    {
        let (size, shape) = (c.size(a - a.floor_div(b) * b)?, c.shape(remainder)?);
        return c.reshape(size, &shape);
    }
    let (below, down) = (c.with_number(Less, remainder, 0.0)?, c.with_number(Less, divisor, 0.0)?);
    let (same_sign, exact) = (c.equal(below, down)?, c.with_number(Equal, remainder, 0.0)?);
    let (keep, shifted) = (c.maximum(same_sign, exact)?, c.add(remainder, divisor)?);
    c.select(keep, remainder, shifted)
}

/// The exponent may have another type than the base.
fn pow(c: &mut Call) -> Result<Value> {
    let (base, exponent) = (c.arg(0)?, c.arg(1)?);
    let dtype = c.dtype(base)?;
    let common = if c.dtype(exponent)?.is_float() { DType::F32 } else { dtype };
    let (base, exponent) = (c.cast(base, common)?, c.cast(exponent, common)?);
    let power = c.binary(Pow, base, exponent)?;
    c.cast(power, dtype)
}

fn reciprocal(c: &mut Call) -> Result<Value> {
    let x = c.arg(0)?;
    let one = c.scalar_like(x, 1.0)?;
    c.div(one, x)
}

fn sign(c: &mut Call) -> Result<Value> {
    let x = c.arg(0)?;
    let (zero, one, minus_one) =
        (c.scalar_like(x, 0.0)?, c.scalar_like(x, 1.0)?, c.scalar_like(x, -1.0)?);
    let (positive, negative) = (c.less(zero, x)?, c.less(x, zero)?);
    let rest = c.select(negative, minus_one, x)?;
    c.select(positive, one, rest)
}

fn select(c: &mut Call) -> Result<Value> {
    let (condition, a, b) = (c.arg(0)?, c.arg(1)?, c.arg(2)?);
    if c.node.has_mark(mark::BY_MODE) {
        let in_training = c.shape(b).and_then(|shape| c.broadcast(a, &shape))?;
        return c.apply(Op::ByMode, &[b, in_training]);
    }
    c.select(condition, a, b)
}
