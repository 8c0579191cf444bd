//! NumPy's and JAX's arrays in a pickle, which holds their data itself.

use super::numpy::{self, MOST_TYPE_BYTES, fortran_strides};
use super::pickle::{Call, Id, Object, Pickle, Span};
use crate::checkpoint::read::contents::{FileRange, Placement};
use crate::checkpoint::read::rearrange::dense_strides;
use crate::checkpoint::{StoredTensor, StoredType};
use crate::tensor::{DType, Extents};

/// The parts of an array's recipe.
pub(super) struct PickledArray {
    pub(super) shape: Id,
    dtype: Id,
    data: Id,
    order: Order,
}

enum Order {
    C,
    Fortran,
    /// The data is in C's order, and the array has these of its axes in turn.
    Permuted(Id),
}

impl PickledArray {
    /// Gives `None` for any other object.
    pub(super) fn of(pickle: &Pickle, call: &Call) -> Option<Self> {
        let (callee, arguments) = (pickle.global(call.callee)?, pickle.sequence(call.arguments));
        let state = match (callee.strip_prefix("numpy.").map(without_core), arguments) {
            (Some("multiarray._reconstruct"), _) => call.state?,
            // Protocol 5 writes this for an array with no gaps.
            (Some("numeric._frombuffer"), &[data, dtype, shape, order, ref rest @ ..]) => {
                let order = match (pickle.text(order)?, rest) {
                    ("C", _) => Order::C,
                    ("F", _) => Order::Fortran,
                    ("K", &[axes]) => Order::Permuted(axes),
                    _ => return None,
                };
                return Some(Self { shape, dtype, data, order });
            }
            (_, &[_, _, state, ..]) if callee == "jax._src.array._reconstruct_array" => state,
            _ => return None,
        };
        let &[_version, shape, dtype, is_fortran, data] = pickle.sequence(state) else {
            return None;
        };
        let order = if pickle.count(is_fortran)? == 0 { Order::C } else { Order::Fortran };
        Some(Self { shape, dtype, data, order })
    }

    /// The type, and whether it is big-endian. An array of texts or of objects gives `None`.
    pub(super) fn element(&self, pickle: &Pickle) -> Option<(StoredType, bool)> {
        let Object::Call(call) = pickle.get(self.dtype) else { return None };
        let code = *pickle.sequence(call.arguments).first()?;
        let dtype = match pickle.global(code) {
            Some("ml_dtypes.bfloat16") => StoredType::Ours(DType::BF16),
            Some(other) => StoredType::Opaque(other.into()),
            None => numpy::dtype(pickle.text(code).filter(|code| code.len() <= MOST_TYPE_BYTES)?)?,
        };
        Some((dtype, pickle.text(*pickle.sequence(call.state?).get(1)?)? == ">"))
    }

    /// Gives `None` if the recipe is malformed. `extent` is what the pickle was read from.
    pub(super) fn locate(
        &self,
        pickle: &Pickle,
        extent: FileRange,
        name: &str,
        (dtype, is_big_endian): (StoredType, bool),
    ) -> Option<(StoredTensor, Placement)> {
        let stored_shape = pickle.axes(self.shape)?;
        let Some(width) = dtype.width() else {
            return Some((
                StoredTensor::new(name.into(), dtype, stored_shape),
                Placement::of(extent),
            ));
        };
        let needed = Placement::default().span(&stored_shape, width)? as u64;
        let mut placement = Placement { is_big_endian, ..Placement::of(extent) };
        if needed > 0 {
            let Span { start, length, is_utf8 } = self.span(pickle)?;
            // A byte takes one or two as a character.
            let most = if is_utf8 { 2 * needed } else { needed };
            (needed..=most).contains(&length).then_some(())?;
            (placement.offset, placement.text_bytes) = (start, is_utf8.then_some(length));
        }
        let (shape, strides) = match self.order {
            Order::C => (stored_shape, None),
            Order::Fortran => (stored_shape.clone(), Some(fortran_strides(&stored_shape))),
            Order::Permuted(axes) => {
                let (axes, dense) = (pickle.axes(axes)?, dense_strides(&stored_shape));
                let has_each = (0..dense.len()).all(|axis| axes.contains(&axis));
                (has_each && axes.len() == dense.len()).then_some(())?;
                let permuted = |all: &Extents| Vec::from_iter(axes.iter().map(|&axis| all[axis]));
                (permuted(&stored_shape).into(), Some(permuted(&dense)))
            }
        };
        Some((StoredTensor::new(name.into(), dtype, shape), Placement { strides, ..placement }))
    }

    /// Protocol 2 has no bytes, and writes a call that encodes a text with a character for each.
    fn span(&self, pickle: &Pickle) -> Option<Span> {
        match pickle.called(self.data) {
            Some(("_codecs.encode", &[text, codec])) if pickle.text(codec) == Some("latin1") => {
                pickle.span(text)
            }
            _ => pickle.span(self.data).filter(|span| !span.is_utf8),
        }
    }
}

/// NumPy 2 renamed `core` to `_core`.
fn without_core(name: &str) -> &str {
    name.trim_start_matches('_').trim_start_matches("core.")
}
