//! A fork-join pool that small work never touches.
//!
//! The caller publishes a loop and works on it too, so it never waits for a worker to wake, and
//! finishes even with no workers at all, as in a forked child. Workers spin for a moment between
//! loops and then sleep, and back off while the cores are oversubscribed.
//!
//! On a weakly ordered processor, `job` publishes a loop's inputs and `active` its results. The
//! caller clears `job` and then reads `active`, while a worker raises `active` and then reads `job`.
//! All four accesses are sequentially consistent, so either the caller waits or the worker finds no
//! loop. Claiming a task orders nothing, and need not: tasks never read each other's results.
#![allow(unsafe_code)]

use crate::fork;
use crate::memory::{ALIGNMENT, has_room_for_stack};
use smallvec::SmallVec;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Work below this cost stays on the caller's thread. The unit is one multiply-add of the matrix
/// kernel, so this is ten microseconds or more.
const MIN_SHARED_COST: usize = 1 << 20;
/// The threshold while a worker is awake, since no system call is needed then.
const MIN_COST_WHILE_AWAKE: usize = 1 << 18;

/// More tasks than threads balance the load when a thread is late or slow.
pub(super) const TASKS_PER_THREAD: usize = 4;

/// Workers spin long enough to bridge the gap between two kernels of a run.
const SPIN: Duration = Duration::from_micros(50);
const MAX_BACKOFF: Duration = Duration::from_millis(50);

/// A thread's own working memory. An elementwise kernel has a register in each row.
pub(super) type Scratch = [ScratchRow];
pub(super) type ScratchRow = [u64; 256];

/// Every kernel gets at least the minimum. The maximum is what Winograd's algorithm needs.
pub(super) const MIN_SCRATCH_ROWS: usize = 48;
pub(super) const MAX_SCRATCH_ROWS: usize = 416;

/// In a debug build the locals of a kernel's inlined functions share no stack slots.
const STACK_BYTES: usize = (4 * MAX_SCRATCH_ROWS * size_of::<ScratchRow>())
    + if cfg!(debug_assertions) { 32 << 20 } else { 0 };

/// Bump-allocates `count` values from the front of scratch memory.
#[inline(always)]
pub(super) fn bump<'a, T: bytemuck::Pod>(rest: &mut &'a mut [u64], count: usize) -> &'a mut [T] {
    let words = (count * size_of::<T>()).next_multiple_of(ALIGNMENT) / size_of::<u64>();
    let (taken, left) = std::mem::take(rest).split_at_mut(words);
    *rest = left;
    bytemuck::cast_slice_mut(
        &mut bytemuck::cast_slice_mut::<_, u8>(taken)[..count * size_of::<T>()],
    )
}

type Task<'a> = &'a (dyn Fn(usize, &mut Scratch) + Sync);

/// With more threads than this, neighbouring threads use the same queue.
const MAX_QUEUES: usize = 16;

/// How many tasks of a queue have been claimed, on a cache line of its own.
#[repr(align(64))]
struct Claimed(AtomicUsize);

/// Each thread starts on its own contiguous queue of tasks, and then steals from the others. So
/// from one kernel to the next it mostly gets the same rows, which are still in its cache.
struct ParallelFor<'a> {
    task: Task<'a>,
    count: usize,
    threads: usize,
    queues: SmallVec<[Claimed; MAX_QUEUES]>,
}

impl<'a> ParallelFor<'a> {
    fn new(task: Task<'a>, count: usize, threads: usize) -> Self {
        let queues = (0..threads.min(count).min(MAX_QUEUES)).map(|_| Claimed(AtomicUsize::new(0)));
        Self { task, count, threads: threads.min(count), queues: queues.collect() }
    }

    fn work(&self, thread: usize, scratch: &mut Scratch) {
        let queues = self.queues.len();
        let own = thread * queues / self.threads;
        for queue in (own..own + queues).map(|queue| queue % queues) {
            let [first, end] = [queue, queue + 1].map(|queue| self.count * queue / queues);
            let claims =
                std::iter::repeat_with(|| first + self.queues[queue].0.fetch_add(1, Relaxed));
            claims.take_while(|&index| index < end).for_each(|index| (self.task)(index, scratch));
        }
    }
}

#[derive(Default)]
struct PoolState {
    /// Set by the one caller that may publish a loop.
    is_taken: AtomicBool,
    job: AtomicPtr<ParallelFor<'static>>,
    generation: AtomicUsize,
    /// The number of workers that may hold a reference to the loop.
    active: AtomicUsize,
    started: AtomicUsize,
    asleep: AtomicUsize,
    is_closed: AtomicBool,
}

/// The worker threads, with the id of the process that started them.
type Workers = (u32, Vec<JoinHandle<()>>);

pub(super) struct ThreadPool {
    threads: usize,
    state: Arc<PoolState>,
    workers: OnceLock<Workers>,
    /// The fork depth at which the workers started. A child has none of them, so it gets a new pool.
    depth: AtomicUsize,
    in_child: OnceLock<Box<Self>>,
}

impl ThreadPool {
    /// `threads` includes the calling thread.
    pub(super) fn new(threads: usize) -> Self {
        let (state, workers, depth, in_child) = Default::default();
        Self { threads, state, workers, depth, in_child }
    }

    pub(super) fn threads(&self) -> usize {
        self.threads
    }

    /// This process's pool.
    #[inline(always)]
    fn current(&self) -> &Self {
        let mut pool = self;
        while let Some(later) = pool.in_child.get() {
            pool = later;
        }
        pool
    }

    pub(super) fn start_if_worthwhile(&self, cost: impl FnOnce() -> usize) {
        let mut pool = self.current();
        if pool.workers.get().is_some() && pool.depth.load(Relaxed) != fork::depth() {
            pool = pool.in_child.get_or_init(|| Box::new(Self::new(self.threads)));
        }
        if pool.threads > 1 && pool.workers.get().is_none() && cost() >= MIN_SHARED_COST {
            pool.depth.store(fork::depth(), Relaxed);
            pool.workers.get_or_init(|| (std::process::id(), pool.spawn()));
        }
    }

    /// If the system refuses a thread, the pool works with those that it has.
    fn spawn(&self) -> Vec<JoinHandle<()>> {
        let spawn = |index| {
            let state = Arc::clone(&self.state);
            let builder = thread::Builder::new().name(format!("steadygraph-{index}"));
            let builder = builder.stack_size(STACK_BYTES);
            has_room_for_stack(STACK_BYTES)
                .then(|| builder.spawn(move || state.work_until_closed(index)).ok())?
        };
        let workers: Vec<_> = (1..self.threads).map_while(spawn).collect();
        // A starting thread allocates, and that must not spill into the next, warm run.
        while self.state.started.load(Acquire) < workers.len() {
            thread::sleep(Duration::from_micros(20));
        }
        workers
    }

    /// Runs the loop with the workers' help, or alone if another caller has them.
    fn run(&self, (process, workers): &Workers, job: &ParallelFor<'_>, scratch: &mut Scratch) {
        struct JobGuard<'a>(&'a PoolState, u32);
        impl Drop for JobGuard<'_> {
            fn drop(&mut self) {
                self.0.job.store(ptr::null_mut(), SeqCst);
                while !spin_until(SPIN, || self.0.active.load(SeqCst) == 0) {
                    // A worker that a fork left behind never finishes, so the pool stays taken.
                    if self.1 != std::process::id() {
                        return;
                    }
                    thread::yield_now();
                }
                self.0.is_taken.store(false, Release);
            }
        }
        let _guard = (!self.state.is_taken.swap(true, Acquire)).then(|| {
            self.state.job.store(ptr::from_ref(job).cast_mut().cast(), SeqCst);
            self.state.generation.fetch_add(1, Release);
            workers.iter().take(job.count - 1).for_each(|worker| worker.thread().unpark());
            JobGuard(&self.state, *process)
        });
        job.work(0, scratch);
    }
}

impl PoolState {
    fn work_until_closed(&self, thread: usize) {
        #[repr(align(64))]
        struct Aligned([ScratchRow; MAX_SCRATCH_ROWS]);
        /// A caller would wait for ever on a worker that unwound, or go on with a wrong result.
        struct AbortOnPanic;
        impl Drop for AbortOnPanic {
            fn drop(&mut self) {
                if thread::panicking() {
                    std::process::abort();
                }
            }
        }
        let (_guard, mut scratch, mut seen) =
            (AbortOnPanic, Aligned([[0; 256]; MAX_SCRATCH_ROWS]), 0);
        self.started.fetch_add(1, SeqCst);
        loop {
            if !spin_politely(|| self.generation.load(Acquire) != seen) {
                self.asleep.fetch_add(1, Relaxed);
                while self.generation.load(Acquire) == seen {
                    thread::park();
                }
                self.asleep.fetch_sub(1, Relaxed);
            }
            seen = self.generation.load(Acquire);
            // The flag is set before the last generation is released.
            if self.is_closed.load(Relaxed) {
                return;
            }
            self.active.fetch_add(1, SeqCst);
            // SAFETY: the caller's `JobGuard` withdraws the loop, and waits for active workers.
            if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() } {
                job.work(thread, &mut scratch.0);
            }
            self.active.fetch_sub(1, Release);
        }
    }
}

/// Spins as long as no other thread wants the core. If one does, parallel work only adds context
/// switches, so the worker sleeps for as long as it was descheduled.
fn spin_politely(condition: impl Fn() -> bool) -> bool {
    const ROUNDS: u32 = 10;
    for _ in 0..ROUNDS {
        if spin_until(SPIN / ROUNDS, &condition) {
            return true;
        }
        let start = Instant::now();
        thread::yield_now();
        if start.elapsed() > 10 * SPIN {
            thread::sleep(start.elapsed().min(MAX_BACKOFF));
            break;
        }
    }
    false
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
        let Some((process, workers)) = self.workers.take() else { return };
        if process != std::process::id() {
            // A forked child has the handles and not the threads.
            return std::mem::forget(workers);
        }
        self.state.is_closed.store(true, Relaxed);
        self.state.generation.fetch_add(1, Release);
        workers.iter().for_each(|worker| worker.thread().unpark());
        workers.into_iter().for_each(|worker| drop(worker.join()));
    }
}

/// The calling thread with its scratch memory, and the pool's workers that may join it.
pub(super) struct Team<'a> {
    pool: &'a ThreadPool,
    scratch: &'a mut Scratch,
}

impl<'a> Team<'a> {
    pub(super) fn new(pool: &'a ThreadPool, scratch: &'a mut Scratch) -> Self {
        Self { pool: pool.current(), scratch }
    }

    /// How many threads work of this cost would get.
    #[inline(always)]
    pub(super) fn threads_for(&self, cost: usize) -> usize {
        let PoolState { started, asleep, .. } = &*self.pool.state;
        let is_parallel = cost >= MIN_COST_WHILE_AWAKE
            && (cost >= MIN_SHARED_COST || asleep.load(Relaxed) < started.load(Relaxed));
        if is_parallel { self.pool.threads } else { 1 }
    }

    /// Calls `task` once for each index below `count`, in any order.
    #[inline(always)]
    pub(super) fn for_each(
        &mut self,
        cost: usize,
        count: usize,
        task: impl Fn(usize, &mut Scratch) + Sync,
    ) {
        if count > 1
            && self.threads_for(cost) > 1
            && let Some(workers) = self.pool.workers.get()
        {
            let job = ParallelFor::new(&task, count, self.pool.threads);
            return self.pool.run(workers, &job, self.scratch);
        }
        (0..count).for_each(|index| task(index, self.scratch));
    }

    /// Splits `0..length` at multiples of `unit`, and calls `task` with each range.
    #[inline(always)]
    pub(super) fn for_each_range(
        &mut self,
        cost: usize,
        length: usize,
        unit: usize,
        task: impl Fn(Range<usize>, &mut Scratch) + Sync,
    ) {
        let threads = self.threads_for(cost);
        if threads == 1 || length == 0 {
            return task(0..length, self.scratch);
        }
        let part = length.div_ceil(threads * TASKS_PER_THREAD).next_multiple_of(unit);
        self.for_each(cost, length.div_ceil(part), |index, scratch| {
            task(index * part..length.min((index + 1) * part), scratch)
        });
    }

    /// Splits a slice likewise. `task` gets the start and the elements of each chunk.
    #[inline(always)]
    pub(super) fn for_each_chunk<T: Send>(
        &mut self,
        cost: usize,
        output: &mut [T],
        unit: usize,
        task: impl Fn(usize, &mut [T], &mut Scratch) + Sync,
    ) {
        let (length, output) = (output.len(), SharedOutput::new(output));
        self.for_each_range(
            cost,
            length,
            unit,
            #[inline(always)]
            |range, scratch| {
                // SAFETY: the parts do not overlap.
                task(range.start, unsafe { output.part(range.start, range.len()) }, scratch)
            },
        );
    }
}

/// A slice of which several tasks each write their own part.
pub(super) struct SharedOutput<'a, T> {
    start: *mut T,
    length: usize,
    borrow: std::marker::PhantomData<&'a mut [T]>,
}

// SAFETY: the only access is through `part` and `as_ptr`, whose users keep the threads apart.
unsafe impl<T: Send> Sync for SharedOutput<'_, T> {}

impl<'a, T> SharedOutput<'a, T> {
    #[inline(always)]
    pub(super) fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), length: slice.len(), borrow: std::marker::PhantomData }
    }

    #[inline(always)]
    pub(super) fn as_ptr(&self) -> *mut T {
        self.start
    }

    /// # Safety
    /// Nothing else touches the part while the result is in use.
    #[inline(always)]
    pub(super) unsafe fn part(&self, start: usize, length: usize) -> &'a mut [T] {
        assert!(start + length <= self.length);
        // SAFETY: the part is in bounds, and the caller vouches that it is theirs alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), length) }
    }
}
