//! The background thread that keeps a model on the newest checkpoint.

use super::Version;
use super::tracker::{Target, Tracker};
use crate::checkpoint::discover::location::Location;
use crate::checkpoint::{Binding, store};
use crate::error::{Error, Result};
use crate::fork::Pass;
use crate::sync::lock;
use std::fmt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Keeps a model on the newest good checkpoint of a location, until it is dropped.
///
/// It skips straight to the newest and never goes back. Files that are half-written, late or gone
/// are normal, and a checkpoint that is refused leaves the old version serving. Neither ends the
/// following, and nor does a store that fails, from which it backs off: see [`status`](Self::status).
///
/// ```
/// use std::time::Duration;
/// use steadygraph::{Model, Options, Publisher, Tensor, FollowUpdate};
///
/// # let mut g = steadygraph::GraphBuilder::new();
/// # let x = g.input("x", steadygraph::DType::F32, steadygraph::shape!["batch"])?;
/// # let scale = g.variable("scale", steadygraph::Tensor::new(&[1f32], &[])?)?;
/// # let y = g.mul(x, scale)?;
/// # g.entry("main", &[x], &[("y", y)])?;
/// # let graph = g.seal()?;
/// # let folder = tempfile::tempdir().unwrap();
/// let model = Model::new(&graph, Options::default())?;
/// let (follower, first) = (model.follow(&folder)?, model.version());
///
/// Publisher::new(&folder)?.publish([("scale", &Tensor::new(&[3f32], &[])?)], 100)?;
/// let update = follower.wait_newer(first, Duration::from_secs(60));
/// assert!(matches!(update, FollowUpdate::Newer(version) if version.step() == Some(100)));
/// # Ok::<(), steadygraph::Error>(())
/// ```
#[must_use = "following stops when the follower is dropped"]
pub struct Follower {
    board: Arc<Board>,
    /// With the id of the process that started it.
    thread: Option<(u32, JoinHandle<()>)>,
}

/// How a [`Follower`] is doing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FollowStatus {
    /// The version that it restored last, or the model's when it started.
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
}

impl FollowStatus {
    pub(super) fn new(version: Version) -> Self {
        let stale_for = Duration::ZERO;
        Self { version, restores: 0, refused: 0, stale_for, last_error: None, finished: false }
    }
}

/// The answer to a wait for newer weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FollowUpdate {
    /// This version is being served.
    Newer(Version),
    /// There is none, and the publisher has said that none will come.
    Finished,
    /// There is none yet.
    Pending,
}

struct Board {
    state: Mutex<State>,
    changed: Condvar,
    /// Ends a round that waits for a store.
    is_cancelled: Arc<AtomicBool>,
}

struct State {
    status: FollowStatus,
    stale_since: Option<Instant>,
    /// Of the round that is under way.
    round_started: Option<Instant>,
    is_closed: bool,
}

impl Follower {
    pub(crate) fn start(
        target: Box<dyn Target>,
        location: &Path,
        binding: &Binding,
        interval: Option<Duration>,
    ) -> Result<Self> {
        let failed = |cause| Error::io("follow", location, &cause);
        let usual = Duration::from_millis(if store::is_remote(location) { 1000 } else { 20 });
        let interval = interval.unwrap_or(usual);
        // Absolute, so that a later change of directory does not move it.
        let mut tracker =
            Tracker::new(target, Location::new(&store::absolute(location)?), binding.clone());
        tracker.round();
        let state = State {
            status: tracker.status.clone(),
            stale_since: tracker.stale_since,
            round_started: None,
            is_closed: false,
        };
        let board = Arc::new(Board {
            state: Mutex::new(state),
            changed: Condvar::new(),
            is_cancelled: Arc::default(),
        });
        let theirs = Arc::clone(&board);
        let thread = thread::Builder::new().name("steadygraph-follow".into());
        let thread = thread.spawn(move || theirs.follow(tracker, interval)).map_err(failed)?;
        Ok(Self { board, thread: Some((std::process::id(), thread)) })
    }

    /// How it is doing now.
    pub fn status(&self) -> FollowStatus {
        let state = lock(&self.board.state);
        // A store that hangs gives no error.
        let overdue =
            state.round_started.filter(|started| started.elapsed() > Duration::from_secs(1));
        let stale_for =
            state.stale_since.or(overdue).map_or(Duration::ZERO, |since| since.elapsed());
        FollowStatus { stale_for, ..state.status.clone() }
    }

    /// Says whether a version newer than `than` has been restored, without waiting.
    pub fn try_newer(&self, than: Version) -> FollowUpdate {
        update(&lock(&self.board.state).status, than)
    }

    /// Waits until a version newer than `than` has been restored, the publisher has finished, or
    /// the time is up. With [`Duration::MAX`] it never is.
    pub fn wait_newer(&self, than: Version, timeout: Duration) -> FollowUpdate {
        let state =
            self.board.wait(timeout, |state| update(&state.status, than) != FollowUpdate::Pending);
        update(&state.status, than)
    }
}

fn update(status: &FollowStatus, than: Version) -> FollowUpdate {
    match status.version > than {
        true => FollowUpdate::Newer(status.version),
        false if status.finished => FollowUpdate::Finished,
        false => FollowUpdate::Pending,
    }
}

impl Board {
    fn wait(&self, timeout: Duration, until: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited =
            self.changed.wait_timeout_while(lock(&self.state), timeout, |state| !until(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    fn follow(&self, mut tracker: Tracker, interval: Duration) {
        store::cancel_with(Arc::clone(&self.is_cancelled));
        loop {
            if self.wait(tracker.rest(interval), |state| state.is_closed).is_closed {
                return;
            }
            // Not waited for, since the thread that forks may be about to close this follower.
            let Some(_pass) = Pass::try_take() else { continue };
            lock(&self.state).round_started = Some(Instant::now());
            tracker.round();
            let mut state = lock(&self.state);
            state.round_started = None;
            (state.status, state.stale_since) = (tracker.status.clone(), tracker.stale_since);
            self.changed.notify_all();
        }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        let Some((process, thread)) = self.thread.take() else { return };
        if process != std::process::id() {
            // A forked child has the handle and not the thread.
            return std::mem::forget(thread);
        }
        self.board.is_cancelled.store(true, Relaxed);
        lock(&self.board.state).is_closed = true;
        self.board.changed.notify_all();
        thread.join().ok();
    }
}

impl fmt::Debug for Follower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Follower").field(&self.status()).finish()
    }
}
