//! Descriptors that a forked child does not inherit, and a count of forks.
//!
//! A child that kept a socket open would make its parent seem alive after it had died.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

/// In a forked child it is `/dev/null`.
pub(crate) struct Descriptor(Option<OwnedFd>);

struct Registry {
    descriptors: Vec<RawFd>,
    forks: u64,
}

/// A fork holds the lock from before until after, which a `Mutex`'s guard could not do.
struct Locked(AtomicBool, UnsafeCell<Registry>);

// SAFETY: the registry is touched only by the thread that has set the flag.
unsafe impl Sync for Locked {}

static REGISTRY: Locked =
    Locked(AtomicBool::new(false), UnsafeCell::new(Registry { descriptors: Vec::new(), forks: 0 }));

extern "C" fn lock() {
    while REGISTRY.0.swap(true, Acquire) {
        std::thread::yield_now();
    }
}

fn unlock() {
    REGISTRY.0.store(false, Release);
}

extern "C" fn in_parent() {
    // SAFETY: the fork has taken the lock.
    unsafe { (*REGISTRY.1.get()).forks += 1 };
    unlock();
}

extern "C" fn in_child() {
    // SAFETY: the fork has taken the lock. Each number stays open, so its owner may still close it.
    unsafe {
        let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
        for descriptor in (*REGISTRY.1.get()).descriptors.drain(..) {
            libc::dup3(null, descriptor, libc::O_CLOEXEC);
        }
        libc::close(null);
    }
    unlock();
}

/// `work` must neither wait nor panic.
fn with_registry<T>(work: impl FnOnce(&mut Registry) -> T) -> T {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the child's handler makes only calls that are safe after a fork.
        unsafe { libc::pthread_atfork(Some(lock), Some(in_parent), Some(in_child)) };
    });
    lock();
    // SAFETY: this thread has the lock.
    let done = work(unsafe { &mut *REGISTRY.1.get() });
    unlock();
    done
}

/// How often this process has forked. A fork that is under way is waited for.
pub(crate) fn forks() -> u64 {
    with_registry(|registry| registry.forks)
}

impl Descriptor {
    /// No fork comes between opening it and noting it.
    pub(crate) fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        with_registry(|registry| {
            let descriptor = open()?;
            registry.descriptors.push(descriptor.as_raw_fd());
            Ok(Self(Some(descriptor)))
        })
    }

    pub(crate) fn adopt(descriptor: OwnedFd) -> Self {
        let Ok(adopted) = Self::open(|| Ok::<_, std::convert::Infallible>(descriptor));
        adopted
    }

    /// Who is at the other end of a socket. rustix's type for this cannot hold the process id 0, which
    /// a peer in another PID namespace has.
    pub(crate) fn peer(&self) -> Option<libc::ucred> {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut length = size_of::<libc::ucred>() as libc::socklen_t;
        let (socket, to) = (self.as_fd().as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: the call writes at most `length` bytes to `peer`.
        let status = unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, to, &raw mut length)
        };
        (status == 0).then_some(peer)
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("it is open until it is dropped").as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let number = self.as_fd().as_raw_fd();
        with_registry(|registry| {
            registry.descriptors.retain(|&other| other != number);
            self.0 = None;
        });
    }
}
