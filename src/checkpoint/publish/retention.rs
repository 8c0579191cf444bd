//! Which of a folder's published checkpoints may be removed.
//!
//! A run that has finished is kept, unless the next publisher continues it. `.finished` goes when
//! any publisher starts, so an empty file `.kept-genG-stepS` records the last checkpoint of such a run.

use crate::checkpoint::discover::markers::{self, HOLD, Hold};
use crate::checkpoint::discover::names::{EXTENSION, parse_published, published_name};
use crate::checkpoint::store::{self, Look};
use crate::error::{ErrorKind, Result, error};
use std::path::{Path, PathBuf};

const KEPT_PREFIX: &str = ".kept-";

/// A checkpoint's generation and step.
pub(super) type Published = (u64, u64);

/// What publishers have left in a folder.
pub(super) struct Shelved {
    /// From the oldest.
    pub(super) published: Vec<Published>,
    /// The last checkpoint of each run that is kept.
    pub(super) kept: Vec<Published>,
    pub(super) hidden: Vec<String>,
}

impl Shelved {
    pub(super) fn of(folder: &Path) -> Result<Self> {
        let is_ours = |name: &str| name.starts_with('.') || parse_published(name).is_some();
        let names: Vec<String> = match store::of(folder)?.look(folder, &is_ours) {
            Ok(Look::Folder(entries)) => entries.into_iter().map(|entry| entry.name).collect(),
            Ok(Look::File(_)) => {
                return Err(error!(InvalidArgument, "{} is not a folder", folder.display()));
            }
            // A prefix in an object store exists only once there is something under it.
            Err(cause) if cause.kind() == ErrorKind::NotFound => Vec::new(),
            Err(cause) => return Err(cause),
        };
        let kept =
            |name: &String| parse_published(&[name.strip_prefix(KEPT_PREFIX)?, EXTENSION].concat());
        let mut kept = Vec::from_iter(names.iter().filter_map(kept));
        let mut published = Vec::from_iter(names.iter().filter_map(|name| parse_published(name)));
        kept.sort_unstable();
        published.sort_unstable();
        Ok(Self {
            published,
            kept,
            hidden: names.into_iter().filter(|name| name.starts_with('.')).collect(),
        })
    }

    pub(super) fn has(&self, marker: &str) -> bool {
        self.hidden.iter().any(|name| name == marker)
    }
}

pub(super) fn path_of(folder: &Path, (generation, step): Published) -> PathBuf {
    folder.join(published_name(generation, step))
}

/// The record that keeps the run which ended with this checkpoint, and all before it.
pub(super) fn record_of(folder: &Path, (generation, step): Published) -> PathBuf {
    folder
        .join([KEPT_PREFIX, published_name(generation, step).trim_end_matches(EXTENSION)].concat())
}

/// Removes all but the `keep` newest, up to `newest`. A name that is ahead of that is a stray, and
/// must not push a good checkpoint out.
pub(super) fn prune(
    folder: &Path,
    newest: Published,
    keep: usize,
    continued: Option<Published>,
) -> Result<()> {
    let mut contents = Shelved::of(folder)?;
    // Only now is there a checkpoint that continues the run.
    if let Some(last) = contents.kept.pop_if(|last| continued == Some(*last)) {
        remove_if_there(&record_of(folder, last))?;
    }
    let is_removable = |one: &&Published| contents.kept.last() < Some(*one) && **one <= newest;
    let mut outcome = Ok(());
    for &old in contents.published.iter().filter(is_removable).rev().skip(keep) {
        // A hold may come at any moment, so it is read just before each removal.
        let hold = markers::read(&folder.join(HOLD))?.as_deref().map(Hold::parse).transpose();
        let hold = hold.map_err(|cause| cause.context(folder.join(HOLD).display()))?;
        if !hold.is_some_and(|hold| hold.covers(Some(old.0), Some(old.1))) {
            outcome = outcome.and(remove_if_there(&path_of(folder, old)));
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
