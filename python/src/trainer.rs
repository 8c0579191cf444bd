//! Training a loaded model: towards a target, or down losses that are among its outputs.

use crate::borrowed::{BorrowedTensors, Named, named};
use crate::daemon::protected;
use crate::failure::{Outcome, claim, refusal};
use crate::fork::without_gil;
use crate::graph::{Graph, Options, Rules, binding};
use crate::model::Checkpoint;
use crate::publisher::Publisher;
use crate::run::{GilPolicy, Results, Signature, gather};
use crate::{arrays, caller, records};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Mutex;
use steadygraph::nn::{Loss, Mode, Optimizer, TrainingGraph};
use steadygraph::{DType, Device, ErrorKind, Result, TensorView};

const PREDICT: &str = "predict";
const MOVE_TARGETS: &str = "move_targets";

/// The attributes of `_trainer.Recipe`, which has checked the names.
#[derive(FromPyObject)]
struct Recipe {
    /// How an output is compared with a target. With none, the outputs are losses themselves.
    loss: Option<String>,
    objectives: Vec<Objective>,
    targets: Vec<(String, String)>,
}

/// The attributes of `_trainer.Objective`: an output, and the optimizer for its loss.
#[derive(FromPyObject)]
struct Objective {
    output: usize,
    optimizer: String,
    momentum: Option<f64>,
    square_decay: Option<f64>,
    epsilon: Option<f64>,
    weight_decay: Option<f64>,
    clip_norm: Option<f64>,
    only: Vec<String>,
}

impl Objective {
    fn optimizer(&self) -> Optimizer {
        let optimizer = match self.optimizer.as_str() {
            "sgd" => Optimizer::sgd(),
            "rmsprop" => Optimizer::rmsprop(),
            "adamw" => Optimizer::adamw(),
            _ => Optimizer::adam(),
        };
        let optimizer = self.momentum.into_iter().fold(optimizer, Optimizer::momentum);
        let optimizer = self.square_decay.into_iter().fold(optimizer, Optimizer::square_decay);
        let optimizer = self.epsilon.into_iter().fold(optimizer, Optimizer::epsilon);
        let optimizer = self.weight_decay.into_iter().fold(optimizer, Optimizer::weight_decay);
        let optimizer = self.clip_norm.into_iter().fold(optimizer, Optimizer::clip_norm);
        self.only.iter().fold(optimizer, |optimizer, name| optimizer.only(name))
    }
}

impl Recipe {
    /// Builds [`PREDICT`], then [`MOVE_TARGETS`] if there are targets, then an entry for each
    /// objective.
    fn graph(&self, network: &steadygraph::Graph) -> Result<steadygraph::Graph> {
        let mut graph = TrainingGraph::new(network, 0)?;
        graph.eval_entry(PREDICT)?;
        if !self.targets.is_empty() {
            graph.target_entry(MOVE_TARGETS, &self.targets)?;
        }
        let names = network.entries()[0].outputs().iter().map(steadygraph::TensorInfo::name);
        let outputs = Vec::from_iter(names.zip(graph.forward(Mode::Train)?));
        // A step leaves out the other objectives' losses, which it would compute for nothing.
        let is_objective = |at| self.objectives.iter().any(|other| other.output == at);
        let others = (0..outputs.len()).filter(|&at| !is_objective(at)).map(|at| outputs[at]);
        for objective in &self.objectives {
            let (name, value) = outputs[objective.output];
            let given = match self.loss.as_deref() {
                None => [(name, value)].into_iter().chain(others.clone()).collect(),
                Some("cross_entropy") => vec![("loss", graph.loss(Loss::CrossEntropy, value)?)],
                Some("huber") => vec![("loss", graph.loss(Loss::Huber, value)?)],
                Some(_) => vec![("loss", graph.loss(Loss::Mse, value)?)],
            };
            let optimizer = match self.objectives.len() {
                1 => objective.optimizer(),
                _ => objective.optimizer().named(&format!("optimizer.{name}")),
            };
            graph.step_entry(&format!("minimize {name}"), &given, &optimizer)?;
        }
        graph.seal()
    }
}

/// An objective's entry.
struct StepEntry {
    name: String,
    /// The outputs after the loss.
    outputs: Signature,
    target: Option<DType>,
}

#[pyclass(frozen, module = "steadygraph._native")]
pub struct Trainer {
    /// The first `GilPolicy` is for predictions, and the others are for `steps`.
    inner: Mutex<(steadygraph::Trainer, Vec<GilPolicy>)>,
    inputs: Signature,
    outputs: Signature,
    steps: Vec<StepEntry>,
    device: Device,
}

impl Trainer {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut steadygraph::Trainer) -> Result<T> + Send,
    ) -> Outcome<T> {
        let trainer = &mut claim(&self.inner, "trainer")?.0;
        Ok(without_gil(py, || work(trainer))?)
    }
}

#[pymethods]
impl Trainer {
    #[staticmethod]
    fn graph(py: Python<'_>, network: &Graph, recipe: Recipe) -> Outcome<Graph> {
        let outputs = network.0.entries()[0].outputs().len();
        if recipe.objectives.iter().any(|objective| objective.output >= outputs) {
            return Err(refusal(ErrorKind::InvalidArgument, "the model has no such output"));
        }
        Ok(Graph(without_gil(py, || recipe.graph(&network.0))?))
    }

    #[new]
    fn new(py: Python<'_>, graph: &Graph, options: &Options) -> Outcome<Self> {
        let [predict, others @ ..] = graph.0.entries() else {
            return Err(refusal(ErrorKind::InvalidArgument, "the graph is not a trainer's"));
        };
        let mut trainer =
            caller::make(py, || steadygraph::Trainer::new(&graph.0, options.inner.clone()))?;
        if !options.is_seeded {
            trainer.seed_from_system();
        }
        let count = predict.inputs().len();
        let steps = others.iter().filter(|entry| entry.name() != MOVE_TARGETS).map(|entry| {
            // The learning rate comes last, and the target stands before it if there is one.
            let target = entry.inputs().get(count..count + 2).map(|last| last[0].dtype());
            let outputs = Signature::new(py, &entry.outputs()[1..]);
            StepEntry { name: entry.name().into(), outputs, target }
        });
        let policies = (0..=others.len()).map(|_| GilPolicy::new(options.device, false));
        Ok(Self {
            inner: Mutex::new((trainer, policies.collect())),
            inputs: Signature::new(py, predict.inputs()),
            outputs: Signature::new(py, predict.outputs()),
            steps: steps.collect(),
            device: options.device,
        })
    }

    /// Gives the loss and the step's other outputs, if it has any.
    fn step<'py>(
        &self,
        objective: usize,
        inputs: &Bound<'py, PyAny>,
        target: &Bound<'py, PyAny>,
        rate: f32,
    ) -> Outcome<(f32, Option<Bound<'py, PyAny>>)> {
        let Some(entry) = self.steps.get(objective) else {
            return Err(refusal(ErrorKind::InvalidArgument, "the trainer has no such loss"));
        };
        let (py, mut borrowed, rate) = (inputs.py(), BorrowedTensors::for_run(self.device), [rate]);
        self.inputs.borrow(inputs, &mut borrowed)?;
        if entry.target.is_some() {
            borrowed.add("target", target, entry.target)?;
        }
        let mut views = smallvec::SmallVec::<[_; 8]>::from(borrowed.views());
        views.push(TensorView::new(&rate, &[])?);
        let (trainer, policies) = &mut *claim(&self.inner, "trainer")?;
        borrowed.with_streams(|streams| trainer.run_after(&entry.name, streams))?;
        let mut outputs = Results::new();
        let [version, _] = policies[1 + objective]
            .run(py, &views, || Ok(gather(trainer.run(&entry.name, &views)?, &mut outputs)))?;
        let deliver = || entry.outputs.deliver(&outputs[1..], &[], &records::version(py, version)?);
        Ok((outputs[0].as_slice()?[0], (outputs.len() > 1).then(deliver).transpose()?))
    }

    fn move_targets(&self, py: Python<'_>, tau: f32) -> Outcome<()> {
        self.with(py, |it| it.run(MOVE_TARGETS, &[TensorView::new(&[tau], &[])?]).map(drop))
    }

    fn run<'py>(&self, inputs: &Bound<'py, PyAny>) -> Outcome<Bound<'py, PyAny>> {
        let (py, mut borrowed) = (inputs.py(), BorrowedTensors::for_run(self.device));
        self.inputs.borrow(inputs, &mut borrowed)?;
        let (trainer, policies) = &mut *claim(&self.inner, "trainer")?;
        borrowed.with_streams(|streams| trainer.run_after(PREDICT, streams))?;
        let views = borrowed.views();
        let mut outputs = Results::new();
        let [version, _] = policies[0]
            .run(py, views, || Ok(gather(trainer.run(PREDICT, views)?, &mut outputs)))?;
        self.outputs.deliver(&outputs, &[], &records::version(py, version)?)
    }

    fn steps(&self) -> Outcome<u64> {
        Ok(claim(&self.inner, "trainer")?.0.steps())
    }

    fn precision(&self) -> Outcome<String> {
        Ok(claim(&self.inner, "trainer")?.0.precision().to_string())
    }

    fn describe_precision(&self) -> Outcome<String> {
        Ok(claim(&self.inner, "trainer")?.0.describe_precision())
    }

    fn seed(&self, seed: u64) -> Outcome<()> {
        claim(&self.inner, "trainer").map(|mut inner| inner.0.seed(seed))
    }

    fn weights<'py>(&self, py: Python<'py>) -> Outcome<Bound<'py, PyDict>> {
        arrays::dict_of(py, self.with(py, |trainer| trainer.weights())?)
    }

    fn save(&self, py: Python<'_>, #[pyo3(from_py_with = protected)] path: PathBuf) -> Outcome<()> {
        self.with(py, |trainer| trainer.save(path))
    }

    fn resume(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = protected)] path: PathBuf,
    ) -> Outcome<()> {
        self.with(py, |trainer| trainer.resume(path))
    }

    fn restore<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = Checkpoint::of)] checkpoint: Checkpoint,
        rules: Rules,
    ) -> Outcome<Bound<'py, PyAny>> {
        let binding = binding(&rules)?;
        let report = self.with(py, |trainer| match &checkpoint {
            Checkpoint::Path(path) => trainer.restore_with(path, &binding),
            Checkpoint::Bytes(bytes) => trainer.restore_bytes(bytes, &binding),
        })?;
        Ok(records::report(py, &report)?)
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
        Ok(records::report(py, &self.with(py, |trainer| trainer.assign_with(views, &binding))?)?)
    }

    fn publish(&self, py: Python<'_>, publisher: &Publisher, resumable: bool) -> Outcome<OsString> {
        let publish = match resumable {
            true => steadygraph::Trainer::publish,
            false => steadygraph::Trainer::publish_weights,
        };
        let trainer = &mut claim(&self.inner, "trainer")?.0;
        Ok(publisher.with(py, move |publisher| publish(trainer, publisher))?.into())
    }

    fn memory<'py>(&self, py: Python<'py>) -> Outcome<Bound<'py, PyAny>> {
        let usage = claim(&self.inner, "trainer")?.0.memory();
        Ok(records::usage(py, &usage)?)
    }

    fn trim(&self) -> Outcome<()> {
        claim(&self.inner, "trainer").map(|mut inner| inner.0.trim())
    }
}
