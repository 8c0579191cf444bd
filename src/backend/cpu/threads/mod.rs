//! Spreads a kernel's work over threads: [`partition`] decides the shares, and [`pool`] runs them.
#![allow(unsafe_code)]

pub(super) mod partition;
mod pool;
mod scratch;
#[cfg(test)]
mod tests;

pub(super) use pool::ThreadPool;
pub(super) use scratch::{MAX_SCRATCH_ROWS, MIN_SCRATCH_ROWS, Scratch, ScratchRow, bump};

use partition::{MIN_COST_TO_WAKE, share_of, tasks_per_thread};
use pool::ParallelFor;
use std::ops::Range;

/// The calling thread with its scratch memory, and the pool's workers that may join it.
pub(super) struct Team<'a> {
    pool: Option<&'a ThreadPool>,
    scratch: &'a mut Scratch,
    /// How many threads the last parallel loop had. Their caches hold its results.
    last_threads: usize,
}

impl<'a> Team<'a> {
    #[inline(always)]
    pub(super) fn new(pool: &'a ThreadPool, scratch: &'a mut Scratch) -> Self {
        Self { pool: Some(pool), scratch, last_threads: 1 }
    }

    /// For work that is itself a task of a parallel loop.
    pub(super) fn alone(scratch: &'a mut Scratch) -> Self {
        Self { pool: None, scratch, last_threads: 1 }
    }

    /// How many threads work of this cost gets.
    #[inline(always)]
    pub(super) fn threads_for(&self, cost: usize) -> usize {
        let Some(pool) = self.pool.filter(|_| cost >= partition::MIN_SHARED_COST) else { return 1 };
        let [started, awake] = pool.current().started_and_awake();
        let most = if cost >= MIN_COST_TO_WAKE { started } else { awake };
        partition::threads_for(cost, self.last_threads, most)
    }

    /// Calls `task` with each index below `count`, in any order, and with the number of its thread.
    /// There are `threads` of those at most, which must come from [`threads_for`](Self::threads_for).
    #[inline(always)]
    pub(super) fn spread(
        &mut self,
        threads: usize,
        count: usize,
        task: impl Fn(usize, usize, &mut Scratch) + Sync,
    ) {
        match self.pool.filter(|_| threads.min(count) > 1) {
            Some(pool) => {
                self.last_threads = threads.min(count);
                let job = ParallelFor { task: &task, count, threads: self.last_threads };
                pool.current().run(&job, self.scratch);
            }
            None => (0..count).for_each(|index| task(index, 0, self.scratch)),
        }
    }

    /// Calls `task` once for each index below `count`, in any order.
    #[inline(always)]
    pub(super) fn for_each(
        &mut self,
        cost: usize,
        count: usize,
        task: impl Fn(usize, &mut Scratch) + Sync,
    ) {
        self.spread(self.threads_for(cost), count, move |index, _, scratch| task(index, scratch));
    }

    /// Splits `0..length` at multiples of `unit`, and calls `task` with each range.
    #[inline(always)]
    pub(super) fn for_each_range(
        &mut self,
        cost: usize,
        length: usize,
        unit: usize,
        task: impl Fn(Range<usize>, &mut Scratch) + Sync,
    ) {
        let threads = self.threads_for(cost);
        if threads == 1 || length <= unit {
            return task(0..length, self.scratch);
        }
        let count = (threads * tasks_per_thread(cost, threads)).min(length.div_ceil(unit));
        self.spread(threads, count, move |index, _, scratch| {
            task(share_of(&(0..length), unit, count, index), scratch)
        });
    }

    /// Splits a slice likewise. `task` gets the start and the elements of each chunk.
    #[inline(always)]
    pub(super) fn for_each_chunk<T: Send>(
        &mut self,
        cost: usize,
        output: &mut [T],
        unit: usize,
        task: impl Fn(usize, &mut [T], &mut Scratch) + Sync,
    ) {
        let (length, output) = (output.len(), SharedOutput::new(output));
        self.for_each_range(
            cost,
            length,
            unit,
            #[inline(always)]
            move |range, scratch| {
                // SAFETY: the parts do not overlap.
                task(range.start, unsafe { output.part(range.start, range.len()) }, scratch)
            },
        );
    }
}

/// A slice of which several tasks each write their own part.
pub(super) struct SharedOutput<'a, T> {
    start: *mut T,
    length: usize,
    borrow: std::marker::PhantomData<&'a mut [T]>,
}

// SAFETY: the only access is through `part` and `as_ptr`, whose users keep the threads apart.
unsafe impl<T: Send> Sync for SharedOutput<'_, T> {}

impl<'a, T> SharedOutput<'a, T> {
    #[inline(always)]
    pub(super) fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), length: slice.len(), borrow: std::marker::PhantomData }
    }

    #[inline(always)]
    pub(super) fn as_ptr(&self) -> *mut T {
        self.start
    }

    /// # Safety
    /// Nothing else touches the part while the result is in use.
    #[inline(always)]
    pub(super) unsafe fn part(&self, start: usize, length: usize) -> &'a mut [T] {
        assert!(start + length <= self.length);
        // SAFETY: the part is in bounds, and the caller vouches that it is theirs alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), length) }
    }
}
