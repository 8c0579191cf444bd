//! Daemon threads that are inside one of our calls when the interpreter ends.
//!
//! Before 3.14, Python ends such a thread with `pthread_exit` once it asks for the GIL. That can
//! happen in any Python code that we call, in NumPy, or as an object is freed. Under glibc it
//! unwinds the stack, and Rust's frames then abort the process, or free objects without the GIL.
//! So we stop the thread for good before anything is unwound, as Python 3.14 does.

use pyo3::prelude::*;

/// Makes this thread safe. Each call does this before it can run Python.
#[inline]
pub fn protect() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    glibc::HANDLER.try_with(glibc::Handler::arm).ok();
}

/// For an argument whose conversion may run Python, as that of a path or a mapping does.
#[inline]
pub fn protected<'py, T: FromPyObjectOwned<'py>>(argument: &Bound<'py, PyAny>) -> PyResult<T> {
    protect();
    argument.extract().map_err(Into::into)
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code)]
mod glibc {
    use std::ffi::{c_int, c_void};
    use std::time::Duration;

    /// Room for a `_pthread_cleanup_buffer`, whose last word points at the one pushed before it.
    type Buffer = [usize; 4];

    unsafe extern "C" {
        fn _pthread_cleanup_push(
            buffer: *mut Buffer,
            handler: extern "C" fn(*mut c_void),
            argument: *mut c_void,
        );
        fn _pthread_cleanup_pop(buffer: *mut Buffer, execute: c_int);
    }

    /// `pthread_exit` calls a cleanup handler once the stack has been unwound past its buffer. This
    /// one's buffer is on the heap, which counts as passed from the start.
    pub struct Handler(*mut Buffer);

    thread_local!(pub static HANDLER: Handler = Handler(Box::into_raw(Box::default())));

    impl Handler {
        /// Pushes it unless the thread has a handler. Any `longjmp`, by which libjpeg and libpng
        /// report errors, drops the list of handlers.
        #[inline]
        pub fn arm(&self) {
            let (mut probe, nothing) = (Buffer::default(), std::ptr::null_mut());
            // SAFETY: each buffer lives until it is popped.
            unsafe {
                _pthread_cleanup_push(&raw mut probe, stop_if_python_has_ended, nothing);
                _pthread_cleanup_pop(&raw mut probe, 0);
                if probe[3] == 0 {
                    _pthread_cleanup_push(self.0, stop_if_python_has_ended, nothing);
                }
            }
        }
    }

    impl Drop for Handler {
        fn drop(&mut self) {
            // SAFETY: the buffer is a box. It has none before it, so popping it empties the list.
            unsafe {
                _pthread_cleanup_pop(self.0, 0);
                drop(Box::from_raw(self.0));
            }
        }
    }

    /// Until then, a thread that exits does so of its own will, and may be waited for.
    extern "C" fn stop_if_python_has_ended(_: *mut c_void) {
        // SAFETY: it only reads a flag, and needs no GIL.
        while unsafe { pyo3::ffi::Py_IsInitialized() } == 0 {
            std::thread::sleep(Duration::MAX);
        }
    }
}
