//! What each number in a checkpoint's name is: a step, a score, a date, or part of what it is called.

use super::tokens::{Kind, Token};

/// What trainers count, from the coarsest. A label may end in one of these, as `timestep` does.
pub(super) const COUNTERS: [&[&str]; 3] =
    [&["epoch", "episode", "ep"], &["step"], &["iter", "iteration", "it", "update", "frame"]];
pub(super) const STEP: usize = 1;
/// A number after one of these need not rise.
const SCORES: [&str; 18] = [
    "reward", "rew", "r", "return", "score", "loss", "acc", "accuracy", "val", "eval", "metric",
    "mean", "elo", "lr", "ppl", "error", "rate", "temp",
];
/// A number after one of these tells one network from another.
const IDENTIFIERS: [&str; 6] = ["seed", "rank", "fold", "trial", "worker", "size"];

/// So may a single digit after one of these, as in `agent_0_1100`.
pub(super) const NETWORKS: [&str; 7] = ["q", "qf", "critic", "agent", "player", "expert", "env"];

/// What one number of a name is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Meaning {
    /// A word, or a number that is part of what the network is called.
    Identifier,
    Score,
    Date,
    Counter(usize),
    Bare,
}

pub(super) fn meanings(tokens: &[Token<'_>]) -> Vec<Meaning> {
    let meaning = |(at, token): (usize, &Token<'_>)| match token.kind {
        Kind::Word => Meaning::Identifier,
        _ if IDENTIFIERS.contains(&label_of(tokens, at)) => Meaning::Identifier,
        Kind::Digits(..10.0)
            if NETWORKS.contains(&label_of(tokens, at))
                && tokens[at + 1..].iter().any(|later| later.value().is_some()) =>
        {
            Meaning::Identifier
        }
        _ if SCORES.contains(&label_of(tokens, at)) || token.is_negative() => Meaning::Score,
        // One as large as this is a Unix time.
        Kind::Hash | Kind::Fraction(..1e9) => Meaning::Score,
        _ => Meaning::Bare,
    };
    let mut meanings: Vec<Meaning> = tokens.iter().enumerate().map(meaning).collect();

    for mark in [mark_date, mark_counters, mark_clock_times, mark_attached] {
        mark(tokens, &mut meanings);
    }
    meanings
}

/// The first date, with its time of day.
fn mark_date(tokens: &[Token<'_>], meanings: &mut [Meaning]) {
    if let Some(start) = (0..tokens.len()).find(|&at| {
        date(&tokens[at..]).is_some() && !is_counter(label_of(tokens, at)) && !is_count(tokens, at)
    }) {
        let days = if tokens[start].text.len() == 8 { 1 } else { 3 };
        // Hours, minutes and seconds follow, perhaps after a `T`.
        let first = start + days + usize::from(word(tokens, start + days) == "t");
        let is_time = |token: &&Token<'_>| {
            token.value().is_some()
                && matches!(token.text.split('.').next().map(str::len), Some(2 | 6))
        };
        let end = first + tokens[first..].iter().take(3).take_while(is_time).count();
        (start..end)
            .filter(|&at| word(tokens, at).is_empty())
            .for_each(|at| meanings[at] = Meaning::Date);
    }
}

/// For each kind of counter, the one number that has its label.
fn mark_counters(tokens: &[Token<'_>], meanings: &mut [Meaning]) {
    for (counter, labels) in COUNTERS.iter().enumerate() {
        let is_label = |word: &str| labels.iter().any(|label| is_form_of(word, label));
        let free = |at: &usize| {
            tokens[*at].value().is_some()
                && !matches!(meanings[*at], Meaning::Date | Meaning::Counter(_))
        };
        // In `model_1000_steps_450` the plural counts what stands before it.
        let counts = |at: &usize| {
            let is_assigned = tokens.get(at + 2).is_some_and(|next| next.before == "=");
            is_label(word(tokens, at + 1))
                && word(tokens, at + 1).ends_with('s')
                && !is_assigned
                && meanings[*at] == Meaning::Bare
        };
        let all = || (0..tokens.len()).filter(free);
        let before_label =
            || all().find(|at| is_label(word(tokens, at + 1)) && meanings[*at] == Meaning::Bare);
        let found = all()
            .find(counts)
            .or(all().find(|&at| is_label(label_of(tokens, at))))
            .or_else(before_label);
        // The number may be several groups of digits.
        if let Some(at) = found {
            let is_group = |at: &usize| {
                is_group(&tokens[*at]) && *at > 0 && tokens[at - 1].digits(&[1, 2, 3]).is_some()
            };
            meanings[(0..=at).rev().find(|at| !is_group(at)).unwrap_or(at)] =
                Meaning::Counter(counter);
        }
    }
}

/// A time of day, or a date with no year, starts again from zero.
fn mark_clock_times(tokens: &[Token<'_>], meanings: &mut [Meaning]) {
    for at in 1..tokens.len() {
        let is_pair = tokens[at - 1..=at].iter().all(|token| token.digits(&[2]).is_some());
        if is_pair && ["-", ":"].contains(&tokens[at].before) && meanings[at] == Meaning::Bare {
            meanings[at - 1..=at]
                .iter_mut()
                .filter(|one| **one == Meaning::Bare)
                .for_each(|one| *one = Meaning::Score);
        }
    }
}

/// In front of a counter, the numbers of `q1`, `ppo2` and `resnet50` are part of a name.
fn mark_attached(tokens: &[Token<'_>], meanings: &mut [Meaning]) {
    let is_attached = |at: usize| tokens[at].before.is_empty() && !label_of(tokens, at).is_empty();
    let counts = |at: usize| match meanings[at] {
        Meaning::Bare => !is_attached(at),
        meaning => matches!(meaning, Meaning::Counter(_)),
    };
    let last = (0..tokens.len()).rfind(|&at| counts(at)).unwrap_or(0);
    for (at, meaning) in meanings[..last].iter_mut().enumerate() {
        if *meaning == Meaning::Bare && is_attached(at) {
            *meaning = Meaning::Identifier;
        }
    }
}

/// The word at a position, or none.
fn word<'a>(tokens: &[Token<'a>], at: usize) -> &'a str {
    tokens.get(at).filter(|token| token.kind == Kind::Word).map_or("", |token| token.text)
}

fn label_of<'a>(tokens: &[Token<'a>], at: usize) -> &'a str {
    at.checked_sub(1).map_or("", |before| word(tokens, before))
}

fn is_form_of(word: &str, label: &str) -> bool {
    let singular = word.strip_suffix('s').filter(|_| label.len() > 2).unwrap_or(word);
    singular == label || (label.len() > 3 && label != "iter" && singular.ends_with(label))
}

/// As in `20001024_steps`.
fn is_count(tokens: &[Token<'_>], at: usize) -> bool {
    let next = word(tokens, at + 1);
    is_counter(next) && (next.ends_with('s') || at + 2 == tokens.len())
}

fn is_counter(word: &str) -> bool {
    COUNTERS.iter().copied().flatten().any(|label| is_form_of(word, label))
}

/// Three digits that may go on with the number before them, as in `900_000`.
fn is_group(token: &Token<'_>) -> bool {
    token.digits(&[3]).is_some() && ["_", ",", "'", " "].contains(&token.before)
}

/// The number at `at` with its groups of digits joined, and how many tokens that takes.
pub(super) fn joined(tokens: &[Token<'_>], at: usize) -> Option<(f64, usize)> {
    let value = tokens[at].value()?;
    let groups = tokens[at + 1..].iter().take_while(|token| is_group(token));
    let count = groups.clone().count();
    let is_possible = count == 0
        || (tokens[at].digits(&[1, 2, 3]).is_some() && !tokens[at].text.starts_with('0'));
    is_possible.then(|| {
        (groups.fold(value, |sum, group| sum * 1e3 + group.value().unwrap_or(0.0)), count + 1)
    })
}

/// The number at `at` alone, unless what follows can only be its groups of digits.
pub(super) fn apart(tokens: &[Token<'_>], at: usize) -> Option<(f64, usize)> {
    let count = joined(tokens, at).map_or(1, |joined| joined.1);
    let is_grouped = count > 2
        || (count == 2 && (tokens[at + 1].text.starts_with('0') || tokens[at + 1].before == ","));
    Some((tokens[at].value()?, 1)).filter(|_| !is_grouped)
}

pub(super) fn certain_value(tokens: &[Token<'_>], at: usize) -> Option<u64> {
    let value = match (joined(tokens, at), apart(tokens, at)) {
        (Some(one), Some(other)) => Some(one).filter(|one| *one == other),
        (one, other) => one.or(other),
    };
    value.map(|value| value.0).filter(|value| value.fract() == 0.0).map(|value| value as u64)
}

/// A date at the start of `tokens` as `YYYYMMDD`, with the month first and with the day first.
pub(super) fn date(tokens: &[Token<'_>]) -> Option<[Option<f64>; 2]> {
    let checked = |year: f64, month: f64, day: f64| {
        let is_date = (1990.0..2100.0).contains(&year)
            && (1.0..=12.0).contains(&month)
            && (1.0..=31.0).contains(&day);
        is_date.then_some(year * 1e4 + month * 1e2 + day)
    };
    let ways = match tokens {
        [whole, ..] if whole.text.len() == 8 => {
            let all = whole.digits(&[8])?;
            [checked((all / 1e4).floor(), (all / 1e2).floor() % 1e2, all % 1e2); 2]
        }
        [year, month, day, ..] if year.text.len() == 4 => {
            [checked(year.digits(&[4])?, month.digits(&[1, 2])?, day.digits(&[1, 2])?); 2]
        }
        [one, other, year, ..] => {
            let (one, other, year) =
                (one.digits(&[1, 2])?, other.digits(&[1, 2])?, year.digits(&[4])?);
            [checked(year, one, other), checked(year, other, one)]
        }
        _ => return None,
    };
    Some(ways).filter(|ways| ways.iter().any(Option::is_some))
}
