//! What a language model needs of its [`Model`] beyond the public methods.

use super::model::CheckpointCheck;
use super::{Model, Options, RestorePolicy, Version};
use crate::error::Result;
use crate::graph::Graph;
use crate::memory::{PagedCache, Purpose};
use crate::tensor::DType;
use std::panic::Location;
use std::path::Path;

impl Model {
    /// Makes a model whose version 0 is a checkpoint, of a graph that has no initial weights.
    #[track_caller]
    pub(crate) fn of_checkpoint(
        graph: &Graph,
        options: Options,
        path: &Path,
        check: CheckpointCheck,
    ) -> Result<Self> {
        let options = options.initial_weights(false);
        let model = Self::on(graph, options.backend()?, options, Version::before_first())?;
        model.0.checkpoint_check.get_or_init(|| check);
        model.restore(path)?;
        model.trim();
        Ok(model)
    }

    pub(crate) fn cache_dtype(&self, head_dim: usize) -> DType {
        self.0.engine.backend.cache_dtype(head_dim)
    }

    /// An empty cache on the model's device and in its ledger.
    pub(crate) fn paged_cache(&self, page_bytes: usize, limit: usize) -> PagedCache {
        let owner = self.0.owner.part("KV cache", Location::caller());
        PagedCache::new(owner, self.0.engine.backend.pages(), page_bytes, limit)
    }

    /// How many bytes sessions and caches could hold in all, with what they hold now.
    pub(crate) fn room_for_runs(&self) -> usize {
        let is_for_runs = |purpose| matches!(purpose, Purpose::Arena | Purpose::State);
        self.0.engine.room().saturating_add(self.bytes_for(is_for_runs))
    }

    /// What the next restore will take for its standby bank.
    pub(crate) fn missing_standby_bytes(&self) -> usize {
        let banks = if self.0.options.restore_policy == RestorePolicy::Swap { 2 } else { 1 };
        let held = self.bytes_for(|purpose| purpose == Purpose::Weights);
        let bank_bytes = self.reader(&self.0.owner).read().engine.compiled.bank_bytes;
        (banks * bank_bytes).saturating_sub(held)
    }

    fn bytes_for(&self, is_wanted: impl Fn(Purpose) -> bool) -> usize {
        let blocks = self.memory().blocks.into_iter().filter(|block| is_wanted(block.purpose));
        blocks.map(|block| block.committed_bytes).sum()
    }
}
