//! Attention over a block of keys at a time with an online softmax, as in FlashAttention. The
//! scores never leave the cache, and memory does not grow with the square of the sequence length.
#![allow(unsafe_code)]

use super::frame::Frame;
use super::isa::Isa;
use super::math;
use super::matmul::macrokernel::{MR, MacroKernel, NextPanels, RowOffsets, UNIT_STRIDES};
use super::matmul::pack::MatrixBlock;
use super::matmul::panels::Panels;
use super::matmul::transpose::transpose_square;
use super::rowwise::{dot, exponentiate, max_of, scale};
use super::simd::{CACHE_LINE, store_first};
use super::strided::position;
use super::threads::{Scratch, SharedOutput, Team, bump};
use super::vector::{Mask, Vector};
use crate::compile::Layout;
use crate::compile::kernel::{Attention, MAX_HEAD_DIM, Matrices};
use std::ops::Range;

const KEY_BLOCK: usize = 16 * MR;
/// Fewer queries, as in decoding, would leave most lanes idle, so they are taken one by one.
const MIN_TILED_QUERIES: usize = 4;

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
    team: &mut Team,
) {
    let (batch, count) = (frame.size(attention.batch), frame.size(attention.queries.rows.length));
    let (blocks, output) =
        (count.div_ceil(I::PANEL), SharedOutput::new(bytemuck::cast_slice_mut(output)));
    team.for_each(cost(attention, frame), batch * blocks, |task, scratch| {
        let (index, block) = (task / blocks, task % blocks);
        let matrix = |matrices: &Matrices| Matrix::new(matrices, frame, index);
        let head = AttentionHead {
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
        isa.vectorize(
            #[inline(always)]
            // SAFETY: no other task has these rows of this matrix.
            || unsafe {
                match count < MIN_TILED_QUERIES {
                    true => rows.for_each(
                        #[inline(always)]
                        |row| head.attend_one(isa, row, scratch),
                    ),
                    false => head.attend_tile(isa, rows, scratch),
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
    fn row_start(&self, row: usize) -> usize {
        self.start.wrapping_add_signed(row as isize * self.stride)
    }

    #[inline(always)]
    fn row(&self, row: usize) -> &'a [f32] {
        &self.elements[self.row_start(row)..][..self.width]
    }

    /// Packs some columns of at most a panel's width of rows, each row into a lane.
    fn pack<I: Isa>(&self, isa: I, rows: &Range<usize>, part: &Range<usize>, panel: &mut [f32]) {
        let (elements, start, k) =
            (self.elements, self.row_start(rows.start) + part.start, part.len());
        let (column_stride, rows, columns) = (self.stride, 0..k, 0..rows.len());
        MatrixBlock { elements, start, row_stride: 1, column_stride, rows, columns, k, taps: 1 }
            .pack(isa, panel);
    }
}

struct AttentionHead<'a> {
    attention: &'a Attention,
    queries: Matrix<'a>,
    keys: Matrix<'a>,
    values: Matrix<'a>,
    mask: Option<Matrix<'a>>,
    output: &'a SharedOutput<'a, f32>,
    output_start: usize,
    output_stride: usize,
}

impl<'a> AttentionHead<'a> {
    /// # Safety
    /// Nothing else touches this row of the output.
    #[inline(always)]
    unsafe fn output_row(&self, row: usize) -> &'a mut [f32] {
        // SAFETY: passed on from the caller.
        unsafe { self.output.part(self.output_start + row * self.output_stride, self.values.width) }
    }

    /// The factor that normalises a query's output, or `None` if that output is all zeros.
    #[inline(always)]
    fn normaliser(&self, sum: f32) -> Option<f32> {
        let is_void = self.attention.zeroes_nan && (sum == 0.0 || sum.is_nan());
        (self.keys.rows > 0 && !is_void).then(|| sum.recip())
    }

    /// # Safety
    /// Nothing else touches this row of the output.
    #[inline(always)]
    unsafe fn attend_one<I: Isa>(&self, isa: I, row: usize, scratch: &mut Scratch) {
        let scores: &mut [f32] = bump(&mut scratch.as_flattened_mut(), KEY_BLOCK);
        // SAFETY: passed on from the caller.
        let (query, output) = (self.queries.row(row), unsafe { self.output_row(row) });
        // The largest score so far, and the sum of the weights relative to that.
        let (mut max, mut sum) = (f32::NEG_INFINITY, 0.0);
        output.fill(0.0);
        for first in (0..self.keys.rows).step_by(KEY_BLOCK) {
            let scores = &mut scores[..KEY_BLOCK.min(self.keys.rows - first)];
            for (key, score) in (first..).zip(&mut *scores) {
                *score = dot(isa, query, self.keys.row(key)) * self.attention.scale;
            }
            if let Some(mask) = self.mask {
                scores.iter_mut().zip(&mask.row(row)[first..]).for_each(|(to, mask)| *to += mask);
            }
            let highest = max_of(isa, scores);
            if highest > max {
                let factor = libm::expf(max - highest);
                scale(isa, output, factor);
                (max, sum) = (highest, sum * factor);
            }
            // While all keys are masked their weights are 0, since later ones may not be.
            let shift = if max == f32::NEG_INFINITY { 0.0 } else { max };
            scores.iter_mut().for_each(|score| *score -= shift);
            sum += exponentiate(isa, scores);
            for (key, &weight) in (first..).zip(&*scores) {
                output.iter_mut().zip(self.values.row(key)).for_each(|(to, x)| *to += weight * x);
            }
        }
        match self.normaliser(sum) {
            Some(factor) => scale(isa, output, factor),
            None => output.fill(0.0),
        }
    }

    /// Gives each query a lane. So keys and values are read in place, the scores come out in the
    /// layout that the second product needs, and the softmax has no horizontal sum.
    ///
    /// # Safety
    /// Nothing else touches these rows of the output, which are at most a panel's worth.
    #[inline(always)]
    unsafe fn attend_tile<I: Isa>(&self, isa: I, rows: Range<usize>, scratch: &mut Scratch) {
        let (Self { keys, values, .. }, mut scratch) = (self, scratch.as_flattened_mut());
        let [queries, sums, scores, mask] = [keys.width, values.width, KEY_BLOCK, KEY_BLOCK]
            .map(|length| bump::<f32>(&mut scratch, length * I::PANEL));
        let starts: &mut [RowOffsets] = bump(&mut scratch, KEY_BLOCK.max(MAX_HEAD_DIM));
        let lanes = rows.len().next_multiple_of(I::LANES);
        // The running maximum and sum for each vector of queries, as in `attend_one`.
        let mut running = [[isa.splat(f32::NEG_INFINITY), isa.splat(0.0)]; 2];
        self.queries.pack(isa, &rows, &(0..keys.width), queries);
        sums.fill(0.0);

        let blocks = keys.rows.div_ceil(KEY_BLOCK);
        for block in 0..blocks {
            let part = keys.rows * block / blocks..keys.rows * (block + 1) / blocks;
            // These calls panic unless the first and the last row lie in their buffers.
            let _ = [part.start, part.end - 1].map(|key| (keys.row(key), values.row(key)));
            let scores = &mut scores[..part.len() * I::PANEL];
            let by_key = LeftOperand { matrix: keys, first: part.start, is_transposed: false };
            // SAFETY: the rows were checked.
            unsafe { by_key.multiply(isa, (queries, lanes), starts, scores) };
            if let Some(own) = self.mask {
                own.pack(isa, &rows, &part, mask);
            }
            for (lane, running) in (0..lanes).step_by(I::LANES).zip(&mut running) {
                let mask = self.mask.map(|_| &mask[lane..]);
                self.update_softmax(isa, &mut scores[lane..], mask, running, &mut sums[lane..]);
            }
            let by_column = LeftOperand { matrix: values, first: part.start, is_transposed: true };
            // SAFETY: the rows were checked.
            unsafe { by_column.multiply(isa, (scores, lanes), starts, sums) };
        }
        for (lane, [_, sum]) in (0..lanes).step_by(I::LANES).zip(running) {
            let rows = rows.start + lane..rows.end.min(rows.start + lane + I::LANES);
            // SAFETY: passed on from the caller.
            unsafe { self.store_rows(isa, rows, &sums[lane..], sum) };
        }
    }

    /// Normalises and stores the rows of a vector of queries. `sums` has a panel's row for each column.
    ///
    /// # Safety
    /// Nothing else touches these rows of the output.
    #[inline(always)]
    // Indexing by constants is what lets the compiler keep the array in registers.
    #[allow(clippy::needless_range_loop)]
    unsafe fn store_rows<I: Isa>(&self, isa: I, rows: Range<usize>, sums: &[f32], sum: I::Vector) {
        let (width, zero) = (self.values.width, isa.splat(0.0));
        let (factor, is_void) = (isa.splat(1.0) / sum, sum.simd_eq(zero) | sum.simd_ne(sum));
        let may_be_void = self.attention.zeroes_nan || self.keys.rows == 0;
        for first in (0..width).step_by(I::LANES) {
            let (mut square, count) = ([zero; CACHE_LINE], I::LANES.min(width - first));
            for column in 0..I::LANES {
                let value = isa.load(&sums[(first + column.min(count - 1)) * I::PANEL..]) * factor;
                square[column] = if may_be_void { is_void.select(zero, value) } else { value };
            }
            transpose_square::<I>(&mut square);
            for lane in 0..I::LANES {
                if lane < rows.len() {
                    // SAFETY: passed on from the caller.
                    let output = unsafe { self.output_row(rows.start + lane) };
                    store_first(isa, square[lane], &mut output[first..][..count]);
                }
            }
        }
    }

    /// Turns a vector of each key's scores into weights, and rescales the sums to the new maximum.
    #[inline(always)]
    fn update_softmax<I: Isa>(
        &self,
        isa: I,
        scores: &mut [f32],
        mask: Option<&[f32]>,
        [max, sum]: &mut [I::Vector; 2],
        sums: &mut [f32],
    ) {
        let (former, scale) = (*max, isa.splat(self.attention.scale));
        for (key, row) in scores.chunks_mut(I::PANEL).enumerate() {
            let mut score = isa.load(row) * scale;
            if let Some(mask) = mask {
                score += isa.load(&mask[key * I::PANEL..]);
            }
            *max = math::max_of_numbers::<I>(*max, score);
            score.store_slice(&mut row[..I::LANES]);
        }
        let shift = max.simd_eq(isa.splat(f32::NEG_INFINITY)).select(isa.splat(0.0), *max);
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

/// The rows of a matrix from `first` on, as operand A of a product.
struct LeftOperand<'a> {
    matrix: &'a Matrix<'a>,
    first: usize,
    /// A transposed product also accumulates into its output.
    is_transposed: bool,
}

impl LeftOperand<'_> {
    /// `b` and `output` are one panel each, of which the first `lanes` columns count.
    ///
    /// # Safety
    /// The matrix has as many rows and columns as those two call for.
    unsafe fn multiply<I: Isa>(
        &self,
        isa: I,
        (b, lanes): (&[f32], usize),
        starts: &mut [RowOffsets],
        output: &mut [f32],
    ) {
        let Self { matrix, first, is_transposed } = *self;
        let step = if is_transposed { 1 } else { matrix.stride };
        let rows = &mut starts[..output.len() / I::PANEL];
        for (index, row) in rows.iter_mut().enumerate() {
            let start = matrix.row_start(first).wrapping_add_signed(index as isize * step);
            *row = [start, index * I::PANEL, 0];
        }
        let by_row = [matrix.stride; KEY_BLOCK];
        let strides = if is_transposed { &by_row[..] } else { &UNIT_STRIDES };
        let block = MacroKernel {
            a: matrix.elements.as_ptr(),
            rows,
            strides: &strides[..b.len() / I::PANEL],
            b: Panels { start: b.as_ptr(), stride: 0 },
            ldb: I::PANEL as isize,
            next_panels: NextPanels::NONE,
            is_output_cold: false,
            output: output.as_mut_ptr(),
            columns: 0..lanes,
            accumulates: is_transposed,
            epilogue: None,
        };
        // SAFETY: passed on from the caller.
        unsafe { block.run(isa) };
    }
}
