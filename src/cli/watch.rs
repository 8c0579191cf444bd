use super::arguments::seconds;
use super::progress::StatusLine;
use super::report::Report;
use crate::error::Result;
use crate::files;
use crate::memory::human_bytes;
use crate::memory::parse_size;
use crate::monitor::processes::children::exit_code;
use crate::monitor::watch::findings::{WatchFindings, duration};
use crate::monitor::watch::verdict::{LeakVerdict, Trend};
use crate::monitor::watch::{self, Threshold, WatchEvent, report};
use serde_json::json;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// A container that runs out of memory may take the watcher with it, so files are kept fresh.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(super) struct WatchCommand {
    /// Attach to this running process, in place of a command
    #[arg(long, value_name = "PID", conflicts_with = "command")]
    pid: Option<u32>,
    #[command(flatten)]
    files: ReportFiles,
    /// Say so when the processes first hold this much, such as 512MiB or 2g
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    threshold: Option<usize>,
    /// At the threshold, run this in sh, with the largest process's id in $STEADYGRAPH_PID
    #[arg(long, value_name = "COMMAND", requires = "threshold")]
    on_threshold: Option<OsString>,
    /// At the threshold, stop the largest process for a debugger
    #[arg(long, requires = "threshold")]
    pause: bool,
    /// Count the time left up to this; it is not enforced [default: what the cgroup or the machine allows]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory_limit: Option<usize>,
    /// After this long, end the command, or detach from the process
    #[arg(long, value_name = "S", value_parser = seconds)]
    seconds: Option<Duration>,
    /// Exit with 1 on a leak, if the command itself succeeded
    #[arg(long)]
    fail_on_leak: bool,
    /// Show no live line
    #[arg(long)]
    quiet: bool,
    /// The program to run, and its arguments
    #[arg(trailing_var_arg = true, required_unless_present = "pid")]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
struct ReportFiles {
    /// Write one self-contained page with the plot by process and the samples
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Write the samples as CSV
    #[arg(long, value_name = "FILE.csv")]
    csv: Option<PathBuf>,
}

impl ReportFiles {
    /// A pipe or a device gets only the final version.
    fn save(&self, findings: Option<&WatchFindings>, is_final: bool) -> Result<()> {
        let csv: fn(&WatchFindings) -> String = |findings| report::csv(&findings.history);
        for (path, render) in
            [(&self.report, report::page as fn(&WatchFindings) -> String), (&self.csv, csv)]
        {
            let is_stream =
                |path: &PathBuf| path.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir());
            let is_due = |path: &&PathBuf| {
                // With no findings yet, this only checks the path, and spares an earlier report.
                (is_final || !is_stream(path)) && (findings.is_some() || !path.is_file())
            };
            if let Some(path) = path.as_ref().filter(is_due) {
                files::replace(path, |file| {
                    file.write_all(findings.map(render).unwrap_or_default().as_bytes())
                })?;
                if findings.is_none() {
                    std::fs::remove_file(path).ok();
                }
            }
        }
        Ok(())
    }
}

impl WatchCommand {
    pub(super) fn execute(self) -> Result<Report> {
        self.files.save(None, false)?;
        let threshold =
            |bytes| Threshold { bytes, shell_command: self.on_threshold, pauses: self.pause };
        let watch = watch::WatchSettings {
            process: self.pid,
            command: self.command,
            max_time: self.seconds.unwrap_or(Duration::MAX),
            limit_bytes: self.memory_limit,
            threshold: self.threshold.map(threshold),
        };
        let (mut display, mut saved) = (StatusLine::new(), Instant::now());
        let findings = watch.run(&mut |event| match event {
            WatchEvent::Note(note) => display.note(&format!("watch: {note}")),
            WatchEvent::Sampled(findings) if saved.elapsed() < SAVE_INTERVAL => {
                if !self.quiet {
                    display.update(|| live_line(findings));
                }
            }
            WatchEvent::Sampled(findings) | WatchEvent::ThresholdCrossed(findings) => {
                saved = Instant::now();
                // If the fault lasts, the final save reports it.
                self.files.save(Some(findings), false).ok();
            }
        })?;
        let code = findings.status.filter(|_| !findings.ran_out_of_time).map_or(0, exit_code);
        // A check that was too short to find a leak has not passed.
        let fails = findings.leaks() || findings.host == LeakVerdict::TooShort;
        let code = if code == 0 { u8::from(self.fail_on_leak && fails) } else { code };
        let mut report = Report::new(summary(&findings), json(&findings));
        match self.files.save(Some(&findings), true) {
            Ok(()) => report.text.extend(
                self.files.report.map(|path| format!("\n  the report is {}", path.display())),
            ),
            // The command's own failure says more.
            Err(cause) if code != 0 => display.note(&format!("error: {cause}")),
            Err(cause) => report.failure = Some(cause),
        }
        Ok(Report { exit_code: code, ..report })
    }
}

/// The line stays under 80 columns, since one that wraps cannot be redrawn.
fn live_line(findings: &WatchFindings) -> String {
    let last = findings.history.last;
    let mut line = format!("watch: {}", human_bytes(last.held_bytes));
    line.extend((last.gpu_bytes > 0).then(|| format!(" + {} GPU", human_bytes(last.gpu_bytes))));
    line.extend(
        (findings.host != LeakVerdict::TooShort).then(|| format!("  {}", findings.headline())),
    );
    line += &match findings.seconds_left() {
        Some(seconds) => format!("  {} left", duration(seconds)),
        None => format!("  peak {}", human_bytes(findings.history.peak_held_bytes)),
    };
    line.chars().take(79).collect()
}

fn summary(findings: &WatchFindings) -> String {
    let history = &findings.history;
    let mut text = format!(
        "watch: {}; in {} the peak was {} held, {} with mapped files",
        findings.headline(),
        duration(findings.seconds),
        human_bytes(history.peak_held_bytes),
        human_bytes(history.peak_bytes),
    );
    text.extend(
        (history.peak_gpu_bytes > 0)
            .then(|| format!(", and {} on GPUs", human_bytes(history.peak_gpu_bytes))),
    );
    text.extend(findings.remarks().iter().map(|remark| format!("\n  {remark}")));
    text
}

fn json(findings: &WatchFindings) -> serde_json::Value {
    let history = &findings.history;
    let growth = |verdict: LeakVerdict| verdict.leak().map_or(0.0, Trend::bytes_per_second).round();
    let processes = history.columns[1..].iter().map(|column| {
        json!({"pid": column.id, "name": column.name, "command": column.command_line, "peak_held_bytes": column.peak_bytes})
    });
    json!({
        "peak_bytes": history.peak_bytes, "peak_held_bytes": history.peak_held_bytes,
        "leak": findings.leaks(), "judged": findings.host != LeakVerdict::TooShort,
        "growth_bytes_per_s": growth(findings.host), "leaking_pid": findings.fastest_growing().map(|it| it.id),
        "limit_bytes": findings.limit_bytes, "seconds_to_limit": findings.seconds_left(),
        "gpu_peak_bytes": history.peak_gpu_bytes, "gpu_growth_bytes_per_s": growth(findings.gpu),
        "threshold_seconds": findings.threshold_seconds, "restores": findings.restores,
        "exit_code": findings.status.map(exit_code),
        "oom_killed": findings.oom.as_ref().is_some_and(|it| it.killed_the_command),
        "oom_evidence": findings.oom.as_ref().map(|it| &it.text),
        "approximate": findings.is_approximate, "seconds": findings.seconds, "samples": history.samples,
        "processes": processes.collect::<Vec<_>>(),
    })
}
