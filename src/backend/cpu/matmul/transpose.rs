//! Transposing a square of floats, as wide as a vector, in the registers.
#![allow(unsafe_code)]

use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::simd::{LINE, load_first, prefetch, store};
use fearless_simd::SimdBase;

/// How far along its lines memory is asked for. There are too many for a prefetcher to follow.
const AHEAD: usize = 8 * LINE;

/// Reads `lines` of `length` floats, which start `stride` apart. For each position along them it
/// writes a whole vector to its place, with zeros for the lines that are lacking.
#[inline(always)]
// Indexing by constants is what lets the compiler keep the array in registers.
#[allow(clippy::needless_range_loop)]
pub(super) fn transpose<I: Isa>(
    isa: I,
    (from, start, stride): (&[f32], usize, isize),
    [lines, length]: [usize; 2],
    to: &mut [f32],
    places: &[usize; LINE],
) {
    assert!((1..=I::LANES).contains(&lines) && (1..=I::LANES).contains(&length));
    let last = start.wrapping_add_signed((lines - 1) as isize * stride);
    assert!(start.max(last) < from.len() && length <= from.len() - start.max(last));
    let mut square = [isa.splat(0.0); LINE];
    for line in 0..I::LANES {
        if line < lines {
            let from = from.as_ptr().wrapping_add(start).wrapping_offset(line as isize * stride);
            prefetch(from.wrapping_add(AHEAD));
            // SAFETY: it lies between the first line and the last, which were just checked.
            square[line] = unsafe { load_first(isa, from, length) };
        }
    }
    // Each perfect shuffle moves one bit of the line's number into the lane's.
    for _ in 0..I::LANES.ilog2() {
        let before = square;
        for pair in 0..I::LANES / 2 {
            (square[2 * pair], square[2 * pair + 1]) =
                before[pair].interleave(before[pair + I::LANES / 2]);
        }
    }
    for position in 0..I::LANES {
        if position < length {
            // SAFETY: the slice is a vector long.
            unsafe {
                store::<I>(square[position], to[places[position]..][..I::LANES].as_mut_ptr())
            };
        }
    }
}
