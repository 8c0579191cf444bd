//! The thread that keeps a model on the newest checkpoint.
//!
//! Its waits hold up no fork: the only lock that they take is one that a child leaves alone.

use crate::failure::{Failure, Outcome};
use crate::{graph, records};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use std::time::Duration;
use steadygraph::{FollowUpdate, Version};

/// A forked child may only drop it.
#[pyclass(frozen, module = "steadygraph._native")]
pub struct Follower(pub steadygraph::Follower);

/// The version that was waited for, or else whether it may still come.
type Awaited<'py> = Outcome<(Option<Bound<'py, PyAny>>, bool)>;

impl Follower {
    fn wait<'py>(
        &self,
        py: Python<'py>,
        seconds: f64,
        is_awaited: impl Fn(Version) -> bool + Send,
    ) -> Awaited<'py> {
        let timeout = graph::duration("timeout", seconds)?;
        Ok(match py.detach(|| self.0.wait_until(timeout, is_awaited)) {
            FollowUpdate::Newer(version) => (Some(records::version(py, version)?), false),
            update => (None, update == FollowUpdate::Pending),
        })
    }
}

#[pymethods]
impl Follower {
    fn status<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let status = self.0.status();
        let error = status.last_error.map(|error| PyErr::from(Failure::from(error)).into_value(py));
        let seconds = |duration: Option<Duration>| duration.map(|duration| duration.as_secs_f64());
        let fields = (
            records::version(py, status.version)?,
            status.restores,
            status.refused,
            status.stale_for.as_secs_f64(),
            error,
            status.finished,
            seconds(status.age),
            seconds(status.restore_time),
            status.held_step,
            status.restorer,
            PyTuple::new(py, status.stragglers)?,
        );
        records::make(py, "FollowStatus", fields)
    }

    fn wait_newer<'py>(&self, py: Python<'py>, sequence: u64, seconds: f64) -> Awaited<'py> {
        self.wait(py, seconds, move |version| version.sequence() > sequence)
    }

    fn wait_for<'py>(&self, py: Python<'py>, step: u64, seconds: f64) -> Awaited<'py> {
        self.wait(py, seconds, move |version| version.step() >= Some(step))
    }

    /// Says whether it has restored a checkpoint.
    fn wait_for_first(&self, py: Python<'_>, seconds: f64) -> Outcome<bool> {
        let timeout = graph::duration("wait", seconds)?;
        Ok(py.detach(|| self.0.wait_for_first(timeout)))
    }

    /// Raises the reason why nothing was restored in this time.
    fn time_out(&self, seconds: f64) -> Outcome<()> {
        Err(self.0.timeout_error(graph::duration("wait", seconds)?).into())
    }

    fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}
