//! The microkernel: accumulates a tile of the output in registers.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use super::inline_asm::{try_add_row, try_unrolled_loop};
use super::panels::{LoopState, Panels, Prefetch};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::math;
use crate::backend::cpu::narrow::Weight;
use crate::backend::cpu::simd::{load, load_masked, prefetch, store, store_masked};
use crate::backend::cpu::vector::Vector;
use crate::compile::kernel::Clamp;

/// A narrow tile has little arithmetic in a step, so it takes this many at once where it can.
pub(super) const RUN: usize = 4;

/// `ROWS` rows of the result, each `VECTORS` vectors wide.
#[derive(Clone, Copy)]
pub(crate) struct Tile<I: Isa, const ROWS: usize, const VECTORS: usize> {
    pub(crate) isa: I,
    sums: [[I::Vector; VECTORS]; ROWS],
    /// The lanes of each row's last vector that are part of the result.
    last: usize,
}

// Indexing by constants is what lets the compiler keep the arrays in registers.
#[allow(clippy::needless_range_loop)]
impl<I: Isa, const ROWS: usize, const VECTORS: usize> Tile<I, ROWS, VECTORS> {
    #[inline(always)]
    pub(crate) fn zeros(isa: I, width: usize) -> Self {
        Self::of(isa, [[isa.splat(0.0); VECTORS]; ROWS], width)
    }

    #[inline(always)]
    pub(crate) fn of(isa: I, sums: [[I::Vector; VECTORS]; ROWS], width: usize) -> Self {
        Self { isa, sums, last: width - (VECTORS - 1) * I::LANES }
    }

    /// # Safety
    /// Each row is readable for the tile's width.
    #[inline(always)]
    pub(crate) unsafe fn combine(
        &mut self,
        rows: [*const f32; ROWS],
        op: impl Fn(I::Vector, I::Vector) -> I::Vector,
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
    /// The values are readable for the tile's width.
    #[inline(always)]
    pub(crate) unsafe fn combine_broadcast(
        &mut self,
        values: *const f32,
        op: impl Fn(I::Vector, I::Vector) -> I::Vector,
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
    unsafe fn vector_of(&self, row: *const f32, vector: usize) -> I::Vector {
        let from = row.wrapping_add(vector * I::LANES);
        // SAFETY: passed on from the caller.
        unsafe {
            match vector + 1 < VECTORS {
                true => load(self.isa, from),
                false => load_masked(self.isa, from, self.last),
            }
        }
    }

    /// Adds each of the rows times the same factors.
    ///
    /// # Safety
    /// All are readable for the tile's width.
    #[inline(always)]
    pub(crate) unsafe fn add_scaled(&mut self, rows: [*const f32; ROWS], factors: *const f32) {
        for vector in 0..VECTORS {
            // SAFETY: passed on from the caller.
            unsafe {
                let factor = self.vector_of(factors, vector);
                for row in 0..ROWS {
                    let term = self.vector_of(rows[row], vector);
                    self.sums[row][vector] = term.mul_add(factor, self.sums[row][vector]);
                }
            }
        }
    }

    /// Adds the outer product of element `at` of the `rows` and row `k` of the panels.
    ///
    /// # Safety
    /// Each row has that element, and `VECTORS` vectors of panels have that row.
    #[inline(always)]
    pub(crate) unsafe fn rank1_update<T: Weight>(
        &mut self,
        rows: &[*const f32; ROWS],
        at: isize,
        b: Panels<T>,
        k: usize,
    ) {
        let mut columns = [self.isa.splat(0.0); VECTORS];
        for vector in 0..VECTORS {
            let place = vector / 2 * b.stride + k * I::PANEL + vector % 2 * I::LANES;
            // SAFETY: passed on from the caller.
            columns[vector] = unsafe { T::load(self.isa, b.start.add(place)) };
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

    /// Does a [`rank1_update`](Self::rank1_update) for each of the strides, which lead from one
    /// element of A's rows to the next. The rows of B are `ldb` apart.
    ///
    /// The loop is deliberately plain. Unrolled, the compiler keeps a pointer for each row and
    /// iteration in memory, and nested, it may store the sums at each step. The exception is `has_runs`,
    /// which says that all strides but every [`RUN`]th are 1.
    ///
    /// # Safety
    /// As for `rank1_update`, at every step.
    #[inline(always)]
    pub(super) unsafe fn accumulate<T: Weight>(
        &mut self,
        (rows, strides): (&[*const f32; ROWS], &[isize]),
        (mut b, ldb): (Panels<T>, isize),
        fetch: Prefetch,
        has_runs: bool,
    ) {
        #[cfg_attr(not(target_arch = "x86_64"), allow(unused_mut))]
        let mut state = LoopState { at: 0, strides, b: b.start.cast(), fetch };
        #[cfg(target_arch = "x86_64")]
        if const { size_of::<T>() == size_of::<f32>() } {
            // SAFETY: passed on from the caller.
            unsafe { try_unrolled_loop(self.isa, &mut self.sums, (rows, ldb), &mut state) };
        }
        let LoopState { mut at, mut strides, b: start, mut fetch } = state;
        b.start = start.cast();
        if has_runs && ldb == I::PANEL as isize {
            let runs;
            (runs, strides) = strides.as_chunks::<RUN>();
            for run in runs {
                prefetch(fetch.start);
                fetch.start = fetch.start.wrapping_add(RUN * fetch.step);
                for step in 0..RUN {
                    // SAFETY: passed on from the caller.
                    unsafe { self.rank1_update(rows, at.wrapping_add(step as isize), b, step) };
                }
                at = at.wrapping_add(run[RUN - 1] + RUN as isize - 1);
                b.start = b.start.wrapping_add(RUN * I::PANEL);
            }
        }
        for &stride in strides {
            prefetch(fetch.start);
            fetch.start = fetch.start.wrapping_add(fetch.step);
            // SAFETY: passed on from the caller.
            unsafe { self.rank1_update(rows, at, b, 0) };
            (at, b.start) = (at.wrapping_add(stride), b.start.wrapping_offset(ldb));
        }
    }

    #[inline(always)]
    pub(crate) fn add(&mut self, other: &Self) {
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                self.sums[row][vector] += other.sums[row][vector];
            }
        }
    }

    #[inline(always)]
    pub(crate) fn map(&mut self, function: impl Fn(I::Vector) -> I::Vector) {
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                self.sums[row][vector] = function(self.sums[row][vector]);
            }
        }
    }

    #[inline(always)]
    pub(crate) fn clamp(&mut self, [low, high]: Clamp) {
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
    pub(crate) unsafe fn store(&self, rows: [*const f32; ROWS]) {
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                let (sums, to) =
                    (self.sums[row][vector], rows[row].cast_mut().wrapping_add(vector * I::LANES));
                // SAFETY: passed on from the caller.
                unsafe {
                    match vector + 1 < VECTORS {
                        true => store::<I>(sums, to),
                        false => store_masked(self.isa, sums, to, self.last),
                    }
                }
            }
        }
    }
}
