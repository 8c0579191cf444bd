//! The store for a file system. That may be a network's, so nothing relies on events or on order.

use super::{
    Blob, Fingerprint, FolderEntry, FolderLock, PathContents, SharedBlob, Store, WriteContents,
};
use crate::error::{Error, Result, ensure, error};
use crate::files::{self, FileLock, Writers};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

const LOCK_FILE: &str = ".publisher.lock";

pub(super) struct LocalStore;

struct LocalFile {
    path: PathBuf,
    /// `None` between `close` and the next read.
    file: Option<File>,
    fingerprint: Fingerprint,
    /// The file was found to have changed when it was closed or reopened.
    has_changed: bool,
}

fn open(path: &Path) -> Result<(File, Metadata)> {
    let failed = |cause| Error::io("open", path, &cause);
    // Without the flag, opening a pipe would wait for its writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let file = file.map_err(failed)?;
    let metadata = file.metadata().map_err(failed)?;
    Ok((file, metadata))
}

impl Store for LocalStore {
    fn open(&self, path: &Path) -> Result<Option<Box<dyn Blob>>> {
        let (file, metadata) = open(path)?;
        if metadata.is_dir() {
            return Ok(None);
        }
        ensure!(metadata.is_file(), InvalidArgument, "{} is not a file", path.display());
        let (path, fingerprint) = (path.into(), fingerprint(&metadata));
        Ok(Some(Box::new(LocalFile { path, file: Some(file), fingerprint, has_changed: false })))
    }

    fn list(&self, path: &Path, wanted: &dyn Fn(&str) -> bool) -> Result<PathContents> {
        let metadata = fs::metadata(path).map_err(|cause| Error::io("find", path, &cause))?;
        if metadata.is_file() {
            return Ok(PathContents::File(fingerprint(&metadata)));
        }
        let failed = |cause| Error::io("list", path, &cause);
        let mut entries = Vec::new();
        for entry in fs::read_dir(path).map_err(failed)? {
            let name = entry.map_err(failed)?.file_name().into_string();
            let Some(name) = name.ok().filter(|name| wanted(name)) else { continue };
            match fs::metadata(path.join(&name)) {
                Ok(found) if found.is_dir() => {
                    entries.push(FolderEntry { name, fingerprint: None })
                }
                Ok(found) if found.is_file() => {
                    entries.push(FolderEntry { name, fingerprint: Some(fingerprint(&found)) });
                }
                // The entry could be the newest, and skipping it would silently serve an older one.
                Err(cause) if cause.raw_os_error() == Some(libc::EIO) => return Err(failed(cause)),
                // Retention has just removed the entry, or it is a dangling link.
                _ => {}
            }
        }
        Ok(PathContents::Folder(entries))
    }

    fn replace(&self, path: &Path, fill: WriteContents<'_>) -> Result<()> {
        files::replace(path, fill)
    }

    fn remove(&self, path: &Path) -> Result<()> {
        fs::remove_file(path).map_err(|cause| Error::io("remove", path, &cause))
    }

    fn lock_folder(&self, folder: &Path) -> Result<FolderLock> {
        fs::create_dir_all(folder).map_err(|cause| Error::io("create", folder, &cause))?;
        let path = folder.join(LOCK_FILE);
        let lock = FileLock::try_take(&path).map_err(|cause| Error::io("create", &path, &cause))?;
        ensure!(lock.is_some(), Busy, "another publisher is writing to {}", folder.display());
        Ok(FolderLock { _lock: lock })
    }
}

/// The mtime and the ctime.
fn times(metadata: &Metadata) -> (SystemTime, SystemTime) {
    let modified = metadata.modified().unwrap_or(UNIX_EPOCH);
    let since = Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
    (modified, UNIX_EPOCH.checked_add(since).unwrap_or(modified))
}

fn fingerprint(metadata: &Metadata) -> Fingerprint {
    let (modified, changed) = times(metadata);
    let born = metadata.created().ok().filter(|&born| born > UNIX_EPOCH);
    let identity = (metadata.ino(), modified, changed);
    Fingerprint { changed, born, ..Fingerprint::new(identity, metadata.len(), modified) }
}

pub(super) fn folder_identity(path: &Path) -> Option<u64> {
    let folder = fs::metadata(path).ok().filter(Metadata::is_dir)?;
    // A new folder may be given the inode of one that was just removed.
    let identity = (folder.dev(), folder.ino(), folder.created().ok());
    Some(Fingerprint::new(identity, 0, UNIX_EPOCH).identity)
}

impl LocalFile {
    fn file(&mut self) -> Result<&File> {
        let file = match self.file.take() {
            Some(file) => file,
            None => {
                let (file, now) = open(&self.path)?;
                self.has_changed |= fingerprint(&now) != self.fingerprint;
                file
            }
        };
        Ok(self.file.insert(file))
    }
}

impl Blob for LocalFile {
    fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    fn read_at(&mut self, to: &mut [u8], start: u64) -> Result<()> {
        SharedBlob::read_at(self.file()?, to, start)
    }

    fn shared(&self) -> Option<&dyn SharedBlob> {
        Some(self.file.as_ref()?)
    }

    fn is_unchanged(&self) -> bool {
        let is_same = |metadata: Metadata| {
            let ((modified, changed), then) = (times(&metadata), self.fingerprint);
            // Removal changes the ctime too, but leaves the open file's data intact.
            (metadata.len(), modified) == (then.length, then.modified)
                && (metadata.nlink() == 0 || changed == then.changed)
        };
        !self.has_changed && self.file.iter().all(|file| file.metadata().is_ok_and(is_same))
    }

    fn close(&mut self) {
        self.has_changed = !self.is_unchanged();
        self.file = None;
    }

    fn writers(&mut self) -> Writers {
        self.file().map_or(Writers::Unknown, files::writers)
    }

    fn has_writer(&mut self) -> bool {
        self.file().is_ok_and(files::has_writer)
    }
}

impl SharedBlob for File {
    fn read_at(&self, to: &mut [u8], start: u64) -> Result<()> {
        self.read_exact_at(to, start).map_err(|cause| match cause.kind() {
            // On NFS, that is how a file that another machine has removed shows.
            io::ErrorKind::StaleNetworkFileHandle => {
                error!(NotFound, "it was removed while it was read")
            }
            _ => error!(Io, "reading failed: {cause}"),
        })
    }
}
