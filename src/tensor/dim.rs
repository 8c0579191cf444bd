//! Symbolic dimensions: integer expressions over named sizes.
//!
//! An expression is kept as a polynomial in a canonical form, so that `2 * (a + 1)` and `a + a + 2`
//! compare equal. A floor division, `min` or `max` that does not simplify becomes an opaque factor.
//! Simplification relies on named sizes never being negative.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Add, Mul, Neg, Sub};
use std::sync::Arc;

/// The length of an axis: a number, a named size such as `batch`, or an expression over those.
///
/// ```
/// use steadygraph::Dim;
///
/// let total = Dim::named("past") + Dim::named("seq");
/// assert_eq!((total.clone() * 4).floor_div(2), total.clone() + total);
/// assert_eq!(Dim::from(3).fixed(), Some(3));
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Dim(Polynomial);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Polynomial {
    Fixed(i64),
    Sum(Arc<Monomials>),
}

/// Maps each sorted list of factors to its coefficient, which is never zero.
type Monomials = BTreeMap<Vec<Atom>, i64>;

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Atom {
    Named(Arc<str>),
    FloorDiv(Polynomial, Polynomial),
    Min(Polynomial, Polynomial),
    Max(Polynomial, Polynomial),
}

thread_local! {
    /// See [`Dim::work_done`].
    static WORK: Cell<u64> = const { Cell::new(0) };
}

/// A node of a dimension's expression tree, whose operands [`Dim::rebuild`] has already folded.
pub(crate) enum DimNode<'a, T> {
    Fixed(i64),
    Named(&'a str),
    Sum(T, T),
    Product(T, T),
    FloorDiv(T, T),
    Min(T, T),
    Max(T, T),
}

impl Dim {
    pub(crate) const ZERO: Self = Self::int(0);
    pub(crate) const ONE: Self = Self::int(1);

    pub(crate) const fn int(value: i64) -> Self {
        Self(Polynomial::Fixed(value))
    }

    /// A size that each run takes from the shape of an input.
    pub fn named(name: &str) -> Self {
        Self::of(Atom::Named(name.into()))
    }

    /// The value, if it depends on no named size.
    pub fn fixed(&self) -> Option<i64> {
        match self.0 {
            Polynomial::Fixed(value) => Some(value),
            Polynomial::Sum(_) => None,
        }
    }

    /// The name, if this is a named size and nothing more.
    pub fn name(&self) -> Option<&str> {
        let Polynomial::Sum(terms) = &self.0 else { return None };
        match terms.first_key_value().map(|(factors, coefficient)| (&factors[..], *coefficient)) {
            Some(([Atom::Named(name)], 1)) if terms.len() == 1 => Some(name),
            _ => None,
        }
    }

    /// The quotient, rounded down.
    pub fn floor_div(&self, divisor: impl Into<Dim>) -> Self {
        let divisor = divisor.into();
        if let Some(quotient) = self.fixed().zip(divisor.fixed()).and_then(|(a, b)| floor_div(a, b))
        {
            return Self::int(quotient);
        }
        if let Some(quotient) = self.exact_quotient(&divisor) {
            return quotient;
        }
        let Some(step) = divisor.fixed().filter(|&step| step > 0) else {
            return Self::of(Atom::FloorDiv(self.0.clone(), divisor.0));
        };
        // Multiples of the divisor move out, so that equal quotients are written alike.
        let split = |part: fn(i64, i64) -> i64| {
            Self::sum(
                self.terms()
                    .into_iter()
                    .map(|(factors, coefficient)| (factors, part(coefficient, step))),
            )
        };
        let (whole, rest) = (split(i64::div_euclid), split(i64::rem_euclid));
        match rest.fixed() {
            Some(_) => whole,
            None => whole + Self::of(Atom::FloorDiv(rest.0, divisor.0)),
        }
    }

    /// The smaller of the two.
    pub fn min(&self, other: impl Into<Dim>) -> Self {
        match self.ordered(other.into()) {
            Ok((smaller, _)) => smaller,
            Err((a, b)) => Self::of(Atom::Min(a, b)),
        }
    }

    /// The larger of the two.
    pub fn max(&self, other: impl Into<Dim>) -> Self {
        match self.ordered(other.into()) {
            Ok((_, larger)) => larger,
            Err((a, b)) => Self::of(Atom::Max(a, b)),
        }
    }

    pub(crate) fn as_usize(&self) -> Option<usize> {
        self.fixed().and_then(|value| usize::try_from(value).ok())
    }

    pub(crate) fn is(&self, value: i64) -> bool {
        self.fixed() == Some(value)
    }

    /// Whether `self >= other` can be shown for all sizes.
    pub(crate) fn at_least(&self, other: impl Into<Dim>) -> bool {
        let other = other.into();
        match (self.fixed(), other.fixed()) {
            (Some(a), Some(b)) => a >= b,
            _ => (self - other).0.never_negative(),
        }
    }

    /// The value for the given sizes. `None` on an unknown name, overflow or division by zero.
    /// Allocates nothing.
    pub(crate) fn evaluate(&self, size: &impl Fn(&str) -> Option<i64>) -> Option<i64> {
        self.0.evaluate(size)
    }

    /// Folds the expression tree from its leaves up.
    pub(crate) fn rebuild<T>(&self, part: &mut impl FnMut(DimNode<'_, T>) -> T) -> T {
        self.0.rebuild(part)
    }

    /// Counts the leaves of the expression tree.
    pub(crate) fn complexity(&self) -> usize {
        self.rebuild(&mut |part| match part {
            DimNode::Fixed(_) | DimNode::Named(_) => 1,
            DimNode::Sum(a, b)
            | DimNode::Product(a, b)
            | DimNode::FloorDiv(a, b)
            | DimNode::Min(a, b)
            | DimNode::Max(a, b) => a + b,
        })
    }

    /// Counts the terms and factors that this thread's arithmetic has handled so far, as a measure
    /// of its time.
    pub(crate) fn work_done() -> u64 {
        WORK.get()
    }

    pub(super) fn term_count(&self) -> usize {
        if let Polynomial::Sum(terms) = &self.0 { terms.len() } else { 1 }
    }

    pub(crate) fn substitute(&self, replacement: &impl Fn(&str) -> Option<Dim>) -> Dim {
        self.rebuild(&mut |part: DimNode<Dim>| match part {
            DimNode::Fixed(number) => Dim::int(number),
            DimNode::Named(name) => replacement(name).unwrap_or_else(|| Dim::named(name)),
            DimNode::Sum(a, b) => a + b,
            DimNode::Product(a, b) => a * b,
            DimNode::FloorDiv(a, b) => a.floor_div(b),
            DimNode::Min(a, b) => a.min(b),
            DimNode::Max(a, b) => a.max(b),
        })
    }

    pub(crate) fn for_each_name(&self, visit: &mut impl FnMut(&str)) {
        self.rebuild(&mut |part| {
            if let DimNode::Named(name) = part {
                visit(name)
            }
        });
    }

    /// Gives `(smaller, larger)` if that can be shown, and otherwise the two in canonical order as
    /// the error.
    fn ordered(&self, other: Dim) -> Result<(Dim, Dim), (Polynomial, Polynomial)> {
        if other.at_least(self) {
            Ok((self.clone(), other))
        } else if self.at_least(&other) {
            Ok((other, self.clone()))
        } else if self.0 < other.0 {
            Err((self.0.clone(), other.0))
        } else {
            Err((other.0, self.0.clone()))
        }
    }

    /// Long division of polynomials, if it leaves no remainder.
    fn exact_quotient(&self, divisor: &Dim) -> Option<Dim> {
        const MAX_TERMS: usize = 64;
        /// A remainder that grows is unlikely to vanish, and makes each step slower.
        const MAX_GROWTH: usize = 16;
        let leading = |dim: &Dim| {
            let terms = dim.terms().into_iter();
            terms.max_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)))
        };
        let (divisor_factors, divisor_coefficient) = leading(divisor)?;
        let (mut rest, mut quotient) = (self.clone(), Dim::ZERO);
        for _ in 0..MAX_TERMS {
            let Some((mut factors, coefficient)) = leading(&rest) else { return Some(quotient) };
            for factor in &divisor_factors {
                factors.remove(factors.iter().position(|other| other == factor)?);
            }
            if coefficient.checked_rem(divisor_coefficient)? != 0 {
                return None;
            }
            let term = Dim::sum([(factors, coefficient / divisor_coefficient)]);
            rest = rest - &term * divisor;
            quotient = quotient + term;
            if rest.term_count() > self.term_count() + MAX_GROWTH {
                return None;
            }
        }
        None
    }

    fn of(factor: Atom) -> Self {
        Self::sum([(vec![factor], 1)])
    }

    fn terms(&self) -> Monomials {
        match &self.0 {
            Polynomial::Fixed(0) => Monomials::new(),
            Polynomial::Fixed(value) => Monomials::from([(Vec::new(), *value)]),
            Polynomial::Sum(terms) => Monomials::clone(terms),
        }
    }

    fn sum(parts: impl IntoIterator<Item = (Vec<Atom>, i64)>) -> Self {
        let mut terms = Monomials::new();
        for (factors, coefficient) in parts {
            WORK.set(WORK.get() + 4 + factors.len() as u64);
            let total = terms.entry(factors).or_insert(0);
            *total = total.saturating_add(coefficient);
        }
        terms.retain(|_, coefficient| *coefficient != 0);
        match terms.last_key_value() {
            None => Self::ZERO,
            Some((factors, &value)) if factors.is_empty() => Self::int(value),
            Some(_) => Self(Polynomial::Sum(Arc::new(terms))),
        }
    }

    fn plus(&self, other: &Dim) -> Dim {
        match (self.fixed(), other.fixed()) {
            (Some(a), Some(b)) => Dim::int(a.saturating_add(b)),
            _ => Dim::sum(self.terms().into_iter().chain(other.terms())),
        }
    }

    fn minus(&self, other: &Dim) -> Dim {
        self.plus(&-other)
    }

    fn times(&self, other: &Dim) -> Dim {
        match (self.fixed(), other.fixed()) {
            (Some(a), Some(b)) => return Dim::int(a.saturating_mul(b)),
            (Some(1), _) => return other.clone(),
            (_, Some(1)) => return self.clone(),
            _ => {}
        }
        let (left, right) = (self.terms(), other.terms());
        Dim::sum(left.iter().flat_map(|(a, a_coefficient)| {
            right.iter().map(move |(b, b_coefficient)| {
                let mut factors = [&a[..], &b[..]].concat();
                factors.sort();
                (factors, a_coefficient.saturating_mul(*b_coefficient))
            })
        }))
    }
}

fn floor_div(a: i64, b: i64) -> Option<i64> {
    let quotient = a.checked_div(b)?;
    Some(quotient - i64::from(a % b != 0 && (a < 0) != (b < 0)))
}

impl Polynomial {
    fn evaluate(&self, size: &impl Fn(&str) -> Option<i64>) -> Option<i64> {
        let terms = match self {
            Self::Fixed(value) => return Some(*value),
            Self::Sum(terms) => terms,
        };
        terms.iter().try_fold(0i64, |total, (factors, &coefficient)| {
            let term = factors.iter().try_fold(coefficient, |product, factor| {
                product.checked_mul(match factor {
                    Atom::Named(name) => size(name)?,
                    Atom::FloorDiv(a, b) => floor_div(a.evaluate(size)?, b.evaluate(size)?)?,
                    Atom::Min(a, b) => a.evaluate(size)?.min(b.evaluate(size)?),
                    Atom::Max(a, b) => a.evaluate(size)?.max(b.evaluate(size)?),
                })
            })?;
            total.checked_add(term)
        })
    }

    fn rebuild<T>(&self, part: &mut impl FnMut(DimNode<'_, T>) -> T) -> T {
        let terms = match self {
            Self::Fixed(value) => return part(DimNode::Fixed(*value)),
            Self::Sum(terms) => terms,
        };
        let mut sum = None;
        for (factors, &coefficient) in terms.iter() {
            let mut product = (coefficient != 1).then(|| part(DimNode::Fixed(coefficient)));
            for factor in factors {
                let factor = match factor {
                    Atom::Named(name) => DimNode::Named(name),
                    Atom::FloorDiv(a, b) => DimNode::FloorDiv(a.rebuild(part), b.rebuild(part)),
                    Atom::Min(a, b) => DimNode::Min(a.rebuild(part), b.rebuild(part)),
                    Atom::Max(a, b) => DimNode::Max(a.rebuild(part), b.rebuild(part)),
                };
                let factor = part(factor);
                product =
                    Some(product.into_iter().fold(factor, |b, a| part(DimNode::Product(a, b))));
            }
            let term = product.unwrap_or_else(|| part(DimNode::Fixed(1)));
            sum = Some(sum.into_iter().fold(term, |b, a| part(DimNode::Sum(a, b))));
        }
        sum.unwrap_or_else(|| part(DimNode::Fixed(0)))
    }

    fn never_negative(&self) -> bool {
        let factor_holds = |factor: &Atom| match factor {
            Atom::Named(_) => true,
            Atom::FloorDiv(a, b) | Atom::Min(a, b) => a.never_negative() && b.never_negative(),
            Atom::Max(a, b) => a.never_negative() || b.never_negative(),
        };
        match self {
            Self::Fixed(value) => *value >= 0,
            Self::Sum(terms) => terms
                .iter()
                .all(|(factors, &coefficient)| coefficient > 0 && factors.iter().all(factor_holds)),
        }
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $function:ident),*) => {$(
        impl<T: Into<Dim>> $name<T> for Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                self.$function(&other.into())
            }
        }
        impl<T: Into<Dim>> $name<T> for &Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                self.$function(&other.into())
            }
        }
    )*};
}

operators!(Add add plus, Sub sub minus, Mul mul times);

impl Neg for &Dim {
    type Output = Dim;
    fn neg(self) -> Dim {
        self.times(&Dim::int(-1))
    }
}

impl From<usize> for Dim {
    fn from(value: usize) -> Self {
        Self::int(i64::try_from(value).unwrap_or(i64::MAX))
    }
}

impl From<&str> for Dim {
    fn from(name: &str) -> Self {
        Self::named(name)
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

impl fmt::Display for Polynomial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = match self {
            Self::Fixed(value) => return write!(f, "{value}"),
            Self::Sum(terms) => terms,
        };
        let (constant, others): (Vec<_>, Vec<_>) = terms.iter().partition(|term| term.0.is_empty());
        for (position, (factors, &coefficient)) in others.into_iter().chain(constant).enumerate() {
            f.write_str(match (position, coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            let mut parts: Vec<String> = factors.iter().map(Atom::to_string).collect();
            if coefficient.unsigned_abs() != 1 || parts.is_empty() {
                parts.insert(0, coefficient.unsigned_abs().to_string());
            }
            f.write_str(&parts.join("*"))?;
        }
        Ok(())
    }
}

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => f.write_str(name),
            Self::FloorDiv(a, b) => write!(f, "floor_div({a}, {b})"),
            Self::Min(a, b) => write!(f, "min({a}, {b})"),
            Self::Max(a, b) => write!(f, "max({a}, {b})"),
        }
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_expressions_are_written_alike() {
        let (a, b) = (Dim::named("a"), Dim::named("b"));
        assert_eq!((&a + 1) * 2, &a + &a + 2);
        assert_eq!((&a * (&b + 3) * 12).floor_div((&b + 3) * 4), &a * 3);
        assert_eq!((&a + 5).floor_div(2), (&a + 1).floor_div(2) + 2);
        assert_eq!(a.min(&a + &b), a);
        assert_eq!(a.max(&b), b.max(&a));
        assert_eq!((&a * &b * 2 - &a - 3).to_string(), "-a + 2*a*b - 3");
    }

    /// Builds a random expression together with its value at a = 7, b = 3.
    fn random(rng: &mut fastrand::Rng, depth: u32) -> (Dim, i64) {
        if depth == 0 {
            let number = rng.i64(-4..9);
            let leaves = [(Dim::named("a"), 7), (Dim::named("b"), 3), (Dim::int(number), number)];
            return leaves[rng.usize(..3)].clone();
        }
        let ((x, x_value), (y, y_value)) = (random(rng, depth - 1), random(rng, depth - 1));
        match rng.u8(..6) {
            0 => (x - y, x_value - y_value),
            1 => (x * y, x_value * y_value),
            2 => (x.min(y), x_value.min(y_value)),
            3 => (x.max(y), x_value.max(y_value)),
            4 if y_value != 0 => (x.floor_div(y), (x_value as f64 / y_value as f64).floor() as i64),
            _ => (x + y, x_value + y_value),
        }
    }

    #[test]
    fn simplifying_never_changes_the_value() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let (dim, value) = random(&mut rng, 3);
            let size = |name: &str| Some(if name == "a" { 7 } else { 3 });
            assert_eq!(dim.evaluate(&size), Some(value), "{dim}");
        }
    }
}
