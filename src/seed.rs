//! Where random draws start: from the caller's number, or from the system.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::SystemTime;

/// Each forked child draws this anew, which changes all the system's seeds that it has inherited.
static SALT: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy)]
pub(crate) enum Seed {
    /// The caller's seed, which is the same in every process.
    Given(u64),
    /// A seed that differs in every process, also between a parent and its forked child.
    System(u64),
}

impl Seed {
    pub(crate) fn from_system() -> Self {
        static IS_WATCHING_FORKS: AtomicBool = AtomicBool::new(false);
        extern "C" fn in_child() {
            SALT.store(entropy(), Relaxed);
        }
        if !IS_WATCHING_FORKS.swap(true, Relaxed) {
            // SAFETY: the handler takes no lock and allocates nothing.
            #[expect(unsafe_code)]
            let _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        }
        Self::System(entropy())
    }

    /// The seed in this process. Reading it takes no system call.
    #[inline]
    pub(crate) fn get(self) -> u64 {
        match self {
            Self::Given(seed) => seed,
            Self::System(seed) => seed ^ SALT.load(Relaxed),
        }
    }
}

/// The hasher's keys come from the system, but a forked child inherits them. Its id and the time
/// set it apart from its siblings.
pub(crate) fn entropy() -> u64 {
    RandomState::new().hash_one((std::process::id(), SystemTime::now()))
}
