//! Makes sure that the job ends when `supervise` is killed, which leaves it no time to act.
//!
//! So `supervise` is two processes. The one that the user started is the *guard*: it passes signals
//! on, and exits as its child does. The child supervises. Each adopts orphans, and each ends the
//! whole job if the other dies. The child has a name and a process group of its own, so that a
//! kill by either spares it.

use super::Supervisor;
use crate::error::{Result, error};
use crate::monitor::processes::children::{ChildProcesses, describe, exit_code};
use crate::monitor::processes::system;
use crate::monitor::processes::tree::MIN_INTERVAL;
use std::os::unix::process::{CommandExt, parent_id};
use std::time::{Duration, Instant};

/// The guard, as the supervising child sees it.
pub(super) struct GuardProcess {
    id: u32,
    /// The guard's process group. The job stays in it, to read the terminal and to get Ctrl-C.
    group: Option<i32>,
}

impl GuardProcess {
    /// This process becomes the guard, and the call returns only in its child.
    pub(super) fn fork(supervisor: &mut Supervisor) -> Result<Self> {
        let Supervisor { procfs, signals, .. } = supervisor;
        let guard = Self { id: std::process::id(), group: system::group() };
        let unrelated = ChildProcesses::become_subreaper(procfs);
        let forked = system::fork(c"supervising");
        let Some(child) = forked.map_err(|cause| error!(Io, "cannot fork: {cause}"))? else {
            guard.group.inspect(|_| system::leave_group());
            return Ok(guard);
        };
        let mut children = ChildProcesses::adopt(procfs, child, unrelated);
        let status = loop {
            children.reap_and_list();
            if let Some(status) = children.status {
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
            supervisor.note(format!("the supervising process {ending}; stopping the job"));
        }
        stop_leftovers(supervisor, &mut children);
        std::process::exit(exit_code(status).into())
    }

    pub(super) fn is_gone(&self) -> bool {
        parent_id() != self.id
    }

    pub(super) fn start_job(&self, supervisor: &Supervisor) -> Result<ChildProcesses> {
        let Supervisor { job, procfs, signals, .. } = supervisor;
        let mut children = ChildProcesses::start(procfs, signals, &job.command, |command| {
            // This ends the job even if the guard and its child are killed at once.
            system::end_with_this_process(command);
            if let Some(group) = self.group {
                command.process_group(group);
            }
        })?;
        children.group = self.group.map(i32::cast_unsigned).or(children.group);
        Ok(children)
    }
}

/// Stops what the supervising child left running, which is nothing unless it was killed.
fn stop_leftovers(Supervisor { job, signals, .. }: &Supervisor, children: &mut ChildProcesses) {
    let (since, mut is_killing) = (Instant::now(), false);
    loop {
        let child_ids = children.reap_and_list();
        if child_ids.is_empty() {
            return;
        }
        children.request_stop(&child_ids, job.signal);
        is_killing |= since.elapsed() >= job.grace || children.all_ignore(&child_ids, job.signal);
        if is_killing {
            children.kill(&child_ids);
        }
        is_killing |= signals.wait(MIN_INTERVAL).is_some_and(|signal| signal.asks_to_end());
    }
}
