//! One round of following: look at the location, and restore the newest checkpoint that is good.

use super::board::Findings;
use super::{Served, Target};
use crate::checkpoint::discover::{self, Candidate, Listing, Location, Query};
use crate::checkpoint::{Binding, Fingerprint, History};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::RestoreReport;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

/// How far it goes back from a newest checkpoint that is refused.
const MOST_FALLBACKS: usize = 64;
/// Bounds the time of one round in a folder full of bad files.
const MOST_TRIES_PER_ROUND: usize = 16;
/// On a network file system data can arrive with no change of size or time, so the newest file is
/// tried again after this, and then at doubling intervals.
const FIRST_RETRY: Duration = Duration::from_millis(500);
/// How far the intervals double for what may mend by itself, such as a store that is down.
const LONGEST_BACK_OFF: Duration = Duration::from_secs(8);

/// How long a finished trainer's last checkpoint may stay incomplete, as when its data comes late.
const PATIENCE: Duration = Duration::from_secs(30);

struct Failure {
    state: (Fingerprint, u64),
    cause: Error,
    at: Instant,
    retry_after: Duration,
    /// A half-written file is normal, and counts as refused only if it stays that way.
    is_counted: bool,
    /// Once it is counted, the moment from which it no longer keeps the following from finishing.
    hopeless_at: Instant,
}

impl Failure {
    fn is_given_up(&self) -> bool {
        self.is_counted && self.hopeless_at <= self.at
    }
}

/// The checkpoint that was restored last.
#[derive(Clone, Default)]
pub(super) struct Position {
    served: Option<Candidate>,
    /// Its shards, as they were read.
    shards: Vec<Fingerprint>,
}

pub(super) struct Tracker {
    target: Arc<dyn Target>,
    location: Location,
    binding: Binding,
    pub(super) position: Position,
    pub(super) began: SystemTime,
    /// Only for files that are still there and newer than the one served.
    failures: HashMap<PathBuf, Failure>,
    pub(super) findings: Findings,
    /// The last restore, until the log and the callback have had it.
    pub(super) unreported: Option<(RestoreReport, Served)>,
    /// How long the last two looks at the location took. One alone may have been held up.
    listing_times: [Duration; 2],
    /// The rounds in a row in which the store has failed.
    failed_rounds: u32,
}

impl Tracker {
    pub(super) fn new(target: Arc<dyn Target>, location: Location, binding: Binding) -> Self {
        Self {
            target,
            location,
            binding,
            position: Position::default(),
            failures: HashMap::new(),
            began: SystemTime::now(),
            findings: Findings::default(),
            unreported: None,
            listing_times: [Duration::ZERO; 2],
            failed_rounds: 0,
        }
    }

    fn list(&mut self, most: usize) -> Result<Listing> {
        let wanted = Some((self.target.variables(), &self.binding));
        self.location.list(&Query {
            served: self.position.served.as_ref(),
            most,
            obeys_hold: true,
            wanted,
        })
    }

    /// Fails if the checkpoints that are there have other names or shapes than the model. Waiting
    /// mends all else, but not that.
    pub(super) fn check_fit(&mut self) -> Result<()> {
        let (target, binding) = (Arc::clone(&self.target), self.binding.clone());
        let misfit =
            |one: &Candidate| discover::misfit(&one.path, Some((target.variables(), &binding)));
        let listing = match self.list(1) {
            Ok(listing) if listing.is_pending() => listing.wait_out().and_then(|()| self.list(1)),
            other => other,
        };
        let newest = listing.ok().and_then(|listing| misfit(listing.newer.first()?));
        let Some(cause) = newest.filter(|cause| cause.kind() != ErrorKind::Unsupported) else {
            return Ok(());
        };
        let all = self.list(MOST_TRIES_PER_ROUND).unwrap_or_default().newer;
        if all.iter().all(|one| misfit(one).is_some()) { Err(cause) } else { Ok(()) }
    }

    /// How long to wait for the next round.
    pub(super) fn rest(&self, interval: Duration) -> Duration {
        /// In a large folder, looking takes at most about this share of a core.
        const REST_PER_LOOK: u32 = 20;
        let listing_time = self.listing_times[0].min(self.listing_times[1]);
        let rest = interval.max((listing_time * REST_PER_LOOK).min(Duration::from_secs(2)));
        if self.failed_rounds == 0 {
            return rest;
        }
        let doubled =
            rest.max(Duration::from_millis(20)).saturating_mul(1 << self.failed_rounds.min(16));
        // Uneven, so that workers do not all come back to a store at the same moment.
        let share = 0.5 + fastrand::Rng::with_seed(crate::seed::entropy()).f64() / 2.0;
        rest.max(doubled.min(LONGEST_BACK_OFF).mul_f64(share))
    }

    pub(super) fn round(&mut self) -> Findings {
        let (started, failed_before) = (Instant::now(), std::mem::take(&mut self.failed_rounds));
        self.look_and_restore();
        if self.failed_rounds > 0 {
            self.failed_rounds = failed_before.saturating_add(1);
        }
        let findings = &mut self.findings;
        findings.stale_since =
            findings.last_error.as_ref().map(|_| findings.stale_since.unwrap_or(started));
        findings.clone()
    }

    fn look_and_restore(&mut self) {
        // Ordering more than the newest is needed only once that has been refused.
        let (started, was_refused) = (Instant::now(), !self.failures.is_empty());
        let listing = self.list(if was_refused { MOST_FALLBACKS } else { 1 });
        self.listing_times = [self.listing_times[1], started.elapsed()];
        let listing = match listing {
            Ok(listing) => listing,
            Err(cause) => {
                self.failed_rounds = u32::from(cause.kind() != ErrorKind::NotFound);
                self.findings.last_error = Some(cause);
                return;
            }
        };
        let mut failures = std::mem::take(&mut self.failures);
        let unchanged = listing.newer.iter().filter_map(|candidate| {
            failures.remove_entry(&candidate.path).filter(|old| old.1.state == candidate.state())
        });
        self.failures = unchanged.collect();

        let (refusal, is_settled) = self.restore_newest(&listing.newer);
        self.findings.last_error =
            listing.objection.clone().or(refusal).or_else(|| listing.complaint());
        (self.findings.finished, self.findings.held_step) =
            (listing.is_final && is_settled, listing.held);
        if !was_refused && !self.failures.is_empty() && self.failed_rounds == 0 {
            self.look_and_restore();
        }
    }

    /// Says why the newest is not served, if it is not, and whether all that stay newer than the
    /// served one are refused for good.
    fn restore_newest(&mut self, newer: &[Candidate]) -> (Option<Error>, bool) {
        let (mut tries, mut is_settled, mut refusal) = (0, true, None);
        for (position, candidate) in newer.iter().enumerate() {
            let is_due = |failure: &Failure| {
                (position == 0 || !failure.is_given_up())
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
                    self.failed_rounds = u32::from(cause.kind() == ErrorKind::Io);
                    // A pin or a failing store blocks all alike; the next round takes the newest.
                    if matches!(cause.kind(), ErrorKind::Busy | ErrorKind::Io)
                        || tries == MOST_TRIES_PER_ROUND
                    {
                        return (refusal.or(Some(cause)), false);
                    }
                    cause
                }
            };
            refusal.get_or_insert(cause);
            is_settled &= self.failures.get(&candidate.path).is_some_and(Failure::is_given_up);
        }
        (refusal, is_settled)
    }

    fn restore(&mut self, candidate: &Candidate) -> Result<()> {
        let Position { served, shards } = &self.position;
        let is_rewritten = served.as_ref().is_some_and(|served| served.path == candidate.path);
        let served = if is_rewritten { &shards[..] } else { &[] };
        let found = candidate.open(History { served, watched_since: Some(self.began) })?;
        let (report, mut provenance) = self.target.restore(found, &self.binding)?;
        let (mut served, read) = (candidate.clone(), provenance.files.remove(0));
        // Else the listing's stays, whose time has the precision of the other candidates'.
        if read != served.fingerprint {
            served.fingerprint = read;
        }
        self.position = Position { served: Some(served), shards: provenance.files };
        self.unreported = Some((report, self.target.served()));
        self.findings.restores += 1;
        Ok(())
    }

    fn record_failure(&mut self, candidate: &Candidate, cause: &Error) {
        // These say nothing about the file.
        if matches!(cause.kind(), ErrorKind::Busy | ErrorKind::NotFound | ErrorKind::OutOfMemory) {
            return;
        }
        let earlier = self.failures.remove(&candidate.path);
        let may_pass =
            matches!(cause.kind(), ErrorKind::Incomplete | ErrorKind::Io | ErrorKind::Device);
        let was_counted = earlier.as_ref().is_some_and(|earlier| earlier.is_counted);
        // An outage, however long, is not the file's fault.
        let is_counted =
            was_counted || !may_pass || (earlier.is_some() && cause.kind() != ErrorKind::Io);
        self.findings.refused += u64::from(is_counted && !was_counted);
        let patience = if may_pass { PATIENCE } else { Duration::ZERO };
        let hopeless_at =
            earlier.as_ref().map_or(Instant::now() + patience, |earlier| earlier.hopeless_at);
        let retry_after =
            earlier.map_or(FIRST_RETRY, |earlier| earlier.retry_after.saturating_mul(2));
        let retry_after = if may_pass { retry_after.min(LONGEST_BACK_OFF) } else { retry_after };
        let (state, at) = (candidate.state(), Instant::now());
        self.failures.insert(
            candidate.path.clone(),
            Failure { state, cause: cause.clone(), at, retry_after, is_counted, hopeless_at },
        );
    }
}
