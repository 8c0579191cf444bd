//! Runs a resumable job, and restarts it when it nears a memory limit or crashes. Each *attempt* is
//! a fresh process, so any leak is given back.

mod attempt;
mod guard;
mod restart_policy;

use super::processes::children::describe;
use super::processes::oom::OomKills;
use super::processes::procfs::Procfs;
use super::processes::system::Signals;
use crate::error::Result;
use crate::memory::allowance::Limits;
use attempt::StopReason;
use guard::GuardProcess;
use restart_policy::RestartPolicy;
use std::ffi::OsString;
use std::time::{Duration, Instant};

pub(crate) struct SupervisedJob {
    pub(crate) command: Vec<OsString>,
    pub(crate) limit_bytes: usize,
    /// The job is asked to stop when it holds this much. The rest is room for it to save.
    pub(crate) stop_bytes: usize,
    pub(crate) signal: i32,
    pub(crate) grace: Duration,
    pub(crate) max_crashes: u32,
    pub(crate) max_restarts: u64,
}

pub(crate) enum SuperviseEvent {
    /// The bytes that the job holds.
    Sampled(usize),
    Note(String),
}

#[derive(Default)]
pub(crate) struct RestartStats {
    pub(crate) restarts: u64,
    /// Attempts that ended on request.
    pub(crate) stops: u64,
    /// Attempts that had to be killed.
    pub(crate) kills: u64,
    pub(crate) crashes: u64,
    pub(crate) peak_bytes: usize,
}

pub(crate) enum JobEnd {
    Finished,
    Interrupted(i32),
    GaveUp(String),
}

struct Supervisor<'a> {
    job: &'a SupervisedJob,
    procfs: Procfs,
    signals: Signals,
    on_event: &'a mut dyn FnMut(SuperviseEvent),
    stats: RestartStats,
}

impl SupervisedJob {
    /// This forks, and returns only in the child. So it must be the last thing that a process does.
    pub(crate) fn run(
        &self,
        on_event: &mut dyn FnMut(SuperviseEvent),
    ) -> Result<(JobEnd, RestartStats)> {
        let (procfs, signals, stats) = (Procfs::open()?, Signals::block(), RestartStats::default());
        let mut supervisor = Supervisor { job: self, procfs, signals, on_event, stats };
        Ok((supervisor.run()?, supervisor.stats))
    }
}

impl Supervisor<'_> {
    fn run(&mut self) -> Result<JobEnd> {
        let (job, guard) = (self.job, GuardProcess::fork(self)?);
        let cgroups = Limits::of(std::process::id()).cgroups;
        let mut policy = RestartPolicy::new(job.max_crashes);
        loop {
            let (mut oom_kills, mut refreshed) = (OomKills::new(&cgroups), Instant::now());
            let refresh = || {
                if refreshed.elapsed() > Duration::from_secs(1) {
                    refreshed = Instant::now();
                    oom_kills.refresh();
                }
            };
            // A command that had to be killed may be a shell that does not forward the request.
            let attempt = match attempt::run(self, &guard, self.stats.kills > 0, refresh) {
                Err(cause) if self.stats.restarts > 0 => {
                    return Ok(JobEnd::GaveUp(cause.to_string()));
                }
                attempt => attempt?,
            };
            let stats = &mut self.stats;
            stats.peak_bytes = stats.peak_bytes.max(attempt.peak_bytes);
            let mut ending = describe(attempt.status);
            let oom = oom_kills.explain(Some(attempt.status)).filter(|_| !attempt.was_killed);
            ending.extend(oom.map(|oom| format!(" ({})", oom.text)));
            let backoff = match attempt.reason {
                StopReason::Interrupt(signal) => return Ok(JobEnd::Interrupted(signal)),
                StopReason::Exited if attempt.status.success() => return Ok(JobEnd::Finished),
                StopReason::Exited => {
                    stats.crashes += 1;
                    policy.after_crash(attempt.uptime)
                }
                StopReason::Memory => {
                    *(if attempt.was_killed { &mut stats.kills } else { &mut stats.stops }) += 1;
                    match policy.after_memory_stop(attempt.uptime, attempt.status.success()) {
                        // The user's own bound on restarts takes the place of the policy's.
                        Err(_) if job.max_restarts != u64::MAX => Ok(Duration::ZERO),
                        backoff => backoff,
                    }
                }
            };
            let backoff = backoff.and_then(|backoff| match stats.restarts == job.max_restarts {
                true => Err(format!("--max-restarts is {}", job.max_restarts)),
                false => Ok(backoff),
            });
            let backoff = match backoff.map_err(|why| format!("{why}; the last time it {ending}")) {
                Ok(backoff) => backoff,
                Err(reason) => return Ok(JobEnd::GaveUp(reason)),
            };
            let when = if backoff.is_zero() { String::new() } else { format!(" in {backoff:?}") };
            let restart = stats.restarts + 1;
            self.note(format!("the job {ending}; restart {restart}{when}"));
            if let Some(signal) = interruption_within(&self.signals, backoff) {
                return Ok(JobEnd::Interrupted(signal));
            }
            self.stats.restarts = restart;
        }
    }

    fn note(&mut self, note: String) {
        (self.on_event)(SuperviseEvent::Note(note));
    }
}

fn interruption_within(signals: &Signals, backoff: Duration) -> Option<i32> {
    let started = Instant::now();
    loop {
        match signals.wait(backoff.saturating_sub(started.elapsed())) {
            Some(signal) if signal.asks_to_end() => return Some(signal.number),
            None if started.elapsed() >= backoff => return None,
            _ => {}
        }
    }
}
