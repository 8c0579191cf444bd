//! Runs a resumable job in segments, each a fresh process, so that any leak is given back.

mod guard;
mod patience;
mod segment;

use super::processes::family::describe;
use super::processes::oom::OomKills;
use super::processes::procfs::Procfs;
use super::processes::system::Signals;
use crate::error::Result;
use crate::memory::allowance::Limits;
use guard::Guard;
use patience::Patience;
use segment::Cause;
use std::ffi::OsString;
use std::time::{Duration, Instant};

pub(crate) struct Supervise {
    pub(crate) command: Vec<OsString>,
    pub(crate) limit_bytes: usize,
    /// Where the job is asked to stop. The rest is room for it to save.
    pub(crate) stop_bytes: usize,
    pub(crate) signal: i32,
    pub(crate) grace: Duration,
    pub(crate) most_crashes: u32,
    pub(crate) most_restarts: u64,
}

pub(crate) enum Event {
    /// With the bytes that the job holds.
    Sampled(usize),
    Note(String),
}

#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) restarts: u64,
    /// Segments that ended on request.
    pub(crate) stops: u64,
    /// Segments that had to be killed.
    pub(crate) kills: u64,
    pub(crate) crashes: u64,
    pub(crate) peak_bytes: usize,
}

pub(crate) enum End {
    Finished,
    Interrupted(i32),
    GaveUp(String),
}

impl Supervise {
    /// It forks, and returns only in the child. So it is the last thing that a process does.
    pub(crate) fn run(&self, listen: &mut dyn FnMut(Event)) -> Result<(End, Tally)> {
        let (procfs, signals) = (Procfs::open()?, Signals::block());
        let guard = Guard::fork(self, (&procfs, &signals), listen)?;
        let cgroups = Limits::of(std::process::id()).cgroups;
        let (mut tally, mut patience) = (Tally::default(), Patience::new(self.most_crashes));
        loop {
            let (mut oom_kills, mut refreshed) = (OomKills::new(&cgroups), Instant::now());
            let refresh = || {
                if refreshed.elapsed() > Duration::from_secs(1) {
                    refreshed = Instant::now();
                    oom_kills.refresh();
                }
            };
            // A command that had to be killed may be a shell that sits on the request.
            let segment = match segment::run(
                self,
                tally.kills > 0,
                (&procfs, &signals, &guard),
                refresh,
                listen,
            ) {
                Err(cause) if tally.restarts > 0 => {
                    return Ok((End::GaveUp(cause.to_string()), tally));
                }
                segment => segment?,
            };
            tally.peak_bytes = tally.peak_bytes.max(segment.peak_bytes);
            let mut ending = describe(segment.status);
            if let Some(finding) =
                oom_kills.explain(Some(segment.status)).filter(|_| !segment.was_killed)
            {
                ending += &format!(" ({})", finding.text);
            }
            let pause = match segment.cause {
                Cause::Interrupt(signal) => return Ok((End::Interrupted(signal), tally)),
                Cause::Own if segment.status.success() => return Ok((End::Finished, tally)),
                Cause::Own => {
                    tally.crashes += 1;
                    patience.after_crash(segment.lasted)
                }
                Cause::Memory => {
                    *(if segment.was_killed { &mut tally.kills } else { &mut tally.stops }) += 1;
                    let has_own_bound = self.most_restarts != u64::MAX;
                    let pause = patience.after_filling(segment.lasted, segment.status.success());
                    pause.or_else(
                        |reason| if has_own_bound { Ok(Duration::ZERO) } else { Err(reason) },
                    )
                }
            };
            let pause = match pause {
                Ok(_) if tally.restarts == self.most_restarts => {
                    Err(format!("--max-restarts is {}", self.most_restarts))
                }
                pause => pause,
            };
            let pause = match pause {
                Ok(pause) => pause,
                Err(reason) => {
                    return Ok((
                        End::GaveUp(format!("{reason}; the last time it {ending}")),
                        tally,
                    ));
                }
            };
            let when = if pause.is_zero() { String::new() } else { format!(" in {pause:?}") };
            listen(Event::Note(format!("the job {ending}; restart {}{when}", tally.restarts + 1)));
            if let Some(signal) = interruption_within(&signals, pause) {
                return Ok((End::Interrupted(signal), tally));
            }
            tally.restarts += 1;
        }
    }
}

fn interruption_within(signals: &Signals, pause: Duration) -> Option<i32> {
    let started = Instant::now();
    loop {
        match signals.wait(pause.saturating_sub(started.elapsed())) {
            Some(signal) if signal.asks_to_end() => return Some(signal.number),
            None if started.elapsed() >= pause => return None,
            _ => {}
        }
    }
}
