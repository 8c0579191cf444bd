//! Transposes a square of floats, as wide as a vector, in registers.
#![allow(unsafe_code)]

use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::narrow::Packable;
use crate::backend::cpu::simd::{CACHE_LINE, prefetch};
use crate::backend::cpu::vector::Vector;

/// The prefetch distance along a row. The hardware prefetcher cannot follow so many rows.
const AHEAD: usize = 8 * CACHE_LINE;

/// Reads `rows` rows of `length` floats, which start `stride` apart. Writes each column as a whole
/// vector at its entry of `places`, with zeros for the missing rows.
#[inline(always)]
// Indexing by constants is what lets the compiler keep the array in registers.
#[allow(clippy::needless_range_loop)]
pub(super) fn transpose<I: Isa, T: Packable>(
    isa: I,
    (from, start, stride): (&[T], usize, isize),
    [rows, length]: [usize; 2],
    to: &mut [T],
    places: &[usize; CACHE_LINE],
) {
    assert!((1..=I::LANES).contains(&rows) && (1..=I::LANES).contains(&length));
    let last = start.wrapping_add_signed((rows - 1) as isize * stride);
    assert!(start.max(last) < from.len() && length <= from.len() - start.max(last));
    let mut square = [isa.splat(0.0); CACHE_LINE];
    for row in 0..I::LANES {
        if row < rows {
            let from = from.as_ptr().wrapping_add(start).wrapping_offset(row as isize * stride);
            prefetch(from.cast::<f32>().wrapping_add(AHEAD));
            // SAFETY: the row lies between the first and the last, which were just checked.
            square[row] = unsafe { T::load_first(isa, from, length) };
        }
    }
    transpose_square::<I>(&mut square);
    for position in 0..I::LANES {
        if position < length {
            T::store(isa, square[position], &mut to[places[position]..]);
        }
    }
}

/// Transposes the first `LANES` vectors.
#[inline(always)]
pub(crate) fn transpose_square<I: Isa>(square: &mut [I::Vector; CACHE_LINE]) {
    // Each perfect shuffle moves one bit of the row's index into the lane's.
    for _ in 0..I::LANES.ilog2() {
        let before = *square;
        for pair in 0..I::LANES / 2 {
            (square[2 * pair], square[2 * pair + 1]) =
                before[pair].interleave(before[pair + I::LANES / 2]);
        }
    }
}
