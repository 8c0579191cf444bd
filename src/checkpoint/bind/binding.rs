//! The rules that say which tensor of a checkpoint feeds which variable.

use crate::error::{Result, ensure};
use crate::graph::{Naming, is_under};
use std::borrow::Cow;
use std::hash::Hash;

/// Rules for matching a checkpoint's keys to a model's variables.
///
/// With no rules a restore is strict: every variable must be fed, by a tensor of its whole name
/// and its shape, and every key must be used. Each rule declares one exception.
///
/// Where a rule takes a *name*, that is a whole name or a whole leading part of one: `fc1` covers
/// `fc1.weight` and `fc1/kernel`, and not `fc10.weight`. In it, `*` stands for any text.
///
/// Some things need no rule. `module.` and `_orig_mod.` are dropped wherever they stand, ties that
/// the checkpoint records are honoured, and of a nested checkpoint the one branch that fits is taken.
/// A file from `steadygraph.export` brings its own rules, and these add to them.
///
/// ```
/// let binding = steadygraph::Binding::new().rename("global/", "online/").ignore("target");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Binding {
    pub(crate) selected: Option<String>,
    renames: Vec<(String, String)>,
    ties: Vec<(String, String)>,
    ignored: Vec<String>,
    transposed: Vec<String>,
    pub(super) only: Vec<String>,
    pub(super) kept: Vec<String>,
    may_be_infinite: Vec<String>,
}

impl Binding {
    /// A strict binding, with no rules.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes one branch of a nested checkpoint, such as `ema` or `state_dict.actor`, and ignores
    /// the rest. The other rules see its keys without that part.
    pub fn select(self, branch: &str) -> Self {
        Self { selected: Some(branch.into()), ..self }
    }

    /// Replaces a prefix of the checkpoint's keys. Either may be empty. With a `*` in each, they
    /// are whole names, as in `rename("*/kernel", "*.weight")`. Of several that match a key, the
    /// longest applies.
    pub fn rename(mut self, key_prefix: &str, variable_prefix: &str) -> Self {
        self.renames.push((key_prefix.into(), variable_prefix.into()));
        self
    }

    /// Declares that a key is another name for a variable. If the checkpoint has several names for
    /// the variable, their tensors must be equal.
    pub fn tie(mut self, key: &str, variable: &str) -> Self {
        self.ties.push((key.into(), variable.into()));
        self
    }

    /// Declares keys that the model does not use, such as a critic's. The name is the checkpoint's,
    /// before any renaming.
    pub fn ignore(mut self, name: &str) -> Self {
        self.ignored.push(name.into());
        self
    }

    /// Reads tensors from TensorFlow's order into PyTorch's: `[in, out]` as `[out, in]`, and
    /// `[height, width, in, out]` as `[out, in, height, width]`. The name is the key's or the
    /// variable's. Vectors stay as they are.
    pub fn transpose(mut self, name: &str) -> Self {
        self.transposed.push(name.into());
        self
    }

    /// Restores just the variables under this name and any others given so. The rest keep their
    /// values, and all other keys are ignored.
    pub fn only(mut self, name: &str) -> Self {
        self.only.push(name.into());
        self
    }

    /// Declares variables that keep their values, such as buffers that no checkpoint holds.
    pub fn keep(mut self, name: &str) -> Self {
        self.kept.push(name.into());
        self
    }

    /// Lets variables hold infinities, as masks do. NaN is always refused.
    pub fn allow_infinite(mut self, name: &str) -> Self {
        self.may_be_infinite.push(name.into());
        self
    }

    /// A variable that the file freezes is restored if it is asked for by its whole name.
    pub(super) fn wants(&self, variable: &str, naming: &Naming) -> bool {
        let is_asked_for = match naming.frozen.contains(variable) {
            true => self.only.iter().any(|name| name == variable),
            false => self.only.is_empty() || covers(&self.only, variable),
        };
        is_asked_for && !covers(&self.kept, variable)
    }

    /// Every rule, for telling two bindings apart.
    pub(super) fn rules(&self) -> impl Hash {
        let Self { selected, renames, ties, ignored, transposed, only, kept, may_be_infinite } =
            self;
        (selected, renames, ties, ignored, transposed, only, kept, may_be_infinite)
    }

    pub(crate) fn needs_variables(&self) -> bool {
        !(self.ties.is_empty() && self.only.is_empty() && self.kept.is_empty())
    }

    pub(crate) fn allows_infinite(&self, name: &str) -> bool {
        covers(&self.may_be_infinite, name)
    }

    pub(crate) fn ignores(&self, key: &str) -> bool {
        !self.ignored.is_empty()
            && (covers(&self.ignored, key) || covers(&self.ignored, &unwrapped(key)))
    }

    pub(crate) fn transposes(&self, key: &str, name: &str) -> bool {
        !self.transposed.is_empty()
            && [key, &unwrapped(key), name].iter().any(|name| covers(&self.transposed, name))
    }

    /// A square weight fits either way, so nothing else would show a misspelt name.
    pub(crate) fn check_transposes<'a>(
        &self,
        names: impl Iterator<Item = &'a str> + Clone,
    ) -> Result<()> {
        for rule in &self.transposed {
            let covers = |name| is_under(rule, name) || is_under(rule, &unwrapped(name));
            ensure!(
                names.clone().any(covers),
                InvalidArgument,
                "`transpose` names `{rule}`, and no key or variable lies under it"
            );
        }
        Ok(())
    }

    pub(super) fn is_tie(&self, key: &str) -> bool {
        self.ties.iter().any(|tie| tie.0 == key || tie.0 == unwrapped(key))
    }

    /// What the rules make of a key. They may name it with its wrappers or without.
    pub(crate) fn renamed<'a>(&'a self, key: &'a str) -> Cow<'a, str> {
        if self.ties.is_empty() && self.renames.is_empty() {
            return key.into();
        }
        let plain = unwrapped(key);
        if let Some((_, variable)) = self.ties.iter().find(|tie| tie.0 == key || tie.0 == plain) {
            return variable.into();
        }
        let apply = |(from, to): &(String, String)| {
            let name = rename(from, to, key).or_else(|| rename(from, to, &plain))?;
            Some((from.len(), name))
        };
        let longest = self.renames.iter().filter_map(apply).max_by_key(|renamed| renamed.0);
        longest.map_or(key.into(), |renamed| renamed.1.into())
    }
}

fn rename(from: &str, to: &str, key: &str) -> Option<String> {
    match from.split_once('*') {
        Some((head, tail)) => {
            Some(to.replacen('*', key.strip_prefix(head)?.strip_suffix(tail)?, 1))
        }
        None => Some([to, key.strip_prefix(from)?].concat()),
    }
}

/// A name without what PyTorch's wrappers and TensorFlow's object checkpoints add to it.
pub(crate) fn unwrapped(name: &str) -> Cow<'_, str> {
    const WRAPPERS: [&str; 2] = ["module.", "_orig_mod."];
    let name = name.strip_suffix("/.ATTRIBUTES/VARIABLE_VALUE").unwrap_or(name);
    match WRAPPERS.iter().any(|wrapper| name.contains(wrapper)) {
        true => name.split_inclusive('.').filter(|part| !WRAPPERS.contains(part)).collect(),
        false => name.into(),
    }
}

pub(crate) fn covers(names: &[String], whole: &str) -> bool {
    names.iter().any(|name| is_under(name, whole))
}
