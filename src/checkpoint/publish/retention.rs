//! Decides which of a folder's published checkpoints may be removed.
//!
//! A finished run is kept, unless the next publisher continues it. Every new publisher removes
//! `.finished`, so an empty marker `.kept-genG-stepS` records the last checkpoint of such a run.

use crate::checkpoint::Stamp;
use crate::checkpoint::discover::markers::{self, FINISHED, HOLD, Hold};
use crate::checkpoint::discover::names::{self, FileKind, parse_published};
use crate::checkpoint::store::{self, PathContents};
use crate::error::{ErrorKind, Result, error};
use std::path::{Path, PathBuf};

const KEPT_PREFIX: &str = ".kept-";

/// Names a published checkpoint. The order is that in which followers take them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CheckpointId {
    pub(super) generation: u64,
    pub(super) step: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PublishedFile {
    pub(super) id: CheckpointId,
    pub(super) kind: FileKind,
}

impl CheckpointId {
    pub(super) fn stamp(self) -> Stamp {
        Stamp { generation: Some(self.generation), step: Some(self.step) }
    }

    /// The marker that keeps the run which ended with this checkpoint, and all runs before it.
    pub(super) fn kept_marker(self, folder: &Path) -> PathBuf {
        folder.join(KEPT_PREFIX.to_owned() + &names::published_stem(self.generation, self.step))
    }
}

impl PublishedFile {
    pub(super) fn parse(name: &str) -> Option<Self> {
        let (generation, step, kind) = parse_published(name)?;
        Some(Self { id: CheckpointId { generation, step }, kind })
    }

    fn name(self) -> String {
        names::published_name(self.id.generation, self.id.step, self.kind)
    }

    pub(super) fn path(self, folder: &Path) -> PathBuf {
        folder.join(self.name())
    }
}

/// What publishers have left in a folder.
pub(super) struct PublishedFiles {
    /// The checkpoints, oldest first.
    pub(super) published: Vec<PublishedFile>,
    /// The last checkpoint of each run that is kept.
    pub(super) kept: Vec<CheckpointId>,
    pub(super) hidden: Vec<String>,
}

impl PublishedFiles {
    pub(super) fn list(folder: &Path) -> Result<Self> {
        let is_ours = |name: &str| name.starts_with('.') || parse_published(name).is_some();
        let names: Vec<String> = match store::of(folder)?.list(folder, &is_ours) {
            Ok(PathContents::Folder(entries)) => {
                entries.into_iter().map(|entry| entry.name).collect()
            }
            Ok(PathContents::File(_)) => {
                return Err(error!(InvalidArgument, "{} is not a folder", folder.display()));
            }
            // A prefix in an object store exists only once there is something under it.
            Err(cause) if cause.kind() == ErrorKind::NotFound => Vec::new(),
            Err(cause) => return Err(cause),
        };
        let kept = |name: &String| {
            let (generation, step) = names::parse_published_stem(name.strip_prefix(KEPT_PREFIX)?)?;
            Some(CheckpointId { generation, step })
        };
        let mut kept = Vec::from_iter(names.iter().filter_map(kept));
        let mut published =
            Vec::from_iter(names.iter().filter_map(|name| PublishedFile::parse(name)));
        kept.sort_unstable();
        published.sort_unstable();
        let hidden = names.into_iter().filter(|name| name.starts_with('.')).collect();
        Ok(Self { published, kept, hidden })
    }
}

/// The marker has the name of a full checkpoint even after a delta. A follower that cannot read deltas
/// then keeps waiting, and does not take the base for the last step.
pub(super) fn mark_finished(folder: &Path, last: Option<CheckpointId>) -> Result<()> {
    let last = last.map(|id| PublishedFile { id, kind: FileKind::Full }.name()).unwrap_or_default();
    store::of(folder)?.replace(&folder.join(FINISHED), &mut |file| writeln!(file, "{last}"))
}

/// Removes all but the last `keep` checkpoints up to `newest`. A name beyond `newest` is not this
/// publisher's, and must not push a good checkpoint out. The last `keep` that are resumable stay
/// too, and so does the base of each delta that stays, which is the last full checkpoint before it.
pub(super) fn prune(
    folder: &Path,
    newest: CheckpointId,
    keep: usize,
    continued: Option<CheckpointId>,
    mut is_resumable: impl FnMut(PublishedFile) -> Result<bool>,
) -> Result<()> {
    let mut contents = PublishedFiles::list(folder)?;
    // The finished run loses its marker only now that a checkpoint continues it.
    if let Some(last) = contents.kept.pop_if(|last| continued == Some(*last)) {
        remove_if_there(&last.kept_marker(folder))?;
    }
    let is_removable =
        |one: &&PublishedFile| contents.kept.last() < Some(&one.id) && one.id <= newest;
    // A hold may come at any moment, so it is read just before each removal.
    let is_held = |id: CheckpointId| -> Result<bool> {
        let hold = markers::read(&folder.join(HOLD))?.as_deref().map(Hold::parse).transpose();
        let hold = hold.map_err(|cause| cause.context(folder.join(HOLD).display()))?;
        Ok(hold.is_some_and(|hold| hold.covers(Some(id.generation), Some(id.step))))
    };
    let (mut outcome, mut resumable, mut generation_needing_base) = (Ok(()), 0, None);
    for (newer, &old) in contents.published.iter().filter(is_removable).rev().enumerate() {
        let is_needed = resumable < keep && is_resumable(old)?;
        resumable += usize::from(is_needed);
        let is_base =
            old.kind == FileKind::Full && generation_needing_base.take() == Some(old.id.generation);
        let mut stays = is_needed || is_base || newer < keep || is_held(old.id)?;
        if !stays {
            let removed = remove_if_there(&old.path(folder));
            (stays, outcome) = (removed.is_err(), outcome.and(removed));
        }
        if stays && old.kind == FileKind::Delta {
            generation_needing_base = Some(old.id.generation);
        }
    }
    outcome
}

pub(super) fn remove_if_there(path: &Path) -> Result<()> {
    match store::of(path)?.remove(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
