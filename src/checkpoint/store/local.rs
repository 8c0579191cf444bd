//! A file system. It may be a network's, so nothing here relies on events or on order.

use super::{Blob, Entry, Fill, Fingerprint, Look, Store};
use crate::error::{Error, Result, ensure, error};
use std::fs::{self, File, Metadata, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::SystemTime;

const LOCK_FILE: &str = ".publisher.lock";

pub(super) struct Local;

/// Holds a folder's lock, if it has one, for the process with this id.
#[derive(Default)]
pub(crate) struct Claim(Option<(u32, File)>);

struct Opened {
    file: File,
    metadata: Metadata,
    fingerprint: Fingerprint,
}

impl Store for Local {
    fn open(&self, path: &Path) -> Result<Option<Box<dyn Blob>>> {
        let failed = |cause| Error::io("open", path, &cause);
        // Without the flag, opening a pipe would wait for its writer.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        let file = file.map_err(failed)?;
        let metadata = file.metadata().map_err(failed)?;
        if metadata.is_dir() {
            return Ok(None);
        }
        ensure!(metadata.is_file(), InvalidArgument, "{} is not a file", path.display());
        Ok(Some(Box::new(Opened { file, fingerprint: fingerprint(&metadata), metadata })))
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
        crate::files::replace(path, fill)
    }

    fn remove(&self, path: &Path) -> Result<()> {
        fs::remove_file(path).map_err(|cause| Error::io("remove", path, &cause))
    }

    fn claim(&self, folder: &Path) -> Result<Claim> {
        fs::create_dir_all(folder).map_err(|cause| Error::io("create", folder, &cause))?;
        let path = folder.join(LOCK_FILE);
        let file = File::create(&path).map_err(|cause| Error::io("create", &path, &cause))?;
        // A file system without locks gives another error, and is trusted to have one publisher.
        let taken = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        ensure!(!taken, Busy, "another publisher is writing to {}", folder.display());
        Ok(Claim(Some((std::process::id(), file))))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // Closing is not enough: a child process may hold a copy of the descriptor. But a
        // forked child that unlocked it would do so for its parent.
        self.0.as_ref().filter(|own| own.0 == std::process::id()).map(|own| own.1.unlock());
    }
}

/// Unlike the time of modification, that of the last change cannot be set back by a writer.
fn fingerprint(metadata: &Metadata) -> Fingerprint {
    let modified = metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH);
    Fingerprint::new((metadata.ino(), modified, changed(metadata)), metadata.len(), modified)
}

fn changed(metadata: &Metadata) -> (i64, i64) {
    (metadata.ctime(), metadata.ctime_nsec())
}

impl Blob for Opened {
    fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    fn read_at(&mut self, to: &mut [u8], start: u64) -> Result<()> {
        self.file.read_exact_at(to, start).map_err(|cause| match cause.kind() {
            // On NFS, that is how a file that another machine has removed shows.
            io::ErrorKind::StaleNetworkFileHandle => {
                error!(NotFound, "it was removed while it was read")
            }
            _ => error!(Io, "reading failed: {cause}"),
        })
    }

    fn is_unchanged(&self) -> bool {
        let then = &self.metadata;
        self.file.metadata().is_ok_and(|now| {
            // Being removed is a change too, and does no harm.
            (now.len(), now.modified().ok()) == (then.len(), then.modified().ok())
                && (now.nlink() == 0 || changed(&now) == changed(then))
        })
    }
}
