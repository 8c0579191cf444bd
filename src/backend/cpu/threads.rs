//! A fork-join pool that small work never touches.
//!
//! The caller offers a job and works on it too, so a job never waits for a worker to wake, and
//! finishes even with no workers at all, as in a forked child. Workers spin for a moment between
//! jobs and then sleep, and stand back while the cores are crowded.
#![allow(unsafe_code)]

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
const LEAST_SHARED_COST: usize = 1 << 20;
/// The same while a worker is awake, and costs no system call.
const LEAST_COST_WHILE_AWAKE: usize = 1 << 18;

/// More parts than threads even out a thread that is late or slow.
pub(super) const PARTS_PER_THREAD: usize = 4;

/// Long enough to bridge the gap between two kernels of a run.
const SPIN: Duration = Duration::from_micros(50);
const LONGEST_ABSENCE: Duration = Duration::from_millis(50);

/// A thread's own working memory. An elementwise kernel has a register in each row.
pub(super) type Scratch = [ScratchRow];
pub(super) type ScratchRow = [u64; 256];

/// What any kernel has, and what the most demanding one needs.
pub(super) const FEWEST_SCRATCH_ROWS: usize = 48;
pub(super) const MOST_SCRATCH_ROWS: usize = 416;

/// Without optimisation, no two locals of a kernel's inlined parts share a place.
const STACK_BYTES: usize = (4 * MOST_SCRATCH_ROWS * size_of::<ScratchRow>())
    + if cfg!(debug_assertions) { 32 << 20 } else { 0 };

/// Takes `count` values from the front of scratch memory.
#[inline(always)]
pub(super) fn carve<'a, T: bytemuck::Pod>(rest: &mut &'a mut [u64], count: usize) -> &'a mut [T] {
    let words = (count * size_of::<T>()).next_multiple_of(ALIGNMENT) / size_of::<u64>();
    let (taken, left) = std::mem::take(rest).split_at_mut(words);
    *rest = left;
    bytemuck::cast_slice_mut(
        &mut bytemuck::cast_slice_mut::<_, u8>(taken)[..count * size_of::<T>()],
    )
}

type Task<'a> = &'a (dyn Fn(usize, &mut Scratch) + Sync);

/// With more threads than this, neighbours have a share together.
const MOST_SHARES: usize = 16;

/// How many tasks of a share have been claimed, on a cache line of its own.
#[repr(align(64))]
struct Claimed(AtomicUsize);

/// Each thread starts on its own stretch of the tasks, and then helps with the others. So from one
/// kernel to the next it mostly gets the same rows, which are still in its cache.
struct Job<'a> {
    task: Task<'a>,
    count: usize,
    threads: usize,
    shares: SmallVec<[Claimed; MOST_SHARES]>,
}

impl<'a> Job<'a> {
    fn new(task: Task<'a>, count: usize, threads: usize) -> Self {
        let shares = (0..threads.min(count).min(MOST_SHARES)).map(|_| Claimed(AtomicUsize::new(0)));
        Self { task, count, threads: threads.min(count), shares: shares.collect() }
    }

    fn work(&self, thread: usize, scratch: &mut Scratch) {
        let shares = self.shares.len();
        let own = thread * shares / self.threads;
        for share in (own..own + shares).map(|share| share % shares) {
            let [first, end] = [share, share + 1].map(|share| self.count * share / shares);
            let claims =
                std::iter::repeat_with(|| first + self.shares[share].0.fetch_add(1, Relaxed));
            claims.take_while(|&index| index < end).for_each(|index| (self.task)(index, scratch));
        }
    }
}

#[derive(Default)]
struct Board {
    /// Held by the one caller whose job may be on offer.
    taken: AtomicBool,
    job: AtomicPtr<Job<'static>>,
    offers: AtomicUsize,
    /// Workers that may be looking at the job.
    visitors: AtomicUsize,
    started: AtomicUsize,
    asleep: AtomicUsize,
    closed: AtomicBool,
}

/// With the id of the process that started them.
type Workers = (u32, Vec<JoinHandle<()>>);

pub(super) struct Pool {
    threads: usize,
    board: Arc<Board>,
    workers: OnceLock<Workers>,
}

impl Pool {
    /// `threads` counts the caller's.
    pub(super) fn new(threads: usize) -> Self {
        Self { threads, board: Arc::default(), workers: OnceLock::new() }
    }

    pub(super) fn start_if_worth(&self, cost: impl FnOnce() -> usize) {
        if self.threads > 1 && self.workers.get().is_none() && cost() >= LEAST_SHARED_COST {
            self.workers.get_or_init(|| (std::process::id(), self.spawn()));
        }
    }

    /// If the system refuses a thread, the pool works with those that it has.
    fn spawn(&self) -> Vec<JoinHandle<()>> {
        let spawn = |index| {
            let board = Arc::clone(&self.board);
            let builder = thread::Builder::new().name(format!("steadygraph-{index}"));
            let builder = builder.stack_size(STACK_BYTES);
            has_room_for_stack(STACK_BYTES)
                .then(|| builder.spawn(move || board.serve(index)).ok())?
        };
        let workers: Vec<_> = (1..self.threads).map_while(spawn).collect();
        // A starting thread allocates, and that must not spill into the next, warm run.
        while self.board.started.load(Acquire) < workers.len() {
            thread::sleep(Duration::from_micros(20));
        }
        workers
    }

    /// Runs the job with the workers' help, or alone if another caller has them.
    fn run(&self, (process, workers): &Workers, job: &Job<'_>, scratch: &mut Scratch) {
        struct Offer<'a>(&'a Board, u32);
        impl Drop for Offer<'_> {
            fn drop(&mut self) {
                self.0.job.store(ptr::null_mut(), SeqCst);
                while !spin_until(SPIN, || self.0.visitors.load(SeqCst) == 0) {
                    // A visitor that a fork left behind never leaves, so the board stays taken.
                    if self.1 != std::process::id() {
                        return;
                    }
                    thread::yield_now();
                }
                self.0.taken.store(false, Release);
            }
        }
        let _offer = (!self.board.taken.swap(true, Acquire)).then(|| {
            self.board.job.store(ptr::from_ref(job).cast_mut().cast(), SeqCst);
            self.board.offers.fetch_add(1, Release);
            workers.iter().take(job.count - 1).for_each(|worker| worker.thread().unpark());
            Offer(&self.board, *process)
        });
        job.work(0, scratch);
    }
}

impl Board {
    fn serve(&self, thread: usize) {
        #[repr(align(64))]
        struct Aligned([ScratchRow; MOST_SCRATCH_ROWS]);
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
            (AbortOnPanic, Aligned([[0; 256]; MOST_SCRATCH_ROWS]), 0);
        self.started.fetch_add(1, SeqCst);
        loop {
            if !linger_until(|| self.offers.load(Acquire) != seen) {
                self.asleep.fetch_add(1, Relaxed);
                while self.offers.load(Acquire) == seen {
                    thread::park();
                }
                self.asleep.fetch_sub(1, Relaxed);
            }
            seen = self.offers.load(Acquire);
            if self.closed.load(Relaxed) {
                return;
            }
            self.visitors.fetch_add(1, SeqCst);
            // SAFETY: a job outlives its `Offer`, which withdraws it and then waits for visitors.
            if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() } {
                job.work(thread, &mut scratch.0);
            }
            self.visitors.fetch_sub(1, Release);
        }
    }
}

/// Spins as long as nothing else wants the core. If something does, sharing work only adds to the
/// switching, so the worker stays away for as long again.
fn linger_until(condition: impl Fn() -> bool) -> bool {
    const TURNS: u32 = 10;
    for _ in 0..TURNS {
        if spin_until(SPIN / TURNS, &condition) {
            return true;
        }
        let start = Instant::now();
        thread::yield_now();
        if start.elapsed() > 10 * SPIN {
            thread::sleep(start.elapsed().min(LONGEST_ABSENCE));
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

impl Drop for Pool {
    fn drop(&mut self) {
        let Some((process, workers)) = self.workers.take() else { return };
        if process != std::process::id() {
            // A forked child has the handles and not the threads.
            return std::mem::forget(workers);
        }
        self.board.closed.store(true, Relaxed);
        self.board.offers.fetch_add(1, Release);
        workers.iter().for_each(|worker| worker.thread().unpark());
        workers.into_iter().for_each(|worker| drop(worker.join()));
    }
}

/// The calling thread with its scratch, and the pool behind it.
pub(super) struct Crew<'a> {
    pool: &'a Pool,
    scratch: &'a mut Scratch,
}

impl<'a> Crew<'a> {
    pub(super) fn new(pool: &'a Pool, scratch: &'a mut Scratch) -> Self {
        Self { pool, scratch }
    }

    /// How many threads work of this cost would get.
    #[inline(always)]
    pub(super) fn threads_for(&self, cost: usize) -> usize {
        let Board { started, asleep, .. } = &*self.pool.board;
        let is_worth = cost >= LEAST_COST_WHILE_AWAKE
            && (cost >= LEAST_SHARED_COST || asleep.load(Relaxed) < started.load(Relaxed));
        if is_worth { self.pool.threads } else { 1 }
    }

    /// Calls `task` once for each index below `count`, in any order.
    #[inline(always)]
    pub(super) fn each(
        &mut self,
        cost: usize,
        count: usize,
        task: impl Fn(usize, &mut Scratch) + Sync,
    ) {
        if count > 1
            && self.threads_for(cost) > 1
            && let Some(workers) = self.pool.workers.get()
        {
            let job = Job::new(&task, count, self.pool.threads);
            return self.pool.run(workers, &job, self.scratch);
        }
        (0..count).for_each(|index| task(index, self.scratch));
    }

    /// Cuts `0..length` at multiples of `unit`, and calls `task` with each part.
    #[inline(always)]
    pub(super) fn each_range(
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
        let part = length.div_ceil(threads * PARTS_PER_THREAD).next_multiple_of(unit);
        self.each(cost, length.div_ceil(part), |index, scratch| {
            task(index * part..length.min((index + 1) * part), scratch)
        });
    }

    /// The same for a slice. `task` gets the start and the elements of each part.
    #[inline(always)]
    pub(super) fn each_part<T: Send>(
        &mut self,
        cost: usize,
        output: &mut [T],
        unit: usize,
        task: impl Fn(usize, &mut [T], &mut Scratch) + Sync,
    ) {
        let (length, output) = (output.len(), SharedOutput::new(output));
        self.each_range(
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
