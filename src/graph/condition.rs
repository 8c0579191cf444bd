//! Conditions on the named sizes of a run, such as `batch <= 31`.

use crate::tensor::Dim;
use std::fmt;

/// A relation between two dimensions that cannot be checked until a run gives the sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Condition {
    pub(super) left: Dim,
    pub(super) relation: Relation,
    pub(super) right: Dim,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Relation {
    Equal,
    Unequal,
    AtMost,
}

impl Relation {
    fn sign(self) -> &'static str {
        match self {
            Self::Equal => " = ",
            Self::Unequal => " != ",
            Self::AtMost => " <= ",
        }
    }
}

impl Condition {
    pub(crate) fn equal(left: Dim, right: Dim) -> Self {
        Self { left, relation: Relation::Equal, right }
    }

    pub(crate) fn at_most(left: Dim, right: Dim) -> Self {
        Self { left, relation: Relation::AtMost, right }
    }

    pub(crate) fn holds(&self, size: &impl Fn(&str) -> Option<i64>) -> Option<bool> {
        let (left, right) = (self.left.evaluate(size)?, self.right.evaluate(size)?);
        Some(match self.relation {
            Relation::Equal => left == right,
            Relation::Unequal => left != right,
            Relation::AtMost => left <= right,
        })
    }
}

#[cfg(feature = "onnx")]
impl Condition {
    /// Reads a condition as it is displayed, if `is_size` knows all its names.
    pub(crate) fn parse(text: &str, is_size: &dyn Fn(&str) -> bool) -> Option<Self> {
        [Relation::Equal, Relation::Unequal, Relation::AtMost].into_iter().find_map(|relation| {
            let (left, right) = text.split_once(relation.sign())?;
            let (left, right) = (Dim::parse(left, is_size)?, Dim::parse(right, is_size)?);
            Some(Self { left, relation, right })
        })
    }

    pub(crate) fn negated(&self) -> Self {
        match self.relation {
            Relation::Equal => Self { relation: Relation::Unequal, ..self.clone() },
            Relation::Unequal => Self { relation: Relation::Equal, ..self.clone() },
            Relation::AtMost => Self::at_most(&self.right + 1, self.left.clone()),
        }
    }

    pub(crate) fn sides(&self) -> [&Dim; 2] {
        [&self.left, &self.right]
    }

    pub(crate) fn map_sides(&self, change: impl Fn(&Dim) -> Dim) -> Self {
        Self { left: change(&self.left), relation: self.relation, right: change(&self.right) }
    }

    /// Gives, for an inequality, the expression that is negative just where it fails.
    pub(crate) fn slack(&self) -> Option<Dim> {
        (self.relation == Relation::AtMost).then(|| &self.right - &self.left)
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.left, self.relation.sign(), self.right)
    }
}
