use super::arguments::{seconds, size};
use super::report::{Progress, Report};
use crate::error::{Result, ensure, error};
use crate::memory::allowance::Limits;
use crate::memory::human_bytes;
use crate::monitor::processes::family::signal_name;
use crate::monitor::supervise::{self, End, Event};
use serde_json::json;
use std::ffi::OsString;
use std::time::Duration;

#[derive(clap::Args)]
pub(super) struct Supervise {
    /// The most that the job's processes may hold, such as 512MiB or 2g [default: what the cgroup or the machine leaves]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_limit: Option<usize>,
    /// Ask the job to stop when it holds this much [default: 80% of the limit]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    stop_at: Option<usize>,
    /// What tells the job to save and exit: TERM, INT, HUP, USR1 or USR2
    #[arg(long, value_name = "NAME", default_value = "TERM", value_parser = signal)]
    signal: i32,
    /// Kill a job that takes longer than this to stop
    #[arg(long, value_name = "S", default_value = "30", value_parser = seconds)]
    grace: Duration,
    /// Give up at this many crashes in a row, each within a minute of its start
    #[arg(long, value_name = "N", default_value = "5", value_parser = clap::value_parser!(u32).range(1..))]
    max_crashes: u32,
    /// Give up after this many restarts of any kind
    #[arg(long, value_name = "N")]
    max_restarts: Option<u64>,
    /// Show no live line
    #[arg(long)]
    quiet: bool,
    /// The job, which must resume from its checkpoint when it is run again
    #[arg(trailing_var_arg = true, required = true)]
    command: Vec<OsString>,
}

impl Supervise {
    pub(super) fn execute(self) -> Result<(Report, u8)> {
        let (mut display, allowance) = (Progress::new(), Limits::of(std::process::id()).tightest());
        let wanted = self.memory_limit.unwrap_or(allowance.free_bytes());
        let limit_bytes = wanted.min(allowance.limit_bytes);
        let limit = human_bytes(limit_bytes);
        if limit_bytes < wanted {
            display.note(&format!(
                "supervise: {} allows only {limit}, so that is the limit",
                allowance.source
            ));
        }
        let stop_bytes = self.stop_at.unwrap_or(limit_bytes / 5 * 4);
        ensure!(
            stop_bytes <= limit_bytes,
            InvalidArgument,
            "--stop-at is above the limit of {limit}"
        );
        let job = supervise::Supervise {
            command: self.command,
            limit_bytes,
            stop_bytes,
            signal: self.signal,
            grace: self.grace,
            most_crashes: self.max_crashes,
            most_restarts: self.max_restarts.unwrap_or(u64::MAX),
        };
        let (end, tally) = job.run(&mut |event| match event {
            Event::Note(note) => display.note(&format!("supervise: {note}")),
            Event::Sampled(_) if self.quiet => {}
            Event::Sampled(held) => {
                display.update(|| format!("supervise: {} of {limit}", human_bytes(held)))
            }
        })?;

        let (outcome, code, reason) = match &end {
            End::Finished => ("finished".into(), 0, None),
            End::Interrupted(signal) => {
                (format!("was interrupted by {}", signal_name(*signal)), 128 + *signal as u8, None)
            }
            End::GaveUp(reason) => ("did not finish".into(), 1, Some(reason)),
        };
        let text = format!(
            "supervise: the job {outcome}; restarts {}, orderly stops {}, kills {}, crashes {}, peak {} of {limit}",
            tally.restarts,
            tally.stops,
            tally.kills,
            tally.crashes,
            human_bytes(tally.peak_bytes)
        );
        let json = json!({
            "restarts": tally.restarts, "finished": matches!(end, End::Finished), "why_gave_up": reason,
            "stops": tally.stops, "kills": tally.kills, "crashes": tally.crashes,
            "peak_held_bytes": tally.peak_bytes, "limit_bytes": limit_bytes,
        });
        let failure = reason.map(|reason| error!(Io, "gave up on the job: {reason}"));
        Ok((Report { text, json, failure }, code))
    }
}

fn signal(text: &str) -> Result<i32, &'static str> {
    let name = format!("SIG{}", text.to_ascii_uppercase().trim_start_matches("SIG"));
    let known = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2];
    known
        .into_iter()
        .find(|&it| signal_name(it) == name)
        .ok_or("expected TERM, INT, HUP, USR1 or USR2")
}
