//! The sum over a made-up `/proc`, at the moments that real processes pass through too quickly.

use super::*;
use std::fs;

const MIB: usize = 1 << 20;
/// No real process has an id this high.
const ROOT: u32 = 1 << 23;

#[derive(Clone, Copy)]
struct FakeProcess {
    /// Both count from [`ROOT`].
    id: u32,
    parent: u32,
    is_fork: bool,
    stack_start: u64,
    faults: usize,
    /// In MiB. A process that is ending has none.
    anonymous: usize,
    files: usize,
}

const FIRST: FakeProcess = FakeProcess {
    id: 0,
    parent: 99,
    is_fork: false,
    stack_start: 7,
    faults: 1 << 20,
    anonymous: 400,
    files: 9,
};

fn fork(id: u32, parent: u32) -> FakeProcess {
    FakeProcess { id, parent, is_fork: true, faults: 100, files: 2, ..FIRST }
}

struct FakeProcfs {
    folder: tempfile::TempDir,
    tree: ProcessTree,
}

impl FakeProcfs {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let own = FakeProcess { id: std::process::id().wrapping_sub(ROOT), ..FIRST };
        write(folder.path(), own, None);
        Self { tree: ProcessTree::new(Procfs::at(folder.path().into()).unwrap()), folder }
    }

    /// Leaves only these processes, each with its proportional size.
    fn show(&self, processes: &[(FakeProcess, Option<usize>)]) -> Vec<u32> {
        for id in ROOT..ROOT + 20 {
            fs::remove_dir_all(self.folder.path().join(id.to_string())).ok();
        }
        processes.iter().for_each(|&(process, pss)| write(self.folder.path(), process, pss));
        processes.iter().map(|(process, _)| ROOT + process.id).collect()
    }

    /// The MiB that are held, at a sample without a reading.
    fn carry(&mut self, processes: &[FakeProcess]) -> usize {
        let roots = self.show(&Vec::from_iter(processes.iter().map(|&process| (process, None))));
        self.tree.extrapolate_pss(&roots);
        self.tree.restore_lost_pss();
        self.tree.held_bytes() / MIB
    }

    /// The same after a reading, by which time the processes have become these.
    fn read(&mut self, processes: &[(FakeProcess, usize)]) -> usize {
        let roots = self.show(&Vec::from_iter(processes.iter().map(|&(it, own)| (it, Some(own)))));
        self.tree.read_pss(&roots);
        self.tree.restore_lost_pss();
        self.tree.held_bytes() / MIB
    }
}

fn write(folder: &std::path::Path, process: FakeProcess, pss: Option<usize>) {
    let FakeProcess { id, parent, is_fork, stack_start, faults, anonymous, files } = process;
    let folder = folder.join(ROOT.wrapping_add(id).to_string());
    fs::create_dir_all(&folder).unwrap();
    let mut fields = [0; 34];
    (fields[4], fields[9]) = (u64::from(ROOT + parent), 0x40 * u64::from(is_fork));
    (fields[10], fields[20], fields[22], fields[28]) = (faults as u64, 1, id.into(), stack_start);
    let fields = Vec::from_iter(fields[4..].iter().map(u64::to_string)).join(" ");
    fs::write(folder.join("stat"), format!("0 (job) S {fields} 0\n")).unwrap();
    let [anonymous, files] = [anonymous << 10, files << 10];
    if anonymous > 0 {
        let status = format!("\nRssAnon: {anonymous} kB\nRssFile: {files} kB\n");
        fs::write(folder.join("status"), status).unwrap();
    }
    if let Some(own) = pss.map(|pss| pss << 10) {
        let rollup = format!("\nPss: {own} kB\nPss_Anon: {own} kB\nAnonymous: {anonymous} kB\n");
        fs::write(folder.join("smaps_rollup"), rollup).unwrap();
    }
}

#[test]
fn a_fork_adds_nothing_whatever_has_become_of_its_parent() {
    let ending = FakeProcess { anonymous: 0, ..fork(1, 0) };
    let other_program = FakeProcess { is_fork: false, stack_start: 8, anonymous: 0, ..fork(1, 0) };
    let shrunk = FakeProcess { anonymous: 1, ..fork(1, 0) };
    let adopter = FakeProcess { anonymous: 1, ..other_program };
    for parent in [ending, FakeProcess { stack_start: 0, ..ending }, other_program, shrunk, adopter]
    {
        let mut machine = FakeProcfs::new();
        assert_eq!(machine.carry(&[FIRST]), 400);
        let held = machine.carry(&[FIRST, parent, fork(2, 1), fork(3, 1), fork(4, 19)]);
        assert!((400..=412).contains(&held), "{held}");
    }
}

#[test]
fn what_a_fork_takes_for_itself_is_added() {
    let mut machine = FakeProcfs::new();
    let worker = |id, anonymous| FakeProcess { anonymous, faults: 1 << 20, ..fork(id, 0) };
    assert_eq!(machine.carry(&[FIRST, worker(1, 450), worker(2, 430)]), 480);
    assert_eq!(machine.carry(&[FIRST, worker(1, 500), worker(2, 410)]), 510);
    assert_eq!(machine.carry(&[FIRST, worker(2, 410)]), 410);
}

#[test]
fn shared_pages_stay_counted_when_their_sharers_leave() {
    let (mut machine, all) = (FakeProcfs::new(), [FIRST, fork(1, 0), fork(2, 0), fork(3, 0)]);
    let unrelated = FakeProcess { id: 9, stack_start: 8, anonymous: 500, ..FIRST };
    assert_eq!(machine.carry(&all), 400);
    assert_eq!(machine.read(&all.map(|process| (process, 100))), 400);
    assert_eq!(machine.carry(&[FIRST, fork(1, 0), unrelated]), 900);
    assert_eq!(machine.carry(&[FakeProcess { anonymous: 1, ..FIRST }, fork(1, 0)]), 400);
    assert_eq!(machine.carry(&[fork(1, 0)]), 400);
}

#[test]
fn a_reading_finds_copied_pages_unless_sharers_leave_meanwhile() {
    let started = FakeProcess { is_fork: false, stack_start: 8, anonymous: 1, ..fork(1, 0) };
    for (child, pss, held) in [(fork(1, 0), 400, 800), (started, 1, 400)] {
        let mut machine = FakeProcfs::new();
        machine.carry(&[FIRST, fork(1, 0)]);
        assert_eq!(machine.read(&[(FIRST, 400), (child, pss)]), held);
    }
}

#[test]
fn a_child_that_borrows_its_parents_memory_adds_nothing() {
    let (mut machine, borrower) =
        (FakeProcfs::new(), FakeProcess { faults: 2, files: 9, ..fork(1, 0) });
    assert_eq!(machine.carry(&[FIRST, borrower]), 400);
    assert_eq!(machine.read(&[(FIRST, 400), (borrower, 400)]), 400);
}
