//! Packs a `[k, n]` matrix into panels: element `(k, n)` goes to panel `n / width`, row `k`, lane
//! `n % width`. The microkernel then reads each panel front to back.
#![allow(unsafe_code)]

use super::transpose::transpose;
#[cfg(target_arch = "x86_64")]
use super::transpose_panel::transpose_panel;
use crate::backend::cpu::frame::Frame;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::narrow::Packable;
use crate::backend::cpu::simd::{CACHE_LINE, prefetch};
use crate::backend::cpu::strided::position;
use crate::backend::cpu::threads::{SharedOutput, Team};
use crate::compile::kernel::Pack;
use crate::compile::{Layout, Packing};
use crate::memory::ALIGNMENT;
use bytemuck::{cast_slice, cast_slice_mut};
use half::bf16;
use std::ops::Range;

/// A block of a matrix that has `k` rows in all.
pub(crate) struct MatrixBlock<'a, T> {
    pub(crate) elements: &'a [T],
    /// The offset of the block's first element.
    pub(crate) start: usize,
    pub(crate) row_stride: isize,
    pub(crate) column_stride: isize,
    pub(crate) rows: Range<usize>,
    /// The first column is the first of a panel.
    pub(crate) columns: Range<usize>,
    pub(crate) k: usize,
    /// As for [`Pack`]. It exceeds 1 only if the block has all rows.
    pub(crate) taps: usize,
}

/// Where in a panel each of `height` rows goes, in turn.
#[inline(always)]
fn destinations(height: usize, taps: usize) -> impl Iterator<Item = usize> {
    let (per_tap, mut next) = (height / taps, 0);
    (0..height).map(move |_| {
        let row = next;
        next = if row + per_tap < height { row + per_tap } else { row + per_tap + 1 - height };
        row
    })
}

pub(crate) fn cost(pack: &Pack, layout: &Layout) -> usize {
    let sizes = [pack.batch, pack.k.length, pack.n.length];
    sizes.into_iter().fold(8, |cost, size| cost.saturating_mul(layout.size(size)))
}

#[inline(never)]
pub(crate) fn run<I: Isa>(isa: I, pack: &Pack, frame: &Frame, output: &mut [u8], team: &mut Team) {
    match pack.matrices.dtype.size() {
        2 => run_on::<I, bf16>(isa, pack, frame, output, team),
        _ => run_on::<I, f32>(isa, pack, frame, output, team),
    }
}

fn run_on<I: Isa, T: Packable>(
    isa: I,
    pack: &Pack,
    frame: &Frame,
    output: &mut [u8],
    team: &mut Team,
) {
    let (k, n) = (frame.size(pack.k.length), frame.size(pack.n.length));
    let (panel_length, across) = (k * I::PANEL, n.div_ceil(I::PANEL));
    if panel_length * across == 0 {
        return;
    }
    let output: &mut [T] =
        &mut bytemuck::cast_slice_mut(output)[..frame.size(pack.batch) * across * panel_length];
    team.for_each_chunk(cost(pack, frame), output, panel_length, |start, part, _| {
        for (panel, index) in part.chunks_exact_mut(panel_length).zip(start / panel_length..) {
            let (column, column_stride) = (index % across * I::PANEL, frame.signed(pack.n.stride));
            let source = MatrixBlock {
                elements: frame.buffer(pack.matrices.buffer),
                start: position(&pack.matrices, frame, index / across)
                    .wrapping_add_signed(column as isize * column_stride),
                row_stride: frame.signed(pack.k.stride),
                column_stride,
                rows: 0..k,
                columns: 0..I::PANEL.min(n - column),
                k,
                taps: frame.size(pack.taps),
            };
            source.pack(isa, panel);
        }
    });
}

/// Packs a variable's elements from `first` on, which are `width` bytes each, into its panels, which
/// begin at `start` in the bank. If the variable is stored by columns, `first` must begin a panel.
/// `streams` says that the bank is too large to stay in the cache.
///
/// # Safety
/// Nothing else touches those elements in the bank.
pub(crate) unsafe fn pack_piece<I: Isa>(
    isa: I,
    packing: Packing,
    first: usize,
    (elements, width): (&[u8], usize),
    to: (&SharedOutput<u8>, usize),
    streams: bool,
) {
    // SAFETY: passed on from the caller.
    unsafe {
        match width {
            2 => pack_piece_of::<I, bf16>(isa, packing, first, cast_slice(elements), to, streams),
            _ => pack_piece_of::<I, f32>(isa, packing, first, cast_slice(elements), to, streams),
        }
    }
}

/// # Safety
/// As for [`pack_piece`].
unsafe fn pack_piece_of<I: Isa, T: Packable>(
    isa: I,
    Packing { k, n, by_columns, taps }: Packing,
    first: usize,
    elements: &[T],
    (bank, start): (&SharedOutput<u8>, usize),
    streams: bool,
) {
    let part = |range: Range<usize>| {
        let [offset, length] = [range.start, range.len()].map(|count| count * size_of::<T>());
        // SAFETY: a piece's rows of a panel hold only its elements, and their padding.
        cast_slice_mut(unsafe { bank.part(start + offset, length) })
    };
    let mut done = 0;
    if by_columns {
        for columns in elements.chunks_exact(k * I::PANEL) {
            let panel = part(first + done..first + done + columns.len());
            if !transpose_panel(isa, columns, panel, taps, streams) {
                break;
            }
            done += columns.len();
        }
    }
    let given = |length: usize| (first + done) / length..(first + elements.len()) / length;
    let (rows, columns, row_stride, column_stride) = match by_columns {
        true => (0..k, given(k), 1, k as isize),
        false => (given(n), 0..n, n as isize, 1),
    };
    MatrixBlock { elements, start: done, row_stride, column_stride, rows, columns, k, taps }
        .for_each_panel(isa, part);
}

#[cfg(not(target_arch = "x86_64"))]
fn transpose_panel<I: Isa, T>(_: I, _: &[T], _: &mut [T], _: usize, _: bool) -> bool {
    false
}

/// The inverse of packing all rows, for elements of `width` bytes.
pub(crate) fn unpack(
    panel_width: usize,
    packing: Packing,
    (panels, width): (&[u8], usize),
    tensor: &mut [u8],
) {
    match width {
        2 => unpack_of::<u16>(panel_width, packing, cast_slice(panels), cast_slice_mut(tensor)),
        _ => unpack_of::<u32>(panel_width, packing, cast_slice(panels), cast_slice_mut(tensor)),
    }
}

fn unpack_of<T: Copy>(width: usize, packing: Packing, panels: &[T], tensor: &mut [T]) {
    let Packing { k, n, by_columns, taps } = packing;
    let (row_stride, column_stride) = if by_columns { (1, k) } else { (n, 1) };
    for (first, panel) in (0..n).step_by(width).zip(panels.chunks_exact(k * width)) {
        for (row, stored) in destinations(k, taps).enumerate() {
            for (column, &value) in (first..n).zip(&panel[stored * width..][..width]) {
                tensor[row * row_stride + column * column_stride] = value;
            }
        }
    }
}

impl<T: Packable> MatrixBlock<'_, T> {
    #[inline(always)]
    fn position(&self, row: usize, column: usize) -> usize {
        let distance = row as isize * self.row_stride + column as isize * self.column_stride;
        self.start.wrapping_add_signed(distance)
    }

    pub(crate) fn pack<I: Isa>(&self, isa: I, mut panels: &mut [T]) {
        let mut done = 0;
        self.for_each_panel(isa, |range| {
            let (part, rest) =
                std::mem::take(&mut panels)[range.start - done..].split_at_mut(range.len());
            (panels, done) = (rest, range.end);
            part
        });
    }

    /// `part` lends the elements that the block has in each panel, front to back.
    #[inline(always)]
    fn for_each_panel<'p, I: Isa>(
        &self,
        isa: I,
        mut part: impl FnMut(Range<usize>) -> &'p mut [T],
    ) {
        isa.vectorize(
            #[inline(always)]
            || {
                for first in (0..self.columns.len()).step_by(I::PANEL) {
                    let start = (self.columns.start + first) * self.k;
                    let panel =
                        part(start + self.rows.start * I::PANEL..start + self.rows.end * I::PANEL);
                    self.pack_panel(isa, first, I::PANEL.min(self.columns.len() - first), panel);
                }
            },
        );
    }

    #[inline(always)]
    fn pack_panel<I: Isa>(&self, isa: I, first: usize, width: usize, panel: &mut [T]) {
        if width < I::PANEL {
            panel.fill(T::zeroed());
        }
        let height = self.rows.len();
        let mut places = destinations(height, self.taps).map(|row| row * I::PANEL);
        if self.column_stride == 1 {
            for (row, place) in places.enumerate() {
                let from = &self.elements[self.position(row, first)..];
                match width == I::PANEL {
                    true => panel[place..][..I::PANEL].copy_from_slice(&from[..I::PANEL]),
                    false => panel[place..][..width].copy_from_slice(&from[..width]),
                }
            }
            return;
        }
        if self.row_stride == 1 {
            for row in (0..height).step_by(I::LANES) {
                let (count, mut own) = (I::LANES.min(height - row), [0; CACHE_LINE]);
                for (index, own) in own[..I::LANES].iter_mut().enumerate() {
                    // Rows are prefetched because a store that misses stalls all later ones.
                    let (place, ahead) = match self.taps {
                        1 => ((row + index) * I::PANEL, 2 * I::LANES),
                        _ => (places.next().unwrap_or(0), 2),
                    };
                    *own = place;
                    for line in (0..I::PANEL).step_by(ALIGNMENT / size_of::<T>()) {
                        prefetch(
                            panel.as_ptr().wrapping_add(place + ahead * I::PANEL + line).cast(),
                        );
                    }
                }
                for lane in (0..width).step_by(I::LANES) {
                    let sides = [I::LANES.min(width - lane), count];
                    let from =
                        (self.elements, self.position(row, first + lane), self.column_stride);
                    transpose(isa, from, sides, &mut panel[lane..], &own);
                }
            }
            return;
        }
        for (row, place) in places.enumerate() {
            for (lane, to) in panel[place..][..width].iter_mut().enumerate() {
                *to = self.elements[self.position(row, first + lane)];
            }
        }
    }
}
