//! Turns errors and panics into a code, and a message for the calling thread.

use crate::arguments::number;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::LocalKey;
use steadygraph::{ErrorKind, Result};

/// How a call ended: `SG_OK`, or the kind of its error. Messages may change; these codes do not.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum sg_status {
    SG_OK = 0,
    /// An argument or option is null, or makes no sense.
    SG_INVALID_ARGUMENT = 1,
    /// A model's file breaks a rule of shapes, types or names.
    SG_INVALID_GRAPH = 2,
    /// A run's inputs have the wrong count, names, type or shape, or an index that is out of range.
    SG_INVALID_INPUT = 3,
    /// The request is valid, but this release or this build cannot do it.
    SG_UNSUPPORTED = 4,
    /// A checkpoint ends early or changed while it was read. Its writer may still be at work.
    SG_INCOMPLETE = 5,
    /// A checkpoint is malformed or fails its checksums.
    SG_CORRUPT = 6,
    /// A checkpoint's names, shapes or types are not the model's.
    SG_MISMATCH = 7,
    /// A weight is NaN or infinite.
    SG_NON_FINITE = 8,
    /// The model was exported in a way that would leave weights stale after a restore.
    SG_NOT_RESTORABLE = 9,
    /// Someone else holds what is needed, such as a pinned version.
    SG_BUSY = 10,
    /// The memory cannot be had.
    SG_OUT_OF_MEMORY = 11,
    /// A GPU or its driver is missing, or has failed.
    SG_DEVICE = 12,
    /// A file or folder does not exist.
    SG_NOT_FOUND = 13,
    /// Any other failure of the operating system.
    SG_IO = 14,
    /// The library has a bug. Free the handles that the call was given, and please report it.
    SG_PANIC = 15,
}

use sg_status::*;

const KINDS: [(sg_status, Option<ErrorKind>, &CStr); 16] = [
    (SG_OK, None, c"Ok"),
    (SG_INVALID_ARGUMENT, Some(ErrorKind::InvalidArgument), c"InvalidArgument"),
    (SG_INVALID_GRAPH, Some(ErrorKind::InvalidGraph), c"InvalidGraph"),
    (SG_INVALID_INPUT, Some(ErrorKind::InvalidInput), c"InvalidInput"),
    (SG_UNSUPPORTED, Some(ErrorKind::Unsupported), c"Unsupported"),
    (SG_INCOMPLETE, Some(ErrorKind::Incomplete), c"Incomplete"),
    (SG_CORRUPT, Some(ErrorKind::Corrupt), c"Corrupt"),
    (SG_MISMATCH, Some(ErrorKind::Mismatch), c"Mismatch"),
    (SG_NON_FINITE, Some(ErrorKind::NonFinite), c"NonFinite"),
    (SG_NOT_RESTORABLE, Some(ErrorKind::NotRestorable), c"NotRestorable"),
    (SG_BUSY, Some(ErrorKind::Busy), c"Busy"),
    (SG_OUT_OF_MEMORY, Some(ErrorKind::OutOfMemory), c"OutOfMemory"),
    (SG_DEVICE, Some(ErrorKind::Device), c"Device"),
    (SG_NOT_FOUND, Some(ErrorKind::NotFound), c"NotFound"),
    (SG_IO, Some(ErrorKind::Io), c"Io"),
    (SG_PANIC, None, c"Panic"),
];

impl From<ErrorKind> for sg_status {
    fn from(kind: ErrorKind) -> Self {
        KINDS.iter().find(|row| row.1 == Some(kind)).map_or(SG_UNSUPPORTED, |row| row.0)
    }
}

/// Holds a text that C borrows until the thread's next call of the same kind.
pub(crate) type TextSlot = LocalKey<RefCell<CString>>;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// A name from a file may hold a zero byte, which would cut the text short.
pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Puts the text in the slot. A thread that is ending has no slots left, and gets an empty text.
pub(crate) fn lend_text(slot: &'static TextSlot, text: &str) -> *const c_char {
    let store = |slot: &RefCell<CString>| {
        slot.replace(c_string(text));
        slot.borrow().as_ptr()
    };
    slot.try_with(store).unwrap_or(c"".as_ptr())
}

/// Runs the body of an exported function. It touches the thread's slots only if that fails.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> sg_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => SG_OK,
        failure => report(failure),
    }
}

#[cold]
fn report(failure: std::thread::Result<Result<()>>) -> sg_status {
    let (status, message) = match failure {
        Ok(Ok(())) => return SG_OK,
        Ok(Err(error)) => (error.kind().into(), error.to_string()),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            (SG_PANIC, format!("steadygraph has panicked; please report this: {text}"))
        }
    };
    lend_text(&LAST_ERROR, &message);
    status
}

/// The message of this thread's last failed call, or "". It lasts until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn sg_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The name that the code has in Rust and Python, such as "NotFound", or else "Unknown".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_status_name(status: MaybeUninit<sg_status>) -> *const c_char {
    // SAFETY: the crate's contract.
    let status = unsafe { number(status) };
    KINDS.iter().find(|row| row.0 as u32 == status).map_or(c"Unknown", |row| row.2).as_ptr()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_code_and_a_message() {
        assert_eq!(guard(|| panic!("index {}\0 is wrong", 7)), SG_PANIC);
        // SAFETY: the message lasts until the next failure.
        let message = unsafe { CStr::from_ptr(sg_last_error()) }.to_str().unwrap();
        assert!(message.ends_with("index 7\\0 is wrong"), "{message}");
    }

    /// `ErrorKind` is not exhaustive, so the compiler would not point to a kind that has no code.
    #[test]
    fn every_kind_of_error_has_a_code_under_its_name() {
        let listed = include_str!("../../interface/rust.txt").lines();
        let variants = listed.filter_map(|line| line.strip_prefix("ErrorKind:   "));
        let with_kinds = KINDS.iter().filter_map(|row| Some((row.1?, row.2.to_str().ok()?)));
        assert!(with_kinds.clone().all(|(kind, name)| format!("{kind:?}") == name));
        assert_eq!(Vec::from_iter(variants), Vec::from_iter(with_kinds.map(|pair| pair.1)));
    }
}
