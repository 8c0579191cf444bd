//! A fixed ring of buffers, and the threads that fill them.
//!
//! Job number `n` is the `n`th chunk since the start of the first epoch, and goes to buffer `n`
//! modulo their number. What it holds follows from `n` alone, whichever thread does it.

use super::order::{HUGE_PAGE, Order};
use super::source::{Samples, Scratch, Source, is_bad_sample};
use crate::backend::cpu::prefetch;
use crate::error::{Error, Result, error};
use crate::memory::{ALIGNMENT, Owner, Purpose, Region};
use crate::sync::lock;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

/// Samples in the order in which they were read.
pub(super) struct Chunk {
    /// Their labels, and then their elements.
    memory: Region,
    capacity: usize,
    /// By place, in order.
    pub(super) faults: Vec<(usize, Error)>,
}

impl Chunk {
    fn new(owner: &Owner, capacity: usize, sample_bytes: usize) -> Result<Self> {
        let mut memory = owner.host_region(Purpose::Samples);
        let bytes = capacity * (sample_bytes + size_of::<i64>());
        memory.grow_to(if bytes > HUGE_PAGE / 10 * 9 { bytes.max(HUGE_PAGE) } else { bytes })?;
        Ok(Self { memory, capacity, faults: Vec::new() })
    }

    /// Its elements and its label.
    #[inline]
    pub(super) fn sample(&self, place: usize, sample_bytes: usize) -> (&[u8], &i64) {
        let (labels, x) = self.memory.bytes().split_at(self.capacity * size_of::<i64>());
        (&x[place * sample_bytes..][..sample_bytes], &bytemuck::cast_slice(labels)[place])
    }
}

/// What there is to read.
#[derive(Clone)]
pub(super) struct Work {
    pub(super) source: Arc<dyn Source>,
    pub(super) order: Order,
    pub(super) sample_bytes: usize,
}

impl Work {
    fn fill(&self, job: u64, chunk: &mut Chunk, scratch: &mut Scratch) {
        let (order, per_window) = (&self.order, self.order.chunks_per_window as u64);
        let (epoch, window) = (job / per_window / order.windows, job / per_window % order.windows);
        let window = order.window(window);
        let start = window.start + job % per_window * order.chunk as u64;
        let count = order.chunk.min(window.end.saturating_sub(start) as usize);

        let (labels, x) = chunk.memory.bytes_mut().split_at_mut(chunk.capacity * size_of::<i64>());
        let mut to = Samples {
            x: &mut x[..count * self.sample_bytes],
            labels: &mut bytemuck::cast_slice_mut(labels)[..count],
            key: order.augmentation_key(epoch),
            scratch,
        };
        chunk.faults.clear();
        let mut place = 0;
        while place < count {
            let run = order.run_at(epoch, start + place as u64);
            let length = (count - place).min((run.end - run.start) as usize);
            match self.read(run.start, to.part(place, length)) {
                Ok(()) => {}
                Err(cause) if length > 1 && is_bad_sample(&cause) => {
                    for (place, index) in (place..place + length).zip(run) {
                        let fault = self.read(index, to.part(place, 1)).err();
                        chunk.faults.extend(fault.map(|cause| (place, cause)));
                    }
                }
                Err(cause) => {
                    chunk
                        .faults
                        .extend((place..place + length).map(|place| (place, cause.clone())));
                }
            }
            place += length;
        }
    }

    /// A thread that died would leave the loader waiting for ever.
    fn read(&self, first: u64, mut to: Samples<'_>) -> Result<()> {
        catch_unwind(AssertUnwindSafe(|| self.source.read(first, &mut to)))
            .unwrap_or_else(|_| Err(error!(Io, "reading it panicked")))
    }
}

enum Slot {
    Empty(Chunk),
    Full(Chunk),
    /// With a thread, or with the loader.
    Lent,
}

struct Board {
    slots: Vec<Slot>,
    next_job: u64,
    is_closed: bool,
}

impl Board {
    fn slot(&mut self, job: u64) -> &mut Slot {
        let index = job % self.slots.len() as u64;
        &mut self.slots[index as usize]
    }
}

struct Shared {
    board: Mutex<Board>,
    emptied: Condvar,
    filled: Condvar,
}

fn wait<'a>(signal: &Condvar, board: MutexGuard<'a, Board>) -> MutexGuard<'a, Board> {
    signal.wait(board).unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    fn serve(&self, work: &Work, mut scratch: Scratch) {
        let mut board = lock(&self.board);
        while !board.is_closed {
            let job = board.next_job;
            match std::mem::replace(board.slot(job), Slot::Lent) {
                Slot::Empty(mut chunk) => {
                    board.next_job += 1;
                    drop(board);
                    work.fill(job, &mut chunk, &mut scratch);
                    board = lock(&self.board);
                    *board.slot(job) = Slot::Full(chunk);
                    self.filled.notify_one();
                }
                other => {
                    *board.slot(job) = other;
                    board = wait(&self.emptied, board);
                }
            }
        }
    }
}

pub(super) struct Ring {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    /// The job after those that are held.
    next_job: u64,
    /// The window that is being given out.
    held: Vec<Chunk>,
    per_chunk: u32,
    per_window: usize,
}

impl Ring {
    /// Starts to read at a window, counted from the start of the first epoch.
    pub(super) fn start(
        work: &Work,
        window: u64,
        (buffers, threads): (usize, usize),
        owner: &Owner,
    ) -> Result<Self> {
        let per_window = work.order.chunks_per_window;
        let next_job = window * per_window as u64;
        let empty = |_| Chunk::new(owner, work.order.chunk, work.sample_bytes).map(Slot::Empty);
        let slots = (0..buffers).map(empty).collect::<Result<_>>()?;
        let board = Mutex::new(Board { slots, next_job, is_closed: false });
        let shared = Arc::new(Shared { board, emptied: Condvar::new(), filled: Condvar::new() });
        let held = Vec::with_capacity(per_window);
        let mut ring = Self {
            shared,
            threads: Vec::new(),
            next_job,
            held,
            per_chunk: work.order.chunk as u32,
            per_window,
        };
        for _ in 0..threads {
            let (shared, work, scratch) = (ring.shared.clone(), work.clone(), Scratch::new(owner));
            let thread = thread::Builder::new().name("steadygraph-data".into());
            let thread = thread.spawn(move || shared.serve(&work, scratch));
            ring.threads
                .push(thread.map_err(|cause| error!(Io, "cannot start a thread: {cause}"))?);
        }
        Ok(ring)
    }

    /// The chunk with a place of the held window, and the place in that.
    #[inline]
    pub(super) fn find(&self, place: u32) -> (&Chunk, usize) {
        (&self.held[(place / self.per_chunk) as usize], (place % self.per_chunk) as usize)
    }

    /// Starts to bring a sample into the cache. In a shuffled window, no processor can guess which.
    #[inline]
    pub(super) fn prefetch(&self, place: u32, sample_bytes: usize) {
        let (chunk, place) = self.find(place);
        let (sample, label) = chunk.sample(place, sample_bytes);
        prefetch(std::ptr::from_ref(label).cast());
        sample.chunks(ALIGNMENT).take(32).for_each(|line| prefetch(line.as_ptr().cast()));
    }

    /// Gives the held window back, and waits for the next.
    pub(super) fn turn(&mut self) {
        let mut board = lock(&self.shared.board);
        let first = self.next_job - self.held.len() as u64;
        for (job, chunk) in (first..).zip(self.held.drain(..)) {
            *board.slot(job) = Slot::Empty(chunk);
            self.shared.emptied.notify_one();
        }
        while self.held.len() < self.per_window {
            match std::mem::replace(board.slot(self.next_job), Slot::Lent) {
                Slot::Full(chunk) => {
                    self.held.push(chunk);
                    self.next_job += 1;
                }
                other => {
                    *board.slot(self.next_job) = other;
                    board = wait(&self.shared.filled, board);
                }
            }
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        lock(&self.shared.board).is_closed = true;
        self.shared.emptied.notify_all();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
