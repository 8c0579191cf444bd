//! A chunk is one buffer of the prefetch ring. This fills it with samples, in the order in which
//! the loader returns them. A sample's *place* is its index in the chunk.

use super::sampler::{ChunkSpan, Sampler};
use super::source::{PixelBuffers, Samples, Source, is_bad_sample};
use crate::backend::cpu::prefetch;
use crate::error::{Error, Result, error};
use crate::memory::{ALIGNMENT, Owner, Purpose, Region};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

/// The readahead for scattered reads, which keeps a disk's queue full.
const READAHEAD_BYTES: usize = 4 << 20;
/// Reads that are faster than this come from the page cache, and readahead would only slow them.
const CACHED_BYTES_PER_SECOND: f64 = 3e9;
/// The CPU cannot predict a shuffled destination, so it is prefetched this many samples early.
const PREFETCH_DISTANCE: usize = 4;

pub(super) struct Chunk {
    pub(super) span: ChunkSpan,
    /// The labels come first, and then the samples.
    memory: Region,
    capacity: usize,
    /// The samples that could not be read, sorted by place. Each error names its sample.
    pub(super) errors: Vec<(usize, Error)>,
}

impl Chunk {
    pub(super) fn new(owner: &Owner, capacity: usize, sample_bytes: usize) -> Result<Self> {
        let (span, mut memory) = (ChunkSpan::default(), owner.host_region(Purpose::Samples));
        memory.grow_to(label_bytes(capacity) + capacity * sample_bytes)?;
        Ok(Self { span, memory, capacity, errors: Vec::new() })
    }

    pub(super) fn samples(&self, places: Range<usize>, bytes: usize) -> (&[u8], &[i64]) {
        let (labels, x) = self.memory.bytes().split_at(label_bytes(self.capacity));
        (&x[places.start * bytes..places.end * bytes], &bytemuck::cast_slice(labels)[places])
    }

    fn samples_mut(&mut self, places: Range<usize>, bytes: usize) -> (&mut [u8], &mut [i64]) {
        let (labels, x) = self.memory.bytes_mut().split_at_mut(label_bytes(self.capacity));
        let labels = &mut bytemuck::cast_slice_mut(labels)[places.clone()];
        (&mut x[places.start * bytes..places.end * bytes], labels)
    }
}

fn label_bytes(capacity: usize) -> usize {
    (capacity * size_of::<i64>()).next_multiple_of(ALIGNMENT)
}

/// What the loader's threads read, and in which order.
#[derive(Clone)]
pub(super) struct ReadPlan {
    pub(super) source: Arc<dyn Source>,
    pub(super) sampler: Sampler,
    pub(super) sample_bytes: usize,
    pub(super) classes: Option<usize>,
}

/// One thread's state for filling chunks.
pub(super) struct ChunkReader {
    plan: ReadPlan,
    scratch: PixelBuffers,
    /// Holds a run of samples until they are scattered to their shuffled places.
    staging: Chunk,
    places: Vec<u32>,
    reads_ahead: bool,
}

impl ChunkReader {
    pub(super) fn new(plan: &ReadPlan, owner: &Owner) -> Result<Self> {
        let Sampler { run_len: run, chunk_len: chunk, .. } = plan.sampler;
        let (run, places) = if run > 1 { (chunk.min(run as usize), chunk) } else { (0, 0) };
        Ok(Self {
            plan: plan.clone(),
            scratch: PixelBuffers::new(owner),
            staging: Chunk::new(owner, run, plan.sample_bytes)?,
            places: Vec::with_capacity(places),
            reads_ahead: true,
        })
    }

    pub(super) fn fill(&mut self, chunk: &mut Chunk) {
        let Self { plan, scratch, places, .. } = self;
        let (sampler, bytes, span) = (&plan.sampler, plan.sample_bytes, chunk.span.clone());
        let (key, start) = (sampler.augmentation_key(span.epoch), Instant::now());
        sampler.shuffle_window(&span, places);
        let mut errors = std::mem::take(&mut chunk.errors);
        errors.clear();
        let (mut done, mut prefetched) = (0, 0);
        let mut ahead = sampler.runs(&span).take(if self.reads_ahead { usize::MAX } else { 0 });
        for run in sampler.runs(&span) {
            while prefetched * bytes < done * bytes + READAHEAD_BYTES
                && let Some(soon) = ahead.next()
            {
                prefetched += (soon.end - soon.start) as usize;
                // The read itself meets any error again, and names the sample.
                catch_unwind(AssertUnwindSafe(|| plan.source.prefetch(soon))).ok();
            }
            let count = (run.end - run.start) as usize;
            let (x, labels) = match places.is_empty() {
                true => chunk.samples_mut(done..done + count, bytes),
                false => self.staging.samples_mut(0..count, bytes),
            };
            plan.read(run.start, Samples { x, labels, key, scratch }, |at, failure| {
                errors.push((places.get(done + at).map_or(done + at, |&to| to as usize), failure));
            });
            if !places.is_empty() {
                let to = chunk.samples_mut(0..places.len(), bytes);
                scatter(self.staging.samples(0..count, bytes), to, &places[done..]);
            }
            done += count;
        }
        errors.sort_unstable_by_key(|failure| failure.0);
        chunk.errors = errors;
        let rate = (done * bytes) as f64 / start.elapsed().as_secs_f64();
        self.reads_ahead = rate < CACHED_BYTES_PER_SECOND;
    }
}

/// Copies each sample to its place. `places` also has those of later runs, which are prefetched.
fn scatter(from: (&[u8], &[i64]), (x, labels): (&mut [u8], &mut [i64]), places: &[u32]) {
    let bytes = from.0.len() / from.1.len();
    for (index, (sample, &label)) in from.0.chunks_exact(bytes).zip(from.1).enumerate() {
        if let Some(&soon) = places.get(index + PREFETCH_DISTANCE) {
            let lines = x[soon as usize * bytes..][..bytes].chunks(ALIGNMENT);
            lines.take(32).for_each(|line| prefetch(line.as_ptr().cast()));
        }
        let place = places[index] as usize;
        x[place * bytes..][..bytes].copy_from_slice(sample);
        labels[place] = label;
    }
}

impl ReadPlan {
    /// Calls `failure` for each bad sample, with its place in `to`.
    fn read(&self, first: u64, mut to: Samples<'_>, mut failure: impl FnMut(usize, Error)) {
        let count = to.labels.len();
        let together = self.read_catching_panics(first, to.slice(0, count));
        for (place, index) in (0..count).zip(first..) {
            let outcome = match &together {
                Err(cause) if count > 1 && is_bad_sample(cause) => {
                    self.read_catching_panics(index, to.slice(place, 1))
                }
                Err(cause) => Err(cause.clone()),
                Ok(()) => Ok(()),
            };
            if let Err(cause) = outcome.and_then(|()| self.check_label(to.labels[place])) {
                failure(place, cause.context(self.name(index)));
            }
        }
    }

    /// A thread that died would leave the loader waiting for ever.
    fn read_catching_panics(&self, first: u64, mut to: Samples<'_>) -> Result<()> {
        catch_unwind(AssertUnwindSafe(|| self.source.read(first, &mut to)))
            .unwrap_or_else(|_| Err(error!(Io, "reading it panicked")))
    }

    fn name(&self, index: u64) -> String {
        catch_unwind(AssertUnwindSafe(|| self.source.name(index)))
            .unwrap_or_else(|_| format!("sample {index}"))
    }

    #[inline]
    fn check_label(&self, label: i64) -> Result<()> {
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
