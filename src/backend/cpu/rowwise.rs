//! Row-wise softmax and normalisation. A row stays in the cache between their passes.

use super::epilogue::BoundEpilogue;
use super::frame::Frame;
use super::isa::Isa;
use super::math;
use super::reduce::fold_slice;
use super::threads::Team;
use crate::compile::Layout;
use crate::compile::kernel::RowWise;
use crate::graph::Composite;

pub(super) fn cost(op: &RowWise, layout: &Layout) -> usize {
    layout.size(op.count).saturating_mul(layout.size(op.length)).saturating_mul(16)
}

#[inline(never)]
pub(super) fn run<I: Isa>(isa: I, op: &RowWise, frame: &Frame, output: &mut [u8], team: &mut Team) {
    let (count, length) = (frame.size(op.count), frame.size(op.length));
    if count * length == 0 {
        return;
    }
    let (input, epilogue): (&[f32], _) =
        (frame.elements(&op.input), BoundEpilogue::new(&op.epilogue, frame));
    let output = &mut bytemuck::cast_slice_mut(output)[..count * length];
    team.for_each_chunk(cost(op, frame), output, length, |first, part, _| {
        isa.vectorize(
            #[inline(always)]
            || {
                for (y, row) in part.chunks_exact_mut(length).zip(first / length..) {
                    apply_to_row(isa, op.function, &input[row * length..][..length], y);
                    epilogue.apply_to_row(isa, frame, row, 0, y);
                }
            },
        );
    });
}

#[inline(always)]
fn apply_to_row<I: Isa>(isa: I, function: Composite, x: &[f32], y: &mut [f32]) {
    let subtract =
        |y: &mut [f32], shift: f32| y.iter_mut().zip(x).for_each(|(y, x)| *y = x - shift);
    match function {
        Composite::Softmax => {
            subtract(y, max_of(x));
            let sum = exponentiate(isa, y);
            scale(y, sum.recip());
        }
        Composite::LogSoftmax => {
            let max = max_of(x);
            subtract(y, max);
            math::map_vectors(
                isa,
                y,
                #[inline(always)]
                |x| math::exp(isa, x),
            );
            let ones = y.iter().filter(|&&term| term == 1.0).count() as f32;
            y.iter_mut().for_each(|term| *term = if *term == 1.0 { 0.0 } else { *term });
            let log = libm::log1pf(fold_slice(y, 0.0, &|a, b| a + b) + (ones - 1.0));
            y.iter_mut().zip(x).for_each(|(y, x)| *y = (x - max) - log);
        }
        Composite::Normalize { epsilon } => {
            let count = x.len() as f32;
            subtract(y, fold_slice(x, 0.0, &|a, b| a + b) / count);
            scale(y, (dot(y, y) / count + epsilon.get()).sqrt().recip());
        }
        Composite::RmsNormalize { epsilon } => {
            let factor = (dot(x, x) / x.len() as f32 + epsilon.get()).sqrt().recip();
            y.iter_mut().zip(x).for_each(|(y, x)| *y = x * factor);
        }
    }
}

/// Ignores NaN, which reaches the sum of a softmax anyway.
#[inline(always)]
pub(super) fn max_of(values: &[f32]) -> f32 {
    fold_slice(values, f32::NEG_INFINITY, &|a, b| if b > a { b } else { a })
}

/// Replaces the values by their exponentials, and gives the sum of those.
#[inline(always)]
pub(super) fn exponentiate<I: Isa>(isa: I, values: &mut [f32]) -> f32 {
    math::map_vectors(
        isa,
        values,
        #[inline(always)]
        |x| math::exp(isa, x),
    );
    fold_slice(values, 0.0, &|a, b| a + b)
}

#[inline(always)]
pub(super) fn scale(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}

#[inline(always)]
pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    const TOTALS: usize = 16;
    let ((a_rows, a_rest), (b_rows, b_rest)) = (a.as_chunks::<TOTALS>(), b.as_chunks::<TOTALS>());
    let mut totals = [0.0; TOTALS];
    for (a, b) in a_rows.iter().zip(b_rows) {
        (0..TOTALS).for_each(|lane| totals[lane] += a[lane] * b[lane]);
    }
    for level in (0..TOTALS.ilog2()).rev() {
        (0..1 << level).for_each(|lane| totals[lane] += totals[lane + (1 << level)]);
    }
    a_rest.iter().zip(b_rest).fold(totals[0], |sum, (a, b)| sum + a * b)
}
