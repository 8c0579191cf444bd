//! The host's page source: anonymous mappings.
#![allow(unsafe_code)]

use super::region::{PageSource, Span};
use super::{human_bytes, rlimit};
use crate::device::Device;
use crate::error::{Error, Result, ensure, error};
#[cfg(target_os = "linux")]
use std::os::fd::{BorrowedFd, OwnedFd};
use std::{io, ptr};

/// Addresses are cheap unless `ulimit` bounds them, so a reservation leaves room to grow in place.
pub(super) const HEADROOM: usize = 4;

pub(crate) struct HostPages;

fn system_value(name: libc::c_int) -> Option<usize> {
    // SAFETY: `sysconf` only reads.
    usize::try_from(unsafe { libc::sysconf(name) }).ok()
}

pub(crate) fn page_bytes() -> usize {
    system_value(libc::_SC_PAGESIZE).unwrap_or(1 << 16)
}

/// All the memory that the machine has.
pub fn host_bytes() -> usize {
    system_value(libc::_SC_PHYS_PAGES).map_or(1 << 46, |pages| pages * page_bytes())
}

fn whole_pages(bytes: usize) -> Result<usize> {
    ensure!(
        bytes <= host_bytes(),
        OutOfMemory,
        "the machine has {} in all",
        human_bytes(host_bytes())
    );
    Ok(bytes.next_multiple_of(page_bytes()))
}

fn refusal() -> Error {
    error!(OutOfMemory, "{}", io::Error::last_os_error())
}

pub(super) fn reserve(bytes: usize) -> Result<Span> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANON;
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    match unsafe { libc::mmap(ptr::null_mut(), bytes, libc::PROT_NONE, flags, -1, 0) } {
        libc::MAP_FAILED => Err(refusal()),
        start => Ok(Span { start: start.expose_provenance(), committed: 0, reserved: bytes }),
    }
}

impl PageSource for HostPages {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn allocate(&self, bytes: usize) -> Result<Span> {
        let bytes = whole_pages(bytes)?;
        let roomy = Some(bytes * HEADROOM).filter(|&roomy| rlimit::can_spare(roomy));
        let mut span = reserve(roomy.unwrap_or(bytes)).or_else(|_| reserve(bytes))?;
        // SAFETY: the reservation is new, at least `bytes` long, and known to nobody else.
        unsafe { self.extend(&mut span, bytes).inspect_err(|_| self.release(span))? };
        Ok(span)
    }

    unsafe fn extend(&self, span: &mut Span, bytes: usize) -> Result<()> {
        let shortfall = whole_pages(bytes)? - span.committed;
        let start: *mut u8 = ptr::with_exposed_provenance_mut(span.start + span.committed);
        // SAFETY: the caller owns the reservation, and this part of it holds nothing yet.
        unsafe {
            if libc::mprotect(start.cast(), shortfall, libc::PROT_READ | libc::PROT_WRITE) != 0 {
                return Err(refusal());
            }
            populate(start, shortfall);
        }
        span.committed += shortfall;
        Ok(())
    }

    #[cfg(target_os = "linux")]
    fn allocate_shared(&self, bytes: usize) -> Result<(Span, OwnedFd)> {
        super::shared_pages::create(whole_pages(bytes)?)
    }

    #[cfg(target_os = "linux")]
    fn map_shared(&self, memory: BorrowedFd<'_>, bytes: usize) -> Result<Span> {
        super::shared_pages::map_for_reading(memory, whole_pages(bytes)?)
    }

    unsafe fn release(&self, span: Span) {
        // SAFETY: the caller gives up the whole mapping.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(span.start), span.reserved) };
    }
}

/// Faulting the pages in now keeps later runs free of faults and the ledger true.
///
/// # Safety
/// The pages are writable, and hold nothing.
pub(super) unsafe fn populate(start: *mut u8, bytes: usize) {
    #[cfg(target_os = "linux")]
    // SAFETY: neither advice changes the contents; old kernels refuse the second.
    unsafe {
        libc::madvise(start.cast(), bytes, libc::MADV_HUGEPAGE);
        if libc::madvise(start.cast(), bytes, libc::MADV_POPULATE_WRITE) == 0 {
            return;
        }
    }
    for offset in (0..bytes).step_by(page_bytes()) {
        // SAFETY: the caller vouches for the range.
        unsafe { start.add(offset).write_volatile(0) };
    }
}

/// glibc keeps what is freed in the middle of its heap, unless it is asked.
pub(crate) fn return_free_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}
