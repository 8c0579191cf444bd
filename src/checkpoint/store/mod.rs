//! Where checkpoints are kept: a file system, or S3.

mod local;
#[cfg(feature = "s3")]
mod s3;

pub(crate) use local::Claim;

use crate::error::{Error, Result, error};
use std::cell::OnceCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

pub(crate) trait Store {
    /// Gives `None` for a folder.
    fn open(&self, path: &Path) -> Result<Option<Box<dyn Blob>>>;

    /// Of a folder's entries, it gives those whose names are `wanted`.
    fn look(&self, path: &Path, wanted: &dyn Fn(&str) -> bool) -> Result<Look>;

    /// The file appears whole or not at all.
    fn replace(&self, path: &Path, fill: Fill<'_>) -> Result<()>;

    fn remove(&self, path: &Path) -> Result<()>;

    /// Makes a folder if need be, and keeps other publishers out of it where the store can.
    fn claim(&self, folder: &Path) -> Result<Claim>;
}

pub(crate) type Fill<'a> = &'a mut dyn FnMut(&mut dyn Write) -> io::Result<()>;

/// An open file.
pub(crate) trait Blob {
    /// As it was opened.
    fn fingerprint(&self) -> Fingerprint;

    fn read_at(&mut self, to: &mut [u8], start: u64) -> Result<()>;

    /// Another file is read next, so this one need hold nothing in memory.
    fn set_aside(&mut self) {}

    /// All that has been read is of the state in which it was opened.
    fn is_unchanged(&self) -> bool;
}

pub(crate) enum Look {
    File(Fingerprint),
    Folder(Vec<Entry>),
}

pub(crate) struct Entry {
    pub(crate) name: String,
    /// `None` for a folder.
    pub(crate) fingerprint: Option<Fingerprint>,
}

/// Two are equal if the file has been neither rewritten nor replaced between them.
#[derive(Clone, Copy, Debug, Eq)]
pub(crate) struct Fingerprint {
    identity: u64,
    pub(crate) length: u64,
    /// S3 gives it with another precision in a listing, so it is no part of the identity there.
    pub(crate) modified: SystemTime,
}

impl Fingerprint {
    pub(super) fn new(identity: impl Hash, length: u64, modified: SystemTime) -> Self {
        let mut hasher = DefaultHasher::new();
        (identity, length).hash(&mut hasher);
        Self { identity: hasher.finish(), length, modified }
    }

    /// A digest of several, in any order.
    pub(super) fn digest(fingerprints: impl Iterator<Item = Self>) -> u64 {
        fingerprints.fold(0, |sum, one| sum.wrapping_add(one.identity))
    }
}

impl PartialEq for Fingerprint {
    fn eq(&self, other: &Self) -> bool {
        self.identity == other.identity
    }
}

thread_local! {
    static IS_CANCELLED: OnceCell<Arc<AtomicBool>> = const { OnceCell::new() };
}

/// Once the flag is set, this thread waits for no remote store any more.
pub(crate) fn cancel_with(flag: Arc<AtomicBool>) {
    IS_CANCELLED.with(|own| _ = own.set(flag));
}

/// The part of a URL before `://`.
fn scheme(path: &Path) -> Option<&str> {
    let (scheme, _) = path.to_str()?.split_once("://")?;
    (!scheme.is_empty() && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric()))
        .then_some(scheme)
}

pub(crate) fn is_remote(path: &Path) -> bool {
    scheme(path).is_some()
}

pub(crate) fn of(path: &Path) -> Result<&'static dyn Store> {
    let shown = path.display();
    match scheme(path) {
        None => Ok(&local::Local),
        #[cfg(feature = "s3")]
        Some("s3") => Ok(&s3::S3),
        #[cfg(not(feature = "s3"))]
        Some("s3") => Err(error!(Unsupported, "{shown} needs steadygraph's feature `s3`")),
        Some(_) => Err(error!(Unsupported, "{shown} is neither a path nor an `s3://` URL")),
    }
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Also refuses a store that there is none of.
pub(crate) fn absolute(path: &Path) -> Result<PathBuf> {
    match of(path).map(|_| is_remote(path))? {
        true => Ok(path.into()),
        false => std::path::absolute(path).map_err(|cause| Error::io("find", path, &cause)),
    }
}
