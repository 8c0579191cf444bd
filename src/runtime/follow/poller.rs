//! One poll of a follower: lists the location, and restores the newest checkpoint that is good.

use super::status::StatusBoard;
use super::{Polling, Progress, RestoreTarget, Taken};
use crate::checkpoint::discover::{self, Candidate, Listing, Location, Query};
use crate::checkpoint::{Binding, Fingerprint, ShardHistory};
use crate::error::{Error, ErrorKind, Result};
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

/// How many older checkpoints are considered when the newest is refused.
const MAX_FALLBACKS: usize = 64;
/// Bounds the time of one poll in a folder full of bad files.
const MAX_TRIES_PER_POLL: usize = 16;
/// On a network file system data can arrive with no change of size or time, so the newest file is
/// tried again after this, and then at doubling intervals.
const FIRST_RETRY: Duration = Duration::from_millis(500);
/// The longest interval between retries of a transient failure, such as a store that is down.
const MAX_BACKOFF: Duration = Duration::from_secs(8);

/// How long a finished trainer's last checkpoint may stay incomplete, as when its data comes late.
const GIVE_UP_AFTER: Duration = Duration::from_secs(30);

struct FailedRestore {
    state: (Fingerprint, u64),
    cause: Error,
    at: Instant,
    retry_after: Duration,
    /// A half-written file is normal, and counts as refused only if it stays that way.
    is_counted: bool,
    /// From then on, a counted failure no longer keeps the follower from reporting `finished`.
    give_up_at: Instant,
}

impl FailedRestore {
    fn is_given_up(&self) -> bool {
        self.is_counted && self.give_up_at <= self.at
    }
}

/// The part of a follower's status that its polls produce.
#[derive(Clone, Default)]
pub(super) struct PollResult {
    pub(super) restores: u64,
    pub(super) refused: u64,
    pub(super) stale_since: Option<Instant>,
    pub(super) last_error: Option<Error>,
    pub(super) finished: bool,
    pub(super) held_step: Option<u64>,
    pub(super) restorer: Option<u32>,
    pub(super) stragglers: Vec<u32>,
    /// When the restorer's present poll began, if it is in one.
    pub(super) restorer_polls_since: Option<Instant>,
    /// How many calls of [`catch_up`](super::Follower::catch_up) it answers.
    pub(super) catch_ups: u64,
}

impl PollResult {
    /// `started` is when the poll began.
    pub(super) fn note_staleness(&mut self, started: Instant) {
        self.stale_since = self.last_error.as_ref().map(|_| self.stale_since.unwrap_or(started));
    }
}

#[derive(Clone)]
pub(super) struct PollSettings {
    pub(super) location: PathBuf,
    pub(super) binding: Binding,
    pub(super) interval: Duration,
    pub(super) obeys_hold: bool,
}

#[derive(Clone, Default)]
pub(super) struct LastRestored {
    served: Option<Candidate>,
    /// The fingerprints that the checkpoint's shards had when they were read.
    shards: Vec<Fingerprint>,
    /// A member of a group has only this.
    pub(super) taken: Option<Taken>,
}

pub(super) struct Poller {
    target: Arc<dyn RestoreTarget>,
    location: Location,
    settings: PollSettings,
    pub(super) progress: Progress,
    began: SystemTime,
    /// The failures of files that are still there, unchanged, and newer than the served one.
    failures: HashMap<PathBuf, FailedRestore>,
    /// How long the last two listings took. The shorter counts, since one may have been delayed.
    listing_times: [Duration; 2],
    /// How many polls in a row the store has failed.
    failed_polls: u32,
}

impl Polling for Poller {
    fn poll(&mut self) -> PollResult {
        let (started, failed_before) = (Instant::now(), std::mem::take(&mut self.failed_polls));
        self.list_and_restore();
        if self.failed_polls > 0 {
            self.failed_polls = failed_before.saturating_add(1);
        }
        self.progress.result.note_staleness(started);
        self.progress.result.clone()
    }

    fn wait(&mut self, board: &StatusBoard) {
        drop(board.wait(self.next_delay(), |state| state.is_closed));
    }

    fn start_over(&mut self) {
        self.progress.last_restored = LastRestored::default();
    }

    fn progress(&mut self) -> &mut Progress {
        &mut self.progress
    }
}

impl Poller {
    pub(super) fn new(target: Arc<dyn RestoreTarget>, settings: PollSettings) -> Self {
        Self {
            target,
            location: Location::new(&settings.location),
            settings,
            progress: Progress::default(),
            failures: HashMap::new(),
            began: SystemTime::now(),
            listing_times: [Duration::ZERO; 2],
            failed_polls: 0,
        }
    }

    fn list(&mut self, limit: usize) -> Result<Listing> {
        let wanted = Some((self.target.variables(), &self.settings.binding));
        let served = self.progress.last_restored.served.as_ref();
        self.location.list(&Query {
            served,
            limit,
            obeys_hold: self.settings.obeys_hold,
            wanted,
            ..Query::default()
        })
    }

    /// Fails if the checkpoints that are there have other names or shapes than the model. Any other
    /// problem may pass with time, but that one does not.
    pub(super) fn check_compatible(&mut self) -> Result<()> {
        let (target, binding) = (Arc::clone(&self.target), self.settings.binding.clone());
        let wanted = Some((target.variables(), &binding));
        let mismatch = |file: &Candidate| discover::incompatibility(&file.path, wanted);
        let listing = match self.list(1) {
            Ok(listing) if listing.is_pending() => {
                listing.wait_for_expiry().and_then(|()| self.list(1))
            }
            other => other,
        };
        if let Ok(Listing { refusal: Some(cause), .. }) = &listing
            && cause.kind() == ErrorKind::NotRestorable
        {
            return Err(cause.clone());
        }
        if !listing.as_ref().is_ok_and(|listing| !listing.newer.is_empty())
            && let Err(cause) = target.variables().check_restorable()
        {
            // ONNX files may yet come, but most trainers write none.
            log::warn!(target: "steadygraph", "following {}: {cause}", self.settings.location.display());
        }
        let newest = listing.ok().and_then(|listing| mismatch(listing.newer.first()?));
        let Some(cause) = newest.filter(|cause| cause.kind() != ErrorKind::Unsupported) else {
            return Ok(());
        };
        let all = self.list(MAX_TRIES_PER_POLL).unwrap_or_default().newer;
        if all.iter().all(|file| mismatch(file).is_some()) { Err(cause) } else { Ok(()) }
    }

    pub(super) fn next_delay(&self) -> Duration {
        /// Waiting this many times as long as a listing takes bounds its share of a core.
        const DELAY_PER_LISTING: u32 = 20;
        let listing_time = self.listing_times[0].min(self.listing_times[1]);
        let delay = self
            .settings
            .interval
            .max((listing_time * DELAY_PER_LISTING).min(Duration::from_secs(2)));
        if self.failed_polls == 0 {
            return delay;
        }
        let doubled =
            delay.max(Duration::from_millis(20)).saturating_mul(1 << self.failed_polls.min(16));
        // Jitter keeps the workers from all coming back to a store at the same moment.
        let jitter = 0.5 + fastrand::Rng::with_seed(crate::seed::entropy()).f64() / 2.0;
        delay.max(doubled.min(MAX_BACKOFF).mul_f64(jitter))
    }

    fn list_and_restore(&mut self) {
        // Older checkpoints need listing only once the newest has been refused.
        let (started, was_refused) = (Instant::now(), !self.failures.is_empty());
        let listing = self.list(if was_refused { MAX_FALLBACKS } else { 1 });
        self.listing_times = [self.listing_times[1], started.elapsed()];
        let listing = match listing {
            Ok(listing) => listing,
            Err(cause) => {
                self.failed_polls = u32::from(cause.kind() != ErrorKind::NotFound);
                self.progress.result.last_error = Some(cause);
                return;
            }
        };
        let mut failures = std::mem::take(&mut self.failures);
        let unchanged = listing.newer.iter().filter_map(|candidate| {
            failures.remove_entry(&candidate.path).filter(|old| old.1.state == candidate.state())
        });
        self.failures = unchanged.collect();

        let (refusal, is_done) = self.restore_newest(&listing.newer);
        self.progress.result.last_error =
            listing.refusal.clone().or(refusal).or_else(|| listing.problem());
        (self.progress.result.finished, self.progress.result.held_step) =
            (listing.is_finished && is_done, listing.held_step);
        if !was_refused && !self.failures.is_empty() && self.failed_polls == 0 {
            self.list_and_restore();
        }
    }

    /// Restores the first of `newer` that is good. Gives the reason if that is not the newest, and
    /// whether all that were skipped are refused for good.
    fn restore_newest(&mut self, newer: &[Candidate]) -> (Option<Error>, bool) {
        let (mut tries, mut is_done, mut refusal) = (0, true, None);
        for (index, candidate) in newer.iter().enumerate() {
            let is_due = |failure: &FailedRestore| {
                (index == 0 || !failure.is_given_up())
                    && failure.at.elapsed() >= failure.retry_after
            };
            let cause = match self.failures.get(&candidate.path).filter(|failure| !is_due(failure))
            {
                Some(failure) => failure.cause.clone(),
                None => {
                    let Err(cause) = self.restore(candidate) else {
                        self.failures.remove(&candidate.path);
                        break;
                    };
                    tries += 1;
                    self.record_failure(candidate, &cause);
                    self.failed_polls = u32::from(cause.kind() == ErrorKind::Io);
                    // A pinned session or a failing store would block older checkpoints too.
                    if matches!(cause.kind(), ErrorKind::Busy | ErrorKind::Io)
                        || tries == MAX_TRIES_PER_POLL
                    {
                        return (refusal.or(Some(cause)), false);
                    }
                    cause
                }
            };
            refusal.get_or_insert(cause);
            is_done &= self.failures.get(&candidate.path).is_some_and(FailedRestore::is_given_up);
        }
        (refusal, is_done)
    }

    fn restore(&mut self, candidate: &Candidate) -> Result<()> {
        let LastRestored { served, shards, .. } = &self.progress.last_restored;
        let is_rewritten = served.as_ref().is_some_and(|served| served.path == candidate.path);
        let served = if is_rewritten { &shards[..] } else { &[] };
        let found = candidate.open(ShardHistory { served, watched_since: Some(self.began) })?;
        let (report, mut files_read) = self.target.restore(found, &self.settings.binding)?;
        let (mut served, read) = (candidate.clone(), files_read.files.remove(0));
        // An equal fingerprint is kept, since its times have the other candidates' precision.
        if read != served.fingerprint {
            served.fingerprint = read;
        }
        self.progress.last_restored =
            LastRestored { served: Some(served), shards: files_read.files, taken: None };
        self.progress.unreported = Some((report, self.target.served()));
        self.progress.result.restores += 1;
        Ok(())
    }

    fn record_failure(&mut self, candidate: &Candidate, cause: &Error) {
        // These errors say nothing about the file itself.
        if matches!(cause.kind(), ErrorKind::Busy | ErrorKind::NotFound | ErrorKind::OutOfMemory) {
            return;
        }
        let earlier = self.failures.remove(&candidate.path);
        let is_transient =
            matches!(cause.kind(), ErrorKind::Incomplete | ErrorKind::Io | ErrorKind::Device);
        let was_counted = earlier.as_ref().is_some_and(|earlier| earlier.is_counted);
        // An outage, however long, is not the file's fault.
        let is_counted =
            was_counted || !is_transient || (earlier.is_some() && cause.kind() != ErrorKind::Io);
        self.progress.result.refused += u64::from(is_counted && !was_counted);
        let grace = if is_transient { GIVE_UP_AFTER } else { Duration::ZERO };
        let give_up_at =
            earlier.as_ref().map_or(Instant::now() + grace, |earlier| earlier.give_up_at);
        let retry_after =
            earlier.map_or(FIRST_RETRY, |earlier| earlier.retry_after.saturating_mul(2));
        let retry_after = if is_transient { retry_after.min(MAX_BACKOFF) } else { retry_after };
        let (state, cause, at) = (candidate.state(), cause.clone(), Instant::now());
        let failure = FailedRestore { state, cause, at, retry_after, is_counted, give_up_at };
        self.failures.insert(candidate.path.clone(), failure);
    }
}
