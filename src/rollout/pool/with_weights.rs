//! A pool with a folder of its own, for an agent that does not save a checkpoint in each round.

use super::serving::POLICY_FILE;
use super::{PoolSettings, WorkerPool};
use crate::checkpoint::Publisher;
use crate::error::Result;
use crate::rollout::Spaces;
use crate::runtime::Trainer;
use std::time::Duration;

/// Workers that act with whatever was last [published](Self::publish) to them.
pub struct PoolWithWeights {
    pub pool: WorkerPool,
    publisher: Publisher,
    published: u64,
}

impl Drop for PoolWithWeights {
    /// The workers get time to close their environments, which may own processes.
    fn drop(&mut self) {
        self.pool.dismiss(Duration::from_secs(2));
    }
}

impl PoolWithWeights {
    /// Writes the trainer's first entry into the settings' folder, which is the pool's alone.
    pub fn new(settings: PoolSettings, spaces: &Spaces, trainer: &Trainer) -> Result<Self> {
        let publisher = Publisher::new(&settings.folder)?.keep(2);
        let path = settings.folder.join(POLICY_FILE);
        crate::onnx::save(&trainer.graph()?, trainer.entries()[0].name(), path)?;
        Ok(Self { pool: WorkerPool::new(settings, spaces), publisher, published: 0 })
    }

    pub fn publish(&mut self, trainer: &Trainer) -> Result<()> {
        self.published += 1;
        trainer.with_weights(|weights| self.publisher.publish(weights, self.published)).map(drop)
    }
}
