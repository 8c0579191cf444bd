//! What a kernel does to its results while they are still in registers or the first-level cache.
#![allow(unsafe_code)]

use super::frame::Frame;
use super::isa::Isa;
use super::lanes::load_first;
use super::math;
use super::strided::position;
use crate::compile::kernel::{Bounds, Epilogue, View};
use crate::graph::UnaryOp;

pub(super) const RELU: Bounds = [Some(0.0), None];

/// An [`Epilogue`] with its buffers.
#[derive(Clone, Copy, Default)]
pub(super) struct Finish<'a> {
    pub(super) bias: Option<&'a [f32]>,
    pub(super) scale: Option<&'a [f32]>,
    pub(super) shift: Option<&'a [f32]>,
    pub(super) addend: Option<(&'a [f32], &'a View)>,
    /// With ReLU's. Only these are cheap enough to repeat in every tile's code.
    pub(super) bounds: Bounds,
    pub(super) other_activation: Option<UnaryOp>,
}

impl<'a> Finish<'a> {
    #[inline(always)]
    pub(super) fn new(epilogue: &'a Epilogue, frame: &'a Frame) -> Self {
        let Epilogue { bias, scale, shift, addend, activation, bounds } = epilogue;
        Self {
            bias: bias.map(|buffer| frame.buffer(buffer)),
            scale: scale.map(|buffer| frame.buffer(buffer)),
            shift: shift.map(|buffer| frame.buffer(buffer)),
            addend: addend.as_ref().map(|view| (frame.buffer(view.buffer), view)),
            bounds: if *activation == Some(UnaryOp::Relu) { RELU } else { *bounds },
            other_activation: activation.filter(|&op| op != UnaryOp::Relu),
        }
    }

    /// For `count` columns, at most a vector of them, from `column` on.
    #[inline(always)]
    pub(super) fn lanes<I: Isa>(&self, isa: I, column: usize, count: usize) -> Lanes<'_, I> {
        let mut rows = [None; 3];
        for (vector, row) in rows.iter_mut().zip([self.bias, self.scale, self.shift]) {
            if let Some(row) = row {
                // SAFETY: the slice has that many.
                *vector = Some(unsafe { load_first(isa, row[column..][..count].as_ptr(), count) });
            }
        }
        Lanes { isa, finish: self, rows, count }
    }

    /// Finishes a part of row number `row`, from `column` on.
    #[inline(always)]
    pub(super) fn row<I: Isa>(
        &self,
        isa: I,
        frame: &Frame,
        row: usize,
        column: usize,
        values: &mut [f32],
    ) {
        let addend = self.addend.map_or(0, |(_, starts)| position(starts, frame, row));
        self.up_to_bounds(values, column, addend + column);
        if let Some(op) = self.other_activation {
            math::apply_in_place(isa, op, values);
        }
    }

    /// `column` and `addend` are where the values' own start in those buffers.
    #[inline(always)]
    fn up_to_bounds(&self, values: &mut [f32], column: usize, addend: usize) {
        #[inline(always)]
        fn combine(
            values: &mut [f32],
            with: Option<&[f32]>,
            start: usize,
            op: impl Fn(f32, f32) -> f32,
        ) {
            let Some(with) = with else { return };
            let with = &with[start..][..values.len()];
            values.iter_mut().zip(with).for_each(|(value, &other)| *value = op(*value, other));
        }
        combine(values, self.bias, column, |a, b| a + b);
        combine(values, self.scale, column, |a, b| a * b);
        combine(values, self.shift, column, |a, b| a + b);
        combine(values, self.addend.map(|addend| addend.0), addend, |a, b| a + b);
        if let Some(low) = self.bounds[0] {
            values.iter_mut().for_each(|value| *value = if *value < low { low } else { *value });
        }
        if let Some(high) = self.bounds[1] {
            values.iter_mut().for_each(|value| *value = if *value > high { high } else { *value });
        }
    }
}

/// What [`Finish`] does to one vector of each row, short of its `other_activation`.
#[derive(Clone, Copy)]
pub(super) struct Lanes<'a, I: Isa> {
    isa: I,
    finish: &'a Finish<'a>,
    /// Bias, scale and shift.
    rows: [Option<I::Floats>; 3],
    count: usize,
}

impl<I: Isa> Lanes<'_, I> {
    /// `addend` is where the values' own start in that buffer.
    #[inline(always)]
    pub(super) fn apply(&self, mut values: I::Floats, addend: usize) -> I::Floats {
        if let Some(bias) = self.rows[0] {
            values += bias;
        }
        if let Some(scale) = self.rows[1] {
            values *= scale;
        }
        if let Some(shift) = self.rows[2] {
            values += shift;
        }
        if let Some((all, _)) = self.finish.addend {
            // SAFETY: the slice has that many.
            values +=
                unsafe { load_first(self.isa, all[addend..][..self.count].as_ptr(), self.count) };
        }
        if let Some(low) = self.finish.bounds[0] {
            values = math::at_least(self.isa, low, values);
        }
        if let Some(high) = self.finish.bounds[1] {
            values = math::at_most(self.isa, high, values);
        }
        values
    }
}
