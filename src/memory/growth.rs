//! An assertion for users' tests. Tests run side by side, so it counts by thread.

use super::Snapshot;
use super::counting::bytes_of_thread;
use std::cell::Cell;
use std::hint::black_box;

/// After these calls both banks are committed, and a GPU's graphs are built.
const WARM_UPS: usize = 4;
/// Within these calls, a `Vec` that grows in each of them has to double.
const REPEATS: usize = 32;

thread_local! {
    /// What this thread has taken for blocks, less what it has given back.
    static BLOCK_BYTES: Cell<usize> = const { Cell::new(0) };
}

pub(super) fn record(before: usize, now: usize) {
    BLOCK_BYTES.set(BLOCK_BYTES.get().wrapping_add(now.wrapping_sub(before)));
}

/// Calls `work` 4 times to warm up and then 32 times more, and panics if those left the heap or the
/// blocks larger. Only this thread counts, so other tests may run meanwhile.
///
/// ```
/// use steadygraph::memory::{CountingAllocator, assert_no_growth};
///
/// #[global_allocator]
/// static ALLOCATOR: CountingAllocator = CountingAllocator::SYSTEM;
///
/// assert_no_growth(|| drop(vec![0u8; 100]));
/// ```
///
/// # Panics
/// Also if no [`CountingAllocator`](super::CountingAllocator) is the global allocator, since it
/// could then miss any leak.
#[track_caller]
pub fn assert_no_growth(mut work: impl FnMut()) {
    let counts = || [bytes_of_thread(), BLOCK_BYTES.get()];
    let (start, probe) = (counts(), black_box(Box::new(0u8)));
    assert!(
        counts() != start,
        "`assert_no_growth` needs `#[global_allocator] static ALLOCATOR: CountingAllocator = CountingAllocator::SYSTEM;`"
    );
    drop(probe);

    (0..WARM_UPS).for_each(|_| work());
    let (snapshot, before) = (Snapshot::take(), counts());
    (0..REPEATS).for_each(|_| work());
    let after = counts();
    let [heap, blocks] = [0, 1].map(|which| after[which].wrapping_sub(before[which]).cast_signed());
    assert!(
        heap <= 0 && blocks <= 0,
        "{REPEATS} calls added {heap} bytes to the heap and {blocks} to blocks; in the whole process:\n{}",
        Snapshot::take().since(&snapshot)
    );
}
