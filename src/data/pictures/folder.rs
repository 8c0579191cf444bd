//! Pictures in a folder for each class.

use super::{Listing, is_picture};
use crate::data::naming::entries;
use crate::error::{Result, ensure};
use std::fs::DirEntry;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

/// Only links that lead back up go deeper.
const DEEPEST: usize = 24;

fn is_folder(entry: &DirEntry) -> bool {
    entry.file_type().is_ok_and(|kind| kind.is_dir() || kind.is_symlink() && entry.path().is_dir())
}

pub(in crate::data) fn subfolders(folder: &Path) -> Result<Vec<PathBuf>> {
    let folders = entries(folder)?.filter(|entry| entry.as_ref().map_or(true, is_folder));
    let mut folders = folders.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    folders.sort_unstable();
    Ok(folders)
}

/// Shows `visit` each picture at any depth, until it has seen enough.
fn walk(
    folder: &Path,
    depth: usize,
    visit: &mut dyn FnMut(&Path) -> Result<ControlFlow<()>>,
) -> Result<ControlFlow<()>> {
    ensure!(depth < DEEPEST, InvalidInput, "the links in {} go in a circle", folder.display());
    for entry in entries(folder)? {
        let entry = entry?;
        let flow = match entry.path() {
            path if is_folder(&entry) => walk(&path, depth + 1, visit)?,
            path if is_picture(&path) => visit(&path)?,
            _ => continue,
        };
        if flow.is_break() {
            return Ok(flow);
        }
    }
    Ok(ControlFlow::Continue(()))
}

/// The subfolders that have a picture somewhere.
pub(in crate::data) fn classes(root: &Path) -> Result<Vec<PathBuf>> {
    let mut classes = Vec::new();
    for folder in subfolders(root)? {
        let has_picture = walk(&folder, 0, &mut |_| Ok(ControlFlow::Break(())))?.is_break();
        classes.extend(has_picture.then_some(folder));
    }
    Ok(classes)
}

pub(in crate::data) fn count(classes: &[PathBuf]) -> Result<u64> {
    let mut pictures = 0;
    for folder in classes {
        _ = walk(folder, 0, &mut |_| {
            pictures += 1;
            Ok(ControlFlow::Continue(()))
        })?;
    }
    Ok(pictures)
}

pub(in crate::data) fn list(root: &Path, classes: &[PathBuf]) -> Result<Listing> {
    let mut listing = Listing::new(root, None);
    for folder in classes {
        let class = folder.file_name().unwrap_or_default().to_str();
        ensure!(class.is_some(), Unsupported, "the name of {} is not UTF-8", folder.display());
        _ = walk(folder, 0, &mut |path| {
            let path = path.strip_prefix(root).unwrap_or(path);
            listing.add(class.unwrap_or_default(), path).map(ControlFlow::Continue)
        })?;
    }
    Ok(listing)
}
