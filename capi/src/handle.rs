//! Values that C owns through a pointer.
//!
//! Each starts with a tag for its type, since languages that hold all handles as plain pointers can
//! mix them up. The `unsafe` functions rely on the crate's contract.

use crate::arguments::{check_pointer, invalid, place};
use crate::status::guard;
use steadygraph::Result;

pub(crate) trait Handle: Sized {
    /// The name of the argument, which is that of the type without `sg_`.
    const NAME: &str;
    const TAG: [u8; 8];
}

#[repr(C, align(8))]
struct Tagged<T> {
    tag: [u8; 8],
    value: T,
}

#[inline(always)]
unsafe fn checked<T: Handle>(handle: *const T) -> Result<*mut Tagged<T>> {
    let tagged = handle.cast::<Tagged<T>>();
    check_pointer(tagged, T::NAME)?;
    // SAFETY: all handles start with a tag.
    if unsafe { tagged.cast::<[u8; 8]>().read() } != T::TAG {
        return Err(invalid(T::NAME, format_args!("is not an `sg_{}`", T::NAME)));
    }
    Ok(tagged.cast_mut())
}

/// Gives C what `make` makes, or null if that fails.
pub(crate) unsafe fn create<T: Handle>(
    handle: *mut *mut T,
    make: impl FnOnce() -> Result<T>,
) -> Result<()> {
    // SAFETY: the crate's contract.
    let handle = unsafe { place(handle, T::NAME) }?.write(std::ptr::null_mut());
    *handle = Box::into_raw(Box::new(Tagged { tag: T::TAG, value: make()? })).cast();
    Ok(())
}

pub(crate) unsafe fn shared<'a, T: Handle>(handle: *const T) -> Result<&'a T> {
    // SAFETY: the tag shows that `create` made it for this type.
    unsafe { Ok(&(*checked(handle)?).value) }
}

/// Null stands for the default.
pub(crate) unsafe fn cloned_or_default<T: Handle + Clone + Default>(handle: *const T) -> Result<T> {
    // SAFETY: the crate's contract.
    if handle.is_null() { Ok(T::default()) } else { unsafe { shared(handle) }.cloned() }
}

#[inline(always)]
pub(crate) unsafe fn exclusive<'a, T: Handle>(handle: *mut T) -> Result<&'a mut T> {
    // SAFETY: as for `shared`, and the header allows one thread at a time to change a handle.
    unsafe { Ok(&mut (*checked(handle)?).value) }
}

/// A handle of another type is left alone, and `sg_last_error` says so.
pub(crate) unsafe fn free<T: Handle>(handle: *mut T) {
    if !handle.is_null() {
        // SAFETY: the tag shows that `create` boxed it, and C gives it up.
        guard(|| unsafe { checked(handle).map(|tagged| drop(Box::from_raw(tagged))) });
    }
}
