//! One thread's share of a product: the loops over `k` and `n` around the macro-kernel.
#![allow(unsafe_code)]

use super::macrokernel::{BLOCK_DEPTH, Block, DENSE, Row, TILE_ROWS, Upcoming, tile_columns};
use super::operands::Panels;
use super::pack_block;
use crate::backend::cpu::epilogue::Finish;
use crate::backend::cpu::frame::Frame;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::math;
use crate::backend::cpu::strided::{for_each_run, position};
use crate::backend::cpu::threads::{Scratch, SharedOutput, carve};
use crate::compile::Layout;
use crate::compile::kernel::MatMul;
use crate::graph::UnaryOp;
use std::ops::Range;

/// The left operand of a block stays in the second-level cache, and a strip of the right one in the
/// first.
pub(super) const BLOCK_ROWS: usize = 36 * TILE_ROWS;
pub(super) const BLOCK_COLUMNS: usize = 512;
/// The same for operands that are [staged](pack_block), which have to fit the scratch.
const STAGED_COLUMNS: usize = 128;
const STAGED_DEPTH: usize = 192;

/// So many floats are taken to be in the second-level cache already.
const MOST_CACHED: usize = 32 << 10;

pub(crate) fn cost(product: &MatMul, layout: &Layout) -> usize {
    // With few rows, reading the right operand takes longer than the arithmetic.
    let rows = layout.size(product.m).max(4);
    let is_transcendental = product.epilogue.activation.is_some_and(|op| op != UnaryOp::Relu);
    let each = layout.size(product.k).saturating_add(if is_transcendental { 24 } else { 4 });
    let columns = layout.size(product.n).next_multiple_of(16);
    [layout.size(product.batch), each, columns].into_iter().fold(rows, usize::saturating_mul)
}

/// A product whose views have been checked against their buffers.
pub(super) struct Job<'a> {
    pub(super) product: &'a MatMul,
    pub(super) frame: &'a Frame<'a>,
    pub(super) a: &'a [f32],
    /// Empty unless it is packed.
    pub(super) b: &'a [f32],
    pub(super) stages_left: bool,
    /// Between the rows of an unpacked right operand, if tiles read it where it lies.
    pub(super) pitch: Option<isize>,
    pub(super) finish: Finish<'a>,
    pub(super) output: SharedOutput<'a, f32>,
}

impl Job<'_> {
    /// # Safety
    /// The ranges are within the sizes, and nothing else touches that block of the output.
    pub(super) unsafe fn block<I: Isa>(
        &self,
        isa: I,
        matrix: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        scratch: &mut Scratch,
    ) {
        let mut scratch = scratch.as_flattened_mut();
        let rows = self.row_starts(rows, columns.start, carve(&mut scratch, BLOCK_ROWS));
        // SAFETY: passed on from the caller.
        unsafe { self.rows(isa, matrix, rows, columns, scratch) }
    }

    /// # Safety
    /// As for [`block`](Self::block), with at most [`BLOCK_ROWS`] rows of the matrix. In the output
    /// and the addend they start at the first of the columns.
    pub(super) unsafe fn rows<I: Isa>(
        &self,
        isa: I,
        matrix: usize,
        rows: &[Row],
        columns: Range<usize>,
        mut scratch: &mut [u64],
    ) {
        let Self { product, frame, finish, .. } = self;
        let (k, n) = (frame.size(product.k), frame.size(product.n));
        let table: &mut [isize] = carve(&mut scratch, BLOCK_DEPTH);
        let first_column = matrix * frame.size(product.column_step);
        let is_staged = product.unpacked.is_some();
        let (most_depth, most_columns) =
            if is_staged { (STAGED_DEPTH, STAGED_COLUMNS) } else { (BLOCK_DEPTH, BLOCK_COLUMNS) };
        let (panels, tiles, staged_rows): (&mut [f32], &mut [[f32; TILE_ROWS]], &mut [Row]) = (
            carve(&mut scratch, usize::from(is_staged) * STAGED_DEPTH * STAGED_COLUMNS),
            carve(
                &mut scratch,
                usize::from(self.stages_left) * STAGED_DEPTH * BLOCK_ROWS / TILE_ROWS,
            ),
            carve(&mut scratch, usize::from(self.stages_left) * rows.len()),
        );
        let is_cached = k * n <= MOST_CACHED;
        let passes = k.div_ceil(most_depth).max(1);
        for pass in 0..passes {
            let depths = k * pass / passes..k * (pass + 1) / passes;
            let (first, mut strides) = self.strides(&depths, table);
            let (depth, mut a, mut rows) =
                (depths.len(), self.a.as_ptr().wrapping_offset(first), rows);
            if self.stages_left && k > 0 {
                let tiles = &mut tiles[..rows.len().div_ceil(TILE_ROWS) * depth];
                pack_block::left(isa, self.a, rows, (first, strides), tiles);
                for (index, (staged, row)) in staged_rows.iter_mut().zip(rows).enumerate() {
                    let tile = index - index % TILE_ROWS;
                    *staged = [tile * depth + index % TILE_ROWS, row[1], row[2]];
                }
                (a, rows) = (tiles.as_ptr().cast(), &*staged_rows);
                table[..depth].fill(TILE_ROWS as isize);
                strides = &table[..depth];
            }
            for start in columns.clone().step_by(most_columns) {
                let part = start..columns.end.min(start + most_columns);
                let b = match (&product.unpacked, self.pitch) {
                    (None, _) => {
                        let panel = (matrix * n.next_multiple_of(I::PANEL) + start) * k;
                        let start = self.b[panel + depths.start * I::PANEL..].as_ptr();
                        Panels { start, stride: k * I::PANEL }
                    }
                    (Some(unpacked), Some(_)) => {
                        let corner = position(&unpacked.matrices, frame, matrix)
                            .wrapping_add(position(&unpacked.rows, frame, depths.start))
                            .wrapping_add(start);
                        let start = frame.buffer::<f32>(product.b).as_ptr().wrapping_add(corner);
                        Panels { start, stride: I::PANEL }
                    }
                    (Some(unpacked), None) => {
                        if k > 0 {
                            pack_block::right(
                                isa,
                                (unpacked, frame),
                                matrix,
                                [&depths, &part],
                                panels,
                            );
                        }
                        Panels { start: panels.as_ptr(), stride: depth * I::PANEL }
                    }
                };
                let upcoming = Upcoming {
                    panels: Panels {
                        start: b.start.wrapping_add(tile_columns::<I>() / I::PANEL * b.stride),
                        ..b
                    },
                    length: if is_staged || is_cached { 0 } else { depth * I::PANEL },
                    // After the last strip comes the first again, deeper down, or the next block's.
                    last: (depths.end < k).then(|| b.start.wrapping_add(depth * I::PANEL)),
                };
                let block = Block {
                    a,
                    rows,
                    strides,
                    b,
                    pitch: self.pitch.unwrap_or(I::PANEL as isize),
                    upcoming,
                    is_output_cold: frame.size(product.m) * n > MOST_CACHED,
                    output: self.output.as_ptr(),
                    columns: part.start - columns.start..part.end - columns.start,
                    resumes: pass > 0,
                    finish: (depths.end == k).then_some((finish, first_column + columns.start)),
                };
                // SAFETY: the views were checked, and the caller vouches for the ranges.
                unsafe { block.run(isa) };
            }
        }
        let Some(op) = finish.other_activation else { return };
        for joined in rows.chunk_by(|row, next| row[1] + columns.len() == next[1]) {
            // SAFETY: these rows are in the caller's block.
            math::apply_in_place(isa, op, unsafe {
                self.output.part(joined[0][1], joined.len() * columns.len())
            });
        }
    }

    /// Where in a row these elements start, and the way from each to the next.
    fn strides<'a>(&self, depths: &Range<usize>, table: &'a mut [isize]) -> (isize, &'a [isize]) {
        if depths.is_empty() || self.product.is_plain {
            return (depths.start as isize, &DENSE[..depths.len()]);
        }
        let (mut first, mut last) = (0, 0usize);
        for_each_run(&self.product.depth, self.frame, depths.start, depths.len(), |done, run| {
            match done.checked_sub(1) {
                Some(before) => table[before] = run.start.wrapping_sub(last) as isize,
                None => first = run.start as isize,
            }
            table[done..][..run.length].fill(run.stride);
            last = run.position(run.length - 1);
        });
        (first, &table[..depths.len()])
    }

    fn row_starts<'a>(
        &self,
        rows: Range<usize>,
        column: usize,
        starts: &'a mut [Row],
    ) -> &'a [Row] {
        let starts = &mut starts[..rows.len()];
        let addend = self.finish.addend.map(|addend| addend.1);
        let views = [(&self.product.a, 0), (&self.product.output, column)];
        for (which, (view, shift)) in
            views.into_iter().chain(addend.map(|view| (view, column))).enumerate()
        {
            for_each_run(view, self.frame, rows.start, rows.len(), |done, run| {
                let mut at = run.start.wrapping_add(shift);
                for start in &mut starts[done..][..run.length] {
                    (start[which], at) = (at, at.wrapping_add_signed(run.stride));
                }
            });
        }
        starts
    }
}
