//! Blocks that other processes can map. Each is one allocation, which the driver exports as a descriptor
//! and frees once no process has it mapped.

use super::mapped::{granule_of, location, properties, reserve, unreserve};
use crate::backend::cuda::context::{Card, Current};
use crate::backend::cuda::driver::{call, get, retry, sys};
use crate::error::Result;
use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use sys::CUmemAccess_flags as Access;

const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// What a block of this size takes from the GPU.
pub(super) fn whole_granules(card: Card, bytes: usize) -> Result<usize> {
    Ok(bytes.next_multiple_of(granule_of(card)?))
}

pub(super) fn create(_: &Current, card: Card, bytes: usize) -> Result<(Range<usize>, OwnedFd)> {
    let exportable =
        sys::CUmemAllocationProp { requestedHandleTypes: DESCRIPTOR, ..properties(card.handle) };
    // SAFETY: the properties outlive the call.
    let memory = Allocation(unsafe { get!(cuMemCreate(bytes, &exportable, 0)) }?);
    let mut descriptor: c_int = -1;
    // SAFETY: the driver leaves a new descriptor there, which is ours to close.
    let descriptor = unsafe {
        call!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), memory.0, DESCRIPTOR, 0))?;
        libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
        OwnedFd::from_raw_fd(descriptor)
    };
    Ok((memory.map(card, bytes, Access::CU_MEM_ACCESS_FLAGS_PROT_READWRITE)?, descriptor))
}

pub(super) fn map_for_reading(
    _: &Current,
    card: Card,
    descriptor: BorrowedFd<'_>,
    bytes: usize,
) -> Result<Range<usize>> {
    let as_pointer = std::ptr::without_provenance_mut(descriptor.as_raw_fd() as usize);
    // SAFETY: the driver takes the descriptor's number in the place of a pointer, and checks it.
    let memory =
        Allocation(unsafe { get!(cuMemImportFromShareableHandle(as_pointer, DESCRIPTOR)) }?);
    memory.map(card, bytes, Access::CU_MEM_ACCESS_FLAGS_PROT_READ)
}

/// No work on the addresses is pending.
pub(super) fn unmap(addresses: Range<usize>) {
    // SAFETY: the driver refuses anything but a whole mapping.
    unsafe { retry!(cuMemUnmap(addresses.start as u64, addresses.len())) }.ok();
    unreserve(addresses);
}

/// A handle to physical memory. A mapping keeps the memory without it.
struct Allocation(sys::CUmemGenericAllocationHandle);

impl Allocation {
    fn map(self, card: Card, bytes: usize, flags: Access) -> Result<Range<usize>> {
        let addresses = reserve(bytes)?;
        let (start, access) = (
            addresses.start as u64,
            sys::CUmemAccessDesc { location: location(card.handle), flags },
        );
        // SAFETY: the addresses have just been reserved.
        unsafe {
            call!(cuMemMap(start, bytes, 0, self.0, 0))
                .inspect_err(|_| unreserve(addresses.clone()))?;
            call!(cuMemSetAccess(start, bytes, &access, 1))
                .inspect_err(|_| unmap(addresses.clone()))?;
        }
        Ok(addresses)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle.
        unsafe { retry!(cuMemRelease(self.0)) }.ok();
    }
}
