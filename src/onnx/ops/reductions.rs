//! Reductions.

use super::Handler::One;
use super::{NodeContext, OpTable};
use crate::error::Result;
use crate::graph::BinaryOp::{Max, Min};
use crate::graph::{ReduceOp, UnaryOp, Value};
use crate::onnx::sizes::fixing_cure;
use crate::tensor::Dim;

pub(super) const OPS: OpTable = &[
    ("ArgMax", One(|c| arg_extreme(c, ReduceOp::ArgMax))),
    ("ArgMin", One(|c| arg_extreme(c, ReduceOp::ArgMin))),
    ("ReduceL1", One(|c| sum_of(c, |c, x| c.abs(x), None))),
    ("ReduceL2", One(|c| sum_of(c, |c, x| c.mul(x, x), Some(UnaryOp::Sqrt)))),
    ("ReduceLogSum", One(|c| sum_of(c, |_, x| Ok(x), Some(UnaryOp::Log)))),
    ("ReduceLogSumExp", One(log_sum_exp)),
    ("ReduceMax", One(|c| plain(c, ReduceOp::Max))),
    ("ReduceMean", One(mean)),
    ("ReduceMin", One(|c| plain(c, ReduceOp::Min))),
    ("ReduceProd", One(product)),
    ("ReduceSum", One(|c| plain(c, ReduceOp::Sum))),
    ("ReduceSumSquare", One(|c| sum_of(c, |c, x| c.mul(x, x), None))),
];

/// Reads the operand, the axes, and whether those are kept.
fn operands(c: &mut NodeContext) -> Result<(Value, Vec<isize>, bool)> {
    let (x, axes) = (c.arg(0)?, c.ints_or_input("axes", 1)?.unwrap_or_default());
    let axes = match !c.flag("noop_with_empty_axes", false) && axes.is_empty() {
        true => (0..c.rank(x)? as isize).collect(),
        false => axes.into_iter().map(|axis| axis as isize).collect(),
    };
    Ok((x, axes, c.flag("keepdims", true)))
}

fn plain(c: &mut NodeContext, op: ReduceOp) -> Result<Value> {
    let (x, axes, keep) = operands(c)?;
    c.reduce(op, x, &axes, keep)
}

fn mean(c: &mut NodeContext) -> Result<Value> {
    let (x, axes, keep) = operands(c)?;
    c.reduce_mean(x, &axes, keep)
}

fn sum_of(
    c: &mut NodeContext,
    term: fn(&mut NodeContext, Value) -> Result<Value>,
    then: Option<UnaryOp>,
) -> Result<Value> {
    let (x, axes, keep) = operands(c)?;
    let terms = term(c, x)?;
    let sum = c.reduce(ReduceOp::Sum, terms, &axes, keep)?;
    then.map_or(Ok(sum), |op| c.unary(op, sum))
}

fn log_sum_exp(c: &mut NodeContext) -> Result<Value> {
    let (x, axes, keep) = operands(c)?;
    let largest = c.reduce(ReduceOp::Max, x, &axes, true)?;
    // An infinite shift would turn an infinite result into NaN.
    let largest = c.with_number(Max, largest, f32::MIN.into())?;
    let largest = c.with_number(Min, largest, f32::MAX.into())?;
    let exponentials = c.expr((x - largest).exp())?;
    let sum = c.reduce(ReduceOp::Sum, exponentials, &axes, keep)?;
    let shape = c.shape(sum)?;
    c.expr(sum.log() + largest.reshape(&shape))
}

/// Exports use this on shapes and other short axes, so it is a tree of products of halves.
fn product(c: &mut NodeContext) -> Result<Value> {
    let (mut x, axes, keep) = operands(c)?;
    for &axis in &axes {
        c.importer.charge_new_nodes()?;
        let mut shape = c.shape(x)?;
        let position = c.axis(axis, shape.len())?;
        let length = std::mem::replace(&mut shape[position], Dim::ONE);
        let mut length = length.as_usize().ok_or_else(|| {
            c.invalid(format!("a product needs an axis of fixed length{}", fixing_cure([&length])))
        })?;
        let one = c.scalar_like(x, 1.0)?;
        let ones = c.broadcast(one, &shape)?;
        while length != 1 {
            if length % 2 == 1 || length == 0 {
                (x, length) = (c.concat(&[x, ones], axis)?, length + 1);
                continue;
            }
            length /= 2;
            let (low, high) = (c.slice(x, axis, 0, length)?, c.slice(x, axis, length, length)?);
            x = c.mul(low, high)?;
        }
    }
    // The axes have length 1 by now; this only drops them if that is wanted.
    c.reduce(ReduceOp::Max, x, &axes, keep)
}

fn arg_extreme(c: &mut NodeContext, op: ReduceOp) -> Result<Value> {
    let x = c.arg(0)?;
    let (axis, keep) = (c.axis_of(x, 0)?, c.flag("keepdims", true));
    if !c.flag("select_last_index", false) {
        return c.reduce(op, x, &[axis as isize], keep);
    }
    let (last, reversed) = (c.shape(x)?.swap_remove(axis) - 1, c.reverse(x, axis)?);
    let (last, from_end) = (c.size(last)?, c.reduce(op, reversed, &[axis as isize], keep)?);
    c.sub(last, from_end)
}
