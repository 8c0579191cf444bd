//! Packs a block of A or B into a thread's scratch memory, in the order in which tiles read it.
//! Gradients need this: their operands are new in each run, and are transposed.
#![allow(unsafe_code)]

use super::macrokernel::{IN_A, MR, RowOffsets};
use super::pack::MatrixBlock;
use super::panels::Panels;
use crate::backend::cpu::frame::Frame;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::narrow::Weight;
use crate::backend::cpu::simd::{CACHE_LINE, prefetch};
use crate::backend::cpu::strided::{for_each_segment, position};
use crate::backend::cpu::vector::Vector;
use crate::compile::kernel::Unpacked;
use std::ops::Range;

/// The prefetch distance in rows. The hardware prefetcher does not follow their stride.
const AHEAD: isize = 6;

/// Lays A out as `[tiles, k, MR]`.
#[inline(never)]
pub(super) fn pack_a<I: Isa>(
    isa: I,
    a: &[f32],
    rows: &[RowOffsets],
    (mut offset, strides): (isize, &[isize]),
    to: &mut [[f32; MR]],
) {
    let kc = strides.len();
    let is_adjacent = |tile: &[RowOffsets]| {
        tile.len() == MR && tile.windows(2).all(|pair| pair[0][IN_A] + 1 == pair[1][IN_A])
    };
    let adjacent =
        rows.chunks(MR).rev().fold(0u64, |bits, tile| bits << 1 | u64::from(is_adjacent(tile)));
    isa.vectorize(
        #[inline(always)]
        || {
            for (at, &stride) in strides.iter().enumerate() {
                for (index, tile) in rows.chunks(MR).enumerate() {
                    let (to, start) =
                        (&mut to[index * kc + at], tile[0][IN_A].wrapping_add_signed(offset));
                    if index % 2 == 0 {
                        prefetch(a.as_ptr().wrapping_add(start).wrapping_offset(AHEAD * stride));
                    }
                    if adjacent >> index & 1 == 1 {
                        to.copy_from_slice(&a[start..start + MR]);
                    } else {
                        to.iter_mut()
                            .zip(tile)
                            .for_each(|(to, row)| *to = a[row[IN_A].wrapping_add_signed(offset)]);
                    }
                }
                offset = offset.wrapping_add(stride);
            }
        },
    );
}

/// Packs a block of one matrix of B into panels.
#[inline(never)]
pub(super) fn pack_b<I: Isa>(
    isa: I,
    (unpacked, frame): (&Unpacked, &Frame),
    matrix: usize,
    [k_range, columns]: [&Range<usize>; 2],
    panels: &mut [f32],
) {
    let (elements, k) = (frame.buffer(unpacked.matrices.buffer), k_range.len());
    let (width, column_stride) = (columns.len(), frame.signed(unpacked.column_stride));
    let corner = position(&unpacked.matrices, frame, matrix);
    let corner = corner.wrapping_add_signed(columns.start as isize * column_stride);
    for_each_segment(&unpacked.rows, frame, k_range.start, k, |done, segment| {
        let (start, rows) = (corner.wrapping_add(segment.start), done..done + segment.length);
        let (row_stride, columns) = (segment.stride, 0..width);
        let source =
            MatrixBlock { elements, start, row_stride, column_stride, rows, columns, k, taps: 1 };
        match column_stride {
            1 => copy_rows(isa, &source, panels),
            _ => source.pack(isa, panels),
        }
    });
}

/// Widens `kc` rows of as many panels of a narrow B as fill `to`.
///
/// # Safety
/// Those rows are readable, as `T`s.
#[inline(never)]
pub(super) unsafe fn widen_b<I: Isa, T: Weight>(isa: I, from: Panels, kc: usize, to: &mut [f32]) {
    isa.vectorize(
        #[inline(always)]
        || {
            for (panel, to) in to.chunks_exact_mut((kc * I::PANEL).max(1)).enumerate() {
                let from = from.start.wrapping_add(panel * from.stride).cast::<T>();
                for (index, to) in to.chunks_exact_mut(I::LANES).enumerate() {
                    // SAFETY: passed on from the caller.
                    unsafe { T::load(isa, from.add(index * I::LANES)) }.store_slice(to);
                }
            }
        },
    );
}

/// Reads row by row, which is the order of memory.
#[inline(always)]
fn copy_rows<I: Isa>(isa: I, source: &MatrixBlock<f32>, panels: &mut [f32]) {
    let (width, mut start) = (source.columns.len(), source.start);
    isa.vectorize(
        #[inline(always)]
        || {
            for row in source.rows.clone() {
                let mut parts = source.elements[start..][..width].chunks_exact(I::PANEL);
                let mut place = row * I::PANEL;
                for part in &mut parts {
                    let ahead = part.as_ptr().wrapping_offset(AHEAD * source.row_stride);
                    (0..I::PANEL)
                        .step_by(CACHE_LINE)
                        .for_each(|line| prefetch(ahead.wrapping_add(line)));
                    panels[place..][..I::PANEL].copy_from_slice(part);
                    place += source.k * I::PANEL;
                }
                if let rest @ [_, ..] = parts.remainder() {
                    panels[place..][..I::PANEL].fill(0.0);
                    panels[place..][..rest.len()].copy_from_slice(rest);
                }
                start = start.wrapping_add_signed(source.row_stride);
            }
        },
    );
}
