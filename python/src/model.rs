//! A model's weights: all that `Model` does but run.

use crate::failure::Outcome;
use crate::follower::Follower;
use crate::fork::{released, resume_following};
use crate::graph::{Graph, Options, Rules, binding};
use crate::loan::{Loan, Named, named};
use crate::{arrays, caller, records};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use std::path::PathBuf;
use steadygraph::{__python, Model};

type Record<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "steadygraph._native")]
#[derive(Clone)]
pub struct Core {
    pub model: Model,
    pub is_in_place: bool,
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

    fn node_count(&self) -> usize {
        self.model.node_count()
    }

    fn version<'py>(&self, py: Python<'py>) -> PyResult<Record<'py>> {
        resume_following(py)?;
        records::version(py, self.model.version())
    }

    fn restore<'py>(&self, py: Python<'py>, path: PathBuf, rules: Rules) -> Outcome<Record<'py>> {
        resume_following(py)?;
        let binding = binding(&rules)?;
        Ok(records::report(py, &released(py, || self.model.restore_with(path, &binding))?)?)
    }

    fn assign<'py>(
        &self,
        py: Python<'py>,
        tensors: Named<'py>,
        rules: Rules,
        step: Option<u64>,
    ) -> Outcome<Record<'py>> {
        resume_following(py)?;
        let (loan, binding) = (Loan::of_all(&tensors, self.model.device())?, binding(&rules)?);
        let views = named(&tensors, &loan);
        let report = released(py, || match step {
            Some(step) => self.model.assign_at(views, &binding, step),
            None => self.model.assign_with(views, &binding),
        })?;
        Ok(records::report(py, &report)?)
    }

    fn follow(&self, py: Python<'_>, location: PathBuf, rules: Rules) -> Outcome<Follower> {
        let binding = binding(&rules)?;
        Ok(Follower::new(released(py, || self.model.follow_with(location, &binding))?))
    }

    fn weights<'py>(&self, py: Python<'py>) -> Outcome<(Bound<'py, PyDict>, Record<'py>)> {
        resume_following(py)?;
        let (weights, version) = released(py, || __python::versioned_weights(&self.model))?;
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
        released(py, || self.model.trim());
    }
}
