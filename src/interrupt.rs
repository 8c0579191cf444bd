//! Ending a thread's wait early: for a pin, for a remote store, for a file to rest, or for an agent
//! to learn.

use crate::error::{Result, ensure};
use crate::fork;
use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// What ends the waits of some work.
#[derive(Clone, Default)]
pub struct Interrupt {
    /// Once this is set, the work waits for nothing.
    pub cancelled: Option<Arc<AtomicBool>>,
    /// The work also waits for nothing after this time.
    pub deadline: Option<Instant>,
    /// The work waits only a moment for a pin, since another thread can take over.
    pub is_brief: bool,
    /// For how long earlier tries have waited for a pin.
    pub waited_before: Duration,
    /// The work is tried again anyway, so a fork need not wait for a store that hangs.
    pub is_repeated: bool,
}

thread_local! {
    /// This thread's interrupt, and whether it has ended a wait for a pin.
    static CURRENT: RefCell<(Interrupt, bool)> = RefCell::default();
}

impl Interrupt {
    /// This thread's interrupt, to pass on to another thread.
    pub(crate) fn current() -> Self {
        CURRENT.with_borrow(|current| current.0.clone())
    }

    /// Runs `work`, and also says whether it gave up waiting for a pin before its timeout, and so
    /// should be tried again.
    pub fn during<T>(self, work: impl FnOnce() -> T) -> (T, bool) {
        let outer = CURRENT.replace((self, false));
        let done = work();
        (done, CURRENT.replace(outer).1)
    }
}

fn is_cancelled() -> bool {
    CURRENT.with_borrow(|(own, _)| {
        own.cancelled.as_ref().is_some_and(|flag| flag.load(Relaxed))
            || own.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    })
}

/// Fails if the work has been cancelled. Long work calls it between its steps.
pub(crate) fn check_cancelled() -> Result<()> {
    ensure!(!is_cancelled(), Io, "it was interrupted");
    Ok(())
}

/// Fails if a wait for a store or a writer that has lasted this long should be given up.
pub(crate) fn check_wait(waited: Duration) -> Result<()> {
    let is_repeated = CURRENT.with_borrow(|(own, _)| own.is_repeated);
    let gives_way = is_repeated && waited > Duration::from_secs(2) && fork::waits_for_this_thread();
    ensure!(!is_cancelled() && !gives_way, Io, "it was given up after {waited:.0?} with no answer");
    Ok(())
}

pub(crate) fn time_left_for_pin(timeout: Duration) -> Duration {
    timeout.saturating_sub(CURRENT.with_borrow(|(own, _)| own.waited_before))
}

/// Whether a restore that has waited this long for a pin should stop. A pin can last for minutes,
/// so a fork goes first.
pub(crate) fn gives_up_on_pin(waited: Duration) -> bool {
    let gives_up = is_cancelled() || fork::waits_for_this_thread();
    CURRENT.with_borrow_mut(|(own, gave_up)| {
        let gives_up = gives_up || (own.is_brief && waited >= Duration::from_millis(50));
        *gave_up |= gives_up;
        gives_up
    })
}

/// Sleeps until `is_over`, and says whether that came before the time was up.
pub(crate) fn wait_until(
    most: Duration,
    mut is_over: impl FnMut() -> Result<bool>,
) -> Result<bool> {
    let started = Instant::now();
    while !is_over()? {
        let waited = started.elapsed();
        if waited >= most {
            return Ok(false);
        }
        check_wait(waited)?;
        let nap = (waited / 4).clamp(Duration::from_millis(1), Duration::from_millis(20));
        std::thread::sleep(nap.min(most - waited));
    }
    Ok(true)
}
