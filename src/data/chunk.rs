//! Filling one buffer of the ring with samples, in the order in which they are given out.

use super::order::{Order, Span};
use super::source::{Samples, Scratch, Source, is_bad_sample};
use crate::backend::cpu::prefetch;
use crate::error::{Error, Result, error};
use crate::memory::{ALIGNMENT, Owner, Purpose, Region};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

/// So much is asked for ahead of scattered reads, which keeps a disk's queue full.
const BYTES_AHEAD: usize = 4 << 20;
/// Reads that are faster than this come from the page cache, and asking ahead would only slow them.
const CACHED_BYTES_PER_SECOND: f64 = 3e9;
/// In a shuffled window no processor can guess the next place, so it is told this many samples early.
const PLACES_AHEAD: usize = 4;

pub(super) struct Chunk {
    pub(super) span: Span,
    /// The labels, and then the elements.
    memory: Region,
    capacity: usize,
    /// By place, in order. Each names its sample.
    pub(super) faults: Vec<(usize, Error)>,
}

impl Chunk {
    pub(super) fn new(owner: &Owner, capacity: usize, sample_bytes: usize) -> Result<Self> {
        let (span, mut memory) = (Span::default(), owner.host_region(Purpose::Samples));
        memory.grow_to(label_bytes(capacity) + capacity * sample_bytes)?;
        Ok(Self { span, memory, capacity, faults: Vec::new() })
    }

    /// The elements and the labels at these places.
    pub(super) fn samples(&self, places: Range<usize>, bytes: usize) -> (&[u8], &[i64]) {
        let (labels, x) = self.memory.bytes().split_at(label_bytes(self.capacity));
        (&x[places.start * bytes..places.end * bytes], &bytemuck::cast_slice(labels)[places])
    }

    fn room(&mut self, places: Range<usize>, bytes: usize) -> (&mut [u8], &mut [i64]) {
        let (labels, x) = self.memory.bytes_mut().split_at_mut(label_bytes(self.capacity));
        let labels = &mut bytemuck::cast_slice_mut(labels)[places.clone()];
        (&mut x[places.start * bytes..places.end * bytes], labels)
    }
}

fn label_bytes(capacity: usize) -> usize {
    (capacity * size_of::<i64>()).next_multiple_of(ALIGNMENT)
}

/// What there is to read.
#[derive(Clone)]
pub(super) struct Work {
    pub(super) source: Arc<dyn Source>,
    pub(super) order: Order,
    pub(super) sample_bytes: usize,
    pub(super) classes: Option<usize>,
}

/// One thread's means of filling chunks.
pub(super) struct Filler {
    work: Work,
    scratch: Scratch,
    /// A run on its way to its places in a window.
    run: Chunk,
    places: Vec<u32>,
    asks_ahead: bool,
}

impl Filler {
    pub(super) fn new(work: &Work, owner: &Owner) -> Result<Self> {
        let Order { run, chunk, .. } = work.order;
        let (run, places) = if run > 1 { (chunk.min(run as usize), chunk) } else { (0, 0) };
        Ok(Self {
            work: work.clone(),
            scratch: Scratch::new(owner),
            run: Chunk::new(owner, run, work.sample_bytes)?,
            places: Vec::with_capacity(places),
            asks_ahead: true,
        })
    }

    /// Reads the chunk's span.
    pub(super) fn fill(&mut self, chunk: &mut Chunk) {
        let Self { work, scratch, places, .. } = self;
        let (order, bytes, span) = (&work.order, work.sample_bytes, chunk.span.clone());
        let (key, start) = (order.augmentation_key(span.epoch), Instant::now());
        order.deal(&span, places);
        let mut faults = std::mem::take(&mut chunk.faults);
        faults.clear();
        let (mut done, mut asked) = (0, 0);
        let mut ahead = order.runs(&span).take(if self.asks_ahead { usize::MAX } else { 0 });
        for run in order.runs(&span) {
            while asked * bytes < done * bytes + BYTES_AHEAD
                && let Some(soon) = ahead.next()
            {
                asked += (soon.end - soon.start) as usize;
                // The read meets any fault again, and names it.
                catch_unwind(AssertUnwindSafe(|| work.source.prefetch(soon))).ok();
            }
            let count = (run.end - run.start) as usize;
            let (x, labels) = match places.is_empty() {
                true => chunk.room(done..done + count, bytes),
                false => self.run.room(0..count, bytes),
            };
            work.read(run.start, Samples { x, labels, key, scratch }, |at, fault| {
                faults.push((places.get(done + at).map_or(done + at, |&to| to as usize), fault));
            });
            if !places.is_empty() {
                let to = chunk.room(0..places.len(), bytes);
                scatter(self.run.samples(0..count, bytes), to, &places[done..]);
            }
            done += count;
        }
        faults.sort_unstable_by_key(|fault| fault.0);
        chunk.faults = faults;
        let rate = (done * bytes) as f64 / start.elapsed().as_secs_f64();
        self.asks_ahead = rate < CACHED_BYTES_PER_SECOND;
    }
}

/// `places` goes on with those of later runs.
fn scatter(from: (&[u8], &[i64]), (x, labels): (&mut [u8], &mut [i64]), places: &[u32]) {
    let bytes = from.0.len() / from.1.len();
    for (turn, (sample, &label)) in from.0.chunks_exact(bytes).zip(from.1).enumerate() {
        if let Some(&soon) = places.get(turn + PLACES_AHEAD) {
            let lines = x[soon as usize * bytes..][..bytes].chunks(ALIGNMENT);
            lines.take(32).for_each(|line| prefetch(line.as_ptr().cast()));
        }
        let place = places[turn] as usize;
        x[place * bytes..][..bytes].copy_from_slice(sample);
        labels[place] = label;
    }
}

impl Work {
    /// Tells `fault` of each sample that is not as it should be, with its place in `to`.
    fn read(&self, first: u64, mut to: Samples<'_>, mut fault: impl FnMut(usize, Error)) {
        let count = to.labels.len();
        let together = self.read_unwinding(first, to.slice(0, count));
        for (place, index) in (0..count).zip(first..) {
            let outcome = match &together {
                Err(cause) if count > 1 && is_bad_sample(cause) => {
                    self.read_unwinding(index, to.slice(place, 1))
                }
                Err(cause) => Err(cause.clone()),
                Ok(()) => Ok(()),
            };
            if let Err(cause) = outcome.and_then(|()| self.check(to.labels[place])) {
                fault(place, cause.context(self.name(index)));
            }
        }
    }

    /// A thread that died would leave the loader waiting for ever.
    fn read_unwinding(&self, first: u64, mut to: Samples<'_>) -> Result<()> {
        catch_unwind(AssertUnwindSafe(|| self.source.read(first, &mut to)))
            .unwrap_or_else(|_| Err(error!(Io, "reading it panicked")))
    }

    fn name(&self, index: u64) -> String {
        catch_unwind(AssertUnwindSafe(|| self.source.name(index)))
            .unwrap_or_else(|_| format!("sample {index}"))
    }

    #[inline]
    fn check(&self, label: i64) -> Result<()> {
        match self.classes {
            Some(classes) if label.cast_unsigned() >= classes as u64 => Err(error!(
                InvalidInput,
                "its label {label} is out of range for {classes} classes, which start at 0"
            )),
            None if label < 0 => {
                Err(error!(InvalidInput, "its label {label} is out of range: classes start at 0"))
            }
            _ => Ok(()),
        }
    }
}
