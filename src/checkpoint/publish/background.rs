//! Writes checkpoints from copies of their tensors, on a thread of its own.

use super::folder_writer::FolderWriter;
use super::resumable::is_resumable;
use crate::checkpoint::{HostCopies, StoredTensor, TensorData};
use crate::error::{Error, Result, error};
use crate::memory::{Owner, Purpose};
use crate::sync::lock;
use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

struct QueuedWrite {
    writer: FolderWriter,
    step: u64,
    tensors: Vec<StoredTensor>,
    data: HostCopies,
}

/// Holds one copy that is being written, and the newest, which waits. A trainer's whole checkpoint
/// does not give way to weights alone, so it may wait as a third.
pub(super) struct BackgroundWriter {
    queue: Arc<WriteQueue>,
    owner: Owner,
    /// The writing thread, with the id of the process that started it.
    thread: Option<(u32, JoinHandle<()>)>,
}

#[derive(Default)]
struct WriteQueue {
    state: Mutex<QueueState>,
    changed: Condvar,
}

#[derive(Default)]
struct QueueState {
    waiting: VecDeque<QueuedWrite>,
    spare: Vec<HostCopies>,
    is_writing: bool,
    last_written: Option<u64>,
    /// The latest write of a checkpoint to resume from has failed.
    has_lost_resumable: bool,
    /// The latest failure that the caller has not been told of.
    failure: Option<Error>,
    is_closed: bool,
}

impl BackgroundWriter {
    #[track_caller]
    pub(super) fn start() -> Result<Self> {
        let queue = Arc::new(WriteQueue::default());
        let threads_queue = Arc::clone(&queue);
        let thread = thread::Builder::new().name("steadygraph-save".into());
        let thread = thread.spawn(move || threads_queue.write_until_closed());
        let thread = thread.map_err(|cause| error!(Io, "cannot start a thread: {cause}"))?;
        let owner = Owner::new("publisher", std::panic::Location::caller());
        Ok(Self { queue, owner, thread: Some((std::process::id(), thread)) })
    }

    /// Copies the tensors and queues their write, in the place of those that it makes obsolete.
    pub(super) fn submit(
        &self,
        writer: FolderWriter,
        step: u64,
        tensors: Vec<StoredTensor>,
        source: &mut dyn TensorData,
    ) -> Result<()> {
        let mut state = self.state()?;
        let is_obsolete = |old: &QueuedWrite| is_resumable(&tensors) || !is_resumable(&old.tensors);
        while state.waiting.back().is_some_and(is_obsolete) {
            let skipped = state.waiting.pop_back();
            state.spare.extend(skipped.map(|write| write.data));
        }
        let reused = state.spare.pop();
        drop(state);
        let mut data =
            reused.unwrap_or_else(|| HostCopies::new(self.owner.host_region(Purpose::Staging)));
        data.fill(&tensors, (0..tensors.len()).map(|index| (index, false)), source)?;
        lock(&self.queue.state).waiting.push_back(QueuedWrite { writer, step, tensors, data });
        self.queue.changed.notify_all();
        Ok(())
    }

    /// Gives the failure of an earlier write, once.
    pub(super) fn check(&self) -> Result<()> {
        self.state()?.failure.take().map_or(Ok(()), Err)
    }

    pub(super) fn flush(&self) -> Result<()> {
        drop(self.queue.wait(self.state()?, |state| state.waiting.is_empty() && !state.is_writing));
        self.check()
    }

    pub(super) fn last_written(&self) -> Option<u64> {
        self.state().ok()?.last_written
    }

    pub(super) fn has_lost_resumable(&self) -> bool {
        self.state().is_ok_and(|state| state.has_lost_resumable)
    }

    fn state(&self) -> Result<MutexGuard<'_, QueueState>> {
        match &self.thread {
            Some((process, _)) if *process == std::process::id() => Ok(lock(&self.queue.state)),
            _ => Err(error!(InvalidArgument, "a background publisher does not survive `fork`")),
        }
    }
}

impl WriteQueue {
    fn wait<'a>(
        &self,
        state: MutexGuard<'a, QueueState>,
        until: fn(&QueueState) -> bool,
    ) -> MutexGuard<'a, QueueState> {
        self.changed
            .wait_while(state, |state| !until(state))
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn write_until_closed(&self) {
        loop {
            let mut state =
                self.wait(lock(&self.state), |state| !state.waiting.is_empty() || state.is_closed);
            let Some(QueuedWrite { writer, step, tensors, mut data }) = state.waiting.pop_front()
            else {
                return;
            };
            state.is_writing = true;
            drop(state);
            let outcome = writer.write_and_prune(step, &tensors, None, &mut data);
            let mut state = lock(&self.state);
            if is_resumable(&tensors) {
                state.has_lost_resumable = outcome.is_err();
            }
            match outcome {
                Ok(_) => state.last_written = Some(step),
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

impl Drop for BackgroundWriter {
    /// Waits until the last snapshot has been written.
    fn drop(&mut self) {
        let is_own_process = self.state().map(|mut state| state.is_closed = true).is_ok();
        self.queue.changed.notify_all();
        match self.thread.take() {
            Some((_, thread)) if is_own_process => drop(thread.join()),
            // A forked child has the handle and not the thread.
            other => std::mem::forget(other),
        }
    }
}
