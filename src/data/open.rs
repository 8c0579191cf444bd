//! Telling what kind of data set a path holds.

use super::layout::{self, FolderLayout};
use super::manifest::{self, PackManifest};
use super::naming::{entries, has_extension, name_of};
use super::pictures::table::{self, LabelTable};
use super::pictures::{PictureListing, Pictures, folder};
use super::shards::Shards;
use super::shards::files::{self, FilePair};
use super::splits::{Splits, has_train_and_eval, is_split};
use super::{Reading, Source};
use crate::checkpoint::store::{folder_of, is_remote};
use crate::error::{Error, Result, ensure, error, quoted};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Opens a data set, and reads none of its samples yet.
///
/// | `path` | holds |
/// |---|---|
/// | a folder of folders | JPEG and PNG pictures, with a folder for each class |
/// | a CSV file, or a folder with one | the names of pictures, and their labels |
/// | a folder of shards, or one shard | `.npy` pairs, or safetensors files with `x` and `y` |
/// | a folder that [`pack`](super::pack) wrote | shards, with the names of their classes |
///
/// Pictures become `u8[3, height, width]`. Arrays keep their type and shape.
pub fn open(path: impl AsRef<Path>, reading: &Reading) -> Result<Arc<dyn Source>> {
    Ok(open_with_splits(path.as_ref(), reading)?.0)
}

/// Like [`open`], and also returns which splits were taken and which left out.
pub(crate) fn open_with_splits(
    path: &Path,
    reading: &Reading,
) -> Result<(Arc<dyn Source>, Splits)> {
    let mut splits = Splits::new(reading);
    let source = from_path(path, reading, &mut splits)?;
    splits.check_found().map_err(|cause| cause.context(path.display()))?;
    Ok((source, splits))
}

fn from_path(path: &Path, reading: &Reading, splits: &mut Splits) -> Result<Arc<dyn Source>> {
    ensure!(
        !is_remote(path),
        Unsupported,
        "{} is a URL, and data is read from files",
        path.display()
    );
    let found = path.metadata().map_err(|cause| Error::io("find", path, &cause))?;
    match (&reading.labels, found.is_dir()) {
        (Some(labels), true) => from_table(labels, path, reading, splits),
        (Some(_), false) => Err(error!(
            InvalidArgument,
            "labels are for a folder of pictures, and {} is none",
            path.display()
        )),
        (None, true) => from_folder(path, reading, splits),
        (None, false) if has_extension(path, &files::EXTENSIONS) => {
            let (folder, name) = (folder_of(path), path.file_name().unwrap_or_default());
            let pair = files::of_file(folder, &name.to_string_lossy())?;
            from_shards(folder, &[pair], reading)
        }
        (None, false) if has_extension(path, &["npz", "pt", "pth", "zip"]) => Err(error!(
            Unsupported,
            "{} is an archive; unpack it, or make a shard of it with `steadygraph convert`",
            path.display()
        )),
        (None, false) => from_table(path, folder_of(path), reading, splits),
    }
}

/// The shards may come from a pack, whose labels mean nothing without its class names.
fn from_shards(folder: &Path, pairs: &[FilePair], reading: &Reading) -> Result<Arc<dyn Source>> {
    let mut shards = Shards::open(folder, pairs)?;
    if !reading.ignores_shard_class_names {
        shards.name_classes(manifest::class_names_of(folder, pairs, reading)?, reading);
    }
    Ok(Arc::new(shards.with_transform(reading)?))
}

fn pictures(listing: PictureListing, reading: &Reading) -> Result<Arc<dyn Source>> {
    Ok(Arc::new(Pictures::new(listing, reading)?))
}

fn from_table(
    path: &Path,
    folder: &Path,
    reading: &Reading,
    splits: &mut Splits,
) -> Result<Arc<dyn Source>> {
    let table = LabelTable::open(path, folder)?.ok_or_else(|| {
        error!(
            InvalidInput,
            "the first rows of {} name no picture in {} with a label beside it; if they lie elsewhere, give the folder (--data) and the labels (--labels) apart",
            path.display(),
            folder.display()
        )
    })?;
    pictures(table.list(reading, splits)?, reading)
}

fn from_folder(path: &Path, reading: &Reading, splits: &mut Splits) -> Result<Arc<dyn Source>> {
    if let Some(manifest) = PackManifest::read(path)? {
        let mut shards = manifest.finished_shards(path)?;
        shards.name_classes(manifest.class_names, reading);
        return Ok(Arc::new(shards.with_transform(reading)?));
    }
    let classes = folder::classes(path)?;
    let (has_arrays, mut tables) = files_in(path)?;
    let in_folder = |cause: Error| cause.context(path.display());
    let names = || tables.iter().map(|table| name_of(table));
    let are_splits = has_train_and_eval(names()) || splits.are_requested_among(names());
    // The splits of a table count only if that table is used.
    let mut by_tables = splits.clone();
    if are_splits {
        by_tables.keep(&mut tables, |table| name_of(table)).map_err(in_folder)?;
    }
    // Beside folders of classes, a table may be a stray one, such as a list of mistakes.
    let may_be_stray = classes.len() > 1 && !classes.iter().any(|class| is_split(name_of(class)));
    let mut usable = Vec::new();
    for file in &tables {
        let table = LabelTable::open(file, path);
        let Some(table) = (if may_be_stray { table.ok().flatten() } else { table? }) else {
            continue;
        };
        let mut own = by_tables.clone();
        let listing = table.list(reading, &mut own)?;
        let listed = listing.length + listing.in_other_splits;
        if !may_be_stray || are_splits || 2 * listed >= folder::count(&classes)? {
            usable.push((file, listing, own));
        }
    }
    ensure!(
        usable.len() < 2,
        InvalidInput,
        "the labels could be in {}; name one (--labels)",
        quoted(usable.iter().map(|(file, ..)| file.to_string_lossy()))
    );
    if let Some((_, listing, own)) = usable.pop() {
        *splits = own;
        return pictures(listing, reading);
    }
    if has_arrays && classes.len() < 2 {
        let mut pairs = files::in_folder(path)?;
        splits.keep(&mut pairs, |pair| &pair[0]).map_err(in_folder)?;
        return from_shards(path, &pairs, reading);
    }
    match layout::of(path, &classes, reading, splits)? {
        FolderLayout::Within(inner) => return from_folder(&inner, reading, splits),
        FolderLayout::SplitsAndClasses => {
            return pictures(folder::list_by_names(path, &classes, splits)?, reading);
        }
        FolderLayout::Classes => {}
    }
    if let ([file], 0 | 1) = (&tables[..], classes.len()) {
        return from_table(file, path, reading, splits);
    }
    ensure!(
        !classes.is_empty(),
        NotFound,
        "{} holds no data set: no folders of pictures by class, no CSV of labels, and no shards",
        path.display()
    );
    pictures(folder::list(path, &classes, splits)?, reading)
}

/// Whether the folder has files of arrays, and its files that may be tables.
fn files_in(folder: &Path) -> Result<(bool, Vec<PathBuf>)> {
    let (mut has_arrays, mut tables) = (false, Vec::new());
    for entry in entries(folder)? {
        let path = entry?.path();
        has_arrays |= has_extension(&path, &files::EXTENSIONS);
        if has_extension(&path, &table::EXTENSIONS) && path.is_file() {
            tables.push(path);
        }
    }
    tables.sort_unstable();
    Ok((has_arrays, tables))
}
