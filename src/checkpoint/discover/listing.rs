//! What is asked of a location, and what it answers.

use super::Wanted;
use super::candidate::Candidate;
use super::passed_over::Note;
use crate::error::{Error, Result};
use crate::interrupt::wait_until;
use std::time::Instant;

/// What a caller wants to know.
#[derive(Clone, Copy)]
pub(crate) struct Query<'a> {
    pub(crate) served: Option<&'a Candidate>,
    /// How many checkpoints to list.
    pub(crate) most: usize,
    pub(crate) obeys_hold: bool,
    pub(crate) wanted: Option<Wanted<'a>>,
}

impl Default for Query<'_> {
    fn default() -> Self {
        Self { served: None, most: 1, obeys_hold: true, wanted: None }
    }
}

/// The answer.
#[derive(Clone, Default)]
pub(crate) struct Listing {
    /// Those that are newer than the one being served, newest first.
    pub(crate) newer: Vec<Candidate>,
    /// Why the newest is not among them. A follower takes an older one meanwhile and says so,
    /// which one restore cannot.
    pub(crate) objection: Option<Error>,
    /// What else looks like newer weights, or that there are none at all.
    pub(super) note: Option<Note>,
    /// The writer has said that it is done, and its last checkpoint is to be seen.
    pub(crate) is_final: bool,
    pub(crate) held: Option<u64>,
    /// The answer may be another one from then on, with no change in the folder.
    pub(super) expires: Option<Instant>,
}

impl Listing {
    /// Whether the newest checkpoint has yet to rest before it is believed.
    pub(crate) fn is_pending(&self) -> bool {
        self.expires.is_some() && self.complaint().is_none()
    }

    pub(crate) fn wait_out(&self) -> Result<()> {
        let left = self.expires.map(|time| time.saturating_duration_since(Instant::now()));
        wait_until(left.unwrap_or_default(), || Ok(false)).map(drop)
    }

    /// What a follower that has restored all that it can has to report.
    pub(crate) fn complaint(&self) -> Option<Error> {
        let note = self.note.as_ref().filter(|note| note.counts_from <= Instant::now());
        self.objection.clone().or(note.map(|note| note.cause.clone()))
    }
}
