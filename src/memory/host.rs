//! The host's page source: anonymous mappings.
#![allow(unsafe_code)]

use super::human_bytes;
use super::region::{PageSource, Span};
use crate::device::Device;
use crate::error::{Error, Result, ensure, error};
use std::{io, ptr};

/// Addresses are cheap, so a reservation leaves room to grow in place.
pub(super) const HEADROOM: usize = 4;

pub(crate) struct HostPages;

fn system_value(name: libc::c_int) -> Option<usize> {
    // SAFETY: `sysconf` only reads.
    usize::try_from(unsafe { libc::sysconf(name) }).ok()
}

pub(crate) fn page_bytes() -> usize {
    system_value(libc::_SC_PAGESIZE).unwrap_or(1 << 16)
}

pub(super) fn capacity() -> usize {
    system_value(libc::_SC_PHYS_PAGES).map_or(1 << 46, |pages| pages * page_bytes())
}

fn whole_pages(bytes: usize) -> Result<usize> {
    ensure!(bytes <= capacity(), OutOfMemory, "the machine has {} in all", human_bytes(capacity()));
    Ok(bytes.next_multiple_of(page_bytes()))
}

fn refusal() -> Error {
    error!(OutOfMemory, "{}", io::Error::last_os_error())
}

fn reserve(bytes: usize) -> Result<Span> {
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
        let mut span = reserve(bytes * HEADROOM).or_else(|_| reserve(bytes))?;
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

    unsafe fn release(&self, span: Span) {
        // SAFETY: the caller gives up the whole mapping.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(span.start), span.reserved) };
    }
}

/// Faulting the pages in now keeps later runs free of faults and the ledger true.
///
/// # Safety
/// The pages are writable, and hold nothing.
unsafe fn populate(start: *mut u8, bytes: usize) {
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

/// Unmaps the program's own code and constants, which come back from the page cache as they are used.
///
/// The kernel maps far more around each page than is run, so what starting up has touched would
/// otherwise be most of a small worker's resident memory. A debugger's breakpoints are lost.
#[cfg(feature = "cli")]
pub(crate) fn unmap_idle_code() {
    #[cfg(target_os = "linux")]
    {
        unsafe extern "C" fn unmap(
            object: *mut libc::dl_phdr_info,
            _: usize,
            _: *mut libc::c_void,
        ) -> libc::c_int {
            // SAFETY: the loader describes an object that is loaded, with that many headers.
            let (base, headers) = unsafe {
                (
                    (*object).dlpi_addr,
                    std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into()),
                )
            };
            for header in headers
                .iter()
                .filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_W == 0)
            {
                let start = (base + header.p_vaddr) as usize;
                let end = (start + header.p_filesz as usize) / page_bytes() * page_bytes();
                let start = start.next_multiple_of(page_bytes());
                // SAFETY: these whole pages are never written, so the file holds the same bytes.
                unsafe {
                    libc::madvise(
                        ptr::without_provenance_mut(start),
                        end.saturating_sub(start),
                        libc::MADV_DONTNEED,
                    )
                };
            }
            // The first object is the program.
            1
        }
        // SAFETY: the callback takes no data.
        unsafe { libc::dl_iterate_phdr(Some(unmap), ptr::null_mut()) };
    }
}
