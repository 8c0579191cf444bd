//! What a contestant is asked to do, and the files that `guests/fixtures.py` wrote for it.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use serde::Deserialize;

/// A job on a network, in one configuration.
#[derive(Deserialize)]
pub struct Task {
    pub job: Job,
    pub threads: usize,
    /// Which of the side's ways to do the job, as named in `sides.py`.
    pub convention: String,
    /// Whether to do without wider vectors.
    pub avx2: bool,
    /// The type in which to keep the weights: `f32` or `bf16`.
    pub dtype: String,
    /// An empty folder to write to.
    pub scratch: PathBuf,
    folder: PathBuf,
}

/// What one timed call does.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Job {
    /// Loads the frozen model of checkpoint 0, and computes its output.
    Load,
    /// Computes the output with checkpoint 0.
    Run,
    /// Puts a checkpoint file into service: 0 and 1 in turn.
    Restore,
    /// Adds a checkpoint to a folder that is followed, 0 and 1 in turn, and runs it.
    Follow,
    /// Writes weights from memory to the disk: those of checkpoint 0 and 1 in turn.
    Publish,
    /// Takes a step of Adam on the mean squared error, starting from checkpoint 0.
    Train,
    /// Takes 64 greedy steps in as many CartPoles as the input has rows.
    Rollout,
}

/// The contents of `training.json`.
#[derive(Deserialize)]
pub struct Training {
    /// The learning rate of the checked calls.
    pub rate: f32,
    /// What the output should be, row by row.
    pub target: Vec<Vec<f32>>,
}

/// The input, and the network for sides that read no ONNX.
pub struct Case {
    pub layers: Vec<Layer>,
    pub shape: Vec<usize>,
    pub values: Values,
    /// Any further inputs, with their shapes.
    pub more: Vec<(Vec<f32>, Vec<usize>)>,
}

/// The contents of `case.json`.
#[derive(Deserialize)]
struct Description {
    layers: Vec<Layer>,
    shape: Vec<usize>,
    dtype: String,
    more: Vec<Vec<usize>>,
}

/// A child of a `torch.nn.Sequential`. Its position is the prefix of its weights' names.
#[derive(Clone, Copy, Deserialize)]
#[serde(tag = "kind")]
pub enum Layer {
    Conv2d {
        stride: usize,
    },
    Embedding,
    Flatten,
    Linear,
    ReLU,
    Tanh,
    /// A kind that only the sides which read ONNX can run.
    #[serde(other)]
    Other,
}

/// The input's elements, in row-major order.
pub enum Values {
    Float32(Vec<f32>),
    Int64(Vec<i64>),
}

impl Task {
    /// Parses the process's last argument.
    pub fn from_args() -> Result<Self> {
        let argument =
            env::args().skip(1).next_back().context("start this through benches/peers/run")?;
        Ok(serde_json::from_str(&argument)?)
    }

    /// Reads the input and the list of layers.
    pub fn case(&self) -> Result<Case> {
        let Description { layers, shape, dtype, more } =
            serde_json::from_slice(&fs::read(self.folder.join("case.json"))?)?;
        let bytes = fs::read(self.folder.join("input.bin"))?;
        let values = match dtype.as_str() {
            "float32" => Values::Float32(decode(&bytes, f32::from_le_bytes)),
            "int64" => Values::Int64(decode(&bytes, i64::from_le_bytes)),
            other => bail!("an input of type {other} is not supported"),
        };
        let read = |(shape, index)| {
            let bytes = fs::read(self.folder.join(format!("input-{index}.bin")))?;
            Ok((decode(&bytes, f32::from_le_bytes), shape))
        };
        let more = more.into_iter().zip(1u32..).map(read).collect::<Result<_>>()?;
        Ok(Case { layers, shape, values, more })
    }

    /// Reads what only a training job has.
    pub fn training(&self) -> Result<Training> {
        Ok(serde_json::from_slice(&fs::read(self.folder.join("training.json"))?)?)
    }

    /// The optimised models of fixed shape, one for each checkpoint.
    pub fn frozen(&self) -> [PathBuf; 2] {
        [0, 1].map(|index| self.folder.join(format!("frozen-{index}.onnx")))
    }

    /// The unoptimised model with a dynamic batch, holding neither checkpoint.
    pub fn reloadable(&self) -> PathBuf {
        self.folder.join("reloadable.onnx")
    }

    /// The two checkpoints.
    pub fn weights(&self) -> [PathBuf; 2] {
        [0, 1].map(|index| self.folder.join(format!("weights-{index}.safetensors")))
    }
}

fn decode<T, const N: usize>(bytes: &[u8], element: fn([u8; N]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().copied().map(element).collect()
}
