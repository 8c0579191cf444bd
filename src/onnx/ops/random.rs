//! Sampling. The draws follow the session's seed, and not the attribute `seed`.

use super::Handler::One;
use super::{Call, Table};
use crate::error::Result;
use crate::graph::BinaryOp::{Add, Mul};
use crate::graph::Value;
use crate::onnx::tensors::check_rank;
use crate::tensor::{DType, Dim};

pub(super) const OPS: Table = &[
    ("Bernoulli", One(bernoulli)),
    ("Multinomial", One(multinomial)),
    ("RandomNormal", One(|c| normal(c, stated_shape(c)?))),
    ("RandomNormalLike", One(|c| normal(c, c.shape(c.arg(0)?)?))),
    ("RandomUniform", One(|c| uniform(c, stated_shape(c)?))),
    ("RandomUniformLike", One(|c| uniform(c, c.shape(c.arg(0)?)?))),
];

fn stated_shape(c: &Call) -> Result<Vec<Dim>> {
    let shape = c.ints("shape").ok_or_else(|| c.invalid("its shape is missing"))?;
    check_rank(shape.len())?;
    Ok(shape.iter().map(|&length| Dim::int(length)).collect())
}

fn typed(c: &mut Call, draws: Value, default: DType) -> Result<Value> {
    c.disregard(&["seed"]);
    let dtype = c.stated_dtype(default)?;
    c.cast(draws, dtype)
}

fn stretched(c: &mut Call, draws: Value, scale: f32, offset: f32) -> Result<Value> {
    let scaled = c.with_number(Mul, draws, scale.into())?;
    let moved = c.with_number(Add, scaled, offset.into())?;
    typed(c, moved, DType::F32)
}

fn normal(c: &mut Call, shape: Vec<Dim>) -> Result<Value> {
    let draws = c.normal(&shape)?;
    stretched(c, draws, c.float("scale", 1.0), c.float("mean", 0.0))
}

fn uniform(c: &mut Call, shape: Vec<Dim>) -> Result<Value> {
    let (draws, low) = (c.uniform(&shape)?, c.float("low", 0.0));
    stretched(c, draws, c.float("high", 1.0) - low, low)
}

fn bernoulli(c: &mut Call) -> Result<Value> {
    let (chances, shape) = (c.arg(0)?, c.shape(c.arg(0)?)?);
    let draws = c.uniform(&shape)?;
    let hits = c.less(draws, chances)?;
    typed(c, hits, DType::F32)
}

fn multinomial(c: &mut Call) -> Result<Value> {
    let (logits, samples) = (c.arg(0)?, c.count("sample_size", 1)?);
    let ([batch, classes], logits) = (c.shape_of(logits)?, c.unsqueeze(logits, 1)?);
    let repeated = c.broadcast(logits, &[batch, samples.into(), classes])?;
    let draws = c.categorical(repeated)?;
    typed(c, draws, DType::I32)
}
