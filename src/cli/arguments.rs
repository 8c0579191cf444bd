//! Arguments that several commands share.

use crate::cuda::{self, MemoryPolicy};
use crate::error::{Result, ensure, error, quoted};
use crate::memory::parse_size;
use crate::runtime::parse_dtype;
use crate::{
    Binding, DType, Device, Entry, Graph, InstructionSet, Model, Options, Precision, RestorePolicy,
    Tensor, TensorInfo,
};
use clap::builder::RangedU64ValueParser;
use clap::{Arg, Args};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

const BINDING_HEADING: &str = "Matching a checkpoint's names (each may be repeated)";

#[derive(Args)]
pub(super) struct ModelArgs {
    /// An ONNX file
    #[arg(value_name = "MODEL")]
    path: PathBuf,
    #[command(flatten)]
    pub(super) compute: ComputeArgs,
    #[command(flatten)]
    pub(super) storage: StorageArgs,
    #[command(flatten)]
    sizes: SizeArgs,
}

#[derive(Args)]
pub(super) struct SizeArgs {
    /// Fix a named size of the inputs while loading, such as samples=512; may be repeated
    #[arg(long, value_name = "NAME=N", value_parser = named_size, help_heading = None)]
    pub(super) size: Vec<(String, usize)>,
}

impl SizeArgs {
    pub(super) fn open(&self, path: &Path) -> Result<Graph> {
        let sizes = Vec::from_iter(self.size.iter().map(|(name, size)| (name.as_str(), *size)));
        crate::onnx::open_with_sizes(path, &sizes)
    }
}

#[derive(Args)]
pub(super) struct StorageArgs {
    /// The type that large weights are stored in: f32, bf16 or f16
    #[arg(long, value_name = "TYPE", default_value = "f32", value_parser = parse_dtype)]
    pub(super) dtype: DType,
}

#[derive(Args)]
pub(super) struct ComputeArgs {
    /// Where to compute: cpu, cuda or cuda:N
    #[arg(long, default_value = "cpu")]
    pub(super) device: Device,
    /// What a GPU rounds the operands of products to, for its tensor cores: f32, tf32 or bf16
    #[arg(long, value_name = "NAME", default_value = "f32")]
    pub(super) precision: Precision,
    /// The most that this process takes for tensors on its device, such as 512MiB or 2g [default:
    /// what the cgroup, the machine or the GPU has left]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub(super) memory_limit: Option<usize>,
    /// Take all of --memory-limit from a GPU at the start, and keep it
    #[arg(long, requires = "memory_limit")]
    preallocate: bool,
    /// Restore over the live weights, for those that fit the device only once; runs then pause
    #[arg(long)]
    pub(super) in_place: bool,
    /// The most threads that a run uses [default: one per core]
    #[arg(long, value_name = "N", value_parser = count(1024))]
    pub(super) threads: Option<usize>,
    /// Force avx512, avx2 or portable [default: the fastest available]
    #[arg(long, value_name = "NAME")]
    pub(super) instruction_set: Option<InstructionSet>,
}

impl ModelArgs {
    /// Its weights stay in the file until a model or a trainer is made of it.
    pub(super) fn graph(&self) -> Result<Graph> {
        self.sizes.open(&self.path)
    }

    pub(super) fn options(&self) -> Result<Options> {
        Ok(self.compute.options()?.dtype(self.storage.dtype))
    }

    pub(super) fn model(&self, options: Options) -> Result<Model> {
        Model::new(&self.graph()?, options)
    }
}

impl ComputeArgs {
    pub(super) fn options(&self) -> Result<Options> {
        self.options_with_devices(&[])
    }

    /// Sets the process's memory limit, for the `others` too.
    pub(super) fn options_with_devices(&self, others: &[Device]) -> Result<Options> {
        if let Some(bytes) = self.memory_limit {
            let policy = if self.preallocate {
                MemoryPolicy::Fixed(bytes)
            } else {
                MemoryPolicy::Limit(bytes)
            };
            let mut is_used = false;
            for device in others.iter().chain([&self.device]) {
                if let Device::Cuda(index) = *device {
                    cuda::set_memory_policy(index, policy)?;
                    is_used = true;
                }
            }
            ensure!(
                is_used || !self.preallocate,
                Unsupported,
                "--preallocate is for a GPU, so it needs --device cuda"
            );
            if !is_used {
                crate::memory::set_limit(Some(bytes));
            }
        }
        self.warn_of_missing_precision();
        Ok(self.options_without_limit())
    }

    fn warn_of_missing_precision(&self) {
        let (device, wanted) = (self.device, self.precision);
        // A missing GPU is reported when it is opened.
        let lacks_it = match device {
            _ if wanted == Precision::F32 => false,
            Device::Cpu => true,
            Device::Cuda(index) => cuda::devices().is_ok_and(|gpus| {
                gpus.get(index as usize).is_some_and(|gpu| !gpu.supports(wanted))
            }),
        };
        if lacks_it {
            eprintln!("warning: {device} has no tensor cores for {wanted}, so it computes in f32");
        }
    }

    /// Unlike `options`, this leaves the process's memory limit alone.
    pub(super) fn options_without_limit(&self) -> Options {
        let policy = if self.in_place { RestorePolicy::InPlace } else { RestorePolicy::Swap };
        let options =
            Options::default().device(self.device).precision(self.precision).restore_policy(policy);
        let options = self.threads.into_iter().fold(options, Options::threads);
        self.instruction_set.into_iter().fold(options, Options::instruction_set)
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum EnvName {
    Cartpole,
    Taxi,
}

#[derive(Args)]
#[command(next_help_heading = BINDING_HEADING)]
pub(super) struct KeyArgs {
    /// Take this branch of a nested checkpoint, such as `model` or `ema` (only once)
    #[arg(long, value_name = "KEY")]
    select: Option<String>,
    /// Replace a prefix of the checkpoint's keys, or whole names as in '*/kernel=*.weight'
    #[arg(long, value_name = "OLD=NEW", value_parser = pair)]
    rename: Vec<(String, String)>,
    /// Declare a key, or all under a prefix, as unused
    #[arg(long, value_name = "NAME")]
    ignore: Vec<String>,
    /// Read [in, out] as [out, in], and [h, w, in, out] as [out, in, h, w]
    #[arg(long, value_name = "NAME")]
    transpose: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = BINDING_HEADING)]
pub(super) struct BindingArgs {
    #[command(flatten)]
    keys: KeyArgs,
    /// Declare a key to be another name for a variable
    #[arg(long, value_name = "KEY=VARIABLE", value_parser = pair)]
    tie: Vec<(String, String)>,
    /// Restore just this variable, or those under this prefix
    #[arg(long, value_name = "NAME")]
    only: Vec<String>,
    /// Keep the value of this variable, or of those under this prefix
    #[arg(long, value_name = "NAME")]
    keep: Vec<String>,
    /// Let a variable hold infinities, as masks do
    #[arg(long, value_name = "NAME")]
    allow_infinite: Vec<String>,
}

impl KeyArgs {
    pub(super) fn binding(&self) -> Binding {
        let binding = self.select.iter().fold(Binding::new(), |b, branch| b.select(branch));
        let binding = self.rename.iter().fold(binding, |b, (old, new)| b.rename(old, new));
        let binding = self.transpose.iter().fold(binding, |b, name| b.transpose(name));
        self.ignore.iter().fold(binding, |b, name| b.ignore(name))
    }
}

impl BindingArgs {
    /// Leaves out the file's own weights if a restore will replace them all before any run.
    pub(super) fn adapt(&self, options: Options, restores_first: bool) -> Options {
        options.initial_weights(!restores_first || !self.only.is_empty() || !self.keep.is_empty())
    }

    pub(super) fn binding(&self) -> Binding {
        let binding = self.keys.binding();
        let binding = self.tie.iter().fold(binding, |b, (key, variable)| b.tie(key, variable));
        let binding = self.only.iter().fold(binding, |b, name| b.only(name));
        let binding = self.keep.iter().fold(binding, |b, name| b.keep(name));
        self.allow_infinite.iter().fold(binding, |b, name| b.allow_infinite(name))
    }
}

/// Makes the flags that match names require `--weights`, without which they would do nothing.
pub(super) fn needs_weights(flag: Arg) -> Arg {
    if flag.get_help_heading() == Some(BINDING_HEADING) { flag.requires("weights") } else { flag }
}

/// The values of a repeated flag, in a form that does not depend on their order.
pub(super) fn sorted_values(values: &[String]) -> Option<String> {
    let sorted = BTreeSet::from_iter(values.iter().map(String::as_str));
    (!values.is_empty()).then(|| Vec::from_iter(sorted).join(" "))
}

/// The tensors of a safetensors file, in the order of the entry's inputs.
pub(super) fn read_inputs(path: &Path, entry: &Entry) -> Result<Vec<Tensor>> {
    let mut tensors = crate::checkpoint::read(path)?;
    let names = || entry.inputs().iter().map(TensorInfo::name);
    let held = quoted(tensors.keys());
    let inputs: Option<Vec<Tensor>> = names().map(|name| tensors.remove(name)).collect();
    inputs.filter(|_| tensors.is_empty()).ok_or_else(|| {
        error!(
            InvalidInput,
            "{} holds {held}, and the model's inputs are {}",
            path.display(),
            quoted(names())
        )
    })
}

pub(super) fn count(max: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=max)
}

pub(super) fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or("expected a number of seconds, such as 10 or 0.5")
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(a, b)| (a.into(), b.into()))
        .ok_or("expected two names with `=` between them")
}

pub(super) fn named_size(text: &str) -> Result<(String, usize), &'static str> {
    let size = text
        .rsplit_once('=')
        .and_then(|(name, value)| Some((name.trim().into(), value.trim().parse().ok()?)));
    size.ok_or("expected a name and a whole number, such as batch=256")
}
