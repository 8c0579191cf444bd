//! The native half of `steadygraph.agents`. Python makes two calls in a round: to collect and to learn.

mod batches;
mod gymnasium;
mod learner;
mod source;

pub use source::serve_agent;

use crate::arrays::{self, Array};
use crate::borrowed::{BorrowedTensors, Named, named};
use crate::daemon::protected;
use crate::failure::{Outcome, claim, refusal};
use crate::fork::{until_signal, without_gil};
use crate::graph::{Graph, Options, Rules, binding, duration};
use crate::records;
use crate::run::GilPolicy;
use gymnasium::{GymnasiumEnvs, GymnasiumSpaces, Raised};
use learner::Learner;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use source::Source;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};
use steadygraph::__python::{self, Interrupt};
use steadygraph::rollout::parts::{self, AgentFolder, Collector, PoolSettings, PoolWithWeights};
use steadygraph::rollout::{Batch, Exploration, Spaces};
use steadygraph::{DType, Device, ErrorKind, Result, Trainer};

/// A round that learns for longer than this runs on another thread, so that Ctrl-C can end it.
const LONG_ROUND: Duration = Duration::from_millis(200);

/// The return and the length.
type Episode = (f32, i64);

struct State {
    learner: Learner,
    source: Source,
    folder: Option<AgentFolder>,
    /// How long the last round that took a step has learned.
    learning_time: Duration,
    predicting: GilPolicy,
}

#[pyclass(frozen, module = "steadygraph._native")]
pub struct Agent {
    state: Mutex<State>,
    spaces: Spaces,
    inputs: Vec<(String, DType)>,
    device: Device,
}

impl Agent {
    fn state(&self) -> Outcome<MutexGuard<'_, State>> {
        crate::daemon::protect();
        claim(&self.state, "agent")
    }

    fn with_trainer<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Trainer) -> Result<T> + Send,
    ) -> Outcome<T> {
        let learner = &mut self.state()?.learner;
        Ok(without_gil(py, || work(learner.trainer()))?)
    }

    fn with_folder<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut AgentFolder, &mut Learner) -> Result<T> + Send,
    ) -> Outcome<T> {
        let State { learner, folder, .. } = &mut *self.state()?;
        let folder = folder
            .as_mut()
            .ok_or_else(|| refusal(ErrorKind::InvalidArgument, "it has no folder"))?;
        Ok(without_gil(py, || work(folder, learner))?)
    }
}

#[pymethods]
impl Agent {
    #[new]
    fn new(
        algorithm: &str,
        spaces: GymnasiumSpaces,
        networks: Vec<PyRef<'_, Graph>>,
        settings: &Bound<'_, PyDict>,
        options: &Options,
    ) -> Outcome<Self> {
        let state = State {
            learner: Learner::new(algorithm, &spaces, &networks, settings, options)?,
            source: Source::Given(Vec::new()),
            folder: None,
            learning_time: Duration::MAX,
            predicting: GilPolicy::new(options.device, false),
        };
        let inputs = spaces.parts().map(|(name, dtype)| (name.into(), dtype)).collect();
        Ok(Self {
            state: Mutex::new(state),
            spaces: spaces.spaces(),
            inputs,
            device: options.device,
        })
    }

    fn use_envs(&self, envs: Vec<Py<PyAny>>, spaces: GymnasiumSpaces, seed: u64) -> Outcome<()> {
        let (state, envs) =
            (&mut *self.state()?, GymnasiumEnvs::new(envs, spaces, Raised::default()));
        state.source = Source::here(envs, state.learner.agent(), seed)?;
        Ok(())
    }

    fn use_workers(
        &self,
        py: Python<'_>,
        command: (OsString, Vec<OsString>),
        folder: PathBuf,
        counts: (usize, usize),
        seed: u64,
        patience: f64,
    ) -> Outcome<()> {
        let ((program, arguments), (workers, envs)) = (command, counts);
        let command = Box::new(move || {
            let mut command = Command::new(&program);
            command.args(&arguments);
            command
        });
        let (patience, stop) = (duration("patience", patience)?, Default::default());
        let settings = PoolSettings {
            command,
            folder,
            workers,
            envs,
            staleness: 0,
            patience,
            seed,
            survives_errors: false,
            stop,
        };
        let pool =
            self.with_trainer(py, |trainer| PoolWithWeights::new(settings, &self.spaces, trainer))?;
        self.state()?.source = Source::Workers(Box::new(pool));
        Ok(())
    }

    /// Lets go of the environments, and ends the workers.
    fn release(&self) -> Outcome<()> {
        self.state().map(|mut state| state.source = Source::Given(Vec::new()))
    }

    fn worker_ids(&self) -> Outcome<Vec<u32>> {
        Ok(match &self.state()?.source {
            Source::Workers(workers) => workers.pool.process_ids().collect(),
            _ => Vec::new(),
        })
    }

    /// Gives the episodes that ended, and notes on the workers.
    fn collect(&self, py: Python<'_>) -> Outcome<(Vec<Episode>, Vec<String>)> {
        let State { learner, source, .. } = &mut *self.state()?;
        let notes = source.collect(py, learner.agent())?;
        let episodes = source.batches().iter().flat_map(|batch| {
            batch.episode_returns.iter().copied().zip(batch.episode_lengths.iter().copied())
        });
        Ok((episodes.collect(), notes))
    }

    /// Learns from these batches, or else from the ones that were last collected.
    fn learn(&self, py: Python<'_>, given: Option<Vec<Bound<'_, PyAny>>>) -> Outcome<()> {
        let fill = |fields: &Bound<'_, PyAny>| {
            let mut batch = Batch::new(&self.spaces);
            batches::fill(&mut batch, fields).map(|()| batch)
        };
        let given =
            given.map(|all| all.iter().map(fill).collect::<Outcome<Vec<_>>>()).transpose()?;
        let State { learner, source, learning_time, .. } = &mut *self.state()?;
        let (batches, started) = (given.as_deref().unwrap_or(source.batches()), Instant::now());
        let mut learn = || learner.agent().learn(batches);
        let loss = match *learning_time < LONG_ROUND {
            true => without_gil(py, learn)?,
            false => until_signal(py, |cancelled| {
                let interrupt = Interrupt { cancelled: Some(cancelled), ..Interrupt::default() };
                __python::between_forks(|| interrupt.during(&mut learn).0)
            })?,
        };
        if loss.is_some() || *learning_time == Duration::MAX {
            *learning_time = started.elapsed();
        }
        Ok(())
    }

    fn set(&self, name: &str, value: f32) -> Outcome<()> {
        self.state()?.learner.set(name, value)
    }

    fn metrics(&self) -> Outcome<Vec<(&'static str, f32)>> {
        Ok(self.state()?.learner.agent().metrics())
    }

    fn steps(&self) -> Outcome<u64> {
        Ok(self.state()?.learner.trainer().steps())
    }

    /// Takes the replay buffer's memory for so many more transitions, and gives how many it holds.
    fn reserve(&self, py: Python<'_>, transitions: usize) -> Outcome<usize> {
        let state = &mut *self.state()?;
        let Some(experience) = state.learner.trainer_and_experience().1 else { return Ok(0) };
        without_gil(py, || experience.replay.reserve(transitions))?;
        Ok(experience.replay.len())
    }

    /// What an off-policy agent's last step learned from, so that the step can be computed elsewhere.
    fn last_minibatch<'py>(&self, py: Python<'py>) -> Outcome<Option<Bound<'py, PyDict>>> {
        let learner = &mut self.state()?.learner;
        let Some(experience) = learner.trainer_and_experience().1 else { return Ok(None) };
        let fields = batches::transitions(py, &experience.minibatch)?;
        if let Learner::Sac(agent) = learner {
            fields.set_item("noise", &agent.noise)?;
        }
        Ok(Some(fields))
    }

    fn predict<'py>(
        &self,
        py: Python<'py>,
        parts: Vec<Bound<'py, PyAny>>,
        samples: bool,
    ) -> Outcome<Array<'py>> {
        let mut borrowed = BorrowedTensors::new(self.device);
        for ((name, dtype), part) in self.inputs.iter().zip(&parts) {
            borrowed.add(name, part, Some(*dtype))?;
        }
        let State { learner, predicting, .. } = &mut *self.state()?;
        let (entry, views) =
            (if samples { parts::SAMPLE } else { parts::PREDICT }, borrowed.views());
        let trainer = learner.trainer();
        arrays::copy_of(py, &predicting.run(py, views, || trainer.run(entry, views)?.get(0))?)
    }

    /// Plays an episode in each environment, and gives the returns. With no `epsilon` it samples.
    fn play(
        &self,
        envs: Vec<Py<PyAny>>,
        spaces: GymnasiumSpaces,
        epsilon: Option<f32>,
        seed: u64,
    ) -> Outcome<Vec<f64>> {
        let (state, raised) = (&mut *self.state()?, Raised::default());
        let (trainer, envs) =
            (state.learner.trainer(), GymnasiumEnvs::new(envs, spaces, raised.clone()));
        let exploration = epsilon.map_or(Exploration::Sample, Exploration::Epsilon);
        let returns =
            Collector::new(envs, &trainer.entries()[0], seed)?
                .play(trainer, exploration, || Ok(true));
        Ok(returns.map_err(|cause| raised.instead_of(cause))?.unwrap_or_default())
    }

    fn weights<'py>(&self, py: Python<'py>) -> Outcome<Bound<'py, PyDict>> {
        arrays::dict_of(py, self.with_trainer(py, |trainer| trainer.weights())?)
    }

    fn restore<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = protected)] path: PathBuf,
        rules: Rules,
    ) -> Outcome<Bound<'py, PyAny>> {
        let binding = binding(&rules)?;
        Ok(records::report(py, &self.with_trainer(py, |it| it.restore_with(path, &binding))?)?)
    }

    fn assign<'py>(
        &self,
        py: Python<'py>,
        tensors: Named<'py>,
        rules: Rules,
    ) -> Outcome<Bound<'py, PyAny>> {
        let (borrowed, binding) =
            (BorrowedTensors::of_all(&tensors, self.device)?, binding(&rules)?);
        let views = named(&tensors, &borrowed);
        Ok(records::report(py, &self.with_trainer(py, |it| it.assign_with(views, &binding))?)?)
    }

    fn save(&self, py: Python<'_>, #[pyo3(from_py_with = protected)] path: PathBuf) -> Outcome<()> {
        self.with_trainer(py, |trainer| trainer.save(path))
    }

    fn export(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = protected)] path: PathBuf,
        samples: bool,
    ) -> Outcome<()> {
        let entry = if samples { parts::SAMPLE } else { parts::PREDICT };
        self.with_trainer(py, |trainer| steadygraph::onnx::save(&trainer.graph()?, entry, path))
    }

    /// Resumes from the folder if it has a checkpoint. Gives the timesteps, and notes on damage.
    fn open_folder(
        &self,
        py: Python<'_>,
        path: PathBuf,
        identity: BTreeMap<String, String>,
    ) -> Outcome<(u64, Vec<String>)> {
        let State { learner, folder, .. } = &mut *self.state()?;
        let (trainer, experience) = learner.trainer_and_experience();
        let replay = experience.map(|it| &mut it.replay);
        let (opened, notes) =
            without_gil(py, || AgentFolder::open(&path, identity, trainer, replay))?;
        Ok((folder.insert(opened).timesteps(), notes))
    }

    fn lock_folder(&self, py: Python<'_>) -> Outcome<u64> {
        self.with_folder(py, |folder, learner| folder.lock(learner.trainer()))
    }

    fn unlock_folder(&self, py: Python<'_>) -> Outcome<()> {
        self.with_folder(py, |folder, _| {
            folder.unlock();
            Ok(())
        })
    }

    fn save_to_folder(&self, py: Python<'_>, timesteps: u64) -> Outcome<()> {
        self.with_folder(py, |folder, learner| {
            let (trainer, experience) = learner.trainer_and_experience();
            folder.save(trainer, experience.map(|it| &it.replay), timesteps)
        })
    }

    fn log_to_folder(
        &self,
        py: Python<'_>,
        timesteps: u64,
        metrics: Vec<(String, f64)>,
    ) -> Outcome<()> {
        self.with_folder(py, |folder, _| folder.log(timesteps, &metrics))
    }
}

#[pyclass(module = "steadygraph._native")]
pub struct EventFile(parts::EventFile);

#[pymethods]
impl EventFile {
    #[new]
    fn new(#[pyo3(from_py_with = protected)] folder: PathBuf, step: u64) -> Outcome<Self> {
        Ok(Self(parts::EventFile::create(&folder, step)?))
    }

    fn add(&mut self, step: u64, scalars: Vec<(String, f64)>) -> Outcome<()> {
        Ok(self.0.add(step, &scalars)?)
    }
}
