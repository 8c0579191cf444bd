//! Matrix products and dropout.

use super::Handler::{Many, One};
use super::{NodeContext, OnnxValue, OpTable, tensors};
use crate::error::{Result, ensure, error};
use crate::graph::BinaryOp::Mul;
use crate::graph::{FloatBits, Op, Scalar, Value};
use crate::tensor::Tensor;

pub(super) const OPS: OpTable =
    &[("Dropout", Many(dropout)), ("Gemm", One(gemm)), ("MatMul", One(matmul))];

fn dropout(c: &mut NodeContext) -> Result<Vec<OnnxValue>> {
    c.ignore_attributes(&["seed"]);
    let (is_training, stated) =
        (c.number(2)?.is_some_and(|flag| flag.int() != 0), c.float("ratio", 0.5));
    let ratio = c.number(1).map(|ratio| ratio.map_or(stated, Scalar::float));
    let mut x = c.arg(0)?;
    match ratio {
        Ok(0.0) => {}
        _ if is_training => {
            return Err(error!(
                Unsupported,
                "it is in training mode; call `.eval()` before the export"
            ));
        }
        Ok(ratio) => x = c.apply(Op::Dropout(FloatBits::new(ratio)), &[x])?,
        Err(cause) => c.naming.why_not_trainable = Some(format!("a dropout's ratio {cause}")),
    }
    let (kept, shape) = (c.constant(Tensor::new(&[true], &[])?)?, c.shape(x)?);
    // Before opset 10, the mask has the data's type.
    let kept = if c.opset() < 10 { c.scalar_like(x, 1.0)? } else { kept };
    Ok(tensors([x, c.broadcast(kept, &shape)?]))
}

fn gemm(c: &mut NodeContext) -> Result<Value> {
    let mut factors = [c.arg(0)?, c.arg(1)?];
    for (factor, flag) in factors.iter_mut().zip(["transA", "transB"]) {
        // The wrong branch of an `If` often shows here.
        let is_allowed = c.rank(*factor)? <= 2 || c.opset() >= 29;
        ensure!(is_allowed, InvalidGraph, "before opset 29, its factors must be matrices");
        if c.flag(flag, false) {
            let rows = c.axis(-2, c.rank(*factor)?)?;
            *factor = c.move_axis(*factor, rows, rows + 1)?;
        }
    }
    let (alpha, beta) = (c.float("alpha", 1.0), c.float("beta", 1.0));
    let product = c.matmul(factors[0], factors[1])?;
    let product = scaled(c, product, alpha)?;
    // With a beta of 0 the addend is not read, so not even a NaN in it counts.
    let Some(addend) = c.optional(2)?.filter(|_| beta != 0.0) else { return Ok(product) };
    let addend = scaled(c, addend, beta)?;
    c.add(product, addend)
}

fn scaled(c: &mut NodeContext, x: Value, factor: f32) -> Result<Value> {
    if factor == 1.0 { Ok(x) } else { c.with_number(Mul, x, factor.into()) }
}

fn matmul(c: &mut NodeContext) -> Result<Value> {
    let (a, b) = (c.arg(0)?, c.arg(1)?);
    c.matmul(a, b)
}
