//! The types that a checkpoint's elements can have, which are more than a graph's.

use crate::tensor::DType;
use safetensors::Dtype;
use std::fmt;

const OURS: [(Dtype, DType); 8] = [
    (Dtype::BOOL, DType::Bool),
    (Dtype::U8, DType::U8),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
];

/// A type that graphs lack matters only if its tensor is used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum StoredType {
    Ours(DType),
    /// A type that graphs lack, and that can still be copied to a safetensors file.
    Other(Dtype),
    /// The format's own word for something whose data is not read, such as a sparse tensor.
    Opaque(String),
}

impl StoredType {
    /// Bytes per element, if the data can be read.
    pub(crate) fn width(&self) -> Option<usize> {
        match self {
            Self::Ours(dtype) => Some(dtype.size()),
            Self::Other(dtype) => Some(dtype.bitsize() / 8).filter(|&width| width > 0),
            Self::Opaque(_) => None,
        }
    }

    pub(crate) fn in_safetensors(&self) -> Option<Dtype> {
        match self {
            Self::Ours(dtype) => OURS.iter().find(|pair| pair.1 == *dtype).map(|pair| pair.0),
            Self::Other(dtype) => Some(*dtype),
            Self::Opaque(_) => None,
        }
    }

    pub(crate) fn as_float(&self) -> Option<DType> {
        match self {
            Self::Ours(dtype) if dtype.is_float() => Some(*dtype),
            _ => None,
        }
    }

    /// Whether it is signed, if it is an integer or a bool.
    pub(crate) fn as_integer(&self) -> Option<bool> {
        match self.in_safetensors()? {
            Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => Some(true),
            Dtype::BOOL | Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => Some(false),
            _ => None,
        }
    }
}

impl From<Dtype> for StoredType {
    fn from(dtype: Dtype) -> Self {
        let ours = OURS.iter().find(|pair| pair.0 == dtype);
        ours.map_or(Self::Other(dtype), |pair| Self::Ours(pair.1))
    }
}

impl fmt::Display for StoredType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ours(dtype) => dtype.fmt(f),
            Self::Other(dtype) => f.pad(&dtype.to_string().to_lowercase()),
            Self::Opaque(word) => f.pad(word),
        }
    }
}
