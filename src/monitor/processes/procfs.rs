//! What `/proc` says of a process. Any process may end at any moment, so every answer is optional.

use crate::error::{Result, ensure};
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;

#[derive(Clone)]
pub(crate) struct Procfs {
    root: PathBuf,
    /// Kernels can be built without `task/*/children`.
    lists_children: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Stat {
    pub(crate) name: String,
    pub(crate) parent: u32,
    pub(crate) group: u32,
    pub(crate) threads: u64,
    /// The start time, which tells a process from a later one with the same pid.
    pub(crate) start_tick: u64,
    pub(crate) has_ended: bool,
    /// Whether it has forked and not called `exec`, so that it began with its parent's pages.
    pub(crate) is_fork: bool,
    /// The address of its first stack, which is randomised at each `exec`. So processes with the
    /// same one are forks that may share pages. It is 0 for another user's process, and for one
    /// that is ending.
    pub(crate) stack_start: u64,
    /// The count of page faults, which starts at zero in a fork.
    pub(crate) faults: u64,
    ignored_signals: u64,
}

impl Stat {
    pub(crate) fn ignores(&self, signal: i32) -> bool {
        self.ignored_signals >> (signal - 1) & 1 == 1
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PageBytes {
    /// This includes swap, since leaked pages are the first to go there.
    pub(crate) anonymous: usize,
    pub(crate) shared_memory: usize,
    pub(crate) files: usize,
}

impl PageBytes {
    /// All but mapped files, which are page cache that the kernel can drop.
    pub(crate) fn held(self) -> usize {
        self.anonymous + self.shared_memory
    }

    pub(crate) fn total(self) -> usize {
        self.held() + self.files
    }
}

impl Procfs {
    pub(crate) fn open() -> Result<Self> {
        Self::at("/proc".into())
    }

    pub(super) fn at(root: PathBuf) -> Result<Self> {
        let own = std::process::id();
        let lists_children = root.join(format!("{own}/task/{own}/children")).exists();
        let procfs = Self { root, lists_children };
        ensure!(
            cfg!(target_os = "linux") && procfs.stat(own).is_some(),
            Unsupported,
            "the memory of other processes cannot be measured here: that needs Linux with /proc mounted"
        );
        Ok(procfs)
    }

    fn read(&self, process: u32, file: &str) -> Option<String> {
        // These files claim to be empty, so `fs::read` would start with many tiny reads.
        let mut bytes = Vec::with_capacity(4096);
        let file = File::open(self.root.join(format!("{process}/{file}"))).ok()?;
        file.take(1 << 20).read_to_end(&mut bytes).ok()?;
        Some(
            String::from_utf8(bytes)
                .unwrap_or_else(|e| String::from_utf8_lossy(e.as_bytes()).into()),
        )
    }

    pub(crate) fn stat(&self, process: u32) -> Option<Stat> {
        const FORKED_WITHOUT_EXEC: u64 = 0x40;
        let text = self.read(process, "stat")?;
        // A name may hold spaces and brackets.
        let (name, rest) = text.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<&str> = rest.splitn(32, ' ').collect();
        // The fields are numbered as in proc(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let threads = field(20)?;
        Some(Stat {
            name: name.into(),
            parent: field(4)? as u32,
            group: field(5).unwrap_or(0) as u32,
            threads,
            start_tick: field(22)?,
            has_ended: matches!(fields[0], "Z" | "X") && threads <= 1,
            is_fork: field(9)? & FORKED_WITHOUT_EXEC != 0,
            stack_start: field(28).unwrap_or(0),
            faults: field(10).unwrap_or(0).saturating_add(field(12).unwrap_or(0)),
            ignored_signals: field(33)?,
        })
    }

    /// The process that a thread belongs to.
    pub(crate) fn leader(&self, thread: u32) -> Option<u32> {
        number_after(&self.read(thread, "status")?, "\nTgid:").map(|id| id as u32)
    }

    pub(crate) fn command_line(&self, process: u32) -> Option<String> {
        let text = self.read(process, "cmdline")?;
        Some(text.trim_end_matches('\0').replace('\0', " ")).filter(|line| !line.is_empty())
    }

    /// Reads a file of sizes. Once the main thread has ended, only other threads' files have them.
    fn read_sizes(&self, process: u32, file: &str) -> Option<String> {
        let read = |file: &str| self.read(process, file).filter(|text| text.contains(" kB\n"));
        read(file).or_else(|| {
            let threads = self.numbered(&format!("{process}/task"));
            threads.iter().find_map(|thread| read(&format!("task/{thread}/{file}")))
        })
    }

    /// The RSS, which counts a shared page in full. Reading it takes microseconds.
    pub(crate) fn resident(&self, process: u32) -> Option<PageBytes> {
        let text = self.read_sizes(process, "status")?;
        let bytes = |label| number_after(&text, label).map(|kib| kib << 10);
        Some(PageBytes {
            anonymous: bytes("\nRssAnon:").or_else(|| bytes("\nVmRSS:"))?
                + bytes("\nVmSwap:").unwrap_or(0),
            shared_memory: bytes("\nRssShmem:").unwrap_or(0),
            files: bytes("\nRssFile:").unwrap_or(0),
        })
    }

    /// The size of a process's shared mappings, of which those that are alike count once.
    pub(crate) fn distinct_shared_bytes(&self, process: u32) -> Option<usize> {
        let (text, mut seen) = (self.read(process, "maps")?, HashSet::new());
        let size = |line| {
            let mut fields = str::split_whitespace(line);
            let ((start, end), access) = (fields.next()?.split_once('-')?, fields.next()?);
            let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).ok());
            let (bytes, place) = (end? - start?, [(); 3].map(|()| fields.next()));
            (access.ends_with('s') && seen.insert((place, bytes))).then_some(bytes)
        };
        Some(text.lines().filter_map(size).sum())
    }

    /// The PSS, which divides a shared page among its users. The kernel visits every page for it.
    pub(crate) fn proportional(&self, process: u32, resident: PageBytes) -> Option<PageBytes> {
        let text = self.read_sizes(process, "smaps_rollup")?;
        let bytes = |label| number_after(&text, label).map(|kib| kib << 10);
        let total = bytes("\nPss:")?;
        // Before Linux 5.3 there is only the sum.
        let part = |label, resident_part: usize| {
            let fraction = resident_part as f64 / resident.total().max(1) as f64;
            bytes(label).unwrap_or((total as f64 * fraction) as usize)
        };
        // The process may have grown since `resident` was read, and the two must agree.
        let own = part("\nPss_Anon:", resident.anonymous);
        let others = bytes("\nAnonymous:").unwrap_or(resident.anonymous).saturating_sub(own);
        // The roll-up's own sum of swapped pages would take in shared memory.
        let swapped = |own| {
            let kib = number_after(&self.read_sizes(process, "status")?, "\nVmSwap:")?;
            Some((kib << 10).saturating_sub(own))
        };
        let others =
            others + bytes("\nSwapPss:").filter(|&own| own > 0).and_then(swapped).unwrap_or(0);
        Some(PageBytes {
            anonymous: resident.anonymous.saturating_sub(others),
            shared_memory: part("\nPss_Shmem:", resident.shared_memory).min(resident.shared_memory),
            files: part("\nPss_File:", resident.files),
        })
    }

    pub(crate) fn children(&self, process: u32, threads: u64) -> Vec<u32> {
        if !self.lists_children {
            let is_child = |&other: &u32| self.stat(other).is_some_and(|it| it.parent == process);
            return self.numbered("").into_iter().filter(is_child).collect();
        }
        let threads =
            if threads == 1 { vec![process] } else { self.numbered(&format!("{process}/task")) };
        let read = |thread| self.read(process, &format!("task/{thread}/children"));
        let lists: String = threads.into_iter().filter_map(read).collect();
        lists.split_whitespace().filter_map(|id| id.parse().ok()).collect()
    }

    fn numbered(&self, folder: &str) -> Vec<u32> {
        let entries = fs::read_dir(self.root.join(folder)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }
}

fn number_after(text: &str, label: &str) -> Option<usize> {
    text.split_once(label)?.1.split_ascii_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_proc_it_says_what_it_needs() {
        let empty = tempfile::tempdir().unwrap();
        let refusal = Procfs::at(empty.path().into()).err().unwrap();
        assert!(refusal.to_string().contains("needs Linux with /proc"), "{refusal}");
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn an_old_kernel_an_awkward_name_and_swap_are_read() {
        let (root, own) = (tempfile::tempdir().unwrap(), std::process::id());
        let write = |process: u32, file: &str, text: &str| {
            fs::create_dir_all(root.path().join(process.to_string())).unwrap();
            fs::write(root.path().join(format!("{process}/{file}")), text).unwrap();
        };
        let stat = |name: &str, parent: u32| {
            format!(
                "0 ({name}) S {parent} 9 9 0 -1 64 {}1 0 77 {}2 0\n",
                "0 ".repeat(10),
                "0 ".repeat(10)
            )
        };
        let child = own + 1;
        write(own, "stat", &stat("own", 0));
        write(child, "stat", &stat("a) Z 1 (b", own));
        write(child, "smaps_rollup", "[rollup]\nRss: 400 kB\nPss: 200 kB\n");
        let procfs = Procfs::at(root.path().into()).unwrap();
        assert_eq!(procfs.children(own, 1), [child]);
        let stat = procfs.stat(child).unwrap();
        assert_eq!((&*stat.name, stat.start_tick, stat.has_ended), ("a) Z 1 (b", 77, false));
        assert!(stat.is_fork && stat.ignores(libc::SIGINT) && !stat.ignores(libc::SIGTERM));
        let resident = PageBytes { anonymous: 300 << 10, shared_memory: 0, files: 100 << 10 };
        assert_eq!(procfs.proportional(child, resident).unwrap().held(), 150 << 10);

        // Half of what it has in memory is shared with one other, and all that it has in swap.
        write(child, "status", "\nRssAnon: 400 kB\nVmSwap: 1000 kB\n");
        let rollup = "\nPss: 300 kB\nPss_Anon: 300 kB\nAnonymous: 400 kB\nSwapPss: 500 kB\n";
        write(child, "smaps_rollup", rollup);
        let resident = procfs.resident(child).unwrap();
        assert_eq!(resident.held(), 1400 << 10);
        assert_eq!(procfs.proportional(child, resident).unwrap().held(), 800 << 10);
    }
}
