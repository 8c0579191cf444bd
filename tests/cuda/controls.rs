//! The stand-in's counters, settings and failures. Without it, each of these panics.
#![allow(unsafe_code)]

use cudarc::driver::sys;
use std::ffi::{CStr, CString, c_char};

pub(crate) const INVALID_VALUE: i32 = 1;
pub(crate) const OUT_OF_MEMORY: i32 = 2;
/// The context is lost for good.
pub(crate) const ILLEGAL_ADDRESS: i32 = 700;

/// # Safety
/// `F` is the function's type in `standin/api.h`.
unsafe fn control<F: Copy>(name: &str) -> F {
    // SAFETY: passed on from the caller.
    *unsafe { sys::culib().get(name) }.expect("this test needs the stand-in driver")
}

/// Lets this thread begin one capture. A real driver needs no such leave.
pub(crate) fn allow_capture() {
    // SAFETY: that is its type.
    if let Ok(allow) = unsafe { sys::culib().get::<extern "C" fn()>("standin_allow_capture") } {
        allow();
    }
}

pub(crate) fn require() {
    count("calls");
}

/// Over all devices.
pub(crate) fn count(what: &str) -> usize {
    count_on(what, -1)
}

pub(crate) fn count_on(what: &str, device: i32) -> usize {
    // SAFETY: that is its type.
    let count: extern "C" fn(*const c_char, i32) -> i64 = unsafe { control("standin_count") };
    count(CString::new(what).unwrap().as_ptr(), device) as usize
}

/// By how much some totals rise.
pub(crate) fn rise<const N: usize>(totals: [&str; N], work: impl FnOnce()) -> [usize; N] {
    let before = totals.map(count);
    work();
    std::array::from_fn(|index| count(totals[index]) - before[index])
}

/// All that a process can leak.
pub(crate) fn levels() -> [(&'static str, usize); 6] {
    ["device_bytes", "pinned_bytes", "address_bytes", "contexts", "objects", "pending"]
        .map(|level| (level, count(level)))
}

pub(crate) fn set(what: &CStr, value: usize) {
    // SAFETY: that is its type.
    let set: extern "C" fn(*const c_char, i64) = unsafe { control("standin_set") };
    set(what.as_ptr(), value as i64);
}

/// Lets `skip` calls of a function, or of any, pass, and then fails `times` of them.
pub(crate) fn fail(function: Option<&CStr>, skip: usize, times: i64, code: i32) {
    // SAFETY: that is its type.
    let fail: extern "C" fn(*const c_char, i64, i64, i32) = unsafe { control("standin_fail") };
    fail(function.map_or(std::ptr::null(), CStr::as_ptr), skip as i64, times, code);
}

pub(crate) fn last_failed() -> &'static str {
    // SAFETY: that is its type, and it gives a static string.
    unsafe {
        let name: extern "C" fn() -> *const c_char = control("standin_last_failed");
        CStr::from_ptr(name()).to_str().unwrap()
    }
}
