use super::arguments::seconds;
use super::progress::StatusLine;
use super::report::Report;
use crate::error::{Result, ensure, error};
use crate::memory::allowance::Limits;
use crate::memory::human_bytes;
use crate::memory::parse_size;
use crate::monitor::processes::children::signal_name;
use crate::monitor::supervise::{self, JobEnd, RestartStats, SuperviseEvent};
use serde_json::json;
use std::ffi::OsString;
use std::time::Duration;

#[derive(clap::Args)]
pub(super) struct SuperviseCommand {
    /// The most that the job's processes may hold, such as 512MiB or 2g [default: what the cgroup or the machine leaves]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory_limit: Option<usize>,
    /// Ask the job to stop when it holds this much [default: 80% of the limit]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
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

impl SuperviseCommand {
    pub(super) fn execute(self) -> Result<Report> {
        let (mut display, allowance) =
            (StatusLine::new(), Limits::of(std::process::id()).tightest());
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
        let job = supervise::SupervisedJob {
            command: self.command,
            limit_bytes,
            stop_bytes,
            signal: self.signal,
            grace: self.grace,
            max_crashes: self.max_crashes,
            max_restarts: self.max_restarts.unwrap_or(u64::MAX),
        };
        let (end, stats) = job.run(&mut |event| match event {
            SuperviseEvent::Note(note) => display.note(&format!("supervise: {note}")),
            SuperviseEvent::Sampled(_) if self.quiet => {}
            SuperviseEvent::Sampled(held) => {
                display.update(|| format!("supervise: {} of {limit}", human_bytes(held)))
            }
        })?;

        let (outcome, exit_code, reason) = match &end {
            JobEnd::Finished => ("finished".into(), 0, None),
            JobEnd::Interrupted(signal) => {
                (format!("was interrupted by {}", signal_name(*signal)), 128 + *signal as u8, None)
            }
            JobEnd::GaveUp(reason) => ("did not finish".into(), 1, Some(reason)),
        };
        let RestartStats { restarts, stops, kills, crashes, peak_bytes } = stats;
        let text = format!(
            "supervise: the job {outcome}; restarts {restarts}, orderly stops {stops}, kills {kills}, \
             crashes {crashes}, peak {} of {limit}",
            human_bytes(peak_bytes)
        );
        let json = json!({
            "restarts": restarts, "stops": stops, "kills": kills, "crashes": crashes,
            "finished": matches!(end, JobEnd::Finished), "why_gave_up": reason,
            "peak_held_bytes": peak_bytes, "limit_bytes": limit_bytes,
        });
        let failure = reason.map(|reason| error!(Io, "gave up on the job: {reason}"));
        Ok(Report { text, json, failure, exit_code })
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
