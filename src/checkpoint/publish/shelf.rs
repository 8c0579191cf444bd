//! The folder of one publisher: adding a checkpoint, and retiring the old ones.

use super::retention::{self, Published, path_of};
use super::write::write_all;
use crate::checkpoint::{ReadBytes, Stamp, Stored};
use crate::error::{Error, Result};
use crate::sync::lock;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

#[derive(Clone)]
pub(super) struct Shelf {
    pub(super) folder: PathBuf,
    pub(super) generation: u64,
    pub(super) keep: usize,
    /// The last checkpoint of the finished run that this publisher continues.
    pub(super) continued: Option<Published>,
    /// How many prunings in a row have failed, and why the last one did.
    pub(super) failures: Arc<Mutex<(u64, Option<Error>)>>,
}

impl Shelf {
    pub(super) fn path(&self, step: u64) -> PathBuf {
        path_of(&self.folder, (self.generation, step))
    }

    pub(super) fn put(
        &self,
        step: u64,
        tensors: &[Stored],
        data: &mut dyn ReadBytes,
    ) -> Result<()> {
        let stamp = Stamp { generation: Some(self.generation), step: Some(step) };
        write_all(&self.path(step), stamp, tensors, data)?;
        // The new checkpoint is out by now, so what cannot be removed waits for the next one.
        let failure =
            retention::prune(&self.folder, (self.generation, step), self.keep, self.continued)
                .err();
        let mut failures = lock(&self.failures);
        let count = if failure.is_some() { failures.0 + 1 } else { 0 };
        *failures = (count, failure.clone());
        drop(failures);
        // One failure may be chance, and a line for each would flood the log.
        if let Some(cause) = failure.filter(|_| count > 1 && count.is_power_of_two()) {
            let folder = self.folder.display();
            log::warn!(
                target: "steadygraph",
                "old checkpoints pile up in {folder}, as removing them has failed {count} times \
                 in a row: {cause}"
            );
        }
        Ok(())
    }
}
