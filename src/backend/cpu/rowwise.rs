//! Softmax and normalisation, each in one visit to a line.

use super::epilogue::Finish;
use super::frame::Frame;
use super::isa::Isa;
use super::math;
use super::reduce::fold_line;
use super::threads::Crew;
use crate::compile::Layout;
use crate::compile::kernel::Lines;
use crate::graph::Composite;

pub(super) fn cost(lines: &Lines, layout: &Layout) -> usize {
    layout.size(lines.count).saturating_mul(layout.size(lines.length)).saturating_mul(16)
}

#[inline(never)]
pub(super) fn run<I: Isa>(
    isa: I,
    lines: &Lines,
    frame: &Frame,
    output: &mut [u8],
    crew: &mut Crew,
) {
    let (count, length) = (frame.size(lines.count), frame.size(lines.length));
    if count * length == 0 {
        return;
    }
    let (input, finish): (&[f32], _) =
        (frame.elements(&lines.input), Finish::new(&lines.epilogue, frame));
    let output = &mut bytemuck::cast_slice_mut(output)[..count * length];
    crew.each_part(cost(lines, frame), output, length, |first, part, _| {
        isa.enter(
            #[inline(always)]
            || {
                for (y, row) in part.chunks_exact_mut(length).zip(first / length..) {
                    line(isa, lines.function, &input[row * length..][..length], y);
                    finish.row(isa, frame, row, 0, y);
                }
            },
        );
    });
}

#[inline(always)]
fn line<I: Isa>(isa: I, function: Composite, x: &[f32], y: &mut [f32]) {
    let subtract =
        |y: &mut [f32], shift: f32| y.iter_mut().zip(x).for_each(|(y, x)| *y = x - shift);
    match function {
        Composite::Softmax => {
            subtract(y, largest(x));
            let sum = exponentiate(isa, y);
            scale(y, sum.recip());
        }
        Composite::LogSoftmax => {
            let largest = largest(x);
            subtract(y, largest);
            math::each_vector(
                isa,
                y,
                #[inline(always)]
                |x| math::exp(isa, x),
            );
            let ones = y.iter().filter(|&&term| term == 1.0).count() as f32;
            y.iter_mut().for_each(|term| *term = if *term == 1.0 { 0.0 } else { *term });
            let log = libm::log1pf(fold_line(y, 0.0, &|a, b| a + b) + (ones - 1.0));
            y.iter_mut().zip(x).for_each(|(y, x)| *y = (x - largest) - log);
        }
        Composite::Normalize { epsilon } => {
            let count = x.len() as f32;
            subtract(y, fold_line(x, 0.0, &|a, b| a + b) / count);
            scale(y, (dot(y, y) / count + epsilon.get()).sqrt().recip());
        }
    }
}

/// Passes over NaN, which reaches the sum of a softmax anyway.
#[inline(always)]
pub(super) fn largest(values: &[f32]) -> f32 {
    fold_line(values, f32::NEG_INFINITY, &|a, b| if b > a { b } else { a })
}

/// Replaces the values by their exponentials, and gives the sum of those.
#[inline(always)]
pub(super) fn exponentiate<I: Isa>(isa: I, values: &mut [f32]) -> f32 {
    math::each_vector(
        isa,
        values,
        #[inline(always)]
        |x| math::exp(isa, x),
    );
    fold_line(values, 0.0, &|a, b| a + b)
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
