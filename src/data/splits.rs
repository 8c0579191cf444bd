//! How a data set's training and evaluation splits are named, and which are taken.

use super::naming::words;
use super::open_options::{Reading, SplitChoice};
use crate::error::{Result, ensure, error, quoted};
use std::collections::BTreeSet;

/// The cure for names that are taken for splits and are none.
pub(super) const NO_SPLITS: &str = "`no_splits` (--splits none)";

const TRAINING: [&str; 4] = ["train", "training", "trainval", "trn"];
/// Evaluation uses the first of these that a data set has.
const EVALUATION: [&str; 13] = [
    "val",
    "valid",
    "validation",
    "validate",
    "dev",
    "devel",
    "eval",
    "evaluation",
    "test",
    "testing",
    "tst",
    "holdout",
    "heldout",
];
const UNLABELLED: [&str; 7] =
    ["predict", "pred", "prediction", "predictions", "unlabeled", "unlabelled", "inference"];
/// These words add nothing to the name of a split, as in `training_set`, `testdata` or `seg_train`.
const FILLERS: [&str; 9] =
    ["set", "data", "dataset", "split", "images", "imgs", "img", "pictures", "seg"];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SplitRole {
    Unlabelled,
    Training,
    /// The index in [`EVALUATION`], where lower is preferred.
    Evaluation(usize),
}

pub(super) fn words_of(name: &str) -> impl Iterator<Item = String> {
    words(name).map(|word| name[word].to_ascii_lowercase())
}

fn role_of_word(word: &str) -> Option<SplitRole> {
    let is = |stem: &&str| {
        word.strip_prefix(*stem).is_some_and(|rest| rest.is_empty() || FILLERS.contains(&rest))
    };
    let evaluation = EVALUATION.iter().position(is).map(SplitRole::Evaluation);
    let training = TRAINING.iter().any(is).then_some(SplitRole::Training);
    UNLABELLED.iter().any(is).then_some(SplitRole::Unlabelled).or(training).or(evaluation)
}

/// The role that any word of a name suggests. `test_tube` has one, and yet is no split.
pub(super) fn role(name: &str) -> Option<SplitRole> {
    words_of(name).filter_map(|word| role_of_word(&word)).min()
}

pub(super) fn has_role(name: &str) -> bool {
    role(name).is_some()
}

fn is_evaluation(role: Option<SplitRole>) -> bool {
    matches!(role, Some(SplitRole::Evaluation(_)))
}

/// Whether a name says that it is a split, and nothing else.
pub(super) fn is_split(name: &str) -> bool {
    let fits = |word: String| role_of_word(&word).is_some() || is_filler(&word);
    name.is_ascii() && role(name).is_some() && words_of(name).all(fits)
}

pub(super) fn is_filler(word: &str) -> bool {
    FILLERS.contains(&word)
}

/// The split that a name starts or ends with, and the rest: `train` and `cats` of `train_cats`.
pub(super) fn split_and_rest(name: &str) -> Option<(&str, &str)> {
    let word = words(name).filter(|word| word.start == 0 || word.end == name.len());
    let word = word.filter(|word| has_role(&name[word.clone()])).min_by_key(|word| word.start)?;
    let rest = if word.start == 0 { &name[word.end..] } else { &name[..word.start] };
    Some((&name[word], rest.trim_matches(['_', '-', ' ', '.'])))
}

pub(super) fn has_train_and_eval<'a>(names: impl Iterator<Item = &'a str> + Clone) -> bool {
    let mut roles = names.map(role);
    roles.clone().any(is_evaluation) && roles.any(|role| role == Some(SplitRole::Training))
}

/// Chooses among splits while a data set is opened, and remembers how.
#[derive(Clone, Debug)]
pub(crate) struct Splits {
    wanted: SplitChoice,
    is_for_evaluation: bool,
    taken: BTreeSet<String>,
    left_out: BTreeSet<String>,
}

/// A split is asked for by its whole name, or by a word of that.
fn matches_request(name: &str, wanted: &str) -> bool {
    name.eq_ignore_ascii_case(wanted)
        || words_of(name).any(|word| word.eq_ignore_ascii_case(wanted))
}

fn shown<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    quoted(names.into_iter().map(|name| if name.is_empty() { "(blank)" } else { name }))
}

impl Splits {
    pub(super) fn new(reading: &Reading) -> Self {
        Self {
            wanted: reading.splits.clone(),
            is_for_evaluation: reading.is_for_evaluation,
            taken: BTreeSet::new(),
            left_out: BTreeSet::new(),
        }
    }

    pub(super) fn are_ignored(&self) -> bool {
        self.wanted == SplitChoice::Everything
    }

    /// Whether the user has asked for one of these by name.
    pub(super) fn are_requested_among<'a>(&self, mut names: impl Iterator<Item = &'a str>) -> bool {
        let SplitChoice::Named(wanted) = &self.wanted else { return false };
        names.any(|name| wanted.iter().any(|wanted| matches_request(name, wanted)))
    }

    /// Keeps the items of the wanted split, among some that would all be read as one set.
    pub(super) fn keep<T>(&mut self, items: &mut Vec<T>, name: impl Fn(&T) -> &str) -> Result<()> {
        let all: BTreeSet<String> = items.iter().map(|item| name(item).into()).collect();
        let kept = match &self.wanted {
            SplitChoice::Everything => return Ok(()),
            SplitChoice::Named(wanted) => {
                // A lone `train_val` only wraps the splits that are meant.
                let is_wanted = |name: &String| match all.len() {
                    1 => wanted.iter().any(|wanted| name.eq_ignore_ascii_case(wanted)),
                    _ => wanted.iter().any(|wanted| matches_request(name, wanted)),
                };
                if !all.iter().any(is_wanted) {
                    return Ok(());
                }
                let kept = by_name(&all, wanted)?;
                // What lies within them is chosen as usual.
                self.wanted = SplitChoice::ByRole;
                kept
            }
            SplitChoice::ByRole => self.by_role(&all)?,
        };
        items.retain(|item| kept.contains(name(item)));
        if kept.len() < all.len() || kept.iter().all(|name| is_split(name)) {
            self.left_out.extend(all.difference(&kept).cloned());
            self.taken.extend(kept);
        }
        Ok(())
    }

    /// [`keep`](Self::keep) for items of which just one can be read, so `train` goes before
    /// `train_blurred`. Several are left if nothing tells them apart.
    pub(super) fn keep_one<T>(
        &mut self,
        items: &mut Vec<T>,
        name: impl Fn(&T) -> &str,
    ) -> Result<()> {
        let is_by_role = self.wanted == SplitChoice::ByRole;
        self.keep(items, &name)?;
        if is_by_role && items.iter().any(|item| is_split(name(item))) {
            for other in items.extract_if(.., |item| !is_split(name(item))) {
                self.taken.remove(name(&other));
                self.left_out.insert(name(&other).into());
            }
        }
        Ok(())
    }

    /// Picks splits by their names. `x.npy` is for training if it lies beside `x_test.npy`, and
    /// only one of `val` and `test` is kept.
    fn by_role(&self, all: &BTreeSet<String>) -> Result<BTreeSet<String>> {
        let roles: BTreeSet<_> = all.iter().map(|name| role(name)).collect();
        let has_training = roles.contains(&Some(SplitRole::Training));
        // Beside `invalid`, `valid` is a class.
        let are_classes = !has_training
            && all.iter().flat_map(|name| words_of(name)).any(|word| word == "invalid");
        if roles.len() < 2 || are_classes {
            return Ok(all.clone());
        }
        let evaluation = roles.iter().copied().find(|&role| is_evaluation(role));
        let is_wanted = |role: Option<SplitRole>| match (self.is_for_evaluation, evaluation) {
            (true, Some(best)) => role == best,
            (true, None) if has_training && roles.contains(&Some(SplitRole::Unlabelled)) => false,
            (false, Some(_)) => role == has_training.then_some(SplitRole::Training),
            (_, None) => role != Some(SplitRole::Unlabelled),
        };
        let kept: BTreeSet<_> = all.iter().filter(|name| is_wanted(role(name))).cloned().collect();
        let (purpose, cure) = match self.is_for_evaluation {
            true => ("evaluation", "`eval` scores any"),
            false => ("training", "take any"),
        };
        ensure!(
            !kept.is_empty(),
            InvalidInput,
            "none of its splits, {}, is for {purpose}; {cure} that you name with `splits` (--splits \
             NAME), or give {NO_SPLITS} if they are no splits",
            shown(all)
        );
        Ok(kept)
    }

    /// Once the data set is open, this refuses a requested split that was never found.
    pub(super) fn check_found(&self) -> Result<()> {
        let SplitChoice::Named(wanted) = &self.wanted else { return Ok(()) };
        Err(error!(InvalidArgument, "it has no split {}", shown(wanted)))
    }

    /// Says which splits were taken and which left out, if there were any.
    pub(crate) fn summary(&self) -> Option<String> {
        let left_out = match self.left_out.is_empty() {
            true => String::new(),
            false => format!(", and leaves out {}", shown(&self.left_out)),
        };
        (!self.taken.is_empty())
            .then(|| format!("takes the split {}{left_out}", shown(&self.taken)))
    }
}

/// A whole name goes before a word, so that `train` does not also take `train_blurred`.
fn by_name(all: &BTreeSet<String>, wanted: &[String]) -> Result<BTreeSet<String>> {
    let mut kept = BTreeSet::new();
    for wanted in wanted {
        let mut found = Vec::from_iter(all.iter().filter(|name| matches_request(name, wanted)));
        if found.iter().any(|name| name.eq_ignore_ascii_case(wanted)) {
            found.retain(|name| name.eq_ignore_ascii_case(wanted));
        }
        ensure!(
            !found.is_empty(),
            InvalidArgument,
            "it has no split `{wanted}` among {}",
            shown(all)
        );
        kept.extend(found.into_iter().cloned());
    }
    Ok(kept)
}
