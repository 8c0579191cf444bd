//! A checkpoint's files, seen through one bounded window.
//!
//! They are read and never mapped: trainers rewrite files in place, and touching a mapping whose
//! file has shrunk kills the process.

use crate::checkpoint::store::{self, Blob};
use crate::error::{ErrorKind, Result, ensure, error};
use std::ops::Range;
use std::path::Path;

/// Small reads fetch this much, so that a small file takes one system call.
pub(super) const READ_AHEAD: usize = 32 << 10;

pub(super) struct Files<'a> {
    /// The first is the one that was named, and any others are its shards.
    pub(super) blobs: Vec<Box<dyn Blob>>,
    window: &'a mut [u8],
    /// The file, and the part of it, that is in the window.
    held: (usize, Range<u64>),
}

impl<'a> Files<'a> {
    pub(super) fn new(first: Box<dyn Blob>, window: &'a mut [u8]) -> Self {
        Self { blobs: vec![first], window, held: (0, 0..0) }
    }

    /// Opens a file that the first one refers to, and gives its number.
    pub(super) fn add_shard(&mut self, path: &Path) -> Result<usize> {
        let name = path.file_name().unwrap_or_default().display();
        match store::of(path)?.open(path) {
            Ok(Some(blob)) => self.blobs.push(blob),
            Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(cause),
            _ => {
                return Err(error!(
                    Incomplete,
                    "its shard `{name}` is missing: gone, or still to come"
                ));
            }
        }
        Ok(self.blobs.len() - 1)
    }

    pub(super) fn length(&self, file: usize) -> u64 {
        self.blobs[file].fingerprint().length
    }

    pub(super) fn window(&self) -> usize {
        self.window.len()
    }

    /// The window, to put other bytes in.
    pub(super) fn spare(&mut self) -> &mut [u8] {
        self.held.1 = 0..0;
        self.window
    }

    /// At most a window of bytes.
    pub(super) fn fetch(&mut self, file: usize, start: u64, length: usize) -> Result<&[u8]> {
        let end = self.end(file, start, length)?;
        if file != self.held.0 || start < self.held.1.start || end > self.held.1.end {
            let wanted = (length.max(READ_AHEAD) as u64).min(self.length(file) - start);
            self.turn_to(file);
            self.blobs[file].read_at(&mut self.window[..wanted as usize], start)?;
            self.held.1 = start..start + wanted;
        }
        Ok(&self.window[(start - self.held.1.start) as usize..][..length])
    }

    pub(super) fn read_into(&mut self, file: usize, start: u64, to: &mut [u8]) -> Result<()> {
        if to.len() <= READ_AHEAD {
            to.copy_from_slice(self.fetch(file, start, to.len())?);
            return Ok(());
        }
        self.end(file, start, to.len())?;
        self.turn_to(file);
        self.blobs[file].read_at(to, start)
    }

    /// For an index or a header, whose length the caller has bounded.
    pub(super) fn read_vec(&mut self, file: usize, start: u64, length: usize) -> Result<Vec<u8>> {
        self.end(file, start, length)?;
        let mut bytes = vec![0; length];
        self.read_into(file, start, &mut bytes).map(|()| bytes)
    }

    fn turn_to(&mut self, file: usize) {
        if file != self.held.0 {
            self.blobs[self.held.0].set_aside();
        }
        self.held = (file, 0..0);
    }

    fn end(&self, file: usize, start: u64, length: usize) -> Result<u64> {
        let end = start.saturating_add(length as u64);
        ensure!(end <= self.length(file), Corrupt, "it refers to bytes beyond its end");
        Ok(end)
    }
}
