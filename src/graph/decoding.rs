//! The two ops that only a language model's decoding step has, and the records that they take.
//!
//! They have no definition in primitives, since one works on a cache outside the graph and the other
//! searches. A graph that has them is compiled so that a row's bits do not depend on its batch.

use super::Type;
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Dim, Shape};
use bytemuck::{Pod, Zeroable};

/// The tokens whose keys and values one page of the cache holds, for all layers.
pub(crate) const PAGE_TOKENS: usize = 16;

/// The most alternatives that sampling reports for a token.
pub(crate) const MAX_ALTERNATIVES: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum DecodingOp {
    /// `(queries, keys, values, spans, pages[, rotations])`: stores the keys and values in the cache,
    /// and then lets each query attend to its sequence up to its own position.
    ///
    /// The first three are `[tokens, heads * head_dim]`. `spans` are [`TokenSpan`]s, and `pages` has the
    /// handles of each sequence's pages. `rotations` is `[tokens, head_dim]`: the cosines and then
    /// the sines by which queries and keys are rotated.
    PagedAttention(AttentionLayer),
    /// `(logits, settings)`: for each row a [`Sampled`], and after it working memory as long as the
    /// row. The settings are [`SampleSettings`].
    Sample,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AttentionLayer {
    /// Which layer's part of each page it uses.
    pub(crate) index: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    /// How many keys a query sees, its own included.
    pub(crate) window: Option<usize>,
}

impl AttentionLayer {
    /// The query heads that share a key head.
    pub(crate) fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The length of a stored key or value, which is padded to whole vectors.
    pub(crate) fn padded_dim(&self) -> usize {
        self.head_dim.next_multiple_of(16)
    }

    /// The elements of one key head in a page: its keys, and then its values.
    pub(crate) fn head_elements(&self) -> usize {
        2 * PAGE_TOKENS * self.padded_dim()
    }
}

/// Consecutive tokens of one sequence, all in one page. A span with no tokens is padding.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct TokenSpan {
    /// Where it starts among the step's tokens.
    pub(crate) first_token: u32,
    pub(crate) tokens: u32,
    /// Where it starts in its sequence.
    pub(crate) position: u32,
    /// Where its sequence starts in `pages`.
    pub(crate) first_page: u32,
}

/// How the token after one row is chosen.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SampleSettings {
    pub(crate) inverse_temperature: f32,
    pub(crate) top_p: f32,
    /// With 0, all tokens are candidates.
    pub(crate) top_k: u32,
    /// A token that is given, or else [`DRAW`](Self::DRAW) or [`GREEDY`](Self::GREEDY).
    pub(crate) token: i32,
    pub(crate) alternatives: u32,
    /// The low and the high word of a uniform random number.
    pub(crate) random: [u32; 2],
}

impl SampleSettings {
    pub(crate) const DRAW: i32 = -1;
    pub(crate) const GREEDY: i32 = -2;
}

/// A float holds every token's id exactly, since a vocabulary has fewer than 2²⁴.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ScoredToken {
    pub(crate) id: f32,
    /// It is taken after the temperature and before top-k and top-p, and is NaN if a logit is.
    pub(crate) logprob: f32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Sampled {
    pub(crate) token: ScoredToken,
    /// The likeliest tokens, in order. Only as many as were asked for are written.
    pub(crate) alternatives: [ScoredToken; MAX_ALTERNATIVES],
}

/// The length of a record's row in a tensor of 32-bit elements.
pub(crate) const fn words_of<T>() -> usize {
    size_of::<T>() / size_of::<u32>()
}

impl DecodingOp {
    pub(super) fn infer(&self, operands: &[&Type]) -> Result<Type> {
        let matrix = |dtype, rows: &Dim, columns: Dim| Type {
            dtype,
            shape: Shape::from_iter([rows.clone(), columns]),
        };
        let are_matrices = operands.iter().filter(|ty| ty.shape.len() == 2).count();
        let (wanted, result) = match (self, operands) {
            (Self::PagedAttention(layer), [queries, _, _, spans, pages, ..])
                if are_matrices + 1 == operands.len() && pages.shape.len() == 1 =>
            {
                let heads = |count: usize| {
                    matrix(DType::F32, &queries.shape[0], (count * layer.head_dim).into())
                };
                let spans = matrix(DType::I32, &spans.shape[0], words_of::<TokenSpan>().into());
                let pages = Type { dtype: DType::I64, shape: pages.shape.clone() };
                let [q, kv] = [layer.heads, layer.kv_heads].map(heads);
                (vec![q.clone(), kv.clone(), kv, spans, pages, heads(1)], q)
            }
            (Self::Sample, [logits, _]) if are_matrices == 2 => {
                let (rows, length) = (&logits.shape[0], &logits.shape[1]);
                let settings = matrix(DType::I32, rows, words_of::<SampleSettings>().into());
                let result = matrix(DType::F32, rows, length + words_of::<Sampled>());
                (vec![matrix(DType::F32, rows, length.clone()), settings], result)
            }
            _ => return Err(error!(InvalidGraph, "it does not take these operands")),
        };
        let fits = operands.iter().copied().eq(wanted.iter().take(operands.len()));
        ensure!(fits, InvalidGraph, "the operands' types or shapes do not agree");
        Ok(result)
    }
}
