//! A command that this process started, and all that it leaves behind.
//!
//! Orphans become our children, and as a rule only children are signalled. So a program gets to stop its own
//! workers in its own order, one behind a shell script is reached once the shell has gone, and no
//! signal can hit a stranger, since a child keeps its id until it is reaped.

use super::procfs::Procfs;
use super::system::{self, Signal, Signals};
use super::tree::Tree;
use crate::error::{Result, error};
use libc::{SIGCONT, SIGHUP, SIGKILL, SIGTERM};
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

pub(crate) struct Family {
    procfs: Procfs,
    pub(crate) root: u32,
    /// The root's, once it has ended.
    pub(crate) status: Option<ExitStatus>,
    /// As the kernel counted it for the largest process, so it takes in spikes between samples.
    pub(crate) peak_rss_bytes: usize,
    /// Children of ours that are no part of the command.
    pub(crate) outsiders: Vec<u32>,
    /// The process group that the command starts in, which is the one that hears the terminal.
    pub(crate) group: Option<u32>,
    /// Many programs take a second request to stop as an order to quit without saving.
    asked: BTreeSet<u32>,
}

impl Family {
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
        let outsiders = Self::outsiders(procfs);
        let child = command
            .spawn()
            .map_err(|cause| error!(Io, "cannot run `{}`: {cause}", program.display()))?;
        Ok(Self::of(procfs, child.id(), outsiders))
    }

    /// The children that there are already. From now on, orphans become children too.
    pub(crate) fn outsiders(procfs: &Procfs) -> Vec<u32> {
        system::adopt_orphans();
        procfs.children(std::process::id(), 1)
    }

    /// That of a child which was started after the [`outsiders`](Self::outsiders) were listed.
    pub(crate) fn of(procfs: &Procfs, root: u32, outsiders: Vec<u32>) -> Self {
        Self {
            procfs: procfs.clone(),
            root,
            status: None,
            peak_rss_bytes: 0,
            outsiders,
            group: procfs.stat(std::process::id()).map(|stat| stat.group),
            asked: BTreeSet::new(),
        }
    }

    /// The root and the orphans, after reaping those that have ended. With none, all is over.
    pub(crate) fn heads(&mut self) -> Vec<u32> {
        while let Some(ended) = system::reap() {
            self.asked.remove(&ended.process);
            if self.outsiders.contains(&ended.process) {
                self.outsiders.retain(|&id| id != ended.process);
                continue;
            }
            self.peak_rss_bytes = self.peak_rss_bytes.max(ended.peak_rss_bytes);
            if ended.process == self.root {
                self.status.get_or_insert(ended.status);
            }
        }
        let mut heads = self.procfs.children(std::process::id(), 1);
        heads.retain(|id| !self.outsiders.contains(id));
        heads.extend(Some(self.root).filter(|root| self.status.is_none() && !heads.contains(root)));
        heads
    }

    pub(crate) fn ignores(&self, process: u32, signal: i32) -> bool {
        self.procfs.stat(process).is_some_and(|stat| stat.ignores(signal))
    }

    /// Passes on a signal that this process got, unless the terminal has done so.
    pub(crate) fn pass_on(&mut self, signal: Signal, tree: &Tree) {
        let group = |id| self.procfs.stat(id).map(|stat| stat.group);
        let has_heard = |id| signal.is_from_keyboard && group(id) == self.group;
        let heard = tree.members.keys().copied().chain([self.root]);
        let mut asked: Vec<u32> =
            heard.filter(|&id| has_heard(id) && !self.ignores(id, signal.number)).collect();
        if self.status.is_none() && !has_heard(self.root) {
            system::send(self.root, signal.number);
            asked.push(self.root);
        }
        // To many servers, SIGHUP only says to reload.
        if signal.asks_to_end() && signal.number != SIGHUP {
            self.asked.extend(asked);
        }
    }

    /// Asks each of the heads to stop, if it has not been asked yet.
    pub(crate) fn ask(&mut self, heads: &[u32], signal: i32) {
        for &id in heads {
            if self.asked.insert(id) {
                // Shells start background jobs with SIGINT ignored.
                let is_deaf = id != self.root && self.ignores(id, signal);
                system::send(id, if is_deaf { SIGTERM } else { signal });
                system::send(id, SIGCONT);
            }
        }
    }

    /// Whether asking could not move any of these, so that waiting for them is of no use.
    pub(crate) fn are_deaf(&self, heads: &[u32], signal: i32) -> bool {
        let mut waiting = heads.to_vec();
        while let Some(id) = waiting.pop() {
            let Some(stat) = self.procfs.stat(id).filter(|stat| !stat.has_ended) else {
                // A head that has just ended may have left orphans that nobody has asked yet.
                if heads.contains(&id) {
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

    /// The head whose descendants and itself hold the most.
    pub(crate) fn largest_head(&self, heads: &[u32], tree: &Tree) -> Option<u32> {
        let held = |&head: &u32| {
            let (mut waiting, mut bytes) = (vec![head], 0);
            while let Some(id) = waiting.pop() {
                bytes += tree.members.get(&id).map_or(0, |member| member.share.held());
                waiting.extend(self.procfs.children(id, 1));
            }
            bytes
        };
        heads.iter().copied().max_by_key(held)
    }

    /// Their children become the next heads, so call it until there are none.
    pub(crate) fn kill(&self, heads: &[u32]) {
        for &id in heads {
            system::send(id, SIGKILL);
        }
    }
}

/// As a shell gives it.
pub(crate) fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

/// Such as "exited with status 3".
pub(crate) fn describe(status: ExitStatus) -> String {
    match status.signal() {
        Some(signal) => format!("was ended by {}", signal_name(signal)),
        None => format!("exited with status {}", exit_code(status)),
    }
}

pub(crate) fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or(format!("signal {signal}"), Into::into)
}
