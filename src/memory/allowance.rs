//! How much memory the system allows a process: the least that its cgroups or the machine leave.

use super::host::host_bytes;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

const MOST_BYTES: usize = 8 << 10;

/// A limit, and what counts against it. Page cache does not, since the kernel drops it first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Allowance {
    pub(crate) limit_bytes: usize,
    /// The sum over all processes that share the limit.
    pub(crate) used_bytes: usize,
    /// Who sets the limit, as in "the cgroup".
    pub(crate) source: &'static str,
}

impl Allowance {
    pub(crate) fn free_bytes(&self) -> usize {
        self.limit_bytes.saturating_sub(self.used_bytes)
    }
}

/// Where to read what a process is allowed. Finding that takes longer than reading it.
pub(crate) struct Limits {
    /// The folder of the process's cgroup, and then those of its ancestors.
    pub(crate) cgroups: Vec<PathBuf>,
    /// A cgroup above those has a limit, as a container's task or pod may. Only version 1 tells.
    has_hidden_limit: bool,
    meminfo: PathBuf,
}

impl Limits {
    pub(crate) fn of(process: u32) -> Self {
        Self::under(Path::new("/"), process)
    }

    fn under(root: &Path, process: u32) -> Self {
        let cgroups = cgroup_folders(root, process).unwrap_or_default();
        let has_hidden_limit = cgroups.last().and_then(|top| inherited_limit(top)).is_some();
        Self { cgroups, has_hidden_limit, meminfo: root.join("proc/meminfo") }
    }

    /// The limit with the least room. Without `/proc` it is the machine's size, with nothing used.
    pub(crate) fn tightest(&self) -> Allowance {
        let mut buffer = [0; MOST_BYTES];
        let meminfo = read(&self.meminfo, &mut buffer).unwrap_or_default();
        let limit_bytes = value(meminfo, "MemTotal:").map_or_else(host_bytes, |kib| kib << 10);
        let available = value(meminfo, "MemAvailable:").map_or(limit_bytes, |kib| kib << 10);
        let machine = Allowance {
            limit_bytes,
            used_bytes: limit_bytes.saturating_sub(available),
            source: "the machine",
        };
        self.of_cgroups()
            .into_iter()
            .chain([machine])
            .min_by_key(Allowance::free_bytes)
            .unwrap_or(machine)
    }

    /// The cgroup limit with the least room, if any cgroup has one.
    pub(crate) fn of_cgroups(&self) -> Option<Allowance> {
        let own = self.cgroups.iter().filter_map(|folder| of_cgroup(folder, own_limit(folder)?));
        // What the hidden cgroup's other children use cannot be seen.
        let top = self.cgroups.last().filter(|_| self.has_hidden_limit);
        let hidden = top.and_then(|top| of_cgroup(top, inherited_limit(top)?));
        own.chain(hidden).min_by_key(Allowance::free_bytes)
    }
}

/// In a system that has both versions, the memory controller is in the first if it is there at all.
fn cgroup_folders(root: &Path, process: u32) -> Option<Vec<PathBuf>> {
    let memberships = fs::read_to_string(root.join(format!("proc/{process}/cgroup"))).ok()?;
    let memberships =
        || memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let first = memberships().find(|(controllers, _)| has_memory(controllers));
    let (_, own) =
        first.or_else(|| memberships().find(|(controllers, _)| controllers.is_empty()))?;

    let mounts = fs::read_to_string(root.join("proc/self/mountinfo")).ok()?;
    let (top, mount) = mounts.lines().find_map(|line| {
        let (place, system) = line.split_once(" - ")?;
        let is_wanted = match system.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup", _, options] => first.is_some() && has_memory(options),
            ["cgroup2", ..] => first.is_none(),
            _ => false,
        };
        let mut fields = place.split(' ').skip(3);
        fields.next().zip(fields.next()).filter(|_| is_wanted)
    })?;
    // A container may be shown its path on the host, and have only its own part mounted.
    let below = Path::new(own).strip_prefix(top).ok().filter(|below| !below.starts_with(".."));
    let mount = root.join(mount.trim_start_matches('/'));
    Some(below.unwrap_or(Path::new("")).ancestors().map(|part| mount.join(part)).collect())
}

/// Reads a number from the file of cgroup v2 or else from that of v1.
fn number(folder: &Path, names: [&str; 2]) -> Option<usize> {
    let mut buffer = [0; 32];
    names.into_iter().find_map(|name| read(&folder.join(name), &mut buffer)?.trim().parse().ok())
}

fn own_limit(folder: &Path) -> Option<usize> {
    number(folder, ["memory.max", "memory.limit_in_bytes"]).filter(|&limit| limit < host_bytes())
}

/// The least of its own limit and those of all cgroups above it, whether or not they are mounted.
fn inherited_limit(folder: &Path) -> Option<usize> {
    let mut buffer = [0; MOST_BYTES];
    value(read(&folder.join("memory.stat"), &mut buffer)?, "hierarchical_memory_limit")
        .filter(|&limit| limit < host_bytes())
}

fn of_cgroup(folder: &Path, limit_bytes: usize) -> Option<Allowance> {
    let mut buffer = [0; MOST_BYTES];
    let charged = number(folder, ["memory.current", "memory.usage_in_bytes"])?;
    let stat = read(&folder.join("memory.stat"), &mut buffer)?;
    // Shared memory is page cache too, but cannot be dropped, and is on neither list of files.
    let droppable = ["active_file", "inactive_file", "slab_reclaimable"].into_iter();
    let droppable =
        droppable.filter_map(|name| value(stat, &format!("total_{name}")).or(value(stat, name)));
    Some(Allowance {
        limit_bytes,
        used_bytes: charged.saturating_sub(droppable.sum()),
        source: "the cgroup",
    })
}

/// The start of one of the kernel's files. Read into strings that grow, at each growth of a block,
/// they would fragment the heap.
pub(super) fn read<'a>(path: &Path, buffer: &'a mut [u8]) -> Option<&'a str> {
    let length = File::open(path).ok()?.read(buffer).ok()?;
    str::from_utf8(&buffer[..length]).ok()
}

/// The number after a label, in a text of such lines.
pub(crate) fn value(text: &str, label: &str) -> Option<usize> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|word| *word == label).and(words.next())?.parse().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;
    const MEMINFO: (&str, &str) =
        ("proc/meminfo", "MemTotal: 8388608 kB\nMemFree: 1024 kB\nMemAvailable: 6291456 kB\n");

    fn tightest(files: &[(&str, &str)]) -> (usize, usize, &'static str) {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        }
        let Allowance { limit_bytes, used_bytes, source } =
            Limits::under(root.path(), 7).tightest();
        (limit_bytes / MIB, used_bytes / MIB, source)
    }

    #[test]
    fn version_2_takes_the_tightest_ancestor_without_its_page_cache() {
        let files = [
            MEMINFO,
            ("proc/7/cgroup", "0::/pod/job\n"),
            (
                "proc/self/mountinfo",
                "1 0 0:1 / / rw - ext4 /dev/a rw\n2 1 0:2 / /cg rw shared:4 - cgroup2 cgroup2 rw\n",
            ),
            ("cg/pod/job/memory.max", "max\n"),
            ("cg/pod/memory.max", "536870912\n"),
            ("cg/pod/memory.current", "524288000\n"),
            (
                "cg/pod/memory.stat",
                "file 419430400\nshmem 104857600\ninactive_file 209715200\nactive_file 104857600\n",
            ),
        ];
        assert_eq!(tightest(&files), (512, 200, "the cgroup"));
        assert_eq!(tightest(&files[..4]), (8192, 2048, "the machine"));
    }

    #[test]
    fn version_1_is_found_in_a_container_and_beside_version_2_with_the_limits_above_it() {
        const NONE: &str = "9223372036854771712\n";
        let files = |limit, inherited| {
            let stat = format!(
                "inactive_file 0\nhierarchical_memory_limit {inherited}total_inactive_file 209715200\n"
            );
            tightest(&[
                MEMINFO,
                ("proc/7/cgroup", "4:cpu,memory:/docker/abc\n0::/\n"),
                (
                    "proc/self/mountinfo",
                    "2 1 0:2 / /u rw - cgroup2 cgroup2 rw\n3 1 0:3 /docker/abc /m ro - cgroup cgroup rw,cpu,memory\n",
                ),
                ("m/memory.limit_in_bytes", limit),
                ("m/memory.usage_in_bytes", "314572800\n"),
                ("m/memory.stat", &stat),
            ])
        };
        assert_eq!(files("1073741824\n", "1073741824\n"), (1024, 100, "the cgroup"));
        assert_eq!(files(NONE, NONE), (8192, 2048, "the machine"));
        for own in [NONE, "1073741824\n"] {
            assert_eq!(files(own, "536870912\n"), (512, 100, "the cgroup"));
        }
    }

    #[test]
    fn without_proc_the_limit_is_the_machine() {
        assert_eq!(tightest(&[]), (host_bytes() / MIB, 0, "the machine"));
    }
}
