//! Whether the kernel killed a process for memory. The victim sees only SIGKILL, so the evidence is
//! the kernel's count of such kills.

use super::children::exit_code;
use crate::memory::allowance::value;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// A large process takes seconds to die.
const RECENT: Duration = Duration::from_secs(10);

pub(crate) struct OomKills {
    /// The innermost `oom_kill` counter, of a cgroup or the machine, and its first value.
    counter: Option<(PathBuf, usize)>,
    is_of_cgroup: bool,
    latest: usize,
    last_rise: Option<Instant>,
}

#[derive(Debug)]
pub(crate) struct OomEvidence {
    pub(crate) killed_the_command: bool,
    pub(crate) text: String,
}

impl OomKills {
    pub(crate) fn new(cgroups: &[PathBuf]) -> Self {
        Self::among(cgroups, Path::new("/proc/vmstat"))
    }

    fn among(cgroups: &[PathBuf], vmstat: &Path) -> Self {
        let files =
            |folder: &PathBuf| ["memory.events", "memory.oom_control"].map(|it| folder.join(it));
        let mut candidates = cgroups.iter().flat_map(files).chain([vmstat.into()]);
        let counter = candidates.find_map(|path| count(&path).map(|first| (path, first)));
        Self {
            is_of_cgroup: counter.as_ref().is_some_and(|(path, _)| path != vmstat),
            latest: counter.as_ref().map_or(0, |&(_, first)| first),
            counter,
            last_rise: None,
        }
    }

    /// Call it now and then, so that an old kill is not blamed for a later death.
    pub(crate) fn refresh(&mut self) {
        let now = self.counter.as_ref().and_then(|(path, _)| count(path));
        if let Some(now) = now.filter(|&now| now > self.latest) {
            (self.latest, self.last_rise) = (now, Some(Instant::now()));
        }
    }

    /// `status` is `None` for a process that is not our child.
    pub(crate) fn explain(&mut self, status: Option<ExitStatus>) -> Option<OomEvidence> {
        self.refresh();
        // A shell in between turns the signal into this code.
        let was_killed =
            status.is_some_and(|status| i32::from(exit_code(status)) == 128 + libc::SIGKILL);
        let doubtful = |text: String| OomEvidence { killed_the_command: false, text };
        let Some((path, first)) = &self.counter else {
            let text = "this system does not count kills for memory, so the cause is unknown";
            return was_killed.then(|| doubtful(text.into()));
        };
        let path = path.display();
        let evidence = format!("oom_kill in {path} went from {first} to {}", self.latest);
        match (was_killed, self.last_rise) {
            (true, Some(when)) if when.elapsed() < RECENT => Some(OomEvidence {
                killed_the_command: true,
                text: format!("the kernel killed it for lack of memory: {evidence}"),
            }),
            (true, _) => Some(doubtful(format!(
                "the kernel did not kill it for memory: oom_kill in {path} stayed at {}",
                self.latest
            ))),
            (false, Some(_)) if self.is_of_cgroup => Some(doubtful(format!(
                "the kernel killed a process of its cgroup for lack of memory: {evidence}"
            ))),
            (false, _) => None,
        }
    }
}

fn count(path: &Path) -> Option<usize> {
    value(&std::fs::read_to_string(path).ok()?, "oom_kill")
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    fn finding(file: &str, after: usize, status: ExitStatus) -> Option<(bool, String)> {
        let folder = tempfile::tempdir().unwrap();
        let write = |kills| {
            let text = format!("oom_kill_disable 0\noom 9\noom_kill {kills}\n");
            std::fs::write(folder.path().join(file), text).unwrap();
        };
        write(2);
        let mut kills = OomKills::among(&[folder.path().into()], &folder.path().join("vmstat"));
        write(after);
        kills.explain(Some(status)).map(|found| (found.killed_the_command, found.text))
    }

    #[test]
    fn a_kill_is_blamed_on_memory_only_with_evidence() {
        let killed = Command::new("sh").args(["-c", "kill -KILL $$"]).status().unwrap();
        for file in ["memory.events", "memory.oom_control", "vmstat"] {
            for status in [killed, ExitStatus::from_raw(137 << 8)] {
                let (is_blamed, text) = finding(file, 3, status).unwrap();
                assert!(is_blamed && text.contains(&format!("{file} went from 2 to 3")), "{text}");
            }
            let (is_blamed, text) = finding(file, 2, killed).unwrap();
            assert!(!is_blamed && text.contains("stayed at 2"), "{text}");
        }
        let (is_blamed, text) = finding("no counter", 3, killed).unwrap();
        assert!(!is_blamed && text.contains("unknown"), "{text}");
    }

    #[test]
    fn a_killed_worker_is_mentioned_and_a_stranger_on_the_machine_is_not() {
        let failed = ExitStatus::from_raw(1 << 8);
        let (is_blamed, text) = finding("memory.events", 3, failed).unwrap();
        assert!(!is_blamed && text.contains("a process of its cgroup"), "{text}");
        assert_eq!(finding("memory.events", 2, failed), None);
        assert_eq!(finding("vmstat", 3, failed), None);
    }
}
