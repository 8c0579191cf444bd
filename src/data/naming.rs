//! What the names of files say: which are stray, which belong together, and which are for training.

use crate::error::{Error, Result};
use std::ffi::OsStr;
use std::fs::DirEntry;
use std::ops::Range;
use std::path::Path;

const SAMPLES: [&str; 9] =
    ["x", "xs", "images", "image", "imgs", "inputs", "features", "samples", "data"];
const LABELS: [&str; 6] = ["y", "ys", "labels", "label", "targets", "target"];
const TRAINING: [&str; 2] = ["train", "training"];
/// The first that a folder has is the one to evaluate on.
const EVALUATION: [&str; 6] = ["val", "valid", "validation", "eval", "test", "testing"];

/// A folder's entries in no order, without what systems and editors leave there.
pub(super) fn entries(folder: &Path) -> Result<impl Iterator<Item = Result<DirEntry>>> {
    let failed = |cause| Error::io("list", folder, &cause);
    let is_stray = |entry: &DirEntry| {
        let name = entry.file_name();
        name.as_encoded_bytes().starts_with(b".")
            || ["__MACOSX", "__pycache__", "@eaDir", "lost+found"]
                .iter()
                .any(|&stray| name == stray)
    };
    let entries = std::fs::read_dir(folder).map_err(failed)?;
    Ok(entries
        .filter(move |entry| !entry.as_ref().is_ok_and(is_stray))
        .map(move |entry| entry.map_err(failed)))
}

pub(super) fn has_extension(path: impl AsRef<Path>, extensions: &[&str]) -> bool {
    let is_known = |found: &OsStr| extensions.iter().any(|known| found.eq_ignore_ascii_case(known));
    path.as_ref().extension().is_some_and(is_known)
}

/// Where the runs of letters lie. A capital after a small letter starts one, as in `trainX`.
fn words(name: &str) -> impl Iterator<Item = Range<usize>> {
    let bytes = name.as_bytes();
    let joins = move |at: usize| {
        at > 0
            && bytes[at - 1].is_ascii_alphabetic()
            && bytes.get(at).is_some_and(u8::is_ascii_alphabetic)
            && !(bytes[at - 1].is_ascii_lowercase() && bytes[at].is_ascii_uppercase())
    };
    let starts = (0..bytes.len()).filter(move |&at| bytes[at].is_ascii_alphabetic() && !joins(at));
    starts.map(move |start| start..(start + 1..).find(|&at| !joins(at)).unwrap_or(bytes.len()))
}

/// A file name with one of the `known` words taken out, for each that it has.
fn without<'a>(name: &'a str, known: &'a [&str]) -> impl Iterator<Item = String> + 'a {
    let found = known.iter().flat_map(move |known| {
        words(name).filter(move |word| name[word.clone()].eq_ignore_ascii_case(known))
    });
    found.map(|word| format!("{}*{}", &name[..word.start], &name[word.end..]).to_lowercase())
}

/// Files of samples and of labels are a pair if they have such a key in common.
pub(super) fn keys_as_samples(name: &str) -> impl Iterator<Item = String> {
    without(name, &SAMPLES)
}

pub(super) fn keys_as_labels(name: &str) -> impl Iterator<Item = String> {
    without(name, &LABELS)
}

/// Spreadsheets, pandas and NumPy write 3 as `3.0`, `3,00` or `3.000e+00`.
pub(super) fn number(label: &str) -> Option<i64> {
    if label.contains("e+") || label.contains("E+") {
        return label.parse().ok().filter(|float: &f64| float.fract() == 0.0).map(|f| f as i64);
    }
    let (whole, decimals) = label.split_once(['.', ',']).unwrap_or((label, ""));
    // Three zeros could be a thousand.
    whole
        .parse()
        .ok()
        .filter(|_| decimals.len() != 3 && decimals.bytes().all(|digit| digit == b'0'))
}

pub(super) fn is_part(name: &str) -> bool {
    TRAINING.iter().chain(&EVALUATION).any(|part| name.eq_ignore_ascii_case(part))
}

/// Where some are named for training and others for evaluation, keeps one kind.
pub(super) fn keep_part<T>(items: &mut Vec<T>, name: impl Fn(&T) -> &str, is_for_evaluation: bool) {
    let is = |item: &T, words: &[&str]| without(name(item), words).next().is_some();
    let has = |word| items.iter().any(|item| is(item, &[word]) && !is(item, &TRAINING));
    let Some(part) = EVALUATION.into_iter().find(|&word| has(word)) else { return };
    if items.iter().any(|item| is(item, &TRAINING)) {
        items.retain(|item| match is_for_evaluation {
            true => is(item, &[part]) && !is(item, &TRAINING),
            false => is(item, &TRAINING),
        });
    }
}
