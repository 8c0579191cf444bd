//! A file system. It may be a network's, so nothing here relies on events or on order.

use super::{Blob, Claim, Entry, Fill, Fingerprint, Look, Store};
use crate::error::{Error, Result, ensure, error};
use crate::files::{self, FileLock, Writers};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

const LOCK_FILE: &str = ".publisher.lock";

pub(super) struct Local;

struct Opened {
    path: PathBuf,
    /// `None` while it is closed.
    file: Option<File>,
    fingerprint: Fingerprint,
    /// It was found changed as it was closed or opened again.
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

impl Store for Local {
    fn open(&self, path: &Path) -> Result<Option<Box<dyn Blob>>> {
        let (file, metadata) = open(path)?;
        if metadata.is_dir() {
            return Ok(None);
        }
        ensure!(metadata.is_file(), InvalidArgument, "{} is not a file", path.display());
        let (path, fingerprint) = (path.into(), fingerprint(&metadata));
        Ok(Some(Box::new(Opened { path, file: Some(file), fingerprint, has_changed: false })))
    }

    fn look(&self, path: &Path, wanted: &dyn Fn(&str) -> bool) -> Result<Look> {
        let metadata = fs::metadata(path).map_err(|cause| Error::io("find", path, &cause))?;
        if metadata.is_file() {
            return Ok(Look::File(fingerprint(&metadata)));
        }
        let failed = |cause| Error::io("list", path, &cause);
        let mut entries = Vec::new();
        for entry in fs::read_dir(path).map_err(failed)? {
            let name = entry.map_err(failed)?.file_name().into_string();
            let Some(name) = name.ok().filter(|name| wanted(name)) else { continue };
            match fs::metadata(path.join(&name)) {
                Ok(found) if found.is_dir() => entries.push(Entry { name, fingerprint: None }),
                Ok(found) if found.is_file() => {
                    entries.push(Entry { name, fingerprint: Some(fingerprint(&found)) });
                }
                // It could be the newest, and passing over it would serve an older one in silence.
                Err(cause) if cause.raw_os_error() == Some(libc::EIO) => return Err(failed(cause)),
                // Retention has removed it since, or it is a link that leads nowhere.
                _ => {}
            }
        }
        Ok(Look::Folder(entries))
    }

    fn replace(&self, path: &Path, fill: Fill<'_>) -> Result<()> {
        files::replace(path, fill)
    }

    fn remove(&self, path: &Path) -> Result<()> {
        fs::remove_file(path).map_err(|cause| Error::io("remove", path, &cause))
    }

    fn claim(&self, folder: &Path) -> Result<Claim> {
        fs::create_dir_all(folder).map_err(|cause| Error::io("create", folder, &cause))?;
        let path = folder.join(LOCK_FILE);
        let lock = FileLock::try_take(&path).map_err(|cause| Error::io("create", &path, &cause))?;
        ensure!(lock.is_some(), Busy, "another publisher is writing to {}", folder.display());
        Ok(Claim { _lock: lock })
    }
}

fn fingerprint(metadata: &Metadata) -> Fingerprint {
    let modified = metadata.modified().unwrap_or(UNIX_EPOCH);
    let since = Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
    let changed = UNIX_EPOCH.checked_add(since).unwrap_or(modified);
    let born = metadata.created().ok().filter(|&born| born > UNIX_EPOCH);
    let identity = (metadata.ino(), modified, changed);
    Fingerprint { changed, born, ..Fingerprint::new(identity, metadata.len(), modified) }
}

pub(super) fn identity(path: &Path) -> Option<u64> {
    let folder = fs::metadata(path).ok().filter(Metadata::is_dir)?;
    // A new folder may be given the number of one that was just removed.
    Some(
        Fingerprint::new((folder.dev(), folder.ino(), folder.created().ok()), 0, UNIX_EPOCH)
            .identity,
    )
}

impl Opened {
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

impl Blob for Opened {
    fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    fn read_at(&mut self, to: &mut [u8], start: u64) -> Result<()> {
        self.file()?.read_exact_at(to, start).map_err(|cause| match cause.kind() {
            // On NFS, that is how a file that another machine has removed shows.
            io::ErrorKind::StaleNetworkFileHandle => {
                error!(NotFound, "it was removed while it was read")
            }
            _ => error!(Io, "reading failed: {cause}"),
        })
    }

    fn is_unchanged(&self) -> bool {
        let is_same = |metadata: Metadata| {
            let (now, then) = (fingerprint(&metadata), self.fingerprint);
            // Being removed is a change too, and does no harm.
            (now.length, now.modified) == (then.length, then.modified)
                && (metadata.nlink() == 0 || now.changed == then.changed)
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
}
