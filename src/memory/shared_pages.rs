//! Host memory that other processes can map: a file that has no name, and that only its maker can write.
#![allow(unsafe_code)]

use super::page_bytes;
use super::region::Span;
use crate::error::{Error, Result, ensure, error};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fstat, ftruncate, memfd_create};
use rustix::process::{Resource, getrlimit};
use std::ffi::c_void;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{io, ptr};

/// Linux has it from 6.1 on. It gives huge pages even where shared memory gets none by default.
const MADV_COLLAPSE: libc::c_int = 25;

/// One page of 8-byte entries maps a huge page: 2 MiB with pages of 4 KiB, and 512 MiB with 64 KiB.
fn huge_page_bytes() -> usize {
    page_bytes() / 8 * page_bytes()
}

fn failed(cause: impl Into<io::Error>) -> Error {
    error!(OutOfMemory, "cannot map shared memory: {}", cause.into())
}

/// `bytes` are whole pages.
pub(super) fn create(bytes: usize) -> Result<(Span, OwnedFd)> {
    // A longer file would end the process with a signal.
    let is_allowed = getrlimit(Resource::Fsize).current.is_none_or(|most| bytes as u64 <= most);
    ensure!(is_allowed, OutOfMemory, "shared memory counts as a file, and `ulimit -f` is too low");
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = memfd_create("steadygraph-bank", flags).map_err(failed)?;
    ftruncate(&file, bytes as u64).map_err(failed)?;
    let span = map(file.as_fd(), bytes, libc::PROT_READ | libc::PROT_WRITE)?;
    let start: *mut u8 = ptr::with_exposed_provenance_mut(span.start);
    // SAFETY: the mapping is new, writable and this long, and no advice changes its contents.
    unsafe {
        // Only a range with a page in it can be collapsed.
        (0..bytes)
            .step_by(huge_page_bytes())
            .for_each(|offset| start.add(offset).write_volatile(0));
        libc::madvise(start.cast(), bytes, MADV_COLLAPSE);
        super::host::populate(start, bytes);
    }
    // Old kernels lack the last seal. Borrowers only ever map for reading in any case.
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW).ok();
    fcntl_add_seals(&file, SealFlags::FUTURE_WRITE).ok();
    Ok((span, file))
}

/// `bytes` are whole pages.
pub(super) fn map_for_reading(file: BorrowedFd<'_>, bytes: usize) -> Result<Span> {
    let length = fstat(file).map_err(failed)?.st_size;
    ensure!(length as usize == bytes, Mismatch, "a shared bank has {length} bytes, not {bytes}");
    let span = map(file, bytes, libc::PROT_READ)?;
    let start: *mut c_void = ptr::with_exposed_provenance_mut(span.start);
    // SAFETY: no advice changes the contents. Faulting the pages in keeps later runs free of faults.
    unsafe {
        libc::madvise(start, bytes, libc::MADV_HUGEPAGE);
        libc::madvise(start, bytes, libc::MADV_POPULATE_READ);
    }
    Ok(span)
}

/// The mapping starts at a multiple of a huge page, which it needs to get any.
fn map(file: BorrowedFd<'_>, bytes: usize, protection: libc::c_int) -> Result<Span> {
    let spare = if bytes < huge_page_bytes() { 0 } else { huge_page_bytes() };
    let room = super::host::reserve(bytes + spare)?;
    let start = room.start.next_multiple_of(spare.max(1));
    let at = |address: usize| ptr::with_exposed_provenance_mut::<c_void>(address);
    // SAFETY: all these addresses are part of the new reservation, which nobody else knows.
    unsafe {
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        if libc::mmap(at(start), bytes, protection, flags, file.as_raw_fd(), 0) == libc::MAP_FAILED
        {
            let cause = io::Error::last_os_error();
            libc::munmap(at(room.start), room.reserved);
            return Err(failed(cause));
        }
        libc::munmap(at(room.start), start - room.start);
        libc::munmap(at(start + bytes), room.start + spare - start);
    }
    Ok(Span { start, committed: bytes, reserved: bytes })
}
