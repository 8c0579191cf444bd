//! Where checkpoints are kept: a file system, or S3.

mod local;
pub(super) mod memory;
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
    /// Opens a file for reading. A folder gives `None`.
    fn open(&self, path: &Path) -> Result<Option<Box<dyn Blob>>>;

    /// Gives a file's fingerprint, or those of a folder's entries whose names are `wanted`.
    fn list(&self, path: &Path, wanted: &dyn Fn(&str) -> bool) -> Result<PathContents>;

    /// Writes a file atomically: it appears whole or not at all.
    fn replace(&self, path: &Path, fill: WriteContents<'_>) -> Result<()>;

    fn remove(&self, path: &Path) -> Result<()>;

    /// Creates the folder if need be, and keeps other publishers out of it where the store can.
    fn lock_folder(&self, folder: &Path) -> Result<FolderLock>;
}

/// Holds a folder's lock, where the store has one.
#[derive(Default)]
pub(crate) struct FolderLock {
    _lock: Option<FileLock>,
}

pub(crate) type WriteContents<'a> = &'a mut dyn FnMut(&mut dyn Write) -> io::Result<()>;

/// A file or an object that is open for reading.
pub(crate) trait Blob {
    /// The fingerprint that the file had when it was opened.
    fn fingerprint(&self) -> Fingerprint;

    fn read_at(&mut self, to: &mut [u8], start: u64) -> Result<()>;

    /// The file for many threads to read at once, if it is open and its order of reading is free.
    fn shared(&self) -> Option<&dyn SharedBlob> {
        None
    }

    /// Frees what was read ahead, because another file is read next.
    fn drop_buffers(&mut self) {}

    /// Whether all that has been read so far is of the version that was opened.
    fn is_unchanged(&self) -> bool;

    /// Closes the descriptor until the next read.
    fn close(&mut self) {}

    /// Whether any program is writing the file. An S3 object appears only once it is complete.
    fn writers(&mut self) -> Writers {
        Writers::Closed
    }

    /// Whether `writers` gives `Open`, which can be quicker to find out.
    fn has_writer(&mut self) -> bool {
        self.writers() == Writers::Open
    }
}

pub(crate) trait SharedBlob: Sync {
    fn read_at(&self, to: &mut [u8], start: u64) -> Result<()>;
}

pub(crate) enum PathContents {
    File(Fingerprint),
    Folder(Vec<FolderEntry>),
}

pub(crate) struct FolderEntry {
    pub(crate) name: String,
    /// `None` for a folder.
    pub(crate) fingerprint: Option<Fingerprint>,
}

/// Identifies a version of a file. Two are equal unless it was rewritten or replaced in between.
#[derive(Clone, Copy, Debug, Eq)]
pub(crate) struct Fingerprint {
    identity: u64,
    pub(crate) length: u64,
    /// The mtime. S3 lists it with another precision, so there it is no part of the identity.
    pub(crate) modified: SystemTime,
    /// The ctime: that of the last change of any kind. A copier can set `modified`, but not this.
    pub(crate) changed: SystemTime,
    /// The birth time, if the store gives one.
    pub(crate) born: Option<SystemTime>,
}

impl Fingerprint {
    pub(super) fn new(identity: impl Hash, length: u64, modified: SystemTime) -> Self {
        let mut hasher = DefaultHasher::new();
        (identity, length).hash(&mut hasher);
        Self { identity: hasher.finish(), length, modified, changed: modified, born: None }
    }

    /// Equality leaves out the mtime on S3, and this does not.
    pub(super) fn is_identical(&self, other: &Self) -> bool {
        self == other && self.modified == other.modified
    }

    /// When the data was written. An mtime after the ctime comes from another machine's clock.
    pub(crate) fn written(&self) -> SystemTime {
        self.modified.min(self.changed)
    }

    /// How long the file has been unchanged, which is zero if the store's clock is ahead of ours.
    pub(crate) fn unchanged_for(&self) -> Duration {
        self.changed.elapsed().unwrap_or_default()
    }

    /// A digest of several fingerprints that does not depend on their order.
    pub(super) fn digest(fingerprints: impl Iterator<Item = Self>) -> u64 {
        fingerprints.fold(0, |sum, one| sum.wrapping_add(one.identity))
    }
}

impl PartialEq for Fingerprint {
    fn eq(&self, other: &Self) -> bool {
        self.identity == other.identity
    }
}

impl Hash for Fingerprint {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity.hash(state);
    }
}

/// The part of a URL before `://`.
fn scheme(path: &Path) -> Option<&str> {
    let bytes = path.as_os_str().as_encoded_bytes();
    let length = bytes.iter().position(|byte| !byte.is_ascii_alphanumeric())?;
    (length > 0 && bytes[length..].starts_with(b"://")).then(|| Some(&path.to_str()?[..length]))?
}

fn is_url_missing_a_slash(path: &Path) -> bool {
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
        None if is_url_missing_a_slash(path) => Err(error!(
            InvalidArgument,
            "{shown} looks like a URL that has lost a slash, as in Python's `pathlib`; give \
             `s3://BUCKET/KEY` as a string, or start a local path with `./`"
        )),
        None => Ok(&local::LocalStore),
        #[cfg(feature = "s3")]
        Some("s3") => Ok(&s3::S3),
        #[cfg(not(feature = "s3"))]
        Some("s3") => Err(error!(Unsupported, "{shown} needs steadygraph's feature `s3`")),
        Some(_) => Err(error!(Unsupported, "{shown} is neither a path nor an `s3://` URL")),
    }
}

/// The entries of a folder whose names are `wanted`: none, if there is no such folder.
pub(crate) fn entries(folder: &Path, wanted: &dyn Fn(&str) -> bool) -> Result<Vec<FolderEntry>> {
    match of(folder)?.list(folder, wanted) {
        Ok(PathContents::Folder(entries)) => Ok(entries),
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(cause),
        _ => Ok(Vec::new()),
    }
}

/// The files in a folder and up to three levels below it, by their paths within it, shallowest
/// first. At most `most_folders` are listed.
pub(crate) fn files_below(
    folder: &Path,
    max_folders: usize,
    wanted: &dyn Fn(&str) -> bool,
) -> Result<Vec<(String, Fingerprint)>> {
    let (mut files, mut folders, mut listed) = (Vec::new(), vec![String::new()], 0);
    while let Some(inner) = folders.get(listed).filter(|_| listed < max_folders).cloned() {
        let path = if inner.is_empty() { folder.into() } else { folder.join(&inner) };
        let mut found = match entries(&path, wanted) {
            // A subfolder such as `lost+found` may be closed to us.
            Err(cause) if cause.is_denied() && listed > 0 => Vec::new(),
            other => other?,
        };
        found.sort_by(|a, b| a.name.cmp(&b.name));
        for FolderEntry { name, fingerprint } in found {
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
pub(crate) fn read_start(path: &Path, max_bytes: usize) -> Result<Option<Vec<u8>>> {
    let read = of(path)?.open(path).and_then(|blob| {
        let Some(mut blob) = blob else { return Ok(None) };
        let mut bytes = vec![0; max_bytes.min(blob.fingerprint().length as usize)];
        match blob.read_at(&mut bytes, 0) {
            // The file is being overwritten in place, and so counts as empty for the moment.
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
pub(crate) fn folder_identity(path: &Path) -> Option<u64> {
    (!is_remote(path)).then(|| local::folder_identity(path)).flatten()
}

/// When a symbolic link was pointed at its target. Any other path gives `None`.
pub(crate) fn linked_at(path: &Path) -> Option<SystemTime> {
    let own = (!is_remote(path)).then(|| path.symlink_metadata().ok())??;
    own.modified().ok().filter(|_| own.is_symlink())
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes a local path absolute, and refuses a URL that no store serves.
pub(crate) fn absolute(path: &Path) -> Result<PathBuf> {
    match of(path).map(|_| is_remote(path))? {
        true => Ok(path.into()),
        false => std::path::absolute(path).map_err(|cause| Error::io("find", path, &cause)),
    }
}
