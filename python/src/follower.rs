//! The thread that keeps a model on the newest checkpoint.

use crate::failure::{Failure, Outcome, lock};
use crate::{fork, graph, records};
use pyo3::prelude::*;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use steadygraph::FollowStatus;

/// It is shared with the threads that wait on it, and is `None` once it is closed. A forked child
/// may only drop it.
#[pyclass(frozen, module = "steadygraph._native")]
pub struct Follower(Mutex<Option<Arc<steadygraph::Follower>>>);

impl Follower {
    pub fn new(follower: steadygraph::Follower) -> Self {
        Self(Mutex::new(Some(Arc::new(follower))))
    }
}

#[pymethods]
impl Follower {
    fn status<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Some(status) = lock(&self.0).as_ref().map(|open| open.status()) else {
            return Ok(None);
        };
        let FollowStatus { version, restores, refused, stale_for, last_error, finished, .. } =
            status;
        let error = last_error.map(|error| PyErr::from(Failure::from(error)).into_value(py));
        let (version, stale_for) = (records::version(py, version)?, stale_for.as_secs_f64());
        let fields = (version, restores, refused, stale_for, error, finished);
        records::make(py, "FollowStatus", fields).map(Some)
    }

    /// Returns once it has restored a version after this one, or has finished, or the time is up.
    fn wait(&self, py: Python<'_>, sequence: u64, seconds: f64) -> Outcome<()> {
        let timeout = graph::duration("timeout", seconds)?;
        let Some(follower) = lock(&self.0).clone() else { return Ok(()) };
        let seen = follower.status().version;
        if seen.sequence() <= sequence {
            // It holds up no fork: the only lock that it takes is one that a child leaves alone.
            py.detach(|| follower.wait_newer(seen, timeout));
        }
        Ok(())
    }

    fn close(&self, py: Python<'_>) {
        let Some(follower) = lock(&self.0).take() else { return };
        // Nothing may be restored after this returns, so it outwaits the threads that wait.
        while Arc::strong_count(&follower) > 1 {
            py.detach(|| std::thread::sleep(Duration::from_millis(1)));
        }
        fork::released(py, || drop(follower));
    }
}
