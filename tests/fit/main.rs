//! The `fit` and `eval` commands, through the binary.
#![cfg(all(target_os = "linux", feature = "cli"))]

mod changes;
#[path = "../common/mod.rs"]
mod common;
mod models;
mod refusals;
mod results;
mod resuming;

use common::*;
use serde_json::Value;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use steadygraph::nn::{self, Mode};
use steadygraph::{DType, Dim, GraphBuilder, Result, Tensor, checkpoint, onnx, shape};

const BINARY: &str = env!("CARGO_BIN_EXE_steadygraph");
const SAMPLES: usize = 50;
const SIDE: usize = 6;

/// A folder to run in. It starts with `model.onnx` and `data.safetensors`.
struct Bench(tempfile::TempDir);

impl Bench {
    fn new() -> Self {
        let bench = Self(tempfile::tempdir().unwrap());
        bench
            .save_model("model.onnx", shape!["batch", 3, SIDE, SIDE], |g, x| cnn(g, x, Mode::Eval));
        let (x, labels) = pictures(SAMPLES);
        bench.save_data("data.safetensors", &x, &labels);
        bench
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn save_model(
        &self,
        name: &str,
        input: &[Dim],
        forward: impl FnOnce(&mut GraphBuilder, steadygraph::Value) -> Result<steadygraph::Value>,
    ) {
        let mut g = GraphBuilder::new();
        let x = g.input("picture", DType::F32, input).unwrap();
        let scores = forward(&mut g, x).unwrap();
        g.entry("main", &[x], &[("scores", scores)]).unwrap();
        onnx::save(&g.seal().unwrap(), "main", self.path(name)).unwrap();
    }

    fn save_data(&self, name: &str, x: &Tensor, labels: &[i64]) {
        let y = Tensor::new(labels, &[labels.len()]).unwrap();
        checkpoint::write(self.path(name), [("x", x), ("y", &y)]).unwrap();
    }

    fn start(&self, arguments: &str) -> Child {
        let mut command = Command::new(BINARY);
        command.arg("--json").args(arguments.split(' '));
        command.current_dir(&self.0).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    #[track_caller]
    fn report(&self, arguments: &str) -> Value {
        report_of(self.start(arguments))
    }

    #[track_caller]
    fn assert_refuses(&self, arguments: &str, words: &str) {
        let output = self.start(arguments).wait_with_output().unwrap();
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && complaint.contains(words), "{complaint}");
    }

    /// Each file of a run, with its bytes.
    fn contents(&self, run: &str) -> Vec<(Vec<u8>, PathBuf)> {
        let files = files_in(&self.path(run)).into_iter();
        files.map(|path| (std::fs::read(&path).unwrap(), path)).collect()
    }

    /// The whole lines of a run's metrics.
    fn metrics(&self, run: &str) -> Vec<Value> {
        let text = std::fs::read_to_string(self.path(run).join("metrics.jsonl"));
        text.unwrap_or_default().lines().map_while(|line| line.parse().ok()).collect()
    }

    /// The weights in a run's newest checkpoint.
    fn weights(&self, run: &str) -> Tensors {
        let mut tensors = read(self.path(run));
        tensors.retain(|key, _| !key.starts_with("steadygraph."));
        tensors
    }
}

#[track_caller]
fn report_of(child: Child) -> Value {
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).lines().last().unwrap().parse().unwrap()
}

/// Noise, with the channel of each picture's class a little brighter.
fn pictures(samples: usize) -> (Tensor, Vec<i64>) {
    let (mut random, area) = (fastrand::Rng::with_seed(1), SIDE * SIDE);
    let class = |sample: usize| sample * 3 / samples;
    let pixel = |at| random.u8(..200) + 55 * u8::from(at / area % 3 == class(at / area / 3));
    let x: Vec<u8> = (0..samples * 3 * area).map(pixel).collect();
    let labels = (0..samples).map(|sample| class(sample) as i64).collect();
    (Tensor::new(&x, &[samples, 3, SIDE, SIDE]).unwrap(), labels)
}

/// With batch norm. A file keeps the dropout that it was written with.
fn cnn(g: &mut GraphBuilder, x: steadygraph::Value, dropout: Mode) -> Result<steadygraph::Value> {
    let x = nn::Conv::without_bias(g, "conv", 3, 8, &[3, 3], Default::default())?.forward(g, x)?;
    let x = nn::BatchNorm::new(g, "norm", 8)?.forward(g, x, Mode::Eval)?;
    let x = g.relu(x)?;
    let x = nn::dropout(g, x, 0.2, dropout)?;
    let x = g.mean(x, &[2, 3])?;
    nn::Linear::new(g, "head", 8, 3)?.forward(g, x)
}
