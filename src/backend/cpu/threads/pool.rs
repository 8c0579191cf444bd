//! A fork-join pool that small work never touches.
//!
//! The caller posts a loop in the mailbox of each worker that it needs, and works on it too. It then
//! takes back every share that has not been started. So it never waits for a worker to wake, and
//! finishes even with no workers at all, as in a forked child. Workers spin for a moment between
//! loops and then sleep, and back off while the cores are oversubscribed.
//!
//! On a weakly ordered processor, a mailbox's `job` orders everything: posting releases a loop's
//! inputs, and emptying it releases the results. Claiming a task orders nothing, and need not: tasks
//! never read each other's results. A worker may fall asleep just as a loop is posted, which only
//! leaves its share to the caller.
#![allow(unsafe_code)]

use super::partition::{MIN_COST_TO_WAKE, share};
use super::scratch::{MAX_SCRATCH_ROWS, Scratch, ScratchRow};
use crate::fork;
use crate::memory::has_room_for_stack;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Workers spin long enough to bridge the gap between two kernels of a run.
const SPIN: Duration = Duration::from_micros(50);
/// A worker that smaller loops leave out spins this many times as long, to be there for a larger one.
const MAX_SPINS: usize = 10;
const MAX_BACKOFF: Duration = Duration::from_millis(50);

/// In a debug build the locals of a kernel's inlined functions share no stack slots.
const STACK_BYTES: usize = (4 * MAX_SCRATCH_ROWS * size_of::<ScratchRow>())
    + if cfg!(debug_assertions) { 32 << 20 } else { 0 };

/// Each thread starts on its own contiguous share of the tasks, and then steals from the others. So
/// from one kernel to the next it mostly gets the same rows, which are still in its cache.
pub(super) struct ParallelFor<'a> {
    /// It takes the task's index and the thread's number.
    pub(super) task: &'a (dyn Fn(usize, usize, &mut Scratch) + Sync),
    pub(super) count: usize,
    /// There are at least 2, and no more than there are tasks.
    pub(super) threads: usize,
}

/// What a mailbox holds while its worker is in a loop.
const BUSY: *mut ParallelFor<'static> = ptr::dangling_mut();

/// Processors fetch cache lines in pairs, so this keeps a value from sharing any with another.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

#[derive(Default)]
struct Mailbox {
    /// Whoever takes a loop out of it gets the first task of the mailbox's share.
    job: AtomicPtr<ParallelFor<'static>>,
    /// How many further tasks of that share have been claimed.
    claimed: AtomicUsize,
    is_asleep: AtomicBool,
}

#[derive(Default)]
struct PoolState {
    /// There is one for each thread. The first is the caller's.
    mailboxes: Box<[Apart<Mailbox>]>,
    /// Set by the one caller that may post a loop.
    is_taken: Apart<AtomicBool>,
    /// How many loops have been posted.
    loops: Apart<AtomicUsize>,
    running: AtomicUsize,
    asleep: AtomicUsize,
    is_closed: AtomicBool,
}

/// The worker threads, with the id of the process that started them.
type Workers = (u32, Vec<JoinHandle<()>>);

pub(crate) struct ThreadPool {
    threads: usize,
    started: OnceLock<(Arc<PoolState>, Workers)>,
    /// The fork depth at which the workers started. A child has none of them, so it gets a new pool.
    depth: AtomicUsize,
    in_child: OnceLock<Box<Self>>,
}

impl ThreadPool {
    /// `threads` includes the calling thread.
    pub(crate) fn new(threads: usize) -> Self {
        let (started, depth, in_child) = Default::default();
        Self { threads, started, depth, in_child }
    }

    pub(crate) fn threads(&self) -> usize {
        self.threads
    }

    /// This process's pool.
    #[inline(always)]
    pub(super) fn current(&self) -> &Self {
        let mut pool = self;
        while let Some(later) = pool.in_child.get() {
            pool = later;
        }
        pool
    }

    pub(crate) fn start_if_worthwhile(&self, cost: impl FnOnce() -> usize) {
        let mut pool = self.current();
        if pool.started.get().is_some() && pool.depth.load(Relaxed) != fork::depth() {
            pool = pool.in_child.get_or_init(|| Box::new(Self::new(self.threads)));
        }
        if pool.threads > 1 && pool.started.get().is_none() && cost() >= MIN_COST_TO_WAKE {
            pool.depth.store(fork::depth(), Relaxed);
            pool.started.get_or_init(|| pool.spawn());
        }
    }

    /// If the system refuses a thread, the pool works with those that it has.
    fn spawn(&self) -> (Arc<PoolState>, Workers) {
        const MAX_THREADS: usize = 1024;
        let threads = self.threads.min(MAX_THREADS);
        let mailboxes = (0..threads).map(|_| Apart::default()).collect();
        let state = Arc::new(PoolState { mailboxes, ..PoolState::default() });
        let spawn = |index| {
            let state = Arc::clone(&state);
            let builder = thread::Builder::new().name(format!("steadygraph-{index}"));
            let builder = builder.stack_size(STACK_BYTES);
            has_room_for_stack(STACK_BYTES)
                .then(|| builder.spawn(move || state.work_until_closed(index)).ok())?
        };
        let workers: Vec<_> = (1..threads).map_while(spawn).collect();
        // A starting thread allocates, and that must not spill into the next, warm run.
        while state.running.load(Acquire) < workers.len() {
            thread::sleep(Duration::from_micros(20));
        }
        (state, (std::process::id(), workers))
    }

    /// The threads that can take part in a loop, and how many of them need no system call for that.
    #[inline(always)]
    pub(super) fn started_and_awake(&self) -> [usize; 2] {
        self.started.get().map_or([1; 2], |(state, (_, workers))| {
            [0, state.asleep.load(Relaxed)].map(|asleep| 1 + workers.len() - asleep)
        })
    }

    /// Runs the loop with the workers' help, or alone if another caller has them.
    pub(super) fn run(&self, job: &ParallelFor<'_>, scratch: &mut Scratch) {
        let free = self.started.get().filter(|(state, _)| !state.is_taken.0.swap(true, Acquire));
        let Some((state, (process, workers))) = free else {
            return (0..job.count).for_each(|index| (job.task)(index, 0, scratch));
        };
        let mailboxes = &state.mailboxes[..job.threads];
        let posted = Posted { state, mailboxes: &mailboxes[1..], process: *process };
        if job.count > job.threads {
            mailboxes.iter().for_each(|mailbox| mailbox.0.claimed.store(0, Relaxed));
        }
        for Apart(mailbox) in posted.mailboxes {
            mailbox.job.store(ptr::from_ref(job).cast_mut().cast(), Release);
        }
        state.loops.0.store(state.loops.0.load(Relaxed).wrapping_add(1), Relaxed);
        if state.asleep.load(Relaxed) > 0 {
            let all = posted.mailboxes.iter().zip(workers);
            let sleeping = all.filter(|(mailbox, _)| mailbox.0.is_asleep.load(Relaxed));
            sleeping.for_each(|(_, worker)| worker.thread().unpark());
        }
        state.work(job, 0, scratch);
        for (owner, Apart(mailbox)) in (1..).zip(posted.mailboxes) {
            if mailbox.take(ptr::null_mut()).is_some() {
                (job.task)(share(job.count, job.threads, owner).start, 0, scratch);
            }
        }
    }

    /// How many loops have been spread over threads. Each ends with a barrier.
    #[cfg(test)]
    pub(crate) fn loops(&self) -> usize {
        self.started.get().map_or(0, |(state, _)| state.loops.0.load(Relaxed))
    }
}

/// Dropping it withdraws a loop and waits for the workers in it, also if the caller's task panics.
struct Posted<'a> {
    state: &'a PoolState,
    mailboxes: &'a [Apart<Mailbox>],
    process: u32,
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        for Apart(mailbox) in self.mailboxes {
            mailbox.take(ptr::null_mut());
            while !spin_until(SPIN, || mailbox.job.load(Acquire).is_null()) {
                // A worker that a fork left behind never finishes, so the pool stays taken.
                if self.process != std::process::id() {
                    return;
                }
                thread::yield_now();
            }
        }
        self.state.is_taken.0.store(false, Release);
    }
}

impl Mailbox {
    /// Takes a posted loop out, and leaves this in its place.
    fn take(&self, instead: *mut ParallelFor<'static>) -> Option<*mut ParallelFor<'static>> {
        let job = Some(self.job.load(Relaxed)).filter(|&job| !job.is_null() && job != BUSY)?;
        self.job.compare_exchange(job, instead, Acquire, Relaxed).ok()
    }
}

impl PoolState {
    fn work(&self, job: &ParallelFor<'_>, thread: usize, scratch: &mut Scratch) {
        let &ParallelFor { task, count, threads } = job;
        task(share(count, threads, thread).start, thread, scratch);
        for owner in (thread..threads).chain(0..thread) {
            let (tasks, claimed) = (share(count, threads, owner), &self.mailboxes[owner].0.claimed);
            let rest = tasks.start + 1..tasks.end;
            // Looking first keeps a finished share's line from bouncing between all the cores.
            while !rest.is_empty() && claimed.load(Relaxed) < rest.len() {
                let index = rest.start + claimed.fetch_add(1, Relaxed);
                if index < rest.end {
                    task(index, thread, scratch);
                }
            }
        }
    }

    fn work_until_closed(&self, thread: usize) {
        /// A caller would wait for ever on a worker that unwound, or go on with a wrong result.
        struct AbortOnPanic;
        impl Drop for AbortOnPanic {
            fn drop(&mut self) {
                if thread::panicking() {
                    std::process::abort();
                }
            }
        }
        let (_guard, mut scratch) = (AbortOnPanic, Apart([[0; 256]; MAX_SCRATCH_ROWS]));
        let mailbox = &self.mailboxes[thread].0;
        self.running.fetch_add(1, Release);
        while !self.is_closed.load(Relaxed) {
            self.wait_for_mail(mailbox);
            if let Some(job) = mailbox.take(BUSY) {
                // SAFETY: the caller's `Posted` waits until the mailbox is empty.
                self.work(unsafe { &*job }, thread, &mut scratch.0);
                mailbox.job.store(ptr::null_mut(), Release);
            }
        }
    }

    /// It may also return with no mail.
    fn wait_for_mail(&self, mailbox: &Mailbox) {
        let has_mail = || !mailbox.job.load(Relaxed).is_null() || self.is_closed.load(Relaxed);
        let mut seen = None;
        for _ in 0..MAX_SPINS {
            match spin_politely(has_mail) {
                Spin::Done => return,
                Spin::Crowded => break,
                Spin::TimedOut => {}
            }
            // With two threads no loop leaves this one out.
            let loops = Some(self.loops.0.load(Relaxed));
            if self.mailboxes.len() == 2 || std::mem::replace(&mut seen, loops) == loops {
                break;
            }
        }
        mailbox.is_asleep.store(true, Relaxed);
        self.asleep.fetch_add(1, Relaxed);
        if !has_mail() {
            thread::park();
        }
        self.asleep.fetch_sub(1, Relaxed);
        mailbox.is_asleep.store(false, Relaxed);
    }
}

enum Spin {
    Done,
    TimedOut,
    Crowded,
}

/// Spins as long as no other thread wants the core. If one does, parallel work only adds context
/// switches, so the worker sleeps for as long as it was descheduled.
fn spin_politely(condition: impl Fn() -> bool) -> Spin {
    const ROUNDS: u32 = 10;
    for _ in 0..ROUNDS {
        if spin_until(SPIN / ROUNDS, &condition) {
            return Spin::Done;
        }
        let start = Instant::now();
        thread::yield_now();
        if start.elapsed() > 10 * SPIN {
            thread::sleep(start.elapsed().min(MAX_BACKOFF));
            return Spin::Crowded;
        }
    }
    Spin::TimedOut
}

/// Whether the condition came true in time.
fn spin_until(time: Duration, condition: impl Fn() -> bool) -> bool {
    let mut since = None;
    loop {
        for _ in 0..32 {
            if condition() {
                return true;
            }
            std::hint::spin_loop();
        }
        if since.get_or_insert_with(Instant::now).elapsed() > time {
            return false;
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        let Some((state, (process, workers))) = self.started.take() else { return };
        if process != std::process::id() {
            // A forked child has the handles and not the threads.
            return std::mem::forget(workers);
        }
        state.is_closed.store(true, Relaxed);
        workers.iter().for_each(|worker| worker.thread().unpark());
        workers.into_iter().for_each(|worker| drop(worker.join()));
    }
}
