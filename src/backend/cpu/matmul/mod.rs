//! Matrix products and convolutions, structured as in BLIS: this file splits the output among
//! threads, [`gemm`] blocks it for the caches (`MC`, `NC`, `KC`), [`macrokernel`] walks a block in
//! `MR`×`NR` tiles, and [`microkernel`] computes a tile in registers. B is [packed](pack); A
//! usually is not.
//!
//! The order in which an element's terms are added depends on the shape alone, so results do not
//! depend on the number of threads.
#![allow(unsafe_code)]

mod dots;
mod gemm;
mod gemv;
#[cfg(target_arch = "x86_64")]
mod inline_asm;
pub(super) mod macrokernel;
pub(super) mod microkernel;
pub(super) mod operands;
mod outliers;
pub(super) mod pack;
mod pack_block;
pub(super) mod panels;
pub(super) mod row_layers;
mod streaming;
pub(super) mod transpose;
#[cfg(target_arch = "x86_64")]
mod transpose_panel;
mod winograd;

pub(super) use gemm::cost;

use super::epilogue::BoundEpilogue;
use super::frame::Frame;
use super::isa::Isa;
use super::narrow::with_weight_type;
use super::simd::CACHE_LINE;
use super::strided::assert_within;
use super::threads::partition::{product_grid, share, share_of, tasks_per_thread};
use super::threads::{MAX_SCRATCH_ROWS, SharedOutput, Team};
use crate::compile::Layout;
use crate::compile::kernel::MatMul;
use crate::tensor::DType;
use gemm::{MC, NC};
use macrokernel::{MAX_NR, MR, nr};
use operands::Gemm;

const FLOATS_IN_L1: usize = 8 << 10;

pub(super) fn scratch_rows(matmul: &MatMul) -> usize {
    match matmul {
        MatMul { winograd_size: Some(_), .. } => MAX_SCRATCH_ROWS,
        MatMul { unpacked: Some(_), .. } => 188,
        MatMul { b_dtype: DType::F32, .. } => 0,
        _ => 72,
    }
}

/// From so many rows on, a product spends little of its time on fetching or preparing its weights.
pub(super) fn efficient_rows(matmul: &MatMul, layout: &Layout) -> usize {
    let weights = layout.size(matmul.k).saturating_mul(layout.size(matmul.n));
    match matmul {
        MatMul { winograd_size: Some(_), .. } => 384,
        MatMul { unpacked: Some(_), .. } => MC,
        _ if weights > 4 * FLOATS_IN_L1 => 16 * MR,
        _ => 4 * MR,
    }
}

#[inline(always)]
pub(super) fn run<I: Isa>(
    isa: I,
    matmul: &MatMul,
    frame: &Frame,
    output: &mut [u8],
    team: &mut Team,
) {
    let output = bytemuck::cast_slice_mut(output);
    match frame.size(matmul.batch) * frame.size(matmul.whole_m) {
        _ if matmul.is_batch_invariant => streaming::run(isa, matmul, frame, output, team),
        1 if matmul.is_dense => {
            with_weight_type!(matmul.b_dtype, T => gemv::run::<I, T>(isa, matmul, frame, output, team))
        }
        _ => run_blocks(isa, matmul, frame, output, team),
    }
}

/// Splits the output into `MC`×`NC` blocks, or smaller ones if the threads need more.
#[inline(never)]
fn run_blocks<I: Isa>(isa: I, matmul: &MatMul, frame: &Frame, output: &mut [f32], team: &mut Team) {
    let [batch, m, k, n] =
        [matmul.batch, matmul.m, matmul.k, matmul.n].map(|size| frame.size(size));
    if batch * m * n == 0 {
        return;
    }
    let (a, epilogue) =
        (frame.buffer(matmul.a.buffer), BoundEpilogue::new(&matmul.epilogue, frame));
    if k > 0 {
        assert_within(&[&matmul.a, &matmul.k_offsets], frame, 0, a.len());
    }
    assert_within(&[&matmul.output], frame, n - 1, output.len());
    if let Some((residual, starts)) = epilogue.residual {
        assert_within(&[starts], frame, n - 1, residual.len());
    }
    let columns = (batch - 1) * frame.size(matmul.epilogue_stride) + n;
    let per_column = [epilogue.bias, epilogue.scale, epilogue.shift];
    assert!(per_column.iter().flatten().all(|row| row.len() >= columns));
    let packed_bytes = batch * k * n.next_multiple_of(I::PANEL) * matmul.b_dtype.size();
    let b = &frame.buffer(matmul.b)[..if matmul.unpacked.is_none() { packed_bytes } else { 0 }];
    // The widest tiles have enough arithmetic in a step to wait for L2, which holds rows this far apart.
    let usual_stride = if I::LANES == 16 { 512 } else { 0 };
    // With a cache line for each step along `k`, a tile's lines of a large A would evict each other.
    let stride =
        matmul.k_offsets.axes.last().map_or(0, |axis| frame.signed(axis.stride).unsigned_abs());
    let packs_a = matmul.unpacked.is_some()
        && n > nr::<I>()
        && (stride >= CACHE_LINE && k.saturating_mul(stride) > FLOATS_IN_L1)
        && stride > usual_stride;
    let ldb = matmul.unpacked.as_ref().filter(|_| k > 0).and_then(|unpacked| {
        let ([rows], 1) = (&unpacked.rows.axes[..], frame.signed(unpacked.column_stride)) else {
            return None;
        };
        let (ldb, length) = (frame.signed(rows.stride), frame.buffer::<f32>(matmul.b).len());
        assert_within(&[&unpacked.matrices, &unpacked.rows], frame, n - 1, length);
        // Packing B pays only if many tiles would each read its rows at a long stride.
        let is_near = ldb.unsigned_abs() <= MAX_NR.max(usual_stride) || m <= 16 * MR;
        (is_near && n.is_multiple_of(I::LANES)).then_some(ldb)
    });
    let output = SharedOutput::new(output);
    let mut gemm = Gemm { matmul, frame, a, b, packs_a, ldb, takes_dots: false, epilogue, output };
    gemm.takes_dots = dots::suits::<I>(&gemm);
    if winograd::try_run(isa, &gemm, team) {
        return;
    }

    let cost = cost(matmul, frame);
    let threads = team.threads_for(cost);
    let unit = if n >= 4 * threads * MAX_NR { MAX_NR } else { I::PANEL };
    let [row_parts, column_parts] = match threads {
        1 => [1, 1],
        _ => product_grid([batch, m, n], unit, threads),
    };
    // Each task packs its own operands and reads its own weights, so it should stay large.
    let mut pieces = [1, 1];
    for _ in 0..tasks_per_thread(cost, threads * batch).ilog2() {
        if m / (row_parts * pieces[0]) > MC {
            pieces[0] *= 2;
        } else if matmul.unpacked.is_none() && n / (column_parts * pieces[1]) >= 2 * MAX_NR {
            pieces[1] *= 2;
        }
    }
    let (each, blocks) = (pieces[0] * pieces[1], row_parts * column_parts);
    team.spread(threads, batch * blocks * each, move |task, _, scratch| {
        let (matrix, block, piece) = (task / each / blocks, task / each % blocks, task % each);
        let rows = share(m, row_parts, block / column_parts);
        let columns = share_of(&(0..n), unit, column_parts, block % column_parts);
        let rows = share_of(&rows, MR, pieces[0], piece / pieces[1]);
        let columns = share_of(&columns, MAX_NR, pieces[1], piece % pieces[1]);
        let counts = [rows.len().div_ceil(MC), columns.len().div_ceil(NC)];
        for rows in (0..counts[0]).map(|index| share_of(&rows, MR, counts[0], index)) {
            let rows = matrix * m + rows.start..matrix * m + rows.end;
            for columns in (0..counts[1]).map(|at| share_of(&columns, MAX_NR, counts[1], at)) {
                // SAFETY: the ranges lie within the sizes, and no other task has this block.
                unsafe { gemm.run_block(isa, matrix, rows.clone(), columns, scratch) };
            }
        }
    });
}
