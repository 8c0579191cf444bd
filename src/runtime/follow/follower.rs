//! The background thread that keeps a model on the newest checkpoint.

use super::board::{Board, State};
use super::journal::Journal;
use super::options::OnRestore;
use super::tracker::{Position, Tracker};
use super::{FollowOptions, FollowStatus, FollowUpdate, Target};
use crate::checkpoint::discover::Location;
use crate::checkpoint::store;
use crate::error::{Error, Result, error};
use crate::fork::Pass;
use crate::interrupt::Interrupt;
use crate::runtime::Version;
use crate::sync::lock;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Keeps a model on the newest good checkpoint of a location, until it is dropped.
///
/// It skips straight to the newest. Files that are half-written, late or gone are normal, and a
/// checkpoint that is refused leaves the old version serving. Neither ends the following, and nor
/// does a store that fails, from which it backs off. [`status`](Self::status) says why it is behind, and
/// restores and refusals go to the `log` crate under the target `steadygraph`.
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
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// A follower that has had its first round, on the caller's thread.
pub struct Starting {
    board: Arc<Board>,
    tracker: Tracker,
    journal: Journal,
    interval: Duration,
    on_restore: Option<OnRestore>,
    wait: Option<Duration>,
    /// One that waits replaces earlier followers only at its first restore, since it may fail.
    is_admitted: bool,
}

/// Why a follower is started.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    /// The user has asked, and is told at once if the checkpoints are another model's.
    New,
    /// A spawned child follows what its parent does.
    #[cfg(feature = "cli")]
    Spawned,
    /// A forked child goes on from where its parent's follower was.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    Forked(&'a Follower),
}

impl Starting {
    pub(crate) fn new(
        target: Arc<dyn Target>,
        location: &Path,
        options: FollowOptions,
        interval: Option<Duration>,
        start: Start<'_>,
    ) -> Result<Self> {
        let FollowOptions { binding, wait, on_restore } = options;
        let usual = Duration::from_millis(if store::is_remote(location) { 1000 } else { 20 });
        // Absolute, so that a later change of directory does not move it.
        let (location, feeds) = (store::absolute(location)?, binding.feeds(target.variables())?);
        let mut tracker = Tracker::new(Arc::clone(&target), Location::new(&location), binding);
        // Even with no time to wait, a checkpoint that is there gets the time to rest.
        let deadline =
            wait.and_then(|wait| Instant::now().checked_add(wait.max(Duration::from_secs(3))));
        let interrupt = Interrupt { deadline, is_brief: true, ..Interrupt::current() };
        match start {
            Start::New => interrupt.clone().during(|| tracker.check_fit()).0?,
            #[cfg(feature = "cli")]
            Start::Spawned => {}
            Start::Forked(parents) => tracker.position = lock(&parents.board.position).clone(),
        }
        let board = Arc::new(Board::new(target, location, feeds));
        lock(&board.position).clone_from(&tracker.position);
        if wait.is_none() {
            board.target.followers().admit(&board);
        }
        let (interval, journal, is_admitted) =
            (interval.unwrap_or(usual), Journal::default(), wait.is_none());
        let mut starting =
            Self { board, tracker, journal, interval, on_restore, wait, is_admitted };
        starting.round(interrupt);
        Ok(starting)
    }

    /// Reports the first round, and starts the thread.
    pub fn spawn(mut self) -> Result<Follower> {
        self.report();
        let board = Arc::clone(&self.board);
        let thread =
            thread::Builder::new().name("steadygraph-follow".into()).spawn(move || self.follow());
        let thread = thread.map_err(|cause| Error::io("follow", &board.location, &cause))?;
        Ok(Follower { board, thread: Mutex::new(Some(thread)) })
    }

    /// [`spawn`](Self::spawn), and the wait that the options ask for.
    pub(crate) fn finish(self) -> Result<Follower> {
        let (wait, began) = (self.wait, self.tracker.began);
        let (follower, spent) = (self.spawn()?, began.elapsed().unwrap_or_default());
        match wait {
            Some(timeout) if !follower.wait_for_first(timeout.saturating_sub(spent)) => {
                Err(follower.timed_out(timeout))
            }
            _ => Ok(follower),
        }
    }

    fn follow(mut self) {
        let cancelled = Some(Arc::clone(&self.board.is_cancelled));
        let interrupt = Interrupt { cancelled, is_repeated: true, ..Interrupt::default() };
        while !self.board.wait(self.tracker.rest(self.interval), |state| state.is_closed).is_closed
        {
            // Not waited for, since the thread that forks may be about to close this follower.
            let Some(pass) = Pass::try_take() else { continue };
            self.round(interrupt.clone());
            drop(pass);
            self.report();
        }
    }

    fn round(&mut self, interrupt: Interrupt) {
        let Self { board, tracker, is_admitted, .. } = self;
        board.post(|| {
            let mut findings = interrupt.clone().during(|| tracker.round()).0;
            if let Some((report, _)) = tracker.unreported.as_ref().filter(|_| !*is_admitted) {
                board.target.followers().admit(board);
                *is_admitted = true;
                // A follower that has just been replaced may have got one more restore in.
                if board.target.served().version != report.version() {
                    tracker.position = Position::default();
                    findings = interrupt.during(|| tracker.round()).0;
                }
            }
            if tracker.unreported.is_some() {
                lock(&board.position).clone_from(&tracker.position);
            }
            findings
        });
    }

    /// Loggers and callbacks are the user's code, so no lock is held here, and no fork held up.
    fn report(&mut self) {
        let Self { board, tracker, journal, on_restore, .. } = self;
        board.report(|version| {
            if let Some((report, served)) = tracker.unreported.take() {
                journal.restored(&report, served.restore_time);
                if let Some(callback) = on_restore
                    && catch_unwind(AssertUnwindSafe(|| callback(&report))).is_err()
                {
                    log::error!(target: "steadygraph", "`on_restore` has panicked, and is dropped");
                    *on_restore = None;
                }
            }
            journal.review(&tracker.findings, version);
        });
    }
}

impl Follower {
    /// How it is doing now.
    pub fn status(&self) -> FollowStatus {
        self.board.status()
    }

    /// Says whether a version newer than `than` is being served, without waiting.
    pub fn try_newer(&self, than: Version) -> FollowUpdate {
        self.wait_newer(than, Duration::ZERO)
    }

    /// Waits until a version newer than `than` is being served, the publisher has finished, or the
    /// time is up. With [`Duration::MAX`] it never is.
    pub fn wait_newer(&self, than: Version, timeout: Duration) -> FollowUpdate {
        self.wait_until(timeout, |version| version > than)
    }

    /// Waits until this step or a higher one is being served, the publisher has finished, or the
    /// time is up.
    pub fn wait_for(&self, step: u64, timeout: Duration) -> FollowUpdate {
        self.wait_until(timeout, |version| version.step() >= Some(step))
    }

    pub(crate) fn wait_until(
        &self,
        timeout: Duration,
        is_awaited: impl Fn(Version) -> bool,
    ) -> FollowUpdate {
        let update = |state: &State| match is_awaited(state.version) {
            true => FollowUpdate::Newer(state.version),
            false if state.findings.finished || state.is_closed => FollowUpdate::Finished,
            false => FollowUpdate::Pending,
        };
        update(&self.board.wait(timeout, |state| update(state) != FollowUpdate::Pending))
    }

    /// Says whether it has restored a checkpoint.
    pub(crate) fn wait_for_first(&self, timeout: Duration) -> bool {
        self.board
            .wait(timeout, |state| state.findings.restores > 0 || state.is_closed)
            .findings
            .restores
            > 0
    }

    /// Why nothing was restored in this time.
    pub(crate) fn timed_out(&self, timeout: Duration) -> Error {
        let location = self.board.location.display();
        let cause = self
            .status()
            .last_error
            .unwrap_or_else(|| error!(Busy, "{location} is still being read"));
        cause.context(format_args!("no checkpoint was restored within {timeout:?}"))
    }

    #[cfg(feature = "cli")]
    pub(crate) fn is_closed(&self) -> bool {
        self.board.is_cancelled.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// A callback that is under way is not waited for, since it may be waiting for the caller.
    pub(crate) fn close(&self) {
        if self.board.is_inherited() {
            // A forked child has the handle and not the thread.
            if let Ok(mut thread) = self.thread.try_lock() {
                std::mem::forget(thread.take());
            }
            return;
        }
        let (is_ending, thread) = (self.board.close(), lock(&self.thread).take());
        if let Some(thread) = thread.filter(|_| is_ending) {
            thread.join().ok();
        }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Follower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Follower").field(&self.status()).finish()
    }
}
