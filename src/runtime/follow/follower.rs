//! The background thread that keeps a model on the newest checkpoint.

use super::logging::FollowerLog;
use super::options::OnRestore;
use super::poller::{PollSettings, Poller};
use super::status::{StatusBoard, ThreadState};
use super::{FollowOptions, FollowStatus, FollowTarget, FollowUpdate, Polling, group};
use crate::checkpoint::store;
use crate::error::{Error, ErrorKind, Result, error};
use crate::fork::ForkGuard;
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
    board: Arc<StatusBoard>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// A follower that has polled once, on the caller's thread, and has no thread of its own yet.
pub struct StartingFollower {
    board: Arc<StatusBoard>,
    poller: Box<dyn Polling>,
    logger: FollowerLog,
    began: Instant,
    on_restore: Option<OnRestore>,
    wait: Option<Duration>,
    /// A follower with a `wait` may fail, so it replaces earlier ones only at its first restore.
    is_registered: bool,
}

/// Why a follower is started.
#[derive(Clone, Copy)]
pub enum StartReason<'a> {
    /// The user has asked, and is told at once if the checkpoints are another model's.
    New,
    /// A spawned child follows what its parent does.
    Spawned,
    /// A forked child goes on from where its parent's follower was.
    Forked(&'a Follower),
}

impl StartingFollower {
    pub(crate) fn new(
        target: Arc<dyn FollowTarget>,
        location: &Path,
        options: FollowOptions,
        interval: Option<Duration>,
        start: StartReason<'_>,
    ) -> Result<Self> {
        let FollowOptions { binding, wait, on_restore, is_shared, ignores_hold } = options;
        let no_model = || error!(Unsupported, "only a model can share its weights");
        let sharer =
            is_shared.then(|| target.as_model().cloned().ok_or_else(no_model)).transpose()?;
        sharer.iter().try_for_each(group::check_shareable)?;
        let default_millis = if store::is_remote(location) { 1000 } else { 20 };
        let interval = interval.unwrap_or(Duration::from_millis(default_millis));
        // Absolute, so that a later change of directory does not move it.
        let (location, feeds) = (store::absolute(location)?, binding.feeds(target.variables())?);
        let settings = PollSettings { location, binding, interval, obeys_hold: !ignores_hold };
        let (mut own, began) = (Poller::new(target.clone(), settings.clone()), Instant::now());
        // Even with no `wait` to speak of, a checkpoint that is there gets time to prove complete.
        let deadline =
            wait.and_then(|wait| Instant::now().checked_add(wait.max(Duration::from_secs(3))));
        let interrupt = Interrupt { deadline, is_brief: true, ..Interrupt::current() };
        if let StartReason::New = start {
            interrupt.clone().during(|| own.check_compatible()).0?;
        }
        let board = Arc::new(StatusBoard::new(target, settings.location.clone(), feeds));
        if wait.is_none() {
            board.target.followers().register(&board);
        }
        let mut poller = match sharer {
            Some(model) => {
                board.target.followers().begin_sharing(&board)?;
                group::join(&model, &board, settings)?
            }
            None => Box::new(own),
        };
        if let StartReason::Forked(Follower { board: parents, .. }) = start {
            parents.group.get().into_iter().for_each(|group| group.free_inherited());
            poller.progress().last_restored = lock(&parents.last_restored).clone();
            lock(&board.last_restored).clone_from(&poller.progress().last_restored);
        }
        let (logger, is_registered) = (FollowerLog::default(), wait.is_none());
        let mut starting = Self { board, poller, logger, began, on_restore, wait, is_registered };
        starting.poll(interrupt);
        Ok(starting)
    }

    /// Reports the first poll, and starts the thread.
    pub fn spawn(mut self) -> Result<Follower> {
        self.report();
        let board = Arc::clone(&self.board);
        let thread =
            thread::Builder::new().name("steadygraph-follow".into()).spawn(move || self.follow());
        let thread = thread.map_err(|cause| Error::io("follow", &board.location, &cause))?;
        Ok(Follower { board, thread: Mutex::new(Some(thread)) })
    }

    /// Calls [`spawn`](Self::spawn), and waits for the first restore if the options ask for that.
    pub(crate) fn spawn_and_wait(self) -> Result<Follower> {
        let (wait, began) = (self.wait, self.began);
        let (follower, spent) = (self.spawn()?, began.elapsed());
        match wait {
            Some(timeout) if !follower.wait_for_first(timeout.saturating_sub(spent)) => {
                Err(follower.timeout_error(timeout))
            }
            _ => Ok(follower),
        }
    }

    fn follow(mut self) {
        let cancelled = Some(Arc::clone(&self.board.is_cancelled));
        let interrupt = Interrupt { cancelled, is_repeated: true, ..Interrupt::default() };
        loop {
            self.poller.wait(&self.board);
            if self.board.wait(Duration::ZERO, |_| true).is_closed {
                return;
            }
            // Waiting for a fork could deadlock: its thread may be about to close this follower.
            let Some(guard) = ForkGuard::try_take() else {
                thread::sleep(Duration::from_millis(1));
                continue;
            };
            self.poll(interrupt.clone());
            drop(guard);
            self.report();
        }
    }

    fn poll(&mut self, interrupt: Interrupt) {
        let Self { board, poller, is_registered, .. } = self;
        board.run_poll(|| {
            let mut result = interrupt.clone().during(|| poller.poll()).0;
            let restored =
                poller.progress().unreported.as_ref().map(|(report, _)| report.version());
            if let Some(version) = restored.filter(|_| !*is_registered) {
                board.target.followers().register(board);
                *is_registered = true;
                // A follower that has just been replaced may have got one more restore in.
                if board.target.served().version != version {
                    poller.start_over();
                    result = interrupt.during(|| poller.poll()).0;
                }
            }
            if poller.progress().unreported.is_some() {
                lock(&board.last_restored).clone_from(&poller.progress().last_restored);
            }
            result
        });
    }

    /// Loggers and callbacks are the user's code, so they run with no lock held and delay no fork.
    fn report(&mut self) {
        let Self { board, poller, logger, on_restore, is_registered, .. } = self;
        let progress = poller.progress();
        board.run_user_code(|version| {
            if let Some((report, served)) = progress.unreported.take() {
                logger.restored(&report, served.restore_time);
                if let Some(callback) = on_restore
                    && catch_unwind(AssertUnwindSafe(|| callback(&report))).is_err()
                {
                    log::error!(target: "steadygraph", "`on_restore` has panicked, and is dropped");
                    *on_restore = None;
                }
            }
            // A caller that waits for the first checkpoint expects that there is none yet.
            let is_missing = |cause: &Error| cause.kind() == ErrorKind::NotFound;
            if *is_registered || !progress.result.last_error.as_ref().is_some_and(is_missing) {
                logger.warn_if_stale(&progress.result, version);
            }
        });
    }
}

impl Follower {
    /// What the follower serves now, and why it is behind if it is.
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

    /// Waits until the served version is one that `is_awaited`, as `wait_newer` does.
    #[doc(hidden)]
    pub fn wait_until(
        &self,
        timeout: Duration,
        is_awaited: impl Fn(Version) -> bool,
    ) -> FollowUpdate {
        let update = |state: &ThreadState| match is_awaited(state.version) {
            true => FollowUpdate::Newer(state.version),
            false if state.result.finished || state.is_closed => FollowUpdate::Finished,
            false => FollowUpdate::Pending,
        };
        update(&self.board.wait(timeout, |state| update(state) != FollowUpdate::Pending))
    }

    /// Waits until a first checkpoint has been restored, and says whether one has.
    #[doc(hidden)]
    pub fn wait_for_first(&self, timeout: Duration) -> bool {
        let has_restored = |state: &ThreadState| state.result.restores > 0;
        has_restored(&self.board.wait(timeout, |state| has_restored(state) || state.is_closed))
    }

    /// Waits until a follower that shares its banks has the checkpoint that is the newest now, or has
    /// been told why not.
    pub(crate) fn catch_up(&self) -> FollowStatus {
        if let Some(number) = self.board.group.get().map(|group| group.catch_up()) {
            drop(
                self.board.wait(Duration::MAX, |it| it.result.catch_ups >= number || it.is_closed),
            );
        }
        self.status()
    }

    /// The error that says why nothing was restored within `timeout`.
    #[doc(hidden)]
    pub fn timeout_error(&self, timeout: Duration) -> Error {
        let location = self.board.location.display();
        let cause = self.status().last_error;
        let cause = cause.unwrap_or_else(|| error!(Busy, "{location} is still being read"));
        cause.context(format_args!("no checkpoint was restored within {timeout:?}"))
    }

    /// Whether the follower has been closed, or replaced by a later one.
    #[doc(hidden)]
    pub fn is_closed(&self) -> bool {
        self.board.is_cancelled.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Stops the following. A running callback is not waited for, since it may be waiting for us.
    #[doc(hidden)]
    pub fn close(&self) {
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
