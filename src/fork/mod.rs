//! Keeping threads out of the runtime while the process forks.
//!
//! A child has only the thread that forked, so a lock that another one held would stay taken for
//! ever. Threads therefore work under a [`ForkGuard`], and a fork waits until none exists. The gate is
//! made of atomics, which a child can reset.

#[cfg(target_os = "linux")]
pub(crate) mod descriptor;

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

static GUARDS: AtomicUsize = AtomicUsize::new(0);
/// The number of forks that are waiting or under way.
static FORKS: AtomicUsize = AtomicUsize::new(0);
static DEPTH: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_FORKING: Cell<bool> = const { Cell::new(false) };
    static HAS_GUARD: Cell<bool> = const { Cell::new(false) };
}

/// Whether a fork is held up until this thread's work ends.
pub(crate) fn waits_for_this_thread() -> bool {
    HAS_GUARD.get() && FORKS.load(SeqCst) > usize::from(IS_FORKING.get())
}

/// How many forks lie between the first process and this one. Reading it takes no system call.
#[inline]
pub(crate) fn depth() -> usize {
    DEPTH.load(Relaxed)
}

/// Holds up forks until it is dropped. A thread takes one at a time.
#[must_use]
pub(crate) struct ForkGuard(PhantomData<*const ()>);

impl ForkGuard {
    /// Fails while another thread forks.
    pub(crate) fn try_take() -> Option<Self> {
        GUARDS.fetch_add(1, SeqCst);
        HAS_GUARD.set(true);
        Some(Self(PhantomData)).filter(|_| FORKS.load(SeqCst) == 0 || IS_FORKING.get())
    }
}

impl Drop for ForkGuard {
    fn drop(&mut self) {
        HAS_GUARD.set(false);
        GUARDS.fetch_sub(1, SeqCst);
    }
}

/// What the program that forks has to call.
pub(crate) mod hooks {
    use super::{DEPTH, FORKS, ForkGuard, GUARDS, IS_FORKING, SeqCst};
    use std::thread::sleep;
    use std::time::Duration;

    const NAP: Duration = Duration::from_micros(100);

    /// Does work that no fork may interrupt.
    pub fn between_forks<T>(work: impl FnOnce() -> T) -> T {
        loop {
            match ForkGuard::try_take() {
                Some(_guard) => return work(),
                None => sleep(NAP),
            }
        }
    }

    /// Waits for such work and for the followers' rounds, and lets no more begin.
    pub fn before_fork() {
        if !IS_FORKING.replace(true) {
            FORKS.fetch_add(1, SeqCst);
        }
        while GUARDS.load(SeqCst) > 0 {
            sleep(NAP);
        }
    }

    /// Lets the other threads go on.
    pub fn after_fork_in_parent() {
        if IS_FORKING.replace(false) {
            FORKS.fetch_sub(1, SeqCst);
        }
    }

    /// Forgets the other threads, which may have been taking a guard or about to fork.
    pub fn after_fork_in_child() {
        IS_FORKING.set(false);
        GUARDS.store(0, SeqCst);
        FORKS.store(0, SeqCst);
        DEPTH.fetch_add(1, SeqCst);
    }
}
