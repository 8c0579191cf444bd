//! How a model runs.

use crate::backend::cpu::{Cpu, InstructionSet};
use crate::backend::{self, Backend, Sizing};
use crate::device::{Device, Precision};
use crate::error::{Result, ensure, error};
use crate::tensor::DType;
use std::sync::Arc;
use std::time::Duration;

/// Settings for [`Model::new`](crate::Model::new).
///
/// ```
/// use steadygraph::{Device, Model, Options};
///
/// # let mut g = steadygraph::GraphBuilder::new();
/// # let x = g.input("x", steadygraph::DType::F32, steadygraph::shape!["batch"])?;
/// # let scale = g.variable("scale", steadygraph::Tensor::new(&[1f32], &[])?)?;
/// # let y = g.mul(x, scale)?;
/// # g.entry("main", &[x], &[("y", y)])?;
/// # let graph = g.seal()?;
/// let model = Model::new(&graph, Options::default().device("cpu".parse()?).threads(1))?;
/// assert_eq!(model.device(), Device::Cpu);
/// # Ok::<(), steadygraph::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) device: Device,
    threads: Option<usize>,
    instruction_set: Option<InstructionSet>,
    pub(super) restore_policy: RestorePolicy,
    pub(super) restore_timeout: Duration,
    pub(super) poll_interval: Option<Duration>,
    pub(super) seed: Option<u64>,
    pub(super) has_initial_weights: bool,
    dtype: DType,
    pub(super) precision: Precision,
    follower_threads: Option<usize>,
}

/// Where a restore puts the new weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RestorePolicy {
    /// Into a standby bank, which is then swapped in. Runs never wait, and the device holds the
    /// weights twice.
    #[default]
    Swap,
    /// Over the live ones, for weights that fit the device only once. A file is first copied to the
    /// host's memory and checked there. Runs then wait while the weights are written, and a pin
    /// holds up even the first restore.
    InPlace,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: Device::Cpu,
            restore_policy: RestorePolicy::Swap,
            threads: None,
            instruction_set: None,
            restore_timeout: Duration::from_secs(10),
            poll_interval: None,
            seed: None,
            has_initial_weights: true,
            dtype: DType::F32,
            precision: Precision::F32,
            follower_threads: None,
        }
    }
}

impl Options {
    /// Where the weights live and the graph runs. The default is the CPU.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Where a restore puts the new weights.
    pub fn restore_policy(self, policy: RestorePolicy) -> Self {
        Self { restore_policy: policy, ..self }
    }

    /// The most threads that one run or restore uses, the caller's included. The default is one per core that
    /// the process may use. Small work stays on the caller's thread, and results do not depend on
    /// this.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The type in which large weights are stored: `F32` (the default), `BF16` or `F16`. A narrow type
    /// halves their memory, and the time that a run or a restore spends reading them. Sums stay `f32`.
    ///
    /// It applies to the matrices of linear, convolutional and recurrent layers, and to embeddings.
    /// Biases, norms and whatever a trainer writes stay `f32`. A restore rounds wider values to the
    /// nearest even, and refuses one that overflows.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.dtype = dtype;
        self
    }

    /// Lets a GPU round the operands of matrix products and convolutions, forward and backward, and
    /// multiply them on its tensor cores. The default is full `f32`.
    ///
    /// The CPU, and a GPU older than Ampere, compute in `f32` whatever is asked for.
    /// [`Model::precision`](crate::Model::precision) tells which is in use.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.precision = precision;
        self
    }

    /// The most threads that a [`Follower`](crate::Follower)'s restore uses, its own included. On the
    /// CPU the default is 1, which leaves all the model's threads to its runs; with more, runs have only
    /// their own thread while a restore lasts. On a GPU the default is all of the model's threads, as
    /// for any other restore.
    pub fn follower_threads(mut self, threads: usize) -> Self {
        self.follower_threads = Some(threads);
        self
    }

    /// Whether a model starts with its graph's weights, as by default. Without them it takes no
    /// memory for weights until its first restore, which must feed all variables. Until then, runs,
    /// snapshots and [`Model::weights`](crate::Model::weights) are refused.
    ///
    /// A [`Trainer`](crate::Trainer) always starts with its graph's weights.
    pub fn initial_weights(mut self, has_them: bool) -> Self {
        self.has_initial_weights = has_them;
        self
    }

    /// Forces an instruction set. The default is the fastest that the processor has.
    pub fn instruction_set(self, instruction_set: InstructionSet) -> Self {
        Self { instruction_set: Some(instruction_set), ..self }
    }

    /// How long a restore waits for sessions that still use the previous version.
    /// The default is 10 s.
    pub fn restore_timeout(self, timeout: Duration) -> Self {
        Self { restore_timeout: timeout, ..self }
    }

    /// How often a [`Follower`](crate::Follower) looks for a checkpoint. The default is 20 ms,
    /// and on S3, where each look is paid for, 1 s.
    pub fn poll_interval(self, interval: Duration) -> Self {
        Self { poll_interval: Some(interval), ..self }
    }

    /// Makes the random draws repeat. A model's first session draws as after
    /// [`Session::seed`](crate::Session::seed) with this number, and each later one differently. By
    /// default each session takes a seed from the system, anew after a fork.
    ///
    /// For a [`Trainer`](crate::Trainer) it replaces the builder's seed.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    pub(crate) fn backend(&self) -> Result<Arc<dyn Backend>> {
        let host = Cpu::new(self.instruction_set, self.thread_count()?)?;
        backend::open(self.device, host, self.precision)
    }

    pub(super) fn sizing(&self) -> Result<Box<dyn Sizing>> {
        backend::sizing(self.device, Cpu::new(self.instruction_set, 1)?)
    }

    pub(super) fn weight_dtype(&self) -> Result<DType> {
        let dtype = self.dtype;
        let is_known = matches!(dtype, DType::F32 | DType::BF16 | DType::F16);
        ensure!(is_known, InvalidArgument, "the dtype must be f32, bf16 or f16, not {dtype}");
        Ok(dtype)
    }

    pub(super) fn threads_of_follower(&self) -> usize {
        let default = if self.device == Device::Cpu { 1 } else { usize::MAX };
        self.follower_threads.unwrap_or(default)
    }

    pub(super) fn thread_count(&self) -> Result<usize> {
        const MOST: usize = 1024;
        let cores =
            || std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MOST));
        let threads = self.threads.unwrap_or_else(cores);
        ensure!(
            self.follower_threads != Some(0),
            InvalidArgument,
            "follower_threads must be at least 1"
        );
        ensure!(
            (1..=MOST).contains(&threads),
            InvalidArgument,
            "threads must be 1 to {MOST}, not {threads}"
        );
        Ok(threads)
    }
}

/// Reads the name of a [`dtype`](Options::dtype), also as PyTorch and NumPy spell it.
#[doc(hidden)]
pub fn parse_dtype(name: &str) -> Result<DType> {
    match name.strip_prefix("torch.").unwrap_or(name) {
        "f32" | "fp32" | "float32" | "float" => Ok(DType::F32),
        "bf16" | "bfloat16" => Ok(DType::BF16),
        "f16" | "fp16" | "float16" | "half" => Ok(DType::F16),
        _ => Err(error!(InvalidArgument, "the dtype must be f32, bf16 or f16, not `{name}`")),
    }
}
