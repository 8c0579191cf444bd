//! Why a kernel refuses a run, in the same words on every device.

use crate::compile::kernel::{ErrorContext, Guard, Indexing};
use crate::error::{Error, error};

/// A guard refuses values from this one on. The square of anything smaller is finite.
pub(super) const TOO_LARGE: f32 = 1.8e19;

#[cold]
pub(super) fn not_finite(guard: &Guard, value: f32) -> Error {
    error!(NonFinite, "{} holds {value:e}, so the step was refused", guard.subject)
}

#[cold]
pub(super) fn out_of_range(
    indexing: &Indexing,
    index: i64,
    position: usize,
    length: usize,
) -> Error {
    match &indexing.subject {
        ErrorContext::Indexing(subject) => error!(
            InvalidInput,
            "{subject}: index {index}, at position {position}, is out of range for a length of {length}"
        ),
        ErrorContext::Requirement(reason) => {
            error!(InvalidInput, "at position {position}, {reason}")
        }
    }
}

#[cold]
pub(super) fn no_cache() -> Error {
    error!(Unsupported, "a language model has no sessions; call `generate` or `score`")
}
