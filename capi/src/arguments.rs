//! Checks what C passes, and gives it Rust's types. Each `name` is the argument's in the header.
//!
//! The `unsafe` functions rely on the crate's contract for their pointers.

use std::ffi::{CStr, OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;
use steadygraph::{Error, ErrorKind, Result};

#[cold]
pub(crate) fn invalid(name: &str, fault: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, format!("`{name}` {fault}"))
}

#[inline(always)]
pub(crate) fn check_pointer<T>(pointer: *const T, name: &str) -> Result<()> {
    if pointer.is_null() {
        Err(invalid(name, "is null"))
    } else if !pointer.is_aligned() {
        Err(invalid(name, "is not aligned for its type"))
    } else {
        Ok(())
    }
}

/// The place for a result, which may be uninitialised.
#[inline(always)]
pub(crate) unsafe fn place<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut MaybeUninit<T>> {
    check_pointer(pointer, name)?;
    // SAFETY: the crate's contract.
    Ok(unsafe { &mut *pointer.cast() })
}

/// The place for a result that the caller may not want.
pub(crate) unsafe fn optional_place<'a, T>(
    pointer: *mut T,
    name: &str,
) -> Result<Option<&'a mut MaybeUninit<T>>> {
    // SAFETY: the crate's contract.
    (!pointer.is_null()).then(|| unsafe { place(pointer, name) }).transpose()
}

#[inline(always)]
pub(crate) unsafe fn array<'a, T>(first: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    check_pointer(first, name)?;
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(invalid(name, format_args!("cannot have a length of {count}")));
    }
    // SAFETY: the crate's contract.
    Ok(unsafe { std::slice::from_raw_parts(first, count) })
}

/// Gives C an array that a handle owns.
pub(crate) unsafe fn lend_array<T>(
    items: &[T],
    first: *mut *const T,
    count: *mut usize,
) -> Result<()> {
    // SAFETY: the crate's contract.
    let (first, count) = unsafe { (place(first, "tensors")?, place(count, "count")?) };
    first.write(if items.is_empty() { std::ptr::null() } else { items.as_ptr() });
    count.write(items.len());
    Ok(())
}

pub(crate) unsafe fn path<'a>(pointer: *const c_char, name: &str) -> Result<&'a Path> {
    check_pointer(pointer, name)?;
    // SAFETY: the crate's contract.
    match unsafe { CStr::from_ptr(pointer) }.to_bytes() {
        [] => Err(invalid(name, "is empty")),
        bytes => Ok(Path::new(OsStr::from_bytes(bytes))),
    }
}

pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    check_pointer(pointer, name)?;
    // SAFETY: the crate's contract.
    unsafe { CStr::from_ptr(pointer) }.to_str().map_err(|_| invalid(name, "is not UTF-8"))
}

/// The number in one of our enums. C may pass any, so they come as `MaybeUninit`, which cbindgen
/// writes as the plain enum.
#[inline(always)]
pub(crate) unsafe fn number<E>(given: MaybeUninit<E>) -> u32 {
    const { assert!(size_of::<E>() == size_of::<u32>()) };
    // SAFETY: C has passed an integer of this size.
    unsafe { std::mem::transmute_copy(&given) }
}

/// A time that is too long to count, such as `INFINITY`, never ends.
pub(crate) fn duration(seconds: f64, name: &str) -> Result<Duration> {
    if seconds >= 0.0 {
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    } else {
        Err(invalid(name, format_args!("must be 0 or more seconds, not {seconds}")))
    }
}
