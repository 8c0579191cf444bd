//! One folder of a location, with its markers.

use super::candidate::Candidate;
use super::inventory::{EntryPattern, Inventory};
use super::markers::Markers;
use super::names;
use crate::checkpoint::{Fingerprint, store};
use crate::error::Result;
use std::path::{Path, PathBuf};
use std::time::Instant;

pub(super) struct FolderLevel {
    pub(super) inventory: Inventory,
    pub(super) markers: Markers,
    /// Which folder the path led to at the last poll.
    identity: Option<u64>,
    /// When the path last came to lead to another folder, through a link or a rename.
    pub(super) replaced_at: Option<Instant>,
}

impl FolderLevel {
    pub(super) fn new(folder: PathBuf, pattern: Option<EntryPattern>) -> Self {
        let inventory = Inventory::new(folder, pattern);
        Self { inventory, markers: Markers::default(), identity: None, replaced_at: None }
    }

    /// Reads the markers and the entries. If the path is a file, gives its fingerprint.
    pub(super) fn poll(&mut self) -> Result<Option<Fingerprint>> {
        if let Some(identity) = store::folder_identity(&self.inventory.folder)
            && self.identity.replace(identity).is_some_and(|former| former != identity)
        {
            self.inventory =
                Inventory::new(self.inventory.folder.clone(), self.inventory.pattern.take());
            self.replaced_at = Some(Instant::now());
        }
        // A writer adds a marker after the files that it is about, so markers are read first. One
        // that turns out to be new or gone costs a second pass.
        for _ in 0..2 {
            let had = self.inventory.has_marker;
            self.markers = Markers::read(&self.inventory.folder, had)?;
            if let Some(file) = self.inventory.poll()? {
                return Ok(Some(file));
            }
            if self.markers.update_presence(had, self.inventory.has_marker) {
                break;
            }
        }
        Ok(None)
    }

    /// Whether `served` came from a folder that this one has replaced, and so no longer counts.
    pub(super) fn has_replaced(&self, served: &Candidate) -> bool {
        self.replaced_at.is_some_and(|time| served.seen_at < time)
            && served.path.starts_with(&self.inventory.folder)
    }

    /// The only subfolder like `checkpoints` with weights. The `known` one counts even if empty.
    pub(super) fn container(&self, known: Option<&Path>) -> Option<PathBuf> {
        let folder = &self.inventory.folder;
        let is_known = |name: &str| known.is_some_and(|known| known.ends_with(name));
        let all = self.inventory.other_folders().filter(|(name, _)| names::is_container(name));
        let mut found = all.filter(|(name, weights)| weights.is_some() || is_known(name));
        found.next().filter(|_| found.next().is_none()).map(|(name, _)| folder.join(name))
    }
}
