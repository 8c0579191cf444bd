//! What the standard library lacks for files: atomic replacement, read-ahead, the resolution of
//! file times, whether a file has a writer, and a lock that no child inherits.

mod lease;
mod lock;
mod write_back;

pub(crate) use lease::{Writers, has_writer, writers};
pub(crate) use lock::FileLock;

use crate::error::{Error, Result};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::Duration;
use write_back::EarlyWriteBack;

/// Unfinished files start with this. Followers pass over all names that start with a dot.
pub(crate) const TEMPORARY_PREFIX: &str = ".steadygraph-unfinished-";

/// Replaces a file atomically: writes a temporary one, syncs it, renames it and syncs the folder.
pub(crate) fn replace(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let failed = |cause| Error::io("write", path, &cause);
    // Renaming would put a file in the place of something like `/dev/null`.
    if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
        return File::create(path).and_then(|mut device| fill(&mut device)).map_err(failed);
    }
    let folder = path.with_file_name(".");
    // A file that `tempfile` creates is readable by its owner alone, and workers may be other
    // users.
    let create = |path: &Path| File::options().write(true).create_new(true).open(path);
    let made = tempfile::Builder::new().prefix(TEMPORARY_PREFIX).make_in(&folder, create);
    let (file, mut temporary) = made.map_err(failed)?.into_parts();
    let mut file = BufWriter::new(EarlyWriteBack::new(file));
    fill(&mut file).map_err(failed)?;
    let synced = file.into_inner().map_err(io::Error::from).and_then(EarlyWriteBack::sync);
    synced.and_then(|()| fs::rename(&temporary, path)).map_err(failed)?;
    temporary.disable_cleanup(true);
    // The file is in place, and not every file system can sync a folder.
    File::open(folder).and_then(|folder| folder.sync_all()).ok();
    Ok(())
}

/// The resolution of file times. Once a file has been unchanged for this long, any further write
/// gives it a new time.
pub(crate) fn clock_tick() -> Duration {
    #[cfg(target_os = "linux")]
    {
        let mut tick = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        #[expect(unsafe_code)]
        // SAFETY: The call writes one `timespec`, and is given one.
        if unsafe { libc::clock_getres(libc::CLOCK_REALTIME_COARSE, &raw mut tick) } == 0 {
            return Duration::from_nanos(tick.tv_nsec as u64) + Duration::from_millis(1);
        }
    }
    Duration::from_millis(11)
}

/// Starts to bring a part of a file into the page cache, where the system can.
pub(crate) fn read_soon(_file: &File, _bytes: std::ops::Range<u64>) {
    #[cfg(target_os = "linux")]
    {
        let (start, length) = (_bytes.start as _, (_bytes.end - _bytes.start) as _);
        let descriptor = std::os::fd::AsRawFd::as_raw_fd(_file);
        #[expect(unsafe_code)]
        // SAFETY: The call takes an open descriptor and no address.
        unsafe {
            libc::posix_fadvise(descriptor, start, length, libc::POSIX_FADV_WILLNEED)
        };
    }
}
