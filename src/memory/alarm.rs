//! Callbacks for when the blocks of the process grow past a size.

use super::Snapshot;
use super::ledger::next_id;
use crate::sync::lock;
use std::sync::{Arc, Mutex};

type Callback = Arc<dyn Fn(&Snapshot) + Send + Sync>;

struct Subscription {
    id: u64,
    bytes: usize,
    /// A callback disarms it, until the sum has been below it again.
    is_armed: bool,
    callback: Callback,
}

/// The sum of all blocks, and the thresholds that are set on it.
static THRESHOLDS: Mutex<(usize, Vec<Subscription>)> = Mutex::new((0, Vec::new()));

/// Keeps a callback of [`on_threshold`] in place until it is dropped.
#[derive(Debug)]
#[must_use = "the callback is removed when the alarm is dropped"]
pub struct Alarm(u64);

/// Calls back each time that the sum of all blocks, on every device, rises to `bytes` or more. If it
/// is there already, it calls back at once.
///
/// The callback runs on the thread that took the memory, in the middle of its run or restore. It may
/// log, save the snapshot or set a flag, and must not restore or drop a model.
///
/// ```
/// let _alarm = steadygraph::memory::on_threshold(2 << 30, |snapshot| eprintln!("{snapshot}"));
/// ```
pub fn on_threshold(bytes: usize, callback: impl Fn(&Snapshot) + Send + Sync + 'static) -> Alarm {
    let alarm = Alarm(next_id());
    lock(&THRESHOLDS).1.push(Subscription {
        id: alarm.0,
        bytes,
        is_armed: true,
        callback: Arc::new(callback),
    });
    ring();
    alarm
}

impl Drop for Alarm {
    fn drop(&mut self) {
        let mut thresholds = lock(&THRESHOLDS);
        let removed: Vec<_> =
            thresholds.1.extract_if(.., |threshold| threshold.id == self.0).collect();
        // The callback may own blocks, whose release takes the lock.
        drop(thresholds);
        drop(removed);
    }
}

pub(super) fn record(before: usize, now: usize) {
    let (sum, thresholds) = &mut *lock(&THRESHOLDS);
    *sum = *sum - before + now;
    thresholds.iter_mut().for_each(|threshold| threshold.is_armed |= *sum < threshold.bytes);
}

/// Makes the callbacks that are due. The caller holds no lock of the ledger's.
pub(super) fn ring() {
    let mut guard = lock(&THRESHOLDS);
    let (sum, thresholds) = &mut *guard;
    let due = thresholds.iter_mut().filter(|threshold| *sum >= threshold.bytes);
    let due: Vec<Callback> = due
        .filter_map(|threshold| {
            std::mem::take(&mut threshold.is_armed).then(|| Arc::clone(&threshold.callback))
        })
        .collect();
    drop(guard);
    if !due.is_empty() {
        let snapshot = Snapshot::take();
        due.iter().for_each(|callback| callback(&snapshot));
    }
}
