//! A follower's lines in the log, of which there are few however fast its trainer is.

use super::board::Findings;
use crate::error::ErrorKind;
use crate::runtime::RestoreReport;
use log::Level;
use std::fmt::Display;
use std::path::Path;
use std::time::{Duration, Instant};

/// So many lines of a level may come at once. After that there is one in each interval.
const BURST: u32 = 10;
const INTERVAL: Duration = Duration::from_secs(30);
/// A pin, or a half-written or missing checkpoint, is normal for this long.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Journal {
    restores: Throttle,
    refusals: Throttle,
    last_warning: Option<String>,
}

#[derive(Default)]
struct Throttle {
    /// When the lines so far will have been paid for, at one for each interval.
    paid_at: Option<Instant>,
}

impl Journal {
    pub(super) fn restored(&mut self, report: &RestoreReport, time: Option<Duration>) {
        let (version, path) = (report.version(), report.path().unwrap_or(Path::new("")).display());
        let time = time.unwrap_or_default();
        self.restores
            .log(Level::Info, format_args!("restored version {version} from {path} in {time:.1?}"));
    }

    /// Warns once of each cause.
    pub(super) fn review(&mut self, findings: &Findings, version: impl Display) {
        let Some(cause) = &findings.last_error else {
            self.last_warning = None;
            return;
        };
        let may_pass =
            matches!(cause.kind(), ErrorKind::Incomplete | ErrorKind::NotFound | ErrorKind::Busy);
        if may_pass && findings.stale_since.is_none_or(|since| since.elapsed() < GRACE) {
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

impl Throttle {
    /// Says whether the line had its turn.
    fn log(&mut self, level: Level, line: impl Display) -> bool {
        let now = Instant::now();
        let paid_at = self.paid_at.map_or(now, |time| time.max(now));
        let has_turn = paid_at - now <= INTERVAL * (BURST - 1);
        if has_turn {
            self.paid_at = Some(paid_at + INTERVAL);
            log::log!(target: "steadygraph", level, "{line}");
        }
        has_turn
    }
}
