//! Makes sure that the job ends when `supervise` is killed, which leaves it no time to act.
//!
//! So `supervise` is two processes. The one that the user started is the *guard*: it passes signals
//! on, and exits as its child does. The child supervises. Each adopts orphans, and each ends the
//! whole job if the other dies. The child has a name and a process group of its own, so that a
//! kill by either spares it.

use super::{Event, Supervise};
use crate::error::{Result, error};
use crate::monitor::processes::family::{Family, describe, exit_code};
use crate::monitor::processes::procfs::Procfs;
use crate::monitor::processes::system::{self, Signals};
use crate::monitor::processes::tree::SHORTEST_INTERVAL;
use std::os::unix::process::{CommandExt, parent_id};
use std::time::{Duration, Instant};

/// As its child knows it.
pub(super) struct Guard {
    id: u32,
    /// The job stays in it, to read the terminal and to hear Ctrl-C.
    group: Option<i32>,
}

impl Guard {
    /// This process becomes the guard, and the call returns only in its child.
    pub(super) fn fork(
        job: &Supervise,
        (procfs, signals): (&Procfs, &Signals),
        listen: &mut dyn FnMut(Event),
    ) -> Result<Self> {
        let guard = Self { id: std::process::id(), group: system::group() };
        let outsiders = Family::outsiders(procfs);
        let forked = system::fork(c"supervising");
        let Some(child) = forked.map_err(|cause| error!(Io, "cannot fork: {cause}"))? else {
            guard.group.inspect(|_| system::leave_group());
            return Ok(guard);
        };
        let mut family = Family::of(procfs, child, outsiders);
        let status = loop {
            family.heads();
            if let Some(status) = family.status {
                break status;
            }
            // A child that could not leave the group hears the keyboard itself.
            let signal = signals.wait(Duration::MAX);
            if let Some(signal) = signal.filter(|it| guard.group.is_some() || !it.is_from_keyboard)
            {
                system::relay(child, signal);
            }
        };
        if status.code().is_none() {
            let ending = describe(status);
            listen(Event::Note(format!("the supervising process {ending}; stopping the job")));
        }
        end_what_is_left(job, &mut family, signals);
        std::process::exit(exit_code(status).into())
    }

    pub(super) fn is_gone(&self) -> bool {
        parent_id() != self.id
    }

    pub(super) fn start(
        &self,
        job: &Supervise,
        procfs: &Procfs,
        signals: &Signals,
    ) -> Result<Family> {
        let mut family = Family::start(procfs, signals, &job.command, |command| {
            // For when both processes are killed at once.
            system::end_with_this_process(command);
            if let Some(group) = self.group {
                command.process_group(group);
            }
        })?;
        family.group = self.group.map(i32::cast_unsigned).or(family.group);
        Ok(family)
    }
}

/// A child that ended in order has left nothing.
fn end_what_is_left(job: &Supervise, family: &mut Family, signals: &Signals) {
    let (since, mut is_killing) = (Instant::now(), false);
    loop {
        let heads = family.heads();
        if heads.is_empty() {
            return;
        }
        family.ask(&heads, job.signal);
        is_killing |= since.elapsed() >= job.grace || family.are_deaf(&heads, job.signal);
        if is_killing {
            family.kill(&heads);
        }
        is_killing |= signals.wait(SHORTEST_INTERVAL).is_some_and(|signal| signal.asks_to_end());
    }
}
