//! The way of bytes from the host to a GPU: a bounded page-locked buffer in two halves. The host fills
//! one while the GPU reads the other.
//!
//! Weights land in a buffer on the GPU, which mirrors a half. One is enough, since the stream runs an
//! upload only after the kernel that read the one before.
#![forbid(unsafe_code)]

use super::memory::address_in;
use super::params::InstallTask;
use super::stream::{Event, Sink, Stream};
use crate::backend::RestoreSizes;
use crate::error::Result;
use crate::memory::{ALIGNMENT, Region};
use std::ops::Range;

const SMALLEST_HALF: usize = 64 << 10;
/// A thread fills this much in under a millisecond, beside which the calls between two halves are
/// nothing.
const HALF_PER_THREAD: usize = 2 << 20;
/// More threads than this gain nothing, since they fill a half as fast as the bus empties it.
const MOST_THREADS: usize = 16;
/// A half takes one of this many parts of the weights, so that a large model's buffers stay small
/// beside it.
const PARTS_OF_A_BANK: usize = 32;
/// Below this a batch's calls would cost much beside its bytes. Only a smaller model has a smaller half.
const SMALL_HALF: usize = 1 << 20;

/// The front of the landing buffer holds the verdict on the values, and that of a half receives it.
const VERDICT: Range<usize> = 0..size_of::<u64>();

pub(super) struct Staging {
    page_locked: Region,
    landing: Region,
    /// Per half, the end of the work that reads it.
    events: Vec<Event>,
    half: usize,
    /// The bytes of that half that are taken.
    used: usize,
}

/// The size of a half for plain writes of up to this many bytes.
pub(super) fn half_for_writes(bytes: usize) -> usize {
    bytes.clamp(SMALLEST_HALF, HALF_PER_THREAD).next_multiple_of(SMALLEST_HALF)
}

/// The size of a half for restores. It takes any one piece, or a task for every variable.
pub(super) fn half_for_restores(sizes: RestoreSizes) -> usize {
    let piece = sizes.largest_piece * size_of::<f64>() + size_of::<InstallTask>();
    let least = piece.max(sizes.variables * size_of::<InstallTask>()) + 3 * ALIGNMENT;
    let most = HALF_PER_THREAD * sizes.threads.min(MOST_THREADS);
    let wanted =
        (sizes.bank_bytes / PARTS_OF_A_BANK).min(most).max(sizes.bank_bytes.min(SMALL_HALF));
    (wanted / SMALLEST_HALF).max(least.div_ceil(SMALLEST_HALF)) * SMALLEST_HALF
}

impl Staging {
    pub(super) fn new(page_locked: Region, landing: Region) -> Self {
        Self { page_locked, landing, events: Vec::new(), half: 0, used: ALIGNMENT }
    }

    /// No work is pending.
    pub(super) fn reserve_for_writes(&mut self, stream: &Stream, half: usize) -> Result<()> {
        self.page_locked.regrow_to(2 * half)?;
        while self.events.len() < 2 {
            self.events.push(Event::new(&stream.gpu)?);
        }
        Ok(())
    }

    /// No work is pending.
    pub(super) fn reserve_for_restores(&mut self, stream: &Stream, half: usize) -> Result<()> {
        self.reserve_for_writes(stream, half)?;
        self.landing.regrow_to(self.half_bytes())
    }

    pub(super) fn trim(&mut self) {
        self.page_locked.trim();
        self.landing.trim();
    }

    fn half_bytes(&self) -> usize {
        self.page_locked.len() / 2
    }

    /// Forgets what the current half holds. The GPU has finished with that.
    pub(super) fn rewind(&mut self) {
        self.used = ALIGNMENT;
    }

    /// Turns to the other half, once the GPU has finished with it.
    pub(super) fn turn(&mut self, stream: &Stream) -> Result<()> {
        self.events[self.half].record(stream)?;
        self.events[1 - self.half].wait()?;
        self.half = 1 - self.half;
        self.rewind();
        Ok(())
    }

    /// The bytes that can still be [taken](Self::take) from the current half.
    pub(super) fn room(&self) -> usize {
        self.half_bytes().saturating_sub(self.used.next_multiple_of(ALIGNMENT))
    }

    /// The next aligned range of the current half.
    pub(super) fn take(&mut self, bytes: usize) -> Range<usize> {
        self.used = self.used.next_multiple_of(ALIGNMENT);
        self.extend(bytes)
    }

    /// The range that follows the last one without a gap.
    pub(super) fn extend(&mut self, bytes: usize) -> Range<usize> {
        self.used += bytes;
        assert!(self.used <= self.half_bytes());
        self.used - bytes..self.used
    }

    pub(super) fn current_half(&mut self) -> &mut [u8] {
        let range = self.in_buffer(0..self.half_bytes());
        &mut self.page_locked.bytes_mut()[range]
    }

    fn in_buffer(&self, range: Range<usize>) -> Range<usize> {
        let start = self.half * self.half_bytes();
        start + range.start..start + range.end
    }

    /// Where on the GPU a range of the current half lands.
    pub(super) fn landing_of(&self, range: Range<usize>) -> u64 {
        address_in(&self.landing, range)
    }

    pub(super) fn upload(&self, stream: &Stream, range: Range<usize>, to: u64) -> Result<()> {
        stream.upload(&self.page_locked, self.in_buffer(range), to)
    }

    pub(super) fn verdict_address(&self) -> u64 {
        self.landing_of(VERDICT)
    }

    pub(super) fn clear_verdict(&self, stream: &Stream) -> Result<()> {
        stream.zero(self.verdict_address(), VERDICT.len())
    }

    /// Waits for the stream, and gives the lowest id that the kernel `install` has refused.
    pub(super) fn read_verdict(&mut self, stream: &Stream) -> Result<Option<usize>> {
        stream.download(self.verdict_address(), &self.page_locked, VERDICT)?;
        stream.finish()?;
        let verdict: u64 = bytemuck::pod_read_unaligned(&self.page_locked.bytes()[VERDICT]);
        Ok((verdict != 0).then_some(!verdict as usize))
    }
}
