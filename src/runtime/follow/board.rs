//! What a follower's thread shares with those who watch it, wait for it or stop it.

use super::Target;
use super::tracker::Position;
use crate::error::{Error, error};
use crate::runtime::Version;
use crate::sync::lock;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

/// How a [`Follower`](crate::Follower) is doing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FollowStatus {
    /// The version that is being served, whoever restored it.
    pub version: Version,
    /// Checkpoints restored.
    pub restores: u64,
    /// Checkpoints refused. A half-written one counts only if it stays that way.
    pub refused: u64,
    /// For how long it has been unable to serve the newest checkpoint, or to look for it.
    pub stale_for: Duration,
    /// Why it is stale, while it is.
    pub last_error: Option<Error>,
    /// The location has a finished marker, and nothing in it is left to restore.
    pub finished: bool,
    /// How long ago the served checkpoint was written. It grows while a trainer hangs, which is no
    /// error of the follower's. The graph's own weights have none.
    pub age: Option<Duration>,
    /// How long the last restore took.
    pub restore_time: Option<Duration>,
    /// The step at which the location is [held](crate::hold), if it is.
    pub held_step: Option<u64>,
}

/// The answer to a wait for newer weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FollowUpdate {
    /// This version is being served.
    Newer(Version),
    /// None will come: the publisher has said so, or a later follower has replaced this one.
    Finished,
    /// There is none yet.
    Pending,
}

/// What the last round has found.
#[derive(Clone, Default)]
pub(super) struct Findings {
    pub(super) restores: u64,
    pub(super) refused: u64,
    pub(super) stale_since: Option<Instant>,
    pub(super) last_error: Option<Error>,
    pub(super) finished: bool,
    pub(super) held_step: Option<u64>,
}

pub(super) struct Board {
    pub(super) target: Arc<dyn Target>,
    pub(super) location: PathBuf,
    /// Per variable: whether this follower feeds it.
    feeds: Vec<bool>,
    /// A forked child has the board and not its thread, and must not touch the lock.
    process: u32,
    state: Mutex<State>,
    changed: Condvar,
    /// For a forked child to go on from. Only rounds lock it, and a fork waits for those.
    pub(super) position: Mutex<Position>,
    /// Ends the waits of a round.
    pub(super) is_cancelled: Arc<AtomicBool>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) findings: Findings,
    /// The served version, as waiters have been told of it.
    pub(super) version: Version,
    /// Of the round that is under way.
    round_started: Option<Instant>,
    /// Since when the thread has been in the log or the callback, if it is.
    reporting_since: Option<Instant>,
    pub(super) is_closed: bool,
    replaced: Option<(Instant, Error)>,
}

impl Board {
    pub(super) fn new(target: Arc<dyn Target>, location: PathBuf, feeds: Vec<bool>) -> Self {
        let state = Mutex::new(State { version: target.served().version, ..State::default() });
        let (changed, position, is_cancelled) = Default::default();
        Self {
            target,
            location,
            feeds,
            process: std::process::id(),
            state,
            changed,
            position,
            is_cancelled,
        }
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    pub(super) fn status(&self) -> FollowStatus {
        let (served, state) = (self.target.served(), lock(&self.state));
        let Findings { restores, refused, stale_since, last_error, finished, held_step } =
            state.findings.clone();
        // A store that hangs gives no error, and nor does a callback.
        let is_overdue = |since: &Instant| since.elapsed() > Duration::from_secs(1);
        let overdue = state.round_started.filter(is_overdue);
        let blocked = state.reporting_since.filter(is_overdue).map(|since| {
            (since, error!(Busy, "it looks for no checkpoint until `on_restore` has returned"))
        });
        let (stopped_at, stopped) = state.replaced.clone().or(blocked).unzip();
        FollowStatus {
            version: served.version,
            restores,
            refused,
            stale_for: stopped_at
                .or(stale_since)
                .or(overdue)
                .map_or(Duration::ZERO, |since| since.elapsed()),
            last_error: stopped.or(last_error),
            finished,
            age: served.written.map(|written| written.elapsed().unwrap_or_default()),
            restore_time: served.restore_time,
            held_step,
        }
    }

    pub(super) fn wait(
        &self,
        timeout: Duration,
        until: impl Fn(&State) -> bool,
    ) -> MutexGuard<'_, State> {
        let waited =
            self.changed.wait_timeout_while(lock(&self.state), timeout, |state| !until(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Runs one round and posts its findings, unless the follower is closed.
    pub(super) fn post(&self, round: impl FnOnce() -> Findings) {
        let mut state = lock(&self.state);
        if state.is_closed {
            return;
        }
        state.round_started = Some(Instant::now());
        drop(state);
        let findings = catch_unwind(AssertUnwindSafe(round)).unwrap_or_else(|_| {
            let former = lock(&self.state).findings.clone();
            let last_error =
                Some(error!(Unsupported, "following has panicked; please report this"));
            Findings {
                last_error,
                stale_since: former.stale_since.or(Some(Instant::now())),
                ..former
            }
        });
        let version = self.target.served().version;
        let mut state = lock(&self.state);
        let has_restored = findings.restores > state.findings.restores;
        state.version = state.version.max(version);
        state.round_started = None;
        // A round that was cut short has found nothing but that.
        if has_restored || !state.is_closed {
            state.findings = findings;
        }
        self.changed.notify_all();
        drop(state);
        if has_restored {
            self.target.followers().announce(version);
        }
    }

    /// Runs the user's code with the served version, unless the follower is closed.
    pub(super) fn report(&self, work: impl FnOnce(Version)) {
        let mut state = lock(&self.state);
        if !state.is_closed {
            let version = state.version;
            state.reporting_since = Some(Instant::now());
            drop(state);
            work(version);
            lock(&self.state).reporting_since = None;
        }
    }

    /// Nothing is restored once this has returned. Says whether the thread is about to end, which
    /// it is not while it runs the user's code.
    pub(super) fn close(&self) -> bool {
        lock(&self.state).is_closed = true;
        self.is_cancelled.store(true, Relaxed);
        self.changed.notify_all();
        self.wait(Duration::MAX, |state| state.round_started.is_none()).reporting_since.is_none()
    }
}

/// The followers of one model.
#[derive(Default)]
pub(crate) struct Followers(Mutex<Vec<Weak<Board>>>);

impl Followers {
    /// Closes those that feed any of the new one's variables, since they would undo its restores.
    pub(super) fn admit(&self, new: &Arc<Board>) {
        let mut all = lock(&self.0);
        let overlaps =
            |board: &Arc<Board>| board.feeds.iter().zip(&new.feeds).any(|(a, b)| *a && *b);
        let (replaced, kept): (Vec<_>, Vec<_>) = open(&all).into_iter().partition(overlaps);
        *all = kept.iter().chain([new]).map(Arc::downgrade).collect();
        drop(all);
        for board in replaced {
            let cause = error!(
                InvalidArgument,
                "it has stopped, since the model now follows {}",
                new.location.display()
            );
            lock(&board.state).replaced = Some((Instant::now(), cause));
            board.close();
        }
    }

    /// Wakes all who wait for a version.
    pub(crate) fn announce(&self, version: Version) {
        let boards = open(&lock(&self.0));
        for board in boards {
            let mut state = lock(&board.state);
            state.version = state.version.max(version);
            board.changed.notify_all();
        }
    }
}

fn open(boards: &[Weak<Board>]) -> Vec<Arc<Board>> {
    let is_open = |board: &Arc<Board>| !board.is_inherited() && !board.is_cancelled.load(Relaxed);
    boards.iter().filter_map(Weak::upgrade).filter(is_open).collect()
}
