//! Tells the checkpoints that a trainer can resume from, in a folder that also has weights alone.

use super::retention::{PublishedFile, PublishedFiles};
use crate::checkpoint::{Reader, StoredTensor, store};
use crate::error::{ErrorKind, Result};
use std::path::{Path, PathBuf};

/// The key of four `i64`s: the format's version, the step, the seed, and the runs since the seed.
pub(crate) const COUNTERS_KEY: &str = "steadygraph.trainer";

pub(super) fn is_resumable(tensors: &[StoredTensor]) -> bool {
    tensors.iter().any(|tensor| tensor.name == COUNTERS_KEY)
}

/// Reads just the header. A file that retention has removed meanwhile is not resumable.
pub(super) fn is_file_resumable(path: &Path) -> Result<bool> {
    match Reader::peek(path) {
        Ok((catalog, _)) => Ok(is_resumable(&catalog.tensors)),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(false),
        Err(cause) => Err(cause),
    }
}

/// If `newest` was published with weights alone, gives the last checkpoint before it that holds a
/// trainer's state. A damaged one on the way is an error, since it may be the one that is wanted.
pub(crate) fn resumable_before(newest: &Path) -> Result<Option<PathBuf>> {
    let file = newest.file_name().and_then(|name| PublishedFile::parse(name.to_str()?));
    let Some(file) = file else { return Ok(None) };
    if is_file_resumable(newest)? {
        return Ok(None);
    }
    let folder = store::folder_of(newest);
    let published = PublishedFiles::list(folder)?.published;
    for path in published.iter().rev().filter(|&&other| other < file).map(|it| it.path(folder)) {
        if is_file_resumable(&path)? {
            return Ok(Some(path));
        }
    }
    Ok(None)
}
