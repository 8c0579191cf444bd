//! One round of following: look at the location, and restore the newest checkpoint that is good.

use super::{FollowStatus, Version};
use crate::checkpoint::discover::location::{Candidate, Listing, Location};
use crate::checkpoint::{Binding, Fingerprint, Writer};
use crate::error::{Error, ErrorKind, Result};
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Bounds the time of one round in a folder full of bad files.
const MOST_TRIES_PER_ROUND: usize = 16;
/// On a network file system data can arrive with no change of size or time, so the newest file is
/// tried again after this, and then at doubling intervals.
const FIRST_RETRY: Duration = Duration::from_millis(500);
/// How far the intervals double for what may mend by itself, such as a store that is down.
const LONGEST_BACK_OFF: Duration = Duration::from_secs(8);

/// How long a finished trainer's last checkpoint may stay incomplete, as when its data comes late.
const PATIENCE: Duration = Duration::from_secs(30);

/// What checkpoints are restored into.
pub(crate) trait Target: Send {
    fn version(&self) -> Version;

    /// Also says which state of the file was read.
    fn restore(
        &mut self,
        path: &Path,
        binding: &Binding,
        writer: Writer,
    ) -> Result<(Version, Fingerprint)>;
}

struct Failure {
    state: (Fingerprint, u64),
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

pub(super) struct Tracker {
    target: Box<dyn Target>,
    location: Location,
    binding: Binding,
    served: Option<Candidate>,
    /// Only for files that are still there and newer than the one served.
    failures: HashMap<PathBuf, Failure>,
    pub(super) status: FollowStatus,
    pub(super) stale_since: Option<Instant>,
    /// How long the last look at the location took.
    listing_time: Duration,
    /// The rounds in a row in which the store has failed.
    failed_rounds: u32,
}

impl Tracker {
    pub(super) fn new(target: Box<dyn Target>, location: Location, binding: Binding) -> Self {
        Self {
            status: FollowStatus::new(target.version()),
            target,
            location,
            binding,
            served: None,
            failures: HashMap::new(),
            stale_since: None,
            listing_time: Duration::ZERO,
            failed_rounds: 0,
        }
    }

    /// How long to wait for the next round.
    pub(super) fn rest(&self, interval: Duration) -> Duration {
        /// In a large folder, looking takes at most about this share of a core.
        const REST_PER_LOOK: u32 = 20;
        let rest = interval.max((self.listing_time * REST_PER_LOOK).min(Duration::from_secs(2)));
        if self.failed_rounds == 0 {
            return rest;
        }
        let doubled =
            rest.max(Duration::from_millis(20)).saturating_mul(1 << self.failed_rounds.min(16));
        // Uneven, so that workers do not all come back to a store at the same moment.
        let share = 0.5 + fastrand::Rng::with_seed(RandomState::new().hash_one(())).f64() / 2.0;
        rest.max(doubled.min(LONGEST_BACK_OFF).mul_f64(share))
    }

    pub(super) fn round(&mut self) {
        let (started, failed_before) = (Instant::now(), std::mem::take(&mut self.failed_rounds));
        self.look_and_restore(started);
        if self.failed_rounds > 0 {
            self.failed_rounds = failed_before.saturating_add(1);
        }
    }

    fn look_and_restore(&mut self, started: Instant) {
        let listing = self.location.list(self.served.as_ref());
        self.listing_time = started.elapsed();
        let Listing { newer, is_final, complaint } = match listing {
            Ok(listing) => listing,
            Err(cause) => {
                self.failed_rounds = u32::from(cause.kind() != ErrorKind::NotFound);
                self.status.last_error = Some(cause);
                self.stale_since.get_or_insert(started);
                return;
            }
        };
        let mut failures = std::mem::take(&mut self.failures);
        let unchanged = newer.iter().filter_map(|candidate| {
            failures.remove_entry(&candidate.path).filter(|old| old.1.state == candidate.state())
        });
        self.failures = unchanged.collect();

        let (behind, is_settled) = self.restore_newest(&newer);
        if behind == 0 {
            self.stale_since = complaint.as_ref().map(|_| self.stale_since.unwrap_or(started));
            self.status.last_error = complaint;
            self.failures = HashMap::new();
        } else {
            self.stale_since.get_or_insert(started);
        }
        self.status.finished = is_final && is_settled;
    }

    /// Gives the number of checkpoints that stay newer than the one served, and whether all of
    /// those are refused for good.
    fn restore_newest(&mut self, newer: &[Candidate]) -> (usize, bool) {
        let (mut tries, mut is_settled, mut newest_error) = (0, true, None);
        let mut behind = newer.len();
        for (position, candidate) in newer.iter().enumerate() {
            let failure = self.failures.get(&candidate.path);
            let is_due = |failure: &Failure| {
                (position == 0 || !failure.is_given_up())
                    && failure.at.elapsed() >= failure.retry_after
            };
            if failure.is_none_or(is_due) {
                tries += 1;
                match self.restore(candidate) {
                    Ok(()) => {
                        behind = position;
                        break;
                    }
                    Err(cause) => {
                        // A pin or a failing store blocks all alike; the next round takes the newest.
                        self.failed_rounds = u32::from(cause.kind() == ErrorKind::Io);
                        let stop = matches!(cause.kind(), ErrorKind::Busy | ErrorKind::Io)
                            || tries == MOST_TRIES_PER_ROUND;
                        self.record_failure(candidate, &cause);
                        newest_error.get_or_insert(cause);
                        if stop {
                            is_settled = false;
                            break;
                        }
                    }
                }
            }
            is_settled &= self.failures.get(&candidate.path).is_some_and(Failure::is_given_up);
        }
        self.status.last_error = newest_error.or(self.status.last_error.take());
        (behind, is_settled)
    }

    fn restore(&mut self, candidate: &Candidate) -> Result<(), Error> {
        let writer = if candidate.is_published() { Writer::Done } else { Writer::AtWork };
        let (version, fingerprint) = self.target.restore(&candidate.path, &self.binding, writer)?;
        let mut served = candidate.clone();
        // Else the listing's stays, whose time has the precision of the other candidates'.
        if fingerprint != served.fingerprint {
            served.fingerprint = fingerprint;
        }
        self.served = Some(served);
        self.status.version = version;
        self.status.restores += 1;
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
        self.status.refused += u64::from(is_counted && !was_counted);
        let patience = if may_pass { PATIENCE } else { Duration::ZERO };
        let hopeless_at =
            earlier.as_ref().map_or(Instant::now() + patience, |earlier| earlier.hopeless_at);
        let retry_after =
            earlier.map_or(FIRST_RETRY, |earlier| earlier.retry_after.saturating_mul(2));
        let retry_after = if may_pass { retry_after.min(LONGEST_BACK_OFF) } else { retry_after };
        let (state, at) = (candidate.state(), Instant::now());
        self.failures.insert(
            candidate.path.clone(),
            Failure { state, at, retry_after, is_counted, hopeless_at },
        );
    }
}
