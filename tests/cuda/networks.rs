//! The graphs and data that several files use.

use crate::common::{Tensors, distance};
use half::{bf16, f16};
use steadygraph::nn::{self, Optimizer};
use steadygraph::{DType, Graph, GraphBuilder, Result, Session, State, Tensor, Trainer, Value};
use steadygraph::{TensorView, shape};

pub(crate) fn sealed(build: impl FnOnce(&mut GraphBuilder) -> Result<()>) -> Graph {
    let mut builder = GraphBuilder::new();
    build(&mut builder).unwrap();
    builder.seal().unwrap()
}

pub(crate) fn layers(g: &mut GraphBuilder, mut x: Value, widths: &[usize]) -> Result<Value> {
    for (index, pair) in widths.windows(2).enumerate() {
        x = if index > 0 { g.relu(x)? } else { x };
        x = nn::Linear::new(g, &format!("fc{index}"), pair[0], pair[1])?.forward(g, x)?;
    }
    Ok(x)
}

pub(crate) fn mlp(widths: &[usize]) -> Graph {
    sealed(|g| {
        let x = g.input("x", DType::F32, shape!["batch", widths[0]])?;
        let y = layers(g, x, widths)?;
        g.entry("main", &[x], &[("y", y)])
    })
}

/// Its entry `train` learns to give back its input, at a fixed rate.
pub(crate) fn autoencoder(widths: &[usize]) -> Graph {
    sealed(|g| {
        let x = g.input("x", DType::F32, shape!["batch", widths[0]])?;
        let y = layers(g, x, widths)?;
        let (loss, rate) = (nn::mse(g, y, x)?, g.scalar_like(x, 0.01)?);
        let step = Optimizer::sgd().momentum(0.9).minimize(g, loss, rate)?;
        g.training_entry("train", &[x], &[("loss", loss)], step)
    })
}

pub(crate) fn taxi() -> Graph {
    sealed(|g| {
        let obs = g.input("obs", DType::I64, shape!["batch"])?;
        let embedded = nn::Embedding::new(g, "embedding", 500, 10)?.forward(g, obs)?;
        let values = layers(g, embedded, &[10, 50, 50, 6])?;
        g.entry("main", &[obs], &[("values", values)])
    })
}

/// Each row of its batch takes 1 MiB of the arena, and 4 bytes each of input and output.
pub(crate) fn hungry() -> Graph {
    sealed(|g| {
        let x = g.input("x", DType::F32, shape!["batch", 1])?;
        let weight = g.variable("weight", crate::common::filled(1.0, &[1, 1 << 18]))?;
        let wide = g.matmul(x, weight)?;
        let y = g.max(wide, &[1])?;
        g.entry("main", &[x], &[("y", y)])
    })
}

/// It has an index to refuse, packed and derived weights, a constant, and state.
pub(crate) fn accumulator() -> Graph {
    let graph = sealed(|g| {
        let index = g.input("index", DType::I64, shape!["batch"])?;
        let total = g.input("total", DType::F32, shape!["batch", 3])?;
        let table = g.variable("table", random(0, &[5, 2]))?;
        let (table, offset) = (g.tanh(table)?, g.constant(random(1, &[3]))?);
        let picked = g.gather(table, index, 0)?;
        let amount = layers(g, picked, &[2, 3])?;
        let amount = g.add(amount, offset)?;
        let next = g.add(total, amount)?;
        g.entry("main", &[index, total], &[("shown", next), ("next", next)])
    });
    graph.with_state(&State::new().carry("total", "next")).unwrap()
}

pub(crate) fn random(seed: u64, shape: &[usize]) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(seed);
    let values: Vec<f32> = (0..shape.iter().product()).map(|_| rng.f32() - 0.5).collect();
    Tensor::new(&values, shape).unwrap()
}

/// Other weights of the same shapes. They are positive, as variances have to be.
pub(crate) fn random_weights(seed: u64, graph: &Graph) -> Tensors {
    let mut rng = fastrand::Rng::with_seed(seed);
    let each = graph.variables().iter().map(|info| {
        let shape = Vec::from_iter(info.shape().iter().map(|dim| dim.fixed().unwrap() as usize));
        let values: Vec<f32> = (0..shape.iter().product()).map(|_| rng.f32() / 64.0).collect();
        let tensor = match info.dtype() {
            DType::I64 => Tensor::new(&vec![0i64; values.len()], &shape),
            _ => Tensor::new(&values, &shape),
        };
        (info.name().into(), tensor.unwrap())
    });
    each.collect()
}

pub(crate) const FLOATS: [DType; 4] = [DType::F32, DType::F16, DType::BF16, DType::F64];

/// Converts `f32` or `f64`. An `f32` becomes an `f64` that has to be rounded back.
pub(crate) fn as_type(dtype: DType, tensor: &Tensor) -> Tensor {
    let (values, shape) = match (tensor.as_slice::<f32>(), tensor.as_slice::<f64>()) {
        _ if dtype == tensor.dtype() => return tensor.clone(),
        (Ok(values), _) => (values.to_vec(), tensor.shape()),
        (_, Ok(values)) => (values.iter().map(|&value| value as f32).collect(), tensor.shape()),
        _ => return tensor.clone(),
    };
    let values = values.into_iter();
    let converted = match dtype {
        DType::F16 => Tensor::new(&Vec::from_iter(values.map(f16::from_f32)), shape),
        DType::BF16 => Tensor::new(&Vec::from_iter(values.map(bf16::from_f32)), shape),
        DType::F64 => {
            Tensor::new(&Vec::from_iter(values.map(|x| f64::from(x) * 1.000_000_1)), shape)
        }
        _ => Tensor::new(&Vec::from_iter(values), shape),
    };
    converted.unwrap()
}

pub(crate) fn all_as(dtype: DType, tensors: &Tensors) -> Tensors {
    tensors.iter().map(|(name, tensor)| (name.clone(), as_type(dtype, tensor))).collect()
}

pub(crate) fn indices(values: &[i64]) -> Tensor {
    Tensor::new(values, &[values.len()]).unwrap()
}

/// The first output of a run.
pub(crate) fn step(session: &mut Session, inputs: &[TensorView<'_>]) -> Result<Tensor> {
    session.run(inputs)?.get(0)?.to_tensor()
}

/// The weights, the optimizer and the progress.
pub(crate) fn everything(trainer: &Trainer) -> Tensors {
    let file = tempfile::NamedTempFile::new().unwrap();
    trainer.save(file.path()).unwrap();
    crate::common::read(file.path())
}

/// Within `tolerance` on the scale of the largest element, or of 1.
#[track_caller]
pub(crate) fn assert_close(got: &Tensor, wanted: &Tensor, tolerance: f32, subject: &str) {
    let values = wanted.as_slice::<f32>().unwrap_or_default();
    let scale = values.iter().fold(1.0, |most, value| value.abs().max(most));
    let [got, wanted] = [got, wanted].map(|tensor| Tensors::from([("".into(), tensor.clone())]));
    let gap = distance(&got, &wanted);
    assert!(gap <= tolerance * scale, "{subject} is off by {gap}");
}

#[track_caller]
pub(crate) fn assert_all_close(got: &Tensors, wanted: &Tensors, tolerance: f32, subject: &str) {
    assert!(!wanted.is_empty());
    for (name, wanted) in wanted {
        assert_close(&got[name], wanted, tolerance, &format!("`{name}` of {subject}"));
    }
}
