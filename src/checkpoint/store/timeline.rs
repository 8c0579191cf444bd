//! Infers from files' times how they were written.
//!
//! One save or one copy is an unbroken burst of writing, and a trainer leaves the folder idle
//! between two saves. So the evidence is the *idle time* between one file's end and the next one's
//! start. Birth times give it exactly; without them, the file's size bounds it.

use super::Fingerprint;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// A program that goes straight from one file to the next is idle for less than this.
pub(crate) const BACK_TO_BACK: Duration = Duration::from_millis(25);
/// A copier on a busy machine, or across a network, may be idle for this long.
pub(crate) const COPY_GAP: Duration = Duration::from_millis(250);
/// After this long, the next file is taken to be from another save.
pub(crate) const SAVE_GAP: Duration = Duration::from_secs(2);

/// Write speeds in bytes a second: the page cache, an ordinary disk or network, and a poor one.
const HIGHEST_RATE: f64 = 500e6;
const USUAL_RATE: f64 = 50e6;
const LOWEST_RATE: f64 = 1e6;

/// The interval in which a file was written.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WriteSpan {
    born: Option<SystemTime>,
    pub(crate) end: SystemTime,
    length: u64,
}

/// Three estimates of how long nothing was written between two files.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct IdleTime {
    /// Supposes the slowest writer.
    pub(crate) least: Duration,
    /// Supposes a writer of the usual speed.
    pub(crate) usual: Duration,
    /// Supposes that writing took no time.
    pub(crate) most: Duration,
}

impl WriteSpan {
    /// When the data was written, which for a copy that kept its times was somewhere else.
    pub(crate) fn of_writing(file: &Fingerprint) -> Self {
        let end = file.written();
        Self { born: file.born.filter(|&born| born <= end), end, length: file.length }
    }

    /// When the file arrived in this store, whatever its mtime says.
    pub(crate) fn of_arrival(file: &Fingerprint) -> Self {
        Self { born: file.born, end: file.changed, length: file.length }
    }

    pub(crate) fn instant(time: SystemTime) -> Self {
        Self { born: Some(time), end: time, length: 0 }
    }

    /// The span that covers both, as for a save of several files.
    pub(crate) fn covering(self, other: Self) -> Self {
        let born = self.born.zip(other.born).map(|(own, theirs)| own.min(theirs));
        let (end, length) = (self.end.max(other.end), self.length.saturating_add(other.length));
        Self { born, end, length }
    }

    /// The file's birth time, unless the file was overwritten long after that.
    pub(crate) fn start(&self) -> Option<SystemTime> {
        self.born.filter(|&born| since(born, self.end) <= COPY_GAP + self.duration(LOWEST_RATE))
    }

    /// Whether the file existed long before it was last written.
    pub(crate) fn is_overwritten(&self) -> bool {
        self.born.is_some() && self.start().is_none()
    }

    /// Among the shards of one save, a file that took far longer than its size explains at the
    /// others' pace has been written again. So its birth is moved up to when that can have begun.
    pub(crate) fn align_starts(spans: &mut [Self]) {
        let seconds_per_byte = |span: &Self| {
            Some(since(span.born?, span.end).as_secs_f64() / span.length.max(1) as f64)
        };
        let Some(pace) = spans.iter().filter_map(seconds_per_byte).reduce(f64::min) else { return };
        for span in spans {
            let seconds =
                (pace * 4.0).clamp(4.0 / HIGHEST_RATE, 1.0 / LOWEST_RATE) * span.length as f64;
            let earliest = span.end.checked_sub(BACK_TO_BACK + Duration::from_secs_f64(seconds));
            if span.start().is_some() {
                span.born = span.born.max(earliest);
            }
        }
    }

    pub(crate) fn idle_after(&self, earlier: &Self) -> IdleTime {
        // A file's time is that of the start of its last write, which may be all of it.
        let tail = earlier.duration(HIGHEST_RATE);
        if let Some(born) = self.start().filter(|&born| born >= earlier.end) {
            let most = since(earlier.end, born);
            let least = most.saturating_sub(tail);
            return IdleTime { least, usual: least, most };
        }
        // S3 and some file systems have whole seconds.
        let is_coarse =
            [self, earlier].iter().all(|one| since(UNIX_EPOCH, one.end).subsec_nanos() == 0);
        let most = since(earlier.end, self.end);
        let gap = most.saturating_sub(tail + Duration::from_secs(is_coarse.into()));
        let [least, usual] =
            [LOWEST_RATE, USUAL_RATE].map(|rate| gap.saturating_sub(self.duration(rate)));
        IdleTime { least, usual, most }
    }

    fn duration(&self, rate: f64) -> Duration {
        Duration::from_secs_f64(self.length as f64 / rate)
    }
}

/// The idle time before each span but the first. The spans must be sorted by their ends.
pub(crate) fn idle_times(spans: &[WriteSpan]) -> Vec<IdleTime> {
    spans.windows(2).map(|pair| pair[1].idle_after(&pair[0])).collect()
}

/// The time from `from` to `to`, or zero if `to` is the earlier.
pub(crate) fn since(from: SystemTime, to: SystemTime) -> Duration {
    to.duration_since(from).unwrap_or_default()
}

/// The median, which for an even count is the lower of the middle two.
pub(crate) fn median(durations: impl Iterator<Item = Duration>) -> Duration {
    let mut all: Vec<Duration> = durations.collect();
    let Some(last) = all.len().checked_sub(1) else { return Duration::ZERO };
    *all.select_nth_unstable(last / 2).1
}

/// Whether three or more files came at one pace, as from a slow copier or a slow save.
pub(crate) fn is_even(idle: &[IdleTime]) -> bool {
    let usual = median(idle.iter().map(|one| one.most));
    idle.len() >= 2 && idle.iter().all(|one| one.usual <= usual * 2 && one.most >= usual / 4)
}

/// Whether the idle times may be those of one copier, which is slow but never pauses for long.
pub(crate) fn is_slow_copy(idle: &[IdleTime]) -> bool {
    is_even(idle) && idle.iter().all(|one| one.least < Duration::from_secs(5))
}
