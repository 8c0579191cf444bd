//! Cutting a name into words and numbers, as people write them.

/// A word, or a number with what it is written like.
#[derive(Clone, Copy, Debug)]
pub(super) struct Token<'a> {
    pub(super) text: &'a str,
    /// What stands between it and the token before.
    pub(super) before: &'a str,
    pub(super) kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Word,
    /// Such as `9f3a`: it tells files apart, and does not order them.
    Hash,
    /// Digits alone.
    Digits(f64),
    /// `1.5M`, `900k` or `5e+05`.
    Scaled(f64),
    /// `0.93`, or `1e-4`.
    Fraction(f64),
}

impl Token<'_> {
    pub(super) fn value(&self) -> Option<f64> {
        match self.kind {
            Kind::Digits(value) | Kind::Scaled(value) | Kind::Fraction(value) => Some(value),
            Kind::Word | Kind::Hash => None,
        }
    }

    /// Its value, if it is digits of one of these lengths.
    pub(super) fn digits(&self, lengths: &[usize]) -> Option<f64> {
        self.value()
            .filter(|_| matches!(self.kind, Kind::Digits(_)) && lengths.contains(&self.text.len()))
    }

    /// As in `reward_-200`. A lone dash only separates.
    pub(super) fn is_negative(&self) -> bool {
        self.before.len() > 1 && self.before.ends_with('-')
    }
}

/// `name` is in lower case.
pub(super) fn tokens(name: &str) -> Vec<Token<'_>> {
    let (mut found, mut rest) = (Vec::new(), name);
    while let Some(start) = rest.find(char::is_alphanumeric) {
        let (before, from) = rest.split_at(start);
        let starts_a_part = found.is_empty() || !before.is_empty();
        let is_dotted_on =
            before == "." && found.last().is_some_and(|last: &Token| last.value().is_some());
        let (length, kind) =
            match (number(from, is_dotted_on), leading(from, char::is_alphanumeric)) {
                (Some((length, kind)), part) if length >= part => (length, kind),
                (_, part) if starts_a_part && is_hash(&from[..part]) => (part, Kind::Hash),
                (Some(number), _) => number,
                (None, _) => {
                    (leading(from, |c| c.is_alphanumeric() && !c.is_ascii_digit()), Kind::Word)
                }
            };
        found.push(Token { text: &from[..length], before, kind });
        rest = &from[length..];
    }
    found
}

fn leading(text: &str, is_in: impl Fn(char) -> bool) -> usize {
    text.find(|c| !is_in(c)).unwrap_or(text.len())
}

/// The number that a text starts with, and its length.
fn number(text: &str, is_dotted_on: bool) -> Option<(usize, Kind)> {
    let digits = |from: usize| from + leading(&text[from..], |c| c.is_ascii_digit());
    let ends_part = |at: usize| !text[at..].starts_with(char::is_alphanumeric);
    let whole = Some(digits(0)).filter(|&length| length > 0)?;
    let fraction =
        text[whole..].starts_with('.').then(|| digits(whole + 1)).filter(|&end| end > whole + 1);
    // `2027.01.02` is three numbers.
    let is_dotted =
        |end: &usize| is_dotted_on || (text[*end..].starts_with('.') && digits(end + 1) > end + 1);
    let end = fraction.filter(|end| !is_dotted(end)).unwrap_or(whole);
    let value: f64 = text[..end].parse().ok()?;

    let units = [('k', 1e3), ('m', 1e6), ('b', 1e9)];
    if let Some((_, factor)) =
        units.iter().find(|unit| text[end..].starts_with(unit.0) && ends_part(end + 1))
    {
        return Some((end + 1, Kind::Scaled((value * factor).round())));
    }
    let exponent = ["e+", "e-", "e"]
        .iter()
        .find(|mark| text[end..].starts_with(**mark))
        .map(|mark| end + mark.len());
    if let Some(last) = exponent
        .map(|from| (from, digits(from)))
        .filter(|(from, last)| (1..=2).contains(&(last - from)) && ends_part(*last))
    {
        let value: f64 = text[..last.1].parse().ok()?;
        return Some((
            last.1,
            if value >= 1.0 { Kind::Scaled(value.round()) } else { Kind::Fraction(value) },
        ));
    }
    Some((end, if end > whole { Kind::Fraction(value) } else { Kind::Digits(value) }))
}

/// Letters and digits take turns in it, unlike in `e1000` or `dec31`.
fn is_hash(part: &str) -> bool {
    let bytes = part.as_bytes();
    let turns = bytes
        .windows(2)
        .filter(|pair| pair[0].is_ascii_digit() != pair[1].is_ascii_digit())
        .count();
    bytes.iter().all(u8::is_ascii_hexdigit) && bytes.len() >= 4 && turns >= 2
}
