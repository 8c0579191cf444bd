//! A part of a file as a stream.

use crate::checkpoint::read::contents::FileRange;
use crate::checkpoint::read::window::Files;
#[cfg(feature = "formats")]
use crate::error::Result;
use crate::error::{Error, error};
use std::io::{self, Read, Seek, SeekFrom};

/// Any failure that is not the store's is the data's.
pub(super) fn read_failure(cause: io::Error) -> Error {
    cause.downcast().unwrap_or_else(|cause| match cause.kind() {
        io::ErrorKind::OutOfMemory => error!(OutOfMemory, "no memory to unpack it"),
        _ => error!(Corrupt, "it is damaged: {cause}"),
    })
}

#[cfg(feature = "formats")]
fn ends_early() -> Error {
    error!(Incomplete, "it ends early: truncated, or being written")
}

/// A part of a file, for libraries that want a stream.
pub(super) struct Section<'a, 'b> {
    pub(super) files: &'a mut Files<'b>,
    pub(super) extent: FileRange,
    pub(super) position: u64,
}

impl<'a, 'b> Section<'a, 'b> {
    pub(super) fn new(files: &'a mut Files<'b>, extent: FileRange, length: u64) -> Self {
        Self { files, extent: FileRange { length, ..extent }, position: 0 }
    }

    pub(super) fn whole(files: &'a mut Files<'b>, file: usize) -> Self {
        let length = files.length(file);
        Self::new(files, FileRange { file, ..FileRange::default() }, length)
    }

    /// Passes over bytes without reading them, and fails if there are fewer.
    #[cfg(feature = "formats")]
    pub(super) fn pass(&mut self, count: u64) -> Result<()> {
        self.position = self.position.saturating_add(count);
        if self.position <= self.extent.length { Ok(()) } else { Err(ends_early()) }
    }

    /// Fills `to` from a file that nothing but its own contents gives a length.
    #[cfg(feature = "formats")]
    pub(super) fn fill(&mut self, to: &mut [u8]) -> Result<()> {
        let start = self.extent.start + self.position;
        self.pass(to.len() as u64)?;
        self.files.read_into(self.extent.file, start, to)
    }
}

impl Read for Section<'_, '_> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        let length = to.len().min(self.extent.length.saturating_sub(self.position) as usize);
        if length > 0 {
            let start = self.extent.start + self.position;
            self.files
                .read_into(self.extent.file, start, &mut to[..length])
                .map_err(io::Error::other)?;
            self.position += length as u64;
        }
        Ok(length)
    }
}

impl Seek for Section<'_, '_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.extent.length.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
