//! Copying a block of a product's operands into a thread's scratch, in the order in which tiles
//! read them. Gradients need it: their operands are new in each run, and lie the wrong way round.

use super::macrokernel::{Row, TILE_ROWS};
use super::pack::Source;
use crate::backend::cpu::frame::Frame;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::simd::{LINE, prefetch};
use crate::backend::cpu::strided::{for_each_run, position};
use crate::compile::kernel::Unpacked;
use std::ops::Range;

/// How many rows ahead memory is asked for, since no prefetcher follows their stride.
const AHEAD: isize = 6;

/// Lays the left operand out as `[tiles, depth, TILE_ROWS]`.
#[inline(never)]
pub(super) fn left<I: Isa>(
    isa: I,
    a: &[f32],
    rows: &[Row],
    (mut offset, strides): (isize, &[isize]),
    to: &mut [[f32; TILE_ROWS]],
) {
    let depth = strides.len();
    let is_joined = |tile: &[Row]| {
        tile.len() == TILE_ROWS && tile.windows(2).all(|pair| pair[0][0] + 1 == pair[1][0])
    };
    let joined = rows
        .chunks(TILE_ROWS)
        .rev()
        .fold(0u64, |bits, tile| bits << 1 | u64::from(is_joined(tile)));
    isa.enter(
        #[inline(always)]
        || {
            for (at, &stride) in strides.iter().enumerate() {
                for (index, tile) in rows.chunks(TILE_ROWS).enumerate() {
                    let (to, start) =
                        (&mut to[index * depth + at], tile[0][0].wrapping_add_signed(offset));
                    if index % 2 == 0 {
                        prefetch(a.as_ptr().wrapping_add(start).wrapping_offset(AHEAD * stride));
                    }
                    if joined >> index & 1 == 1 {
                        to.copy_from_slice(&a[start..start + TILE_ROWS]);
                    } else {
                        to.iter_mut()
                            .zip(tile)
                            .for_each(|(to, row)| *to = a[row[0].wrapping_add_signed(offset)]);
                    }
                }
                offset = offset.wrapping_add(stride);
            }
        },
    );
}

/// Packs a block of one right matrix into panels.
#[inline(never)]
pub(super) fn right<I: Isa>(
    isa: I,
    (unpacked, frame): (&Unpacked, &Frame),
    matrix: usize,
    [depths, columns]: [&Range<usize>; 2],
    panels: &mut [f32],
) {
    let (elements, k) = (frame.buffer(unpacked.matrices.buffer), depths.len());
    let (width, column_stride) = (columns.len(), frame.signed(unpacked.column_stride));
    let corner = position(&unpacked.matrices, frame, matrix);
    let corner = corner.wrapping_add_signed(columns.start as isize * column_stride);
    for_each_run(&unpacked.rows, frame, depths.start, k, |done, run| {
        let (start, rows) = (corner.wrapping_add(run.start), done..done + run.length);
        let (row_stride, columns) = (run.stride, 0..width);
        let source =
            Source { elements, start, row_stride, column_stride, rows, columns, k, taps: 1 };
        match column_stride {
            1 => copy_rows(isa, &source, panels),
            _ => source.pack(isa, panels),
        }
    });
}

/// Row by row, as memory is best read.
#[inline(always)]
fn copy_rows<I: Isa>(isa: I, source: &Source, panels: &mut [f32]) {
    let (width, mut start) = (source.columns.len(), source.start);
    isa.enter(
        #[inline(always)]
        || {
            for row in source.rows.clone() {
                let mut parts = source.elements[start..][..width].chunks_exact(I::PANEL);
                let mut place = row * I::PANEL;
                for part in &mut parts {
                    let ahead = part.as_ptr().wrapping_offset(AHEAD * source.row_stride);
                    (0..I::PANEL).step_by(LINE).for_each(|line| prefetch(ahead.wrapping_add(line)));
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
