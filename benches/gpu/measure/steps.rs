//! Timed runs and training steps.
//!
//! A folder holds what `benches/peers/peerbench/guests/fixtures.py` writes.

use crate::driver::Context;
use crate::serve::serve;
use crate::{Result, on_gpu};
use serde_json::{Value, from_value, json};
use std::fs;
use std::path::Path;
use steadygraph::nn::{self, Mode, Network, Optimizer};
use steadygraph::{
    DType, Graph, GraphBuilder, Model, Outputs, Precision, Tensor, TensorView, Trainer, onnx, shape,
};

/// Enough for a launch, the building of a graph, and a replay.
const CHECKED_CALLS: usize = 3;
const NETWORK: &str = "reloadable.onnx";
const WEIGHTS: &str = "weights-0.safetensors";

/// Where a call's inputs and outputs are.
pub(crate) enum Placement {
    /// In pageable memory. The products are in `f32`.
    Host,
    /// On the GPU, whose products have this precision.
    Resident(Context, Precision),
}

impl Placement {
    pub(crate) fn resident(precision: Precision) -> Result<Self> {
        Ok(Self::Resident(Context::open()?, precision))
    }

    fn is_resident(&self) -> bool {
        matches!(self, Self::Resident(..))
    }

    fn precision(&self) -> Precision {
        match self {
            Self::Host => Precision::F32,
            Self::Resident(_, precision) => *precision,
        }
    }

    /// The library falls back to `f32`, whose time must not pass for that of another precision.
    fn check_precision(&self, used: Precision) -> Result {
        match self.precision() {
            wanted if wanted == used => Ok(()),
            wanted => Err(format!("the products are in {used}, not {wanted}").into()),
        }
    }

    fn place<'a>(&self, input: &'a Tensor) -> Result<TensorView<'a>> {
        match self {
            Self::Host => Ok(input.view()),
            Self::Resident(context, _) => context.upload(input),
        }
    }
}

pub(crate) fn time_runs(folder: &Path, placement: &Placement) -> Result {
    let options = on_gpu().precision(placement.precision());
    let model = Model::new(&onnx::load(folder.join(NETWORK))?, options)?;
    placement.check_precision(model.precision())?;
    model.restore(folder.join(WEIGHTS))?;
    let (mut session, input) = (model.session()?, read_input(folder)?);
    session.keep_outputs_on_device(placement.is_resident());
    let inputs = [placement.place(&input)?];
    let checked = (0..CHECKED_CALLS).map(|_| first_output(session.run(&inputs)?));
    serve(&checked.collect::<Result<_>>()?, |_| Ok(session.run(&inputs).map(drop)?))
}

pub(crate) fn time_training(folder: &Path, placement: &Placement) -> Result {
    let mut training = read_json(&folder.join("training.json"))?;
    let rows: Vec<Vec<f32>> = from_value(training["target"].take())?;
    let target = Tensor::new(&rows.concat(), &[rows.len(), rows[0].len()])?;
    let rate = Tensor::new(&[from_value::<f32>(training["rate"].take())?], &[])?;
    let (input, zero) = (read_input(folder)?, Tensor::new(&[0f32], &[])?);

    let options = on_gpu().precision(placement.precision());
    let mut trainer = Trainer::new(&with_adam(&onnx::load(folder.join(NETWORK))?)?, options)?;
    placement.check_precision(trainer.precision())?;
    trainer.restore(folder.join(WEIGHTS))?;
    trainer.keep_outputs_on_device(placement.is_resident());
    let mut inputs = [placement.place(&input)?, placement.place(&target)?, placement.place(&rate)?];
    let checked = (0..CHECKED_CALLS).map(|_| first_output(trainer.run("train", &inputs)?));
    let checked = checked.collect::<Result<_>>()?;
    // The same work, but the gradients never vanish.
    inputs[2] = placement.place(&zero)?;
    serve(&checked, |_| Ok(trainer.run("train", &inputs).map(drop)?))
}

fn with_adam(network: &Graph) -> Result<Graph> {
    let (mut g, input) = (GraphBuilder::new(), &network.entries()[0].inputs()[0]);
    let x = g.input("x", input.dtype(), input.shape())?;
    let y = Network::new(&mut g, "", network)?.forward(&mut g, &[x], Mode::Train)?[0];
    let target = g.input("target", DType::F32, &g.shape(y)?)?;
    let rate = g.input("rate", DType::F32, shape![])?;
    let loss = nn::mse(&mut g, y, target)?;
    let updates = Optimizer::adam().minimize(&mut g, loss, rate)?;
    g.training_entry("train", &[x, target, rate], &[("loss", loss)], updates)?;
    Ok(g.seal()?)
}

fn first_output(outputs: Outputs<'_>) -> Result<Value> {
    Ok(json!(outputs.get(0)?.to_tensor()?.as_slice::<f32>()?))
}

fn read_input(folder: &Path) -> Result<Tensor> {
    let mut case = read_json(&folder.join("case.json"))?;
    let dtype = if case["dtype"] == "int64" { DType::I64 } else { DType::F32 };
    let shape: Vec<usize> = from_value(case["shape"].take())?;
    Ok(Tensor::from_bytes(dtype, &fs::read(folder.join("input.bin"))?, &shape)?)
}

fn read_json(path: &Path) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}
