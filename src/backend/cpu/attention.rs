//! Attention over a block of keys at a time, with a running softmax, so that the scores never
//! leave the cache and a run's memory does not grow with the square of its length.
#![allow(unsafe_code)]

use super::block::{Block, Row, TILE_ROWS};
use super::frame::Frame;
use super::isa::Isa;
use super::lines::{dot, exponentiate, largest, scale};
use super::pack::Source;
use super::strided::position;
use super::threads::{Crew, Scratch, SharedOutput, carve};
use super::tile::Panels;
use crate::compile::Layout;
use crate::compile::kernel::{Attention, Matrices, WIDEST_HEAD};
use std::ops::Range;

const QUERIES: usize = 16 * TILE_ROWS;
const KEYS: usize = 64;
/// For fewer queries, as in decoding, packing the keys and values would cost more than it saves.
const FEWEST_PACKED_FOR: usize = 4;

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
        (count.div_ceil(QUERIES), SharedOutput::new(bytemuck::cast_slice_mut(output)));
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
            packs: count >= FEWEST_PACKED_FOR,
        };
        let rows = count * block / blocks..count * (block + 1) / blocks;
        // SAFETY: no other task has these rows of this matrix.
        isa.enter(
            #[inline(always)]
            || unsafe { head.attend(isa, rows, scratch) },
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

    /// Packs some rows, as the rows of a right operand or else as its columns.
    fn pack<I: Isa>(
        &self,
        isa: I,
        rows: Range<usize>,
        as_columns: bool,
        panels: &mut [f32],
    ) -> Panels {
        let mut axes = [(rows.len(), self.stride), (self.width, 1)];
        axes.rotate_left(as_columns.into());
        let ([(k, row_stride), (n, column_stride)], start) = (axes, self.place(rows.start));
        let (elements, rows, columns) = (self.elements, 0..k, 0..n);
        Source { elements, start, row_stride, column_stride, rows, columns, k, taps: 1 }
            .pack(isa, panels);
        Panels { start: panels.as_ptr(), stride: k * I::PANEL }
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
    packs: bool,
}

impl Head<'_> {
    /// # Safety
    /// Nothing else touches these rows of the output.
    #[inline(always)]
    unsafe fn attend<I: Isa>(&self, isa: I, rows: Range<usize>, scratch: &mut Scratch) {
        let mut scratch = scratch.as_flattened_mut();
        let panels: &mut [f32] = carve(&mut scratch, WIDEST_HEAD * KEYS);
        let scores: &mut [[f32; KEYS]] = carve(&mut scratch, rows.len());
        let starts: &mut [Row] = carve(&mut scratch, rows.len());
        // Per query, the largest score so far and the sum of the weights relative to that.
        let running: &mut [[f32; 2]] = carve(&mut scratch, rows.len());
        let place = |row: usize| self.output_start + row * self.output_stride;
        // SAFETY: the row is the caller's, and each slice is dropped before the next is made.
        let output = |row: usize| unsafe { self.output.part(place(row), self.values.width) };
        running.fill([f32::NEG_INFINITY, 0.0]);
        rows.clone().for_each(|row| output(row).fill(0.0));

        for first in (0..self.keys.rows).step_by(KEYS) {
            let keys = first..self.keys.rows.min(first + KEYS);
            self.score(isa, rows.clone(), keys.clone(), panels, starts, scores);
            for ((row, scores), running) in rows.clone().zip(&mut *scores).zip(&mut *running) {
                let mask = self.mask.map(|mask| &mask.row(row)[keys.clone()]);
                let (weights, output) = (&mut scores[..keys.len()], output(row));
                self.weigh(isa, weights, mask, running, output);
                for (key, &weight) in keys.clone().zip(&*weights).filter(|_| !self.packs) {
                    output
                        .iter_mut()
                        .zip(self.values.row(key))
                        .for_each(|(sum, x)| *sum += weight * x);
                }
            }
            if self.packs {
                (0..)
                    .zip(rows.clone())
                    .for_each(|(index, row)| starts[index] = [index * KEYS, place(row), 0]);
                let b = self.values.pack(isa, keys.clone(), false, panels);
                let (a, sums) = (scores.as_ptr().cast(), self.output.as_ptr());
                // SAFETY: the weights and panels were just written, and `output` checked these rows.
                unsafe { multiply(isa, a, starts, b, [keys.len(), self.values.width], sums, true) };
            }
        }
        for (row, &[_, sum]) in rows.zip(&*running) {
            match self.keys.rows == 0 || (self.attention.zeroes_nan && (sum == 0.0 || sum.is_nan()))
            {
                true => output(row).fill(0.0),
                false => scale(output(row), sum.recip()),
            }
        }
    }

    #[inline(always)]
    fn score<I: Isa>(
        &self,
        isa: I,
        rows: Range<usize>,
        keys: Range<usize>,
        panels: &mut [f32],
        starts: &mut [Row],
        scores: &mut [[f32; KEYS]],
    ) {
        for (index, row) in rows.enumerate() {
            let query = self.queries.row(row);
            starts[index] = [self.queries.place(row), index * KEYS, 0];
            for (score, key) in scores[index].iter_mut().zip(keys.clone()).filter(|_| !self.packs) {
                *score = dot(query, self.keys.row(key));
            }
        }
        if self.packs {
            let sizes = [self.queries.width, keys.len().next_multiple_of(I::LANES)];
            let (a, b) = (self.queries.elements.as_ptr(), self.keys.pack(isa, keys, true, panels));
            // SAFETY: `row` checked each query, and the panels and the scores span whole vectors.
            unsafe { multiply(isa, a, starts, b, sizes, scores.as_mut_ptr().cast(), false) };
        }
    }

    /// Turns a block of one query's scores into weights, and brings its sums to their scale.
    #[inline(always)]
    fn weigh<I: Isa>(
        &self,
        isa: I,
        scores: &mut [f32],
        mask: Option<&[f32]>,
        running: &mut [f32; 2],
        output: &mut [f32],
    ) {
        scale(scores, self.attention.scale);
        if let Some(mask) = mask {
            scores.iter_mut().zip(mask).for_each(|(score, mask)| *score += mask);
        }
        let [peak, sum] = running;
        let highest = largest(scores);
        if highest > *peak {
            let factor = libm::expf(*peak - highest);
            scale(output, factor);
            (*peak, *sum) = (highest, *sum * factor);
        }
        // While all keys are masked their weights are 0, since later ones may not be.
        let shift = if *peak == f32::NEG_INFINITY { 0.0 } else { *peak };
        scores.iter_mut().for_each(|score| *score -= shift);
        *sum += exponentiate(isa, scores);
    }
}

/// # Safety
/// As for [`Block::run`], with rows that have no gaps.
unsafe fn multiply<I: Isa>(
    isa: I,
    a: *const f32,
    rows: &[Row],
    b: Panels,
    [depth, columns]: [usize; 2],
    output: *mut f32,
    resumes: bool,
) {
    let stretches = &[[0, depth as isize]];
    let block = Block {
        a,
        rows,
        stretches,
        stride: 1,
        b,
        depth,
        output,
        columns: 0..columns,
        resumes,
        finish: None,
    };
    // SAFETY: passed on from the caller.
    unsafe { block.run(isa) };
}
