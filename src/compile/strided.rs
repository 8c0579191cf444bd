//! Symbolic strided views, through which layout ops cost nothing.

use super::kernel::BufferId;
use super::program::nominal;
use crate::tensor::{DType, Dim, Shape};
use smallvec::SmallVec;
use std::cmp::Reverse;
use std::ops::Range;

/// A permutation of the axes, from the largest stride to the smallest.
pub(super) type AxisOrder = SmallVec<[usize; 8]>;

pub(super) fn with_last(axis: usize, rank: usize) -> AxisOrder {
    (0..rank).filter(|&other| other != axis).chain([axis]).collect()
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Strided {
    pub(super) buffer: BufferId,
    pub(super) dtype: DType,
    pub(super) offset: Dim,
    pub(super) shape: Shape,
    pub(super) strides: Shape,
}

impl Strided {
    pub(super) fn dense(buffer: BufferId, dtype: DType, shape: &[Dim]) -> Self {
        let mut strides: Shape = shape.into();
        let mut stride = Dim::ONE;
        for slot in strides.iter_mut().rev() {
            let next = &stride * &*slot;
            *slot = std::mem::replace(&mut stride, next);
        }
        Self { buffer, dtype, offset: Dim::ZERO, shape: shape.into(), strides }
    }

    /// A view that is dense once it is transposed by `order`.
    pub(super) fn in_order(buffer: BufferId, dtype: DType, shape: &[Dim], order: &[usize]) -> Self {
        let stored: Shape = order.iter().map(|&axis| shape[axis].clone()).collect();
        let mut back: AxisOrder = (0..order.len()).collect();
        back.sort_by_key(|&position| order[position]);
        Self::dense(buffer, dtype, &stored).transposed(&back)
    }

    /// The order in which the axes lie in memory. A view that repeats elements has none.
    pub(super) fn order(&self) -> Option<AxisOrder> {
        let distance = |axis: usize| nominal(&self.strides[axis]).unsigned_abs();
        let mut order: AxisOrder = (0..self.shape.len()).collect();
        if order.iter().any(|&axis| distance(axis) == 0 && !self.shape[axis].is(1)) {
            return None;
        }
        order.sort_by_key(|&axis| Reverse(distance(axis)));
        Some(order)
    }

    /// `(length, stride)` of the fewest axes that visit the same elements in the same order.
    pub(super) fn merged_axes(&self) -> Vec<(Dim, Dim)> {
        let mut axes: Vec<(Dim, Dim)> = Vec::new();
        for (length, stride) in self.shape.iter().zip(&self.strides).filter(|axis| !axis.0.is(1)) {
            match axes.last_mut() {
                Some(outer) if outer.1 == length * stride => {
                    *outer = (&outer.0 * length, stride.clone());
                }
                _ => axes.push((length.clone(), stride.clone())),
            }
        }
        axes
    }

    pub(super) fn is_dense(&self) -> bool {
        match &self.merged_axes()[..] {
            [] => true,
            [(_, stride)] => stride.is(1),
            _ => false,
        }
    }

    /// The view under another shape, unless the elements would have to move.
    pub(super) fn reshaped(&self, shape: &[Dim]) -> Option<Self> {
        let dense = Self::dense(self.buffer, self.dtype, shape);
        let mut result = Self { offset: self.offset.clone(), ..dense };
        if self.is_dense() {
            return Some(result);
        }
        // From the innermost axis out, the new axes must subdivide the merged old ones.
        let (mut old_axes, mut covered) = (self.merged_axes(), Dim::ONE);
        for (length, stride) in shape.iter().zip(&mut result.strides).rev() {
            if length.is(1) {
                continue;
            }
            let (old_length, old_stride) = old_axes.last()?;
            *stride = old_stride * &covered;
            covered = covered * length;
            if covered == *old_length {
                old_axes.pop();
                covered = Dim::ONE;
            }
        }
        old_axes.is_empty().then_some(result)
    }

    pub(super) fn transposed(&self, order: &[usize]) -> Self {
        let pick = |dims: &Shape| order.iter().map(|&axis| dims[axis].clone()).collect();
        Self { shape: pick(&self.shape), strides: pick(&self.strides), ..self.clone() }
    }

    pub(super) fn broadcast(&self, shape: &[Dim]) -> Self {
        let added = std::iter::repeat_n(Dim::ZERO, shape.len() - self.shape.len());
        let kept = self.shape.iter().zip(&self.strides);
        let kept =
            kept.map(|(length, stride)| if length.is(1) { Dim::ZERO } else { stride.clone() });
        Self { shape: shape.into(), strides: added.chain(kept).collect(), ..self.clone() }
    }

    pub(super) fn sliced(&self, axis: usize, start: &Dim, length: &Dim, step: i64) -> Self {
        let mut result = self.clone();
        result.offset = &self.offset + start * &self.strides[axis];
        result.shape[axis] = length.clone();
        result.strides[axis] = &self.strides[axis] * Dim::int(step);
        result
    }

    /// The elements at position 0 of all other axes.
    pub(super) fn axes(&self, kept: Range<usize>) -> Self {
        let (shape, strides) = (self.shape[kept.clone()].into(), self.strides[kept].into());
        Self { shape, strides, ..self.clone() }
    }

    /// The first element of each block that the axes from `rank` on span.
    pub(super) fn leading(&self, rank: usize) -> Self {
        self.axes(0..rank)
    }

    /// Splits an axis into two of the lengths `outer` and `inner`.
    pub(super) fn split(&self, axis: usize, outer: &Dim, inner: &Dim) -> Self {
        let mut result = self.clone();
        result.shape[axis] = inner.clone();
        result.shape.insert(axis, outer.clone());
        result.strides.insert(axis, &self.strides[axis] * inner);
        result
    }

    /// Whether there is no gap between neighbours along the axis.
    pub(super) fn is_dense_along(&self, axis: usize) -> bool {
        self.strides[axis].is(1) || self.shape[axis].is(1)
    }
}
