//! Writing an object in bounded parts. It appears only once the last has arrived.

use super::client::{ObjectAddress, PendingRequest};
use crate::error::Result;
use object_store::{
    Attribute, Attributes, GetOptions, MultipartUpload, ObjectStore, ObjectStoreExt,
};
use std::borrow::Cow;
use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::time::SystemTime;

/// S3 takes 10,000 parts, which makes 156 GiB. Some stores need them all of one size.
const PART_BYTES: usize = 16 << 20;
const MAX_IN_FLIGHT: usize = 2;
const TOKEN: Attribute = Attribute::Metadata(Cow::Borrowed("steadygraph-upload"));

pub(super) struct Upload {
    address: ObjectAddress,
    part: Vec<u8>,
    /// The multipart upload, which is started only if there is more than one part.
    parts: Option<Box<dyn MultipartUpload>>,
    in_flight: VecDeque<PendingRequest<()>>,
    /// Tells the object that these parts make from any other under the same key.
    token: String,
}

impl Upload {
    pub(super) fn new(address: ObjectAddress) -> Self {
        let token =
            RandomState::new().hash_one((std::process::id(), SystemTime::now())).to_string();
        Self { address, part: Vec::new(), parts: None, in_flight: VecDeque::new(), token }
    }

    fn send_part(&mut self) -> Result<()> {
        let parts = match &mut self.parts {
            Some(parts) => parts,
            none => {
                let options = Attributes::from_iter([(TOKEN, self.token.clone())]).into();
                none.insert(self.address.call(|to| async move {
                    to.bucket.put_multipart_opts(&to.key, options).await
                })?)
            }
        };
        let request = parts.put_part(std::mem::take(&mut self.part).into());
        self.in_flight.push_back(self.address.start(request));
        let excess = self.in_flight.len().saturating_sub(MAX_IN_FLIGHT - 1);
        self.in_flight.drain(..excess).try_for_each(PendingRequest::wait)
    }

    pub(super) fn finish(mut self) -> Result<()> {
        if self.parts.is_none() {
            let whole = std::mem::take(&mut self.part).into();
            return self
                .address
                .call(|to| async move { to.bucket.put(&to.key, whole).await.map(drop) });
        }
        self.send_part()?;
        self.in_flight.drain(..).try_for_each(PendingRequest::wait)?;
        let Some(mut parts) = self.parts.take() else { return Ok(()) };
        let token = self.token.clone();
        self.address.call(|to| async move {
            match parts.complete().await {
                Ok(_) => Ok(()),
                // Some stores forget an upload once a try, whose answer was lost, has completed it.
                Err(object_store::Error::NotFound { .. }) if has_token(&to, &token).await => Ok(()),
                Err(cause) => {
                    parts.abort().await.ok();
                    // A lost upload is a failure to write, and no missing object.
                    Err(object_store::Error::Generic { store: "S3", source: cause.into() })
                }
            }
        })
    }
}

async fn has_token(address: &ObjectAddress, token: &str) -> bool {
    let options = GetOptions { head: true, ..GetOptions::default() };
    let object = address.bucket.get_opts(&address.key, options).await;
    object.is_ok_and(|object| object.attributes.get(&TOKEN).is_some_and(|its| **its == *token))
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.part.len() == PART_BYTES {
            self.send_part().map_err(|cause| io::Error::other(cause.to_string()))?;
            self.part.reserve_exact(PART_BYTES);
        }
        let taken = bytes.len().min(PART_BYTES - self.part.len());
        self.part.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Upload {
    /// The store keeps, and charges for, the parts of an upload that is neither ended nor aborted.
    fn drop(&mut self) {
        self.in_flight.drain(..).for_each(|part| drop(part.wait()));
        if let Some(mut parts) = self.parts.take() {
            self.address.call(|_| async move { parts.abort().await }).ok();
        }
    }
}
