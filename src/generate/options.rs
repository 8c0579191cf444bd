//! How a language model is loaded and scheduled.

use crate::runtime::Options;
use crate::tensor::DType;

/// Settings for [`LanguageModel::load`](super::LanguageModel::load). Of these only the device, the
/// precision and the type of the weights change a result.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LanguageOptions {
    pub(super) runtime: Options,
    pub(super) dtype: Option<DType>,
    pub(super) max_step_tokens: Option<usize>,
    pub(super) max_sequences: Option<usize>,
    pub(super) cache_limit: Option<usize>,
}

impl LanguageOptions {
    /// The defaults: the CPU, weights in the checkpoint's type, and a cache that the memory budget bounds.
    pub fn new() -> Self {
        Self::default()
    }

    /// The device, the threads, the precision and how restores work. Its `dtype` is not used.
    pub fn runtime(self, runtime: Options) -> Self {
        Self { runtime, ..self }
    }

    /// The type in which the weights are stored. The default is the checkpoint's own. Under a LoRA
    /// adapter they are `f32`, since rounding would lose a small one.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// The most tokens in one step. Longer prompts are read in chunks, so fewer shorten the pauses of
    /// the sequences that decode beside them. The default is 256 on the CPU and 4,096 on a GPU.
    pub fn max_step_tokens(self, tokens: usize) -> Self {
        Self { max_step_tokens: Some(tokens), ..self }
    }

    /// The most sequences that run at once. The default is 128 on the CPU and 256 on a GPU.
    pub fn max_sequences(self, sequences: usize) -> Self {
        Self { max_sequences: Some(sequences), ..self }
    }

    /// The most bytes of keys and values that are kept. Beyond it, sequences wait or are recomputed.
    pub fn cache_limit(self, bytes: usize) -> Self {
        Self { cache_limit: Some(bytes), ..self }
    }
}
