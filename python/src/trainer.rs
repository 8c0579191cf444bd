//! Training one output of a loaded model towards a target.

use crate::borrowed::BorrowedTensors;
use crate::daemon::protected;
use crate::failure::{Outcome, claim, refusal};
use crate::fork::without_gil;
use crate::graph::{Graph, Options, Rules, binding};
use crate::publisher::Publisher;
use crate::run::{GilPolicy, Results, Signature, gather};
use crate::{arrays, caller, records};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Mutex;
use steadygraph::nn::{Loss, Mode, Optimizer, TrainingGraph};
use steadygraph::{DType, Device, ErrorKind, Result};

const PREDICT: &str = "predict";
const TRAIN: &str = "train";

/// The attributes of `_trainer.Recipe`, which has checked the names.
#[derive(FromPyObject)]
struct Recipe {
    loss: String,
    output: usize,
    optimizer: String,
    momentum: Option<f64>,
    square_decay: Option<f64>,
    epsilon: Option<f64>,
    weight_decay: Option<f64>,
    clip_norm: Option<f64>,
    only: Vec<String>,
}

impl Recipe {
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

    /// Builds the entries [`PREDICT`] and [`TRAIN`] around the network.
    fn graph(&self, network: &steadygraph::Graph) -> Result<steadygraph::Graph> {
        let loss = match self.loss.as_str() {
            "cross_entropy" => Loss::CrossEntropy,
            "huber" => Loss::Huber,
            _ => Loss::Mse,
        };
        let mut graph = TrainingGraph::new(network, 0)?;
        graph.eval_entry(PREDICT)?;
        let prediction = graph.forward(Mode::Train)?[self.output];
        let loss = graph.loss(loss, prediction)?;
        graph.minimize(TRAIN, loss, &self.optimizer())
    }
}

#[pyclass(frozen, module = "steadygraph._native")]
pub struct Trainer {
    /// The first `GilPolicy` is for predictions, and the second for steps.
    inner: Mutex<(steadygraph::Trainer, [GilPolicy; 2])>,
    inputs: Signature,
    outputs: Signature,
    target: DType,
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
        if recipe.output >= network.0.entries()[0].outputs().len() {
            return Err(refusal(ErrorKind::InvalidArgument, "the model has no such output"));
        }
        Ok(Graph(without_gil(py, || recipe.graph(&network.0))?))
    }

    #[new]
    fn new(py: Python<'_>, graph: &Graph, options: &Options) -> Outcome<Self> {
        let [predict, train] = graph.0.entries() else {
            return Err(refusal(ErrorKind::InvalidArgument, "the graph is not a trainer's"));
        };
        let mut trainer =
            caller::make(py, || steadygraph::Trainer::new(&graph.0, options.inner.clone()))?;
        if !options.is_seeded {
            trainer.seed_from_system();
        }
        Ok(Self {
            inner: Mutex::new((trainer, [(); 2].map(|()| GilPolicy::new(options.device, false)))),
            inputs: Signature::new(py, predict.inputs()),
            outputs: Signature::new(py, predict.outputs()),
            target: train.inputs()[predict.inputs().len()].dtype(),
            device: options.device,
        })
    }

    fn step<'py>(
        &self,
        inputs: &Bound<'py, PyAny>,
        target: &Bound<'py, PyAny>,
        rate: f32,
    ) -> Outcome<f32> {
        let (mut borrowed, rate) = (BorrowedTensors::for_run(self.device), [rate]);
        self.inputs.borrow(inputs, &mut borrowed)?;
        borrowed.add("target", target, Some(self.target))?;
        let mut views = smallvec::SmallVec::<[_; 6]>::from(borrowed.views());
        views.push(steadygraph::TensorView::new(&rate, &[])?);
        let (trainer, [_, gil]) = &mut *claim(&self.inner, "trainer")?;
        borrowed.with_streams(|streams| trainer.run_after(TRAIN, streams))?;
        gil.run(inputs.py(), &views, || Ok(trainer.run(TRAIN, &views)?.get(0)?.as_slice()?[0]))
    }

    fn run<'py>(&self, inputs: &Bound<'py, PyAny>) -> Outcome<Bound<'py, PyAny>> {
        let (py, mut borrowed) = (inputs.py(), BorrowedTensors::for_run(self.device));
        self.inputs.borrow(inputs, &mut borrowed)?;
        let (trainer, [gil, _]) = &mut *claim(&self.inner, "trainer")?;
        borrowed.with_streams(|streams| trainer.run_after(PREDICT, streams))?;
        let views = borrowed.views();
        let mut outputs = Results::new();
        let [version, _] =
            gil.run(py, views, || Ok(gather(trainer.run(PREDICT, views)?, &mut outputs)))?;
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
        #[pyo3(from_py_with = protected)] path: PathBuf,
        rules: Rules,
    ) -> Outcome<Bound<'py, PyAny>> {
        let binding = binding(&rules)?;
        Ok(records::report(py, &self.with(py, |trainer| trainer.restore_with(path, &binding))?)?)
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
