//! The growing allocator: a range of reserved addresses whose pages are committed on demand.
#![allow(unsafe_code)]

use super::budget::Reservation;
use super::ledger::Account;
use super::{ALIGNMENT, alarm, human_bytes, page_bytes};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result, error};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{ptr, slice};

/// Reserved addresses, of which the first are backed by memory.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) start: usize,
    pub(crate) committed: usize,
    pub(crate) reserved: usize,
}

impl Span {
    const NOWHERE: Self = Self { start: ALIGNMENT, committed: 0, reserved: 0 };
}

/// Where a [`Region`] gets its memory. Whatever fails leaves all as it was.
pub(crate) trait PageSource: Send + Sync {
    /// The host can read and write the memory of [`Device::Cpu`], which starts as zeros.
    fn device(&self) -> Device;

    /// An aligned span with at least `bytes` committed, at once rather than at first touch.
    fn allocate(&self, bytes: usize) -> Result<Span>;

    /// Commits the shortfall.
    ///
    /// # Safety
    /// The span is from this source, and `bytes` is more than it has committed and no more than it
    /// has reserved.
    unsafe fn extend(&self, span: &mut Span, bytes: usize) -> Result<()>;

    /// As [`allocate`](Self::allocate), with a descriptor by which other processes can map it.
    fn allocate_shared(&self, _bytes: usize) -> Result<(Span, OwnedFd)> {
        Err(error!(Unsupported, "this memory cannot be shared"))
    }

    /// Maps, for reading only, what [`allocate_shared`](Self::allocate_shared) made of this size.
    fn map_shared(&self, _memory: BorrowedFd<'_>, _bytes: usize) -> Result<Span> {
        Err(error!(Unsupported, "this memory cannot be shared"))
    }

    /// # Safety
    /// The span is from this source, and nothing refers to it any more.
    unsafe fn release(&self, span: Span);
}

/// A block that grows by exactly the shortfall, and is entered in a ledger.
pub(crate) struct Region {
    source: Arc<dyn PageSource>,
    span: Span,
    /// The committed bytes that the host can touch, which on a GPU are none.
    host_bytes: usize,
    /// It maps another region's memory, which it may not write and does not count as its own.
    is_borrowed: bool,
    epoch: u64,
    account: Account,
}

impl Region {
    pub(super) fn new(source: Arc<dyn PageSource>, account: Account) -> Self {
        Self { source, span: Span::NOWHERE, host_bytes: 0, is_borrowed: false, epoch: 0, account }
    }

    /// Makes at least `bytes` usable. Growth may lose the contents. A failure leaves the region as
    /// it was.
    #[inline]
    pub(crate) fn grow_to(&mut self, bytes: usize) -> Result<()> {
        if bytes <= self.len() { Ok(()) } else { self.grow(bytes) }
    }

    /// As [`grow_to`](Self::grow_to), for contents that do not matter: if there is no room beside
    /// the old memory, that goes first. So a failure may leave the region empty.
    #[inline]
    pub(crate) fn regrow_to(&mut self, bytes: usize) -> Result<()> {
        self.grow_to(bytes).or_else(|cause| {
            if cause.kind() != ErrorKind::OutOfMemory || bytes <= self.span.reserved {
                return Err(cause);
            }
            self.trim();
            self.grow(bytes).map_err(|_| cause)
        })
    }

    #[cold]
    fn grow(&mut self, bytes: usize) -> Result<()> {
        let taken = self.take(bytes).map_err(|cause| {
            let (old, new) = (human_bytes(self.len()), human_bytes(bytes));
            let purpose = self.account.purpose;
            cause.context(format_args!("the {purpose} cannot grow from {old} to {new}"))
        });
        taken.map(|()| alarm::ring())
    }

    fn take(&mut self, bytes: usize) -> Result<()> {
        let stays = bytes <= self.span.reserved;
        let pages = bytes.checked_next_multiple_of(page_bytes()).unwrap_or(usize::MAX);
        let more = if stays { pages.saturating_sub(self.len()) } else { pages };
        let _reservation =
            (self.source.device() == Device::Cpu).then(|| Reservation::new(more)).transpose()?;
        let mut span = self.span;
        if stays {
            // SAFETY: the span is this source's, and the bytes lie past what it has committed.
            unsafe { self.source.extend(&mut span, bytes) }?;
        } else {
            span = self.source.allocate(bytes)?;
            self.release();
        }
        self.set(span);
        Ok(())
    }

    /// Replaces the memory with some that other processes can map, and gives its descriptor.
    pub(crate) fn make_shared(&mut self, bytes: usize) -> Result<OwnedFd> {
        self.trim();
        let context =
            |cause: Error| cause.context(format_args!("no shared bank of {}", human_bytes(bytes)));
        let is_on_host = self.source.device() == Device::Cpu;
        let reservation =
            is_on_host.then(|| Reservation::new(bytes)).transpose().map_err(context)?;
        let (span, descriptor) = self.source.allocate_shared(bytes).map_err(context)?;
        self.set(span);
        drop(reservation);
        alarm::ring();
        Ok(descriptor)
    }

    /// Replaces the memory with a read-only mapping of what [`make_shared`](Self::make_shared) made.
    pub(crate) fn borrow(&mut self, memory: BorrowedFd<'_>, bytes: usize) -> Result<()> {
        self.trim();
        let span = self.source.map_shared(memory, bytes)?;
        self.is_borrowed = true;
        self.set(span);
        Ok(())
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        self.is_borrowed
    }

    /// Gives everything back to the source.
    pub(crate) fn trim(&mut self) {
        if self.span.reserved > 0 {
            self.release();
            self.set(Span::NOWHERE);
            self.is_borrowed = false;
        }
    }

    /// The caller sets another span next.
    fn release(&mut self) {
        if self.span.reserved > 0 {
            // SAFETY: `&mut self` ends every borrow of the span.
            unsafe { self.source.release(self.span) };
        }
    }

    fn set(&mut self, span: Span) {
        static EPOCHS: AtomicU64 = AtomicU64::new(1);
        self.host_bytes = if self.source.device() == Device::Cpu { span.committed } else { 0 };
        match self.is_borrowed {
            true => self.account.record_borrowed(self.span.committed, span.committed),
            false => self.account.record(span.committed),
        }
        (self.span, self.epoch) = (span, EPOCHS.fetch_add(1, Relaxed));
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.span.committed
    }

    /// The id of the region's [`Block`](super::Block) in the ledger.
    pub(crate) fn id(&self) -> u64 {
        self.account.id
    }

    pub(crate) fn address(&self) -> u64 {
        self.span.start as u64
    }

    /// A number that changes whenever the memory does, even if the address stays.
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The slice is empty for a region on a GPU.
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: committed host pages are readable and initialised.
        unsafe {
            slice::from_raw_parts(ptr::with_exposed_provenance(self.span.start), self.host_bytes)
        }
    }

    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        let start = ptr::with_exposed_provenance_mut(self.span.start);
        assert!(!self.is_borrowed);
        // SAFETY: as in `bytes`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(start, self.host_bytes) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.trim();
    }
}

#[cfg(test)]
mod tests;
