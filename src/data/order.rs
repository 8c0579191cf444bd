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
/// About what a thread reads in one go.
const CHUNK_BYTES: usize = 1 << 20;
/// The same for a window that is shuffled, where small pages would each miss the TLB.
pub(super) const HUGE_PAGE: usize = 2 << 20;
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
    /// The most samples that one buffer of the ring holds.
    pub(super) chunk: usize,
    pub(super) chunks_per_window: usize,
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
        // One window is read while the other is given out.
        let window = (loading.shuffle_bytes / 2 / bytes).min(u32::MAX as usize);
        let run = if shuffles && prefers_runs { (window / RUNS_PER_WINDOW).max(1) } else { 1 };
        let chunk = (if run > 1 { HUGE_PAGE } else { CHUNK_BYTES } / bytes).clamp(1, length);
        let chunk = if prefers_runs { chunk } else { chunk.min(CHUNK_OF_SINGLES) };
        let window =
            if run > 1 { (window - window % chunk.min(window)).min(length) } else { chunk };
        let chunks_per_window = window.div_ceil(chunk);
        Self {
            samples,
            seed: shuffles.then_some(loading.seed),
            share,
            run: run as u64,
            windows: length.div_ceil(window) as u64,
            chunk: window.div_ceil(chunks_per_window),
            chunks_per_window,
        }
    }

    /// The samples that this rank has in an epoch.
    pub(super) fn length(&self) -> u64 {
        self.share.end - self.share.start
    }

    /// Its offsets in the epoch. All are as large as each other, since a small one would mix badly.
    pub(super) fn window(&self, window: u64) -> Range<u64> {
        let edge = |window| fraction(self.length(), window, self.windows);
        edge(window)..edge(window + 1)
    }

    pub(super) fn window_at(&self, offset: u64) -> u64 {
        stretch_of(offset, self.length(), self.windows)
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

    /// The places in a window, in the order in which they are given out.
    pub(super) fn deal(&self, epoch: u64, window: u64, places: &mut Vec<u32>) {
        let offsets = self.window(window);
        places.clear();
        places.extend(0..(offsets.end - offsets.start) as u32);
        let Some(key) = self.key(epoch, 2).filter(|_| self.run > 1) else { return };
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
