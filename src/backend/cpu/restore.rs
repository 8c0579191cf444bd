//! Writes pieces of weights into a bank. Each thread reads, converts, checks and packs a piece while
//! it is in that thread's cache.
#![allow(unsafe_code)]

use super::Cpu;
use super::isa::{Isa, with_isa};
use super::matmul::pack;
use super::simd::prefetch;
use super::threads::{SharedOutput, Team};
use crate::backend::{Patch, PatchReader, Piece, PieceOptions, PieceReader, RestoreSizes, Sizing};
use crate::compile::WeightLocation;
use crate::error::{Error, Result};
use crate::memory::ALIGNMENT;
use crate::sync::lock;
use crate::tensor::floats::{self, Allowed};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Waking a thread pays once it gets about this many elements.
const ELEMENTS_PER_THREAD: usize = 128 << 10;
/// A single change takes as long as writing this many elements in order.
const ELEMENTS_PER_CHANGE: usize = 16;
const COST_OF_AN_ELEMENT: usize = 16;
const NONE: usize = usize::MAX;
/// A larger bank would not stay in the cache, so it is written without being read into it first.
const MOST_CACHED_BYTES: usize = 16 << 20;

/// A thread's scratch memory holds a piece as it is given, and once converted. There is enough for as
/// many threads as keep it within an eighth of the bank, and for one if the piece is `f64`. A second
/// thread halves the time, so it may take a quarter.
pub(super) fn scratch_bytes(sizes: RestoreSizes) -> usize {
    let usual = sizes.largest_piece * 2 * size_of::<f32>();
    let within = |part: usize| sizes.bank_bytes / part / usual.max(1);
    let threads = within(8).max(within(4).min(2)).min(sizes.threads);
    (threads * usual).max(sizes.largest_piece * (size_of::<f64>() + size_of::<f32>()))
}

impl Cpu {
    /// Returns the lowest id among the pieces that are refused.
    pub(super) fn write_pieces(
        &self,
        pieces: &[Piece],
        reader: &dyn PieceReader,
        options: PieceOptions,
        scratch: &mut [u8],
        bank: &mut [u8],
    ) -> Result<Option<usize>> {
        let elements: usize = pieces.iter().map(|piece| piece.count).sum();
        let most = |bytes: fn(&Piece) -> usize| {
            pieces.iter().map(bytes).max().unwrap_or(0).next_multiple_of(ALIGNMENT)
        };
        let given_bytes = most(Piece::bytes);
        let each = given_bytes + most(|piece| piece.count * piece.location.dtype.size());
        let streams = bank.len() > MOST_CACHED_BYTES;
        let threads = options.threads.min(scratch.len() / each.max(1));
        let (scratch, bank) = (SharedOutput::new(scratch), SharedOutput::new(bank));
        let refused = AtomicUsize::new(NONE);
        self.try_on_threads(shares(elements, threads), pieces.len(), |thread, index| {
            // SAFETY: each thread has its own part.
            let scratch = unsafe { scratch.part(thread * each, each) };
            let (given, converted) = scratch.split_at_mut(given_bytes);
            let (piece, bytes) = (&pieces[index], reader.read(index, given)?);
            let bank = options.writes.then_some(&bank);
            // SAFETY: no two pieces have the same element of a variable.
            if !with_isa!(self.isa, isa => unsafe { write(isa, piece, bytes, converted, bank, streams) })
            {
                refused.fetch_min(piece.id, Relaxed);
            }
            Ok(())
        })?;
        Ok(Some(refused.into_inner()).filter(|&id| id != NONE))
    }

    pub(super) fn patch(
        &self,
        patches: &[Patch],
        reader: PatchReader<'_>,
        threads: usize,
        bank: &mut [u8],
    ) -> Result<()> {
        let changes: usize = patches.iter().map(|patch| patch.count).sum();
        let (shares, bank) =
            (shares(changes * ELEMENTS_PER_CHANGE, threads), SharedOutput::new(bank));
        self.try_on_threads(shares, patches.len(), |_, index| {
            let location = &patches[index].location;
            // SAFETY: each patch has its own variable.
            let variable = unsafe { bank.part(location.range.start, location.range.bytes) };
            reader(&patches[index], &mut |positions, values| {
                self.scatter(location, positions, values, variable);
                Ok(())
            })
        })
    }

    pub(super) fn scatter(
        &self,
        location: &WeightLocation,
        positions: &mut [usize],
        values: &[u8],
        variable: &mut [u8],
    ) {
        if let Some(packing) = location.packing {
            packing.place(self.target().panel_width, positions);
        }
        match location.dtype.size() {
            2 => scatter::<2>(values, positions, variable),
            _ => scatter::<4>(values, positions, variable),
        }
    }

    /// Calls `task` with a thread's number and each index below `count`, until one fails. Of several
    /// failures it gives that of the lowest index.
    pub(super) fn try_on_threads(
        &self,
        (threads, cost): (usize, usize),
        count: usize,
        task: impl Fn(usize, usize) -> Result<()> + Sync,
    ) -> Result<()> {
        let cost = if threads > 1 { cost } else { 0 };
        self.pool.start_if_worthwhile(|| cost);
        let (next, failure) = (AtomicUsize::new(0), Mutex::new(None::<(usize, Error)>));
        let mut team = Team::new(&self.pool, &mut []);
        let threads = team.threads_for(cost).min(threads).max(1);
        team.spread(threads, threads, |thread, _, _| {
            let claims = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
            for index in claims.take_while(|&index| index < count) {
                if let Err(cause) = task(thread, index) {
                    // Lower indices are all under way, so the first failure is always found.
                    next.store(count, Relaxed);
                    let mut failure = lock(&failure);
                    failure.take_if(|(other, _)| *other > index);
                    failure.get_or_insert((index, cause));
                }
            }
        });
        lock(&failure).take().map_or(Ok(()), |(_, cause)| Err(cause))
    }
}

/// The threads that writing this many elements is worth, and its cost.
fn shares(elements: usize, most_threads: usize) -> (usize, usize) {
    (
        (elements / ELEMENTS_PER_THREAD).min(most_threads),
        elements.saturating_mul(COST_OF_AN_ELEMENT),
    )
}

/// Writes single values, each of which misses the cache. Prefetching lets many of them wait at once.
fn scatter<const WIDTH: usize>(values: &[u8], positions: &[usize], variable: &mut [u8]) {
    const AHEAD: usize = 32;
    let (values, elements) = (values.as_chunks::<WIDTH>().0, variable.as_chunks_mut::<WIDTH>().0);
    for (index, (&position, &value)) in positions.iter().zip(values).enumerate() {
        let coming = positions.get(index + AHEAD).unwrap_or(&position);
        prefetch(elements.as_ptr().wrapping_add(*coming).cast());
        elements[position] = value;
    }
}

/// Says whether the piece's values are allowed.
///
/// # Safety
/// Nothing else touches the piece's elements in the bank.
#[inline(never)]
unsafe fn write<I: Isa>(
    isa: I,
    piece: &Piece,
    bytes: &[u8],
    converted: &mut [u8],
    bank: Option<&SharedOutput<u8>>,
    streams: bool,
) -> bool {
    let Piece { location, first, count, dtype, allowed, .. } = *piece;
    let width = location.dtype.size();
    let is_ready = dtype == location.dtype && bytes.as_ptr().addr().is_multiple_of(width);
    let (values, is_finite) = isa.vectorize(
        #[inline(always)]
        || {
            if !is_ready {
                floats::convert(dtype, bytes, location.dtype, converted);
            }
            let values = if is_ready { bytes } else { &converted[..count * width] };
            let needs_no_check = allowed == Allowed::All && dtype == location.dtype;
            (values, needs_no_check || floats::all_finite(location.dtype, values))
        },
    );
    if let Some(bank) = bank {
        let start = location.range.start;
        // SAFETY: passed on from the caller.
        unsafe {
            match location.packing {
                Some(packing) => {
                    pack::pack_piece(isa, packing, first, (values, width), (bank, start), streams)
                }
                None => bank.part(start + first * width, values.len()).copy_from_slice(values),
            }
        }
    }
    is_finite || floats::first_refused(dtype, bytes, location.dtype, allowed).is_none()
}
