//! Virtual memory: addresses are reserved, and a granule is mapped while some block touches it.
//!
//! A large block has addresses of its own, enough for the whole GPU, so it grows in place. Small
//! ones lie side by side in one reservation and share granules, so that a small model takes one.

use super::free_list::FreeList;
use super::{Backing, check_granules};
use crate::backend::cuda::context::{Card, Current};
use crate::backend::cuda::driver::{call, get, retry, sys};
use crate::error::Result;
use crate::memory::{GpuUsage, Span};
use std::collections::BTreeMap;
use std::ops::Range;

/// From this many granules on, rounding up to whole ones wastes little.
const LARGE_GRANULES: usize = 16;

type PhysicalMemory = sys::CUmemGenericAllocationHandle;

pub(super) struct Mapped {
    device: sys::CUdevice,
    granule: usize,
    capacity: usize,
    /// Maps a granule's address to its physical memory and the number of blocks that touch it.
    granules: BTreeMap<usize, (PhysicalMemory, usize)>,
    small: Option<FreeList>,
    /// Under a fixed policy, the physical memory that is not mapped.
    spare: Option<Vec<PhysicalMemory>>,
}

pub(super) fn location(device: sys::CUdevice) -> sys::CUmemLocation {
    sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device }
}

pub(super) fn properties(device: sys::CUdevice) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location: location(device),
        // SAFETY: zeros ask for nothing special.
        ..unsafe { std::mem::zeroed() }
    }
}

pub(super) fn reserve(bytes: usize) -> Result<Range<usize>> {
    // SAFETY: the call only reserves addresses.
    let start = unsafe { get!(cuMemAddressReserve(bytes, 0, 0, 0)) }? as usize;
    Ok(start..start + bytes)
}

/// Nothing may be mapped at the addresses.
pub(super) fn unreserve(addresses: Range<usize>) {
    // SAFETY: the driver refuses anything but a whole, empty reservation.
    unsafe { retry!(cuMemAddressFree(addresses.start as u64, addresses.len())) }.ok();
}

pub(super) fn granule_of(card: Card) -> Result<usize> {
    let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    // SAFETY: the properties outlive the call.
    Ok(unsafe { get!(cuMemGetAllocationGranularity(&properties(card.handle), least)) }?)
}

impl Mapped {
    pub(super) fn new(card: Card) -> Result<Self> {
        let granule = granule_of(card)?;
        let capacity = card.total_bytes()?.next_multiple_of(granule);
        Ok(Self {
            device: card.handle,
            granule,
            capacity,
            granules: BTreeMap::new(),
            small: None,
            spare: None,
        })
    }

    /// The addresses of the granules that a range touches.
    fn touched(&self, range: Range<usize>) -> impl Iterator<Item = usize> + Clone + use<> {
        (range.start - range.start % self.granule..range.end).step_by(self.granule)
    }

    fn create(&self, usage: &mut GpuUsage) -> Result<PhysicalMemory> {
        check_granules(usage, 1, self.granule)?;
        // SAFETY: the properties outlive the call.
        let memory = unsafe { get!(cuMemCreate(self.granule, &properties(self.device), 0)) }?;
        usage.reserved_bytes += self.granule;
        Ok(memory)
    }

    /// The memory must not be mapped.
    fn discard(&mut self, usage: &mut GpuUsage, memory: PhysicalMemory) {
        match &mut self.spare {
            Some(spare) => spare.push(memory),
            None => {
                // SAFETY: nothing else has the handle.
                unsafe { retry!(cuMemRelease(memory)) }.ok();
                usage.reserved_bytes -= self.granule;
            }
        }
    }

    fn map(&mut self, usage: &mut GpuUsage, address: usize) -> Result<()> {
        let memory =
            self.spare.as_mut().and_then(Vec::pop).map_or_else(|| self.create(usage), Ok)?;
        // SAFETY: the granule is reserved, and not mapped.
        let mapped = unsafe { call!(cuMemMap(address as u64, self.granule, 0, memory, 0)) };
        mapped.inspect_err(|_| self.discard(usage, memory))?;
        self.granules.insert(address, (memory, 0));
        Ok(())
    }

    /// Makes the granules of a range usable for one more block, or leaves all as it was.
    fn cover(&mut self, usage: &mut GpuUsage, range: Range<usize>) -> Result<()> {
        let touched = self.touched(range);
        // Only the ends can be shared, so those that are missing follow each other.
        let missing: Vec<usize> =
            touched.clone().filter(|address| !self.granules.contains_key(address)).collect();
        let spare = self.spare.as_ref().map_or(0, Vec::len);
        check_granules(usage, missing.len().saturating_sub(spare), self.granule)?;
        let outcome =
            missing.iter().try_for_each(|&address| self.map(usage, address)).and_then(|()| {
                let Some(&first) = missing.first() else { return Ok(()) };
                let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
                let access = sys::CUmemAccessDesc { location: location(self.device), flags };
                // SAFETY: the whole range has just been mapped.
                Ok(unsafe {
                    call!(cuMemSetAccess(first as u64, missing.len() * self.granule, &access, 1))
                }?)
            });
        self.count(usage, touched, outcome.is_ok().into());
        outcome
    }

    /// Changes the number of blocks on each granule, and gives back those that have none.
    fn count(
        &mut self,
        usage: &mut GpuUsage,
        granules: impl Iterator<Item = usize>,
        change: isize,
    ) {
        for address in granules {
            let Some((memory, blocks)) = self.granules.get_mut(&address) else { continue };
            *blocks = blocks.wrapping_add_signed(change);
            if let (memory, 0) = (*memory, *blocks) {
                self.granules.remove(&address);
                // SAFETY: this is one whole mapping, and no block is on it.
                unsafe { retry!(cuMemUnmap(address as u64, self.granule)) }.ok();
                self.discard(usage, memory);
            }
        }
    }

    fn addresses_for(&mut self, bytes: usize) -> Result<Range<usize>> {
        if bytes < LARGE_GRANULES * self.granule {
            if self.small.is_none() {
                self.small = Some(FreeList::new(reserve(self.capacity)?));
            }
            if let Some(start) = self.small.as_mut().and_then(|small| small.take(bytes)) {
                return Ok(start..start + bytes);
            }
        }
        reserve(self.capacity)
    }

    fn free_addresses(&mut self, addresses: Range<usize>) {
        match self.small.as_mut().filter(|small| small.whole.contains(&addresses.start)) {
            Some(small) => small.give_back(addresses),
            None => unreserve(addresses),
        }
        if let Some(small) = self.small.take_if(|small| small.is_unused()) {
            unreserve(small.whole);
        }
    }
}

impl Backing for Mapped {
    fn take_all(&mut self, _: &Current, usage: &mut GpuUsage) -> Result<()> {
        self.spare = Some(Vec::new());
        for _ in 0..usage.limit_bytes / self.granule {
            let memory = self.create(usage)?;
            self.discard(usage, memory);
        }
        Ok(())
    }

    fn allocate(&mut self, _: &Current, usage: &mut GpuUsage, bytes: usize) -> Result<Span> {
        let addresses = self.addresses_for(bytes)?;
        let span = Span { start: addresses.start, committed: bytes, reserved: addresses.len() };
        self.cover(usage, span.start..span.start + bytes)
            .inspect_err(|_| self.free_addresses(addresses))?;
        Ok(span)
    }

    fn extend(
        &mut self,
        _: &Current,
        usage: &mut GpuUsage,
        span: &Span,
        bytes: usize,
    ) -> Result<()> {
        self.cover(
            usage,
            span.start + span.committed.next_multiple_of(self.granule)..span.start + bytes,
        )
    }

    fn release(&mut self, _: &Current, usage: &mut GpuUsage, span: Span) {
        self.count(usage, self.touched(span.start..span.start + span.committed), -1);
        self.free_addresses(span.start..span.start + span.reserved);
    }

    fn close(&mut self, _: &Current) {
        for memory in self.spare.take().into_iter().flatten() {
            // SAFETY: nothing else has the handle.
            unsafe { retry!(cuMemRelease(memory)) }.ok();
        }
    }
}
