//! The question that is put to a location, and its answer.

use super::candidate::Candidate;
use super::facts::ModelVariables;
use crate::error::{Error, Result};
use crate::interrupt::wait_until;
use std::time::Instant;

#[derive(Clone, Copy)]
pub(crate) struct Query<'a> {
    pub(crate) served: Option<&'a Candidate>,
    /// The most checkpoints to list.
    pub(crate) limit: usize,
    pub(crate) obeys_hold: bool,
    /// Pickles, Flax's files and ONNX files may count where no usual checkpoint does.
    pub(crate) takes_fallbacks: bool,
    pub(crate) wanted: Option<ModelVariables<'a>>,
}

impl Default for Query<'_> {
    fn default() -> Self {
        Self { served: None, limit: 1, obeys_hold: true, takes_fallbacks: true, wanted: None }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Listing {
    /// The checkpoints that are newer than the served one, newest first.
    pub(crate) newer: Vec<Candidate>,
    /// Why the newest checkpoint is missing from `newer`. A single restore fails with this error. A
    /// follower reports it, and serves an older checkpoint meanwhile.
    pub(crate) refusal: Option<Error>,
    /// Reports a skipped file that looks like newer weights, or a location with no checkpoint.
    pub(super) warning: Option<Warning>,
    /// The trainer has marked its run as finished, and its last checkpoint is visible.
    pub(crate) is_finished: bool,
    pub(crate) held_step: Option<u64>,
    /// When the listing may change although the folder has not, because a waiting time ends.
    pub(super) expires_at: Option<Instant>,
}

/// A problem that does not by itself keep an older checkpoint from being restored.
#[derive(Clone)]
pub(super) struct Warning {
    pub(super) cause: Error,
    /// Until then the problem is normal and not reported, as with a temporary file.
    pub(super) report_from: Instant,
    /// The skipped file is certainly newer, so the warning is the listing's `refusal` as well.
    pub(super) is_refusal: bool,
}

impl Warning {
    pub(super) fn now(cause: Error) -> Self {
        Self { cause, report_from: Instant::now(), is_refusal: false }
    }
}

impl Listing {
    /// Whether the newest checkpoint is held back until it has been unchanged for a while.
    pub(crate) fn is_pending(&self) -> bool {
        self.expires_at.is_some() && self.problem().is_none()
    }

    pub(crate) fn wait_for_expiry(&self) -> Result<()> {
        let left = self.expires_at.map(|time| time.saturating_duration_since(Instant::now()));
        wait_until(left.unwrap_or_default(), || Ok(false)).map(drop)
    }

    /// The error that remains to be reported once all that is listed has been restored.
    pub(crate) fn problem(&self) -> Option<Error> {
        let warning = self.warning.as_ref().filter(|warning| warning.report_from <= Instant::now());
        self.refusal.clone().or(warning.map(|warning| warning.cause.clone()))
    }
}
