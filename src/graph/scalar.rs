//! What each elementwise op means for one element.

use super::{BinaryOp, UnaryOp};
use crate::tensor::DType;
use half::{bf16, f16};
use std::f64::consts::FRAC_1_SQRT_2;
use std::fmt;

/// One element of any type. Every float is computed as `f32`, and everything else as `i64`.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Scalar {
    Float(f32),
    Int(i64),
}

impl Scalar {
    /// Reads the element at `index` of little-endian bytes.
    pub(crate) fn read(dtype: DType, bytes: &[u8], index: usize) -> Self {
        use bytemuck::pod_read_unaligned as read;
        let bytes = &bytes[index * dtype.size()..][..dtype.size()];
        match dtype {
            DType::Bool | DType::U8 => Self::Int(bytes[0].into()),
            DType::I32 => Self::Int(read::<i32>(bytes).into()),
            DType::I64 => Self::Int(read(bytes)),
            DType::F16 => Self::Float(read::<f16>(bytes).to_f32()),
            DType::BF16 => Self::Float(read::<bf16>(bytes).to_f32()),
            DType::F32 => Self::Float(read(bytes)),
            DType::F64 => Self::Float(read::<f64>(bytes) as f32),
        }
    }

    /// Casts to `dtype` and writes one element.
    pub(crate) fn write(self, dtype: DType, element: &mut [u8]) {
        match (self.cast(dtype), dtype) {
            (Self::Int(value), _) => element.copy_from_slice(&value.to_le_bytes()[..dtype.size()]),
            (Self::Float(x), DType::F16) => {
                element.copy_from_slice(&f16::from_f32(x).to_le_bytes())
            }
            (Self::Float(x), DType::BF16) => {
                element.copy_from_slice(&bf16::from_f32(x).to_le_bytes());
            }
            (Self::Float(x), DType::F64) => element.copy_from_slice(&f64::from(x).to_le_bytes()),
            (Self::Float(x), _) => element.copy_from_slice(&x.to_le_bytes()),
        }
    }

    /// Floats go to integers by truncation, integers narrow by wrapping, and non-zero is true.
    #[inline(always)]
    pub(crate) fn cast(self, dtype: DType) -> Self {
        match self {
            _ if dtype.is_float() => Self::Float(round_to(dtype, self.float())),
            Self::Float(x) if dtype == DType::Bool => Self::Int((x != 0.0).into()),
            _ => Self::Int(wrap_to(dtype, self.int())),
        }
    }

    #[inline(always)]
    pub(crate) fn float(self) -> f32 {
        match self {
            Self::Float(value) => value,
            Self::Int(value) => value as f32,
        }
    }

    #[inline(always)]
    pub(crate) fn int(self) -> i64 {
        match self {
            Self::Float(value) => value as i64,
            Self::Int(value) => value,
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Int(value) => write!(f, "{value}"),
        }
    }
}

/// Rounds to the nearest value that a float type can hold.
#[inline(always)]
pub(crate) fn round_to(dtype: DType, value: f32) -> f32 {
    match dtype {
        DType::F16 => f16::from_f32(value).to_f32(),
        DType::BF16 => bf16::from_f32(value).to_f32(),
        _ => value,
    }
}

/// Brings an integer into the range of an integer type or bool.
#[inline(always)]
pub(crate) fn wrap_to(dtype: DType, value: i64) -> i64 {
    match dtype {
        DType::Bool => (value != 0).into(),
        DType::U8 => (value as u8).into(),
        DType::I32 => (value as i32).into(),
        _ => value,
    }
}

impl UnaryOp {
    #[inline(always)]
    pub(crate) fn on_float(self, x: f32) -> f32 {
        match self {
            Self::Neg => -x,
            Self::Abs => x.abs(),
            Self::Relu => BinaryOp::Max.on_floats(0.0, x),
            Self::Floor => x.floor(),
            Self::Round => x.round_ties_even(),
            Self::Sqrt => x.sqrt(),
            Self::Exp => libm::expf(x),
            Self::Log => libm::logf(x),
            Self::Log1p => libm::log1pf(x),
            Self::Tanh => libm::tanhf(x),
            Self::Sigmoid => (1.0 / (1.0 + libm::exp(-f64::from(x)))) as f32,
            Self::Erf => libm::erff(x),
            Self::Gelu => (f64::from(x) / 2.0 * libm::erfc(-f64::from(x) * FRAC_1_SQRT_2)) as f32,
            Self::Sin => libm::sinf(x),
            Self::Cos => libm::cosf(x),
            Self::Elu if x <= 0.0 => libm::expf(x) - 1.0,
            Self::Elu => x,
        }
    }
}

impl BinaryOp {
    /// A comparison gives 0 or 1. `Max` and `Min` pass a NaN on.
    #[inline(always)]
    pub(crate) fn on_floats(self, a: f32, b: f32) -> f32 {
        let pick_first = |first: bool| if first | a.is_nan() { a } else { b };
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Rem => a % b,
            Self::Pow => libm::powf(a, b),
            Self::Max => pick_first(a > b),
            Self::Min => pick_first(a < b),
            Self::Equal => (a == b).into(),
            Self::Less => (a < b).into(),
            Self::LessEqual => (a <= b).into(),
        }
    }

    /// Overflow wraps, division truncates, and division by zero gives 0.
    #[inline(always)]
    pub(crate) fn on_ints(self, a: i64, b: i64) -> i64 {
        match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Div => a.checked_div(b).unwrap_or(0),
            Self::Rem => a.checked_rem(b).unwrap_or(0),
            Self::Pow => match u32::try_from(b) {
                Ok(power) => a.wrapping_pow(power),
                Err(_) if a.unsigned_abs() == 1 => a.pow((b & 1) as u32),
                Err(_) => 0,
            },
            Self::Max => a.max(b),
            Self::Min => a.min(b),
            Self::Equal => (a == b).into(),
            Self::Less => (a < b).into(),
            Self::LessEqual => (a <= b).into(),
        }
    }

    pub(crate) fn on_scalars(self, a: Scalar, b: Scalar) -> Scalar {
        match a {
            Scalar::Float(a) => Scalar::Float(self.on_floats(a, b.float())),
            Scalar::Int(a) => Scalar::Int(self.on_ints(a, b.int())),
        }
    }
}
