//! Attention over a block of keys at a time, with a running softmax, so that the scores never
//! leave the cache and a run's memory does not grow with the square of its length.
#![allow(unsafe_code)]

use super::frame::Frame;
use super::isa::Isa;
use super::math;
use super::matmul::macrokernel::{Block, DENSE, Row, TILE_ROWS, Upcoming};
use super::matmul::operands::Panels;
use super::matmul::pack::Source;
use super::rowwise::{dot, exponentiate, largest, scale};
use super::strided::position;
use super::threads::{Crew, Scratch, SharedOutput, carve};
use crate::compile::Layout;
use crate::compile::kernel::{Attention, Matrices, WIDEST_HEAD};
use fearless_simd::{Select, SimdBase};
use std::ops::Range;

/// The most in a block.
const KEYS: usize = 16 * TILE_ROWS;
/// Fewer queries, as in decoding, would leave most lanes idle, and are taken one by one.
const FEWEST_TOGETHER: usize = 4;

pub(super) fn cost(attention: &Attention, layout: &Layout) -> usize {
    let Attention { batch, queries, keys, .. } = attention;
    let per_score = 2 * layout.size(keys.width) + 16;
    let counts = [
        layout.size(*batch),
        layout.size(queries.rows.length).max(4),
        layout.size(keys.rows.length),
    ];
    counts.into_iter().fold(per_score, usize::saturating_mul)
}

#[inline(never)]
pub(super) fn run<I: Isa>(
    isa: I,
    attention: &Attention,
    frame: &Frame,
    output: &mut [u8],
    crew: &mut Crew,
) {
    let (batch, count) = (frame.size(attention.batch), frame.size(attention.queries.rows.length));
    let (blocks, output) =
        (count.div_ceil(I::PANEL), SharedOutput::new(bytemuck::cast_slice_mut(output)));
    crew.each(cost(attention, frame), batch * blocks, |task, scratch| {
        let (index, block) = (task / blocks, task % blocks);
        let matrix = |matrices: &Matrices| Matrix::new(matrices, frame, index);
        let head = Head {
            attention,
            queries: matrix(&attention.queries),
            keys: matrix(&attention.keys),
            values: matrix(&attention.values),
            mask: attention.mask.as_ref().map(matrix),
            output: &output,
            output_start: position(&attention.output.starts, frame, index),
            output_stride: frame.size(attention.output.rows.stride),
        };
        let rows = block * I::PANEL..count.min((block + 1) * I::PANEL);
        isa.enter(
            #[inline(always)]
            // SAFETY: no other task has these rows of this matrix.
            || unsafe {
                match count < FEWEST_TOGETHER {
                    true => rows.for_each(
                        #[inline(always)]
                        |row| head.attend_alone(isa, row, scratch),
                    ),
                    false => head.attend_together(isa, rows, scratch),
                }
            },
        );
    });
}

#[derive(Clone, Copy)]
struct Matrix<'a> {
    elements: &'a [f32],
    start: usize,
    stride: isize,
    rows: usize,
    width: usize,
}

impl<'a> Matrix<'a> {
    fn new(matrices: &Matrices, frame: &'a Frame, index: usize) -> Self {
        Self {
            elements: frame.buffer(matrices.starts.buffer),
            start: position(&matrices.starts, frame, index),
            stride: frame.signed(matrices.rows.stride),
            rows: frame.size(matrices.rows.length),
            width: frame.size(matrices.width),
        }
    }

    #[inline(always)]
    fn place(&self, row: usize) -> usize {
        self.start.wrapping_add_signed(row as isize * self.stride)
    }

    #[inline(always)]
    fn row(&self, row: usize) -> &'a [f32] {
        &self.elements[self.place(row)..][..self.width]
    }

    /// Packs a part of at most a panel's worth of rows, each into a lane.
    fn pack<I: Isa>(&self, isa: I, rows: &Range<usize>, part: &Range<usize>, panel: &mut [f32]) {
        let (elements, start, k) = (self.elements, self.place(rows.start) + part.start, part.len());
        let (column_stride, rows, columns) = (self.stride, 0..k, 0..rows.len());
        Source { elements, start, row_stride: 1, column_stride, rows, columns, k, taps: 1 }
            .pack(isa, panel);
    }
}

struct Head<'a> {
    attention: &'a Attention,
    queries: Matrix<'a>,
    keys: Matrix<'a>,
    values: Matrix<'a>,
    mask: Option<Matrix<'a>>,
    output: &'a SharedOutput<'a, f32>,
    output_start: usize,
    output_stride: usize,
}

impl<'a> Head<'a> {
    /// # Safety
    /// Nothing else touches this row of the output.
    #[inline(always)]
    unsafe fn output_row(&self, row: usize) -> &'a mut [f32] {
        // SAFETY: passed on from the caller.
        unsafe { self.output.part(self.output_start + row * self.output_stride, self.values.width) }
    }

    /// The factor that ends a query's sums, given that of its weights. Without one they are zeros.
    #[inline(always)]
    fn last_factor(&self, sum: f32) -> Option<f32> {
        let is_void = self.attention.zeroes_nan && (sum == 0.0 || sum.is_nan());
        (self.keys.rows > 0 && !is_void).then(|| sum.recip())
    }

    /// # Safety
    /// Nothing else touches this row of the output.
    #[inline(always)]
    unsafe fn attend_alone<I: Isa>(&self, isa: I, row: usize, scratch: &mut Scratch) {
        let scores: &mut [f32] = carve(&mut scratch.as_flattened_mut(), KEYS);
        // SAFETY: passed on from the caller.
        let (query, output) = (self.queries.row(row), unsafe { self.output_row(row) });
        // The largest score so far, and the sum of the weights relative to that.
        let (mut peak, mut sum) = (f32::NEG_INFINITY, 0.0);
        output.fill(0.0);
        for first in (0..self.keys.rows).step_by(KEYS) {
            let scores = &mut scores[..KEYS.min(self.keys.rows - first)];
            for (key, score) in (first..).zip(&mut *scores) {
                *score = dot(query, self.keys.row(key)) * self.attention.scale;
            }
            if let Some(mask) = self.mask {
                scores.iter_mut().zip(&mask.row(row)[first..]).for_each(|(to, mask)| *to += mask);
            }
            let highest = largest(scores);
            if highest > peak {
                let factor = libm::expf(peak - highest);
                scale(output, factor);
                (peak, sum) = (highest, sum * factor);
            }
            // While all keys are masked their weights are 0, since later ones may not be.
            let shift = if peak == f32::NEG_INFINITY { 0.0 } else { peak };
            scores.iter_mut().for_each(|score| *score -= shift);
            sum += exponentiate(isa, scores);
            for (key, &weight) in (first..).zip(&*scores) {
                output.iter_mut().zip(self.values.row(key)).for_each(|(to, x)| *to += weight * x);
            }
        }
        match self.last_factor(sum) {
            Some(factor) => scale(output, factor),
            None => output.fill(0.0),
        }
    }

    /// Each query has a lane. So keys and values are read where they lie, the scores come out as
    /// the next product needs them, and the softmax has no sum across lanes.
    ///
    /// # Safety
    /// Nothing else touches these rows of the output, which are at most a panel's worth.
    #[inline(always)]
    unsafe fn attend_together<I: Isa>(&self, isa: I, rows: Range<usize>, scratch: &mut Scratch) {
        let (Self { keys, values, .. }, mut scratch) = (self, scratch.as_flattened_mut());
        let [queries, sums, scores, mask] = [keys.width, values.width, KEYS, KEYS]
            .map(|length| carve::<f32>(&mut scratch, length * I::PANEL));
        let starts: &mut [Row] = carve(&mut scratch, KEYS.max(WIDEST_HEAD));
        let lanes = rows.len().next_multiple_of(I::LANES);
        // For each vector of queries, as in `attend_alone`.
        let mut running = [[isa.splat(f32::NEG_INFINITY), isa.splat(0.0)]; 2];
        self.queries.pack(isa, &rows, &(0..keys.width), queries);
        sums.fill(0.0);

        let blocks = keys.rows.div_ceil(KEYS);
        for block in 0..blocks {
            let part = keys.rows * block / blocks..keys.rows * (block + 1) / blocks;
            // They panic unless the first and the last row lie in their buffers.
            let _ = [part.start, part.end - 1].map(|key| (keys.row(key), values.row(key)));
            let scores = &mut scores[..part.len() * I::PANEL];
            let by_key = Factor { matrix: keys, first: part.start, is_transposed: false };
            // SAFETY: the rows were checked.
            unsafe { by_key.multiply(isa, (queries, lanes), starts, scores) };
            if let Some(own) = self.mask {
                own.pack(isa, &rows, &part, mask);
            }
            for (lane, running) in (0..lanes).step_by(I::LANES).zip(&mut running) {
                let mask = self.mask.map(|_| &mask[lane..]);
                self.weigh(isa, &mut scores[lane..], mask, running, &mut sums[lane..]);
            }
            let by_column = Factor { matrix: values, first: part.start, is_transposed: true };
            // SAFETY: the rows were checked.
            unsafe { by_column.multiply(isa, (scores, lanes), starts, sums) };
        }
        for (lane, row) in rows.enumerate() {
            let factor = self.last_factor(running[lane / I::LANES][1].as_slice()[lane % I::LANES]);
            // SAFETY: passed on from the caller.
            let output = unsafe { self.output_row(row) };
            for (to, sums) in output.iter_mut().zip(sums.chunks_exact(I::PANEL)) {
                *to = factor.map_or(0.0, |factor| sums[lane] * factor);
            }
        }
    }

    /// Turns a vector of each key's scores into weights, and brings the sums to their scale.
    #[inline(always)]
    fn weigh<I: Isa>(
        &self,
        isa: I,
        scores: &mut [f32],
        mask: Option<&[f32]>,
        [peak, sum]: &mut [I::Floats; 2],
        sums: &mut [f32],
    ) {
        let (former, scale) = (*peak, isa.splat(self.attention.scale));
        for (key, row) in scores.chunks_mut(I::PANEL).enumerate() {
            let mut score = isa.load(row) * scale;
            if let Some(mask) = mask {
                score += isa.load(&mask[key * I::PANEL..]);
            }
            *peak = score.simd_gt(*peak).select(score, *peak);
            score.store_slice(&mut row[..I::LANES]);
        }
        let shift = peak.simd_eq(isa.splat(f32::NEG_INFINITY)).select(isa.splat(0.0), *peak);
        let factor = math::exp(isa, former - shift);
        *sum *= factor;
        for row in scores.chunks_mut(I::PANEL) {
            let weight = math::exp(isa, isa.load(row) - shift);
            *sum += weight;
            weight.store_slice(&mut row[..I::LANES]);
        }
        for row in sums.chunks_mut(I::PANEL) {
            (isa.load(row) * factor).store_slice(&mut row[..I::LANES]);
        }
    }
}

/// The rows of a matrix from `first` on, as the left operand of a product.
struct Factor<'a> {
    matrix: &'a Matrix<'a>,
    first: usize,
    /// If so, the product is also added to what its output holds.
    is_transposed: bool,
}

impl Factor<'_> {
    /// `right` and `output` are one panel each, of which so many lanes count.
    ///
    /// # Safety
    /// The matrix has as many rows and columns as those two call for.
    unsafe fn multiply<I: Isa>(
        &self,
        isa: I,
        (right, lanes): (&[f32], usize),
        starts: &mut [Row],
        output: &mut [f32],
    ) {
        let Self { matrix, first, is_transposed } = *self;
        let step = if is_transposed { 1 } else { matrix.stride };
        let rows = &mut starts[..output.len() / I::PANEL];
        for (index, row) in rows.iter_mut().enumerate() {
            let start = matrix.place(first).wrapping_add_signed(index as isize * step);
            *row = [start, index * I::PANEL, 0];
        }
        let by_row = [matrix.stride; KEYS];
        let strides = if is_transposed { &by_row[..] } else { &DENSE };
        let block = Block {
            a: matrix.elements.as_ptr(),
            rows,
            strides: &strides[..right.len() / I::PANEL],
            b: Panels { start: right.as_ptr(), stride: 0 },
            pitch: I::PANEL as isize,
            upcoming: Upcoming::NOTHING,
            is_output_cold: false,
            output: output.as_mut_ptr(),
            columns: 0..lanes,
            resumes: is_transposed,
            finish: None,
        };
        // SAFETY: passed on from the caller.
        unsafe { block.run(isa) };
    }
}
