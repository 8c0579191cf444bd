//! Which of two checkpoints is newer.
//!
//! Within a series of names the numbers decide, and between series their steps if both have one.
//! Otherwise the time of the last change does.

use super::names::Place;
use crate::checkpoint::Fingerprint;
use crate::error::{Error, Result, error};
use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// Copying a folder changes all its times at once, so only a longer gap means anything.
pub(crate) const CLEAR_GAP: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub(crate) struct Candidate {
    pub(crate) path: PathBuf,
    pub(crate) fingerprint: Fingerprint,
    /// A digest of its shards' fingerprints.
    shards: u64,
    pub(super) place: Place,
    /// The number of the look that first found it so. It orders what coarse times cannot.
    pub(super) seen_at: u64,
}

impl Candidate {
    pub(super) fn new(
        path: PathBuf,
        (fingerprint, shards): (Fingerprint, u64),
        place: Place,
    ) -> Self {
        Self { path, fingerprint, shards, place, seen_at: 0 }
    }

    /// It changes whenever any of its files does.
    pub(crate) fn state(&self) -> (Fingerprint, u64) {
        (self.fingerprint, self.shards)
    }

    /// Such a file is never rewritten.
    pub(crate) fn is_published(&self) -> bool {
        self.place.series.is_none()
    }

    fn time(&self) -> (SystemTime, u64) {
        (self.fingerprint.modified, self.seen_at)
    }

    fn rank(&self) -> (&[u64], (SystemTime, u64), &Path) {
        (&self.place.rank, self.time(), &self.path)
    }

    pub(super) fn is_later_than(&self, other: &Candidate) -> bool {
        self.time() > other.time()
    }

    /// `may_go_down` says that the trainer is known to have started over.
    pub(super) fn follows(&self, served: &Candidate, may_go_down: bool) -> bool {
        if self.path == served.path {
            // It has been rewritten or replaced, whatever its times say.
            return self.state() != served.state();
        }
        let is_later = self.is_later_than(served);
        let is_higher = match self.place.step.zip(served.place.step) {
            _ if self.place.series == served.place.series => self.rank() > served.rank(),
            Some((own, theirs)) if own != theirs => own > theirs,
            _ => is_later,
        };
        is_higher || (is_later && may_go_down && !self.is_published())
    }

    /// Nothing says which of the two is newer.
    pub(super) fn is_level_with(&self, other: &Candidate) -> bool {
        let by_name = match self.place.series == other.place.series {
            true => self.place.rank != other.place.rank,
            false => {
                self.place.step.zip(other.place.step).is_some_and(|(own, theirs)| own != theirs)
            }
        };
        !by_name && !self.is_published() && self.time() == other.time()
    }

    pub(super) fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into()
    }
}

/// A series counts as being as new as its last in rank.
pub(super) fn sort_newest_first(candidates: &mut [Candidate]) {
    candidates.sort_by(|a, b| b.rank().cmp(&a.rank()));
    let mut lasts = HashMap::new();
    for one in candidates.iter() {
        lasts.entry(one.place.series.clone()).or_insert((one.place.step, one.time()));
    }
    let by_steps = lasts.values().all(|last| last.0.is_some());
    let key = |one: &Candidate| {
        let (step, time) = lasts[&one.place.series];
        // Where file times are too coarse to tell, a publisher's files win.
        (Reverse((step.filter(|_| by_steps), time)), one.place.series.clone())
    };
    candidates.sort_by_cached_key(key);
}

/// Two series that have the same step are two networks, such as an online and a target one.
pub(super) fn check_one_network<'a>(candidates: impl Iterator<Item = &'a Candidate>) -> Result<()> {
    let mut by_rank = HashMap::new();
    for one in candidates.filter(|one| !one.place.rank.is_empty()) {
        let Some(network) = one.place.network() else { continue };
        let (first, other) = *by_rank.entry(&one.place.rank).or_insert((network, one));
        if first != network {
            let (a, b, pattern) = (
                other.name(),
                one.name(),
                one.path.with_file_name(network.replace('#', "*") + "*"),
            );
            let pattern = pattern.display().to_string().replace("**", "*");
            return Err(error!(
                Mismatch,
                "`{a}` and `{b}` have the same step; name one series, as in '{pattern}'"
            ));
        }
    }
    Ok(())
}

pub(super) fn gone_back(served: &Candidate, older: &[Candidate]) -> Option<Error> {
    let since = served.fingerprint.modified.checked_add(CLEAR_GAP)?;
    let later = older
        .iter()
        .find(|one| one.place.network().is_some() && one.fingerprint.modified > since)?;
    let (later, served) = (later.path.display(), served.path.display());
    Some(error!(
        Mismatch,
        "{later} was written after {served}, and has a lower step; if the trainer went back, remove its earlier files"
    ))
}
