//! Where tensors live and graphs run, and how precisely.

use crate::error::{Error, error};
use std::fmt;
use std::str::FromStr;

/// A place to compute, and to keep tensors. It is written `cpu`, `cuda` or `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The host's processor and memory.
    #[default]
    Cpu,
    /// The NVIDIA GPU with this number, among those that `CUDA_VISIBLE_DEVICES` leaves.
    Cuda(u32),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(index) => f.pad(&format!("cuda:{index}")),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(0)),
            (_, Some(Ok(index))) => Ok(Self::Cuda(index)),
            _ => {
                Err(error!(InvalidArgument, "`{text}` is no device; expected cpu, cuda or cuda:N"))
            }
        }
    }
}

/// What a GPU rounds the operands of matrix products and convolutions to, so that its tensor cores
/// can multiply them. Sums, weights and all other ops stay as they are. It is written `f32`, `tf32`
/// or `bf16`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// Nothing is rounded.
    #[default]
    F32,
    /// 11 significant bits, with the range of `f32`. A tie rounds away from zero.
    TF32,
    /// 8 significant bits, with the range of `f32`. A tie rounds to even.
    BF16,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::TF32 => "tf32",
            Self::BF16 => "bf16",
        })
    }
}

/// Also reads the names of types as PyTorch spells them.
impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.strip_prefix("torch.").unwrap_or(text).to_ascii_lowercase().as_str() {
            "f32" | "fp32" | "float32" => Ok(Self::F32),
            "tf32" => Ok(Self::TF32),
            "bf16" | "bfloat16" => Ok(Self::BF16),
            _ => Err(error!(
                InvalidArgument,
                "the precision must be f32, tf32 or bf16, not `{text}`"
            )),
        }
    }
}

/// A precision for a description, which says so if the device lacks the one that was asked for.
pub(crate) fn describe_precision(device: Device, used: Precision, wanted: Precision) -> String {
    match used == wanted {
        true => used.to_string(),
        false => format!("{used} ({device} has no tensor cores for {wanted})"),
    }
}
