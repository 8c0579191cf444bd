//! Pickles, Flax's files and ONNX files as a folder's checkpoints.
//!
//! Runs keep many other things in these formats: buffers, statistics, and the model itself. So such
//! a file counts only where no usual checkpoint does, and only if its contents fit the model.

use super::candidate::Candidate;
use super::facts::{ModelVariables, incompatibility};
use super::level::FolderLevel;
use super::listing::Query;
use super::names::{self, FileRole};
use super::nested::prefer;
use super::order::pattern_of;
use crate::checkpoint::store::timeline::SAVE_GAP;
use crate::checkpoint::{Catalog, Reader, Variables};
use crate::error::{Error, Result, error};
use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

/// Only the latest few series, and the latest few files of each, are opened.
const MAX_SERIES: usize = 16;
pub(super) const MAX_OPENED: usize = 3;

pub(super) enum Choice<'a> {
    Usual,
    Fallbacks(Vec<&'a Candidate>),
    /// There are only fallbacks, and this is what is wrong with the likeliest.
    NoneFits(Error),
    Refused(Error),
}

/// Whether an ONNX file is named as one of a series, as `Walker-4999.onnx` is. A run's own model is
/// not, as `policy.onnx`, `resnet18.onnx` and `CartPole-v1.onnx` are not.
pub(super) fn is_numbered_export(file: &Candidate) -> bool {
    let last = names::stem(file.file_name()).rsplit(['-', '_', '=']).next().unwrap_or_default();
    file.parsed.finest_counter.is_some() || last.parse::<u64>().is_ok()
}

pub(super) fn is_fallback(levels: &[FolderLevel], file: &Candidate) -> bool {
    let mut all = levels.iter().flat_map(|level| level.inventory.fallbacks());
    match file.role {
        FileRole::Unknown => all.any(|other| other.parsed.series == file.parsed.series),
        role => matches!(role, FileRole::Flax | FileRole::Onnx),
    }
}

pub(super) fn choose<'a>(
    levels: &'a [FolderLevel],
    usual: &[&'a Candidate],
    query: &Query<'_>,
) -> Choice<'a> {
    // A trainer may remove its last checkpoint before it writes the next.
    if query.served.is_some_and(|served| !is_fallback(levels, served)) {
        return Choice::Usual;
    }
    let all = levels.iter().flat_map(|level| level.inventory.fallbacks());
    let mut all = Vec::from_iter(all.filter(|_| query.takes_fallbacks));
    let is_serving_onnx = query.served.is_some_and(|served| served.role == FileRole::Onnx);
    // One numbered export is no series yet, and may well be the untrained model itself.
    let exports = Vec::from_iter(all.iter().filter(|file| file.role == FileRole::Onnx));
    if matches!(exports[..], [only] if !only.name.contains('/'))
        && !(is_serving_onnx || levels.iter().any(|level| level.inventory.asks_for_onnx()))
        && why_not_restorable(query).is_none()
    {
        all.retain(|file| file.role != FileRole::Onnx);
    }
    let usable = Vec::from_iter(usual.iter().copied().filter(|file| file.why_unusable.is_none()));
    if usable.is_empty() {
        // A save with shards or in a format that is not read keeps its say.
        let is_covered = |file: &&Candidate| all.iter().any(|other| other.path == file.path);
        if all.is_empty() || !(usual.is_empty() || usual.iter().any(is_covered)) {
            return Choice::Usual;
        }
        return match fitting(&all, query) {
            Ok(files) => one_for_each_save(files),
            Err(cause) => Choice::NoneFits(cause),
        };
    }
    // ML-Agents writes a `.pt` and an ONNX file for each version, and only that has the model's names.
    all.retain(|file| file.role == FileRole::Onnx);
    let is_unfit = |file: &&Candidate| {
        let lacks_rule = || {
            let Some(((variables, _), (catalog, _))) =
                query.wanted.zip(Reader::peek(&file.path).ok())
            else {
                return false;
            };
            holds_weights(&catalog, variables)
        };
        incompatibility(&file.path, query.wanted).is_some() && !lacks_rule()
    };
    if !all.is_empty()
        && query.wanted.is_some()
        && (is_serving_onnx || lag(&usable, &all).is_none())
        && latest_first(usable.into_iter()).iter().take(MAX_OPENED).all(is_unfit)
    {
        match fitting(&all, query) {
            Ok(files) => return one_for_each_save(files),
            Err(cause) if why_not_restorable(query).is_some() => return Choice::NoneFits(cause),
            Err(_) => {}
        }
    }
    why_not_restorable(query).map_or(Choice::Usual, Choice::Refused)
}

fn why_not_restorable(query: &Query<'_>) -> Option<Error> {
    query.wanted?.0.check_restorable().err()
}

/// Reports a usual checkpoint that is later than all the fallbacks, since they may be stale.
pub(super) fn lag(usual: &[&Candidate], fallbacks: &[&Candidate]) -> Option<Error> {
    let usable = usual.iter().filter(|file| file.why_unusable.is_none());
    let (later, last) =
        (usable.max_by_key(|it| it.time())?, fallbacks.iter().max_by_key(|it| it.time())?);
    (later.span.end > last.span.end + SAVE_GAP).then(|| {
        let (later, last) = (later.path.display(), &last.name);
        error!(Mismatch, "{later} is newer than `{last}`, and does not fit the model")
    })
}

fn latest_first<'a>(files: impl Iterator<Item = &'a Candidate>) -> Vec<&'a Candidate> {
    let mut files = Vec::from_iter(files);
    files.sort_by_key(|file| Reverse((file.time(), file.sort_key())));
    files
}

/// The series that fit the model. If there are some and none does, it fails with the latest's fault.
fn fitting<'a>(all: &[&'a Candidate], query: &Query<'_>) -> Result<Vec<&'a Candidate>> {
    // The files of one save all have their folder's series.
    let series_of = |file: &Candidate| {
        let inner = file.name.split_once('/').map(|(_, inner)| pattern_of(inner));
        (file.parsed.series.clone(), inner, file.role == FileRole::Onnx)
    };
    let (mut series, mut positions) = (Vec::<Vec<&Candidate>>::new(), HashMap::new());
    for file in latest_first(all.iter().copied()) {
        let position = *positions.entry(series_of(file)).or_insert(series.len());
        series.resize(series.len().max(position + 1), Vec::new());
        series[position].push(file);
    }
    let (mut files, mut fault, served) = (Vec::new(), None, query.served.map(series_of));
    for (position, members) in series.into_iter().enumerate() {
        let mut fits = |file: &&Candidate| {
            check_fits(file, query.wanted).map_err(|cause| _ = fault.get_or_insert(cause)).is_ok()
        };
        if served == Some(series_of(members[0]))
            || (position < MAX_SERIES && members.iter().take(MAX_OPENED).any(&mut fits))
        {
            files.extend(members);
        }
    }
    prefer(&mut files, |file| file.role != FileRole::Onnx);
    fault.filter(|_| files.is_empty()).map_or(Ok(files), Err)
}

fn check_fits(file: &Candidate, wanted: Option<ModelVariables<'_>>) -> Result<()> {
    let (catalog, _) = Reader::peek(&file.path)?;
    let Some((variables, binding)) = wanted else { return Ok(()) };
    if file.role != FileRole::Onnx && holds_weights(&catalog, variables) {
        return Ok(());
    }
    binding.bind(variables, catalog).map(drop).map_err(|cause| cause.context(file.path.display()))
}

/// Whether each variable is there by name, in some branch. Such a file is the model's checkpoint
/// even if it needs a rule to bind, so its refusal must be heard and no older file served.
fn holds_weights(catalog: &Catalog, variables: &Variables) -> bool {
    let keys = catalog.tensors.iter().map(|stored| stored.name.as_str());
    let tails = HashSet::<&str>::from_iter(
        keys.flat_map(|key| key.match_indices('.').map(|(at, _)| &key[at + 1..]).chain([key])),
    );
    variables.check_restorable().is_ok()
        && variables.list.iter().all(|variable| tails.contains(variable.name.as_str()))
}

fn one_for_each_save(mut files: Vec<&Candidate>) -> Choice<'_> {
    prefer(&mut files, |file| {
        file.name.split_once('/').is_none_or(|(_, inner)| !names::is_secondary(inner))
    });
    files.sort_by_key(|file| &file.path);
    match files.windows(2).rfind(|pair| pair[0].is_same_entry(pair[1])) {
        None => Choice::Fallbacks(files),
        Some(pair) => {
            let (one, other) = (pair[0].path.display(), &pair[1].name);
            let inner = other.split_once('/').unwrap_or_default().1;
            let example = pair[1].folder().join(pattern_of(pair[1].entry())).join(inner);
            Choice::Refused(error!(
                Mismatch,
                "{one} and `{other}` could each be the model's weights; name one, as in '{}'",
                example.display()
            ))
        }
    }
}
