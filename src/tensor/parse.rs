//! Reading a symbolic dimension back from the form in which it is displayed.

use super::Dim;

/// Bounds the depth of the parser, and the size of what it makes.
const MAX_TEXT_BYTES: usize = 1024;

impl Dim {
    /// Reads sums of products, such as `2*past + floor_div(seq, 2) - 1`, if `is_size` knows the names.
    pub(crate) fn parse(text: &str, is_size: &dyn Fn(&str) -> bool) -> Option<Self> {
        let mut parser = Parser { rest: text, is_size };
        (text.len() <= MAX_TEXT_BYTES)
            .then(|| parser.sum())?
            .filter(|_| parser.rest.trim().is_empty())
    }
}

struct Parser<'a> {
    rest: &'a str,
    is_size: &'a dyn Fn(&str) -> bool,
}

impl Parser<'_> {
    fn take(&mut self, sign: char) -> Option<()> {
        self.rest = self.rest.trim_start().strip_prefix(sign)?;
        Some(())
    }

    fn sum(&mut self) -> Option<Dim> {
        let mut sum = self.product()?;
        while self.take('+').is_some() || self.rest.trim_start().starts_with('-') {
            sum = sum + self.product()?;
        }
        Some(sum)
    }

    fn product(&mut self) -> Option<Dim> {
        const MAX_COMPLEXITY: usize = 200;
        let mut product = if self.take('-').is_some() { -&self.factor()? } else { self.factor()? };
        while self.take('*').is_some() {
            // A quotient may simplify to a sum, and products of sums grow fast.
            product =
                Some(product * self.factor()?).filter(|all| all.complexity() <= MAX_COMPLEXITY)?;
        }
        Some(product)
    }

    fn factor(&mut self) -> Option<Dim> {
        let text = self.rest.trim_start();
        let end = text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len());
        let word = &text[..end];
        self.rest = &text[end..];
        if self.take('(').is_none() {
            let named = || (!word.is_empty() && (self.is_size)(word)).then(|| Dim::named(word));
            return word.parse().ok().map(Dim::int).or_else(named);
        }
        let (a, (), b, ()) = (self.sum()?, self.take(',')?, self.sum()?, self.take(')')?);
        match word {
            "floor_div" => Some(a.floor_div(b)),
            "min" => Some(a.min(b)),
            "max" => Some(a.max(b)),
            _ => None,
        }
    }
}

#[cfg(test)]
#[test]
fn what_is_displayed_reads_back_and_nothing_else_does() {
    let (a, b) = (Dim::named("a"), Dim::named("b_1"));
    let parse = |text: &str| Dim::parse(text, &|name| ["a", "b_1"].contains(&name));
    for dim in [&a + &b, -&a + &a * &b * 2 - 3, (&a + 1).floor_div(2) * b.min(7) - a.max(&b)] {
        assert_eq!(parse(&dim.to_string()), Some(dim));
    }
    for text in ["", "a +", "a b_1", "c", "min(a)", "sqrt(a, a)", "a / 2", "99999999999999999999"] {
        assert_eq!(parse(text), None, "{text}");
    }
}
