//! The builder's ops for shapes, indexing, reductions and matrix products.

use super::{BinaryOp, GraphBuilder, Op, ReduceOp, Value};
use crate::error::Result;
use crate::tensor::{Dim, bracketed, element_count};
use std::ops::Range;

impl GraphBuilder {
    /// The same elements in row-major order, under another shape.
    #[track_caller]
    pub fn reshape(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        match self.shape(x)? == shape {
            true => Ok(x),
            false => self.apply(Op::Reshape(shape.into()), &[x]),
        }
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]` of `x`.
    #[track_caller]
    pub fn transpose(&mut self, x: Value, order: &[usize]) -> Result<Value> {
        self.apply(Op::Transpose(order.into()), &[x])
    }

    /// Adds leading axes, and repeats axes of length 1, to reach `shape`.
    #[track_caller]
    pub fn broadcast(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        match self.shape(x)? == shape {
            true => Ok(x),
            false => self.apply(Op::Broadcast(shape.into()), &[x]),
        }
    }

    /// `length` elements of an axis, from `start`.
    #[track_caller]
    pub fn slice(
        &mut self,
        x: Value,
        axis: isize,
        start: impl Into<Dim>,
        length: impl Into<Dim>,
    ) -> Result<Value> {
        let axis = self.axis(axis, self.rank(x)?)?;
        self.apply(Op::Slice { axis, start: start.into(), length: length.into(), step: 1 }, &[x])
    }

    /// Joins values along an axis.
    #[track_caller]
    pub fn concat(&mut self, parts: &[Value], axis: isize) -> Result<Value> {
        let Some(&first) = parts.first() else {
            return Err(self.invalid("nothing to concatenate"));
        };
        let axis = self.axis(axis, self.rank(first)?)?;
        let mut unified = Vec::new();
        for &part in parts {
            unified.push(self.unify_lengths(part, &self.shape(first)?, axis)?);
        }
        self.apply(Op::Concat { axis }, &unified)
    }

    /// Replaces an axis of `data` with the axes of `indices`, taking a slice for each index. With
    /// axis 0 this is an embedding. Negative indices count from the end, and a run with an index
    /// out of range is refused.
    #[track_caller]
    pub fn gather(&mut self, data: Value, indices: Value, axis: isize) -> Result<Value> {
        let axis = self.axis(axis, self.rank(data)?)?;
        self.apply(Op::Gather { axis }, &[data, indices])
    }

    /// Takes one element along the axis for each index, as `torch.gather` does.
    #[track_caller]
    pub fn gather_elements(
        &mut self,
        mut data: Value,
        indices: Value,
        axis: isize,
    ) -> Result<Value> {
        let (data_shape, index_shape) = (self.shape(data)?, self.shape(indices)?);
        let axis = self.axis(axis, data_shape.len())?;
        for (other, (have, want)) in data_shape.iter().zip(&index_shape).enumerate() {
            if other != axis && have != want {
                data = self.slice(data, other as isize, 0, want)?;
            }
        }
        self.apply(Op::GatherElements { axis }, &[data, indices])
    }

    /// `data` with `updates` put where [`gather`](Self::gather) would take them from or, if
    /// `per_element`, where [`gather_elements`](Self::gather_elements) would.
    #[track_caller]
    pub(crate) fn scatter(
        &mut self,
        [data, indices, updates]: [Value; 3],
        axis: usize,
        per_element: bool,
        combine: Option<BinaryOp>,
    ) -> Result<Value> {
        self.apply(Op::Scatter { axis, per_element, combine }, &[data, indices, updates])
    }

    /// Adds elements, zeros by default, before and after an axis. A negative count removes some.
    #[track_caller]
    pub(crate) fn pad(
        &mut self,
        x: Value,
        axis: usize,
        counts: [&Dim; 2],
        filler: Option<Value>,
    ) -> Result<Value> {
        let (mut shape, [front, back]) = (self.shape(x)?, counts.map(|count| (-count).max(0)));
        let mut parts = vec![self.slice(x, axis as isize, &front, &shape[axis] - &front - back)?];
        let filler = filler.map_or_else(|| self.scalar_like(x, 0.0), Ok)?;
        for (is_back, count) in [false, true].into_iter().zip(counts) {
            shape[axis] = count.max(0);
            if !shape[axis].is(0) {
                let side = self.broadcast(filler, &shape)?;
                parts.insert(if is_back { parts.len() } else { 0 }, side);
            }
        }
        self.concat(&parts, axis as isize)
    }

    #[track_caller]
    pub(crate) fn reverse(&mut self, x: Value, axis: usize) -> Result<Value> {
        let length = self.shape(x)?.swap_remove(axis);
        self.apply(Op::Slice { axis, start: &length - 1, length, step: -1 }, &[x])
    }

    /// Makes axis `from` axis `to`, and keeps the order of the others.
    #[track_caller]
    pub(crate) fn move_axis(&mut self, x: Value, from: usize, to: usize) -> Result<Value> {
        let mut order: Vec<usize> = (0..self.rank(x)?).filter(|&axis| axis != from).collect();
        order.insert(to.min(order.len()), from);
        if order.is_sorted() { Ok(x) } else { self.transpose(x, &order) }
    }

    /// The matrix product, with NumPy's rules for vectors and leading axes.
    #[track_caller]
    pub fn matmul(&mut self, mut a: Value, mut b: Value) -> Result<Value> {
        let (a_shape, b_shape) = (self.shape(a)?, self.shape(b)?);
        match (&a_shape[..], &b_shape[..]) {
            (_, [_]) => {
                return self.expr(a.matmul(b.unsqueeze(1)).squeeze(-1));
            }
            ([_], [_, _, ..]) => {
                return self.expr(a.unsqueeze(0).matmul(b).squeeze(-2));
            }
            ([a_batch @ .., m, k], [b_batch @ .., b_inner, n]) => {
                let batch = self.common_shape(a_batch, b_batch)?;
                a = self.broadcast(a, &[&batch[..], &[m.clone(), k.clone()]].concat())?;
                if !b_batch.is_empty() {
                    b = self.broadcast(b, &[&batch[..], &[b_inner.clone(), n.clone()]].concat())?;
                }
                let mut wanted = self.shape(a)?;
                wanted[batch.len() + 1] = b_inner.clone();
                a = self.unify_lengths(a, &wanted, batch.len())?;
            }
            _ => {}
        }
        self.apply(Op::MatMul, &[a, b])
    }

    /// The sum over the axes, which are dropped.
    #[track_caller]
    pub fn sum(&mut self, x: Value, axes: &[isize]) -> Result<Value> {
        self.reduce(ReduceOp::Sum, x, axes, false)
    }

    /// The mean over the axes, which are dropped.
    #[track_caller]
    pub fn mean(&mut self, x: Value, axes: &[isize]) -> Result<Value> {
        self.reduce_mean(x, axes, false)
    }

    /// The sum of all elements, with no axes.
    #[track_caller]
    pub fn sum_all(&mut self, x: Value) -> Result<Value> {
        self.sum(x, &Vec::from_iter(0..self.rank(x)? as isize))
    }

    /// The mean of all elements, with no axes.
    #[track_caller]
    pub fn mean_all(&mut self, x: Value) -> Result<Value> {
        self.mean(x, &Vec::from_iter(0..self.rank(x)? as isize))
    }

    /// The largest element over the axes, which are dropped.
    #[track_caller]
    pub fn max(&mut self, x: Value, axes: &[isize]) -> Result<Value> {
        self.reduce(ReduceOp::Max, x, axes, false)
    }

    /// The smallest element over the axes, which are dropped.
    #[track_caller]
    pub fn min(&mut self, x: Value, axes: &[isize]) -> Result<Value> {
        self.reduce(ReduceOp::Min, x, axes, false)
    }

    /// The first position of the largest element along the axis, which is dropped.
    #[track_caller]
    pub fn argmax(&mut self, x: Value, axis: isize) -> Result<Value> {
        self.reduce(ReduceOp::ArgMax, x, &[axis], false)
    }

    /// Inserts an axis of length 1, so that it is `axis` of the result.
    #[track_caller]
    pub fn unsqueeze(&mut self, x: Value, axis: isize) -> Result<Value> {
        let mut shape = self.shape(x)?;
        shape.insert(self.axis(axis, shape.len() + 1)?, Dim::ONE);
        self.reshape(x, &shape)
    }

    /// Drops an axis of length 1.
    #[track_caller]
    pub fn squeeze(&mut self, x: Value, axis: isize) -> Result<Value> {
        let mut shape = self.shape(x)?;
        shape.remove(self.axis(axis, shape.len())?);
        self.reshape(x, &shape)
    }

    #[track_caller]
    pub(crate) fn reduce_mean(
        &mut self,
        x: Value,
        axes: &[isize],
        keep_axes: bool,
    ) -> Result<Value> {
        let shape = self.shape(x)?;
        let ranges = self.adjacent_ranges(axes, shape.len())?;
        let count =
            ranges.into_iter().fold(Dim::ONE, |count, range| count * element_count(&shape[range]));
        let sum = self.reduce(ReduceOp::Sum, x, axes, keep_axes)?;
        let count = self.size(count)?;
        self.expr(sum / count.cast(self.dtype(x)?))
    }

    /// The primitive reduces one axis, so adjacent axes are merged first.
    #[track_caller]
    pub(crate) fn reduce(
        &mut self,
        op: ReduceOp,
        mut x: Value,
        axes: &[isize],
        keep_axes: bool,
    ) -> Result<Value> {
        let mut result = self.shape(x)?;
        for range in self.adjacent_ranges(axes, result.len())?.into_iter().rev() {
            let mut merged = self.shape(x)?;
            let length = element_count(&merged[range.clone()]);
            merged.splice(range.clone(), [length]);
            x = self.reshape(x, &merged)?;
            x = self.apply(Op::Reduce { op, axis: range.start }, &[x])?;
            result.splice(range.clone(), vec![Dim::ONE; if keep_axes { range.len() } else { 0 }]);
        }
        self.reshape(x, &result)
    }

    #[track_caller]
    fn adjacent_ranges(&self, axes: &[isize], rank: usize) -> Result<Vec<Range<usize>>> {
        let mut sorted = Vec::new();
        for &axis in axes {
            sorted.push(self.axis(axis, rank)?);
        }
        sorted.sort_unstable();
        sorted.dedup();
        let ranges = sorted.chunk_by(|a, b| a + 1 == *b);
        Ok(ranges.map(|range| range[0]..range[0] + range.len()).collect())
    }

    /// Gives the shape to which both broadcast. Two different symbolic lengths are assumed to be
    /// equal, and each run checks that they are.
    #[track_caller]
    pub(crate) fn common_shape(&self, a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
        let (longer, shorter) = if a.len() >= b.len() { (a, b) } else { (b, a) };
        let mut common = longer.to_vec();
        for (kept, other) in common.iter_mut().rev().zip(shorter.iter().rev()) {
            match (kept.fixed(), other.fixed()) {
                (_, Some(1)) => {}
                (Some(1), _) | (None, Some(_)) => *kept = other.clone(),
                (Some(x), Some(y)) if x != y => {
                    let (a, b) = (bracketed(a), bracketed(b));
                    return Err(self.invalid(format_args!("{a} and {b} do not broadcast")));
                }
                (None, None) if kept.name().is_none() && other.name().is_some() => {
                    *kept = other.clone();
                }
                _ => {}
            }
        }
        Ok(common)
    }

    /// Gives `x` the symbolic lengths of `like` on every axis but `except`. Each run checks that
    /// they are equal to its own.
    #[track_caller]
    fn unify_lengths(&mut self, x: Value, like: &[Dim], except: usize) -> Result<Value> {
        let mut shape = self.shape(x)?;
        for (axis, (dim, wanted)) in shape.iter_mut().zip(like).enumerate() {
            if axis != except && !dim.is(1) && (&*dim - wanted).fixed().is_none() {
                *dim = wanted.clone();
            }
        }
        self.broadcast(x, &shape)
    }
}
