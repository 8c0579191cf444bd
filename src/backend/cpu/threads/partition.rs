//! How work is divided among threads. These are pure functions, so any machine can test them for any
//! number of cores. No result depends on what they choose.
//!
//! A *cost* is in multiply-adds of the matrix kernel, of which a core does 30,000 to 140,000 in a
//! microsecond.

use std::ops::Range;

/// Less work is not worth the system call that wakes a worker.
pub(crate) const MIN_COST_TO_WAKE: usize = 1 << 20;
/// What one more thread adds to a loop: the mail, and the data that it fetches from other cores.
const COST_OF_A_THREAD: usize = 1 << 17;
/// The same if the thread has just computed its part of the data, which would otherwise have to move.
const COST_OF_A_KEPT_THREAD: usize = 1 << 14;

/// Less work never gets a second thread.
pub(super) const MIN_SHARED_COST: usize = 4 * COST_OF_A_KEPT_THREAD;

/// More tasks than threads balance the load when a thread is late or slow.
const MAX_TASKS_PER_THREAD: usize = 4;
/// Stealing a smaller task would cost more in cache misses than waiting for it does.
const MIN_COST_TO_STEAL: usize = 1 << 22;

/// The number of threads that minimises `cost / threads + threads * overhead`. The loop before ran on
/// `last_threads` of them.
#[inline(always)]
pub(crate) fn threads_for(cost: usize, last_threads: usize, most: usize) -> usize {
    let best = |overhead: usize| (cost / overhead).isqrt();
    best(COST_OF_A_THREAD).max(best(COST_OF_A_KEPT_THREAD).min(last_threads)).clamp(1, most)
}

pub(crate) fn tasks_per_thread(cost: usize, threads: usize) -> usize {
    let most = if threads > 1 { MAX_TASKS_PER_THREAD } else { 1 };
    (cost / threads / MIN_COST_TO_STEAL).clamp(1, most)
}

/// One of `count` parts of `0..length`, whose lengths differ by at most 1.
#[inline(always)]
pub(crate) fn share(length: usize, count: usize, index: usize) -> Range<usize> {
    length * index / count..length * (index + 1) / count
}

/// As [`share`], for a range that is cut only at multiples of `unit` from its start.
#[inline(always)]
pub(crate) fn share_of(
    whole: &Range<usize>,
    unit: usize,
    count: usize,
    index: usize,
) -> Range<usize> {
    let units = share(whole.len().div_ceil(unit), count, index);
    whole.start + units.start * unit..whole.end.min(whole.start + units.end * unit)
}

/// Into how many parts to cut the rows and the columns of each of `batch` products, so that the
/// slowest thread is done first. Columns are cut at multiples of `unit`.
pub(crate) fn product_grid([batch, m, n]: [usize; 3], unit: usize, threads: usize) -> [usize; 2] {
    /// Fetching an element of A from the core that computed it, and one of B from the shared cache.
    const COST_OF_A: usize = 32;
    const COST_OF_B: usize = 4;
    let time = |&[row_parts, column_parts]: &[usize; 2]| {
        let (rows, columns) =
            (m.div_ceil(row_parts), n.div_ceil(unit).div_ceil(column_parts) * unit);
        let foreign_rows = rows - rows / column_parts;
        let block = rows * columns + COST_OF_A * foreign_rows + COST_OF_B * columns;
        (batch * row_parts * column_parts).div_ceil(threads).saturating_mul(block)
    };
    let grids = (1..=threads.min(n.div_ceil(unit))).flat_map(|column_parts| {
        let fewest = threads / (batch * column_parts);
        [fewest, threads / column_parts].map(|row_parts| [row_parts.clamp(1, m), column_parts])
    });
    grids.min_by_key(time).unwrap_or([1, 1])
}

/// A batch that a group of kernels is to work on.
#[derive(Clone, Copy)]
pub(crate) struct Batch {
    pub(crate) items: usize,
    pub(crate) cost: usize,
    /// The most that the kernels pass to each other at once.
    pub(crate) local_bytes: usize,
    /// With fewer items at a time, the kernels would spend a noticeable share on their weights.
    pub(crate) efficient_items: usize,
}

/// `None` if it is better to split each kernel by itself, as with too few items to go round.
pub(crate) fn items_per_microbatch(batch: Batch, most_threads: usize) -> Option<usize> {
    /// This leaves room for weights in the smallest second-level caches.
    const CACHED_BYTES: usize = 256 << 10;
    let Batch { items, cost, local_bytes, efficient_items } = batch;
    let threads = threads_for(cost, 1, most_threads);
    let each = items.div_ceil(threads);
    let is_balanced = items >= (each * threads) - (each * threads) / 8;
    // A third of the efficient size still beats a barrier after each kernel.
    if !is_balanced || 3 * each < efficient_items {
        return None;
    }
    let rounds = (local_bytes / threads).div_ceil(CACHED_BYTES).min(each / efficient_items).max(1);
    Some(each.div_ceil(rounds))
}
