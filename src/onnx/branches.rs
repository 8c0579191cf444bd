//! Choosing the branches of `If` nodes whose conditions depend on named sizes.
//!
//! PyTorch writes `squeeze` on a dynamic axis as such an `If`, and the rest of the graph then fits
//! only one of its branches. So the combinations of branches are imported in turn, depth first. If
//! just one gives a valid graph, it is kept, and runs check its conditions.

use super::import::Importer;
use super::sizes::fixing_cure;
use crate::error::{Error, Result, ensure, error};
use crate::graph::Condition;

/// Bounds both the imports that are tried, and the distinct conditions in one of them.
const MAX_ATTEMPTS: usize = 128;

#[derive(Clone)]
struct Choice {
    /// The condition of the `then` branch.
    condition: Condition,
    holds: bool,
    node: String,
}

/// The choices of one attempt at an import.
#[derive(Default)]
pub(super) struct Choices {
    /// What the first choices are to be. The later ones take the `then` branch.
    planned: Vec<bool>,
    made: Vec<Choice>,
}

impl Choices {
    /// Says whether the condition of this `If` is taken to hold.
    pub(super) fn decide(&mut self, condition: Condition, node: &str) -> Result<bool> {
        let alike = [&condition, &condition.negated()].map(Condition::clone);
        if let Some(earlier) = self.made.iter().find(|made| alike.contains(&made.condition)) {
            return Ok(earlier.holds == (earlier.condition == condition));
        }
        ensure!(self.made.len() < MAX_ATTEMPTS, Unsupported, "too many conditions precede it");
        let holds = self.planned.get(self.made.len()).copied().unwrap_or(true);
        self.made.push(Choice { condition, holds, node: node.into() });
        Ok(holds)
    }

    /// Lists what runs must check, each with the words that begin its refusal.
    pub(super) fn assumptions(&self) -> impl Iterator<Item = (Condition, String)> {
        self.made.iter().map(|Choice { condition, holds, node }| {
            let assumed = if *holds { condition.clone() } else { condition.negated() };
            (assumed, format!("the graph fits only one branch of If `{node}`, which"))
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.made.is_empty()
    }
}

/// Gives the result of `attempt` under the only choices with which it succeeds.
pub(super) fn with_valid_branches<'a, T>(
    importer: &mut Importer<'a>,
    attempt: impl Fn(&mut Importer<'a>) -> Result<T>,
) -> Result<T> {
    let (start, names) = (importer.mark(), importer.scopes[0].clone());
    let retry = |importer: &mut Importer<'a>, planned| {
        importer.roll_back(&start);
        importer.scopes[0] = names.clone();
        importer.choices = Choices { planned, made: Vec::new() };
        attempt(importer)
    };
    let mut outcome = attempt(importer);
    let Some(first) = importer.choices.made.first().cloned() else { return outcome };
    let mut valid: Option<Vec<bool>> = None;
    // The attempt that got furthest is the likeliest to be the intended one.
    let mut furthest: Option<(usize, Error)> = None;
    for _ in 0..MAX_ATTEMPTS {
        if importer.budget.charge(0).is_err() {
            break;
        }
        let made = &importer.choices.made;
        let taken: Vec<bool> = made.iter().map(|choice| choice.holds).collect();
        let progress = importer.builder.nodes().len();
        match (outcome, &valid) {
            (Ok(_), None) => valid = Some(taken.clone()),
            (Ok(_), Some(other)) => {
                let fork = made.iter().zip(other).find(|(own, other)| own.holds != **other);
                return Err(refusal(fork.map_or(&first, |fork| fork.0), "both branches are valid"));
            }
            (Err(cause), _) if furthest.as_ref().is_none_or(|best| best.0 < progress) => {
                furthest = Some((progress, cause));
            }
            (Err(_), _) => {}
        }
        let Some(last_then) = taken.iter().rposition(|&holds| holds) else {
            return match (valid, furthest) {
                (None, Some((_, cause))) => Err(cause),
                (valid, _) => retry(importer, valid.unwrap_or_default()),
            };
        };
        outcome = retry(importer, [&taken[..last_then], &[false]].concat());
    }
    Err(refusal(&first, "the file has too many combinations of branches to try"))
}

fn refusal(Choice { condition, node, .. }: &Choice, finding: &str) -> Error {
    let cure = fixing_cure(condition.sides());
    error!(Unsupported, "If `{node}`: it branches on whether {condition}, and {finding}{cure}")
}
