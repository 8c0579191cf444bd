//! Applies an epilogue to a kernel's results while they are still in registers or in L1.
#![allow(unsafe_code)]

use super::frame::Frame;
use super::isa::Isa;
use super::math;
use super::simd::load_masked;
use super::strided::position;
use crate::compile::kernel::{Clamp, Epilogue, View};
use crate::graph::UnaryOp;

pub(super) const RELU: Clamp = [Some(0.0), None];

/// An [`Epilogue`] whose buffer ids have been resolved to slices.
#[derive(Clone, Copy, Default)]
pub(super) struct BoundEpilogue<'a> {
    pub(super) bias: Option<&'a [f32]>,
    pub(super) scale: Option<&'a [f32]>,
    pub(super) shift: Option<&'a [f32]>,
    pub(super) residual: Option<(&'a [f32], &'a View)>,
    pub(super) gates: bool,
    /// ReLU counts as a clamp. No other activation is small enough to inline into every tile.
    pub(super) clamp: Clamp,
    pub(super) other_activation: Option<UnaryOp>,
}

impl<'a> BoundEpilogue<'a> {
    #[inline(always)]
    pub(super) fn new(epilogue: &'a Epilogue, frame: &'a Frame) -> Self {
        let Epilogue { bias, scale, shift, residual, gates, activation, clamp } = epilogue;
        Self {
            bias: bias.map(|buffer| frame.buffer(buffer)),
            scale: scale.map(|buffer| frame.buffer(buffer)),
            shift: shift.map(|buffer| frame.buffer(buffer)),
            residual: residual.as_ref().map(|view| (frame.buffer(view.buffer), view)),
            gates: *gates,
            clamp: if *activation == Some(UnaryOp::Relu) { RELU } else { *clamp },
            other_activation: activation.filter(|&op| op != UnaryOp::Relu),
        }
    }

    /// Applies all but `other_activation` to consecutive vectors of `count` values each. They start
    /// at `column` in the per-column buffers, and at `residual` in the residual's.
    #[inline(always)]
    // Indexing by constants is what lets the compiler keep the array in registers.
    #[allow(clippy::needless_range_loop)]
    pub(super) fn apply_to_vectors<I: Isa, const VECTORS: usize>(
        &self,
        isa: I,
        values: &mut [I::Vector; VECTORS],
        [column, residual]: [usize; 2],
        count: usize,
    ) {
        macro_rules! combine {
            ($with:expr, $start:expr, |$a:ident, $b:ident| $result:expr) => {
                if let Some(with) = $with {
                    let with = with[$start..][..VECTORS * count].as_ptr();
                    for vector in 0..VECTORS {
                        // SAFETY: the slice has that many.
                        let $b = unsafe { load_masked(isa, with.add(vector * count), count) };
                        let $a = values[vector];
                        values[vector] = $result;
                    }
                }
            };
        }
        combine!(self.bias, column, |a, b| a + b);
        combine!(self.scale, column, |a, b| a * b);
        combine!(self.shift, column, |a, b| a + b);
        match self.residual {
            Some((all, _)) if self.gates => {
                combine!(Some(all), residual, |a, b| math::gated(isa, a, b))
            }
            Some((all, _)) => combine!(Some(all), residual, |a, b| a + b),
            None => {}
        }
        if let Some(low) = self.clamp[0] {
            for vector in 0..VECTORS {
                values[vector] = math::at_least(isa, low, values[vector]);
            }
        }
        if let Some(high) = self.clamp[1] {
            for vector in 0..VECTORS {
                values[vector] = math::at_most(isa, high, values[vector]);
            }
        }
    }

    /// Applies the whole epilogue to a part of row number `row`, from `column` on.
    #[inline(always)]
    pub(super) fn apply_to_row<I: Isa>(
        &self,
        isa: I,
        frame: &Frame,
        row: usize,
        column: usize,
        values: &mut [f32],
    ) {
        let residual = self.residual.map_or(0, |(_, starts)| position(starts, frame, row));
        self.apply_up_to_clamp(values, column, residual + column);
        if let Some(op) = self.other_activation {
            math::apply_in_place(isa, op, values);
        }
    }

    /// `column` and `residual` are as for [`apply_to_vectors`](Self::apply_to_vectors).
    #[inline(always)]
    fn apply_up_to_clamp(&self, values: &mut [f32], column: usize, residual: usize) {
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
        let other = self.residual.map(|residual| residual.0);
        match self.gates {
            true => combine(values, other, residual, |a, gate| if gate <= 0.0 { 0.0 } else { a }),
            false => combine(values, other, residual, |a, b| a + b),
        }
        if let Some(low) = self.clamp[0] {
            values.iter_mut().for_each(|value| *value = if *value < low { low } else { *value });
        }
        if let Some(high) = self.clamp[1] {
            values.iter_mut().for_each(|value| *value = if *value > high { high } else { *value });
        }
    }
}
