//! Where an agent's experience comes from: environments in this process, or in worker processes.

use super::gymnasium::{GymnasiumEnvs, GymnasiumSpaces, Raised};
use crate::failure::Outcome;
use crate::fork::without_gil;
use pyo3::prelude::*;
use std::sync::atomic::AtomicBool;
use steadygraph::rollout::parts::{
    self, Assignment, Collector, PoolWithWeights, RestoringWorker, VectorEnv,
};
use steadygraph::rollout::{Agent, Batch};
use steadygraph::{Error, ErrorKind, Options};

pub enum Source {
    /// Batches that the user collects.
    Given(Vec<Batch>),
    Here(Box<Collector<GymnasiumEnvs>>, Box<[Batch; 1]>),
    Workers(Box<PoolWithWeights>),
}

impl Source {
    pub fn here(envs: GymnasiumEnvs, agent: &mut dyn Agent, seed: u64) -> Outcome<Self> {
        let batch = Batch::new(envs.spaces()?);
        let mut collector = Collector::new(envs, &agent.trainer().entries()[0], seed)?;
        collector.restart().map_err(|cause| collector.envs.raised.instead_of(cause))?;
        Ok(Self::Here(Box::new(collector), Box::new([batch])))
    }

    pub fn batches(&self) -> &[Batch] {
        match self {
            Self::Given(batches) => batches,
            Self::Here(_, batch) => &batch[..],
            Self::Workers(workers) => &workers.pool.batches,
        }
    }

    /// Collects a round. It gives the reasons for which workers were replaced meanwhile.
    pub fn collect(
        &mut self,
        py: Python<'_>,
        agent: &mut (dyn Agent + Send),
    ) -> Outcome<Vec<String>> {
        let (request, mut notes) = (agent.request(), Vec::new());
        match self {
            Self::Given(_) => {}
            Self::Here(collector, batch) => {
                let steps = request.transitions.div_ceil(collector.envs.count());
                let collected =
                    collector.collect(agent.trainer(), steps, request.exploration, &mut batch[0]);
                collected.map_err(|cause| collector.envs.raised.instead_of(cause))?;
            }
            Self::Workers(workers) => {
                without_gil(py, || workers.publish(agent.trainer()))?;
                while !py.detach(|| workers.pool.gather(request))? {
                    notes.extend(workers.pool.last_failure.take());
                    py.check_signals()?;
                }
            }
        }
        Ok(notes)
    }
}

/// Serves the pool that started this process. `make_envs` takes their number and gives them with their
/// spaces, and `report` passes an exception on to the trainer and gives its traceback.
#[pyfunction]
pub fn serve_agent(
    py: Python<'_>,
    make_envs: Py<PyAny>,
    report: Py<PyAny>,
    has_peers: bool,
) -> Outcome<()> {
    crate::daemon::protect();
    let no_pool = || Err(Error::new(ErrorKind::InvalidArgument, "only an agent starts a worker"));
    let (assignment, raised) =
        (Assignment::of_this_process().unwrap_or_else(no_pool)?, Raised::default());
    let make_worker = || {
        let (envs, spaces): (_, GymnasiumSpaces) =
            raised.catch(|py| Ok(make_envs.call1(py, (assignment.envs,))?.extract(py)?))?;
        let envs = GymnasiumEnvs::new(envs, spaces, raised.clone());
        RestoringWorker::new(&assignment, envs, Options::default(), has_peers)
    };
    let describe = |cause: Error| {
        let text = raised.take().and_then(|exception| {
            Python::attach(|py| report.call1(py, (exception,)).ok()?.extract::<String>(py).ok())
        });
        text.map_or(cause, |text| Error::new(ErrorKind::InvalidInput, text))
    };
    // An environment may fork, so this is not work that a fork waits for.
    Ok(py.detach(|| parts::serve(make_worker, &AtomicBool::new(false), describe))?)
}
