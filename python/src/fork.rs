//! Releasing the GIL so that a fork finds no lock of the runtime taken.
//!
//! Python forks with the GIL held, so a call that keeps the GIL cannot be caught midway.

use pyo3::prelude::*;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use steadygraph::__python;

/// Whether this is a forked child that has not used a model yet.
static IS_NEWBORN: AtomicBool = AtomicBool::new(false);

/// Works without the GIL, while forks wait.
pub fn released<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> T {
    py.detach(|| __python::between_forks(work))
}

/// Starts a child's followers again. It is put off until a model is used, since most children, such
/// as a data loader's, never do.
#[inline]
pub fn resume_following(py: Python<'_>) -> PyResult<()> {
    if IS_NEWBORN.load(Relaxed) {
        IS_NEWBORN.store(false, Relaxed);
        py.import("steadygraph._follower")?.call_method0("restart_all")?;
    }
    Ok(())
}

#[pyfunction]
pub fn before_fork() {
    __python::before_fork();
}

#[pyfunction]
pub fn after_fork_in_parent() {
    __python::after_fork_in_parent();
}

#[pyfunction]
pub fn after_fork_in_child() {
    __python::after_fork_in_child();
    IS_NEWBORN.store(true, Relaxed);
}
