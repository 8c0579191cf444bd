//! A global allocator that counts.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
/// Requests that the inner allocator could not meet.
pub(super) static FAILURES: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// This counter has no destructor, so using it never allocates.
    static BYTES_OF_THREAD: Cell<usize> = const { Cell::new(0) };
}

/// An allocator with counters, for programs that want to check their own heap.
///
/// ```
/// use steadygraph::memory::{CountingAllocator, HeapUsage};
///
/// #[global_allocator]
/// static ALLOCATOR: CountingAllocator = CountingAllocator::SYSTEM;
///
/// let before = HeapUsage::now();
/// let kept = std::hint::black_box(vec![0u8; 100]);
/// assert_eq!(HeapUsage::now().live_bytes, before.live_bytes + kept.len());
/// ```
#[derive(Debug)]
pub struct CountingAllocator<A = System>(A);

impl CountingAllocator {
    /// Counts for the system's allocator.
    pub const SYSTEM: Self = Self(System);
}

impl<A: GlobalAlloc> CountingAllocator<A> {
    /// Counts for another allocator, such as jemalloc.
    pub const fn new(allocator: A) -> Self {
        Self(allocator)
    }
}

/// The heap's counters, over all threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeapUsage {
    /// Bytes allocated and not yet freed.
    pub live_bytes: usize,
    /// Allocations and reallocations since the start.
    pub allocations: u64,
}

impl HeapUsage {
    /// The counters. They stay at zero unless a [`CountingAllocator`] is the global allocator.
    pub fn now() -> Self {
        Self { live_bytes: LIVE_BYTES.load(Relaxed), allocations: ALLOCATIONS.load(Relaxed) }
    }
}

/// What this thread has allocated less what it has freed, wrapping.
pub(super) fn bytes_of_thread() -> usize {
    BYTES_OF_THREAD.get()
}

fn record(new_size: usize, old_size: usize) {
    let change = new_size.wrapping_sub(old_size);
    LIVE_BYTES.fetch_add(change, Relaxed);
    BYTES_OF_THREAD.set(BYTES_OF_THREAD.get().wrapping_add(change));
}

fn counted(block: *mut u8, new_size: usize, old_size: usize) -> *mut u8 {
    if block.is_null() {
        FAILURES.fetch_add(1, Relaxed);
    } else {
        ALLOCATIONS.fetch_add(1, Relaxed);
        record(new_size, old_size);
    }
    block
}

// SAFETY: every call goes to the inner allocator unchanged.
unsafe impl<A: GlobalAlloc> GlobalAlloc for CountingAllocator<A> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: passed on from the caller.
        counted(unsafe { self.0.alloc(layout) }, layout.size(), 0)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: passed on from the caller.
        counted(unsafe { self.0.alloc_zeroed(layout) }, layout.size(), 0)
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: passed on from the caller.
        counted(unsafe { self.0.realloc(block, layout, size) }, size, layout.size())
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        record(0, layout.size());
        // SAFETY: passed on from the caller.
        unsafe { self.0.dealloc(block, layout) }
    }
}
