//! Telling what kind of data set a path holds.

use super::shards::{Shards, files};
use super::{Reading, Source};
use crate::error::Result;
use std::path::Path;
use std::sync::Arc;

/// Opens a data set.
pub fn open(path: impl AsRef<Path>, reading: &Reading) -> Result<Arc<dyn Source>> {
    let path = path.as_ref();
    if path.is_dir() {
        return Ok(Arc::new(Shards::open(
            path,
            &files::in_folder(path, reading.is_for_evaluation)?,
        )?));
    }
    let folder = crate::checkpoint::store::folder_of(path);
    let pair = files::of_file(folder, &path.file_name().unwrap_or_default().to_string_lossy())?;
    Ok(Arc::new(Shards::open(folder, &[pair])?))
}
