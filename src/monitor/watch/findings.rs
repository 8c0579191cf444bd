//! What a watch has found so far, as figures and in words.

use super::history::{Column, HistoryRow, MemoryHistory};
use super::verdict::{LeakVerdict, MIN_SECONDS, Point, Trend, judge};
use crate::memory::allowance::Allowance;
use crate::memory::human_bytes;
use crate::monitor::processes::children::describe;
use crate::monitor::processes::oom::OomEvidence;
use std::process::ExitStatus;

#[derive(Default)]
pub(crate) struct WatchFindings {
    pub(crate) subject: String,
    pub(crate) history: MemoryHistory,
    pub(crate) seconds: f64,
    pub(crate) host: LeakVerdict,
    pub(crate) gpu: LeakVerdict,
    /// What the processes may hold: their own and what is free, or what the user said.
    pub(crate) limit_bytes: usize,
    pub(crate) limit_source: &'static str,
    pub(crate) threshold_bytes: Option<usize>,
    pub(crate) threshold_seconds: Option<f64>,
    pub(crate) restores: u64,
    pub(crate) status: Option<ExitStatus>,
    /// If so, the command ended because it was told to.
    pub(crate) ran_out_of_time: bool,
    pub(crate) oom: Option<OomEvidence>,
    pub(crate) is_approximate: bool,
}

impl WatchFindings {
    pub(super) fn new(subject: String, threshold_bytes: Option<usize>) -> Self {
        Self { subject, threshold_bytes, history: MemoryHistory::new(), ..Self::default() }
    }

    pub(super) fn judge(&mut self) {
        let of = |floor: fn(&HistoryRow) -> Point| {
            judge(&self.history.rows.iter().map(floor).collect::<Vec<_>>())
        };
        self.host = of(|row| row.floor);
        if self.history.peak_gpu_bytes > 0 {
            self.gpu = of(|row| row.gpu_floor);
        }
    }

    pub(super) fn set_limit(
        &mut self,
        given: Option<usize>,
        allowance: impl FnOnce() -> Allowance,
    ) {
        (self.limit_bytes, self.limit_source) = match given {
            Some(bytes) => (bytes, "--memory-limit"),
            None => {
                let allowance = allowance();
                let room = allowance.free_bytes() + self.history.last.held_bytes;
                (room.min(allowance.limit_bytes), allowance.source)
            }
        };
    }

    pub(crate) fn leaks(&self) -> bool {
        self.host.leak().or(self.gpu.leak()).is_some()
    }

    /// The time until the peaks, which get there before the floor, reach the limit.
    pub(crate) fn seconds_left(&self) -> Option<f64> {
        let trend = self.host.leak()?;
        let recent = self.history.rows.iter().filter(|row| row.seconds >= 0.75 * self.seconds);
        let peak =
            recent.map(|row| row.total().held_bytes).max().unwrap_or(trend.to.bytes as usize);
        Some(self.limit_bytes.saturating_sub(peak) as f64 / trend.bytes_per_second())
    }

    pub(crate) fn leak_of(&self, column: usize) -> Option<Trend> {
        self.host.leak().and_then(|_| judge(&self.history.series(column)).leak())
    }

    pub(crate) fn fastest_growing(&self) -> Option<&Column> {
        let rate = |column| Some((column, self.leak_of(column)?.bytes_per_second()));
        let rates = (1..self.history.columns.len()).filter_map(rate);
        rates.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(column, _)| &self.history.columns[column])
    }

    pub(crate) fn headline(&self) -> String {
        match (self.host, self.gpu.leak()) {
            (LeakVerdict::Leak(host), None) => format!("leak of {}", rate(host)),
            (LeakVerdict::Leak(host), Some(gpu)) => {
                format!("leak of {}, and {} on the GPU", rate(host), rate(gpu))
            }
            (_, Some(gpu)) => format!("leak of {} on the GPU", rate(gpu)),
            (LeakVerdict::NoLeak, None) => "no leak".into(),
            (LeakVerdict::TooShort, None) => "too short to judge".into(),
        }
    }

    /// What there is to say beside the headline and the peak.
    pub(crate) fn remarks(&self) -> Vec<String> {
        let limit = |seconds| {
            let (bytes, source) = (human_bytes(self.limit_bytes), self.limit_source);
            format!(
                "at this rate it has {} until the {bytes} that {source} allows it",
                duration(seconds)
            )
        };
        let threshold = |(bytes, seconds)| {
            format!("it passed the threshold of {} after {}", human_bytes(bytes), duration(seconds))
        };
        let ending = |status| {
            let last = human_bytes(self.history.last.held_bytes);
            format!("the command {}, and was last seen holding {last}", describe(status))
        };
        let remarks = [
            (self.host == LeakVerdict::TooShort).then(|| format!("a verdict takes at least {MIN_SECONDS} s")),
            self.fastest_growing().map(|column| format!("the fastest growth is in {}", column.label())),
            self.seconds_left().map(limit),
            self.threshold_bytes.zip(self.threshold_seconds).map(threshold),
            self.status.filter(|status| !status.success()).map(ending),
            self.oom.as_ref().map(|finding| finding.text.clone()),
            self.is_approximate.then(|| {
                "some proportional sizes could not be read, so pages that those processes share count more than once".into()
            }),
        ];
        remarks.into_iter().flatten().collect()
    }
}

pub(crate) fn rate(trend: Trend) -> String {
    match trend.bytes_per_second() {
        slow if slow < 1024.0 => format!("{}/h", human_bytes((slow * 3600.0) as usize)),
        // A rate of about 1 MiB/s should not flip between units.
        near if (1e6..1.1e6).contains(&near) => "1.0 MiB/s".into(),
        fast => format!("{}/s", human_bytes(fast as usize)),
    }
}

pub(crate) fn duration(seconds: f64) -> String {
    let units = [(86_400.0, "days"), (3600.0, "h"), (60.0, "min")];
    let (size, unit) =
        units.into_iter().find(|(size, _)| seconds >= 2.0 * size).unwrap_or((1.0, "s"));
    format!("{:.1} {unit}", seconds / size)
}
