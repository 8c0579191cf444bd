//! The innermost matrix kernel: a block of the result that stays in registers.
#![allow(unsafe_code)]

use super::isa::Isa;
use super::math;
use fearless_simd::{SimdBase, SimdFloat};

/// `ROWS` rows of the result, each `VECTORS` vectors wide.
#[derive(Clone, Copy)]
pub(super) struct Tile<I: Isa, const ROWS: usize, const VECTORS: usize> {
    isa: I,
    sums: [[I::Floats; VECTORS]; ROWS],
}

/// A place in a packed matrix: a row of one panel, and the distance to the next panel.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    pub(super) start: *const f32,
    pub(super) stride: usize,
}

/// # Safety
/// `LANES` floats are readable at `from`.
#[inline(always)]
unsafe fn load<I: Isa>(isa: I, from: *const f32) -> I::Floats {
    // SAFETY: passed on from the caller.
    isa.load(unsafe { std::slice::from_raw_parts(from, I::LANES) })
}

// Indexing by constants is what lets the compiler keep the arrays in registers.
#[allow(clippy::needless_range_loop)]
impl<I: Isa, const ROWS: usize, const VECTORS: usize> Tile<I, ROWS, VECTORS> {
    #[inline(always)]
    pub(super) fn zeros(isa: I) -> Self {
        Self { isa, sums: [[isa.splat(0.0); VECTORS]; ROWS] }
    }

    /// # Safety
    /// Each row is readable for the tile's width.
    #[inline(always)]
    pub(super) unsafe fn combine(
        &mut self,
        rows: [*const f32; ROWS],
        op: impl Fn(I::Floats, I::Floats) -> I::Floats,
    ) {
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                // SAFETY: passed on from the caller.
                let other = unsafe { load(self.isa, rows[row].add(vector * I::LANES)) };
                self.sums[row][vector] = op(self.sums[row][vector], other);
            }
        }
    }

    /// Adds the outer product of element `at` of the `rows` and row `k` of the panels.
    ///
    /// # Safety
    /// Each row has that element, and `VECTORS` vectors of panels have that row.
    #[inline(always)]
    pub(super) unsafe fn step(
        &mut self,
        rows: &[*const f32; ROWS],
        at: isize,
        b: Panels,
        k: usize,
    ) {
        let mut columns = [self.isa.splat(0.0); VECTORS];
        for vector in 0..VECTORS {
            let place = vector / 2 * b.stride + k * I::PANEL + vector % 2 * I::LANES;
            // SAFETY: passed on from the caller.
            columns[vector] = unsafe { load(self.isa, b.start.add(place)) };
        }
        for row in 0..ROWS {
            // SAFETY: passed on from the caller.
            let a = self.isa.splat(unsafe { *rows[row].wrapping_offset(at) });
            for vector in 0..VECTORS {
                self.sums[row][vector] = a.mul_add(columns[vector], self.sums[row][vector]);
            }
        }
    }

    /// [`step`](Self::step) for `length` elements that lie `stride` apart, from `first` on.
    ///
    /// # Safety
    /// As for `step`, for each of them.
    #[inline(always)]
    pub(super) unsafe fn accumulate(
        &mut self,
        rows: &[*const f32; ROWS],
        first: isize,
        stride: isize,
        b: Panels,
        length: usize,
    ) {
        const UNROLL: usize = 4;
        let (mut at, mut b) = (first, b);
        // SAFETY: passed on from the caller.
        unsafe {
            for _ in 0..length / UNROLL {
                for k in 0..UNROLL {
                    self.step(rows, at, b, k);
                    at = at.wrapping_add(stride);
                }
                b.start = b.start.wrapping_add(UNROLL * I::PANEL);
            }
            // As a loop of its own, the rest makes the compiler store the sums at each step.
            for k in 0..UNROLL - 1 {
                if k == length % UNROLL {
                    break;
                }
                self.step(rows, at, b, k);
                at = at.wrapping_add(stride);
            }
        }
    }

    #[inline(always)]
    pub(super) fn add(&mut self, other: &Self) {
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                self.sums[row][vector] += other.sums[row][vector];
            }
        }
    }

    #[inline(always)]
    pub(super) fn relu(&mut self) {
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                self.sums[row][vector] = math::relu(self.isa, self.sums[row][vector]);
            }
        }
    }

    /// # Safety
    /// Each row is writable for the tile's width.
    #[inline(always)]
    pub(super) unsafe fn store(&self, rows: [*mut f32; ROWS]) {
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                // SAFETY: passed on from the caller.
                let lanes = unsafe {
                    std::slice::from_raw_parts_mut(rows[row].add(vector * I::LANES), I::LANES)
                };
                self.sums[row][vector].store_slice(lanes);
            }
        }
    }
}

/// Asks for a cache line that will be needed soon. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(_address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}
