//! Writes a publisher's checkpoints into its folder, and prunes the old ones.

use super::delta_writer::DeltaWriter;
use super::resumable::{is_file_resumable, is_resumable};
use super::retention::{self, CheckpointId, PublishedFile};
use super::write::write_tensors;
use crate::checkpoint::discover::names::FileKind;
use crate::checkpoint::{StoredTensor, TensorData};
use crate::error::{Error, ErrorKind, Result};
use crate::sync::lock;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

#[derive(Clone)]
pub(super) struct FolderWriter {
    pub(super) folder: PathBuf,
    pub(super) generation: u64,
    pub(super) keep: usize,
    /// The last checkpoint of the finished run that this publisher continues.
    pub(super) continued: Option<CheckpointId>,
    pub(super) prune_failures: Arc<Mutex<PruneFailures>>,
    /// Whether each checkpoint is resumable. It is set once a trainer has published weights alone.
    pub(super) resumable: Option<Arc<Mutex<BTreeMap<PublishedFile, bool>>>>,
    pub(super) deltas: Option<Arc<Mutex<DeltaWriter>>>,
}

#[derive(Default)]
pub(super) struct PruneFailures {
    in_a_row: u64,
    pub(super) last: Option<Error>,
}

impl FolderWriter {
    pub(super) fn new(folder: PathBuf, generation: u64) -> Self {
        let (continued, prune_failures, resumable, deltas) = Default::default();
        Self { folder, generation, keep: 3, continued, prune_failures, resumable, deltas }
    }

    pub(super) fn id(&self, step: u64) -> CheckpointId {
        CheckpointId { generation: self.generation, step }
    }

    pub(super) fn write_and_prune(
        &self,
        step: u64,
        tensors: &[StoredTensor],
        sums: Option<&[u32]>,
        data: &mut dyn TensorData,
    ) -> Result<PublishedFile> {
        let (folder, id) = (&self.folder, self.id(step));
        let file = match &self.deltas {
            Some(deltas) => lock(deltas).write((folder, id), tensors, data)?,
            None => {
                let file = PublishedFile { id, kind: FileKind::Full };
                write_tensors(&file.path(folder), id.stamp(), tensors, sums, data).map(|()| file)?
            }
        };
        // The checkpoint is published by now, so a failure to prune is only retried with the next.
        let failure = self.prune(file, is_resumable(tensors)).err();
        let mut prune_failures = lock(&self.prune_failures);
        let count = if failure.is_some() { prune_failures.in_a_row + 1 } else { 0 };
        *prune_failures = PruneFailures { in_a_row: count, last: failure.clone() };
        drop(prune_failures);
        // A single failure may be transient, and a line for each one would flood the log.
        if let Some(cause) = failure.filter(|_| count > 1 && count.is_power_of_two()) {
            let folder = self.folder.display();
            log::warn!(
                target: "steadygraph",
                "old checkpoints pile up in {folder}, as removing them has failed {count} times \
                 in a row: {cause}"
            );
        }
        Ok(file)
    }

    fn prune(&self, newest: PublishedFile, is_resumable: bool) -> Result<()> {
        let Self { folder, keep, continued, .. } = self;
        let Some(resumable) = &self.resumable else {
            return retention::prune(folder, newest.id, *keep, *continued, |_| Ok(false));
        };
        // Each header is read once, and only what is asked for again is remembered.
        let mut resumable = lock(resumable);
        let mut known = std::mem::take(&mut *resumable);
        known.insert(newest, is_resumable);
        retention::prune(folder, newest.id, *keep, *continued, |file| {
            let found = known.get(&file);
            let found = found.map_or_else(|| is_file_resumable(&file.path(folder)), |&it| Ok(it));
            let found = found.or_else(|cause| match cause.kind() {
                ErrorKind::Corrupt | ErrorKind::Incomplete => Ok(false),
                _ => Err(cause),
            })?;
            resumable.insert(file, found);
            Ok(found)
        })
    }
}
