//! Classifies each number in a checkpoint's name as a counter, a score, a date or an identifier.

use super::tokens::{Token, TokenKind};
use NumberRole::{Counter, Date, Identifier, Score, Unlabelled};

/// The labels of what trainers count, coarsest first. A word may end in one, as `timestep` does.
pub(super) const COUNTERS: [&[&str]; 3] =
    [&["epoch", "episode", "ep"], &["step"], &["iter", "iteration", "it", "update", "frame"]];
/// The index of steps in `COUNTERS`.
pub(super) const STEP: usize = 1;
/// A number after one of these words is a metric or a hyperparameter, and need not rise.
const SCORES: [&str; 18] = [
    "reward", "rew", "r", "return", "score", "loss", "acc", "accuracy", "val", "eval", "metric",
    "mean", "elo", "lr", "ppl", "error", "rate", "temp",
];
/// A number after one of these tells one network from another.
const IDENTIFIERS: [&str; 6] = ["seed", "rank", "fold", "trial", "worker", "size"];

/// A single digit after one of these may tell networks apart too, as in `agent_0_1100`.
pub(super) const NETWORKS: [&str; 7] = ["q", "qf", "critic", "agent", "player", "expert", "env"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum NumberRole {
    /// A word, or a number that is part of what the network is called.
    Identifier,
    /// A metric, a hash or a time of day, which differs between saves and does not order them.
    Score,
    Date,
    /// A labelled count, with its index in `COUNTERS`.
    Counter(usize),
    Unlabelled,
}

pub(super) fn roles(tokens: &[Token<'_>]) -> Vec<NumberRole> {
    let role = |(at, token): (usize, &Token<'_>)| match token.kind {
        TokenKind::Word => Identifier,
        _ if IDENTIFIERS.contains(&label_of(tokens, at)) => Identifier,
        TokenKind::Digits(..10.0)
            if NETWORKS.contains(&label_of(tokens, at))
                && tokens[at + 1..].iter().any(|later| later.value().is_some()) =>
        {
            Identifier
        }
        _ if SCORES.contains(&label_of(tokens, at)) || token.is_negative() => Score,
        // A fraction from 1e9 up is a Unix time, which does give an order.
        TokenKind::Hash | TokenKind::Fraction(..1e9) => Score,
        _ => Unlabelled,
    };
    let mut roles: Vec<NumberRole> = tokens.iter().enumerate().map(role).collect();

    for mark in [mark_date, mark_counters, mark_clock_times, mark_identifiers] {
        mark(tokens, &mut roles);
    }
    roles
}

/// Marks the first date, with its time of day.
fn mark_date(tokens: &[Token<'_>], roles: &mut [NumberRole]) {
    if let Some(start) = (0..tokens.len()).find(|&at| {
        date(&tokens[at..]).is_some()
            && !is_counter(label_of(tokens, at))
            && !is_followed_by_label(tokens, at)
    }) {
        let days = if tokens[start].text.len() == 8 { 1 } else { 3 };
        // Hours, minutes and seconds follow, perhaps after a `T`.
        let first = start + days + usize::from(word(tokens, start + days) == "t");
        let is_time = |token: &&Token<'_>| {
            token.value().is_some()
                && matches!(token.text.split('.').next().map(str::len), Some(2 | 6))
        };
        let end = first + tokens[first..].iter().take(3).take_while(is_time).count();
        (start..end).filter(|&at| word(tokens, at).is_empty()).for_each(|at| roles[at] = Date);
    }
}

fn mark_counters(tokens: &[Token<'_>], roles: &mut [NumberRole]) {
    for (counter, labels) in COUNTERS.iter().enumerate() {
        let is_label = |word: &str| labels.iter().any(|label| is_form_of(word, label));
        let free =
            |at: &usize| tokens[*at].value().is_some() && !matches!(roles[*at], Date | Counter(_));
        // In `model_1000_steps_450` the plural counts what stands before it.
        let counts = |at: &usize| {
            let is_assigned = tokens.get(at + 2).is_some_and(|next| next.separator == "=");
            is_label(word(tokens, at + 1))
                && word(tokens, at + 1).ends_with('s')
                && !is_assigned
                && roles[*at] == Unlabelled
        };
        let all = || (0..tokens.len()).filter(free);
        let before_label =
            || all().find(|at| is_label(word(tokens, at + 1)) && roles[*at] == Unlabelled);
        let found = all()
            .find(counts)
            .or(all().find(|&at| is_label(label_of(tokens, at))))
            .or_else(before_label);
        // The number may be several groups of digits.
        if let Some(at) = found {
            let continues = |&at: &usize| {
                at > 0 && is_digit_group(&tokens[at]) && tokens[at - 1].digits(&[1, 2, 3]).is_some()
            };
            roles[(0..=at).rev().find(|at| !continues(at)).unwrap_or(at)] = Counter(counter);
        }
    }
}

/// Marks a time of day or a date with no year as a score, since it wraps around.
fn mark_clock_times(tokens: &[Token<'_>], roles: &mut [NumberRole]) {
    for at in 1..tokens.len() {
        let is_pair = tokens[at - 1..=at].iter().all(|token| token.digits(&[2]).is_some());
        if is_pair && ["-", ":"].contains(&tokens[at].separator) && roles[at] == Unlabelled {
            roles[at - 1..=at]
                .iter_mut()
                .filter(|one| **one == Unlabelled)
                .for_each(|one| *one = Score);
        }
    }
}

/// Before a counter, the numbers in `q1`, `ppo2` and `resnet50` are marked as identifiers.
fn mark_identifiers(tokens: &[Token<'_>], roles: &mut [NumberRole]) {
    let is_attached =
        |at: usize| tokens[at].separator.is_empty() && !label_of(tokens, at).is_empty();
    let counts = |at: usize| match roles[at] {
        Unlabelled => !is_attached(at),
        role => matches!(role, Counter(_)),
    };
    let last = (0..tokens.len()).rfind(|&at| counts(at)).unwrap_or(0);
    for (at, role) in roles[..last].iter_mut().enumerate() {
        if *role == Unlabelled && is_attached(at) {
            *role = Identifier;
        }
    }
}

/// The word at a position, or an empty string.
fn word<'a>(tokens: &[Token<'a>], at: usize) -> &'a str {
    tokens.get(at).filter(|token| token.kind == TokenKind::Word).map_or("", |token| token.text)
}

fn label_of<'a>(tokens: &[Token<'a>], at: usize) -> &'a str {
    at.checked_sub(1).map_or("", |before| word(tokens, before))
}

fn is_form_of(word: &str, label: &str) -> bool {
    let singular = word.strip_suffix('s').filter(|_| label.len() > 2).unwrap_or(word);
    singular == label || (label.len() > 3 && label != "iter" && singular.ends_with(label))
}

/// Whether a counter's label follows the number, as in `20001024_steps`, which is then no date.
fn is_followed_by_label(tokens: &[Token<'_>], at: usize) -> bool {
    let next = word(tokens, at + 1);
    is_counter(next) && (next.ends_with('s') || at + 2 == tokens.len())
}

fn is_counter(word: &str) -> bool {
    COUNTERS.iter().copied().flatten().any(|label| is_form_of(word, label))
}

/// Whether the token may be a thousands group of the number before it, as in `900_000`.
fn is_digit_group(token: &Token<'_>) -> bool {
    token.digits(&[3]).is_some() && ["_", ",", "'", " "].contains(&token.separator)
}

/// Reads the number at `at` with its thousands groups. Gives it and its length in tokens.
pub(super) fn read_grouped(tokens: &[Token<'_>], at: usize) -> Option<(f64, usize)> {
    let value = tokens[at].value()?;
    let groups = tokens[at + 1..].iter().take_while(|token| is_digit_group(token));
    let count = groups.clone().count();
    let is_possible = count == 0
        || (tokens[at].digits(&[1, 2, 3]).is_some() && !tokens[at].text.starts_with('0'));
    is_possible.then(|| {
        (groups.fold(value, |sum, group| sum * 1e3 + group.value().unwrap_or(0.0)), count + 1)
    })
}

/// Reads the number at `at` alone, unless what follows can only be its thousands groups.
pub(super) fn read_alone(tokens: &[Token<'_>], at: usize) -> Option<(f64, usize)> {
    let count = read_grouped(tokens, at).map_or(1, |(_, length)| length);
    let is_grouped = count > 2
        || (count == 2
            && (tokens[at + 1].text.starts_with('0') || tokens[at + 1].separator == ","));
    Some((tokens[at].value()?, 1)).filter(|_| !is_grouped)
}

pub(super) fn unambiguous_integer(tokens: &[Token<'_>], at: usize) -> Option<u64> {
    let value = match (read_grouped(tokens, at), read_alone(tokens, at)) {
        (Some(one), Some(other)) => Some(one).filter(|one| *one == other),
        (one, other) => one.or(other),
    };
    value.map(|value| value.0).filter(|value| value.fract() == 0.0).map(|value| value as u64)
}

/// Reads a date at the start of `tokens` as `YYYYMMDD`, both month first and day first.
pub(super) fn date(tokens: &[Token<'_>]) -> Option<[Option<f64>; 2]> {
    let checked = |year: f64, month: f64, day: f64| {
        let is_date = (1990.0..2100.0).contains(&year)
            && (1.0..=12.0).contains(&month)
            && (1.0..=31.0).contains(&day);
        is_date.then_some(year * 1e4 + month * 1e2 + day)
    };
    let readings = match tokens {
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
    Some(readings).filter(|readings| readings.iter().any(Option::is_some))
}
