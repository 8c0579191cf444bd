//! Prefetching: a fixed ring of chunks, and the threads that fill them.
//!
//! The spans are numbered from the ring's start, and span `n` goes to slot `n` modulo the number of
//! slots. A chunk's contents depend on its span alone, whichever thread reads it.

use super::chunk::{Chunk, ChunkReader, ReadPlan};
use super::sampler::{ChunkSpan, Sampler};
use crate::error::{Result, error};
use crate::memory::Owner;
use crate::sync::lock;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

enum Slot {
    Empty(Chunk),
    Full(Chunk),
    /// A thread is filling the chunk, or the loader is reading it.
    InUse,
}

struct RingState {
    slots: Vec<Slot>,
    next_index: u64,
    next_span: ChunkSpan,
    is_closed: bool,
}

impl RingState {
    fn slot(&mut self, index: u64) -> &mut Slot {
        let slot = index % self.slots.len() as u64;
        &mut self.slots[slot as usize]
    }
}

struct SharedRing {
    sampler: Sampler,
    state: Mutex<RingState>,
    emptied: Condvar,
    filled: Condvar,
}

fn wait<'a>(signal: &Condvar, state: MutexGuard<'a, RingState>) -> MutexGuard<'a, RingState> {
    signal.wait(state).unwrap_or_else(PoisonError::into_inner)
}

impl SharedRing {
    fn fill_until_closed(&self, mut reader: ChunkReader) {
        let mut state = lock(&self.state);
        while !state.is_closed {
            let index = state.next_index;
            match std::mem::replace(state.slot(index), Slot::InUse) {
                Slot::Empty(mut chunk) => {
                    state.next_index += 1;
                    chunk.span = state.next_span.clone();
                    state.next_span = self.sampler.span_after(&chunk.span);
                    drop(state);
                    reader.fill(&mut chunk);
                    state = lock(&self.state);
                    *state.slot(index) = Slot::Full(chunk);
                    self.filled.notify_one();
                }
                other => {
                    *state.slot(index) = other;
                    state = wait(&self.emptied, state);
                }
            }
        }
    }
}

pub(super) struct PrefetchRing {
    shared: Arc<SharedRing>,
    threads: Vec<JoinHandle<()>>,
    /// The index of the span after the current one.
    next_index: u64,
    /// The chunk from which the loader is returning batches.
    pub(super) current: Option<Chunk>,
}

impl PrefetchRing {
    pub(super) fn start(
        plan: &ReadPlan,
        first: ChunkSpan,
        threads: usize,
        owner: &Owner,
    ) -> Result<Self> {
        let sampler = plan.sampler.clone();
        let empty = |_| Chunk::new(owner, sampler.chunk_len, plan.sample_bytes).map(Slot::Empty);
        let slots = (0..sampler.buffers).map(empty).collect::<Result<_>>()?;
        let state =
            Mutex::new(RingState { slots, next_index: 0, next_span: first, is_closed: false });
        let (emptied, filled) = (Condvar::new(), Condvar::new());
        let shared = Arc::new(SharedRing { sampler, state, emptied, filled });
        let mut ring = Self { shared, threads: Vec::new(), next_index: 0, current: None };
        for _ in 0..threads.min(plan.sampler.buffers) {
            let (shared, reader) = (ring.shared.clone(), ChunkReader::new(plan, owner)?);
            let thread = thread::Builder::new().name("steadygraph-data".into());
            let thread = thread.spawn(move || shared.fill_until_closed(reader));
            ring.threads
                .push(thread.map_err(|cause| error!(Io, "cannot start a thread: {cause}"))?);
        }
        Ok(ring)
    }

    /// The chunk that holds this position, which must be the current one or the next.
    pub(super) fn chunk_at(&mut self, epoch: u64, offset: u64) -> &Chunk {
        let chunk = match self.current.take() {
            Some(it) if it.span.epoch == epoch && it.span.offsets.contains(&offset) => it,
            used => self.advance(used),
        };
        self.current.insert(chunk)
    }

    fn advance(&mut self, used: Option<Chunk>) -> Chunk {
        let mut state = lock(&self.shared.state);
        if let Some(used) = used {
            *state.slot(self.next_index - 1) = Slot::Empty(used);
            self.shared.emptied.notify_one();
        }
        loop {
            match std::mem::replace(state.slot(self.next_index), Slot::InUse) {
                Slot::Full(chunk) => {
                    self.next_index += 1;
                    return chunk;
                }
                other => {
                    *state.slot(self.next_index) = other;
                    state = wait(&self.shared.filled, state);
                }
            }
        }
    }
}

impl Drop for PrefetchRing {
    fn drop(&mut self) {
        lock(&self.shared.state).is_closed = true;
        self.shared.emptied.notify_all();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
