//! A fixed ring of buffers, and the threads that fill them.
//!
//! Job number `n` is the `n`th span since the ring's start, and goes to buffer `n` modulo their
//! number. What it holds follows from that span alone, whichever thread does it.

use super::chunk::{Chunk, Filler, Work};
use super::order::{Order, Span};
use crate::error::{Result, error};
use crate::memory::Owner;
use crate::sync::lock;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

enum Slot {
    Empty(Chunk),
    Full(Chunk),
    /// With a thread, or with the loader.
    Lent,
}

struct Board {
    slots: Vec<Slot>,
    next_job: u64,
    next_span: Span,
    is_closed: bool,
}

impl Board {
    fn slot(&mut self, job: u64) -> &mut Slot {
        let index = job % self.slots.len() as u64;
        &mut self.slots[index as usize]
    }
}

struct Shared {
    order: Order,
    board: Mutex<Board>,
    emptied: Condvar,
    filled: Condvar,
}

fn wait<'a>(signal: &Condvar, board: MutexGuard<'a, Board>) -> MutexGuard<'a, Board> {
    signal.wait(board).unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    fn serve(&self, mut filler: Filler) {
        let mut board = lock(&self.board);
        while !board.is_closed {
            let job = board.next_job;
            match std::mem::replace(board.slot(job), Slot::Lent) {
                Slot::Empty(mut chunk) => {
                    board.next_job += 1;
                    chunk.span = board.next_span.clone();
                    board.next_span = self.order.span_after(&chunk.span);
                    drop(board);
                    filler.fill(&mut chunk);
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
    /// The job after the one that is held.
    next_job: u64,
    /// The chunk that is being given out.
    held: Option<Chunk>,
}

impl Ring {
    pub(super) fn start(work: &Work, first: Span, threads: usize, owner: &Owner) -> Result<Self> {
        let order = work.order.clone();
        let empty = |_| Chunk::new(owner, order.chunk, work.sample_bytes).map(Slot::Empty);
        let slots = (0..order.buffers).map(empty).collect::<Result<_>>()?;
        let board = Mutex::new(Board { slots, next_job: 0, next_span: first, is_closed: false });
        let (emptied, filled) = (Condvar::new(), Condvar::new());
        let shared = Arc::new(Shared { order, board, emptied, filled });
        let mut ring = Self { shared, threads: Vec::new(), next_job: 0, held: None };
        for _ in 0..threads.min(work.order.buffers) {
            let (shared, filler) = (ring.shared.clone(), Filler::new(work, owner)?);
            let thread = thread::Builder::new().name("steadygraph-data".into());
            let thread = thread.spawn(move || shared.serve(filler));
            ring.threads
                .push(thread.map_err(|cause| error!(Io, "cannot start a thread: {cause}"))?);
        }
        Ok(ring)
    }

    pub(super) fn held(&self) -> Option<&Chunk> {
        self.held.as_ref()
    }

    /// The chunk with a position, which is the held one or the next.
    pub(super) fn reach(&mut self, epoch: u64, offset: u64) -> &Chunk {
        let chunk = match self.held.take() {
            Some(held) if held.span.epoch == epoch && held.span.offsets.contains(&offset) => held,
            spent => self.turn(spent),
        };
        self.held.insert(chunk)
    }

    fn turn(&mut self, spent: Option<Chunk>) -> Chunk {
        let mut board = lock(&self.shared.board);
        if let Some(spent) = spent {
            *board.slot(self.next_job - 1) = Slot::Empty(spent);
            self.shared.emptied.notify_one();
        }
        loop {
            match std::mem::replace(board.slot(self.next_job), Slot::Lent) {
                Slot::Full(chunk) => {
                    self.next_job += 1;
                    return chunk;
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
