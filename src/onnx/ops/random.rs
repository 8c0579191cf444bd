//! Sampling. The draws follow the session's seed, and not the attribute `seed`.

use super::Handler::One;
use super::{NodeContext, OpTable};
use crate::error::Result;
use crate::graph::Value;
use crate::onnx::tensors::check_rank;
use crate::tensor::{DType, Dim};

pub(super) const OPS: OpTable = &[
    ("Bernoulli", One(bernoulli)),
    ("Multinomial", One(multinomial)),
    ("RandomNormal", One(|c| normal(c, stated_shape(c)?))),
    ("RandomNormalLike", One(|c| normal(c, c.shape(c.arg(0)?)?))),
    ("RandomUniform", One(|c| uniform(c, stated_shape(c)?))),
    ("RandomUniformLike", One(|c| uniform(c, c.shape(c.arg(0)?)?))),
];

fn stated_shape(c: &NodeContext) -> Result<Vec<Dim>> {
    let shape = c.ints("shape").ok_or_else(|| c.invalid("its shape is missing"))?;
    check_rank(shape.len())?;
    Ok(shape.iter().map(|&length| Dim::int(length)).collect())
}

fn typed(c: &mut NodeContext, draws: Value, default: DType) -> Result<Value> {
    c.ignore_attributes(&["seed"]);
    let dtype = c.stated_dtype(default)?;
    c.cast(draws, dtype)
}

fn scale_and_shift(c: &mut NodeContext, draws: Value, scale: f32, offset: f32) -> Result<Value> {
    let moved = c.expr(draws * scale + offset)?;
    typed(c, moved, DType::F32)
}

fn normal(c: &mut NodeContext, shape: Vec<Dim>) -> Result<Value> {
    let draws = c.normal(&shape)?;
    scale_and_shift(c, draws, c.float("scale", 1.0), c.float("mean", 0.0))
}

fn uniform(c: &mut NodeContext, shape: Vec<Dim>) -> Result<Value> {
    let (draws, low) = (c.uniform(&shape)?, c.float("low", 0.0));
    scale_and_shift(c, draws, c.float("high", 1.0) - low, low)
}

fn bernoulli(c: &mut NodeContext) -> Result<Value> {
    let (probabilities, shape) = (c.arg(0)?, c.shape(c.arg(0)?)?);
    let draws = c.uniform(&shape)?;
    let hits = c.less(draws, probabilities)?;
    typed(c, hits, DType::F32)
}

fn multinomial(c: &mut NodeContext) -> Result<Value> {
    let (logits, samples) = (c.arg(0)?, c.count("sample_size", 1)?);
    let ([batch, classes], logits) = (c.shape_of(logits)?, c.unsqueeze(logits, 1)?);
    let repeated = c.broadcast(logits, &[batch, samples.into(), classes])?;
    let draws = c.categorical(repeated)?;
    typed(c, draws, DType::I32)
}
