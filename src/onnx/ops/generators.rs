//! Ops that generate tensors, or pass them on unchanged.

use super::Handler::{Many, One};
use super::{NodeContext, OnnxValue, OpTable, tensors};
use crate::error::{Result, ensure, error};
use crate::graph::Value;
use crate::onnx::proto::mark;
use crate::onnx::tensors::decode;
use crate::tensor::{DType, Dim, Tensor};

pub(super) const OPS: OpTable = &[
    ("Constant", One(constant)),
    ("ConstantOfShape", One(constant_of_shape)),
    ("EyeLike", One(eye)),
    ("Identity", Many(identity)),
    ("OneHot", One(one_hot)),
    ("Range", One(range)),
    ("Trilu", One(triangle)),
];

fn identity(c: &mut NodeContext) -> Result<Vec<OnnxValue>> {
    if !c.node.has_mark(mark::STOP_GRADIENT) || !c.dtype(c.arg(0)?)?.is_float() {
        return Ok(vec![c.item(0)?.clone()]);
    }
    let x = c.arg(0)?;
    Ok(tensors([c.stop_gradient(x)?]))
}

fn tensor_attribute(c: &NodeContext) -> Result<Option<Tensor>> {
    let tensor = c.attribute("value").and_then(|attribute| attribute.tensor.as_ref());
    tensor.map(|tensor| decode(tensor, c.importer.path)).transpose()
}

fn constant(c: &mut NodeContext) -> Result<Value> {
    let tensor = if let Some(tensor) = tensor_attribute(c)? {
        tensor
    } else if let Some(one) = c.attribute("value_float") {
        Tensor::new(&[one.float()], &[])?
    } else if let Some(one) = c.attribute("value_int") {
        Tensor::new(&[one.int()], &[])?
    } else if let Some(list) = c.attribute("value_floats") {
        Tensor::new(&list.floats, &[list.floats.len()])?
    } else if let Some(list) = c.ints("value_ints") {
        Tensor::new(list, &[list.len()])?
    } else {
        return Err(error!(Unsupported, "only dense constants of numbers are supported"));
    };
    c.float_type = Some(tensor.dtype());
    c.importer.constant(tensor)
}

fn constant_of_shape(c: &mut NodeContext) -> Result<Value> {
    let element = tensor_attribute(c)?.map_or_else(|| Tensor::new(&[0f32], &[]), Ok)?;
    c.float_type = Some(element.dtype());
    let (element, shape) = (c.importer.constant(element)?, c.lengths(0)?);
    c.expr(element.reshape(&[]).broadcast(&shape))
}

/// Gives for each element of the matrices in `x` how far it lies to the right of the diagonal.
fn diagonals(c: &mut NodeContext, x: Value) -> Result<Value> {
    let shape = c.shape(x)?;
    let rows = c.axis(-2, shape.len())?;
    let (row, column) = (c.iota(&shape[rows])?, c.iota(&shape[rows + 1])?);
    c.expr(column - row.unsqueeze(1))
}

fn eye(c: &mut NodeContext) -> Result<Value> {
    let (x, offset) = (c.arg(0)?, c.int("k", 0));
    let (diagonals, dtype) = (diagonals(c, x)?, c.stated_dtype(c.dtype(x)?)?);
    c.expr(diagonals.equal(offset).cast(dtype))
}

fn triangle(c: &mut NodeContext) -> Result<Value> {
    let x = c.arg(0)?;
    let (diagonals, zero) = (diagonals(c, x)?, c.scalar_like(x, 0.0)?);
    let offset = c.optional(1)?.map_or_else(|| c.size(0), Ok)?;
    let (low, high) = if c.flag("upper", true) { (offset, diagonals) } else { (diagonals, offset) };
    c.expr(low.less_equal(high).select(x, zero))
}

fn one_hot(c: &mut NodeContext) -> Result<Value> {
    let (indices, values) = (c.arg(0)?, c.arg(2)?);
    let depth = c.number(1)?.ok_or_else(|| c.invalid("its depth is missing"))?.int();
    let rank = c.rank(indices)? + 1;
    let axis = c.axis(c.int("axis", -1) as isize, rank)?;
    let indices = c.cast(indices, DType::I64)?;
    // Before opset 11, a negative index is out of range, and selects no class.
    let indices = match c.opset() {
        ..11 => indices,
        _ => c.expr(indices.less(0).select(indices + depth, indices))?,
    };
    let (indices, classes) = (c.unsqueeze(indices, axis as isize)?, c.iota(Dim::int(depth))?);
    let shape: Vec<Dim> =
        (0..rank).map(|other| Dim::int(if other == axis { depth } else { 1 })).collect();
    let is_hot = c.expr(indices.equal(classes.reshape(&shape)))?;
    let (off, on) = (c.slice(values, 0, 0, 1)?, c.slice(values, 0, 1, 1)?);
    c.select(is_hot, on, off)
}

fn range(c: &mut NodeContext) -> Result<Value> {
    c.ignore_attributes(&["stash_type"]);
    let (start, step) = (c.arg(0)?, c.arg(2)?);
    let dtype = c.dtype(start)?;
    let length = if dtype.is_float() { float_range_length(c)? } else { integer_range_length(c)? };
    let counting = c.iota(length)?;
    c.expr(counting.cast(dtype) * step + start)
}

fn float_range_length(c: &mut NodeContext) -> Result<Dim> {
    let mut number = |position| c.number(position).map(|x| x.map_or(f32::NAN, |x| x.float()));
    let (start, limit, step) = (number(0)?, number(1)?, number(2)?);
    let length = ((limit - start) / step).ceil();
    ensure!(length.is_finite(), InvalidGraph, "its length is not a number");
    Ok(Dim::int(length.max(0.0) as i64))
}

fn integer_range_length(c: &mut NodeContext) -> Result<Dim> {
    let (start, limit) = (c.dims(0)?, c.dims(1)?);
    let distance = c.single(limit, 1)? - c.single(start, 0)?;
    let step = c.number(2)?.map_or(0, |step| step.int());
    ensure!(step != 0, InvalidGraph, "its step is 0");
    let (distance, step) = (distance * Dim::int(step.signum()), Dim::int(step.saturating_abs()));
    Ok((distance + &step - 1).floor_div(step).max(0))
}
