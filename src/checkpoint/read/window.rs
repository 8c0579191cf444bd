//! A checkpoint's files, seen through one bounded window.
//!
//! They are read and never mapped: trainers rewrite files in place, and touching a mapping whose
//! file has shrunk kills the process.

use crate::checkpoint::store::memory::MemoryBlob;
use crate::checkpoint::store::{self, Blob, Fingerprint, SharedBlob};
use crate::error::{ErrorKind, Result, ensure, error};
use smallvec::SmallVec;
use std::ops::Range;
use std::path::{Path, PathBuf};

/// Small reads fetch this much, so that a small file takes one system call.
pub(super) const READ_AHEAD: usize = 32 << 10;
pub(super) const CHANGED: &str = "it changed while it was read; try again";
/// Further shards are open only while they are read, since a process may have few descriptors.
const MOST_OPEN: usize = 32;

pub(super) struct Files<'a> {
    /// The first is the one that was named, and any others are its shards.
    blobs: SmallVec<[Box<dyn Blob + 'a>; 1]>,
    paths: SmallVec<[PathBuf; 1]>,
    window: &'a mut [u8],
    /// The file, and the part of it, that is in the window.
    held: (usize, Range<u64>),
    /// The checkpoint was given as bytes, so it has no writer and no folder.
    pub(super) is_in_memory: bool,
}

impl<'a> Files<'a> {
    pub(super) fn new(path: PathBuf, first: Box<dyn Blob + 'a>, window: &'a mut [u8]) -> Self {
        let (blobs, paths) = ([first].into(), [path].into());
        Self { blobs, paths, window, held: (0, 0..0), is_in_memory: false }
    }

    pub(super) fn of_bytes(bytes: &'a [u8], window: &'a mut [u8]) -> Self {
        let blob = Box::new(MemoryBlob::new(bytes.into(), None));
        Self { is_in_memory: true, ..Self::new("the checkpoint's bytes".into(), blob, window) }
    }

    /// Refuses a checkpoint of several files, if only one has been given as bytes.
    pub(super) fn check_has_folder(&self, what: &str) -> Result<()> {
        ensure!(
            !self.is_in_memory,
            Unsupported,
            "it is {what}, which needs other files beside it; restore it from its path"
        );
        Ok(())
    }

    /// Forgets the shards and all that has been read.
    pub(super) fn start_again(&mut self) {
        self.held = (0, 0..0);
        self.blobs.truncate(1);
        self.paths.truncate(1);
    }

    /// Opens a file that the first one refers to, such as a shard, and gives its number.
    pub(super) fn add_part(&mut self, path: &Path, what: &str) -> Result<usize> {
        let name = path.file_name().unwrap_or_default().display();
        match store::of(path)?.open(path) {
            Ok(Some(blob)) => Ok(self.add(path.into(), blob)),
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(cause),
            _ => Err(error!(Incomplete, "its {what} `{name}` is missing: gone, or still to come")),
        }
    }

    /// Adds bytes that were decoded from a file as a further one, and gives its number.
    #[cfg(any(feature = "formats", feature = "onnx"))]
    pub(super) fn add_decoded(&mut self, origin: usize, bytes: Vec<u8>) -> usize {
        let blob = MemoryBlob::new(bytes.into(), Some(self.fingerprint(origin)));
        self.add(self.path(origin).into(), Box::new(blob))
    }

    pub(super) fn add(&mut self, path: PathBuf, blob: Box<dyn Blob>) -> usize {
        self.paths.push(path);
        self.blobs.push(blob);
        self.turn_to(self.blobs.len() - 1);
        self.blobs.len() - 1
    }

    pub(super) fn count(&self) -> usize {
        self.blobs.len()
    }

    pub(super) fn path(&self, file: usize) -> &Path {
        &self.paths[file]
    }

    /// How a message about the checkpoint refers to one of its files.
    pub(super) fn describe(&self, file: usize) -> String {
        let name = self.paths[file].file_name().unwrap_or_default().display();
        if file == 0 { "it".into() } else { format!("its shard `{name}`") }
    }

    pub(super) fn fingerprint(&self, file: usize) -> Fingerprint {
        self.blobs[file].fingerprint()
    }

    pub(super) fn fingerprints(&self) -> impl Iterator<Item = Fingerprint> {
        self.blobs.iter().map(|blob| blob.fingerprint())
    }

    /// One of the files, to ask about its writers.
    pub(super) fn blob(&mut self, file: usize) -> &mut dyn Blob {
        if file != self.held.0 {
            self.turn_to(file);
        }
        &mut *self.blobs[file]
    }

    /// Fails if what has been read may be parts of several states of a file.
    pub(super) fn check_unchanged(&self) -> Result<()> {
        ensure!(self.blobs.iter().all(|blob| blob.is_unchanged()), Incomplete, "{CHANGED}");
        Ok(())
    }

    /// Fails unless each path still leads to its file, so that all were there at one moment.
    pub(super) fn check_in_place(&self) -> Result<()> {
        for (path, then) in self.paths.iter().zip(self.fingerprints()) {
            let now = match store::of(path)?.open(path) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => None,
                other => other?.map(|blob| blob.fingerprint()),
            };
            ensure!(now == Some(then), Incomplete, "{CHANGED}");
        }
        Ok(())
    }

    pub(super) fn length(&self, file: usize) -> u64 {
        self.blobs[file].fingerprint().length
    }

    pub(super) fn window(&self) -> usize {
        self.window.len()
    }

    /// Lends the window as scratch space.
    pub(super) fn spare(&mut self) -> &mut [u8] {
        self.held.1 = 0..0;
        self.window
    }

    /// Reads at most a window of bytes.
    pub(super) fn fetch(&mut self, file: usize, start: u64, length: usize) -> Result<&[u8]> {
        let end = end_within(self.length(file), start, length)?;
        if file != self.held.0 || start < self.held.1.start || end > self.held.1.end {
            let wanted = (length.max(READ_AHEAD) as u64).min(self.length(file) - start);
            self.turn_to(file);
            self.blobs[file].read_at(&mut self.window[..wanted as usize], start)?;
            self.held.1 = start..start + wanted;
        }
        Ok(&self.window[(start - self.held.1.start) as usize..][..length])
    }

    /// As [`fetch`](Self::fetch), for bytes that the caller then changes.
    pub(super) fn fetch_to_change(
        &mut self,
        file: usize,
        start: u64,
        length: usize,
    ) -> Result<&mut [u8]> {
        end_within(self.length(file), start, length)?;
        self.turn_to(file);
        self.blobs[file].read_at(&mut self.window[..length], start)?;
        Ok(&mut self.window[..length])
    }

    pub(super) fn read_into(&mut self, file: usize, start: u64, to: &mut [u8]) -> Result<()> {
        if to.len() <= READ_AHEAD {
            to.copy_from_slice(self.fetch(file, start, to.len())?);
            return Ok(());
        }
        end_within(self.length(file), start, to.len())?;
        self.turn_to(file);
        self.blobs[file].read_at(to, start)
    }

    /// Reads an index or a header, whose length the caller has bounded.
    pub(super) fn read_vec(&mut self, file: usize, start: u64, length: usize) -> Result<Vec<u8>> {
        end_within(self.length(file), start, length)?;
        let mut bytes = vec![0; length];
        self.read_into(file, start, &mut bytes).map(|()| bytes)
    }

    /// Whether many threads can read this file at once.
    pub(super) fn can_share(&self, file: usize) -> bool {
        file < MOST_OPEN && self.blobs[file].shared().is_some()
    }

    pub(super) fn share(&self) -> SharedFiles<'_> {
        let blobs = self.blobs.iter().take(MOST_OPEN);
        let blobs = blobs.map(|blob| Some((blob.shared()?, blob.fingerprint().length))).collect();
        SharedFiles { blobs, window: self.window, held: self.held.clone() }
    }

    fn turn_to(&mut self, file: usize) {
        if file != self.held.0 {
            self.blobs[self.held.0].drop_buffers();
            if self.held.0 >= MOST_OPEN {
                self.blobs[self.held.0].close();
            }
        }
        self.held = (file, 0..0);
    }
}

type BlobWithLength<'a> = (&'a dyn SharedBlob, u64);

/// The files that many threads can read at once, and what the window has of them.
pub(super) struct SharedFiles<'a> {
    blobs: SmallVec<[Option<BlobWithLength<'a>>; 2]>,
    window: &'a [u8],
    held: (usize, Range<u64>),
}

impl SharedFiles<'_> {
    pub(super) fn has(&self, file: usize) -> bool {
        self.blobs.get(file).is_some_and(Option::is_some)
    }

    /// Fills `to`, or lends as many bytes from the window.
    pub(super) fn read<'a>(
        &'a self,
        file: usize,
        start: u64,
        to: &'a mut [u8],
    ) -> Result<&'a [u8]> {
        let end = start.saturating_add(to.len() as u64);
        if file == self.held.0 && start >= self.held.1.start && end <= self.held.1.end {
            return Ok(&self.window[(start - self.held.1.start) as usize..][..to.len()]);
        }
        self.read_into(file, start, to).map(|()| &*to)
    }

    pub(super) fn read_into(&self, file: usize, start: u64, to: &mut [u8]) -> Result<()> {
        let (blob, length) = self.blobs[file].expect("the file is shared");
        end_within(length, start, to.len())?;
        blob.read_at(to, start)
    }
}

fn end_within(file_length: u64, start: u64, length: usize) -> Result<u64> {
    let end = start.saturating_add(length as u64);
    ensure!(end <= file_length, Corrupt, "it refers to bytes beyond its end");
    Ok(end)
}
