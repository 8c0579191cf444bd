//! A trainer that changes few weights at a time, and the property that deltas restore as full
//! checkpoints do. The CPU's tests and the GPU's share it.
#![allow(dead_code, unreachable_pub)]

use crate::common::*;
use half::{bf16, f16};
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use steadygraph::nn::{self, Mode};
use steadygraph::{Binding, DType, ErrorKind, Graph, GraphBuilder, Model, Options, Publisher};
use steadygraph::{RestorePolicy, Tensor, shape};

/// It has a tied embedding, a convolution with a folded norm, matrices that are packed by columns and
/// by rows, and integers. The embedding is longer than the longest gap between two changes.
pub fn every_kind_of_weight() -> Graph {
    let build = |g: &mut GraphBuilder| {
        let ids = g.input("ids", DType::I64, shape![3])?;
        let table = g.variable("table", filled(0.0, &[4001, 18]))?;
        let pixels = g.gather(table, ids, 0)?;
        let pixels = g.reshape(pixels, shape![3, 2, 3, 3])?;
        let y = nn::Conv::new(g, "conv", 2, 35, &[3, 3], Default::default())?.forward(g, pixels)?;
        let y = nn::BatchNorm::new(g, "norm", 35)?.forward(g, y, Mode::Eval)?;
        let y = g.reshape(y, shape![3, 35])?;
        let y = nn::Linear::new(g, "fc", 35, 67)?.forward(g, y)?;
        let by_rows = g.variable("by_rows", filled(0.0, &[67, 18]))?;
        let (y, head) = (g.matmul(y, by_rows)?, g.transpose(table, &[1, 0])?);
        let (y, picks) =
            (g.matmul(y, head)?, g.variable("picks", Tensor::new(&[0i64; 40], &[40])?)?);
        let y = g.gather(y, picks, 1)?;
        g.entry("main", &[ids], &[("y", y)])
    };
    let mut g = GraphBuilder::with_seed(0);
    build(&mut g).unwrap();
    g.seal().unwrap()
}

pub struct SlowTrainer {
    pub rng: fastrand::Rng,
    values: Vec<(String, Vec<usize>, Vec<f32>)>,
    dtype: DType,
}

impl SlowTrainer {
    pub fn new(graph: &Graph, dtype: DType, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let weights = Model::new(graph, Options::default()).unwrap().weights().unwrap();
        let random = |(name, tensor): (String, Tensor)| {
            let values = (0..tensor.shape().iter().product()).map(|_: usize| rng.f32()).collect();
            (name, tensor.shape().to_vec(), values)
        };
        let values = weights.into_iter().map(random).collect();
        Self { rng, values, dtype }
    }

    /// Changes about this share of each tensor. Zero is so common that values often change back.
    pub fn step(&mut self, share: f32) -> Tensors {
        for (_, _, values) in &mut self.values {
            for _ in 0..(values.len() as f32 * share + self.rng.f32()) as usize {
                let at = self.rng.usize(..values.len());
                values[at] = if self.rng.bool() { 0.0 } else { self.rng.f32() };
            }
        }
        let tensor = |(name, shape, values): &(String, Vec<usize>, Vec<f32>)| {
            let values = values.iter().copied();
            let tensor = match self.dtype {
                _ if name == "picks" || name.ends_with("tracked") => {
                    Tensor::new(&Vec::from_iter(values.map(|x| (x * 4e3) as i64)), shape)
                }
                DType::BF16 => Tensor::new(&Vec::from_iter(values.map(bf16::from_f32)), shape),
                DType::F16 => Tensor::new(&Vec::from_iter(values.map(f16::from_f32)), shape),
                DType::F64 => Tensor::new(&Vec::from_iter(values.map(f64::from)), shape),
                _ => Tensor::new(&Vec::from_iter(values), shape),
            };
            (name.clone(), tensor.unwrap())
        };
        self.values.iter().map(tensor).collect()
    }
}

pub fn is_delta(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "delta")
}

#[track_caller]
pub fn assert_holds(model: &Model, cold: &Model, tensors: &Tensors) {
    let inputs = [("ids".into(), Tensor::new(&[0i64, 4000, 1234], &[3]).unwrap())].into();
    cold.assign(tensors).unwrap();
    assert!(model.weights().unwrap() == cold.weights().unwrap(), "the weights differ");
    assert!(run(model, &inputs) == run(cold, &inputs), "the outputs differ");
}

/// Publishes, skips, restarts and damages at random. Gives how many deltas were restored, how many of
/// those without their base, and how many restores were refused.
pub fn assert_deltas_restore_as_cold_loads(
    options: &Options,
    seed: u64,
    events: usize,
) -> [usize; 3] {
    const GIVEN: [DType; 4] = [DType::BF16, DType::F32, DType::F16, DType::F64];
    let stored = [DType::F32, DType::BF16, DType::F16][seed as usize % 3];
    let policy =
        [RestorePolicy::Swap, RestorePolicy::Swap, RestorePolicy::InPlace][seed as usize / 3 % 3];
    let (graph, options) =
        (every_kind_of_weight(), options.clone().dtype(stored).restore_policy(policy));
    let (folder, new_model) =
        (tempfile::tempdir().unwrap(), || Model::new(&graph, options.clone()).unwrap());
    let new_publisher = || Publisher::new(&folder).unwrap().deltas(true).keep(1000);
    let mut trainer = SlowTrainer::new(&graph, GIVEN[seed as usize % 4], seed);
    let (mut publisher, mut model, cold) = (Some(new_publisher()), new_model(), new_model());
    // Each file comes with its base, and with the tensors that it stands for.
    let mut published: Vec<(PathBuf, PathBuf, Tensors)> = Vec::new();
    let (mut damaged, mut counts) = (HashSet::new(), [0; 3]);
    for step in 0..events as u64 {
        let share = trainer.rng.choice([0.0, 2e-5, 0.002, 0.002, 0.01, 0.01, 0.01, 0.05]).unwrap();
        let share = if trainer.rng.usize(..25) == 0 { 2.0 } else { share };
        let tensors = trainer.step(share);
        let path = publisher.as_mut().unwrap().publish(&tensors, step).unwrap();
        let base = if is_delta(&path) { published.last().unwrap().1.clone() } else { path.clone() };
        published.push((path, base, tensors));
        let (rng, recent) = (&mut trainer.rng, published.len().saturating_sub(4));
        let (earlier, earlier_base, earlier_tensors) =
            &published[rng.usize(recent..published.len())];
        match rng.usize(..24) {
            0..4 => continue,
            4 => publisher = publisher.take().map(drop).map(|()| new_publisher()),
            5 => model = new_model(),
            6 => model.trim(),
            7 => _ = model.assign_with(earlier_tensors, &Binding::new().only("fc")).unwrap(),
            8 | 9 if damaged.insert(earlier.clone()) => {
                let mut bytes = std::fs::read(earlier).unwrap();
                let at = rng.usize(..bytes.len());
                if rng.bool() {
                    bytes[at] ^= 1 << rng.usize(..8)
                } else {
                    bytes.truncate(at)
                }
                overwrite(earlier, bytes);
            }
            10 if damaged.insert(earlier_base.clone()) => {
                std::fs::remove_file(earlier_base).unwrap()
            }
            _ => {}
        }
        let back = if rng.usize(..5) == 0 {
            rng.usize(recent..published.len())
        } else {
            published.len() - 1
        };
        let ((path, base, tensors), before) = (&published[back], model.weights().unwrap());
        match model.restore(path) {
            Ok(report) => {
                assert_eq!(report.version().step(), Some(back as u64));
                assert_holds(&model, &cold, tensors);
                counts[0] += usize::from(is_delta(path));
                counts[1] += usize::from(is_delta(path) && !base.exists());
            }
            Err(cause) => {
                use ErrorKind::{Corrupt, Incomplete, NotFound, Unsupported};
                assert!(damaged.contains(path) || damaged.contains(base), "seed {seed}: {cause}");
                assert!(
                    matches!(cause.kind(), Corrupt | Incomplete | NotFound | Unsupported),
                    "{cause}"
                );
                assert!(model.weights().unwrap() == before);
                counts[2] += 1;
            }
        }
    }
    counts
}
