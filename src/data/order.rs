//! The order of an epoch, which is computed and never stored.
//!
//! The samples are cut into *runs* of neighbours, which are read in a random order. Each rank has a
//! stretch of that order, and takes it a *window* at a time, shuffling the samples of each. Where a
//! run is one sample, the first step is a full shuffle already.

use super::Loading;
use crate::graph::mix;
use std::ops::Range;

/// So many places of the data set meet in a window.
const RUNS_PER_WINDOW: usize = 512;
/// Two are read while one is given out.
const WINDOWS: usize = 3;
/// About what a thread reads in one go, if samples are shuffled singly.
const CHUNK_BYTES: usize = 1 << 20;
/// The same in samples, where each is work of its own.
const CHUNK_OF_SINGLES: usize = 8;

#[derive(Clone)]
pub(super) struct Order {
    samples: u64,
    /// Without one, the order is the source's.
    seed: Option<u64>,
    /// This rank's stretch of the order of reading.
    share: Range<u64>,
    pub(super) run: u64,
    pub(super) windows: u64,
    /// The most samples that one buffer of the ring holds, and the number of those.
    pub(super) chunk: usize,
    pub(super) buffers: usize,
}

/// What one buffer of the ring holds.
#[derive(Clone, Default)]
pub(super) struct Span {
    pub(super) epoch: u64,
    pub(super) offsets: Range<u64>,
    /// By how much the end of the epoch has cut it short. The next span makes up for that, so that
    /// batches go on starting where buffers do.
    lack: u64,
}

/// `part / parts` of `whole`, rounded down.
pub(super) fn fraction(whole: u64, part: u64, parts: u64) -> u64 {
    (u128::from(whole) * u128::from(part) / u128::from(parts)) as u64
}

/// Which of `parts` even stretches of `0..whole` holds `index`.
pub(super) fn stretch_of(index: u64, whole: u64, parts: u64) -> u64 {
    ((u128::from(index + 1) * u128::from(parts) - 1) / u128::from(whole)) as u64
}

impl Order {
    /// `bytes` are those of a sample with its label.
    pub(super) fn new(
        (samples, bytes, prefers_runs): (u64, usize, bool),
        loading: &Loading,
        shuffles: bool,
    ) -> Self {
        let edge = |rank| fraction(samples, rank as u64, loading.ranks as u64);
        let share = edge(loading.rank)..edge(loading.rank + 1);
        let length = (share.end - share.start).max(1) as usize;
        let fitting = loading.shuffle_memory / bytes;
        let window = (fitting / WINDOWS).min(u32::MAX as usize);
        let run = if shuffles && prefers_runs { (window / RUNS_PER_WINDOW).max(1) } else { 1 };
        let (batch, few) = (loading.batch.min(length), (CHUNK_BYTES / bytes).clamp(1, length));
        let (windows, chunk, buffers) = if run > 1 {
            let windows = length.div_ceil(window);
            (windows, length.div_ceil(windows), WINDOWS)
        } else if prefers_runs && batch <= window {
            let chunk = (few / batch).max(1) * batch;
            (1, chunk, (fitting / chunk).clamp(WINDOWS, loading.threads + 2))
        } else {
            let chunk = if prefers_runs { few } else { few.min(CHUNK_OF_SINGLES) };
            (1, chunk, 2 * batch.min(fitting / 2).div_ceil(chunk).max(loading.threads))
        };
        let (seed, run, windows) = (shuffles.then_some(loading.seed), run as u64, windows as u64);
        Self { samples, seed, share, run, windows, chunk, buffers }
    }

    /// The samples that this rank has in an epoch.
    pub(super) fn length(&self) -> u64 {
        self.share.end - self.share.start
    }

    /// The one to start with for a position, which lies before the end of its epoch.
    pub(super) fn span_at(&self, epoch: u64, offset: u64) -> Span {
        self.cut(epoch, offset, self.chunk as u64)
    }

    pub(super) fn span_after(&self, span: &Span) -> Span {
        match span.lack {
            _ if span.offsets.end < self.length() => self.span_at(span.epoch, span.offsets.end),
            1.. if self.seed.is_some() => self.cut(span.epoch + 1, 0, span.lack),
            _ => self.span_at(span.epoch + 1, 0),
        }
    }

    fn cut(&self, epoch: u64, offset: u64, wanted: u64) -> Span {
        if self.run == 1 {
            let end = self.length().min(offset + wanted);
            return Span { epoch, offsets: offset..end, lack: offset + wanted - end };
        }
        // All windows are as large as each other, since a small one would mix badly.
        let window = stretch_of(offset, self.length(), self.windows);
        let edge = |window| fraction(self.length(), window, self.windows);
        Span { epoch, offsets: edge(window)..edge(window + 1), lack: 0 }
    }

    /// Each use has a stream of its own.
    fn key(&self, epoch: u64, stream: u64) -> Option<u64> {
        self.seed.map(|seed| mix(mix(mix(2, seed), epoch), stream))
    }

    pub(super) fn augmentation_key(&self, epoch: u64) -> Option<u64> {
        self.key(epoch, 0)
    }

    /// The sample that is read at `offset`, and those that follow it both there and in the source.
    pub(super) fn run_at(&self, epoch: u64, offset: u64) -> Range<u64> {
        let position = self.share.start + offset;
        let Some(key) = self.key(epoch, 1) else { return position..self.samples };
        let (runs, run, within) =
            (self.samples / self.run, position / self.run, position % self.run);
        // The short run stays last, and the turn gives each epoch other runs.
        let run = if run < runs { permute(key, run, runs) } else { run };
        let turn = mix(key, u64::MAX) % self.samples;
        let first = (run * self.run + within + turn) % self.samples;
        first..self.samples.min(first + self.run - within)
    }

    /// The source's numbers for the samples of a span, in the order of reading.
    pub(super) fn runs(&self, span: &Span) -> impl Iterator<Item = Range<u64>> {
        let Span { epoch, mut offsets, .. } = span.clone();
        std::iter::from_fn(move || {
            let run = (!offsets.is_empty()).then(|| self.run_at(epoch, offsets.start))?;
            let length = (run.end - run.start).min(offsets.end - offsets.start);
            offsets.start += length;
            Some(run.start..run.start + length)
        })
    }

    /// For each sample of a window, in the order of reading, the place at which it is given out.
    pub(super) fn deal(&self, Span { epoch, offsets, .. }: &Span, places: &mut Vec<u32>) {
        places.clear();
        let Some(key) = self.key(*epoch, 2).filter(|_| self.run > 1) else { return };
        places.extend(0..(offsets.end - offsets.start) as u32);
        let key = mix(key, self.share.start + offsets.start);
        for last in 1..places.len() {
            places.swap(last, below(mix(key, last as u64), last as u64 + 1) as usize);
        }
    }
}

/// Random bits as a number in `0..bound`.
pub(super) fn below(bits: u64, bound: u64) -> u64 {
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
