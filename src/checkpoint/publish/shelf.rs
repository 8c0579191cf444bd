//! The folder of one publisher: adding a checkpoint, and retiring the old ones.

use super::write::write_all;
use crate::checkpoint::discover::names::{parse_published, published_name};
use crate::checkpoint::store::{self, Look};
use crate::checkpoint::{ReadBytes, Stamp, Stored};
use crate::error::{ErrorKind, Result, error};
use std::path::{Path, PathBuf};

#[derive(Clone)]
pub(super) struct Shelf {
    pub(super) folder: PathBuf,
    pub(super) generation: u64,
    pub(super) keep: usize,
}

impl Shelf {
    pub(super) fn path(&self, step: u64) -> PathBuf {
        self.folder.join(published_name(self.generation, step))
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
        self.remove_old(step).ok();
        Ok(())
    }

    /// A name that is ahead of this step is a stray, and must not push a good checkpoint out.
    fn remove_old(&self, step: u64) -> Result<()> {
        let names = names(&self.folder, &|name| parse_published(name).is_some())?;
        let mut published: Vec<_> = names.iter().filter_map(|name| parse_published(name)).collect();
        published.retain(|&stamp| stamp <= (self.generation, step));
        published.sort_unstable();
        let store = store::of(&self.folder)?;
        for &(generation, step) in published.iter().rev().skip(self.keep) {
            store.remove(&self.folder.join(published_name(generation, step))).ok();
        }
        Ok(())
    }
}

pub(super) fn names(folder: &Path, wanted: &dyn Fn(&str) -> bool) -> Result<Vec<String>> {
    match store::of(folder)?.look(folder, wanted) {
        Ok(Look::Folder(entries)) => Ok(entries.into_iter().map(|entry| entry.name).collect()),
        Ok(Look::File(_)) => Err(error!(InvalidArgument, "{} is not a folder", folder.display())),
        // A prefix in an object store exists only once there is something under it.
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        Err(cause) => Err(cause),
    }
}
