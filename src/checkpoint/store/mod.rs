//! Where checkpoints are kept: a file system, or S3.

mod local;
#[cfg(feature = "s3")]
mod s3;
pub(crate) mod timeline;

use crate::error::{Error, ErrorKind, Result, error};
use crate::files::{FileLock, Writers};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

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

/// Holds a folder's lock, where the store has one.
#[derive(Default)]
pub(crate) struct Claim {
    _lock: Option<FileLock>,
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

    /// Gives its descriptor back until it is read again.
    fn close(&mut self) {}

    /// An object appears only once it is whole.
    fn writers(&mut self) -> Writers {
        Writers::Closed
    }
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
    /// The time of the last change of any kind. A copier can set `modified`, and not this.
    pub(crate) changed: SystemTime,
    /// When the file was created here, if the store says.
    pub(crate) born: Option<SystemTime>,
}

impl Fingerprint {
    pub(super) fn new(identity: impl Hash, length: u64, modified: SystemTime) -> Self {
        let mut hasher = DefaultHasher::new();
        (identity, length).hash(&mut hasher);
        Self { identity: hasher.finish(), length, modified, changed: modified, born: None }
    }

    /// When its data was written. A time that lies after the last change is another clock's.
    pub(crate) fn written(&self) -> SystemTime {
        self.modified.min(self.changed)
    }

    /// For how long it has been as it is. The store's clock may be ahead of ours.
    pub(crate) fn rested(&self) -> Duration {
        self.changed.elapsed().unwrap_or_default()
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

/// The part of a URL before `://`.
fn scheme(path: &Path) -> Option<&str> {
    let (scheme, _) = path.to_str()?.split_once("://")?;
    (!scheme.is_empty() && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric()))
        .then_some(scheme)
}

fn is_mangled_url(path: &Path) -> bool {
    let first = path.iter().next().unwrap_or_default();
    ["s3:", "s3a:", "gs:", "http:", "https:"]
        .iter()
        .any(|scheme| first.eq_ignore_ascii_case(scheme))
}

pub(crate) fn is_remote(path: &Path) -> bool {
    scheme(path).is_some()
}

pub(crate) fn of(path: &Path) -> Result<&'static dyn Store> {
    let shown = path.display();
    match scheme(path) {
        None if is_mangled_url(path) => Err(error!(
            InvalidArgument,
            "{shown} looks like a URL that has lost a slash, as in Python's `pathlib`; give \
             `s3://BUCKET/KEY` as a string, or start a local path with `./`"
        )),
        None => Ok(&local::Local),
        #[cfg(feature = "s3")]
        Some("s3") => Ok(&s3::S3),
        #[cfg(not(feature = "s3"))]
        Some("s3") => Err(error!(Unsupported, "{shown} needs steadygraph's feature `s3`")),
        Some(_) => Err(error!(Unsupported, "{shown} is neither a path nor an `s3://` URL")),
    }
}

/// The entries of a folder whose names are `wanted`: none, if there is no such folder.
pub(crate) fn entries(folder: &Path, wanted: &dyn Fn(&str) -> bool) -> Result<Vec<Entry>> {
    match of(folder)?.look(folder, wanted) {
        Ok(Look::Folder(entries)) => Ok(entries),
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(cause),
        _ => Ok(Vec::new()),
    }
}

/// The files in a folder and up to three levels below it, by their paths within it, shallowest
/// first. At most `most_folders` are listed.
pub(crate) fn files_below(
    folder: &Path,
    most_folders: usize,
    wanted: &dyn Fn(&str) -> bool,
) -> Result<Vec<(String, Fingerprint)>> {
    let (mut files, mut folders, mut listed) = (Vec::new(), vec![String::new()], 0);
    while let Some(inner) = folders.get(listed).filter(|_| listed < most_folders).cloned() {
        let path = if inner.is_empty() { folder.into() } else { folder.join(&inner) };
        let mut found = match entries(&path, wanted) {
            // Such as `lost+found`.
            Err(cause) if cause.is_denied() && listed > 0 => Vec::new(),
            other => other?,
        };
        found.sort_by(|a, b| a.name.cmp(&b.name));
        for Entry { name, fingerprint } in found {
            match fingerprint {
                Some(fingerprint) => files.push((format!("{inner}{name}"), fingerprint)),
                None if inner.matches('/').count() < 3 => folders.push(format!("{inner}{name}/")),
                None => {}
            }
        }
        listed += 1;
    }
    Ok(files)
}

/// The start of a file, or `None` if there is no such file.
pub(crate) fn read_start(path: &Path, most: usize) -> Result<Option<Vec<u8>>> {
    let read = of(path)?.open(path).and_then(|blob| {
        let Some(mut blob) = blob else { return Ok(None) };
        let mut bytes = vec![0; most.min(blob.fingerprint().length as usize)];
        match blob.read_at(&mut bytes, 0) {
            // It is rewritten in place, and would have been found empty a moment later.
            _ if !blob.is_unchanged() => Ok(Some(Vec::new())),
            outcome => outcome.map(|()| Some(bytes)),
        }
    });
    read.or_else(|cause| match cause.kind() {
        ErrorKind::NotFound | ErrorKind::InvalidArgument => Ok(None),
        ErrorKind::Incomplete => Ok(Some(Vec::new())),
        _ => Err(cause),
    })
}

/// Where a local path leads, through all its links.
pub(crate) fn resolved(path: &Path) -> PathBuf {
    let real = (!is_remote(path)).then(|| path.canonicalize().ok());
    real.flatten().unwrap_or_else(|| path.into())
}

/// Changes when a local path comes to lead to another folder, through a link or a rename.
pub(crate) fn identity(path: &Path) -> Option<u64> {
    (!is_remote(path)).then(|| local::identity(path)).flatten()
}

/// When a symbolic link was pointed at its target. Any other path gives `None`.
pub(crate) fn linked_at(path: &Path) -> Option<SystemTime> {
    let own = (!is_remote(path)).then(|| path.symlink_metadata().ok())??;
    own.modified().ok().filter(|_| own.is_symlink())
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
