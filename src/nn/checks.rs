//! Refusals of what the builder's ops would accept and PyTorch's layers would not.

use crate::error::Result;
use crate::graph::{Condition, GraphBuilder, Op, Origin, Value};
use crate::tensor::{DType, Dim, bracketed};

/// `x`, which must have this shape without broadcasting. Named sizes are compared in each run.
#[track_caller]
pub(super) fn shaped(
    g: &mut GraphBuilder,
    x: Value,
    shape: &[Dim],
    subject: &str,
) -> Result<Value> {
    let own = g.shape(x)?;
    let may_agree = |(a, b): (&Dim, &Dim)| a == b || ((a - b).fixed().is_none() && !a.is(1));
    if own.len() != shape.len() || !own.iter().zip(shape).all(may_agree) {
        let (shape, own) = (bracketed(shape), bracketed(&own));
        return Err(g.invalid(format_args!("{subject} must have the shape {shape}, not {own}")));
    }
    g.broadcast(x, shape)
}

/// `x`, in runs in which `size` is at least `least`. Others are refused with the rule.
#[track_caller]
pub(super) fn at_least(
    g: &mut GraphBuilder,
    x: Value,
    size: Dim,
    least: usize,
    rule: &str,
) -> Result<Value> {
    match size.fixed() {
        Some(size) if size >= least as i64 => Ok(x),
        Some(size) => Err(g.invalid(format_args!("{rule}, and has {size}"))),
        None => {
            let assumed = Op::Assume(Condition::at_most(least.into(), size));
            noted(g, &format!("{rule}, so it"), |g| g.apply(assumed, &[x]))
        }
    }
}

/// Integers as `i64`, with the negative ones moved to where a gather refuses them. As they are, it
/// would count them from the end.
#[track_caller]
pub(super) fn indices(g: &mut GraphBuilder, x: Value, count: Dim, subject: &str) -> Result<Value> {
    let dtype = g.dtype(x)?;
    if dtype.is_float() || dtype == DType::Bool {
        return Err(g.invalid(format_args!("{subject} must be integers, not {dtype}")));
    }
    let (x, count) = (g.cast(x, DType::I64)?, g.size(count)?);
    g.expr(x.less(0).select(x - count, x))
}

/// For the gather that takes such [`indices`].
pub(super) const LOWERED: &str = "a negative index is shown minus the length";

/// Makes nodes whose errors have a note after the caller's line.
#[track_caller]
pub(super) fn noted(
    g: &mut GraphBuilder,
    note: &str,
    make: impl FnOnce(&mut GraphBuilder) -> Result<Value>,
) -> Result<Value> {
    let origin = g.origin();
    g.with_origin(Origin { label: Some(format!("{origin}: {note}").into()), ..origin }, make)
}
