//! What a trainer's checkpoint holds besides its variables.

use crate::checkpoint::publish::resumable::COUNTERS_KEY;
use crate::checkpoint::{StoredTensor, TensorData};
use crate::error::{Result, error};
use crate::seed::Seed;
use crate::stored;
use crate::tensor::Tensor;
use std::collections::BTreeMap;

pub(super) const RECORD_PREFIX: &str = "steadygraph.record.";

pub(super) struct TrainerState {
    pub(super) step: u64,
    pub(super) seed: Seed,
    /// The runs of training entries since the seed was set.
    pub(super) training_runs: u64,
    /// The runs of other entries since the last training run. This count is not saved.
    pub(super) other_runs: u64,
    /// The user's records, by their keys in a checkpoint.
    pub(super) records: BTreeMap<String, Tensor>,
}

impl TrainerState {
    pub(super) fn new(seed: Seed) -> Self {
        Self { step: 0, seed, training_runs: 0, other_runs: 0, records: BTreeMap::new() }
    }

    pub(super) fn reseed(&mut self, seed: Seed) {
        (self.seed, self.training_runs, self.other_runs) = (seed, 0, 0);
    }

    /// The value under [`COUNTERS_KEY`].
    pub(super) fn counters(&self) -> [i64; 4] {
        [stored::TRAINER.version, self.step, self.seed.get(), self.training_runs]
            .map(u64::cast_signed)
    }

    pub(super) fn read(file: &mut dyn TensorData, tensors: &[StoredTensor]) -> Result<Self> {
        let missing = || {
            error!(
                Mismatch,
                "it is not a trainer's checkpoint, which `publish` and `save` write; to take just its \
                 weights, use `restore`"
            )
        };
        let index = tensors.iter().position(|one| one.name == COUNTERS_KEY).ok_or_else(missing)?;
        let counters = tensors[index].read_whole(index, file)?;
        let counters: &[u64] = bytemuck::cast_slice(counters.as_slice::<i64>().unwrap_or_default());
        stored::TRAINER.check(counters.first().copied())?;
        let &[_, step, seed, training_runs] = counters else { return Err(missing()) };

        let records = (tensors.iter().enumerate())
            .filter(|(_, stored)| stored.name.starts_with(RECORD_PREFIX))
            .map(|(index, stored)| Ok((stored.name.clone(), stored.read_whole(index, file)?)))
            .collect::<Result<_>>()?;
        Ok(Self { step, training_runs, records, ..Self::new(Seed::Given(seed)) })
    }
}
