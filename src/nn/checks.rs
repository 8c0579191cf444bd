//! Checks for what the builder's ops would accept and PyTorch's layers would not.

use crate::error::Result;
use crate::graph::{Condition, GraphBuilder, Op, Origin, Value};
use crate::tensor::{DType, Dim, bracketed};

/// Gives `x`, which must have this shape without broadcasting. Named sizes are compared in each
/// run.
#[track_caller]
pub(super) fn with_exact_shape(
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

/// Gives `x`, and refuses with the `rule` any run in which `size` is below `least`.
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
            with_note(g, &format!("{rule}, so it"), |g| g.apply(assumed, &[x]))
        }
    }
}

/// Casts indices to `i64`, and moves the negative ones out of range so that a gather refuses them.
/// Otherwise it would count them from the end.
#[track_caller]
pub(super) fn non_negative_indices(
    g: &mut GraphBuilder,
    x: Value,
    count: Dim,
    subject: &str,
) -> Result<Value> {
    let dtype = g.dtype(x)?;
    let are_integers = !dtype.is_float() && dtype != DType::Bool;
    g.require(are_integers, format_args!("{subject} must be integers, not {dtype}"))?;
    let (x, count) = (g.cast(x, DType::I64)?, g.size(count)?);
    g.expr(x.less(0).select(x - count, x))
}

/// The note for the errors of a gather that takes such [`non_negative_indices`].
pub(super) const NEGATIVE_INDEX_NOTE: &str = "a negative index is shown minus the length";

/// Makes nodes whose errors have a note after the caller's line.
#[track_caller]
pub(super) fn with_note(
    g: &mut GraphBuilder,
    note: &str,
    make: impl FnOnce(&mut GraphBuilder) -> Result<Value>,
) -> Result<Value> {
    let origin = g.origin();
    g.with_origin(Origin { label: Some(format!("{origin}: {note}").into()), ..origin }, make)
}
