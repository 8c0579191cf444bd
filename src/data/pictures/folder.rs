//! Pictures in a folder for each class.

use super::{PictureListing, is_picture};
use crate::data::naming::{entries, name_of};
use crate::data::splits::{NO_SPLITS, Splits, has_train_and_eval, is_split, split_and_rest};
use crate::error::{Result, ensure};
use std::fs::DirEntry;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

/// Only a loop of symbolic links goes deeper.
const MAX_DEPTH: usize = 24;

pub(in crate::data) fn is_folder(entry: &DirEntry) -> bool {
    entry.file_type().is_ok_and(|kind| kind.is_dir() || kind.is_symlink() && entry.path().is_dir())
}

pub(in crate::data) fn subfolders(folder: &Path) -> Result<Vec<PathBuf>> {
    let folders = entries(folder)?.filter(|entry| entry.as_ref().map_or(true, is_folder));
    let mut folders = folders.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    folders.sort_unstable();
    Ok(folders)
}

/// Calls `visit` for each picture at any depth, until it breaks.
fn walk(
    folder: &Path,
    depth: usize,
    visit: &mut dyn FnMut(&Path) -> Result<ControlFlow<()>>,
) -> Result<ControlFlow<()>> {
    ensure!(depth < MAX_DEPTH, InvalidInput, "the links in {} go in a circle", folder.display());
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

/// Whether no picture lies in the folder itself.
pub(in crate::data) fn holds_only_folders(folder: &Path) -> Result<bool> {
    for entry in entries(folder)? {
        if is_picture(entry?.file_name()) {
            return Ok(false);
        }
    }
    Ok(true)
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

fn add(listing: &mut PictureListing, class: &str, path: &Path) -> Result<()> {
    listing.add(class, path.strip_prefix(&listing.root).unwrap_or(path), None)
}

fn add_all(listing: &mut PictureListing, class: &str, folder: &Path) -> Result<()> {
    walk(folder, 1, &mut |path| add(listing, class, path).map(ControlFlow::Continue)).map(drop)
}

/// Lists folders that are each named after a split and a class, as `train_cats` is.
pub(in crate::data) fn list_by_names(
    root: &Path,
    folders: &[PathBuf],
    splits: &mut Splits,
) -> Result<PictureListing> {
    let named = folders.iter().filter_map(|path| Some((split_and_rest(name_of(path))?, path)));
    let (mut listing, mut named) = (PictureListing::new(root, None), Vec::from_iter(named));
    splits
        .keep(&mut named, |((split, _), _)| split)
        .map_err(|cause| cause.context(root.display()))?;
    named.into_iter().try_for_each(|((_, class), path)| add_all(&mut listing, class, path))?;
    Ok(listing)
}

/// Lists a folder for each class. The splits may lie within the classes, as in `cat/train` and
/// `cat/test`.
pub(in crate::data) fn list(
    root: &Path,
    classes: &[PathBuf],
    splits: &mut Splits,
) -> Result<PictureListing> {
    let (mut listing, mut within) = (PictureListing::new(root, None), Vec::new());
    let mut with_splits = None;
    for folder in classes {
        let (class, before) = (name_of(folder), within.len());
        ensure!(!class.is_empty(), Unsupported, "the name of {} is not UTF-8", folder.display());
        for entry in entries(folder)? {
            let entry = entry?;
            match (entry.path(), is_folder(&entry)) {
                (path, true) if is_split(name_of(&path)) => within.push((class, path)),
                (path, true) => add_all(&mut listing, class, &path)?,
                (path, false) if is_picture(&path) => add(&mut listing, class, &path)?,
                _ => {}
            }
        }
        let has_splits = has_train_and_eval(within[before..].iter().map(|split| name_of(&split.1)));
        with_splits = with_splits.or(has_splits.then_some(folder));
    }
    if let Some(folder) = with_splits {
        ensure!(
            listing.length == 0 || splits.are_ignored(),
            InvalidInput,
            "{} has splits for training and for evaluation, and some pictures of {} are in neither; \
             move each into a split, or give {NO_SPLITS} to take them all",
            folder.display(),
            root.display()
        );
    }
    // Where each class has nothing else, `val` and `test` are splits without a `train` too.
    if with_splits.is_some() || (listing.length == 0 && within.len() > classes.len()) {
        splits
            .keep(&mut within, |split| name_of(&split.1))
            .map_err(|cause| cause.context(root.display()))?;
    }
    within.iter().try_for_each(|(class, split)| add_all(&mut listing, class, split))?;
    Ok(listing)
}
