//! Writing checkpoints from snapshots, on a thread of their own.

use super::shelf::Shelf;
use crate::checkpoint::{Copies, ReadBytes, Stored};
use crate::error::{Error, Result, error};
use crate::memory::{Owner, Purpose};
use crate::sync::lock;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

struct Snapshot {
    shelf: Shelf,
    step: u64,
    tensors: Vec<Stored>,
    data: Copies,
}

/// There are at most two snapshots: one that is being written, and the newest, which waits.
pub(super) struct Background {
    shared: Arc<Shared>,
    owner: Owner,
    /// With the id of the process that started it.
    thread: Option<(u32, JoinHandle<()>)>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    waiting: Option<Snapshot>,
    spare: Vec<Copies>,
    is_writing: bool,
    last_written: Option<u64>,
    /// The latest one that nobody has been told of.
    failure: Option<Error>,
    is_closed: bool,
}

impl Background {
    #[track_caller]
    pub(super) fn start() -> Result<Self> {
        let shared = Arc::new(Shared::default());
        let theirs = Arc::clone(&shared);
        let thread = thread::Builder::new().name("steadygraph-save".into());
        let thread = thread.spawn(move || theirs.write_all());
        let thread = thread.map_err(|cause| error!(Io, "cannot start a thread: {cause}"))?;
        let owner = Owner::new("publisher", std::panic::Location::caller());
        Ok(Self { shared, owner, thread: Some((std::process::id(), thread)) })
    }

    /// Copies the tensors, in the place of any snapshot that still waits.
    pub(super) fn submit(
        &self,
        shelf: Shelf,
        step: u64,
        tensors: Vec<Stored>,
        source: &mut dyn ReadBytes,
    ) -> Result<()> {
        let mut state = self.state()?;
        let reused =
            state.waiting.take().map(|snapshot| snapshot.data).or_else(|| state.spare.pop());
        drop(state);
        let mut data =
            reused.unwrap_or_else(|| Copies::new(self.owner.host_region(Purpose::Staging)));
        data.fill(&tensors, 0..tensors.len(), source)?;
        lock(&self.shared.state).waiting = Some(Snapshot { shelf, step, tensors, data });
        self.shared.changed.notify_all();
        Ok(())
    }

    /// Gives the failure of an earlier write, once.
    pub(super) fn check(&self) -> Result<()> {
        self.state()?.failure.take().map_or(Ok(()), Err)
    }

    pub(super) fn flush(&self) -> Result<()> {
        drop(self.shared.wait(self.state()?, |state| state.waiting.is_none() && !state.is_writing));
        self.check()
    }

    pub(super) fn last_written(&self) -> Option<u64> {
        self.state().ok()?.last_written
    }

    fn state(&self) -> Result<MutexGuard<'_, State>> {
        match &self.thread {
            Some((process, _)) if *process == std::process::id() => Ok(lock(&self.shared.state)),
            _ => Err(error!(InvalidArgument, "a background publisher does not survive `fork`")),
        }
    }
}

impl Shared {
    fn wait<'a>(
        &self,
        state: MutexGuard<'a, State>,
        until: fn(&State) -> bool,
    ) -> MutexGuard<'a, State> {
        self.changed
            .wait_while(state, |state| !until(state))
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn write_all(&self) {
        loop {
            let mut state =
                self.wait(lock(&self.state), |state| state.waiting.is_some() || state.is_closed);
            let Some(Snapshot { shelf, step, tensors, mut data }) = state.waiting.take() else {
                return;
            };
            state.is_writing = true;
            drop(state);
            let outcome = shelf.put(step, &tensors, &mut data);
            let mut state = lock(&self.state);
            match outcome {
                Ok(()) => state.last_written = Some(step),
                Err(cause) => {
                    state.failure =
                        Some(cause.context(format_args!("step {step} was not published")))
                }
            }
            state.is_writing = false;
            state.spare.push(data);
            self.changed.notify_all();
        }
    }
}

impl Drop for Background {
    /// Waits until the last snapshot has been written.
    fn drop(&mut self) {
        let is_ours = self.state().map(|mut state| state.is_closed = true).is_ok();
        self.shared.changed.notify_all();
        match self.thread.take() {
            Some((_, thread)) if is_ours => drop(thread.join()),
            // A forked child has the handle and not the thread.
            other => std::mem::forget(other),
        }
    }
}
