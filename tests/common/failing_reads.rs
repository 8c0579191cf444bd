//! Replaces libc's positional read in a test binary, so that any one read can be made to fail.

use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::SeqCst};

/// The read that finds this at zero fails, in whichever thread.
pub(crate) static READS_LEFT: AtomicIsize = AtomicIsize::new(-1);
pub(crate) static READS_BY_WORKERS: AtomicUsize = AtomicUsize::new(0);

#[unsafe(no_mangle)]
#[allow(unsafe_code)]
unsafe extern "C" fn pread64(file: i32, to: *mut u8, count: usize, start: i64) -> isize {
    let is_worker = std::thread::current().name().is_some_and(|it| it.starts_with("steadygraph-"));
    READS_BY_WORKERS.fetch_add(is_worker.into(), SeqCst);
    // SAFETY: the arguments are the caller's, and `errno` is this thread's.
    unsafe {
        if READS_LEFT.fetch_sub(1, SeqCst) == 0 {
            *libc::__errno_location() = libc::EIO;
            return -1;
        }
        libc::syscall(libc::SYS_pread64, file, to, count, start) as isize
    }
}
