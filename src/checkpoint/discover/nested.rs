//! Finds the weights in a subfolder, where a trainer may have put them a few levels down.

use super::candidate::{Candidate, attach_shards};
use super::facts::{FolderFacts, signature_of};
use super::names::{self, FileRole};
use super::order;
use super::parsed_name::{ParsedName, Recency};
use crate::checkpoint::read::formats::Signature;
use crate::checkpoint::store;
use crate::checkpoint::store::timeline::{COPY_GAP, SAVE_GAP, WriteSpan};
use crate::error::{Result, error, quoted};
use crate::graph::matches;
use std::path::Path;
use std::time::Instant;

/// These bound the search in one subfolder.
const MAX_FOLDERS: usize = 16;
const MAX_SNIFFED: usize = 4;

/// Finds the weights in `entry`, the folder of one save, or under `part` of it if that is given.
/// It also gives the files that `fallback` may choose from.
pub(super) fn weights_of_save(
    location: &Path,
    entry: &str,
    parsed: &ParsedName,
    part: Option<&str>,
    now: Instant,
) -> Result<(Option<Candidate>, Vec<Candidate>)> {
    let list = |max_folders| files(location, entry, max_folders, now);
    let is_standard = |file: &Candidate| {
        file.role == FileRole::Checkpoint && names::is_standard_name(file.file_name())
    };
    let mut all = list(1)?;
    if part.is_some() || !all.iter().any(is_standard) {
        all = list(MAX_FOLDERS)?;
    }
    let relative = |file: &Candidate| file.name[entry.len() + 1..].to_owned();
    attach_shards(all.iter_mut().collect());
    if let Some(part) = part {
        all.retain(|file| {
            matches(part, &relative(file)) || matches(&format!("{part}/*"), &relative(file))
        });
    }
    let mut fallbacks = Vec::from_iter(all.extract_if(.., |file| file.role == FileRole::Onnx));
    if !all.iter().any(|file| file.role == FileRole::Checkpoint) {
        fallbacks.extend(all.iter().filter(|file| file.role == FileRole::Flax).cloned());
        let unknown =
            all.iter_mut().filter(|file| file.role == FileRole::Unknown).take(MAX_SNIFFED);
        for file in unknown {
            match signature_of(&file.path) {
                Signature::Checkpoint => file.role = FileRole::Checkpoint,
                Signature::AnyData => fallbacks.push(file.clone()),
                Signature::Other => {}
            }
        }
    }

    let mut weights: Vec<&Candidate> =
        all.iter().filter(|file| file.role == FileRole::Checkpoint).collect();
    let shard = all.iter().find(|file| {
        file.role == FileRole::Shard
            && names::stem_of_shard(file.file_name()).is_some_and(names::is_standard_name)
            && !names::is_secondary(&relative(file))
    });
    let folders =
        |file: &Candidate| relative(file).rsplit_once('/').unwrap_or_default().0.to_owned();
    prefer(&mut weights, |file| !names::is_secondary(&folders(file)));
    prefer(&mut weights, |file| !names::is_non_policy(&relative(file)));
    // `actor/huggingface/model.*` is the model, and `reward/model.*` need not be.
    prefer(&mut weights, |file| {
        is_standard(file) && folders(file).split_terminator('/').all(names::is_container)
    });
    let is_one_folder = weights.iter().all(|file| folders(file) == folders(weights[0]));
    prefer(&mut weights, |file| is_standard(file) && is_one_folder);
    // Where the model is sharded, no other file may stand in while its index is still to come.
    weights.retain(|file| {
        shard.is_none() || (is_standard(file) && !names::is_secondary(&relative(file)))
    });
    let depth = |file: &Candidate| file.name.matches('/').count();
    let shallowest = weights.iter().map(|file| depth(file)).min();
    weights.retain(|file| {
        Some(depth(file)) == shallowest
            || (is_standard(file) && !folders(file).split('/').all(names::is_container))
    });
    weights.sort_by_key(|file| file.time());

    let found = match weights[..] {
        [] => shard.and_then(as_unusable).or_else(|| all.iter().find_map(as_unusable)),
        [only] => Some(only.clone()),
        [.., last] => Some(newest_of_run(&weights).cloned().unwrap_or_else(|| {
            let (folder, names) =
                (location.join(entry), quoted(weights.iter().map(|file| relative(file))));
            let likeliest =
                weights.iter().find(|file| !names::is_secondary(&relative(file))).unwrap_or(&last);
            let example = location.join(order::pattern_of(entry)).join(relative(likeliest));
            let why_unusable = error!(
                Mismatch,
                "{} holds {names}, and nothing says which has the model's weights; name \
                 one, as in '{}'",
                folder.display(),
                example.display()
            );
            Candidate { why_unusable: Some(why_unusable), ..last.clone() }
        })),
    };
    let as_save = |found: Candidate| {
        let step = parsed.step.or(found.parsed.step);
        let parsed = ParsedName { step, hold_step: step.or(parsed.hold_step), ..parsed.clone() };
        Candidate { parsed, span: span_of_save(&found, &all), ..found }
    };
    let found = found.map(|found| Candidate { role: FileRole::Checkpoint, ..as_save(found) });
    Ok((found, fallbacks.into_iter().map(as_save).collect()))
}

/// If the file shows a save whose weights cannot be restored, gives it with the reason.
fn as_unusable(file: &Candidate) -> Option<Candidate> {
    let may_be_weights =
        [".pkl", ".pickle", ".npy", ".gz"].iter().any(|end| file.name.ends_with(end));
    let why_unusable = match file.role {
        FileRole::UnsupportedFormat | FileRole::Flax | FileRole::Shard => file.why_passed_over(),
        FileRole::Unknown if may_be_weights => Some(error!(
            Incomplete,
            "{} is not taken for a checkpoint, and none lies beside it yet",
            file.path.display()
        )),
        _ => None,
    };
    why_unusable.is_some().then(|| Candidate { why_unusable, ..file.clone() })
}

/// When a save was written, its optimizer's state included. A file that was added much later, such
/// as the weights in another format, does not make it a later save.
fn span_of_save(weights: &Candidate, all: &[Candidate]) -> WriteSpan {
    let is_beside = |file: &&Candidate| {
        file.name != weights.name
            && (file.role == FileRole::Companion || names::is_standard_name(file.file_name()))
    };
    let others = all.iter().filter(is_beside).map(|file| file.span).max_by_key(|span| span.end);
    match others.filter(|others| weights.span.idle_after(others).least > SAVE_GAP) {
        Some(earlier) => earlier,
        None => {
            let is_near = |file: &&Candidate| file.span.idle_after(&weights.span).usual <= COPY_GAP;
            all.iter().filter(is_near).map(|file| file.span).fold(weights.span, WriteSpan::covering)
        }
    }
}

/// The newest of several files, if they are a run, as in Lightning's `version_0/checkpoints`.
fn newest_of_run<'a>(weights: &[&'a Candidate]) -> Option<&'a Candidate> {
    let is_one_folder = weights.iter().all(|file| file.path.parent() == weights[0].path.parent());
    let is_ordered = weights
        .iter()
        .all(|file| file.parsed.is_numbered() || file.parsed.recency != Recency::Unmarked);
    let newest =
        order::newest(weights, &FolderFacts::default()).filter(|_| is_one_folder && is_ordered)?;
    newest.rival.is_none().then_some(newest.candidate)
}

/// The weights that were written last in a folder that is not a single save's.
pub(super) fn latest_weights(
    location: &Path,
    entry: &str,
    now: Instant,
) -> Result<Option<Candidate>> {
    let all = store::files_below(&location.join(entry), MAX_FOLDERS, &may_lead_to_weights)?;
    let is_weights = |name: &str| names::role(names::file_name(name)) == FileRole::Checkpoint;
    let latest =
        all.iter().filter(|(name, _)| is_weights(name)).max_by_key(|(_, file)| file.written());
    Ok(latest.map(|(name, file)| Candidate::new(location, &format!("{entry}/{name}"), *file, now)))
}

fn files(location: &Path, entry: &str, max_folders: usize, now: Instant) -> Result<Vec<Candidate>> {
    let found = store::files_below(&location.join(entry), max_folders, &may_lead_to_weights)?;
    let candidate = |(name, file)| Candidate::new(location, &format!("{entry}/{name}"), file, now);
    Ok(found.into_iter().map(candidate).collect())
}

fn may_lead_to_weights(name: &str) -> bool {
    !matches!(names::role(name), FileRole::Other | FileRole::Temporary)
}

/// Keeps only the files that are better, if there are any.
pub(super) fn prefer(all: &mut Vec<&Candidate>, is_better: impl Fn(&Candidate) -> bool) {
    if all.iter().any(|file| is_better(file)) {
        all.retain(|file| is_better(file));
    }
}
