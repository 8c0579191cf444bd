//! Takes over a folder that holds the checkpoints of an earlier run.

use super::retention::{
    CheckpointId, PublishedFile, PublishedFiles, mark_finished, remove_if_there,
};
use crate::checkpoint::bind::binding::unwrapped;
use crate::checkpoint::discover::markers::FINISHED;
use crate::checkpoint::{Reader, StoredTensor, store};
use crate::error::{ErrorKind, Result, error};
use crate::files::{TEMPORARY_PREFIX, Writers};
use crate::graph::RESERVED;
use crate::tensor::bracketed;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The run that earlier publishers have left in the folder.
pub(super) struct PreviousRun {
    pub(super) newest: CheckpointId,
    /// The path and the tensors of the newest checkpoint that can be read.
    readable: Option<(PathBuf, Vec<StoredTensor>)>,
    /// The highest first step with which a publisher counts as continuing the run.
    max_continuing_step: u64,
    /// The run has finished at some time, so retention leaves it alone unless it is continued.
    is_kept: bool,
    has_finished: bool,
}

/// Clears the finished marker, and what a killed publisher left half-written.
pub(super) fn take_over(folder: &Path) -> Result<Option<PreviousRun>> {
    let (contents, store) = (PublishedFiles::list(folder)?, store::of(folder)?);
    let mut previous = None;
    if let Some(&PublishedFile { id: newest, .. }) = contents.published.last() {
        let has_finished = contents.hidden.iter().any(|name| name == FINISHED);
        let is_kept = has_finished || contents.kept.contains(&newest);
        previous = Some(PreviousRun {
            newest,
            readable: newest_readable(folder, &contents)?,
            max_continuing_step: max_continuing_step(&contents.published, newest),
            is_kept,
            has_finished,
        });
        if has_finished {
            store.replace(&newest.kept_marker(folder), &mut |_| Ok(()))?;
        }
    }
    for name in &contents.hidden {
        let path = folder.join(name);
        // Another program, such as `convert`, may be writing here too.
        let is_abandoned = || {
            store
                .open(&path)
                .is_ok_and(|blob| blob.is_some_and(|mut blob| blob.writers() != Writers::Open))
        };
        if name == FINISHED || (name.starts_with(TEMPORARY_PREFIX) && is_abandoned()) {
            store.remove(&path)?;
        }
    }
    // A marker is obsolete once no checkpoint that it keeps is left.
    for last in &contents.kept {
        if contents.published.first().is_none_or(|oldest| oldest.id > *last) {
            store.remove(&last.kept_marker(folder))?;
        }
    }
    Ok(previous)
}

/// A continued run keeps about its pace of saving. A first step far beyond that is another run's.
fn max_continuing_step(published: &[PublishedFile], newest: CheckpointId) -> u64 {
    let CheckpointId { generation, step: last } = newest;
    let earlier = published
        .iter()
        .map(|file| file.id)
        .filter(|id| id.generation == generation && id.step < last);
    let stride = last - earlier.map(|id| id.step).max().unwrap_or(0);
    last.saturating_add(last.max(stride.max(1).saturating_mul(4)))
}

fn newest_readable(
    folder: &Path,
    contents: &PublishedFiles,
) -> Result<Option<(PathBuf, Vec<StoredTensor>)>> {
    for &published in contents.published.iter().rev() {
        let path = published.path(folder);
        match Reader::peek(&path) {
            Ok((catalog, _)) => return Ok(Some((path, catalog.tensors))),
            // Retention must not remove a later release's files, or files that nobody could check.
            Err(cause) if matches!(cause.kind(), ErrorKind::Unsupported | ErrorKind::Io) => {
                return Err(cause);
            }
            Err(_) => {}
        }
    }
    Ok(None)
}

impl PreviousRun {
    /// Refuses another model's tensors, which no worker could follow along with the folder's own.
    pub(super) fn check_same_model(&self, tensors: &[StoredTensor]) -> Result<()> {
        let Some((path, theirs)) = &self.readable else { return Ok(()) };
        let (own, theirs) = (weights(tensors), weights(theirs));
        let describe = |name: &str| {
            let [now, then] = [&own, &theirs]
                .map(|side| side.get(name).map_or("absent".into(), |shape| bracketed(shape)));
            (now != then).then(|| format!("`{name}` is {then} there and {now} here"))
        };
        match own.keys().chain(theirs.keys()).find_map(|name| describe(name)) {
            None => Ok(()),
            Some(difference) => Err(error!(
                Mismatch,
                "{} is another model's checkpoint: {difference}; publish to another folder, or \
                 remove that run's checkpoints",
                path.display()
            )),
        }
    }

    /// Lets a publisher whose first step is refused leave a finished run as it found it.
    pub(super) fn restore_finished_marker(&self, folder: &Path) -> Result<()> {
        if self.has_finished { mark_finished(folder, Some(self.newest)) } else { Ok(()) }
    }

    /// Removes the marker again, in case `restore_finished_marker` has put it back.
    pub(super) fn clear_finished_marker(&self, folder: &Path) -> Result<()> {
        if self.has_finished { remove_if_there(&folder.join(FINISHED)) } else { Ok(()) }
    }

    /// Whether the folder has a finished run, and a publisher's first step continues it.
    pub(super) fn is_continued_by(
        &self,
        step: u64,
        tensors: &[StoredTensor],
        sums: &[u32],
    ) -> bool {
        let has_same_weights = || {
            let theirs = self.readable.iter().flat_map(|(_, tensors)| tensors);
            let theirs = BTreeMap::from_iter(theirs.map(|it| (&it.name, it.stored_crc32())));
            let mut own = tensors.iter().zip(sums).filter(|(it, _)| !it.name.starts_with(RESERVED));
            own.all(|(stored, &sum)| theirs.get(&stored.name) == Some(&Some(sum)))
        };
        let last = self.newest.step;
        self.is_kept
            && ((step > last && step <= self.max_continuing_step)
                || (step == last && has_same_weights()))
    }
}

/// The shapes by name, without a trainer's own state, which changes with its optimizer.
fn weights(tensors: &[StoredTensor]) -> BTreeMap<Cow<'_, str>, &[usize]> {
    let weights =
        tensors.iter().filter(|stored| !stored.is_alias && !stored.name.starts_with(RESERVED));
    weights.map(|stored| (unwrapped(&stored.name), &stored.shape[..])).collect()
}
