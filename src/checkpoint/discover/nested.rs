//! Finding the weights in a subfolder, where a trainer may have put them a few levels down.

use super::candidate::Candidate;
use super::context::Context;
use super::names::{self, Role};
use super::place::{Place, Standing};
use super::{order, passed_over, sniff};
use crate::checkpoint::store::timeline::{HICCUP, PAUSE, Span};
use crate::checkpoint::store::{self, Fingerprint};
use crate::error::{Result, error, quoted};
use crate::graph::matches;
use std::path::Path;
use std::time::Instant;

/// Bounds the search in one subfolder.
const MOST_FOLDERS: usize = 16;
const MOST_SNIFFED: usize = 4;

/// The weights of one save. `part` is the path within the save's folder that the user has named.
pub(super) fn weights_of_save(
    location: &Path,
    (entry, place): (&str, &Place),
    part: Option<&str>,
    now: Instant,
) -> Result<Option<Candidate>> {
    let list = |most_folders| files(location, entry, most_folders, now);
    let is_usual =
        |one: &Candidate| one.role == Role::Checkpoint && names::is_usual_model(one.file_name());
    let mut all = list(1)?;
    if part.is_some() || !all.iter().any(is_usual) {
        all = list(MOST_FOLDERS)?;
    }
    let inner = |one: &Candidate| one.name[entry.len() + 1..].to_owned();
    attach_shards(&mut all);
    if let Some(part) = part {
        all.retain(|one| matches(part, &inner(one)) || matches(&format!("{part}/*"), &inner(one)));
    }
    if !all.iter().any(|one| one.role == Role::Checkpoint) {
        for one in all.iter_mut().filter(|one| one.role == Role::Unknown).take(MOST_SNIFFED) {
            one.role = if sniff(&one.path) { Role::Checkpoint } else { one.role };
        }
    }

    let mut weights: Vec<&Candidate> =
        all.iter().filter(|one| one.role == Role::Checkpoint).collect();
    let shard = all.iter().find(|one| {
        one.role == Role::Shard
            && names::is_usual_model(names::stem_of_shard(one.file_name()).unwrap_or_default())
            && !names::is_secondary(&inner(one))
    });
    let folders = |one: &Candidate| inner(one).rsplit_once('/').unwrap_or_default().0.to_owned();
    prefer(&mut weights, |one| !names::is_secondary(&folders(one)));
    prefer(&mut weights, |one| !names::has_other_job(&inner(one)));
    // `actor/huggingface/model.*` is the model, and `reward/model.*` need not be.
    prefer(&mut weights, |one| {
        is_usual(one) && folders(one).split_terminator('/').all(names::is_container)
    });
    let lone_folder = weights
        .first()
        .map(|one| folders(one))
        .filter(|first| weights.iter().all(|one| folders(one) == *first));
    prefer(&mut weights, |one| is_usual(one) && lone_folder.is_some());
    // The model's index is still to come, and nothing else stands in for it.
    weights.retain(|one| shard.is_none() || (is_usual(one) && !names::is_secondary(&inner(one))));
    let depth = |one: &Candidate| one.name.matches('/').count();
    let shallowest = weights.iter().map(|one| depth(one)).min();
    weights.retain(|one| {
        Some(depth(one)) == shallowest
            || (is_usual(one) && !folders(one).split('/').all(names::is_container))
    });
    weights.sort_by_key(|one| one.time());

    let found = match weights[..] {
        [] => shard.and_then(unfit).or_else(|| all.iter().find_map(unfit)),
        [only] => Some(only.clone()),
        [.., last] => Some(choose(&weights).cloned().unwrap_or_else(|| {
            let (folder, names) =
                (location.join(entry), quoted(weights.iter().map(|one| inner(one))));
            let likeliest =
                weights.iter().find(|one| !names::is_secondary(&inner(one))).unwrap_or(&last);
            let example = location.join(order::pattern_of(entry)).join(inner(likeliest));
            let obstacle = error!(
                Mismatch,
                "{} holds {names}, and nothing says which has the model's weights; name \
                 one, as in '{}'",
                folder.display(),
                example.display()
            );
            Candidate { obstacle: Some(obstacle), ..last.clone() }
        })),
    };
    Ok(found.map(|found| {
        let step = place.step.or(found.place.step);
        let span = span_of_save(&found, &all);
        Candidate {
            role: Role::Checkpoint,
            place: Place { step, count: step.or(place.count), ..place.clone() },
            span,
            ..found
        }
    }))
}

/// A file that shows a save with no weights to restore, with the reason.
fn unfit(one: &Candidate) -> Option<Candidate> {
    let may_be_weights =
        [".pkl", ".pickle", ".npy", ".gz"].iter().any(|end| one.name.ends_with(end));
    let obstacle = match one.role {
        Role::Unreadable | Role::Shard => passed_over::reason(one),
        Role::Unknown if may_be_weights => Some(error!(
            Incomplete,
            "{} is no checkpoint that can be read, and none lies beside it yet",
            one.path.display()
        )),
        _ => None,
    };
    obstacle.is_some().then(|| Candidate { obstacle, ..one.clone() })
}

/// A save has an optimizer's state too. What was put into its folder much later, such as the
/// weights in another format, does not make it a later save.
fn span_of_save(weights: &Candidate, all: &[Candidate]) -> Span {
    let is_beside = |one: &&Candidate| {
        one.name != weights.name
            && (one.role == Role::Companion || names::is_usual_model(one.file_name()))
    };
    let others = all.iter().filter(is_beside).map(|one| one.span).max_by_key(|span| span.end);
    match others.filter(|others| weights.span.idle_after(others).least > PAUSE) {
        Some(earlier) => earlier,
        None => {
            let is_near = |one: &&Candidate| one.span.idle_after(&weights.span).usual <= HICCUP;
            all.iter().filter(is_near).map(|one| one.span).fold(weights.span, Span::covering)
        }
    }
}

/// Several files of one folder may be a run, as in Lightning's `version_0/checkpoints`.
fn choose<'a>(weights: &[&'a Candidate]) -> Option<&'a Candidate> {
    let is_one_folder = weights.iter().all(|one| one.path.parent() == weights[0].path.parent());
    let is_ordered =
        weights.iter().all(|one| one.place.is_numbered() || one.place.standing != Standing::None);
    let newest =
        order::newest(weights, &Context::default()).filter(|_| is_one_folder && is_ordered)?;
    newest.rival.is_none().then_some(newest.candidate)
}

/// The weights that were written last in a folder that is no one save.
pub(super) fn latest_weights(
    location: &Path,
    entry: &str,
    now: Instant,
) -> Result<Option<Candidate>> {
    let all = store::files_below(&location.join(entry), MOST_FOLDERS, &may_lead_to_weights)?;
    let is_weights =
        |name: &str| names::role(name.rsplit('/').next().unwrap_or(name)) == Role::Checkpoint;
    let latest =
        all.iter().filter(|(name, _)| is_weights(name)).max_by_key(|(_, file)| file.written());
    Ok(latest.map(|(name, file)| Candidate::new(location, &format!("{entry}/{name}"), *file, now)))
}

/// Makes the shards among `all` a part of their indexes.
fn attach_shards(all: &mut [Candidate]) {
    let is_shard = |one: &&Candidate| one.role == Role::Shard;
    let shards: Vec<(Box<str>, Fingerprint)> =
        all.iter().filter(is_shard).map(|one| (one.name.clone(), one.fingerprint)).collect();
    for one in all {
        if let Some(stem) = names::stem_of_index(&one.name) {
            let own = shards.iter().filter(|shard| names::stem_of_shard(&shard.0) == Some(stem));
            one.set_shards(&Vec::from_iter(own.map(|shard| shard.1)));
        }
    }
}

fn files(
    location: &Path,
    entry: &str,
    most_folders: usize,
    now: Instant,
) -> Result<Vec<Candidate>> {
    let found = store::files_below(&location.join(entry), most_folders, &may_lead_to_weights)?;
    Ok(found
        .iter()
        .map(|(name, file)| Candidate::new(location, &format!("{entry}/{name}"), *file, now))
        .collect())
}

fn may_lead_to_weights(name: &str) -> bool {
    !matches!(names::role(name), Role::Other | Role::Temporary)
}

/// Keeps those that are better, if any is.
fn prefer(all: &mut Vec<&Candidate>, is_better: impl Fn(&Candidate) -> bool) {
    if all.iter().any(|one| is_better(one)) {
        all.retain(|one| is_better(one));
    }
}
