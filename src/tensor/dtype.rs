//! Element types.

use std::fmt;

/// The type of a tensor's elements.
///
/// Arithmetic on floats is done in `F32`. The other float types convert at the edges: in
/// checkpoints, in [narrow weights](crate::Options::dtype), and through a cast next to an input or output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// One byte, 0 or 1.
    Bool,
    /// Unsigned 8-bit integer.
    U8,
    /// Signed 32-bit integer.
    I32,
    /// Signed 64-bit integer.
    I64,
    /// IEEE half precision.
    F16,
    /// Brain float: the upper half of an `F32`.
    BF16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
}

impl DType {
    /// Bytes per element. It is private so that types narrower than a byte can be added.
    #[inline]
    pub(crate) const fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// The type in which values of this type are computed and weights are kept.
    pub(crate) fn computed_as(self) -> Self {
        if self.is_float() { Self::F32 } else { self }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

mod sealed {
    pub trait Sealed:
        bytemuck::NoUninit + bytemuck::CheckedBitPattern + Default + std::fmt::Debug
    {
    }
}

/// A Rust type that tensors can hold: `bool`, `u8`, `i32`, `i64`, `f32`, `f64`, or the `f16` and
/// `bf16` of the crate `half`.
pub trait Element: sealed::Sealed {
    /// The matching [`DType`].
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(bool => Bool, u8 => U8, i32 => I32, i64 => I64, f32 => F32, f64 => F64);
elements!(half::f16 => F16, half::bf16 => BF16);
