//! Finds the newest of a location's checkpoints, by comparing the newest of each series.

use super::candidate::Candidate;
use super::facts::FolderFacts;
use super::names;
use super::parsed_name::Recency;
use super::series::{self, Newest, Timeline, has_arrived_after};
use crate::checkpoint::Reader;
use crate::checkpoint::store::timeline::{SAVE_GAP, WriteSpan};
use crate::error::{Error, error};
use std::collections::{HashMap, HashSet};
use std::path::Path;

/// Of a folder with more series than this, only the latest are compared.
const MAX_SERIES: usize = 16;

struct Series<'a> {
    members: Vec<&'a Candidate>,
    newest: Newest<'a>,
}

/// How far apart two checkpoints were written.
#[derive(Clone, Copy, PartialEq)]
enum TimeGap {
    /// They belong to one save, or to one copy, whose times say nothing of their order.
    SameBurst,
    Short,
    Long,
}

/// `all` must be sorted by time.
pub(super) fn newest<'a>(all: &[&'a Candidate], facts: &FolderFacts<'_>) -> Option<Newest<'a>> {
    let mut by_series: HashMap<&str, Vec<&Candidate>> = HashMap::new();
    for run in all.chunk_by(|a, b| a.parsed.series == b.parsed.series) {
        by_series.entry(&run[0].parsed.series).or_default().extend(run);
    }
    let with_newest = |members: Vec<&'a Candidate>| {
        let announced = members.iter().find(|one| facts.announced == Some(&one.path));
        let newest = match announced {
            // A stale view of the state file must not take a follower back.
            Some(named) => {
                let is_ahead = |one: &&&Candidate| {
                    one.sort_key() > named.sort_key() && one.time() > named.time()
                };
                Newest::certain(members.iter().rfind(is_ahead).unwrap_or(named))
            }
            None => series::newest(&members, facts),
        };
        Series { members, newest }
    };
    let mut series: Vec<Series> = by_series.into_values().map(with_newest).collect();
    series.sort_by_key(|one| (one.newest.candidate.time(), &one.newest.candidate.name));
    series.drain(..series.len().saturating_sub(MAX_SERIES));

    let first = newest_of_series(&series, all, facts)?;
    // An `.npz` or a `.zip` may also hold statistics or a snapshot of the code.
    let is_other_data = |one: &Candidate| {
        names::is_archive(&one.name) && !one.parsed.is_numbered() && facts.is_incompatible(one)
    };
    if series.len() == 1 || (first.rival.is_none() && !is_other_data(first.candidate)) {
        return Some(first);
    }
    series.retain(|one| !facts.is_incompatible(one.newest.candidate));
    newest_of_series(&series, all, facts).or(Some(first))
}

/// The checkpoint that is newer than every other series' newest. `series` must be sorted by time.
fn newest_of_series<'a>(
    series: &[Series<'a>],
    all: &[&'a Candidate],
    facts: &FolderFacts<'_>,
) -> Option<Newest<'a>> {
    let beats = |one: usize, other: usize| {
        let is_later_newer = compare(&series[one.min(other)], &series[one.max(other)], all, facts);
        is_later_newer.map(|is_later_newer| is_later_newer == (one > other))
    };
    let others = |one: usize| (0..series.len()).rev().filter(move |&other| other != one);
    let is_unbeaten = |one: &usize| others(*one).all(|other| beats(*one, other) != Some(false));
    let best = (0..series.len()).rfind(is_unbeaten).or(series.len().checked_sub(1))?;
    Some(match others(best).find(|&other| beats(best, other) != Some(true)) {
        Some(other) => {
            Newest::ambiguous(series[best].newest.candidate, series[other].newest.candidate)
        }
        None => series[best].newest,
    })
}

/// Whether the series that was written to later is the newer. `None` if nothing settles it.
fn compare(
    earlier: &Series<'_>,
    later: &Series<'_>,
    all: &[&Candidate],
    facts: &FolderFacts<'_>,
) -> Option<bool> {
    let (a, b) = (earlier.newest.candidate, later.newest.candidate);
    if outranks(a, b, facts) || outranks(b, a, facts) {
        return Some(outranks(b, a, facts));
    }
    let at = |gap| match a.parsed.is_published() {
        true => Some(gap != TimeGap::SameBurst && !is_copy_of_published(b, a, facts)),
        false if b.parsed.is_published() => Some(true),
        false => compare_foreign(earlier, later, gap, facts),
    };
    let (gap, if_same_burst) = (time_gap(a, b, all), at(TimeGap::SameBurst));
    let found = at(gap);
    let is_one_copy =
        || facts.is_gap_filled(a.span, b.span, WriteSpan::of_writing) && gap == TimeGap::Long;
    if found != if_same_burst && is_one_copy() { if_same_burst } else { found }
}

/// Whether the names alone put `one` first, whenever the two were written.
fn outranks(one: &Candidate, other: &Candidate, facts: &FolderFacts<'_>) -> bool {
    let (own, theirs) = (one.parsed.recency, other.parsed.recency);
    let is_variant =
        facts.is_hugging_face && !other.parsed.is_numbered() && theirs == Recency::Unmarked;
    let is_earlier_best =
        || theirs == Recency::Best && own != theirs && other.parsed.is_behind(&one.parsed);
    (names::is_standard_name(&one.name) && (is_variant || names::is_secondary(&other.name)))
        || (theirs == Recency::Older && own != theirs && other.sort_key().is_empty())
        || is_earlier_best()
}

/// People copy a published checkpoint under another name, to save it from retention.
fn is_copy_of_published(one: &Candidate, newest: &Candidate, facts: &FolderFacts<'_>) -> bool {
    let header = Reader::peek(&one.path).map(|(_, header)| header).unwrap_or_default();
    (header.generation.is_some()
        && (header.generation, header.step) <= (newest.generation(), newest.step()))
        || has_arrived_after(newest, one, facts)
}

/// Does the work of `compare` for checkpoints that no `Publisher` named.
fn compare_foreign(
    earlier: &Series<'_>,
    later: &Series<'_>,
    gap: TimeGap,
    facts: &FolderFacts<'_>,
) -> Option<bool> {
    let (a, b) = (earlier.newest.candidate, later.newest.candidate);
    if are_two_networks(earlier, later) {
        return None;
    }
    if let Some((before, after)) =
        a.parsed.step.zip(b.parsed.step).filter(|(before, after)| before != after)
    {
        let differ_in_digits = names::words(&a.parsed.series).eq(names::words(&b.parsed.series));
        return match gap {
            // Each of `stage1` and `stage2` counts its own steps.
            TimeGap::SameBurst if differ_in_digits => None,
            _ if after > before => Some(true),
            TimeGap::SameBurst => Some(false),
            _ if has_arrived_after(a, b, facts) => Some(false),
            TimeGap::Short => None,
            TimeGap::Long => Some(true),
        };
    }
    let (recency_a, recency_b) = (relative_recency(a, b), relative_recency(b, a));
    let are_alike = recency_a == recency_b && a.parsed.is_numbered() == b.parsed.is_numbered();
    match gap {
        TimeGap::Short | TimeGap::Long if has_arrived_after(a, b, facts) => None,
        TimeGap::Long => Some(true),
        // `last` and `final` are one save, and `latest_net_G` and `latest_net_D` are not.
        _ if are_alike => (recency_a == Recency::Latest
            && a.parsed.network_words() == b.parsed.network_words())
        .then_some(true),
        TimeGap::Short => Some(true),
        TimeGap::SameBurst if recency_a != recency_b => Some(recency_b > recency_a),
        TimeGap::SameBurst => {
            // If the series has a trainer's times, the other file was saved with its newest.
            let numbered = if b.parsed.is_numbered() { later } else { earlier };
            let has_real_times =
                numbered.members.len() > 1 && !Timeline(&numbered.members).is_unbroken();
            has_real_times.then_some(b.parsed.is_numbered())
        }
    }
}

/// The recency that a name claims beside another: `policy.pt` is the latest beside `policy_100.pt`.
fn relative_recency(one: &Candidate, other: &Candidate) -> Recency {
    let (own, theirs) = (&one.parsed, &other.parsed);
    let is_stem =
        theirs.series.strip_prefix(&*own.series).is_some_and(|rest| rest.starts_with('_'));
    let is_unnumbered_twin = is_stem && !own.is_numbered() && theirs.is_numbered();
    if own.recency == Recency::Unmarked && is_unnumbered_twin {
        Recency::Latest
    } else {
        own.recency
    }
}

fn time_gap(earlier: &Candidate, later: &Candidate, all: &[&Candidate]) -> TimeGap {
    let first = all.partition_point(|one| one.time() < earlier.time());
    let between = Timeline(&all[first..all.partition_point(|one| one.time() <= later.time())]);
    match () {
        _ if between.last_burst().0.len() < between.0.len() => TimeGap::Long,
        _ if between.is_unbroken() => TimeGap::SameBurst,
        _ if between.duration() > SAVE_GAP => TimeGap::Long,
        _ => TimeGap::Short,
    }
}

/// Whether these are two networks, such as online and target, by a word or a shared step.
fn are_two_networks(one: &Series<'_>, other: &Series<'_>) -> bool {
    let (a, b) = (one.newest.candidate, other.newest.candidate);
    if names::is_secondary(a.entry()) != names::is_secondary(b.entry()) {
        return true;
    }
    let are_copies =
        [a, b].iter().any(|one| matches!(one.parsed.recency, Recency::Best | Recency::Latest));
    !are_copies && !a.sort_key().is_empty() && {
        let keys: HashSet<&[u64]> = one.members.iter().map(|member| member.sort_key()).collect();
        other.members.iter().any(|member| keys.contains(member.sort_key()))
    }
}

/// The name with `*` for its numbers, except for earlier ones in words such as `stage2` and `q1`.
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

/// The refusal for two checkpoints that may each be the newest. It says how to choose one.
pub(super) fn ambiguity_error(folder: &Path, one: &Candidate, other: &Candidate) -> Error {
    let [a, b] =
        [one, other].map(|one| one.path.strip_prefix(folder).unwrap_or(&one.path).display());
    let is_told_by_digits = one.parsed.series != other.parsed.series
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
    let doubt = match one.parsed.series == other.parsed.series {
        _ if !one.sort_key().is_empty() && one.sort_key() == other.sort_key() => {
            "have the same step"
        }
        true => "could each be the newest, by their names and times",
        false => "may be two networks, or nothing says which is newer",
    };
    error!(Mismatch, "{}: `{a}` and `{b}` {doubt}; {cure}", folder.display())
}
