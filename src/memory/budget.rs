//! Refusing what would get the process killed.

use super::allowance::{Allowance, Limits};
use super::{Snapshot, human_bytes, rlimit};
use crate::error::{Error, Result, error};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const NO_LIMIT: usize = usize::MAX;
/// Asking the system takes several reads, so small requests are checked together.
const CHECK_EVERY_BYTES: usize = 1 << 20;

static LIMIT: AtomicUsize = AtomicUsize::new(NO_LIMIT);
/// What all ledgers hold on the host, and what is being committed.
static TAKEN: AtomicUsize = AtomicUsize::new(0);
static BEING_COMMITTED: AtomicUsize = AtomicUsize::new(0);
/// The count starts full, so that the check's one-time heap use comes with the first block.
static UNCHECKED: AtomicUsize = AtomicUsize::new(CHECK_EVERY_BYTES);

/// Bounds the sum of all blocks on the host, for the whole process. What is held already stays.
///
/// With `None`, the default, a block may take what the machine has left. What the process's cgroup
/// and `ulimit` leave bounds it either way. Work that does not fit is refused as
/// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) before it allocates. For a GPU's limit, see
/// `cuda::set_memory_policy`.
pub fn set_limit(bytes: Option<usize>) {
    LIMIT.store(bytes.unwrap_or(NO_LIMIT), Relaxed);
}

/// How many more bytes blocks on the host could take now.
pub fn available() -> usize {
    let own = LIMIT.load(Relaxed).saturating_sub(TAKEN.load(Relaxed));
    system().map_or(own, |(room, _)| own.min(room))
}

/// The least room that any of the system's limits leaves, and that limit.
fn system() -> Option<(usize, Allowance)> {
    static OWN: LazyLock<Limits> = LazyLock::new(|| Limits::of(std::process::id()));
    // A limit that the user sets takes the place of the machine's, which may have swap.
    let shared = match LIMIT.load(Relaxed) {
        NO_LIMIT => Some(OWN.tightest()),
        _ => OWN.of_cgroups(),
    };
    let shared = shared.map(|allowance| (room(&allowance), allowance));
    let own = rlimit::tightest().map(|it| (room(&it).min(rlimit::room(&it)), it));
    shared.into_iter().chain(own).min_by_key(|&(room, _)| room)
}

/// A little is left over, for the process to carry on with.
fn room(allowance: &Allowance) -> usize {
    allowance.free_bytes().saturating_sub((allowance.limit_bytes / 64).min(64 << 20))
}

/// Fails unless the system has this much left. It is for the heap too, which no ledger counts.
pub(crate) fn check_room(bytes: usize) -> Result<()> {
    if bytes < CHECK_EVERY_BYTES && UNCHECKED.fetch_add(bytes, Relaxed) + bytes < CHECK_EVERY_BYTES
    {
        return Ok(());
    }
    match system().filter(|&(room, _)| bytes.saturating_add(BEING_COMMITTED.load(Relaxed)) > room) {
        Some((_, Allowance { limit_bytes, used_bytes, source })) => {
            let (limit, used) = (human_bytes(limit_bytes), human_bytes(used_bytes));
            Err(refusal(bytes, format_args!("{source} allows {limit}, of which {used} is in use")))
        }
        None => {
            UNCHECKED.store(0, Relaxed);
            Ok(())
        }
    }
}

fn refusal(bytes: usize, why: std::fmt::Arguments<'_>) -> Error {
    error!(
        OutOfMemory,
        "{} more does not fit: {why}{}",
        human_bytes(bytes),
        Snapshot::largest_on_host()
    )
}

/// Room for a block to grow into. It keeps other threads from counting on the same.
pub(super) struct Reservation(usize);

impl Reservation {
    pub(super) fn new(bytes: usize) -> Result<Self> {
        check_room(bytes)?;
        let limit = LIMIT.load(Relaxed);
        let taken = TAKEN.fetch_update(Relaxed, Relaxed, |taken| {
            taken.checked_add(bytes).filter(|&sum| sum <= limit)
        });
        if let Err(taken) = taken {
            let (limit, taken) = (human_bytes(limit), human_bytes(taken));
            return Err(refusal(
                bytes,
                format_args!("the limit is {limit}, of which {taken} is in use"),
            ));
        }
        BEING_COMMITTED.fetch_add(bytes, Relaxed);
        Ok(Self(bytes))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        TAKEN.fetch_sub(self.0, Relaxed);
        BEING_COMMITTED.fetch_sub(self.0, Relaxed);
    }
}

/// A block on the host has changed its size.
pub(super) fn record(before: usize, now: usize) {
    TAKEN.fetch_add(now.wrapping_sub(before), Relaxed);
}
