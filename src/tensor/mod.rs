//! Element types, symbolic dimensions and host tensors.
#![forbid(unsafe_code)]

mod dim;
mod dtype;
pub(crate) mod floats;
mod host;
#[cfg(feature = "onnx")]
mod parse;

pub use dim::Dim;
#[cfg(feature = "onnx")]
pub(crate) use dim::DimNode;
pub use dtype::{DType, Element};
pub(crate) use host::Elements;
pub(crate) use host::byte_length;
pub use host::{Tensor, TensorView};

use crate::error::{Result, ensure};
use smallvec::SmallVec;
use std::fmt::Display;

/// The most axes that a value in a graph may have.
pub(crate) const MAX_RANK: usize = 8;

/// A shape whose dimensions may be symbolic.
pub(crate) type Shape = SmallVec<[Dim; 4]>;

/// A concrete shape. It holds any shape of a graph without touching the heap.
pub(crate) type Extents = SmallVec<[usize; MAX_RANK]>;

pub(crate) fn element_count(shape: &[Dim]) -> Dim {
    shape.iter().fold(Dim::ONE, |count, dim| count * dim)
}

/// Refuses a shape whose [`element_count`] would take too long, since the terms of its lengths
/// multiply.
pub(crate) fn check_terms(shape: &[Dim]) -> Result<()> {
    const MAX_TERMS: usize = 1000;
    ensure!(
        shape.iter().map(Dim::term_count).fold(1, usize::saturating_mul) <= MAX_TERMS,
        Unsupported,
        "a symbolic shape has grown too complex: the limit is {MAX_TERMS} terms in the product of \
         its lengths; export those axes with fixed lengths"
    );
    Ok(())
}

/// Gives the shape as numbers, if it has no named size.
pub(crate) fn fixed_extents(shape: &[Dim]) -> Option<Extents> {
    shape.iter().map(Dim::as_usize).collect()
}

pub(crate) fn shape_of(extents: &[usize]) -> Shape {
    extents.iter().map(|&extent| Dim::from(extent)).collect()
}

/// Writes a type as `f32[batch, 4]`.
pub(crate) fn describe<D: Display>(dtype: DType, shape: &[D]) -> String {
    format!("{dtype}{}", bracketed(shape))
}

pub(crate) fn bracketed<D: Display>(shape: &[D]) -> String {
    let dims: Vec<String> = shape.iter().map(D::to_string).collect();
    format!("[{}]", dims.join(", "))
}
