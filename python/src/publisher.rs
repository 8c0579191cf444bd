//! Writing the checkpoints that workers follow.

use crate::borrowed::{BorrowedTensors, Named, named};
use crate::daemon::protected;
use crate::failure::{Failure, Outcome, claim, refusal};
use crate::fork::without_gil;
use pyo3::prelude::*;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use steadygraph::{Device, ErrorKind};

#[pyclass(frozen, module = "steadygraph._native")]
pub struct Publisher {
    /// `None` once it is closed.
    inner: Mutex<Option<steadygraph::Publisher>>,
    /// The process is ending, so nothing may be left to the background.
    is_exiting: AtomicBool,
    #[pyo3(get)]
    generation: u64,
}

impl Publisher {
    /// Works on it without the GIL, and lets go of it before that is taken back: a daemon thread may
    /// never get it. At exit, the main thread and a daemon thread that still publishes take turns.
    fn claimed<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Option<steadygraph::Publisher>) -> Outcome<T> + Send,
    ) -> Outcome<T> {
        without_gil(py, || match self.is_exiting.load(Relaxed) {
            true => work(&mut self.inner.lock().unwrap_or_else(PoisonError::into_inner)),
            false => work(&mut *claim(&self.inner, "publisher")?),
        })
    }

    pub fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut steadygraph::Publisher) -> steadygraph::Result<T> + Send,
    ) -> Outcome<T> {
        self.claimed(py, |publisher| {
            let closed = || refusal(ErrorKind::InvalidArgument, "the publisher is closed");
            let publisher = publisher.as_mut().ok_or_else(closed)?;
            let done = work(publisher)?;
            if self.is_exiting.load(Relaxed) {
                publisher.flush()?;
            }
            Ok(done)
        })
    }
}

#[pymethods]
impl Publisher {
    #[new]
    fn new(
        py: Python<'_>,
        #[pyo3(from_py_with = protected)] location: PathBuf,
        keep: usize,
        background: bool,
        deltas: bool,
        allow_infinite: Vec<String>,
    ) -> Outcome<Self> {
        let inner = without_gil(py, || {
            Ok::<_, Failure>(steadygraph::Publisher::new(location)?.deltas(deltas))
        })?;
        let inner = inner.keep(keep);
        let inner = allow_infinite.iter().fold(inner, |inner, name| inner.allow_infinite(name));
        let inner = if background { inner.in_background() } else { inner };
        Ok(Self {
            generation: inner.generation(),
            inner: Mutex::new(Some(inner)),
            is_exiting: false.into(),
        })
    }

    fn publish(
        &self,
        py: Python<'_>,
        tensors: Named<'_>,
        step: u64,
    ) -> Outcome<std::ffi::OsString> {
        let borrowed = BorrowedTensors::of_all(&tensors, Device::Cpu)?;
        let views = named(&tensors, &borrowed);
        Ok(self.with(py, |publisher| publisher.publish(views, step))?.into())
    }

    fn flush(&self, py: Python<'_>) -> Outcome<()> {
        self.with(py, steadygraph::Publisher::flush)
    }

    /// It stays open, for daemon threads and for later exit handlers.
    fn flush_at_exit(&self, py: Python<'_>) -> Outcome<()> {
        self.is_exiting.store(true, Relaxed);
        self.claimed(py, |publisher| Ok(publisher.iter_mut().try_for_each(|open| open.flush())?))
    }

    fn retention_error(&self, py: Python<'_>) -> Outcome<Option<PyErr>> {
        let error = self.with(py, |publisher| Ok(publisher.retention_error()))?;
        Ok(error.map(|error| Failure::from(error).into()))
    }

    fn close(&self, py: Python<'_>, finish: bool) -> Outcome<()> {
        self.claimed(py, |publisher| {
            let Some(mut publisher) = publisher.take() else { return Ok(()) };
            Ok(if finish { publisher.finish() } else { publisher.flush() }?)
        })
    }
}

#[pyfunction]
pub fn finish_closed(py: Python<'_>, folder: PathBuf, generation: u64) -> Outcome<()> {
    Ok(without_gil(py, || steadygraph::Publisher::finish_closed(&folder, generation))?)
}

#[pyfunction]
pub fn hold(
    py: Python<'_>,
    #[pyo3(from_py_with = protected)] location: PathBuf,
    step: u64,
) -> Outcome<std::ffi::OsString> {
    Ok(without_gil(py, || steadygraph::hold(location, step))?.into())
}

#[pyfunction]
pub fn release(
    py: Python<'_>,
    #[pyo3(from_py_with = protected)] location: PathBuf,
) -> Outcome<Option<u64>> {
    Ok(without_gil(py, || steadygraph::release(location))?)
}
