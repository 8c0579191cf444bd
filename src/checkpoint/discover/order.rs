//! The newest of a location's checkpoints, whatever series they are of.

use super::candidate::Candidate;
use super::names;
use super::place::Claim;
use super::series::{self, Newest, Timeline, has_arrived_after};
use crate::checkpoint::store::timeline::{HICCUP, PAUSE};
use crate::error::{Error, error};
use std::collections::{HashMap, HashSet};
use std::path::Path;

/// Of a folder with more series than this, only the latest are compared.
const MOST_SERIES: usize = 16;

/// What a folder says beyond its checkpoints' names and times.
pub(super) struct Context<'c> {
    /// It has a `config.json`, so `model.*` is the model.
    pub(super) is_hugging_face: bool,
    /// The checkpoint that TensorFlow's state file names.
    pub(super) announced: Option<&'c Path>,
    /// Reads a header, to tell if a file is no checkpoint, or is another model's.
    pub(super) is_misfit: &'c dyn Fn(&Candidate) -> bool,
}

/// One series, and the newest of it.
struct Head<'a> {
    members: Vec<&'a Candidate>,
    newest: Newest<'a>,
}

/// How two checkpoints lie in time.
#[derive(PartialEq)]
enum Distance {
    /// They are of one save, or of a copy whose times mean nothing.
    Together,
    Close,
    Apart,
}

/// `all` are in the order of their times.
pub(super) fn newest<'a>(all: &[&'a Candidate], context: &Context<'_>) -> Option<Newest<'a>> {
    let mut by_series: HashMap<&str, Vec<&Candidate>> = HashMap::new();
    for run in all.chunk_by(|a, b| a.place.series == b.place.series) {
        by_series.entry(&run[0].place.series).or_default().extend(run);
    }
    let head = |members: Vec<&'a Candidate>| {
        let announced = members.iter().find(|one| context.announced == Some(&one.path));
        let newest = match announced {
            // A stale view of the state file takes a follower nowhere.
            Some(named) => {
                let is_ahead = |one: &&&Candidate| {
                    one.place.rank() > named.place.rank() && one.time() > named.time()
                };
                Newest::settled(members.iter().rfind(is_ahead).unwrap_or(named))
            }
            None => series::newest(&members),
        };
        Head { members, newest }
    };
    let mut heads: Vec<Head> = by_series.into_values().map(head).collect();
    heads.sort_by_key(|head| (head.newest.candidate.time(), &head.newest.candidate.name));
    heads.drain(..heads.len().saturating_sub(MOST_SERIES));

    let first = winner(&heads, all, context)?;
    if first.rival.is_none() || heads.len() == 1 {
        return Some(first);
    }
    heads.retain(|head| !(context.is_misfit)(head.newest.candidate));
    winner(&heads, all, context).or(Some(first))
}

/// The one that is newer than each other. `heads` are in the order of their times.
fn winner<'a>(
    heads: &[Head<'a>],
    all: &[&'a Candidate],
    context: &Context<'_>,
) -> Option<Newest<'a>> {
    let beats = |one: usize, other: usize| {
        let is_later_newer = compare(&heads[one.min(other)], &heads[one.max(other)], all, context);
        is_later_newer.map(|is_later_newer| is_later_newer == (one > other))
    };
    let others = |one: usize| (0..heads.len()).rev().filter(move |&other| other != one);
    let is_unbeaten = |one: &usize| others(*one).all(|other| beats(*one, other) != Some(false));
    let best = (0..heads.len()).rfind(is_unbeaten).or(heads.len().checked_sub(1))?;
    Some(match others(best).find(|&other| beats(best, other) != Some(true)) {
        Some(other) => {
            Newest::unsettled(heads[best].newest.candidate, heads[other].newest.candidate)
        }
        None => heads[best].newest,
    })
}

/// Whether the series that was written to later is the newer. `None` if nothing settles it.
fn compare(
    earlier: &Head<'_>,
    later: &Head<'_>,
    all: &[&Candidate],
    context: &Context<'_>,
) -> Option<bool> {
    let (a, b) = (earlier.newest.candidate, later.newest.candidate);
    let is_beside_model = |model: &Candidate, other: &Candidate| {
        let is_variant = context.is_hugging_face
            && !other.place.is_numbered()
            && other.place.claim == Claim::None;
        names::is_usual_model(&model.name) && (is_variant || names::is_secondary(&other.name))
    };
    if is_beside_model(a, b) || is_beside_model(b, a) {
        return Some(is_beside_model(b, a));
    }
    let distance = distance(a, b, all);
    if a.place.is_published() || b.place.is_published() {
        return Some(
            b.place.is_published() || (distance != Distance::Together && !has_arrived_after(a, b)),
        );
    }
    if are_two_networks(earlier, later) {
        return None;
    }
    if let Some((before, after)) =
        a.place.step.zip(b.place.step).filter(|(before, after)| before != after)
    {
        return match distance {
            _ if after > before => Some(true),
            _ if b.place.claim == Claim::Best || has_arrived_after(a, b) => Some(false),
            Distance::Together => Some(false),
            Distance::Close => None,
            Distance::Apart => Some(true),
        };
    }
    let (claim_a, claim_b) = (claim(a, b), claim(b, a));
    let is_plain_pair = claim_a == claim_b && a.place.is_numbered() == b.place.is_numbered();
    match distance {
        _ if has_arrived_after(a, b) && distance != Distance::Together => None,
        Distance::Apart => Some(true),
        Distance::Close if claim_b == Claim::Initial && claim_a != claim_b => Some(false),
        Distance::Close => {
            Some(true).filter(|_| !is_plain_pair || b.span.idle_after(&a.span).usual > HICCUP)
        }
        Distance::Together if claim_a != claim_b => Some(claim_b > claim_a),
        // Such as `last` and `final`, which are one save.
        Distance::Together if claim_a == Claim::Latest => Some(true),
        Distance::Together => {
            // If a series has real times, the other name was saved with its newest.
            let has_real_times =
                |head: &Head| head.members.len() > 1 && !Timeline(&head.members).is_unbroken();
            let numbered = if b.place.is_numbered() { later } else { earlier };
            (!is_plain_pair && has_real_times(numbered)).then_some(b.place.is_numbered())
        }
    }
}

/// Beside `policy_100.pt`, `policy.pt` is the latest.
fn claim(one: &Candidate, other: &Candidate) -> Claim {
    let is_unnumbered_twin = other
        .place
        .series
        .strip_prefix(&*one.place.series)
        .is_some_and(|rest| rest.starts_with('_'))
        && !one.place.is_numbered()
        && other.place.is_numbered();
    if one.place.claim == Claim::None && is_unnumbered_twin {
        Claim::Latest
    } else {
        one.place.claim
    }
}

fn distance(earlier: &Candidate, later: &Candidate, all: &[&Candidate]) -> Distance {
    let first = all.partition_point(|one| one.time() < earlier.time());
    let between = Timeline(&all[first..all.partition_point(|one| one.time() <= later.time())]);
    match () {
        _ if between.last_stretch().0.len() < between.0.len() => Distance::Apart,
        _ if between.is_unbroken() => Distance::Together,
        _ if between.duration() > PAUSE => Distance::Apart,
        _ => Distance::Close,
    }
}

/// Such as an online and a target network: a word says so, or they have a step in common.
fn are_two_networks(one: &Head<'_>, other: &Head<'_>) -> bool {
    let (a, b) = (one.newest.candidate, other.newest.candidate);
    if names::is_secondary(a.entry()) != names::is_secondary(b.entry()) {
        return true;
    }
    let are_copies =
        [a, b].iter().any(|head| matches!(head.place.claim, Claim::Best | Claim::Latest));
    let ranks =
        || HashSet::<&[u64]>::from_iter(one.members.iter().map(|member| member.place.rank()));
    !are_copies && !a.place.rank().is_empty() && {
        let ranks = ranks();
        other.members.iter().any(|member| ranks.contains(member.place.rank()))
    }
}

/// A name with `*` for each number.
pub(super) fn pattern_of(name: &str) -> String {
    let mut pattern: Vec<char> =
        name.chars().map(|c| if c.is_ascii_digit() { '*' } else { c }).collect();
    pattern.dedup_by(|a, b| *a == '*' && *b == '*');
    pattern.into_iter().collect()
}

/// Names both, and says how to choose.
pub(super) fn unsettled(folder: &Path, one: &Candidate, other: &Candidate) -> Error {
    let (a, b) = (&one.name, &other.name);
    let example = if names::is_secondary(a) { other } else { one };
    let numbered = pattern_of(names::stem(example.entry()));
    let pattern =
        folder.join(if numbered.ends_with('*') { numbered } else { pattern_of(example.entry()) });
    let (folder, pattern) = (folder.display(), pattern.display());
    let is_one_series = one.place.series == other.place.series;
    let has_same_step = !one.place.rank().is_empty() && one.place.rank() == other.place.rank();
    match () {
        _ if is_one_series && has_same_step => {
            error!(
                Mismatch,
                "{folder}: `{a}` and `{b}` have the same step; name one series, with `*` for \
                 its step"
            )
        }
        _ if is_one_series => error!(
            Mismatch,
            "{folder}: names and times do not settle whether `{a}` or `{b}` is newer; name one, or \
             remove the older"
        ),
        _ if has_same_step => {
            error!(
                Mismatch,
                "{folder}: `{a}` and `{b}` have the same step; name one series, as in '{pattern}'"
            )
        }
        _ => error!(
            Mismatch,
            "{folder}: `{a}` and `{b}` may be two networks, or nothing says which is newer; name \
             one, as in '{pattern}'"
        ),
    }
}
