//! The order of the samples in an epoch, which is computed from the seed and never stored.
//!
//! A full shuffle would read a file one sample at a time. So the samples are cut into *runs* of
//! neighbours, which are read in a random order. Each rank has a contiguous part of that order, and
//! takes it a *window* at a time, shuffling the samples within each. Where a run is one sample, the
//! first step is a full shuffle already. An *offset* is an index into a rank's epoch.

use super::{Loading, Source};
use crate::graph::mix;
use std::ops::Range;

/// A window mixes samples from this many parts of the data set.
const RUNS_PER_WINDOW: usize = 512;
/// Two windows are being read while the loader returns the third.
const WINDOWS: usize = 3;
/// About how much a thread reads in one go, if samples are shuffled singly.
const CHUNK_BYTES: usize = 1 << 20;
/// The same bound in samples, for a source such as pictures, where each is work of its own.
const MAX_CHUNK_LEN: usize = 8;

#[derive(Clone)]
pub(super) struct Sampler {
    samples: u64,
    /// Without a seed, the order is the source's own.
    seed: Option<u64>,
    /// This rank's part of the order of reading.
    rank_range: Range<u64>,
    pub(super) run_len: u64,
    pub(super) windows: u64,
    /// The most samples that one chunk holds, and the number of chunks in the prefetch ring.
    pub(super) chunk_len: usize,
    pub(super) buffers: usize,
}

#[derive(Clone, Default)]
pub(super) struct ChunkSpan {
    pub(super) epoch: u64,
    pub(super) offsets: Range<u64>,
    /// By how many samples the end of the epoch has cut the span short. The next span makes up for
    /// that, so that batches go on starting where chunks do.
    shortfall: u64,
}

/// `part / parts` of `whole`, rounded down.
pub(super) fn fraction(whole: u64, part: u64, parts: u64) -> u64 {
    (u128::from(whole) * u128::from(part) / u128::from(parts)) as u64
}

/// Which of `parts` equal parts of `0..whole` holds `index`.
pub(super) fn part_containing(index: u64, whole: u64, parts: u64) -> u64 {
    ((u128::from(index + 1) * u128::from(parts) - 1) / u128::from(whole)) as u64
}

impl Sampler {
    pub(super) fn new(
        source: &dyn Source,
        sample_bytes: usize,
        loading: &Loading,
        shuffles: bool,
    ) -> Self {
        let (samples, prefers_runs) = (source.samples(), source.prefers_runs());
        let bytes = sample_bytes + size_of::<i64>();
        let edge = |rank| fraction(samples, rank as u64, loading.ranks as u64);
        let rank_range = edge(loading.rank)..edge(loading.rank + 1);
        let length = (rank_range.end - rank_range.start).max(1) as usize;
        let capacity = loading.shuffle_memory / bytes;
        let window = (capacity / WINDOWS).min(u32::MAX as usize);
        let run = if shuffles && prefers_runs { (window / RUNS_PER_WINDOW).max(1) } else { 1 };
        let (batch, per_read) = (loading.batch.min(length), (CHUNK_BYTES / bytes).clamp(1, length));
        let (windows, chunk, buffers) = if run > 1 {
            let windows = length.div_ceil(window);
            (windows, length.div_ceil(windows), WINDOWS)
        } else if prefers_runs && batch <= window {
            let chunk = (per_read / batch).max(1) * batch;
            (1, chunk, (capacity / chunk).clamp(WINDOWS, loading.threads + 2))
        } else {
            let chunk = if prefers_runs { per_read } else { per_read.min(MAX_CHUNK_LEN) };
            (1, chunk, 2 * batch.min(capacity / 2).div_ceil(chunk).max(loading.threads))
        };
        let (seed, run, windows) = (shuffles.then_some(loading.seed), run as u64, windows as u64);
        Self { samples, seed, rank_range, run_len: run, windows, chunk_len: chunk, buffers }
    }

    /// The number of samples that this rank has in an epoch.
    pub(super) fn length(&self) -> u64 {
        self.rank_range.end - self.rank_range.start
    }

    /// The first span to read from a position, which lies before the end of its epoch.
    pub(super) fn span_at(&self, epoch: u64, offset: u64) -> ChunkSpan {
        self.span_of(epoch, offset, self.chunk_len as u64)
    }

    pub(super) fn span_after(&self, span: &ChunkSpan) -> ChunkSpan {
        match span.shortfall {
            _ if span.offsets.end < self.length() => self.span_at(span.epoch, span.offsets.end),
            1.. if self.seed.is_some() => self.span_of(span.epoch + 1, 0, span.shortfall),
            _ => self.span_at(span.epoch + 1, 0),
        }
    }

    fn span_of(&self, epoch: u64, offset: u64, wanted: u64) -> ChunkSpan {
        if self.run_len == 1 {
            let end = self.length().min(offset + wanted);
            return ChunkSpan { epoch, offsets: offset..end, shortfall: offset + wanted - end };
        }
        // All windows are as large as each other, since a small one would mix badly.
        let window = part_containing(offset, self.length(), self.windows);
        let edge = |window| fraction(self.length(), window, self.windows);
        ChunkSpan { epoch, offsets: edge(window)..edge(window + 1), shortfall: 0 }
    }

    /// The random key for an epoch. Each purpose has a `stream` of its own.
    fn key(&self, epoch: u64, stream: u64) -> Option<u64> {
        self.seed.map(|seed| mix(mix(mix(2, seed), epoch), stream))
    }

    pub(super) fn augmentation_key(&self, epoch: u64) -> Option<u64> {
        self.key(epoch, 0)
    }

    /// The source's indices for the sample that is read at `offset`, and for the rest of its run.
    pub(super) fn run_at(&self, epoch: u64, offset: u64) -> Range<u64> {
        let position = self.rank_range.start + offset;
        let Some(key) = self.key(epoch, 1) else { return position..self.samples };
        let (runs, run, within) =
            (self.samples / self.run_len, position / self.run_len, position % self.run_len);
        // The short run stays last, and the rotation gives each epoch other runs.
        let run = if run < runs { permute(key, run, runs) } else { run };
        let rotation = mix(key, u64::MAX) % self.samples;
        let first = (run * self.run_len + within + rotation) % self.samples;
        first..self.samples.min(first + self.run_len - within)
    }

    /// The source's indices for the samples of a span, in the order of reading.
    pub(super) fn runs(&self, span: &ChunkSpan) -> impl Iterator<Item = Range<u64>> {
        let ChunkSpan { epoch, mut offsets, .. } = span.clone();
        std::iter::from_fn(move || {
            let run = (!offsets.is_empty()).then(|| self.run_at(epoch, offsets.start))?;
            let length = (run.end - run.start).min(offsets.end - offsets.start);
            offsets.start += length;
            Some(run.start..run.start + length)
        })
    }

    /// Fills `places` with each sample's place in the shuffled window, in the order of reading. It
    /// stays empty if no such shuffle is needed.
    pub(super) fn shuffle_window(&self, span: &ChunkSpan, places: &mut Vec<u32>) {
        let ChunkSpan { epoch, offsets, .. } = span;
        places.clear();
        let Some(key) = self.key(*epoch, 2).filter(|_| self.run_len > 1) else { return };
        places.extend(0..(offsets.end - offsets.start) as u32);
        let key = mix(key, self.rank_range.start + offsets.start);
        for last in 1..places.len() {
            places.swap(last, random_below(mix(key, last as u64), last as u64 + 1) as usize);
        }
    }
}

pub(super) fn random_below(bits: u64, bound: u64) -> u64 {
    ((u128::from(bits) * u128::from(bound)) >> 64) as u64
}

/// A keyed bijection of `0..count`: a Feistel network over the next power of four, applied until
/// the result is in range.
fn permute(key: u64, mut index: u64, count: u64) -> u64 {
    // Halves of one or two bits would leave most orders out.
    let half = (u64::BITS - (count - 1).leading_zeros()).div_ceil(2).max(3);
    let mask = (1 << half) - 1;
    loop {
        let (mut left, mut right) = (index >> half, index & mask);
        for round in 0..6 {
            (left, right) = (right, left ^ (mix(mix(key, round), right) & mask));
        }
        index = left << half | right;
        if index < count {
            return index;
        }
    }
}
