//! Releasing the GIL so that a fork finds no lock of the runtime taken.
//!
//! Python forks with the GIL held, so a call that keeps the GIL cannot be caught midway.

use crate::failure::Outcome;
use crate::{arrays, borrowed, callback, daemon, records};
use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::types::PyMapping;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};
use steadygraph::__python::Interrupt;
use steadygraph::{__python, DType, TensorView, Version};

/// Whether this is a forked child that has not used a model yet.
static IS_NEW_CHILD: AtomicBool = AtomicBool::new(false);

/// Works without the GIL, while forks wait.
pub fn without_gil<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> T {
    daemon::protect();
    py.detach(|| __python::between_forks(work))
}

/// For a restore. One that has to wait for a pin or a remote store goes on in another thread, so
/// that this one can handle Ctrl-C, and starts again after each fork that it gives way to.
pub fn restoring<T: Send>(
    py: Python<'_>,
    is_remote: bool,
    work: impl Fn() -> steadygraph::Result<T> + Sync,
) -> Outcome<T> {
    let (briefly, started) = (Interrupt { is_brief: true, ..Interrupt::default() }, Instant::now());
    match (!is_remote).then(|| without_gil(py, || briefly.during(&work))) {
        None | Some((Err(_), true)) => {}
        Some((outcome, _)) => return Ok(outcome?),
    }
    until_signal(py, |cancelled| {
        let mut waited_before = Duration::ZERO;
        loop {
            let interrupt = Interrupt {
                cancelled: Some(Arc::clone(&cancelled)),
                waited_before,
                ..Interrupt::default()
            };
            match __python::between_forks(|| interrupt.during(&work)) {
                (Err(_), true) if !cancelled.load(Relaxed) => waited_before = started.elapsed(),
                (outcome, _) => return outcome,
            }
        }
    })
}

/// Works in another thread, and sets the flag that the work is given once a signal handler raises.
pub fn until_signal<T: Send>(
    py: Python<'_>,
    work: impl FnOnce(Arc<AtomicBool>) -> steadygraph::Result<T> + Send,
) -> Outcome<T> {
    daemon::protect();
    let (cancelled, is_done, caller) =
        (Arc::new(AtomicBool::new(false)), AtomicBool::new(false), thread::current());
    thread::scope(|scope| {
        let work = || {
            let outcome = work(Arc::clone(&cancelled));
            is_done.store(true, Relaxed);
            caller.unpark();
            outcome
        };
        let other = thread::Builder::new().spawn_scoped(scope, work).map_err(PyErr::from)?;
        let mut signal = Ok(());
        while !is_done.load(Relaxed) && !other.is_finished() {
            py.detach(|| thread::park_timeout(Duration::from_millis(20)));
            signal = signal.and_then(|()| py.check_signals());
            cancelled.store(signal.is_err(), Relaxed);
        }
        let outcome = other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        signal?;
        Ok(outcome?)
    })
}

/// Does now what runs and restores would do on first use. An import or a cell lets go of the GIL
/// midway, and a child that another thread forked just then would wait for it for ever.
#[pyfunction]
pub fn prepare_for_forks(py: Python<'_>) -> Outcome<()> {
    daemon::protect();
    borrowed::adapter(py)?;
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
    daemon::protect();
    if IS_NEW_CHILD.load(Relaxed) {
        IS_NEW_CHILD.store(false, Relaxed);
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
    IS_NEW_CHILD.store(true, Relaxed);
}
