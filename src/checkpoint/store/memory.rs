//! Bytes in memory, read as a file is.

use super::{Blob, Fingerprint, SharedBlob};
use crate::error::Result;
use std::borrow::Cow;

/// Its callers keep their reads within the fingerprint's length.
pub(crate) struct MemoryBlob<'a> {
    bytes: Cow<'a, [u8]>,
    fingerprint: Fingerprint,
}

impl<'a> MemoryBlob<'a> {
    /// `origin` is the file that the bytes were made from, if any.
    pub(crate) fn new(bytes: Cow<'a, [u8]>, origin: Option<Fingerprint>) -> Self {
        let origin = origin.unwrap_or_else(|| Fingerprint::new((), 0, std::time::UNIX_EPOCH));
        Self { fingerprint: Fingerprint { length: bytes.len() as u64, ..origin }, bytes }
    }
}

impl Blob for MemoryBlob<'_> {
    fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    fn read_at(&mut self, to: &mut [u8], start: u64) -> Result<()> {
        SharedBlob::read_at(self, to, start)
    }

    fn shared(&self) -> Option<&dyn SharedBlob> {
        Some(self)
    }

    fn is_unchanged(&self) -> bool {
        true
    }
}

impl SharedBlob for MemoryBlob<'_> {
    fn read_at(&self, to: &mut [u8], start: u64) -> Result<()> {
        to.copy_from_slice(&self.bytes[start as usize..][..to.len()]);
        Ok(())
    }
}
