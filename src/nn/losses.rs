//! Losses. Each is the mean over all its terms.

use super::checks;
use crate::error::Result;
use crate::graph::{Expr, GraphBuilder, Value};
use crate::tensor::{DType, Dim, element_count};

/// The mean squared error.
#[track_caller]
pub fn mse(g: &mut GraphBuilder, prediction: Value, target: Value) -> Result<Value> {
    let errors = errors(g, prediction, target)?;
    mean(g, errors.square())
}

/// Half the squared error up to `delta`, and linear beyond.
#[track_caller]
pub fn huber(g: &mut GraphBuilder, prediction: Value, target: Value, delta: f32) -> Result<Value> {
    let is_valid = delta > 0.0 && delta.is_finite();
    g.require(is_valid, format_args!("`delta` must be finite and above 0, not {delta}"))?;
    let errors = errors(g, prediction, target)?;
    let (quadratic, sizes) = (g.expr(errors.square() * 0.5)?, g.abs(errors)?);
    mean(g, sizes.less_equal(delta).select(quadratic, (sizes - delta / 2.0) * delta))
}

/// The cross-entropy of logits `[.., classes]` and integer labels `[..]`. As in PyTorch, the label
/// -100 is ignored. Any other that is not a class refuses the run.
#[track_caller]
pub fn cross_entropy(g: &mut GraphBuilder, logits: Value, labels: Value) -> Result<Value> {
    let (log_probs, mut shape) = (g.log_softmax(logits, -1)?, g.shape(logits)?);
    let classes = shape.pop().unwrap_or(Dim::ZERO);
    let labels = checks::with_exact_shape(g, labels, &shape, "with the classes last, the labels")?;
    let labels = g.unsqueeze(labels, -1)?;
    let checked = checks::non_negative_indices(g, labels, classes, "the labels")?;
    let is_ignored = g.expr(labels.cast(DType::I64).equal(-100))?;
    let indices = g.expr(is_ignored.select(0, checked))?;
    let picked = checks::with_note(g, checks::NEGATIVE_INDEX_NOTE, |g| {
        g.gather_elements(log_probs, indices, -1)
    })?;
    // The second mean is minus the fraction of the labels that count.
    let likelihood = mean(g, is_ignored.select(0.0, picked))?;
    let fraction = mean(g, is_ignored.select(0.0, -1.0))?;
    g.div(likelihood, fraction)
}

/// Broadcasting `[n, 1]` against `[n]` would give a loss that is wrong and still falls.
#[track_caller]
fn errors(g: &mut GraphBuilder, prediction: Value, target: Value) -> Result<Value> {
    let (a, b) = (&g.node(prediction)?.ty, &g.node(target)?.ty);
    let are_alike = a.shape.iter().map(|dim| dim.is(1)).eq(b.shape.iter().map(|dim| dim.is(1)));
    g.require(are_alike, format_args!("the prediction is {a} and the target {b}"))?;
    g.sub(prediction, target)
}

#[track_caller]
fn mean(g: &mut GraphBuilder, terms: Expr) -> Result<Value> {
    let terms = g.expr(terms)?;
    let (mean, shape) = (g.mean_all(terms)?, g.shape(terms)?);
    checks::at_least(g, mean, element_count(&shape), 1, "a loss needs at least one term")
}
