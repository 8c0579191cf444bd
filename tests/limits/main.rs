//! Files past a parser's limits, or with headers that lie, are refused clearly and in little memory.
//! Large honest ones load.

mod archives;
#[path = "../common/mod.rs"]
mod common;
mod craft;
mod deltas;
mod flax;
mod heap;
mod indexes;
mod models;
mod pickles;
mod tensorflow;

use std::path::{Path, PathBuf};
use steadygraph::{ErrorKind, Result, checkpoint};

const MIB: usize = 1 << 20;

struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn file(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(name);
        std::fs::write(&path, bytes).unwrap();
        path
    }

    /// The rest is zeros, which take no room on the disk.
    fn long_file(&self, name: &str, start: impl AsRef<[u8]>, length: u64) -> PathBuf {
        let path = self.file(name, start);
        std::fs::File::options().write(true).open(&path).unwrap().set_len(length).unwrap();
        path
    }
}

/// The error's kind, some of its words, and the most MiB that the heap may grow by.
type Refusal<'a> = (ErrorKind, &'a str, usize);

#[track_caller]
fn assert_within<T>(work: impl FnOnce() -> Result<T>, (kind, words, most): Refusal) {
    let (outcome, peak) = heap::with_peak(|| work().map(drop));
    common::assert_refused(outcome, kind, &[words]);
    assert!(peak <= most * MIB, "`{words}` took {} MiB", peak / MIB);
}

#[track_caller]
fn assert_unread_at(path: &Path, refusal: Refusal) {
    assert_within(|| checkpoint::read(path), refusal);
}

#[track_caller]
fn assert_unread(bytes: impl AsRef<[u8]>, refusal: Refusal) {
    assert_unread_at(&Folder::new().file("weights", bytes), refusal);
}

fn read(bytes: impl AsRef<[u8]>) -> common::Tensors {
    common::read(Folder::new().file("weights", bytes))
}

fn joined<T: AsRef<[u8]>>(count: usize, part: impl FnMut(usize) -> T) -> Vec<u8> {
    let mut bytes = Vec::new();
    (0..count).map(part).for_each(|part| bytes.extend_from_slice(part.as_ref()));
    bytes
}
