//! A publisher's taking over of a folder that has an earlier run's checkpoints.

use super::retention::{Published, Shelved, path_of, record_of, remove_if_there};
use crate::checkpoint::bind::binding::unwrapped;
use crate::checkpoint::discover::markers::FINISHED;
use crate::checkpoint::read::source::Checksum;
use crate::checkpoint::{ReadBytes, Reader, Stored, store};
use crate::error::{ErrorKind, Result, error};
use crate::files::{TEMPORARY_PREFIX, Writers};
use crate::graph::RESERVED;
use crate::tensor::bracketed;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The newest checkpoint that earlier publishers have left.
pub(super) struct Predecessor {
    pub(super) newest: Published,
    /// The path and the tensors of the newest that can be read.
    readable: Option<(PathBuf, Vec<Stored>)>,
    /// The highest step at which a publisher may still be going on with that run.
    reach: u64,
    is_kept: bool,
    has_finished: bool,
}

/// Clears the finished marker, and what a killed publisher left half-written.
pub(super) fn take_over(folder: &Path) -> Result<Option<Predecessor>> {
    let (contents, store) = (Shelved::of(folder)?, store::of(folder)?);
    let mut predecessor = None;
    if let Some(&newest) = contents.published.last() {
        let has_finished = contents.has(FINISHED);
        let is_kept = has_finished || contents.kept.contains(&newest);
        predecessor = Some(Predecessor {
            newest,
            readable: newest_readable(folder, &contents)?,
            reach: reach(&contents.published, newest),
            is_kept,
            has_finished,
        });
        if has_finished {
            store.replace(&record_of(folder, newest), &mut |_| Ok(()))?;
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
    let is_spent =
        |last: &&Published| contents.published.first().is_none_or(|oldest| oldest > *last);
    contents
        .kept
        .iter()
        .filter(is_spent)
        .try_for_each(|&last| store.remove(&record_of(folder, last)))?;
    Ok(predecessor)
}

/// A run goes on at about the pace at which it saved. A first step far beyond that is another run's.
fn reach(published: &[Published], (generation, last): Published) -> u64 {
    let own = published.iter().filter(|one| one.0 == generation && one.1 < last);
    let stride = last - own.map(|one| one.1).max().unwrap_or(0);
    last.saturating_add(last.max(stride.max(1).saturating_mul(4)))
}

fn newest_readable(folder: &Path, contents: &Shelved) -> Result<Option<(PathBuf, Vec<Stored>)>> {
    for &published in contents.published.iter().rev() {
        let path = path_of(folder, published);
        match Reader::peek(&path) {
            Ok((catalog, _)) => return Ok(Some((path, catalog.tensors))),
            // Retention would remove what a later release has published, or what nobody has seen.
            Err(cause) if matches!(cause.kind(), ErrorKind::Unsupported | ErrorKind::Io) => {
                return Err(cause);
            }
            Err(_) => {}
        }
    }
    Ok(None)
}

impl Predecessor {
    /// Refuses another model's tensors, which no worker could follow along with the folder's own.
    pub(super) fn check_same_model(&self, tensors: &[Stored]) -> Result<()> {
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

    /// A publisher that is refused leaves a finished run as it found it.
    pub(super) fn withdraw(&self, folder: &Path) -> Result<()> {
        if self.has_finished {
            super::publisher::mark_finished(folder, Some(self.newest))?;
        }
        Ok(())
    }

    /// Takes back the finished marker that a refusal has restored.
    pub(super) fn enter(&self, folder: &Path) -> Result<()> {
        if self.has_finished { remove_if_there(&folder.join(FINISHED)) } else { Ok(()) }
    }

    /// Whether the folder has a finished run, and a publisher's first step continues it.
    pub(super) fn is_continued_by(
        &self,
        step: u64,
        tensors: &[Stored],
        data: &mut dyn ReadBytes,
    ) -> bool {
        let mut has_same_weights = || {
            let theirs = self.readable.iter().flat_map(|(_, tensors)| tensors);
            let sums = BTreeMap::from_iter(theirs.map(|stored| (&stored.name, stored.checksum)));
            tensors.iter().enumerate().filter(|(_, stored)| !stored.name.starts_with(RESERVED)).all(
                |(index, stored)| {
                    let sum =
                        stored.crc32(index, data).ok().map(|sum| Checksum::Crc32 { seed: 0, sum });
                    sums.get(&stored.name) == Some(&sum)
                },
            )
        };
        let last = self.newest.1;
        self.is_kept
            && ((step > last && step <= self.reach) || (step == last && has_same_weights()))
    }
}

/// The shapes by name, without a trainer's own state, which changes with its optimizer.
fn weights(tensors: &[Stored]) -> BTreeMap<Cow<'_, str>, &[usize]> {
    let weights =
        tensors.iter().filter(|stored| !stored.is_alias && !stored.name.starts_with(RESERVED));
    weights.map(|stored| (unwrapped(&stored.name), &stored.shape[..])).collect()
}
