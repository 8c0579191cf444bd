//! The innermost matrix kernel: a block of the result that stays in registers.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use super::inline_asm::{take_turns, try_add_row};
use super::operands::{Fetch, Panels, Progress};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::math;
use crate::backend::cpu::simd::{load, load_first, prefetch, store, store_first};
use crate::compile::kernel::Bounds;
use fearless_simd::SimdFloat;

/// `ROWS` rows of the result, each `VECTORS` vectors wide.
#[derive(Clone, Copy)]
pub(super) struct Tile<I: Isa, const ROWS: usize, const VECTORS: usize> {
    isa: I,
    sums: [[I::Floats; VECTORS]; ROWS],
    /// The lanes of each row's last vector that are part of the result.
    last: usize,
}

// Indexing by constants is what lets the compiler keep the arrays in registers.
#[allow(clippy::needless_range_loop)]
impl<I: Isa, const ROWS: usize, const VECTORS: usize> Tile<I, ROWS, VECTORS> {
    #[inline(always)]
    pub(super) fn zeros(isa: I, width: usize) -> Self {
        Self {
            isa,
            sums: [[isa.splat(0.0); VECTORS]; ROWS],
            last: width - (VECTORS - 1) * I::LANES,
        }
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
                let other = unsafe { self.vector_of(rows[row], vector) };
                self.sums[row][vector] = op(self.sums[row][vector], other);
            }
        }
    }

    /// [`combine`](Self::combine) with the same values for each row.
    ///
    /// # Safety
    /// They are readable for the tile's width.
    #[inline(always)]
    pub(super) unsafe fn combine_all(
        &mut self,
        values: *const f32,
        op: impl Fn(I::Floats, I::Floats) -> I::Floats,
    ) {
        for vector in 0..VECTORS {
            // SAFETY: passed on from the caller.
            let other = unsafe { self.vector_of(values, vector) };
            for row in 0..ROWS {
                self.sums[row][vector] = op(self.sums[row][vector], other);
            }
        }
    }

    /// # Safety
    /// The row is readable for the tile's width.
    #[inline(always)]
    unsafe fn vector_of(&self, row: *const f32, vector: usize) -> I::Floats {
        let from = row.wrapping_add(vector * I::LANES);
        // SAFETY: passed on from the caller.
        unsafe {
            match vector + 1 < VECTORS {
                true => load(self.isa, from),
                false => load_first(self.isa, from, self.last),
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
            #[cfg(target_arch = "x86_64")]
            if ROWS > 4
                // SAFETY: passed on from the caller.
                && unsafe { try_add_row(self.isa, &mut self.sums[row], &columns, (rows[row], at)) }
            {
                continue;
            }
            // SAFETY: passed on from the caller.
            let a = self.isa.splat(unsafe { *rows[row].wrapping_offset(at) });
            for vector in 0..VECTORS {
                self.sums[row][vector] = a.mul_add(columns[vector], self.sums[row][vector]);
            }
        }
    }

    /// [`step`](Self::step) for the first elements and those that the strides lead on to, with rows of
    /// `b` that are `pitch` apart.
    ///
    /// The loop is plain. Unrolled, the compiler keeps a pointer for each row and turn in memory, and
    /// nested, it may store the sums at each step.
    ///
    /// # Safety
    /// As for `step`, for each of them.
    #[inline(always)]
    pub(super) unsafe fn accumulate(
        &mut self,
        (rows, strides): (&[*const f32; ROWS], &[isize]),
        (mut b, pitch): (Panels, isize),
        fetch: Fetch,
    ) {
        #[cfg_attr(not(target_arch = "x86_64"), allow(unused_mut))]
        let mut progress = Progress { at: 0, strides, b: b.start, fetch };
        #[cfg(target_arch = "x86_64")]
        // SAFETY: passed on from the caller.
        unsafe {
            take_turns(self.isa, &mut self.sums, (rows, pitch), &mut progress);
        }
        let Progress { mut at, strides, b: start, mut fetch } = progress;
        b.start = start;
        for &stride in strides {
            prefetch(fetch.start);
            fetch.start = fetch.start.wrapping_add(fetch.pace);
            // SAFETY: passed on from the caller.
            unsafe { self.step(rows, at, b, 0) };
            (at, b.start) = (at.wrapping_add(stride), b.start.wrapping_offset(pitch));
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
    pub(super) fn map(&mut self, function: impl Fn(I::Floats) -> I::Floats) {
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                self.sums[row][vector] = function(self.sums[row][vector]);
            }
        }
    }

    #[inline(always)]
    pub(super) fn clamp(&mut self, [low, high]: Bounds) {
        let isa = self.isa;
        if let Some(low) = low {
            self.map(
                #[inline(always)]
                |x| math::at_least(isa, low, x),
            );
        }
        if let Some(high) = high {
            self.map(
                #[inline(always)]
                |x| math::at_most(isa, high, x),
            );
        }
    }

    /// # Safety
    /// Each row is writable for the tile's width.
    #[inline(always)]
    pub(super) unsafe fn store(&self, rows: [*mut f32; ROWS]) {
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                let (sums, to) =
                    (self.sums[row][vector], rows[row].wrapping_add(vector * I::LANES));
                // SAFETY: passed on from the caller.
                unsafe {
                    match vector + 1 < VECTORS {
                        true => store::<I>(sums, to),
                        false => store_first(self.isa, sums, to, self.last),
                    }
                }
            }
        }
    }
}
