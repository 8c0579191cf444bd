//! A file that may be a location's newest checkpoint.

use super::names::{self, Role};
use super::place::Place;
use crate::checkpoint::Fingerprint;
use crate::checkpoint::store::timeline::Span;
use crate::error::Error;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

#[derive(Clone, Debug)]
pub(crate) struct Candidate {
    pub(crate) path: PathBuf,
    /// Its path within the location.
    pub(super) name: Box<str>,
    pub(super) role: Role,
    /// By its own name, or by that of its step's folder.
    pub(super) place: Place,
    pub(crate) fingerprint: Fingerprint,
    /// A digest of its shards' fingerprints.
    pub(super) shards: u64,
    /// The writing of all its files.
    pub(super) span: Span,
    /// When it was pointed at its target, if it is a link such as `latest`.
    pub(super) linked_at: Option<SystemTime>,
    /// The poll that first found it so. It orders what coarse times cannot.
    pub(super) seen_at: Instant,
    /// A follower has seen it written again, after another had come.
    pub(super) is_rewritten: bool,
    /// Why it cannot be restored, if a listing shows that.
    pub(super) obstacle: Option<Error>,
}

impl Candidate {
    pub(super) fn new(
        folder: &Path,
        name: &str,
        fingerprint: Fingerprint,
        seen_at: Instant,
    ) -> Self {
        let file = name.rsplit('/').next().unwrap_or(name);
        Self {
            path: folder.join(name),
            name: name.into(),
            role: names::role(file),
            place: Place::of(file),
            fingerprint,
            shards: 0,
            span: Span::of_writing(&fingerprint),
            linked_at: None,
            seen_at,
            is_rewritten: false,
            obstacle: None,
        }
    }

    /// An index need not be rewritten with its shards, so they are a part of its state.
    pub(super) fn set_shards(&mut self, shards: &[Fingerprint]) {
        self.shards = Fingerprint::digest(shards.iter().copied());
        let own = Span::of_writing(&self.fingerprint);
        self.span = shards.iter().map(Span::of_writing).fold(own, Span::covering);
    }

    /// It changes whenever any of its files does.
    pub(crate) fn state(&self) -> (Fingerprint, u64) {
        (self.fingerprint, self.shards)
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.state() == other.state() && self.path == other.path
    }

    pub(super) fn file_name(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or_default()
    }

    /// The entry of the location that it is, or lies in.
    pub(super) fn entry(&self) -> &str {
        self.name.split('/').next().unwrap_or_default()
    }

    /// The folder that has its entry.
    pub(crate) fn folder(&self) -> &Path {
        self.path.ancestors().nth(self.name.split('/').count()).unwrap_or(&self.path)
    }

    /// Whether it is the same file, or lies in the same save's folder.
    pub(super) fn is_same_entry(&self, other: &Self) -> bool {
        self.entry() == other.entry() && self.folder() == other.folder()
    }

    pub(super) fn arrival(&self) -> Span {
        self.linked_at.map_or(Span::of_arrival(&self.fingerprint), Span::instant)
    }

    pub(crate) fn step(&self) -> Option<u64> {
        self.place.step
    }

    /// That of its publisher, if it has one.
    pub(crate) fn generation(&self) -> Option<u64> {
        self.place.rank().first().copied().filter(|_| self.place.is_published())
    }

    pub(super) fn is_tensorflows(&self) -> bool {
        self.name.ends_with(".index")
    }

    pub(super) fn time(&self) -> (SystemTime, Instant) {
        (self.span.end, self.seen_at)
    }

    /// For how long it has been as it is, by the store's clock or by ours.
    pub(super) fn rested(&self) -> Duration {
        let since = self.fingerprint.changed.max(self.span.end).elapsed().unwrap_or_default();
        since.max(self.seen_at.elapsed())
    }
}
