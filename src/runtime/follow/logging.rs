//! Logs a follower's restores and refusals, at a limited rate however fast its trainer is.

use super::poller::PollResult;
use crate::error::ErrorKind;
use crate::runtime::RestoreReport;
use log::Level;
use std::fmt::Display;
use std::path::Path;
use std::time::{Duration, Instant};

/// This many lines of one level may come at once. After that there is one in each interval.
const BURST: u32 = 10;
const INTERVAL: Duration = Duration::from_secs(30);
/// A pinned session, or a half-written or missing checkpoint, is normal for this long.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct FollowerLog {
    restores: RateLimit,
    refusals: RateLimit,
    last_warning: Option<String>,
}

#[derive(Default)]
struct RateLimit {
    /// A token bucket, kept as the time at which it will be full again.
    full_at: Option<Instant>,
}

impl FollowerLog {
    pub(super) fn restored(&mut self, report: &RestoreReport, time: Option<Duration>) {
        let (version, path) = (report.version(), report.path().unwrap_or(Path::new("")).display());
        let time = time.unwrap_or_default();
        self.restores
            .log(Level::Info, format_args!("restored version {version} from {path} in {time:.1?}"));
    }

    /// Warns once of each reason why the follower is behind.
    pub(super) fn warn_if_stale(&mut self, result: &PollResult, version: impl Display) {
        let Some(cause) = &result.last_error else {
            self.last_warning = None;
            return;
        };
        let is_transient =
            matches!(cause.kind(), ErrorKind::Incomplete | ErrorKind::NotFound | ErrorKind::Busy);
        if is_transient && result.stale_since.is_none_or(|since| since.elapsed() < GRACE) {
            return;
        }
        let text = cause.to_string();
        if self.last_warning.as_ref() != Some(&text)
            && self.refusals.log(Level::Warn, format_args!("still on version {version}: {text}"))
        {
            self.last_warning = Some(text);
        }
    }
}

impl RateLimit {
    /// Logs the line if the rate allows, and says whether it did.
    fn log(&mut self, level: Level, line: impl Display) -> bool {
        let now = Instant::now();
        let full_at = self.full_at.map_or(now, |time| time.max(now));
        let is_allowed = full_at - now <= INTERVAL * (BURST - 1);
        if is_allowed {
            self.full_at = Some(full_at + INTERVAL);
            log::log!(target: "steadygraph", level, "{line}");
        }
        is_allowed
    }
}
