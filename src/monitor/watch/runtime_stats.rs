//! The folder in which watched processes that run steadygraph report their restores and their
//! ledger's sums, each in a file named by its pid.

use crate::memory::watch_counters::WatchCounters;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use tempfile::TempDir;

pub(super) struct RuntimeStatsFolder {
    folder: TempDir,
    /// The processes that had a file at the last sweep.
    reporting: Vec<u32>,
    ended_restores: u64,
}

impl RuntimeStatsFolder {
    pub(super) fn new() -> Option<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("steadygraph-watch-").permissions(Permissions::from_mode(0o700));
        let folder = builder.tempdir().ok()?;
        Some(Self { folder, reporting: Vec::new(), ended_restores: 0 })
    }

    pub(super) fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub(super) fn read(&self, process: u32) -> Option<WatchCounters> {
        self.reporting.contains(&process).then(|| WatchCounters::read(self.folder(), process))?
    }

    /// Finds new files, and counts and removes those of processes that have ended.
    pub(super) fn sweep(&mut self, is_alive: impl Fn(u32) -> bool) {
        self.reporting.clear();
        for entry in fs::read_dir(self.folder()).into_iter().flatten().flatten() {
            let Some(id) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else {
                continue;
            };
            if is_alive(id) {
                self.reporting.push(id);
            } else {
                self.ended_restores +=
                    WatchCounters::read(self.folder(), id).map_or(0, |it| it.restores);
                fs::remove_file(entry.path()).ok();
            }
        }
    }

    pub(super) fn restores(&self) -> u64 {
        let living = self.reporting.iter().filter_map(|&id| self.read(id));
        self.ended_restores + living.map(|counters| counters.restores).sum::<u64>()
    }
}
