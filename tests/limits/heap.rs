//! The peak of a thread's heap. The fuzz targets use this too.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

#[global_allocator]
static ALLOCATOR: Measuring = Measuring;

thread_local! {
    /// Live bytes and their peak, since the measuring began.
    static BYTES: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

/// Gives the most bytes that `work` held at once, whether or not it touched them.
pub(crate) fn with_peak<T>(work: impl FnOnce() -> T) -> (T, usize) {
    BYTES.set((0, 0));
    (work(), BYTES.get().1 as usize)
}

fn record(new_size: usize, old_size: usize) {
    let (live, peak) = BYTES.get();
    let live = live.saturating_add(new_size as isize - old_size as isize);
    BYTES.set((live, peak.max(live)));
}

struct Measuring;

// SAFETY: every call goes to `System` unchanged.
unsafe impl GlobalAlloc for Measuring {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record(layout.size(), 0);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        record(layout.size(), 0);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        record(size, layout.size());
        // SAFETY: passed on from the caller.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        record(0, layout.size());
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(block, layout) }
    }
}
