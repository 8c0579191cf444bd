//! Which of a folder's subfolders are splits, and which are classes.

use super::Reading;
use super::naming::{canonical, entries, has_extension, name_of, number};
use super::pictures::{folder, table};
use super::splits::{
    NO_SPLITS, SplitRole, Splits, has_role, has_train_and_eval, is_filler, is_split, role,
    split_and_rest, words_of,
};
use crate::error::{Result, ensure, error, quoted};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// With a number, these words name a split, though not what it is for.
const NUMBERED: [&str; 6] = ["fold", "split", "part", "set", "batch", "shard"];
/// These split names are also common names of classes.
const ORDINARY: [&str; 3] = ["train", "training", "valid"];
/// These also name people or teams, so they count as splits only if they have labels.
const PERSONAL: [&str; 3] = ["dev", "Dev", "Val"];

pub(super) enum FolderLayout {
    /// The subfolders with pictures are the classes.
    Classes,
    /// Each subfolder is named after a split and a class, as `train_cats` is.
    SplitsAndClasses,
    /// This subfolder holds the data set.
    Within(PathBuf),
}

/// `classes` are the subfolders of `root` that have pictures. A subfolder that could be either a
/// split or a class is refused.
pub(super) fn of(
    root: &Path,
    classes: &[PathBuf],
    reading: &Reading,
    splits: &mut Splits,
) -> Result<FolderLayout> {
    let is_known = |class: &Path| {
        let name = canonical(name_of(class));
        let is_number = reading.keeps_numbers && number(&name).is_some();
        is_number || reading.class_names.iter().any(|known| canonical(known) == name)
    };
    let are_known = match classes {
        [] => false,
        [only] => is_known(only) && folder::classes(only)?.is_empty(),
        _ => classes.iter().all(|class| is_known(class)),
    };
    let may_have_splits = !are_known && !splits.are_ignored();
    if may_have_splits {
        let are_flat = are_flat(classes)?;
        if are_flat && name_splits_and_classes(classes) {
            return Ok(FolderLayout::SplitsAndClasses);
        }
        let is_asked_for =
            !are_flat && splits.are_requested_among(classes.iter().map(|class| name_of(class)));
        if is_asked_for || are_splits(classes, are_flat)? {
            ensure!(
                classes.len() < 2 || !are_flat,
                InvalidInput,
                "{} has {}, which are named like splits and hold pictures with no labels; give the \
                 labels (--labels), or {NO_SPLITS} if they are classes",
                root.display(),
                quoted(classes.iter().map(|class| name_of(class)))
            );
            let chosen = choose(root, classes, splits)?;
            return Ok(chosen.map_or(FolderLayout::Classes, FolderLayout::Within));
        }
    }
    if let [only] = classes {
        // An archive unpacks into a folder of its own name.
        let is_wrapper = !is_known(only) && folder::holds_only_folders(only)?;
        return Ok(if is_wrapper {
            FolderLayout::Within(only.clone())
        } else {
            FolderLayout::Classes
        });
    }
    for class in classes.iter().filter(|_| may_have_splits) {
        ensure!(
            !may_be_split(class, classes)? || is_known(class),
            InvalidInput,
            "{} is named like a split, and lies where classes do; if it is a class, give \
             {NO_SPLITS}; if not, move it away, or name one split's folder as the data (--data)",
            class.display()
        );
    }
    Ok(FolderLayout::Classes)
}

/// Whether none of them has a subfolder or a table, and so anything that could label its pictures.
fn are_flat(folders: &[PathBuf]) -> Result<bool> {
    for folder in folders {
        for entry in entries(folder)? {
            let entry = entry?;
            if folder::is_folder(&entry) || has_extension(entry.file_name(), &table::EXTENSIONS) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// Whether there are several classes for training, and those for evaluation are among them.
fn name_splits_and_classes(folders: &[PathBuf]) -> bool {
    let named = folders
        .iter()
        .map(|folder| split_and_rest(name_of(folder)).filter(|_| !is_split(name_of(folder))));
    let Some(named) = named.collect::<Option<Vec<_>>>() else { return false };
    let training = named.iter().filter(|name| role(name.0) == Some(SplitRole::Training));
    let classes: BTreeSet<&str> = training.map(|name| name.1).collect();
    classes.len() > 1
        && has_train_and_eval(named.iter().map(|name| name.0))
        && named.iter().all(|name| classes.contains(name.1))
}

fn are_splits(folders: &[PathBuf], are_flat: bool) -> Result<bool> {
    let names = || folders.iter().map(|folder| name_of(folder));
    if has_train_and_eval(names().filter(|name| is_split(name))) || names().all(is_split) {
        return Ok(true);
    }
    let (training, others): (Vec<_>, Vec<_>) =
        folders.iter().partition(|folder| role(name_of(folder)) == Some(SplitRole::Training));
    if !names().all(has_role) || training.is_empty() || others.is_empty() {
        return Ok(false);
    }
    // The names have other words too. `pets_train` and `pets_test` share them, and
    // `weight_training` and `stress_test` do not.
    let rest = |folder: &PathBuf| split_and_rest(name_of(folder)).map(|name| name.1.to_lowercase());
    if training
        .iter()
        .any(|one| rest(one).is_some() && others.iter().any(|other| rest(other) == rest(one)))
    {
        return Ok(true);
    }
    let own = folder::classes(training[0])?;
    for other in others {
        let theirs = folder::classes(other)?;
        if theirs.len() > 1 && !share_a_name(&own, &theirs) {
            return Ok(false);
        }
    }
    Ok(!are_flat)
}

fn share_a_name(a: &[PathBuf], b: &[PathBuf]) -> bool {
    a.iter().any(|one| b.iter().any(|other| other.file_name() == one.file_name()))
}

fn choose(root: &Path, classes: &[PathBuf], splits: &mut Splits) -> Result<Option<PathBuf>> {
    let mut folders = folder::subfolders(root)?;
    folders.retain(|folder| {
        let name = name_of(folder);
        is_split(name)
            || classes.contains(folder)
            || (classes.is_empty() && has_role(name))
            || splits.are_requested_among([name].into_iter())
    });
    let all = quoted(folders.iter().map(|folder| name_of(folder)));
    splits
        .keep_one(&mut folders, |folder| name_of(folder))
        .map_err(|cause| cause.context(root.display()))?;
    match folders.len() {
        0 | 1 => Ok(folders.pop()),
        _ => Err(error!(
            InvalidInput,
            "{} has the splits {all}; name the one to use (--splits NAME), or give {NO_SPLITS} if \
             they are classes",
            root.display()
        )),
    }
}

/// Whether one of several folders with pictures could be a split and not a class.
fn may_be_split(class: &Path, classes: &[PathBuf]) -> Result<bool> {
    let name = name_of(class);
    let others = || classes.iter().filter(|other| *other != class);
    if is_split(name) && !ORDINARY.iter().any(|word| name.eq_ignore_ascii_case(word)) {
        // Without `test`, `control` would be the only class. `images` is no class.
        let is_one_of_two = classes.len() == 2
            && others().all(|other| !words_of(name_of(other)).any(|word| is_filler(&word)))
            && are_flat(classes)?;
        let is_personal = PERSONAL.contains(&name) && !has_labels(class, classes)?;
        return Ok(!is_one_of_two && !is_personal);
    }
    let is_numbered = name.contains(|c: char| c.is_ascii_digit())
        && words_of(name).any(|word| NUMBERED.contains(&&word[..]));
    if !has_role(name) && !is_numbered {
        return Ok(false);
    }
    let own = folder::classes(class)?;
    if own.len() < 2 {
        return Ok(false);
    }
    // Splits have the same subfolders as each other, while each class has its own subclasses.
    let mut is_alone_with_folders = is_split(name);
    for other in others() {
        let theirs = folder::classes(other)?;
        if share_a_name(&own, &theirs) {
            return Ok(true);
        }
        is_alone_with_folders &= theirs.len() < 2;
    }
    Ok(is_alone_with_folders)
}

/// Whether folders, a table or its files' names could say which of `classes` its pictures are of.
fn has_labels(folder: &Path, classes: &[PathBuf]) -> Result<bool> {
    let others = classes.iter().filter(|other| *other != folder);
    let others = Vec::from_iter(others.map(|other| name_of(other).to_lowercase()));
    for entry in entries(folder)? {
        let name = entry?.file_name().to_string_lossy().to_lowercase();
        if others.iter().any(|other| name.starts_with(other)) {
            return Ok(true);
        }
    }
    Ok(!are_flat(&[folder.into()])?)
}
