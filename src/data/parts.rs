//! The parts of a data set, for training and for evaluation: how they are named, and which of a
//! folder's subfolders are parts and which are classes.

use super::Reading;
use super::naming::{canonical, name_of, number, words};
use super::pictures::folder;
use crate::error::{Result, ensure, error, quoted};
use std::path::{Path, PathBuf};

const TRAINING: [&str; 4] = ["train", "training", "trainval", "trn"];
/// The first that a data set has is the one to evaluate on.
const EVALUATION: [&str; 13] = [
    "val",
    "valid",
    "validation",
    "validate",
    "dev",
    "devel",
    "eval",
    "evaluation",
    "test",
    "testing",
    "tst",
    "holdout",
    "heldout",
];
const UNLABELLED: [&str; 7] =
    ["predict", "pred", "prediction", "predictions", "unlabeled", "unlabelled", "inference"];
/// They add nothing to the name of a part, as in `training_set`, `testdata` or `seg_train`.
const FILLERS: [&str; 9] =
    ["set", "data", "dataset", "split", "images", "imgs", "img", "pictures", "seg"];
/// With a number they name a part, though not what it is for.
const NUMBERED: [&str; 6] = ["fold", "split", "part", "set", "batch", "shard"];
/// These name classes too.
const AMBIGUOUS: [&str; 3] = ["train", "training", "valid"];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Unlabelled,
    Training,
    /// With its place in [`EVALUATION`].
    Evaluation(usize),
}

fn words_of(name: &str) -> impl Iterator<Item = String> {
    words(name).map(|word| name[word].to_ascii_lowercase())
}

fn role_of_word(word: &str) -> Option<Role> {
    let is = |stem: &&str| {
        word.strip_prefix(*stem).is_some_and(|rest| rest.is_empty() || FILLERS.contains(&rest))
    };
    let evaluation = EVALUATION.iter().position(is).map(Role::Evaluation);
    let training = TRAINING.iter().any(is).then_some(Role::Training);
    UNLABELLED.iter().any(is).then_some(Role::Unlabelled).or(training).or(evaluation)
}

/// What any word of a name says. `test_tube` has a role, and yet is no part.
fn role(name: &str) -> Option<Role> {
    words_of(name).filter_map(|word| role_of_word(&word)).min()
}

pub(super) fn has_role(name: &str) -> bool {
    role(name).is_some()
}

fn is_evaluation(role: Option<Role>) -> bool {
    matches!(role, Some(Role::Evaluation(_)))
}

/// Whether a name says that it is a part, and nothing else.
pub(super) fn is_part(name: &str) -> bool {
    let fits = |word: String| role_of_word(&word).is_some() || FILLERS.contains(&&word[..]);
    name.is_ascii() && role(name).is_some() && words_of(name).all(fits)
}

/// Whether some names are for training and others for evaluation.
pub(super) fn has_both<'a>(names: impl Iterator<Item = &'a str> + Clone) -> bool {
    let mut roles = names.map(role);
    roles.clone().any(is_evaluation) && roles.any(|role| role == Some(Role::Training))
}

/// Where some are named for training and others for evaluation, keeps one kind.
pub(super) fn keep_part<T>(items: &mut Vec<T>, name: impl Fn(&T) -> &str, is_for_evaluation: bool) {
    if has_both(items.iter().map(&name)) {
        let wanted = wanted(items.iter().map(&name), is_for_evaluation);
        items.retain(|item| role(name(item)) == wanted);
    }
}

/// [`keep_part`] for pieces that would all be read as one set. So `x.npy` is for training if it lies
/// beside `x_test.npy`, and of `val` and `test` one is kept.
pub(super) fn keep_pieces<T>(
    items: &mut Vec<T>,
    name: impl Fn(&T) -> &str,
    is_for_evaluation: bool,
) {
    keep_part(items, &name, is_for_evaluation);
    let names = || items.iter().map(&name);
    // Beside `invalid`, `valid` is a class.
    if names().flat_map(words_of).any(|word| word == "invalid") {
        return;
    }
    if is_for_evaluation && let best @ Some(Role::Evaluation(_)) = wanted(names(), true) {
        items.retain(|item| role(name(item)) == best);
    } else if !names().map(role).all(is_evaluation) {
        items.retain(|item| !is_evaluation(role(name(item))));
    }
}

/// Evaluation takes the part for training if there is no other.
fn wanted<'a>(names: impl Iterator<Item = &'a str>, is_for_evaluation: bool) -> Option<Role> {
    let best = names.map(role).filter(|&role| is_for_evaluation && is_evaluation(role)).min();
    best.unwrap_or(Some(Role::Training))
}

/// The subfolder of `root` that holds the data set, if `classes`, the subfolders with pictures, are
/// not its classes. What could be either is refused.
pub(super) fn inner(
    root: &Path,
    classes: &[PathBuf],
    reading: &Reading,
) -> Result<Option<PathBuf>> {
    let names = || classes.iter().map(|class| name_of(class));
    let is_named = names().all(has_role);
    let roles = || names().map(role);
    let is_mixed = roles().any(|role| role == Some(Role::Training))
        && roles().any(|role| role != Some(Role::Training));
    let is_split = has_both(names().filter(|name| is_part(name)))
        || (is_named && (is_mixed || names().all(is_part)));
    let is_known = |class: &Path| {
        let name = canonical(name_of(class));
        let is_number = reading.keeps_numbers && number(&name).is_some();
        is_number || reading.class_names.iter().any(|known| canonical(known) == name)
    };
    if is_split && !matches!(classes, [only] if is_known(only) && folder::classes(only)?.is_empty())
    {
        return part_of(root, classes, reading.is_for_evaluation);
    }
    if let [only] = classes {
        // An archive unpacks into a folder of its own name.
        let is_wrapper = !is_known(only) && folder::holds_only_folders(only)?;
        return Ok(is_wrapper.then(|| only.clone()));
    }
    for class in classes {
        ensure!(
            !may_be_part(class, classes)? || is_known(class),
            InvalidInput,
            "{} is named like a part of a data set, and lies where classes do; name one part as \
             the data (--data), or move that folder away, or rename it if it is a class",
            class.display()
        );
    }
    Ok(None)
}

fn part_of(root: &Path, classes: &[PathBuf], is_for_evaluation: bool) -> Result<Option<PathBuf>> {
    let mut parts = folder::subfolders(root)?;
    parts.retain(|part| {
        let (name, may_hold_data) = (name_of(part), classes.is_empty() || classes.contains(part));
        is_part(name) || (may_hold_data && has_role(name))
    });
    if parts.len() < 2 {
        return Ok(parts.pop());
    }
    let all = quoted(parts.iter().map(|part| name_of(part)));
    let wanted = wanted(parts.iter().map(|part| name_of(part)), is_for_evaluation);
    parts.retain(|part| role(name_of(part)) == wanted);
    if parts.iter().any(|part| is_part(name_of(part))) {
        parts.retain(|part| is_part(name_of(part)));
    }
    parts.pop().filter(|_| parts.is_empty()).map(Some).ok_or_else(|| {
        let root = root.display();
        error!(InvalidInput, "{root} has the parts {all}; name the one to use as the data (--data)")
    })
}

/// For a folder with pictures, among others.
fn may_be_part(class: &Path, classes: &[PathBuf]) -> Result<bool> {
    let name = name_of(class);
    if is_part(name) && !AMBIGUOUS.iter().any(|word| name.eq_ignore_ascii_case(word)) {
        return Ok(true);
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
    // Parts have the same classes. A class with kinds has its own, and its neighbours have theirs.
    let mut is_alone_with_folders = is_part(name);
    for other in classes.iter().filter(|other| *other != class) {
        let theirs = folder::classes(other)?;
        if theirs.iter().any(|one| own.iter().any(|own| own.file_name() == one.file_name())) {
            return Ok(true);
        }
        is_alone_with_folders &= theirs.len() < 2;
    }
    Ok(is_alone_with_folders)
}
