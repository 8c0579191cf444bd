//! Matrix products and convolutions, cut into blocks for the caches and the threads.
//!
//! The order in which an element's terms are added depends on the shape alone, never on how the
//! work is shared out, so results do not depend on the number of threads.
#![allow(unsafe_code)]

use super::block::{
    BLOCK_DEPTH, Block, DENSE, Row, TILE_ROWS, Upcoming, WIDEST_TILE, tile_columns,
};
use super::epilogue::Finish;
use super::frame::Frame;
use super::isa::Isa;
use super::strided::{assert_within, for_each_run, position};
use super::threads::{Crew, PARTS_PER_THREAD, Scratch, SharedOutput, carve};
use super::tile::Panels;
use super::{math, row, staging, winograd};
use crate::compile::Layout;
use crate::compile::kernel::MatMul;
use crate::graph::UnaryOp;
use std::ops::Range;

/// The left operand of a block stays in the second-level cache, and a strip of the right one in the
/// first.
pub(super) const BLOCK_ROWS: usize = 36 * TILE_ROWS;
const BLOCK_COLUMNS: usize = 512;
/// The same for operands that are [staged](staging), which have to fit the scratch.
const STAGED_COLUMNS: usize = 128;
const STAGED_DEPTH: usize = 192;

/// So many floats are taken to be in the second-level cache already.
const MOST_CACHED: usize = 32 << 10;

pub(super) fn scratch_rows(product: &MatMul) -> usize {
    match product {
        MatMul { three_by_three: Some(_), .. } => winograd::SCRATCH_ROWS,
        MatMul { unpacked: Some(_), .. } => 144,
        _ => 0,
    }
}

pub(super) fn cost(product: &MatMul, layout: &Layout) -> usize {
    // With few rows, reading the right operand takes longer than the arithmetic.
    let rows = layout.size(product.m).max(4);
    let is_transcendental = product.epilogue.activation.is_some_and(|op| op != UnaryOp::Relu);
    let each = layout.size(product.k).saturating_add(if is_transcendental { 24 } else { 4 });
    let columns = layout.size(product.n).next_multiple_of(16);
    [layout.size(product.batch), each, columns].into_iter().fold(rows, usize::saturating_mul)
}

#[inline(always)]
pub(super) fn run<I: Isa>(
    isa: I,
    product: &MatMul,
    frame: &Frame,
    output: &mut [u8],
    crew: &mut Crew,
) {
    let output = bytemuck::cast_slice_mut(output);
    match frame.size(product.batch) * frame.size(product.m) {
        1 if product.is_plain => row::run(isa, product, frame, output, crew),
        _ => share_blocks(isa, product, frame, output, crew),
    }
}

/// A product whose views have been checked against their buffers.
pub(super) struct Job<'a> {
    pub(super) product: &'a MatMul,
    pub(super) frame: &'a Frame<'a>,
    pub(super) a: &'a [f32],
    /// Empty unless it is packed.
    pub(super) b: &'a [f32],
    stages_left: bool,
    /// Between the rows of an unpacked right operand, if tiles read it where it lies.
    pitch: Option<isize>,
    pub(super) finish: Finish<'a>,
    pub(super) output: SharedOutput<'a, f32>,
}

/// Cuts the products into blocks of rows and columns, and finer if those are too few for the threads.
#[inline(never)]
fn share_blocks<I: Isa>(
    isa: I,
    product: &MatMul,
    frame: &Frame,
    output: &mut [f32],
    crew: &mut Crew,
) {
    let [batch, m, k, n] =
        [product.batch, product.m, product.k, product.n].map(|size| frame.size(size));
    if batch * m * n == 0 {
        return;
    }
    let (a, finish) = (frame.buffer(product.a.buffer), Finish::new(&product.epilogue, frame));
    if k > 0 {
        assert_within(&[&product.a, &product.depth], frame, 0, a.len());
    }
    assert_within(&[&product.output], frame, n - 1, output.len());
    if let Some((addend, starts)) = finish.addend {
        assert_within(&[starts], frame, n - 1, addend.len());
    }
    let columns = (batch - 1) * frame.size(product.column_step) + n;
    assert!(
        [finish.bias, finish.scale, finish.shift].iter().flatten().all(|row| row.len() >= columns)
    );
    let packed_length = batch * k * n.next_multiple_of(I::PANEL);
    let b = &frame.buffer(product.b)[..if product.unpacked.is_none() { packed_length } else { 0 }];
    // With a cache line for each step along the depth, a tile's lines would evict each other.
    let stages_left = product.unpacked.is_some()
        && n > tile_columns::<I>()
        && product.depth.axes.last().is_some_and(|axis| frame.signed(axis.stride).abs() >= 16);
    let pitch = product.unpacked.as_ref().filter(|_| k > 0).and_then(|unpacked| {
        let ([rows], 1) = (&unpacked.rows.axes[..], frame.signed(unpacked.column_stride)) else {
            return None;
        };
        let (pitch, length) = (frame.signed(rows.stride), frame.buffer::<f32>(product.b).len());
        assert_within(&[&unpacked.matrices, &unpacked.rows], frame, n - 1, length);
        // Packing pays only if many tiles would each gather the rows from afar.
        let is_near = pitch.unsigned_abs() <= WIDEST_TILE || m <= 16 * TILE_ROWS;
        (is_near && n.is_multiple_of(I::LANES)).then_some(pitch)
    });
    let job =
        Job { product, frame, a, b, stages_left, pitch, finish, output: SharedOutput::new(output) };
    if winograd::try_run(isa, &job, crew) {
        return;
    }

    let cost = cost(product, frame);
    let threads = crew.threads_for(cost);
    // Each block stages its own operands, so there are few of them.
    let each = if product.unpacked.is_some() { 1 } else { PARTS_PER_THREAD };
    let wanted = if threads > 1 { (each * threads).div_ceil(batch) } else { 1 };
    let (mut row_parts, mut column_parts) = (m.div_ceil(BLOCK_ROWS), n.div_ceil(BLOCK_COLUMNS));
    // Each block reads its rows and its columns, and the columns are weights from memory. So
    // blocks about twice as tall as wide read the least.
    while row_parts * column_parts < wanted {
        match n / column_parts > WIDEST_TILE && n * row_parts * 2 > m * column_parts {
            true => column_parts *= 2,
            false => row_parts *= 2,
        }
    }
    if !(batch * column_parts).is_multiple_of(threads) {
        row_parts = row_parts.next_multiple_of(threads);
    }
    let rows = m.div_ceil(row_parts).next_multiple_of(TILE_ROWS);
    let columns = n.div_ceil(column_parts).next_multiple_of(WIDEST_TILE);
    let (row_blocks, column_blocks) = (m.div_ceil(rows), n.div_ceil(columns));
    crew.each(cost, batch * row_blocks * column_blocks, |task, scratch| {
        let (matrix, task) =
            (task / (row_blocks * column_blocks), task % (row_blocks * column_blocks));
        let (row, column) = (task / column_blocks * rows, task % column_blocks * columns);
        let rows = matrix * m + row..matrix * m + m.min(row + rows);
        // SAFETY: the ranges lie within the sizes, and no other task has this block.
        unsafe { job.block(isa, matrix, rows, column..n.min(column + columns), scratch) };
    });
}

impl Job<'_> {
    /// # Safety
    /// The ranges are within the sizes, and nothing else touches that block of the output.
    unsafe fn block<I: Isa>(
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
                staging::left(isa, self.a, rows, (first, strides), tiles);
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
                            staging::right(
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
