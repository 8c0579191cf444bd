//! The newest of a location's checkpoints, whatever series they are of.

use super::candidate::Candidate;
use super::context::Context;
use super::names;
use super::place::Standing;
use super::series::{self, Newest, Timeline, has_arrived_after};
use crate::checkpoint::store::timeline::{PAUSE, Span};
use crate::error::{Error, error};
use std::collections::{HashMap, HashSet};
use std::path::Path;

/// Of a folder with more series than this, only the latest are compared.
const MOST_SERIES: usize = 16;

/// One series, and the newest of it.
struct Head<'a> {
    members: Vec<&'a Candidate>,
    newest: Newest<'a>,
}

/// How two checkpoints lie in time.
#[derive(Clone, Copy, PartialEq)]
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
            None => series::newest(&members, context),
        };
        Head { members, newest }
    };
    let mut heads: Vec<Head> = by_series.into_values().map(head).collect();
    heads.sort_by_key(|head| (head.newest.candidate.time(), &head.newest.candidate.name));
    heads.drain(..heads.len().saturating_sub(MOST_SERIES));

    let first = winner(&heads, all, context)?;
    // Statistics and snapshots of code come in the archives that checkpoints do.
    let is_other_data = |one: &Candidate| {
        names::is_archive(&one.name) && !one.place.is_numbered() && context.is_misfit(one)
    };
    if heads.len() == 1 || (first.rival.is_none() && !is_other_data(first.candidate)) {
        return Some(first);
    }
    heads.retain(|head| !context.is_misfit(head.newest.candidate));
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
    if outranks(a, b, context) || outranks(b, a, context) {
        return Some(outranks(b, a, context));
    }
    let at = |distance| match a.place.is_published() {
        true => Some(distance != Distance::Together && !is_copy_of_published(b, a, context)),
        false if b.place.is_published() => Some(true),
        false => compare_foreign(earlier, later, distance, context),
    };
    let (distance, if_together) = (distance(a, b, all), at(Distance::Together));
    let found = at(distance);
    let is_one_copy =
        || context.is_bridged(a.span, b.span, Span::of_writing) && distance == Distance::Apart;
    if found != if_together && is_one_copy() { if_together } else { found }
}

/// Whether the names alone put `one` first, whenever the two were written.
fn outranks(one: &Candidate, other: &Candidate, context: &Context<'_>) -> bool {
    let (own, theirs) = (one.place.standing, other.place.standing);
    let is_variant =
        context.is_hugging_face && !other.place.is_numbered() && theirs == Standing::None;
    let is_earlier_best =
        || theirs == Standing::Best && own != theirs && other.place.is_behind(&one.place);
    (names::is_usual_model(&one.name) && (is_variant || names::is_secondary(&other.name)))
        || (theirs == Standing::Older && own != theirs && other.place.rank().is_empty())
        || is_earlier_best()
}

/// People copy a checkpoint under another name, to save it from retention.
fn is_copy_of_published(one: &Candidate, newest: &Candidate, context: &Context<'_>) -> bool {
    let stamp = context.stamp(one);
    (stamp.generation.is_some()
        && (stamp.generation, stamp.step) <= (newest.generation(), newest.step()))
        || has_arrived_after(newest, one, context)
}

fn compare_foreign(
    earlier: &Head<'_>,
    later: &Head<'_>,
    distance: Distance,
    context: &Context<'_>,
) -> Option<bool> {
    let (a, b) = (earlier.newest.candidate, later.newest.candidate);
    if are_two_networks(earlier, later) {
        return None;
    }
    if let Some((before, after)) =
        a.place.step.zip(b.place.step).filter(|(before, after)| before != after)
    {
        return match distance {
            // Each of `stage1` and `stage2` counts its own steps.
            Distance::Together
                if names::words(&a.place.series).eq(names::words(&b.place.series)) =>
            {
                None
            }
            _ if after > before => Some(true),
            Distance::Together => Some(false),
            _ if has_arrived_after(a, b, context) => Some(false),
            Distance::Close => None,
            Distance::Apart => Some(true),
        };
    }
    let (standing_a, standing_b) = (standing(a, b), standing(b, a));
    let are_alike = standing_a == standing_b && a.place.is_numbered() == b.place.is_numbered();
    match distance {
        Distance::Close | Distance::Apart if has_arrived_after(a, b, context) => None,
        Distance::Apart => Some(true),
        // `last` and `final` are one save, and `latest_net_G` and `latest_net_D` are not.
        _ if are_alike => (standing_a == Standing::Latest
            && a.place.subject() == b.place.subject())
        .then_some(true),
        Distance::Close => Some(true),
        Distance::Together if standing_a != standing_b => Some(standing_b > standing_a),
        Distance::Together => {
            // If a series has real times, the other name was saved with its newest.
            let numbered = if b.place.is_numbered() { later } else { earlier };
            let has_real_times =
                numbered.members.len() > 1 && !Timeline(&numbered.members).is_unbroken();
            has_real_times.then_some(b.place.is_numbered())
        }
    }
}

/// Beside `policy_100.pt`, `policy.pt` is the latest.
fn standing(one: &Candidate, other: &Candidate) -> Standing {
    let is_unnumbered_twin = other
        .place
        .series
        .strip_prefix(&*one.place.series)
        .is_some_and(|rest| rest.starts_with('_'))
        && !one.place.is_numbered()
        && other.place.is_numbered();
    if one.place.standing == Standing::None && is_unnumbered_twin {
        Standing::Latest
    } else {
        one.place.standing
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
        [a, b].iter().any(|head| matches!(head.place.standing, Standing::Best | Standing::Latest));
    let ranks =
        || HashSet::<&[u64]>::from_iter(one.members.iter().map(|member| member.place.rank()));
    !are_copies && !a.place.rank().is_empty() && {
        let ranks = ranks();
        other.members.iter().any(|member| ranks.contains(member.place.rank()))
    }
}

/// A name with `*` for its numbers, but for those of `stage2` and `q1` in front of them.
pub(super) fn pattern_of(name: &str) -> String {
    let last = before_last_number(name).len();
    let mut pattern = String::new();
    for (at, c) in name.char_indices() {
        let is_attached = at < last && pattern.ends_with(char::is_alphanumeric);
        match c.is_ascii_digit() && !is_attached {
            true if pattern.ends_with('*') => {}
            true => pattern.push('*'),
            false => pattern.push(c),
        }
    }
    pattern
}

fn before_last_number(name: &str) -> &str {
    name.trim_end_matches(|c: char| !c.is_ascii_digit())
        .trim_end_matches(|c: char| c.is_ascii_digit())
}

/// Names both, and says how to choose.
pub(super) fn unsettled(folder: &Path, one: &Candidate, other: &Candidate) -> Error {
    let [a, b] =
        [one, other].map(|one| one.path.strip_prefix(folder).unwrap_or(&one.path).display());
    let is_told_by_digits = one.place.series != other.place.series
        && pattern_of(one.entry()) == pattern_of(other.entry());
    let [first, second] = [one, other].map(|one| {
        if is_told_by_digits {
            return one.folder().join([before_last_number(one.entry()), "*"].concat());
        }
        let numbered = pattern_of(names::stem(one.entry()));
        one.folder().join(if numbered.ends_with('*') { numbered } else { pattern_of(one.entry()) })
    });
    let cure = match first == second {
        true => "name one, or remove the other".into(),
        false => format!("name one, as in '{}' or '{}'", first.display(), second.display()),
    };
    let doubt = match one.place.series == other.place.series {
        _ if !one.place.rank().is_empty() && one.place.rank() == other.place.rank() => {
            "have the same step"
        }
        true => "could each be the newest, by their names and times",
        false => "may be two networks, or nothing says which is newer",
    };
    error!(Mismatch, "{}: `{a}` and `{b}` {doubt}; {cure}", folder.display())
}
