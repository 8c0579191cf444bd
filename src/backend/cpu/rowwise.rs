//! Row-wise softmax and normalisation. A row stays in the cache between their passes.

use super::epilogue::BoundEpilogue;
use super::frame::Frame;
use super::isa::Isa;
use super::math;
use super::simd::{load_padded, store_first};
use super::threads::Team;
use super::vector::{Mask, Vector};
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
    let count = x.len() as f32;
    match function {
        Composite::Softmax => {
            let max = isa.splat(max_of(isa, x));
            transform(
                isa,
                x,
                y,
                #[inline(always)]
                |x| math::exp(isa, x - max),
            );
            let factor = sum_of(isa, y).recip();
            scale(isa, y, factor);
        }
        Composite::LogSoftmax => {
            let (max, zero, one) = (isa.splat(max_of(isa, x)), isa.splat(0.0), isa.splat(1.0));
            transform(
                isa,
                x,
                y,
                #[inline(always)]
                |x| math::exp(isa, x - max),
            );
            // Leaving the largest term out keeps the others' digits, however small their sum is.
            let ones = sum_with(
                isa,
                y,
                0.0,
                #[inline(always)]
                |sum, y| sum + y.simd_eq(one).select(one, zero),
            );
            let rest = sum_with(
                isa,
                y,
                0.0,
                #[inline(always)]
                |sum, y| sum + y.simd_eq(one).select(zero, y),
            );
            let log = isa.splat(libm::log1pf(rest + (ones - 1.0)));
            transform(
                isa,
                x,
                y,
                #[inline(always)]
                |x| (x - max) - log,
            );
        }
        Composite::Normalize { epsilon } => {
            let mean = sum_of(isa, x) / count;
            let shift = isa.splat(mean);
            let squares = sum_with(
                isa,
                x,
                mean,
                #[inline(always)]
                |sum, x| (x - shift).mul_add(x - shift, sum),
            );
            let factor = isa.splat((squares / count + epsilon.get()).sqrt().recip());
            transform(
                isa,
                x,
                y,
                #[inline(always)]
                |x| (x - shift) * factor,
            );
        }
        Composite::RmsNormalize { epsilon } => {
            let squares = sum_with(
                isa,
                x,
                0.0,
                #[inline(always)]
                |sum, x| x.mul_add(x, sum),
            );
            let factor = isa.splat((squares / count + epsilon.get()).sqrt().recip());
            transform(
                isa,
                x,
                y,
                #[inline(always)]
                |x| x * factor,
            );
        }
    }
}

#[inline(always)]
fn transform<I: Isa>(isa: I, x: &[f32], y: &mut [f32], function: impl Fn(I::Vector) -> I::Vector) {
    for (from, to) in x.chunks_exact(I::LANES).zip(y.chunks_exact_mut(I::LANES)) {
        function(isa.load(from)).store_slice(to);
    }
    let whole = x.len() - x.len() % I::LANES;
    if whole < x.len() {
        store_first(isa, function(load_padded(isa, &x[whole..], 0.0)), &mut y[whole..]);
    }
}

/// Folds the values into four vectors, which hides the latency and keeps rounding errors low. `fill`
/// must leave a total as it is.
#[inline(always)]
fn fold<I: Isa>(
    isa: I,
    values: &[f32],
    [start, fill]: [f32; 2],
    step: impl Fn(I::Vector, I::Vector) -> I::Vector,
) -> [I::Vector; 4] {
    let (mut totals, mut quads) = ([isa.splat(start); 4], values.chunks_exact(4 * I::LANES));
    for quad in &mut quads {
        for (index, total) in totals.iter_mut().enumerate() {
            *total = step(*total, isa.load(&quad[index * I::LANES..]));
        }
    }
    for lanes in quads.remainder().chunks(I::LANES) {
        totals[0] = step(totals[0], load_padded(isa, lanes, fill));
    }
    totals
}

#[inline(always)]
fn sum_with<I: Isa>(
    isa: I,
    values: &[f32],
    fill: f32,
    step: impl Fn(I::Vector, I::Vector) -> I::Vector,
) -> f32 {
    let [a, b, c, d] = fold(isa, values, [0.0, fill], step);
    ((a + b) + (c + d)).reduce_sum()
}

#[inline(always)]
fn sum_of<I: Isa>(isa: I, values: &[f32]) -> f32 {
    sum_with(
        isa,
        values,
        0.0,
        #[inline(always)]
        |sum, x| sum + x,
    )
}

/// Ignores NaN, which reaches the sum of a softmax anyway.
#[inline(always)]
pub(super) fn max_of<I: Isa>(isa: I, values: &[f32]) -> f32 {
    let [a, b, c, d] = fold(
        isa,
        values,
        [f32::NEG_INFINITY; 2],
        #[inline(always)]
        |max, x| math::max_of_numbers::<I>(max, x),
    );
    a.max(b).max(c.max(d)).reduce_max()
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
    sum_of(isa, values)
}

#[inline(always)]
pub(super) fn scale<I: Isa>(isa: I, values: &mut [f32], factor: f32) {
    math::map_vectors(
        isa,
        values,
        #[inline(always)]
        |x| x * isa.splat(factor),
    );
}

#[inline(always)]
pub(super) fn dot<I: Isa>(isa: I, a: &[f32], b: &[f32]) -> f32 {
    let (mut sum, whole) = (isa.splat(0.0), a.len() - a.len() % I::LANES);
    for (a, b) in a.chunks_exact(I::LANES).zip(b.chunks_exact(I::LANES)) {
        sum = isa.load(a).mul_add(isa.load(b), sum);
    }
    if whole < a.len() {
        sum = load_padded(isa, &a[whole..], 0.0).mul_add(load_padded(isa, &b[whole..], 0.0), sum);
    }
    sum.reduce_sum()
}
