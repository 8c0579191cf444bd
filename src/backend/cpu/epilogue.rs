//! What a kernel does to its results while they are still in registers or the first-level cache.
#![allow(unsafe_code)]

use super::frame::Frame;
use super::isa::Isa;
use super::math;
use super::simd::load_first;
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

    /// All but the `other_activation` for neighbouring vectors of `count` values each. `column` and
    /// `addend` are where they start in those buffers.
    #[inline(always)]
    // Indexing by constants is what lets the compiler keep the array in registers.
    #[allow(clippy::needless_range_loop)]
    pub(super) fn vectors<I: Isa, const VECTORS: usize>(
        &self,
        isa: I,
        values: &mut [I::Floats; VECTORS],
        [column, addend]: [usize; 2],
        count: usize,
    ) {
        macro_rules! combine {
            ($with:expr, $start:expr, $op:tt) => {
                if let Some(with) = $with {
                    let with = with[$start..][..VECTORS * count].as_ptr();
                    for vector in 0..VECTORS {
                        // SAFETY: the slice has that many.
                        values[vector] $op unsafe { load_first(isa, with.add(vector * count), count) };
                    }
                }
            };
        }
        combine!(self.bias, column, +=);
        combine!(self.scale, column, *=);
        combine!(self.shift, column, +=);
        if let Some((all, _)) = self.addend {
            combine!(Some(all), addend, +=);
        }
        if let Some(low) = self.bounds[0] {
            for vector in 0..VECTORS {
                values[vector] = math::at_least(isa, low, values[vector]);
            }
        }
        if let Some(high) = self.bounds[1] {
            for vector in 0..VECTORS {
                values[vector] = math::at_most(isa, high, values[vector]);
            }
        }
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
