//! The reference evaluator, which defines each primitive in slow, plain code that computes one
//! element at a time.
//!
//! Constant folding and the importer's shape arithmetic use it, and the kernels are tested
//! against it.

use super::{BinaryOp, Node, Op, ReduceOp, Scalar, WindowAxis};
use crate::error::{Result, error};
use crate::tensor::{DType, Dim, Extents, Tensor, fixed_extents};
use std::sync::Arc;

/// Larger constants are left to the assign program, which computes them with the real kernels.
pub(crate) const MAX_FOLDED_ELEMENTS: usize = 1 << 12;

/// Folds a node into a constant, if it is small and all its operands are `known`.
pub(crate) fn fold<'a>(
    node: &Node,
    known: impl Fn(usize) -> Option<&'a Tensor>,
) -> Option<Arc<Tensor>> {
    match &node.op {
        Op::Constant(tensor) => return Some(Arc::clone(tensor)),
        Op::Random { .. }
        | Op::AssertFinite(_)
        | Op::Scan(_)
        | Op::Conv { .. }
        | Op::Pool { .. } => {
            return None;
        }
        op if op.is_fed() => return None,
        _ => {}
    }
    let operands: Vec<&Tensor> =
        node.operands.iter().map(|&id| known(id)).collect::<Option<_>>()?;
    let count: usize = fixed_extents(&node.ty.shape)?.iter().product();
    let small = count <= MAX_FOLDED_ELEMENTS;
    small.then(|| evaluate(node, &operands, &|_| None).ok().map(Arc::new))?
}

pub(crate) fn evaluate(
    node: &Node,
    operands: &[&Tensor],
    size: &dyn Fn(&str) -> Option<i64>,
) -> Result<Tensor> {
    let evaluator = Evaluator { operands, size };
    let shape = node.ty.shape.iter().map(|dim| evaluator.length(dim));
    let shape = shape.collect::<Result<Extents>>()?;
    let dtype = node.ty.dtype;
    Tensor::filled(dtype, &shape, |bytes| {
        if let Op::Scatter { axis, per_element, combine } = node.op {
            return evaluator.scatter(axis, per_element, combine, bytes);
        }
        for (flat, element) in bytes.chunks_exact_mut(dtype.size()).enumerate() {
            evaluator.element(&node.op, flat, &unflatten(flat, &shape))?.write(dtype, element);
        }
        Ok(())
    })
}

struct Evaluator<'a> {
    operands: &'a [&'a Tensor],
    size: &'a dyn Fn(&str) -> Option<i64>,
}

impl Evaluator<'_> {
    /// Computes the result's element at the coordinates `at`, whose row-major index is `flat`.
    fn element(&self, op: &Op, flat: usize, at: &[usize]) -> Result<Scalar> {
        let operand = |position: usize| read(self.operands[position], flat);
        Ok(match op {
            Op::Input(_)
            | Op::Variable(_)
            | Op::Slot(_)
            | Op::Assign
            | Op::Update
            | Op::AssertFinite(_)
            | Op::Random { .. }
            | Op::Scatter { .. }
            | Op::Scan(_)
            | Op::Decoding(_)
            | Op::Fused(_) => {
                return Err(error!(InvalidGraph, "{op} is not computed by element"));
            }
            Op::Constant(tensor) => read(tensor, flat),
            Op::Size(dim) => Scalar::Int(self.number(dim)?),
            Op::Iota(_) => Scalar::Int(flat as i64),
            Op::Unary(op) => Scalar::Float(op.on_float(operand(0).float())),
            Op::Binary(op) => op.on_scalars(operand(0), operand(1)),
            Op::Select => operand(if operand(0).int() != 0 { 1 } else { 2 }),
            Op::Cast(_)
            | Op::Reshape(_)
            | Op::Composite(_)
            | Op::BatchNorm { .. }
            | Op::BatchNormInTraining
            | Op::MaxPoolGradient { .. }
            | Op::StopGradient
            | Op::Dropout(_)
            | Op::SelectByMode
            | Op::Assume(_) => operand(0),
            Op::Reduce { op, axis } => self.reduce(*op, *axis, at),
            Op::MatMul => self.matmul(at),
            Op::Conv { strides, groups } => self.conv(strides, *groups, at)?,
            Op::Pool { op, kernel, strides } => {
                let kernel =
                    kernel.iter().map(|dim| self.length(dim)).collect::<Result<Extents>>()?;
                let window = self.window(&kernel, strides, at)?;
                let (combine, start) =
                    op.as_fold(DType::F32).unwrap_or((BinaryOp::Add, Scalar::Float(0.0)));
                window
                    .iter()
                    .fold(start, |total, (_, from)| combine.on_scalars(total, self.at(0, from)))
            }
            Op::Transpose(order) => {
                let mut from = Extents::from_slice(at);
                order.iter().zip(at).for_each(|(&axis, &index)| from[axis] = index);
                self.at(0, &from)
            }
            Op::Broadcast(_) => {
                let shape = self.operands[0].shape();
                let kept = at[at.len() - shape.len()..].iter().zip(shape);
                self.at(0, &kept.map(|(index, length)| index % length).collect::<Extents>())
            }
            Op::Slice { axis, start, step, .. } => {
                let index = self.number(start)? + at[*axis] as i64 * step;
                self.at(0, &with_coordinate(at, *axis, index as usize))
            }
            Op::Concat { axis } => {
                let (mut part, mut index) = (0, at[*axis]);
                while index >= self.operands[part].shape()[*axis] {
                    index -= self.operands[part].shape()[*axis];
                    part += 1;
                }
                self.at(part, &with_coordinate(at, *axis, index))
            }
            Op::AssertZero(_) => self.at(0, &self.gather_source(0, false, at)?),
            Op::Gather { axis } => self.at(0, &self.gather_source(*axis, false, at)?),
            Op::GatherElements { axis } => self.at(0, &self.gather_source(*axis, true, at)?),
        })
    }

    /// Gives the coordinates in the data from which a gather takes its element `at`.
    fn gather_source(&self, axis: usize, per_element: bool, at: &[usize]) -> Result<Extents> {
        if per_element {
            return Ok(with_coordinate(at, axis, self.index(self.at(1, at), axis)?));
        }
        let end = axis + self.operands[1].shape().len();
        let index = self.index(self.at(1, &at[axis..end]), axis)?;
        Ok([&at[..axis], &[index], &at[end..]].concat().into())
    }

    fn scatter(
        &self,
        axis: usize,
        per_element: bool,
        combine: Option<BinaryOp>,
        bytes: &mut [u8],
    ) -> Result<()> {
        let (data, updates) = (self.operands[0], self.operands[2]);
        let (dtype, width) = (data.dtype(), data.dtype().size());
        bytes.copy_from_slice(data.bytes());
        for flat in 0..updates.len() {
            let to = self.gather_source(axis, per_element, &unflatten(flat, updates.shape()))?;
            let (to, update) = (flatten(&to, data.shape()), read(updates, flat));
            let new =
                combine.map_or(update, |op| op.on_scalars(Scalar::read(dtype, bytes, to), update));
            new.write(dtype, &mut bytes[to * width..][..width]);
        }
        Ok(())
    }

    /// Lists the elements of window `at` that are not padding, by their coordinates in the kernel
    /// and in the input.
    fn window(
        &self,
        kernel: &[usize],
        strides: &[WindowAxis],
        at: &[usize],
    ) -> Result<Vec<(Extents, Extents)>> {
        let (mut taps, shape) = (Vec::new(), self.operands[0].shape());
        for tap in (0..kernel.iter().product()).map(|flat| unflatten(flat, kernel)) {
            let mut from = Extents::from_slice(at);
            for ((index, tap), stride) in from[2..].iter_mut().zip(&tap).zip(strides) {
                let padded = *index * stride.step + tap * stride.dilation;
                *index = padded.wrapping_sub(self.length(&stride.padding[0])?);
            }
            if from.iter().zip(shape).skip(2).all(|(index, length)| index < length) {
                taps.push((tap, from));
            }
        }
        Ok(taps)
    }

    fn conv(&self, strides: &[WindowAxis], groups: usize, at: &[usize]) -> Result<Scalar> {
        let shape = self.operands[1].shape();
        let (first, mut sum) = (at[1] / (shape[0] / groups) * shape[1], 0.0);
        for (tap, mut from) in self.window(&shape[2..], strides, at)? {
            let mut in_weight: Extents = [at[1], 0].into_iter().chain(tap).collect();
            for channel in 0..shape[1] {
                (from[1], in_weight[1]) = (first + channel, channel);
                sum += f64::from(self.at(0, &from).float())
                    * f64::from(self.at(1, &in_weight).float());
            }
        }
        Ok(Scalar::Float(sum as f32))
    }

    fn reduce(&self, op: ReduceOp, axis: usize, at: &[usize]) -> Scalar {
        let x = self.operands[0];
        let row = (0..x.shape()[axis]).map(|index| self.at(0, &with_coordinate(at, axis, index)));
        let Some((combine, start)) = op.as_fold(x.dtype()) else {
            let candidates = row.enumerate();
            let best = candidates.reduce(|best, x| if op.prefers(x.1, best.1) { x } else { best });
            return Scalar::Int(best.map_or(0, |(index, _)| index as i64));
        };
        row.fold(start, |total, x| combine.on_scalars(total, x))
    }

    fn matmul(&self, at: &[usize]) -> Scalar {
        let b_shape = self.operands[1].shape();
        let (b_at, inner_axis) = (&at[at.len() - b_shape.len()..], b_shape.len() - 2);
        let products = (0..b_shape[inner_axis]).map(|k| {
            let a = self.at(0, &with_coordinate(at, at.len() - 1, k));
            let b = self.at(1, &with_coordinate(b_at, inner_axis, k));
            f64::from(a.float()) * f64::from(b.float())
        });
        Scalar::Float(products.fold(0.0, |sum, product| sum + product) as f32)
    }

    fn at(&self, operand: usize, at: &[usize]) -> Scalar {
        let tensor = self.operands[operand];
        read(tensor, flatten(at, tensor.shape()))
    }

    fn index(&self, index: Scalar, axis: usize) -> Result<usize> {
        let (index, length) = (index.int(), self.operands[0].shape()[axis] as i64);
        match (-length..length).contains(&index) {
            true => Ok(index.rem_euclid(length) as usize),
            false => Err(error!(InvalidInput, "index {index} is out of range")),
        }
    }

    fn number(&self, dim: &Dim) -> Result<i64> {
        dim.evaluate(&self.size).ok_or_else(|| error!(InvalidGraph, "{dim} is not known"))
    }

    fn length(&self, dim: &Dim) -> Result<usize> {
        usize::try_from(self.number(dim)?).map_err(|_| error!(InvalidGraph, "{dim} is negative"))
    }
}

impl ReduceOp {
    /// Gives the op that combines two elements, and its identity. `ArgMax` and `ArgMin` have none.
    pub(crate) fn as_fold(self, dtype: DType) -> Option<(BinaryOp, Scalar)> {
        let (lowest, highest) = match dtype {
            DType::Bool => (Scalar::Int(0), Scalar::Int(1)),
            DType::U8 => (Scalar::Int(0), Scalar::Int(u8::MAX.into())),
            DType::I32 => (Scalar::Int(i32::MIN.into()), Scalar::Int(i32::MAX.into())),
            DType::I64 => (Scalar::Int(i64::MIN), Scalar::Int(i64::MAX)),
            _ => (Scalar::Float(f32::NEG_INFINITY), Scalar::Float(f32::INFINITY)),
        };
        match self {
            Self::Sum => Some((BinaryOp::Add, Scalar::Int(0).cast(dtype))),
            Self::Max => Some((BinaryOp::Max, lowest)),
            Self::Min => Some((BinaryOp::Min, highest)),
            Self::ArgMax | Self::ArgMin => None,
        }
    }

    /// Whether an `ArgMax` or `ArgMin` moves from `best` to the later `candidate`.
    #[inline(always)]
    pub(crate) fn prefers<T: PartialOrd>(self, candidate: T, best: T) -> bool {
        let is_nan = |x: &T| x.partial_cmp(x).is_none();
        let better = if self == Self::ArgMax { candidate > best } else { candidate < best };
        better || (is_nan(&candidate) && !is_nan(&best))
    }
}

fn read(tensor: &Tensor, flat: usize) -> Scalar {
    Scalar::read(tensor.dtype(), tensor.bytes(), flat)
}

fn with_coordinate(at: &[usize], axis: usize, index: usize) -> Extents {
    let mut changed = Extents::from_slice(at);
    changed[axis] = index;
    changed
}

fn flatten(at: &[usize], shape: &[usize]) -> usize {
    at.iter().zip(shape).fold(0, |flat, (index, length)| flat * length + index)
}

fn unflatten(mut flat: usize, shape: &[usize]) -> Extents {
    let mut at = Extents::from_slice(shape);
    for index in at.iter_mut().rev() {
        (*index, flat) = (flat % *index, flat / *index);
    }
    at
}
