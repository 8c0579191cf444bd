//! Splits a file name into words and numbers, in the forms in which people write them.

#[derive(Clone, Copy, Debug)]
pub(super) struct Token<'a> {
    pub(super) text: &'a str,
    /// The text between this token and the one before.
    pub(super) separator: &'a str,
    pub(super) kind: TokenKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum TokenKind {
    Word,
    /// Hexadecimal text such as `9f3a`, which tells files apart and does not order them.
    Hash,
    Digits(f64),
    /// `1.5M`, `900k` or `5e+05`.
    Scaled(f64),
    /// `0.93`, or `1e-4`.
    Fraction(f64),
}

impl Token<'_> {
    pub(super) fn value(&self) -> Option<f64> {
        match self.kind {
            TokenKind::Digits(value) | TokenKind::Scaled(value) | TokenKind::Fraction(value) => {
                Some(value)
            }
            TokenKind::Word | TokenKind::Hash => None,
        }
    }

    /// The value, if the token is plain digits of one of these lengths.
    pub(super) fn digits(&self, lengths: &[usize]) -> Option<f64> {
        self.value().filter(|_| {
            matches!(self.kind, TokenKind::Digits(_)) && lengths.contains(&self.text.len())
        })
    }

    /// Whether a minus sign precedes it, as in `reward_-200`. A dash alone is only a separator.
    pub(super) fn is_negative(&self) -> bool {
        self.separator.len() > 1 && self.separator.ends_with('-')
    }
}

/// `name` must be in lower case.
pub(super) fn tokenize(name: &str) -> Vec<Token<'_>> {
    let (mut found, mut rest) = (Vec::new(), name);
    while let Some(start) = rest.find(char::is_alphanumeric) {
        let (separator, from) = rest.split_at(start);
        let starts_a_part = found.is_empty() || !separator.is_empty();
        let follows_dotted_number =
            separator == "." && found.last().is_some_and(|last: &Token| last.value().is_some());
        let (length, kind) =
            match (number(from, follows_dotted_number), prefix_length(from, char::is_alphanumeric))
            {
                (Some((length, kind)), part) if length >= part => (length, kind),
                (_, part) if starts_a_part && is_hash(&from[..part]) => (part, TokenKind::Hash),
                (Some(number), _) => number,
                (None, _) => (
                    prefix_length(from, |c| c.is_alphanumeric() && !c.is_ascii_digit()),
                    TokenKind::Word,
                ),
            };
        found.push(Token { text: &from[..length], separator, kind });
        rest = &from[length..];
    }
    found
}

fn prefix_length(text: &str, is_in: impl Fn(char) -> bool) -> usize {
    text.find(|c| !is_in(c)).unwrap_or(text.len())
}

/// The length and kind of the number that `text` starts with.
fn number(text: &str, follows_dotted_number: bool) -> Option<(usize, TokenKind)> {
    let digits = |from: usize| from + prefix_length(&text[from..], |c| c.is_ascii_digit());
    let ends_part = |at: usize| !text[at..].starts_with(char::is_alphanumeric);
    let whole = Some(digits(0)).filter(|&length| length > 0)?;
    let fraction =
        text[whole..].starts_with('.').then(|| digits(whole + 1)).filter(|&end| end > whole + 1);
    // `2027.01.02` is three numbers.
    let is_dotted = |end: &usize| {
        follows_dotted_number || (text[*end..].starts_with('.') && digits(end + 1) > end + 1)
    };
    let end = fraction.filter(|end| !is_dotted(end)).unwrap_or(whole);
    let value: f64 = text[..end].parse().ok()?;

    let units = [('k', 1e3), ('m', 1e6), ('b', 1e9)];
    if let Some((_, factor)) =
        units.iter().find(|unit| text[end..].starts_with(unit.0) && ends_part(end + 1))
    {
        return Some((end + 1, TokenKind::Scaled((value * factor).round())));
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
            if value >= 1.0 {
                TokenKind::Scaled(value.round())
            } else {
                TokenKind::Fraction(value)
            },
        ));
    }
    Some((end, if end > whole { TokenKind::Fraction(value) } else { TokenKind::Digits(value) }))
}

/// In a hash, letters and digits alternate, which they do not in `e1000` or `dec31`.
fn is_hash(part: &str) -> bool {
    let bytes = part.as_bytes();
    let alternations = bytes
        .windows(2)
        .filter(|pair| pair[0].is_ascii_digit() != pair[1].is_ascii_digit())
        .count();
    bytes.iter().all(u8::is_ascii_hexdigit) && bytes.len() >= 4 && alternations >= 2
}
