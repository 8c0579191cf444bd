//! Matrix products and convolutions, cut into blocks for the caches and the threads.
//!
//! The order in which an element's terms are added depends on the shape alone, never on how the
//! work is shared out, so results do not depend on the number of threads.
#![allow(unsafe_code)]

mod gemm;
mod gemv;
#[cfg(target_arch = "x86_64")]
mod inline_asm;
pub(super) mod macrokernel;
mod microkernel;
pub(super) mod operands;
mod outliers;
pub(super) mod pack;
mod pack_block;
mod transpose;
mod winograd;

pub(super) use gemm::cost;

use super::epilogue::Finish;
use super::frame::Frame;
use super::isa::Isa;
use super::strided::assert_within;
use super::threads::{Crew, MOST_SCRATCH_ROWS, PARTS_PER_THREAD, SharedOutput};
use crate::compile::kernel::MatMul;
use gemm::{BLOCK_COLUMNS, BLOCK_ROWS, Job};
use macrokernel::{TILE_ROWS, WIDEST_TILE, tile_columns};

pub(super) fn scratch_rows(product: &MatMul) -> usize {
    match product {
        MatMul { three_by_three: Some(_), .. } => MOST_SCRATCH_ROWS,
        MatMul { unpacked: Some(_), .. } => 144,
        _ => 0,
    }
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
        1 if product.is_plain => gemv::run(isa, product, frame, output, crew),
        _ => share_blocks(isa, product, frame, output, crew),
    }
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
