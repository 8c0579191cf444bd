//! Finds the outputs of a patch that [Winograd's method](super::winograd) would get wrong.
//!
//! Each of its 4×4 outputs takes rounding errors from all 6×6 inputs, and not just from its own 3×3
//! window. So an infinity, a NaN or a huge marker for missing data would spoil its neighbours.
//! The verdict rests on the patch alone, so it does not depend on how the work is shared out.

use crate::backend::cpu::isa::Isa;
use fearless_simd::{SimdBase, SimdFloat, SimdMask};

/// A window may be this much weaker than its patch. Its rounding error grows by as much.
const WIDEST_RANGE: f32 = 64.0;
/// Past this range no output is trusted: one whose window holds the outlier may give it no weight.
const MARKER_RANGE: f32 = 4096.0;

/// A bit for each output, at `6 * y + x`, where its window starts among the inputs.
pub(super) type Outputs = u32;

const LINE: Outputs = 0b1111;
const ALL: Outputs = LINE | LINE << 6 | LINE << 12 | LINE << 18;

/// The outputs that cannot be taken as they are interpolated.
#[derive(Clone, Copy, Default)]
pub(super) struct Exceptions {
    /// They have to be computed from their own window.
    pub(super) direct: Outputs,
    /// Their window is all zeros, so their sums are too. Sparse data has many.
    pub(super) empty: Outputs,
}

#[inline(always)]
pub(super) fn has(outputs: Outputs, y: usize, x: usize) -> bool {
    outputs >> (6 * y + x) & 1 == 1
}

/// Sums of squares, which clear nearly all patches for one instruction an input.
///
/// Every window holds a whole quarter of the 4×4 pixels in the middle. So if no quarter is weak, no
/// window is.
pub(super) struct Energies<I: Isa> {
    quarters: [I::Floats; 4],
    rest: I::Floats,
}

impl<I: Isa> Energies<I> {
    #[inline(always)]
    pub(super) fn new(isa: I) -> Self {
        // Sums that start as normal numbers stay so, and some processors are slow on the others.
        let least = isa.splat(f32::MIN_POSITIVE);
        Self { quarters: [least; 4], rest: least }
    }

    /// Takes in a vector of channels from each pixel of line `y`.
    #[inline(always)]
    pub(super) fn add_line(&mut self, y: usize, line: &[I::Floats; 6]) {
        for (x, &value) in line.iter().enumerate() {
            let sum = match (y, x) {
                (1..5, 1..5) => &mut self.quarters[(y - 1) / 2 * 2 + (x - 1) / 2],
                _ => &mut self.rest,
            };
            *sum = value.mul_add(value, *sum);
        }
    }

    /// Those of a patch with this many lines and pixels of output, or `None` if it takes
    /// [a closer look](inspect).
    #[inline(always)]
    pub(super) fn exceptions(&self, [lines, pixels]: [usize; 2]) -> Option<Exceptions> {
        let [a, b, c, d] = self.quarters;
        let total = (self.rest + (a + b) + (c + d)).reduce_sum();
        // Numbers whose squares overflow could do so in the method too.
        if !total.is_finite() {
            return Some(Exceptions { direct: ALL, empty: 0 });
        }
        // At an image's edge, some quarters stand for no output.
        let is_needed = [true, pixels > 2, lines > 2, pixels > 2 && lines > 2];
        let (least, mut is_even) = (total / (WIDEST_RANGE * WIDEST_RANGE), true);
        for (sums, is_needed) in self.quarters.iter().zip(is_needed) {
            is_even &= !is_needed || sums.reduce_sum() >= least;
        }
        is_even.then(Exceptions::default)
    }
}

/// Judges each window of a finite patch. `peaks` has each pixel's largest magnitudes, lane by lane.
#[inline(always)]
pub(super) fn inspect<I: Isa>(isa: I, peaks: &[I::Floats; 36]) -> Exceptions {
    let mut highest = isa.splat(0.0);
    for &peak in peaks {
        highest = highest.max(peak);
    }
    let highest = highest.reduce_max();
    let nonzero = windows_above(isa, peaks, 0.0);
    let mut direct = nonzero & !windows_above(isa, peaks, highest / WIDEST_RANGE);
    if direct != 0 && nonzero & !windows_above(isa, peaks, highest / MARKER_RANGE) != 0 {
        direct = nonzero;
    }
    Exceptions { direct, empty: ALL & !nonzero }
}

/// The outputs whose windows hold a pixel above this magnitude.
#[inline(always)]
fn windows_above<I: Isa>(isa: I, peaks: &[I::Floats; 36], magnitude: f32) -> Outputs {
    let mut pixels = 0u64;
    for peak in peaks.iter().rev() {
        pixels = 2 * pixels + u64::from(peak.simd_gt(isa.splat(magnitude)).any_true());
    }
    windows_with(pixels)
}

/// The outputs whose windows hold any of these pixels.
#[inline(always)]
fn windows_with(pixels: u64) -> Outputs {
    let across = pixels | pixels >> 1 | pixels >> 2;
    (across | across >> 6 | across >> 12) as Outputs & ALL
}

#[cfg(test)]
pub(super) mod tests;
