//! Packs a whole panel whose columns lie end to end in the cache, as most weights do in a restore.
//!
//! Each half of a vector is loaded from its own column, so no shuffle crosses the halves, and narrow
//! elements are never widened. That takes a third of the shuffles of [`transpose`](super::transpose).
#![allow(unsafe_code)]

use crate::backend::cpu::isa::{InstructionSet, Isa};
use crate::memory::ALIGNMENT as LINE_BYTES;
use std::arch::x86_64::{self as x86, __m256i};
use std::mem::MaybeUninit;

const VECTOR_BYTES: usize = size_of::<__m256i>();
const WIDEST_PANEL: usize = 32;
/// Taps scatter the rows. With this many channels at a time, reads and writes both stay in the cache.
const CHANNELS_AT_ONCE: usize = 16;

/// Says whether it has packed the panel, which needs AVX2 and enough rows. With `streams` the stores
/// bypass the cache where that is faster.
pub(super) fn transpose_panel<I: Isa, T: Copy>(
    isa: I,
    columns: &[T],
    panel: &mut [T],
    taps: usize,
    streams: bool,
) -> bool {
    let height = columns.len() / I::PANEL;
    assert!(panel.len() == height * I::PANEL && height.is_multiple_of(taps));
    let streams = streams
        && taps == 1
        && height * size_of::<T>() >= LINE_BYTES
        && panel.as_ptr().addr().is_multiple_of(VECTOR_BYTES);
    // One tap of many channels leaves the rows in order, just as many taps of one channel do.
    let taps = if taps == 1 { height } else { taps };
    if I::SET == InstructionSet::Portable || taps < side::<T>() {
        return false;
    }
    let (columns, panel) = (columns.as_ptr(), panel.as_mut_ptr());
    isa.vectorize(
        #[inline(always)]
        // SAFETY: the instructions, the sizes and the alignment were just checked.
        || unsafe {
            match streams {
                true => stream::<I, T>(columns, panel, height),
                false => store::<I, T>(columns, panel, height / taps, taps),
            }
        },
    );
    true
}

/// The elements in half a vector.
const fn side<T>() -> usize {
    VECTOR_BYTES / 2 / size_of::<T>()
}

/// Covers a length with steps, of which the last may overlap the one before.
#[inline(always)]
fn steps(length: usize, step: usize) -> impl Iterator<Item = usize> {
    (0..length.div_ceil(step)).map(move |index| (index * step).min(length - step))
}

/// # Safety
/// The processor has AVX2, both hold a panel of `channels * taps` rows, and the taps fill a square.
#[inline(always)]
unsafe fn store<I: Isa, T>(columns: *const T, panel: *mut T, channels: usize, taps: usize) {
    for first in (0..channels).step_by(CHANNELS_AT_ONCE) {
        for tap in steps(taps, side::<T>()) {
            for channel in first..channels.min(first + CHANNELS_AT_ONCE) {
                // SAFETY: passed on from the caller.
                unsafe {
                    let from = (columns.add(channel * taps + tap), channels * taps);
                    let to =
                        (panel.add((tap * channels + channel) * I::PANEL), channels * I::PANEL);
                    transpose_rows::<I, T, false>(from, to);
                }
            }
        }
    }
}

/// A line of each column is copied first, since columns a power of two apart evict each other.
///
/// # Safety
/// The processor has AVX2, both hold a panel whose columns fill a cache line, and `panel` is aligned
/// as a vector is.
#[inline(always)]
unsafe fn stream<I: Isa, T>(columns: *const T, panel: *mut T, height: usize) {
    const { assert!(I::PANEL <= WIDEST_PANEL) };
    let mut lines = MaybeUninit::<[__m256i; WIDEST_PANEL * LINE_BYTES / VECTOR_BYTES]>::uninit();
    let (lines, line) = (lines.as_mut_ptr().cast::<T>(), LINE_BYTES / size_of::<T>());
    // SAFETY: passed on from the caller, and each line is written before it is read.
    unsafe {
        for first in steps(height, line) {
            for column in 0..I::PANEL {
                let from = columns.add(column * height + first);
                lines.add(column * line).copy_from_nonoverlapping(from, line);
            }
            // Without this, the compiler would read the columns again in place of the copy.
            let lines = std::hint::black_box(lines);
            for row in steps(line, side::<T>()) {
                let to = (panel.add((first + row) * I::PANEL), I::PANEL);
                transpose_rows::<I, T, true>((lines.add(row), line), to);
            }
        }
        x86::_mm_sfence();
    }
}

/// Makes [`side`] rows of a panel. Each pointer comes with the distance to the next column or row.
///
/// # Safety
/// The processor has AVX2, the elements are within bounds, and with `STREAMS` the rows are aligned.
#[inline(always)]
unsafe fn transpose_rows<I: Isa, T, const STREAMS: bool>(
    (from, column_stride): (*const T, usize),
    (to, row_stride): (*mut T, usize),
) {
    let side = side::<T>();
    for first in (0..I::PANEL).step_by(2 * side) {
        // SAFETY: passed on from the caller.
        unsafe {
            let mut vectors = [x86::_mm256_setzero_si256(); 8];
            for (column, vector) in (first..).zip(&mut vectors[..side]) {
                let low = from.add(column * column_stride);
                *vector =
                    x86::_mm256_loadu2_m128i(low.add(side * column_stride).cast(), low.cast());
            }
            for _ in 0..side.ilog2() {
                let before = vectors;
                for pair in 0..side / 2 {
                    let (a, b) = (before[pair], before[pair + side / 2]);
                    (vectors[2 * pair], vectors[2 * pair + 1]) = match size_of::<T>() {
                        2 => (x86::_mm256_unpacklo_epi16(a, b), x86::_mm256_unpackhi_epi16(a, b)),
                        _ => (x86::_mm256_unpacklo_epi32(a, b), x86::_mm256_unpackhi_epi32(a, b)),
                    };
                }
            }
            for (row, &vector) in vectors[..side].iter().enumerate() {
                let to = to.add(row * row_stride + first).cast();
                match STREAMS {
                    true => x86::_mm256_stream_si256(to, vector),
                    false => x86::_mm256_storeu_si256(to, vector),
                }
            }
        }
    }
}
