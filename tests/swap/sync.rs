//! `src/sync.rs` over loom.
//!
//! loom takes a sequentially consistent access for one that only acquires or releases, but knows
//! fences. So each such access gets the fence that a compiler could give it. There are two ways to
//! do that, and each shows the faults that the other hides.

use loom::sync::atomic::{self, Ordering, fence};
use std::cell::Cell;

pub(crate) use loom::hint::spin_loop;
pub(crate) use loom::sync::{Mutex, MutexGuard};

pub(crate) const SPINS: u32 = 1;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fences {
    AfterStores,
    BeforeLoads,
}

thread_local! {
    /// All of a model's threads run on the one of its test.
    pub(crate) static FENCES: Cell<Fences> = const { Cell::new(Fences::AfterStores) };
    pub(crate) static FORK_DEPTH: Cell<usize> = const { Cell::new(0) };
}

pub(crate) fn fork_depth() -> usize {
    FORK_DEPTH.get()
}

pub(crate) fn gives_up_on_pin(_: std::time::Duration) -> bool {
    false
}

fn fence_if(place: Fences, order: Ordering) {
    if order == Ordering::SeqCst && FENCES.get() == place {
        fence(order);
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

pub(crate) fn sleep(_: std::time::Duration) {
    loom::thread::yield_now();
}

macro_rules! fenced {
    ($name:ident, $number:ty, $($write:ident),*) => {
        pub(crate) struct $name(atomic::$name);

        impl $name {
            pub(crate) fn new(value: $number) -> Self {
                Self(atomic::$name::new(value))
            }

            pub(crate) fn load(&self, order: Ordering) -> $number {
                fence_if(Fences::BeforeLoads, order);
                self.0.load(order)
            }

            $(pub(crate) fn $write(&self, value: $number, order: Ordering) {
                self.0.$write(value, order);
                fence_if(Fences::AfterStores, order);
            })*
        }
    };
}

fenced!(AtomicU8, u8, store);
fenced!(AtomicUsize, usize, store, fetch_or, fetch_and);

impl AtomicU8 {
    pub(crate) fn swap(&self, value: u8, order: Ordering) -> u8 {
        let former = self.0.swap(value, order);
        fence_if(Fences::AfterStores, order);
        former
    }

    pub(crate) fn compare_exchange(
        &self,
        old: u8,
        new: u8,
        order: Ordering,
        failure: Ordering,
    ) -> Result<u8, u8> {
        let outcome = self.0.compare_exchange(old, new, order, failure);
        fence_if(Fences::AfterStores, order);
        outcome
    }
}
