//! A command that this process started, and all that it leaves behind.
//!
//! This process is a subreaper, so orphans become its children, and as a rule only children are
//! signalled. So a program gets to stop its own workers in its own order, one behind a shell script
//! is reached once the shell has gone, and no signal can hit an unrelated process, since a child
//! keeps its pid until it is reaped.

use super::procfs::Procfs;
use super::system::{self, Signal, Signals};
use super::tree::ProcessTree;
use crate::error::{Result, error};
use libc::{SIGCONT, SIGHUP, SIGKILL, SIGTERM};
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

pub(crate) struct ChildProcesses {
    procfs: Procfs,
    pub(crate) root: u32,
    /// The root's exit status, once it has ended.
    pub(crate) status: Option<ExitStatus>,
    /// The kernel's own peak for the largest process, which includes spikes between samples.
    pub(crate) peak_rss_bytes: usize,
    /// Children of ours that are no part of the command.
    pub(crate) unrelated: Vec<u32>,
    /// The process group that the command starts in, which gets the terminal's signals.
    pub(crate) group: Option<u32>,
    /// Each is asked only once, since many take a second request as an order to quit unsaved.
    stop_requested: BTreeSet<u32>,
}

impl ChildProcesses {
    pub(crate) fn start(
        procfs: &Procfs,
        signals: &Signals,
        words: &[OsString],
        prepare: impl FnOnce(&mut Command),
    ) -> Result<Self> {
        let (program, arguments) =
            words.split_first().ok_or_else(|| error!(InvalidArgument, "there is no command"))?;
        let mut command = Command::new(program);
        signals.unblock_in(command.args(arguments));
        prepare(&mut command);
        let unrelated = Self::become_subreaper(procfs);
        let child = command
            .spawn()
            .map_err(|cause| error!(Io, "cannot run `{}`: {cause}", program.display()))?;
        Ok(Self::adopt(procfs, child.id(), unrelated))
    }

    /// Makes this process adopt orphans from now on. Returns the children that it has already.
    pub(crate) fn become_subreaper(procfs: &Procfs) -> Vec<u32> {
        system::adopt_orphans();
        procfs.children(std::process::id(), 1)
    }

    /// Tracks a child that was started after [`become_subreaper`](Self::become_subreaper).
    pub(crate) fn adopt(procfs: &Procfs, root: u32, unrelated: Vec<u32>) -> Self {
        Self {
            procfs: procfs.clone(),
            root,
            status: None,
            peak_rss_bytes: 0,
            unrelated,
            group: procfs.stat(std::process::id()).map(|stat| stat.group),
            stop_requested: BTreeSet::new(),
        }
    }

    /// Reaps the children that have ended, and returns the rest: the root and any orphans. Once
    /// there are none, the command is over.
    pub(crate) fn reap_and_list(&mut self) -> Vec<u32> {
        while let Some(ended) = system::reap() {
            self.stop_requested.remove(&ended.process);
            if self.unrelated.contains(&ended.process) {
                self.unrelated.retain(|&id| id != ended.process);
                continue;
            }
            self.peak_rss_bytes = self.peak_rss_bytes.max(ended.peak_rss_bytes);
            if ended.process == self.root {
                self.status.get_or_insert(ended.status);
            }
        }
        let mut child_ids = self.procfs.children(std::process::id(), 1);
        child_ids.retain(|id| !self.unrelated.contains(id));
        if self.status.is_none() && !child_ids.contains(&self.root) {
            child_ids.push(self.root);
        }
        child_ids
    }

    pub(crate) fn ignores(&self, process: u32, signal: i32) -> bool {
        self.procfs.stat(process).is_some_and(|stat| stat.ignores(signal))
    }

    /// Forwards a signal that this process got, unless the terminal has sent it to the command too.
    pub(crate) fn forward(&mut self, signal: Signal, tree: &ProcessTree) {
        let group = |id| self.procfs.stat(id).map(|stat| stat.group);
        let has_heard = |id| signal.is_from_keyboard && group(id) == self.group;
        let heard = tree.members.keys().copied().chain([self.root]);
        let mut reached: Vec<u32> =
            heard.filter(|&id| has_heard(id) && !self.ignores(id, signal.number)).collect();
        if self.status.is_none() && !has_heard(self.root) {
            system::send(self.root, signal.number);
            reached.push(self.root);
        }
        // To many servers, SIGHUP only says to reload.
        if signal.asks_to_end() && signal.number != SIGHUP {
            self.stop_requested.extend(reached);
        }
    }

    /// Asks each of these to stop, if it has not been asked yet.
    pub(crate) fn request_stop(&mut self, child_ids: &[u32], signal: i32) {
        for &id in child_ids {
            if self.stop_requested.insert(id) {
                // Shells start background jobs with SIGINT ignored.
                let ignores_request = id != self.root && self.ignores(id, signal);
                system::send(id, if ignores_request { SIGTERM } else { signal });
                system::send(id, SIGCONT);
            }
        }
    }

    /// Whether these and their descendants all ignore the signal, so that waiting is of no use.
    pub(crate) fn all_ignore(&self, child_ids: &[u32], signal: i32) -> bool {
        let mut waiting = child_ids.to_vec();
        while let Some(id) = waiting.pop() {
            let Some(stat) = self.procfs.stat(id).filter(|stat| !stat.has_ended) else {
                // A child that has just ended may have left orphans that nobody has asked yet.
                if child_ids.contains(&id) {
                    return false;
                }
                continue;
            };
            if !stat.ignores(signal) || (id != self.root && !stat.ignores(SIGTERM)) {
                return false;
            }
            waiting.extend(self.procfs.children(id, stat.threads));
        }
        true
    }

    /// The child that holds the most memory, together with its descendants.
    pub(crate) fn largest_subtree(&self, child_ids: &[u32], tree: &ProcessTree) -> Option<u32> {
        let held = |&child: &u32| {
            let (mut waiting, mut bytes) = (vec![child], 0);
            while let Some(id) = waiting.pop() {
                bytes += tree.members.get(&id).map_or(0, |member| member.pss.held());
                waiting.extend(self.procfs.children(id, 1));
            }
            bytes
        };
        child_ids.iter().copied().max_by_key(held)
    }

    /// Their own children become ours, so call this until there are none.
    pub(crate) fn kill(&self, child_ids: &[u32]) {
        for &id in child_ids {
            system::send(id, SIGKILL);
        }
    }
}

/// The exit code as a shell reports it, which is 128 plus the number of a fatal signal.
pub(crate) fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

pub(crate) fn describe(status: ExitStatus) -> String {
    match status.signal() {
        Some(signal) => format!("was ended by {}", signal_name(signal)),
        None => format!("exited with status {}", exit_code(status)),
    }
}

pub(crate) fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or(format!("signal {signal}"), Into::into)
}
