//! The background thread that keeps a model on the newest checkpoint.

use super::board::{Board, State};
use super::journal::Journal;
use super::options::OnRestore;
use super::tracker::Tracker;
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
use std::time::Duration;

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
}

impl Starting {
    /// With `checks_fit`, it fails if the checkpoint that is there is another model's.
    pub(crate) fn new(
        target: Arc<dyn Target>,
        location: &Path,
        options: FollowOptions,
        interval: Option<Duration>,
        checks_fit: bool,
    ) -> Result<Self> {
        /// The thread can wait for a pin. The caller need not.
        const PIN_PATIENCE: Duration = Duration::from_millis(50);
        let FollowOptions { binding, wait, on_restore } = options;
        let usual = Duration::from_millis(if store::is_remote(location) { 1000 } else { 20 });
        // Absolute, so that a later change of directory does not move it.
        let (location, feeds) = (store::absolute(location)?, binding.feeds(target.variables())?);
        let mut tracker = Tracker::new(Arc::clone(&target), Location::new(&location), binding);
        if checks_fit {
            tracker.check_fit()?;
        }
        let board = Arc::new(Board::new(target, location, feeds));
        board.target.followers().admit(&board);
        let (interval, journal) = (interval.unwrap_or(usual), Journal::default());
        let mut starting = Self { board, tracker, journal, interval, on_restore, wait };
        starting.round(Some(PIN_PATIENCE));
        Ok(starting)
    }

    /// Tells of the first round, starts the thread, and waits if the options say so.
    pub fn finish(mut self) -> Result<Follower> {
        self.tell();
        let (board, wait) = (Arc::clone(&self.board), self.wait);
        let thread =
            thread::Builder::new().name("steadygraph-follow".into()).spawn(move || self.follow());
        let thread = thread.map_err(|cause| Error::io("follow", &board.location, &cause))?;
        let follower = Follower { board, thread: Mutex::new(Some(thread)) };
        match wait {
            Some(timeout) if !follower.wait_for_first(timeout) => Err(follower.timed_out(timeout)),
            _ => Ok(follower),
        }
    }

    fn follow(mut self) {
        while !self.board.wait(self.tracker.rest(self.interval), |state| state.is_closed).is_closed
        {
            // Not waited for, since the thread that forks may be about to close this follower.
            let Some(pass) = Pass::try_take() else { continue };
            self.round(None);
            drop(pass);
            self.tell();
        }
    }

    fn round(&mut self, pin_patience: Option<Duration>) {
        let interrupt =
            Interrupt { cancelled: Some(Arc::clone(&self.board.is_cancelled)), pin_patience };
        self.board.post(|| interrupt.during(|| self.tracker.round()).0);
    }

    /// Loggers and callbacks are the user's code, so no lock is held here, and no fork held up.
    fn tell(&mut self) {
        if let Some((report, served)) = self.tracker.untold.take() {
            self.journal.restored(&report, served.restore_time);
            if let Some(callback) = &mut self.on_restore
                && catch_unwind(AssertUnwindSafe(|| callback(&report))).is_err()
            {
                log::error!(target: "steadygraph", "`on_restore` has panicked, and is not called again");
                self.on_restore = None;
            }
        }
        let state = self.board.wait(Duration::ZERO, |_| true);
        let version = Some(state.version).filter(|_| !state.is_closed);
        drop(state);
        version
            .into_iter()
            .for_each(|version| self.journal.review(&self.tracker.findings, version));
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

    /// Ends the following, and with `joins` waits for a callback that is under way.
    pub(crate) fn close(&self, joins: bool) {
        if self.board.is_inherited() {
            // A forked child has the handle and not the thread.
            return self
                .thread
                .try_lock()
                .into_iter()
                .for_each(|mut own| std::mem::forget(own.take()));
        }
        self.board.close();
        let thread = lock(&self.thread).take();
        // A callback may close its own follower.
        let other = thread.filter(|other| joins && other.thread().id() != thread::current().id());
        other.map(JoinHandle::join);
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.close(true);
    }
}

impl fmt::Debug for Follower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Follower").field(&self.status()).finish()
    }
}
