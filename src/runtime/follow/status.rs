//! What a follower's thread shares with those who watch it, wait for it or stop it.

use super::poller::{LastRestored, PollResult};
use super::{FollowTarget, poll_without_panic};
use crate::error::{Error, Result, ensure, error};
use crate::runtime::Version;
use crate::sync::lock;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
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
    /// The id of the process that restores the [shared](crate::FollowOptions::shared) banks.
    pub restorer: Option<u32>,
    /// The ids of the processes that have kept a shared bank for over a second after it was replaced,
    /// because they are stopped or have a session pinned.
    pub stragglers: Vec<u32>,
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

/// What other threads can do to a follower that shares its banks.
pub(super) trait GroupHandle: Send + Sync {
    /// Ends its wait for the next poll.
    fn wake(&self);

    /// Has the restorer look at the location now. Gives the number that the result will reach.
    fn catch_up(&self) -> u64;

    /// In a forked child, frees the banks that the parent restores into.
    fn free_inherited(&self);
}

pub(super) struct StatusBoard {
    pub(super) target: Arc<dyn FollowTarget>,
    pub(super) location: PathBuf,
    /// For each variable, whether this follower restores it.
    pub(super) feeds: Vec<bool>,
    pub(super) group: OnceLock<Arc<dyn GroupHandle>>,
    /// The process that runs the thread. A forked child has no such thread, and must not lock.
    process: u32,
    state: Mutex<ThreadState>,
    changed: Condvar,
    /// Where a forked child goes on from. Only polls lock it, and a fork waits for those.
    pub(super) last_restored: Mutex<LastRestored>,
    /// Interrupts whatever the current poll is waiting for.
    pub(super) is_cancelled: Arc<AtomicBool>,
}

#[derive(Default)]
pub(super) struct ThreadState {
    pub(super) result: PollResult,
    /// The served version, as waiters have been told of it.
    pub(super) version: Version,
    /// When the current poll began, if one is running.
    poll_started: Option<Instant>,
    /// When the thread entered the logger or the callback, if it is in one.
    in_user_code_since: Option<Instant>,
    pub(super) is_closed: bool,
    replaced: Option<(Instant, Error)>,
}

impl StatusBoard {
    pub(super) fn new(target: Arc<dyn FollowTarget>, location: PathBuf, feeds: Vec<bool>) -> Self {
        let state =
            Mutex::new(ThreadState { version: target.served().version, ..ThreadState::default() });
        let (group, changed, last_restored, is_cancelled) = Default::default();
        let process = std::process::id();
        Self {
            target,
            location,
            feeds,
            group,
            process,
            state,
            changed,
            last_restored,
            is_cancelled,
        }
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    pub(super) fn status(&self) -> FollowStatus {
        let (served, state) = (self.target.served(), lock(&self.state));
        let PollResult { restores, refused, stale_since, finished, held_step, restorer, .. } =
            state.result;
        // A store or a callback that hangs gives no error, so only the time shows it.
        let is_overdue = |since: &Instant| since.elapsed() > Duration::from_secs(1);
        let polls = [state.result.restorer_polls_since, state.poll_started];
        let overdue = polls.into_iter().flatten().find(is_overdue);
        let blocked = state.in_user_code_since.filter(is_overdue).map(|since| {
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
            last_error: stopped.or_else(|| state.result.last_error.clone()),
            finished,
            age: served.written.map(|written| written.elapsed().unwrap_or_default()),
            restore_time: served.restore_time,
            held_step,
            restorer,
            stragglers: state.result.stragglers.clone(),
        }
    }

    pub(super) fn wait(
        &self,
        timeout: Duration,
        until: impl Fn(&ThreadState) -> bool,
    ) -> MutexGuard<'_, ThreadState> {
        let waited =
            self.changed.wait_timeout_while(lock(&self.state), timeout, |state| !until(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Runs one poll and makes its result visible, unless the follower is closed.
    pub(super) fn run_poll(&self, poll: impl FnOnce() -> PollResult) {
        let mut state = lock(&self.state);
        if state.is_closed {
            return;
        }
        state.poll_started = Some(Instant::now());
        drop(state);
        let result = poll_without_panic(poll, || lock(&self.state).result.clone());
        let version = self.target.served().version;
        let mut state = lock(&self.state);
        let has_restored = result.restores > state.result.restores;
        state.version = state.version.max(version);
        state.poll_started = None;
        // A poll that closing has interrupted has nothing to report but that interruption.
        if has_restored || !state.is_closed {
            state.result = result;
        }
        self.changed.notify_all();
        drop(state);
        if has_restored {
            self.target.followers().announce(version);
        }
    }

    /// Runs the user's code with the served version, unless the follower is closed.
    pub(super) fn run_user_code(&self, work: impl FnOnce(Version)) {
        let mut state = lock(&self.state);
        if !state.is_closed {
            let version = state.version;
            state.in_user_code_since = Some(Instant::now());
            drop(state);
            work(version);
            lock(&self.state).in_user_code_since = None;
        }
    }

    /// Stops the following: nothing is restored once this has returned. Says whether the thread is
    /// about to end, which it is not while it runs the user's code.
    pub(super) fn close(&self) -> bool {
        lock(&self.state).is_closed = true;
        self.is_cancelled.store(true, Relaxed);
        self.changed.notify_all();
        self.group.get().into_iter().for_each(|group| group.wake());
        self.wait(Duration::MAX, |state| state.poll_started.is_none()).in_user_code_since.is_none()
    }
}

#[derive(Default)]
pub(crate) struct Followers {
    registered: Mutex<Vec<Weak<StatusBoard>>>,
    /// Those that share their banks, from their start on.
    sharing: Mutex<Vec<Weak<StatusBoard>>>,
}

impl Followers {
    /// Adds a follower, and closes any that share a variable with it and would undo its restores.
    pub(super) fn register(&self, new: &Arc<StatusBoard>) {
        let mut all = lock(&self.registered);
        let overlaps =
            |board: &Arc<StatusBoard>| board.feeds.iter().zip(&new.feeds).any(|(a, b)| *a && *b);
        let (replaced, kept): (Vec<_>, Vec<_>) = still_open(&all).into_iter().partition(overlaps);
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

    /// Notes that a follower is about to share its banks. From then on, nothing may change the
    /// variables that it does not feed.
    pub(super) fn begin_sharing(&self, new: &Arc<StatusBoard>) -> Result<()> {
        for other in still_open(&lock(&self.registered)) {
            ensure!(
                other.feeds.iter().zip(&new.feeds).all(|(&theirs, &own)| own || !theirs),
                InvalidArgument,
                "the follower of {} feeds variables that the new one would share unchanged; close it first",
                other.location.display()
            );
        }
        self.check_sharing_allows((0..new.feeds.len()).filter(|&variable| new.feeds[variable]))?;
        let mut sharing = lock(&self.sharing);
        *sharing = still_open(&sharing).iter().chain([new]).map(Arc::downgrade).collect();
        Ok(())
    }

    /// Fails if the next switch to a shared bank would undo a write to any of these variables. Says
    /// whether a follower shares its banks at all.
    pub(crate) fn check_sharing_allows(
        &self,
        variables: impl Iterator<Item = usize> + Clone,
    ) -> Result<bool> {
        let sharing = still_open(&lock(&self.sharing));
        for board in &sharing {
            let Some(kept) = variables.clone().find(|&variable| !board.feeds[variable]) else {
                continue;
            };
            return Err(error!(
                InvalidArgument,
                "`{}` is shared with the processes that follow {}, and is no part of what they \
                 restore; close that follower first",
                board.target.variables().list[kept].name,
                board.location.display()
            ));
        }
        Ok(!sharing.is_empty())
    }

    /// Tells all who wait on any of the followers that this version is now served.
    pub(crate) fn announce(&self, version: Version) {
        let followers = still_open(&lock(&self.registered));
        for board in followers {
            let mut state = lock(&board.state);
            state.version = state.version.max(version);
            board.changed.notify_all();
        }
    }
}

fn still_open(followers: &[Weak<StatusBoard>]) -> Vec<Arc<StatusBoard>> {
    let is_open =
        |board: &Arc<StatusBoard>| !board.is_inherited() && !board.is_cancelled.load(Relaxed);
    followers.iter().filter_map(Weak::upgrade).filter(is_open).collect()
}
