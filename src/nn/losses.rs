//! Losses. Each is the mean over all its terms.

use super::checks;
use crate::error::Result;
use crate::graph::BinaryOp::{Equal, LessEqual, Mul, Sub};
use crate::graph::{GraphBuilder, Value};
use crate::tensor::{DType, Dim, element_count};

/// The mean squared error.
#[track_caller]
pub fn mse(g: &mut GraphBuilder, prediction: Value, target: Value) -> Result<Value> {
    let errors = errors(g, prediction, target)?;
    let squares = g.mul(errors, errors)?;
    mean(g, squares)
}

/// Half the squared error up to `delta`, and linear beyond.
#[track_caller]
pub fn huber(g: &mut GraphBuilder, prediction: Value, target: Value, delta: f32) -> Result<Value> {
    if !(delta > 0.0 && delta.is_finite()) {
        return Err(g.invalid(format_args!("`delta` must be finite and above 0, not {delta}")));
    }
    let (errors, delta) = (errors(g, prediction, target)?, f64::from(delta));
    let (squares, sizes) = (g.mul(errors, errors)?, g.abs(errors)?);
    let (near, excess) =
        (g.with_number(Mul, squares, 0.5)?, g.with_number(Sub, sizes, delta / 2.0)?);
    let (is_near, far) =
        (g.with_number(LessEqual, sizes, delta)?, g.with_number(Mul, excess, delta)?);
    let terms = g.select(is_near, near, far)?;
    mean(g, terms)
}

/// For logits `[.., classes]` and integer labels `[..]`. As in PyTorch, the label -100 leaves its
/// term out. Any other that is not a class refuses the run.
#[track_caller]
pub fn cross_entropy(g: &mut GraphBuilder, logits: Value, labels: Value) -> Result<Value> {
    let (log_probs, mut shape) = (g.log_softmax(logits, -1)?, g.shape(logits)?);
    let classes = shape.pop().unwrap_or(Dim::ZERO);
    let labels = checks::shaped(g, labels, &shape, "with the classes last, the labels")?;
    let labels = g.unsqueeze(labels, -1)?;
    let (checked, labels) =
        (checks::indices(g, labels, classes, "the labels")?, g.cast(labels, DType::I64)?);
    let (is_left_out, first) = (g.with_number(Equal, labels, -100.0)?, g.scalar_like(labels, 0.0)?);
    let places = g.select(is_left_out, first, checked)?;
    let picked = checks::noted(g, checks::LOWERED, |g| g.gather_elements(log_probs, places, -1))?;

    let (zero, minus_one) = (g.scalar_like(picked, 0.0)?, g.scalar_like(picked, -1.0)?);
    let (terms, counts) =
        (g.select(is_left_out, zero, picked)?, g.select(is_left_out, zero, minus_one)?);
    let (likelihood, share) = (mean(g, terms)?, mean(g, counts)?);
    g.div(likelihood, share)
}

/// Broadcasting `[n, 1]` against `[n]` would give a loss that is wrong and still falls.
#[track_caller]
fn errors(g: &mut GraphBuilder, prediction: Value, target: Value) -> Result<Value> {
    let (a, b) = (&g.node(prediction)?.ty, &g.node(target)?.ty);
    if a.shape.len() != b.shape.len()
        || a.shape.iter().zip(&b.shape).any(|(a, b)| a.is(1) != b.is(1))
    {
        return Err(g.invalid(format_args!("the prediction is {a} and the target {b}")));
    }
    g.sub(prediction, target)
}

#[track_caller]
fn mean(g: &mut GraphBuilder, terms: Value) -> Result<Value> {
    let shape = g.shape(terms)?;
    let mean = g.mean(terms, &(0..shape.len() as isize).collect::<Vec<_>>())?;
    checks::at_least(g, mean, element_count(&shape), 1, "a loss needs at least one term")
}
