//! A lock on a file that ends with the process that took it.
//!
//! `flock` belongs to the open file, which a forked child shares, so a data loader's worker would
//! keep its dead trainer's lock. Each child therefore closes its copy at once.
#![allow(unsafe_code)]

use crate::sync::lock;
use std::cell::Cell;
use std::fs::{File, TryLockError};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, Once};

/// The files that this process has locked.
static LOCKED: Mutex<Vec<File>> = Mutex::new(Vec::new());

thread_local! {
    /// The thread that forks keeps the list locked, so that the child finds it consistent.
    static DURING_FORK: Cell<Option<MutexGuard<'static, Vec<File>>>> = const { Cell::new(None) };
}

pub(crate) struct FileLock {
    process: u32,
    descriptor: RawFd,
}

impl FileLock {
    /// Gives `None` if another holds the lock. On a file system without locks, it succeeds.
    pub(crate) fn try_take(path: &Path) -> io::Result<Option<Self>> {
        static HOOKS: Once = Once::new();
        // SAFETY: The handlers take a lock and close descriptors, which a child may do.
        HOOKS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        let mut locked = lock(&LOCKED);
        let file = File::create(path)?;
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            return Ok(None);
        }
        let taken = Self { process: std::process::id(), descriptor: file.as_raw_fd() };
        locked.push(file);
        Ok(Some(taken))
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            let mut locked = lock(&LOCKED);
            // Closing is not enough: a child that is being spawned has a copy until its `exec`.
            let own = locked.extract_if(.., |file| file.as_raw_fd() == self.descriptor);
            own.for_each(|file| _ = file.unlock());
        }
    }
}

extern "C" fn before_fork() {
    DURING_FORK.try_with(|held| held.set(Some(lock(&LOCKED)))).ok();
}

extern "C" fn in_parent() {
    DURING_FORK.try_with(Cell::take).ok();
}

extern "C" fn in_child() {
    if let Ok(Some(mut locked)) = DURING_FORK.try_with(Cell::take) {
        locked.clear();
    }
}
