//! Paged attention and sampling. Lengths are data, so the launches depend on the step's bucket alone.

use super::{Launcher, checked_size, grid};
use crate::backend::cuda::params::{PagedAttentionParams, SampleParams};
use crate::backend::cuda::stream::Grid;
use crate::backend::refusal::no_cache;
use crate::compile::kernel::{PagedAttention, Sample};
use crate::error::Result;
use crate::graph::decoding::{AttentionLayer, Sampled, words_of};
use crate::tensor::DType;

/// As in `kernels/paged_attention_bf16.cu`.
const BF16_THREADS: usize = 128;

impl Launcher<'_> {
    pub(super) fn paged_attention(&self, kernel: &PagedAttention) -> Result<()> {
        self.memory.cache.as_ref().ok_or_else(no_cache)?;
        let AttentionLayer { index, heads, kv_heads, head_dim, window } = kernel.layer;
        let rotations = kernel.rotations.as_ref().map(|view| self.view(view)).transpose()?;
        checked_size([index + 1, kv_heads, kernel.layer.head_elements()])?;
        let params = PagedAttentionParams {
            queries: self.view(&kernel.queries)?.start,
            keys: self.view(&kernel.keys)?.start,
            values: self.view(&kernel.values)?.start,
            rotations: rotations.map_or(0, |view| view.start),
            spans: self.view(&kernel.spans)?.start,
            pages: self.view(&kernel.pages)?.start,
            output: self.buffer(kernel.output),
            heads: heads as u32,
            kv_heads: kv_heads as u32,
            head_dim: head_dim as u32,
            padded_dim: kernel.layer.padded_dim() as u32,
            first_head: (index * kv_heads) as u32,
            window: window.and_then(|keys| keys.try_into().ok()).unwrap_or(u32::MAX),
            scale: (head_dim as f32).sqrt().recip(),
        };
        let spans = self.count(kernel.span_count)?;
        if self.cores.cache_dtype(head_dim) == DType::F32 {
            let all = self.functions().paged_attention()?;
            self.launch(&all.store_f32, [spans, kv_heads], &params)?;
            return self.launch(&all.attend_f32, [spans, heads], &params);
        }
        let all = self.functions().paged_attention_bf16()?;
        self.launch(&all.store_bf16, [spans, kv_heads], &params)?;
        let attend = if head_dim == 64 { &all.attend_bf16_64 } else { &all.attend_bf16_128 };
        self.sink.launch(attend, Grid { threads: BF16_THREADS, ..grid([spans, heads]) }, &params)
    }

    pub(super) fn sample(&self, kernel: &Sample) -> Result<()> {
        let (rows, length) = (self.count(kernel.rows)?, self.count(kernel.vocabulary)?);
        checked_size([rows, words_of::<Sampled>() + length])?;
        let params = SampleParams {
            logits: self.view(&kernel.logits)?.start,
            settings: self.view(&kernel.settings)?.start,
            output: self.buffer(kernel.output),
            length: length as u32,
        };
        self.launch(&self.functions().sample()?.sample, [rows, 1], &params)
    }
}
