//! Finds the outputs of a patch that [Winograd's method](super::winograd) would get wrong.
//!
//! Each of the 4×4 outputs takes rounding errors from all 6×6 inputs, and not just from its own 3×3
//! window. So an infinity, a NaN or a huge marker for missing data would spoil its neighbours. The
//! decision rests on the patch alone, so it does not depend on the number of threads.

use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::vector::{Mask, Vector};

/// A window's magnitude may be this many times below its patch's. Its relative error grows as much.
const MAX_RANGE: f32 = 64.0;
/// Past this range no output is trusted: one whose window holds the outlier may give it no weight.
const MARKER_RANGE: f32 = 4096.0;

/// A bit for each output, at `6 * y + x`, where its window starts among the inputs.
pub(super) type OutputMask = u32;

const ROW: OutputMask = 0b1111;
const ALL: OutputMask = ROW | ROW << 6 | ROW << 12 | ROW << 18;

/// The outputs that cannot be taken from the output transform as they are.
#[derive(Clone, Copy, Default)]
pub(super) struct Exceptions {
    /// These have to be computed directly from their own window.
    pub(super) direct: OutputMask,
    /// These have a window of zeros, so their sums are zero too. Sparse data has many.
    pub(super) empty: OutputMask,
}

#[inline(always)]
pub(super) fn has(outputs: OutputMask, y: usize, x: usize) -> bool {
    outputs >> (6 * y + x) & 1 == 1
}

/// Sums of squares, which clear nearly all patches for one instruction an input.
///
/// Every window holds a whole quarter of the 4×4 pixels in the middle. So if no quarter is weak, no
/// window is.
pub(super) struct Energies<I: Isa> {
    quarters: [I::Vector; 4],
    rest: I::Vector,
}

impl<I: Isa> Energies<I> {
    #[inline(always)]
    pub(super) fn new(isa: I) -> Self {
        // Sums that start as normal numbers stay so, and some processors are slow on the others.
        let least = isa.splat(f32::MIN_POSITIVE);
        Self { quarters: [least; 4], rest: least }
    }

    /// Adds a vector of channels from each pixel of row `y`.
    #[inline(always)]
    pub(super) fn add_row(&mut self, y: usize, row: &[I::Vector; 6]) {
        for (x, &value) in row.iter().enumerate() {
            let sum = match (y, x) {
                (1..5, 1..5) => &mut self.quarters[(y - 1) / 2 * 2 + (x - 1) / 2],
                _ => &mut self.rest,
            };
            *sum = value.mul_add(value, *sum);
        }
    }

    /// The exceptions of a patch whose output has this size, or `None` if it has to be
    /// [inspected](inspect).
    #[inline(always)]
    pub(super) fn exceptions(&self, [height, width]: [usize; 2]) -> Option<Exceptions> {
        let [a, b, c, d] = self.quarters;
        let total = (self.rest + (a + b) + (c + d)).reduce_sum();
        // Numbers whose squares overflow could do so in the method too.
        if !total.is_finite() {
            return Some(Exceptions { direct: ALL, empty: 0 });
        }
        // At an image's edge, some quarters stand for no output.
        let is_needed = [true, width > 2, height > 2, width > 2 && height > 2];
        let (least, mut is_even) = (total / (MAX_RANGE * MAX_RANGE), true);
        for (sums, is_needed) in self.quarters.iter().zip(is_needed) {
            is_even &= !is_needed || sums.reduce_sum() >= least;
        }
        is_even.then(Exceptions::default)
    }
}

/// Judges each window of a finite patch. `peaks` has each pixel's largest magnitudes, lane by lane.
#[inline(always)]
pub(super) fn inspect<I: Isa>(isa: I, peaks: &[I::Vector; 36]) -> Exceptions {
    let mut highest = isa.splat(0.0);
    for &peak in peaks {
        highest = highest.max(peak);
    }
    let highest = highest.reduce_max();
    let nonzero = windows_above(isa, peaks, 0.0);
    let mut direct = nonzero & !windows_above(isa, peaks, highest / MAX_RANGE);
    if direct != 0 && nonzero & !windows_above(isa, peaks, highest / MARKER_RANGE) != 0 {
        direct = nonzero;
    }
    Exceptions { direct, empty: ALL & !nonzero }
}

/// The outputs whose windows hold a pixel above this magnitude.
#[inline(always)]
fn windows_above<I: Isa>(isa: I, peaks: &[I::Vector; 36], magnitude: f32) -> OutputMask {
    let mut pixels = 0u64;
    for peak in peaks.iter().rev() {
        pixels = 2 * pixels + u64::from(peak.simd_gt(isa.splat(magnitude)).any_true());
    }
    windows_with(pixels)
}

/// The outputs whose windows hold any of these pixels.
#[inline(always)]
fn windows_with(pixels: u64) -> OutputMask {
    let across = pixels | pixels >> 1 | pixels >> 2;
    (across | across >> 6 | across >> 12) as OutputMask & ALL
}

#[cfg(test)]
pub(super) mod tests;
