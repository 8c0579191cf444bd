//! Reading an object in bounded blocks, all of one version of it.

use super::client::{ObjectAddress, PendingRequest};
use super::fingerprint;
use crate::checkpoint::store::{Blob, Fingerprint};
use crate::error::{Result, ensure};
use bytes::Bytes;
use object_store::{GetOptions, ObjectMeta, ObjectStore};
use std::collections::VecDeque;
use std::ops::Range;

/// The first block after a seek is small, since a header or an index may be all that is wanted.
const SMALLEST_BLOCK: u64 = 256 << 10;
pub(super) const LARGEST_BLOCK: u64 = 4 << 20;
/// The most requests in flight, once blocks have their full size.
const MAX_READ_AHEAD: usize = 3;

pub(super) struct Download {
    address: ObjectAddress,
    meta: ObjectMeta,
    /// The offset of `block` in the object.
    start: u64,
    block: Bytes,
    /// The requests for the blocks after `block`.
    ahead: VecDeque<(Range<u64>, PendingRequest<Bytes>)>,
}

impl Download {
    pub(super) fn new(address: ObjectAddress, meta: ObjectMeta) -> Self {
        Self { address, meta, start: 0, block: Bytes::new(), ahead: VecDeque::new() }
    }

    fn request(&mut self, start: u64, length: u64) {
        let range = start..self.meta.size.min(start + length);
        let if_match = self.meta.e_tag.clone();
        let options =
            GetOptions { if_match, range: Some(range.clone().into()), ..GetOptions::default() };
        let ObjectAddress { bucket, key, .. } = self.address.clone();
        let request = async move { bucket.get_opts(&key, options).await?.bytes().await };
        self.ahead.push_back((range, self.address.start(request)));
    }

    fn load(&mut self, position: u64) -> Result<()> {
        let length = self.block.len() as u64;
        let is_sequential = (self.start..self.start + 2 * length).contains(&position);
        let length =
            if is_sequential { 2 * length } else { 0 }.clamp(SMALLEST_BLOCK, LARGEST_BLOCK);
        self.block = Bytes::new();
        while self.ahead.front().is_some_and(|(range, _)| !range.contains(&position)) {
            self.ahead.pop_front();
        }
        let mut next = self.ahead.back().map_or(position, |(range, _)| range.end);
        let wanted = if length == LARGEST_BLOCK { MAX_READ_AHEAD } else { 1 };
        while self.ahead.len() < wanted && next < self.meta.size {
            self.request(next, length);
            next += length;
        }
        if let Some((range, pending)) = self.ahead.pop_front() {
            (self.start, self.block) = (range.start, pending.wait()?);
        }
        ensure!(self.holds(position), Incomplete, "it changed while it was read; try again");
        Ok(())
    }

    fn holds(&self, position: u64) -> bool {
        (self.start..self.start + self.block.len() as u64).contains(&position)
    }
}

impl Blob for Download {
    fn fingerprint(&self) -> Fingerprint {
        fingerprint(&self.meta)
    }

    fn read_at(&mut self, mut to: &mut [u8], mut start: u64) -> Result<()> {
        while !to.is_empty() {
            if !self.holds(start) {
                self.load(start)?;
            }
            let held = &self.block[(start - self.start) as usize..];
            let (part, rest) = to.split_at_mut(held.len().min(to.len()));
            part.copy_from_slice(&held[..part.len()]);
            (start, to) = (start + part.len() as u64, rest);
        }
        Ok(())
    }

    fn drop_buffers(&mut self) {
        self.block = Bytes::new();
        self.ahead.clear();
    }

    /// Each request names the version by its ETag, so a changed object fails the read instead.
    fn is_unchanged(&self) -> bool {
        true
    }
}
