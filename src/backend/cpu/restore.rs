//! Writes pieces of weights into a bank. Each thread reads, converts, checks and packs a piece while
//! it is in that thread's cache.
#![allow(unsafe_code)]

use super::Cpu;
use super::isa::{Isa, with_isa};
use super::matmul::pack;
use super::simd::prefetch;
use super::threads::{SharedOutput, Team};
use crate::backend::{Piece, PieceOptions, PieceReader, RestoreSizes};
use crate::error::{Error, Result};
use crate::memory::ALIGNMENT;
use crate::sync::lock;
use crate::tensor::floats::{self, Allowed};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Waking a thread pays once it gets about this many elements.
const ELEMENTS_PER_THREAD: usize = 128 << 10;
const COST_OF_AN_ELEMENT: usize = 16;
const NONE: usize = usize::MAX;
/// A larger bank would not stay in the cache, so it is written without being read into it first.
const MOST_CACHED_BYTES: usize = 16 << 20;

/// A thread's scratch memory holds a piece as it is given, and once converted. There is enough for as
/// many threads as keep it within an eighth of the bank, and for one if the piece is `f64`.
pub(super) fn scratch_bytes(sizes: RestoreSizes) -> usize {
    let usual = sizes.largest_piece * 2 * size_of::<f32>();
    let threads = (sizes.bank_bytes / 8 / usual.max(1)).min(sizes.threads);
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
        let threads = (elements / ELEMENTS_PER_THREAD).min(options.threads);
        let threads = threads.min(scratch.len() / each.max(1)).max(1);
        let cost = if threads > 1 { elements.saturating_mul(COST_OF_AN_ELEMENT) } else { 0 };
        self.pool.start_if_worthwhile(|| cost);

        let (scratch, bank) = (SharedOutput::new(scratch), SharedOutput::new(bank));
        let (next, refused) = (AtomicUsize::new(0), AtomicUsize::new(NONE));
        let failure: Mutex<Option<(usize, Error)>> = Mutex::new(None);
        Team::new(&self.pool, &mut []).for_each(cost, threads, |thread, _| {
            // SAFETY: each task has its own part.
            let scratch = unsafe { scratch.part(thread * each, each) };
            let (given, converted) = scratch.split_at_mut(given_bytes);
            loop {
                let index = next.fetch_add(1, Relaxed);
                let Some(piece) = pieces.get(index) else { return };
                let bytes = match reader.read(index, given) {
                    Ok(bytes) => bytes,
                    Err(cause) => {
                        // Earlier pieces are all under way, so the first failure is always found.
                        next.store(pieces.len(), Relaxed);
                        let mut failure = lock(&failure);
                        failure.take_if(|(other, _)| *other > index);
                        failure.get_or_insert((index, cause));
                        return;
                    }
                };
                let bank = options.writes.then_some(&bank);
                // SAFETY: no two pieces have the same element of a variable.
                if !with_isa!(self.isa, isa => unsafe { write(isa, piece, bytes, converted, bank, streams) })
                {
                    refused.fetch_min(piece.id, Relaxed);
                }
            }
        });
        let refused = Some(refused.into_inner()).filter(|&id| id != NONE);
        lock(&failure).take().map_or(Ok(refused), |(_, cause)| Err(cause))
    }
}

/// Writes single values, each of which misses the cache. Prefetching lets many of them wait at once.
pub(super) fn scatter<const WIDTH: usize>(values: &[u8], positions: &[usize], variable: &mut [u8]) {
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
