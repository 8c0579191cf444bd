//! The thread that runs a model's scheduler. It exists only while there are requests, and takes the
//! cache and the arena with it when it ends.

use super::request::Request;
use super::scheduler::{Limits, Scheduler};
use crate::error::{Result, error};
use crate::fork::{self, hooks::between_forks};
use crate::runtime::Model;
use crate::sync::lock;
use std::sync::{Arc, Mutex};

/// In a debug build the locals of a kernel's inlined functions share no stack slots.
const STACK_BYTES: usize = if cfg!(debug_assertions) { 32 << 20 } else { 2 << 20 };

/// What a language model is doing, and has done since it was loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Activity {
    /// The sequences that hold pages of the cache.
    pub running: usize,
    /// The sequences that wait for a place or for pages.
    pub waiting: usize,
    /// The bytes of the pages that are in use.
    pub cache_bytes: usize,
    /// The steps so far.
    pub steps: u64,
    /// The tokens that those steps have read: of prompts, generated and recomputed.
    pub read_tokens: u64,
    /// The tokens that they have generated or scored.
    pub sampled_tokens: u64,
    /// How often a sequence has lost its pages, to be recomputed.
    pub preemptions: u64,
}

pub(super) struct Engine {
    pub(super) model: Model,
    pub(super) limits: Limits,
    inbox: Mutex<Inbox>,
}

#[derive(Default)]
struct Inbox {
    arrivals: Vec<Request>,
    /// The fork depth of the process in which the thread runs. A forked child does not have it.
    thread: Option<usize>,
    activity: Activity,
}

/// Lets the next call start a thread if this one has panicked.
struct Running<'a>(&'a Engine);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            lock(&self.0.inbox).close();
        }
    }
}

impl Inbox {
    fn close(&mut self) {
        (self.arrivals, self.thread) = (Vec::new(), None);
        self.activity = Activity { running: 0, waiting: 0, cache_bytes: 0, ..self.activity };
    }
}

impl Engine {
    pub(super) fn new(model: Model, limits: Limits) -> Arc<Self> {
        Arc::new(Self { model, limits, inbox: Mutex::default() })
    }

    pub(super) fn activity(&self) -> Activity {
        let inbox = lock(&self.inbox);
        let arrived: usize = inbox.arrivals.iter().map(|request| request.sequences.len()).sum();
        Activity { waiting: inbox.activity.waiting + arrived, ..inbox.activity }
    }

    pub(super) fn submit(self: &Arc<Self>, requests: Vec<Request>) -> Result<()> {
        let mut inbox = lock(&self.inbox);
        if inbox.thread != Some(fork::depth()) && !requests.is_empty() {
            inbox.close();
            let (engine, builder) = (Arc::clone(self), std::thread::Builder::new());
            let builder = builder.name("steadygraph-generate".into()).stack_size(STACK_BYTES);
            let started = builder.spawn(move || engine.serve());
            started.map_err(|cause| error!(Io, "cannot start the scheduler's thread: {cause}"))?;
            inbox.thread = Some(fork::depth());
        }
        inbox.arrivals.extend(requests);
        Ok(())
    }

    fn serve(&self) {
        let (_running, mut scheduler) = (Running(self), None);
        while between_forks(|| self.turn(&mut scheduler)) {}
    }

    /// Takes the new requests and makes a step. Says whether the thread goes on.
    fn turn(&self, slot: &mut Option<Scheduler>) -> bool {
        let scheduler = match slot
            .take()
            .map_or_else(|| Scheduler::new(&self.model, self.limits), Ok)
        {
            Ok(scheduler) => slot.insert(scheduler),
            Err(cause) => {
                let mut inbox = lock(&self.inbox);
                inbox.arrivals.iter().for_each(|request| request.call.sender.fail(cause.clone()));
                inbox.close();
                return false;
            }
        };
        let over = {
            let mut inbox = lock(&self.inbox);
            scheduler.requests.append(&mut inbox.arrivals);
            let over = scheduler.retire();
            [inbox.activity.running, inbox.activity.waiting] = scheduler.running_and_waiting();
            inbox.activity.cache_bytes = scheduler.cache_bytes();
            over
        };
        if scheduler.requests.is_empty() {
            // The memory goes first, so that it is free when the last call returns.
            *slot = None;
            let mut inbox = lock(&self.inbox);
            let goes_on = !inbox.arrivals.is_empty();
            inbox.thread.take_if(|_| !goes_on);
            return goes_on;
        }
        drop(over);
        let counts = scheduler.step();
        let activity = &mut lock(&self.inbox).activity;
        activity.steps += u64::from(counts.read > 0);
        activity.read_tokens += counts.read as u64;
        activity.sampled_tokens += counts.sampled as u64;
        activity.preemptions += counts.preempted as u64;
        true
    }
}
