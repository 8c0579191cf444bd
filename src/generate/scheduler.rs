//! Continuous batching: decides what each step reads, and who gets pages when they are short.
//!
//! Sequences are served in order of arrival. A step takes a token of each that is decoding, and fills
//! its other places with chunks of prompts. A sequence starts only when there are pages for all its
//! tokens so far. One that needs another page takes those of the latest, which is recomputed later.
//! So the earliest always advances.

use super::batch::Batch;
use super::request::Request;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result, error};
use crate::graph::decoding::Sampled;
use crate::memory::PagedCache;
use crate::runtime::{Model, Session};

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) step_tokens: usize,
    pub(super) sequences: usize,
    pub(super) page_bytes: usize,
    /// The user's limit on the cache.
    pub(super) cache_bytes: usize,
    /// Roughly what the activations of the largest step take.
    pub(super) arena_bytes: usize,
}

/// A request's index, and a sequence's index in it. Earlier places are served first.
type Place = (usize, usize);

/// A part of the step's batch.
enum Chunk {
    Shared { request: usize, tokens: usize },
    Own { place: Place, tokens: usize, rows: usize },
}

/// What one step has done.
#[derive(Clone, Copy, Default)]
pub(super) struct StepCounts {
    pub(super) read: usize,
    pub(super) sampled: usize,
    pub(super) preempted: usize,
}

pub(super) struct Scheduler {
    session: Session,
    cache: PagedCache,
    pads: bool,
    limits: Limits,
    /// Beyond this many pages only the earliest sequence gets more, so that a step and a restore still fit.
    common_pages: usize,
    pub(super) requests: Vec<Request>,
    batch: Batch,
    chunks: Vec<Chunk>,
    counts: StepCounts,
}

impl Scheduler {
    pub(super) fn new(model: &Model, limits: Limits) -> Result<Self> {
        let room = model.room_for_runs();
        let spared = limits.arena_bytes.saturating_add(model.missing_standby_bytes()).min(room / 2);
        Ok(Self {
            session: model.session()?,
            cache: model.paged_cache(limits.page_bytes, room.min(limits.cache_bytes)),
            pads: model.device() != Device::Cpu,
            limits,
            common_pages: (room - spared).min(limits.cache_bytes) / limits.page_bytes,
            requests: Vec::new(),
            batch: Batch::default(),
            chunks: Vec::new(),
            counts: StepCounts::default(),
        })
    }

    /// The sequences that hold pages, and those that wait for them.
    pub(super) fn running_and_waiting(&self) -> [usize; 2] {
        let running = self.requests.iter().map(Request::resident_sequences).sum();
        [running, self.requests.iter().map(|it| it.sequences.len()).sum::<usize>() - running]
    }

    pub(super) fn cache_bytes(&self) -> usize {
        self.cache.pages_in_use() * self.cache.page_bytes()
    }

    /// Frees the pages of all that is finished or unwanted, and gives the requests that are over.
    pub(super) fn retire(&mut self) -> Vec<Request> {
        let over =
            self.requests.extract_if(.., |request| !request.retire(&mut self.cache)).collect();
        self.cache.shrink(1);
        over
    }

    /// Runs one step, or fails the call that cannot have one. There must be a request.
    pub(super) fn step(&mut self) -> StepCounts {
        self.counts = StepCounts::default();
        match self.plan().and_then(|()| self.run()) {
            Ok(()) => {}
            Err(cause) if cause.kind() == ErrorKind::OutOfMemory => self.make_do_with_less(cause),
            Err(cause) => self.requests.iter().for_each(|it| it.call.sender.fail(cause.clone())),
        }
        self.counts
    }

    fn plan(&mut self) -> Result<()> {
        self.batch.clear();
        self.chunks.clear();
        self.add_decoding();
        self.add_prompts();
        if self.chunks.is_empty() {
            self.take_pages_from_later((0, 0))?;
            self.add((0, 0), false);
        }
        Ok(())
    }

    /// The places left for tokens, and for rows that are sampled.
    fn room(&self) -> [usize; 2] {
        /// Scoring samples every row, so a low limit on sequences must not bound its chunks.
        const FEWEST_ROWS: usize = 64;
        let rows = self.limits.sequences.max(FEWEST_ROWS);
        [self.limits.step_tokens - self.batch.tokens(), rows - self.batch.rows()]
    }

    fn add_decoding(&mut self) {
        for request in 0..self.requests.len() {
            for sequence in 0..self.requests[request].sequences.len() {
                if !self.room().contains(&0)
                    && self.requests[request].is_decoding(sequence)
                    && self.take_pages_from_later((request, sequence)).is_ok()
                {
                    self.add((request, sequence), true);
                }
            }
        }
    }

    fn add_prompts(&mut self) {
        let (mut running, mut admits) = (self.running_and_waiting()[0], self.counts.preempted == 0);
        for request in 0..self.requests.len() {
            let mut has_shared = false;
            for sequence in 0..self.requests[request].sequences.len() {
                if self.room().contains(&0) {
                    return;
                }
                let place = (request, sequence);
                if self.requests[request].sequences[sequence].pages.is_empty() {
                    // No sequence overtakes one that waits.
                    admits =
                        admits && running < self.limits.sequences && self.take_pages(place).is_ok();
                    if !admits {
                        continue;
                    }
                    running += 1;
                }
                if !self.requests[request].is_decoding(sequence) {
                    self.add(place, std::mem::replace(&mut has_shared, true));
                }
            }
        }
    }

    /// Adds as much of a sequence as fits. A step stores all keys before any query reads them, so
    /// a sequence may follow its shared pages in the same step.
    fn add(&mut self, place @ (request, sequence): Place, has_shared: bool) {
        if !has_shared {
            let room = self.room()[0];
            let tokens = self.requests[request].add_shared(&mut self.batch, &self.cache, room);
            self.chunks.extend((tokens > 0).then_some(Chunk::Shared { request, tokens }));
        }
        let (room, rows_before) = (self.room(), self.batch.rows());
        if !room.contains(&0) {
            let tokens =
                self.requests[request].add_own(sequence, &mut self.batch, &self.cache, room);
            self.chunks.push(Chunk::Own { place, tokens, rows: self.batch.rows() - rows_before });
        }
    }

    /// Takes all the pages that a sequence lacks, or none.
    fn take_pages(&mut self, place @ (request, sequence): Place) -> Result<(), Option<Error>> {
        let request = &mut self.requests[request];
        let [shared, own] = request.missing_pages(sequence);
        let most = match place {
            (0, 0) => self.limits.cache_bytes / self.limits.page_bytes,
            _ => self.common_pages,
        };
        if shared + own > most.saturating_sub(self.cache.pages_in_use()) {
            return Err(None);
        }
        let pages = &mut request.sequences[sequence].pages;
        let held = pages.len();
        if let Err(cause) =
            (0..shared + own).try_for_each(|_| self.cache.allocate().map(|page| pages.push(page)))
        {
            pages.drain(held..).for_each(|page| self.cache.free(page));
            return Err(Some(cause));
        }
        request.shared_pages.extend(pages.drain(held..held + shared));
        Ok(())
    }

    fn take_pages_from_later(&mut self, place: Place) -> Result<()> {
        while let Err(cause) = self.take_pages(place) {
            if !self.preempt_latest(place) {
                return Err(
                    cause.unwrap_or_else(|| error!(OutOfMemory, "the KV cache is at its limit"))
                );
            }
        }
        Ok(())
    }

    /// Frees the pages of the latest sequence after `place` that has any, and says whether there was one.
    fn preempt_latest(&mut self, place: Place) -> bool {
        for (index, request) in self.requests.iter_mut().enumerate().skip(place.0).rev() {
            let later = if index == place.0 { place.1 + 1 } else { 0 };
            if let Some(sequence) =
                request.sequences[later..].iter_mut().rfind(|it| !it.pages.is_empty())
            {
                sequence.evict(&mut self.cache);
                self.counts.preempted += 1;
                return true;
            } else if later == 0 && !request.shared_pages.is_empty() {
                request.evict_shared(&mut self.cache);
                return true;
            }
        }
        false
    }

    /// A step that fails has written only slots that no sequence counts as cached, so it can be repeated.
    fn run(&mut self) -> Result<()> {
        let (read, sampled) = (self.batch.tokens(), self.batch.rows());
        if self.pads {
            self.batch.pad_to_buckets();
        }
        let outputs = self.session.run_with_cache(&self.batch.inputs()?, &mut self.cache)?;
        let mut results: &[Sampled] = bytemuck::cast_slice(outputs.get(0)?.as_slice::<f32>()?);
        for chunk in &self.chunks {
            match *chunk {
                Chunk::Shared { request, tokens } => self.requests[request].advance_shared(tokens),
                Chunk::Own { place: (request, sequence), tokens, rows } => {
                    let (own, later) = results.split_at(rows);
                    self.requests[request].advance_own(sequence, tokens, own, outputs.version());
                    results = later;
                }
            }
        }
        for chunk in &self.chunks {
            if let Chunk::Own { place: (request, _), rows: 1.., .. } = *chunk {
                self.requests[request].call.sender.flush();
            }
        }
        (self.counts.read, self.counts.sampled) = (read, sampled);
        Ok(())
    }

    /// After a refusal of memory: smaller steps, then fewer sequences, and at last one call less.
    fn make_do_with_less(&mut self, cause: Error) {
        self.session.trim();
        if !self.chunks.is_empty() && self.limits.step_tokens > 1 {
            self.limits.step_tokens = (self.limits.step_tokens.min(self.batch.tokens()) / 2).max(1);
        } else if self.preempt_latest((0, 0)) {
            self.common_pages = self.cache.pages_in_use();
        } else {
            self.requests[0].call.sender.fail(cause);
        }
        self.cache.shrink(0);
    }
}
