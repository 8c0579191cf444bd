//! Releasing the GIL so that a fork finds no lock of the runtime taken.
//!
//! Python forks with the GIL held, so a call that keeps the GIL cannot be caught midway.

use crate::failure::Outcome;
use crate::{arrays, callback, loan, records};
use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::types::PyMapping;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use steadygraph::__python::Interrupt;
use steadygraph::{__python, DType, TensorView, Version};

/// Whether this is a forked child that has not used a model yet.
static IS_NEWBORN: AtomicBool = AtomicBool::new(false);

/// Works without the GIL, while forks wait.
pub fn released<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> T {
    py.detach(|| __python::between_forks(work))
}

/// For a restore. One that has to wait for a pin goes on in another thread, so that this one can
/// handle Ctrl-C, and starts again after each fork.
pub fn restoring<T: Send>(
    py: Python<'_>,
    work: impl Fn() -> steadygraph::Result<T> + Sync,
) -> Outcome<T> {
    const NAP: Duration = Duration::from_millis(2);
    let briefly = Interrupt { cancelled: None, pin_patience: Some(Duration::from_millis(50)) };
    match released(py, || briefly.during(&work)) {
        (Err(_), true) => {}
        (outcome, _) => return Ok(outcome?),
    }
    let cancelled = Arc::new(AtomicBool::new(false));
    let patiently = Interrupt { cancelled: Some(Arc::clone(&cancelled)), pin_patience: None };
    let again = || loop {
        match __python::between_forks(|| patiently.clone().during(&work)) {
            (Err(_), true) if !cancelled.load(Relaxed) => {}
            (outcome, _) => return outcome,
        }
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, again).map_err(PyErr::from)?;
        let mut signal = Ok(());
        while !thread.is_finished() {
            py.detach(|| std::thread::sleep(NAP));
            signal = signal.and_then(|()| py.check_signals());
            cancelled.store(signal.is_err(), Relaxed);
        }
        let outcome = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        signal?;
        Ok(outcome?)
    })
}

/// Does now what runs and restores would do on first use. An import or a cell lets go of the GIL
/// midway, and a child that another thread forked just then would wait for it for ever.
#[pyfunction]
pub fn prepare_for_forks(py: Python<'_>) -> Outcome<()> {
    loan::adapter(py)?;
    let version = records::version(py, Version::default())?;
    records::outputs(&version)?;
    let array = arrays::copy_of(py, &TensorView::new(&[0f32], &[1])?)?;
    arrays::type_of(&arrays::converted(&array, DType::F64)?);
    let _ = (version.is_instance_of::<PyMapping>(), version.is_instance_of::<PyUntypedArray>());
    Ok(())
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

/// The work that it waits for may need the GIL, to log.
#[pyfunction]
pub fn before_fork(py: Python<'_>) {
    py.detach(__python::before_fork);
}

#[pyfunction]
pub fn after_fork_in_parent() {
    __python::after_fork_in_parent();
}

#[pyfunction]
pub fn after_fork_in_child() {
    __python::after_fork_in_child();
    callback::forget_other_threads();
    IS_NEWBORN.store(true, Relaxed);
}
