//! A model's weights: all that `Model` does but run.

use crate::borrowed::{BorrowedTensors, Named, named};
use crate::daemon::protected;
use crate::failure::Outcome;
use crate::follower::Follower;
use crate::fork::{restoring, resume_following, until_signal, without_gil};
use crate::graph::{Graph, Options, Rules, binding, duration};
use crate::{arrays, callback, caller, records};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyByteArray, PyBytes, PyDict};
use std::path::{Path, PathBuf};
use steadygraph::__python::{Interrupt, StartReason};
use steadygraph::{__python, FollowOptions, Model};

type Record<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "steadygraph._native")]
#[derive(Clone)]
pub struct Core {
    pub model: Model,
    pub is_in_place: bool,
}

/// A checkpoint's file, as `restore` takes it.
pub enum Checkpoint {
    Path(PathBuf),
    /// A `bytearray` is copied, since another thread could change it.
    Bytes(PyBackedBytes),
}

impl Checkpoint {
    pub fn of(given: &Bound<'_, PyAny>) -> PyResult<Self> {
        if given.is_instance_of::<PyBytes>() || given.is_instance_of::<PyByteArray>() {
            return Ok(Self::Bytes(given.extract()?));
        }
        protected(given).map(Self::Path)
    }
}

fn is_remote(path: &Path) -> bool {
    path.to_str().is_some_and(|path| path.contains("://"))
}

#[pymethods]
impl Core {
    #[new]
    fn new(
        py: Python<'_>,
        graph: &Graph,
        options: &Options,
        version: (u64, Option<u64>, Option<u64>),
    ) -> Outcome<Self> {
        let model =
            caller::make(py, || __python::model_at(&graph.0, options.inner.clone(), version))?;
        Ok(Self { model, is_in_place: options.is_in_place })
    }

    /// The inputs, the outputs, the state and the variables.
    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<Vec<Vec<Record<'py>>>> {
        let entry = &self.model.entries()[0];
        let lists = [entry.inputs(), entry.outputs(), entry.state(), self.model.variables()];
        lists.iter().map(|list| list.iter().map(|it| records::tensor(py, it)).collect()).collect()
    }

    fn device(&self) -> String {
        self.model.device().to_string()
    }

    fn precision(&self) -> String {
        self.model.precision().to_string()
    }

    fn describe_precision(&self) -> String {
        self.model.describe_precision()
    }

    fn node_count(&self) -> usize {
        self.model.node_count()
    }

    fn version<'py>(&self, py: Python<'py>) -> PyResult<Record<'py>> {
        resume_following(py)?;
        records::version(py, self.model.version())
    }

    fn restore<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = Checkpoint::of)] checkpoint: Checkpoint,
        rules: Rules,
    ) -> Outcome<Record<'py>> {
        resume_following(py)?;
        let binding = binding(&rules)?;
        let report = match &checkpoint {
            Checkpoint::Path(path) => {
                restoring(py, is_remote(path), || self.model.restore_with(path, &binding))?
            }
            Checkpoint::Bytes(bytes) => {
                restoring(py, false, || self.model.restore_bytes(bytes, &binding))?
            }
        };
        Ok(records::report(py, &report)?)
    }

    fn assign<'py>(
        &self,
        py: Python<'py>,
        tensors: Named<'py>,
        rules: Rules,
        step: Option<u64>,
    ) -> Outcome<Record<'py>> {
        resume_following(py)?;
        let (borrowed, binding) =
            (BorrowedTensors::of_all(&tensors, self.model.device())?, binding(&rules)?);
        let views = Vec::from_iter(named(&tensors, &borrowed));
        let report = restoring(py, false, || match step {
            Some(step) => self.model.assign_at(views.iter().cloned(), &binding, step),
            None => self.model.assign_with(views.iter().cloned(), &binding),
        })?;
        Ok(records::report(py, &report)?)
    }

    /// `what` has the rules, and whether the banks are shared. `start` says whether the user has asked,
    /// and gives the follower of a parent that has forked.
    fn follow(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = protected)] location: PathBuf,
        what: (Rules, bool),
        on_restore: Option<Py<PyAny>>,
        wait: Option<f64>,
        start: (bool, Option<Bound<'_, Follower>>),
    ) -> Outcome<Follower> {
        let (rules, shared) = what;
        let mut options = FollowOptions::new().binding(&binding(&rules)?).shared(shared);
        if let Some(seconds) = wait {
            options = options.wait(duration("wait", seconds)?);
        }
        if let Some(on_restore) = on_restore {
            options = options.on_restore(move |report| {
                callback::call(|py| {
                    on_restore.call1(py, (records::report(py, report)?,)).map(drop)
                });
            });
        }
        // Inherited followers go first, so that this one can replace them.
        resume_following(py)?;
        let start = match &start {
            (_, Some(parents)) => StartReason::Forked(&parents.get().0),
            (true, None) => StartReason::New,
            (false, None) => StartReason::Spawned,
        };
        let first_round = |cancelled| {
            let interrupt = Interrupt { cancelled, ..Interrupt::default() };
            let work = || self.model.start_following(&location, options, start);
            __python::between_forks(|| interrupt.during(work).0)
        };
        // Another process may take long over the first restore, as a remote store may.
        let starting = match shared || is_remote(&location) {
            true => until_signal(py, |cancelled| first_round(Some(cancelled)))?,
            false => py.detach(|| first_round(None))?,
        };
        // No fork is held up from here on, since the callback may make one.
        Ok(Follower(starting.spawn()?))
    }

    fn weights<'py>(&self, py: Python<'py>) -> Outcome<(Bound<'py, PyDict>, Record<'py>)> {
        resume_following(py)?;
        let (weights, version) = without_gil(py, || __python::widened_weights(&self.model))?;
        Ok((arrays::dict_of(py, weights)?, records::version(py, version)?))
    }

    fn snapshot(&self, py: Python<'_>) -> Outcome<Self> {
        resume_following(py)?;
        Ok(Self { model: caller::make(py, || self.model.snapshot())?, ..*self })
    }

    fn memory<'py>(&self, py: Python<'py>) -> PyResult<Record<'py>> {
        records::usage(py, &self.model.memory())
    }

    fn trim(&self, py: Python<'_>) {
        without_gil(py, || self.model.trim());
    }
}
