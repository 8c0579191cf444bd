//! Locking that outlives a panic, and the primitives that a model checker replaces with its own.

use std::sync::PoisonError;

pub(crate) use crate::fork::depth as fork_depth;
pub(crate) use crate::interrupt::gives_up_on_pin;
pub(crate) use std::hint::spin_loop;
pub(crate) use std::sync::atomic::{AtomicU8, AtomicUsize};
pub(crate) use std::sync::{Mutex, MutexGuard};
pub(crate) use std::thread::sleep;

/// How often a thread that waits for another looks, before it starts to sleep.
pub(crate) const SPINS: u32 = 256;

/// No lock of this crate guards a state that a panic could leave half-changed, so one thread's
/// panic need not take down the others.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
