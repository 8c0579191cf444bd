//! Finishing a run only if the process exits with the status 0, which no Python code gets to see.

use crate::failure::Outcome;
use crate::fork::without_gil;
use pyo3::prelude::*;
use std::path::PathBuf;

/// Where the C library does not tell the status, it finishes at once.
#[pyfunction]
pub fn finish_on_success(py: Python<'_>, folder: PathBuf, generation: u64) -> Outcome<()> {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if glibc::at_success(folder.clone(), generation) {
        return Ok(());
    }
    Ok(without_gil(py, || steadygraph::Publisher::finish_closed(&folder, generation))?)
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code)]
mod glibc {
    use std::ffi::{c_int, c_void};
    use std::io::Write;
    use std::path::PathBuf;

    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }

    /// Says whether the handler was registered.
    pub fn at_success(folder: PathBuf, generation: u64) -> bool {
        // SAFETY: The handler is given this pointer once, and Python never unloads an extension.
        unsafe { on_exit(finish, Box::into_raw(Box::new((folder, generation))).cast()) == 0 }
    }

    extern "C" fn finish(status: c_int, run: *mut c_void) {
        // SAFETY: It is the box that `at_success` has made.
        let (folder, generation) = *unsafe { Box::from_raw(run.cast::<(PathBuf, u64)>()) };
        let work = move || steadygraph::Publisher::finish_closed(&folder, generation);
        // This thread's own variables are gone by now.
        let thread = (status == 0).then(|| std::thread::Builder::new().spawn(work));
        if let Some(Ok(Ok(Err(cause)))) = thread.map(|thread| thread.map(|thread| thread.join())) {
            writeln!(std::io::stderr(), "steadygraph: the run was not marked finished: {cause}")
                .ok();
        }
    }
}
