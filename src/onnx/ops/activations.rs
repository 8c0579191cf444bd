//! Activation functions.

use super::Handler::One;
use super::arithmetic::{formula, unary};
use super::{NodeContext, OpTable};
use crate::error::Result;
use crate::graph::BinaryOp::{Add, LessEqual};
use crate::graph::{Expr, GraphBuilder, ReduceOp, UnaryOp, Value};
use crate::tensor::element_count;

pub(super) const OPS: OpTable = &[
    ("Celu", One(celu)),
    ("Elu", One(|c| with_alpha(c, 1.0, Value::elu))),
    ("Gelu", One(gelu)),
    ("HardSigmoid", One(|c| hard_sigmoid(c, c.float("alpha", 0.2), c.float("beta", 0.5)))),
    ("HardSwish", One(hard_swish)),
    ("Hardmax", One(|c| over_classes(c, hardmax))),
    ("LeakyRelu", One(|c| with_alpha(c, 0.01, Value::leaky_relu))),
    ("LogSoftmax", One(|c| over_classes(c, GraphBuilder::log_softmax))),
    ("Mish", One(|c| formula(c, |x| x * x.softplus().tanh()))),
    ("PRelu", One(prelu)),
    ("Relu", One(|c| unary(c, UnaryOp::Relu))),
    ("Selu", One(selu)),
    ("Shrink", One(shrink)),
    ("Sigmoid", One(|c| unary(c, UnaryOp::Sigmoid))),
    ("Softmax", One(|c| over_classes(c, GraphBuilder::softmax))),
    ("Softplus", One(|c| formula(c, Value::softplus))),
    ("Softsign", One(|c| formula(c, |x| x / (x.abs() + 1)))),
    ("Swish", One(|c| with_alpha(c, 1.0, |x, alpha| x * (x * alpha).sigmoid()))),
    ("Tanh", One(|c| unary(c, UnaryOp::Tanh))),
    ("ThresholdedRelu", One(|c| with_alpha(c, 1.0, |x, a| x.less_equal(a).select(0.0, x)))),
];

type AlongAxis = fn(&mut GraphBuilder, Value, isize) -> Result<Value>;

fn with_alpha(
    c: &mut NodeContext,
    default: f32,
    function: fn(Value, f32) -> Expr,
) -> Result<Value> {
    let (x, alpha) = (c.arg(0)?, c.float("alpha", default));
    c.expr(function(x, alpha))
}

/// Before opset 13, the classes are the axis and all after it.
fn over_classes(c: &mut NodeContext, function: AlongAxis) -> Result<Value> {
    let x = c.arg(0)?;
    if c.opset() >= 13 {
        let axis = c.axis_of(x, -1)?;
        return function(c, x, axis as isize);
    }
    let (shape, axis) = (c.shape(x)?, c.axis_of(x, 1)?);
    let rows = c.reshape(x, &[&shape[..axis], &[element_count(&shape[axis..])]].concat())?;
    let result = function(c, rows, -1)?;
    c.reshape(result, &shape)
}

fn celu(c: &mut NodeContext) -> Result<Value> {
    let (x, alpha) = (c.arg(0)?, c.float("alpha", 1.0));
    let scaled = c.expr(x / alpha)?;
    c.elu_with_exponent(x, scaled, alpha)
}

fn gelu(c: &mut NodeContext) -> Result<Value> {
    let (x, approximate) =
        (c.arg(0)?, c.choice("approximate", &[("none", false), ("tanh", true)])?);
    if approximate { c.gelu_tanh(x) } else { c.gelu(x) }
}

fn hardmax(g: &mut GraphBuilder, x: Value, axis: isize) -> Result<Value> {
    let shape = g.shape(x)?;
    let position = g.axis(axis, shape.len())?;
    let mut classes = g.iota(&shape[position])?;
    for _ in position + 1..shape.len() {
        classes = g.unsqueeze(classes, -1)?;
    }
    let best = g.reduce(ReduceOp::ArgMax, x, &[axis], true)?;
    g.expr(classes.equal(best).cast(g.dtype(x)?))
}

fn shrink(c: &mut NodeContext) -> Result<Value> {
    let (x, bias, limit) = (c.arg(0)?, f64::from(c.float("bias", 0.0)), c.float("lambd", 0.5));
    let (size, zero) = (c.abs(x)?, c.scalar_like(x, 0.0)?);
    let (lowered, raised) = (c.with_number(Add, x, -bias)?, c.with_number(Add, x, bias)?);
    let (is_small, is_low) = (c.with_number(LessEqual, size, limit.into())?, c.less(x, zero)?);
    let moved = c.select(is_low, raised, lowered)?;
    c.select(is_small, zero, moved)
}

fn hard_sigmoid(c: &mut NodeContext, slope: f32, offset: f32) -> Result<Value> {
    let x = c.arg(0)?;
    c.expr((x * slope + offset).clamp(0.0, 1.0))
}

fn hard_swish(c: &mut NodeContext) -> Result<Value> {
    let (x, gate) = (c.arg(0)?, hard_sigmoid(c, 1.0 / 6.0, 0.5)?);
    c.mul(x, gate)
}

fn prelu(c: &mut NodeContext) -> Result<Value> {
    let (x, slope) = (c.arg(0)?, c.arg(1)?);
    c.expr(x.less_equal(0).select(x * slope, x))
}

fn selu(c: &mut NodeContext) -> Result<Value> {
    let (elu, gamma) = (with_alpha(c, 1.673_263_2, Value::elu)?, c.float("gamma", 1.050_701));
    c.expr(elu * gamma)
}
