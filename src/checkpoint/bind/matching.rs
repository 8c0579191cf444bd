//! Matching the keys of one branch of a checkpoint to a model's variables.

use super::binding::unwrapped;
use super::suggest;
use crate::checkpoint::read::rearrange::transposed;
use crate::checkpoint::{Binding, Catalog, StoredTensor, TensorData};
use crate::error::{Error, Result, ensure, error, quoted};
use crate::graph::{Naming, RESERVED, TensorInfo, matches};
use crate::tensor::{DType, Elements, Extents, bracketed, describe, fixed_extents};
use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// What a checkpoint has to feed. It is made once, so that a restore only looks names up.
pub(crate) struct Variables {
    /// No other list of variables has it.
    pub(super) id: u64,
    pub(crate) list: Vec<Variable>,
    pub(super) naming: Naming,
    /// Finds a variable by its name, or by another name that the model's file records.
    by_name: HashMap<String, usize>,
    /// Finds a variable by its name without `module.` and the like, unless two have that name.
    by_plain_name: HashMap<String, Option<usize>>,
    /// The unused keys that are plain names. Only patterns stay in `naming`, so matching is quick.
    unused: HashSet<String>,
}

pub(crate) struct Variable {
    pub(crate) name: String,
    pub(crate) dtype: DType,
    pub(crate) shape: Extents,
}

/// A checkpoint whose names, shapes and types fit.
pub(crate) struct BoundTensors {
    pub(crate) tensors: Vec<StoredTensor>,
    /// The feeds are in the checkpoint's order, so that it is read front to back.
    pub(crate) feeds: Vec<Feed>,
    pub(crate) transposed: Vec<usize>,
    pub(crate) branch: String,
    pub(crate) path: Option<PathBuf>,
}

/// What one variable's slot is fed.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Feed {
    pub(crate) variable: usize,
    pub(crate) tensor: usize,
    /// Other tensors for the same variable, which must be equal to the first.
    pub(crate) tied: Vec<usize>,
    pub(crate) allow_infinite: bool,
}

/// The result of matching one branch's keys to the variables.
pub(super) struct BranchMatch<'a> {
    binding: &'a Binding,
    pub(super) feeds: Vec<Feed>,
    pub(super) transposed: Vec<usize>,
    /// Per variable, its feed and whether that came by another name. It is empty until there is
    /// one, since an optimizer's state has a branch for each variable.
    feed_of: Vec<Option<(usize, bool)>>,
    unused: Vec<&'a str>,
    fault: Option<Error>,
}

impl Variables {
    pub(crate) fn of_graph(variables: &[TensorInfo], naming: Naming) -> Self {
        let describe = |info: &TensorInfo| {
            let shape = fixed_extents(info.shape()).unwrap_or_default();
            Variable { name: info.name().into(), dtype: info.dtype(), shape }
        };
        Self::new(variables.iter().map(describe).collect(), naming)
    }

    pub(crate) fn new(list: Vec<Variable>, mut naming: Naming) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut by_name: HashMap<String, usize> =
            list.iter().map(|variable| variable.name.clone()).zip(0..).collect();
        for (other, name) in &naming.ties {
            by_name.extend(by_name.get(name).map(|&variable| (other.clone(), variable)));
        }
        let mut by_plain_name = HashMap::new();
        for (name, &variable) in &by_name {
            let plain = unwrapped(name);
            if plain != *name {
                let first = by_name.get(&*plain).copied().unwrap_or(variable);
                let entry = by_plain_name.entry(plain.into_owned()).or_insert(Some(first));
                *entry = entry.filter(|&earlier| earlier == variable);
            }
        }
        let unused = naming.unused.extract_if(.., |pattern| !pattern.contains('*')).collect();
        Self { id: NEXT_ID.fetch_add(1, Relaxed), list, naming, by_name, by_plain_name, unused }
    }

    pub(crate) fn takes_adapters(&self) -> bool {
        self.naming.takes_adapters
    }

    fn find(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied().or_else(|| {
            let plain = unwrapped(name);
            self.by_plain_name.get(&*plain).copied().unwrap_or(self.by_name.get(&*plain).copied())
        })
    }

    /// The wrapper's prefix, if any, with which the most keys are names of variables.
    fn likeliest_prefix(&self, keys: &[(usize, &str, Cow<'_, str>)]) -> &str {
        if self.naming.prefixes.is_empty() {
            return "";
        }
        let known = |prefix: &&str| {
            keys.iter().filter(|key| self.find(&[prefix, &*key.2].concat()).is_some()).count()
        };
        self.naming.prefixes.iter().map(String::as_str).chain([""]).max_by_key(known).unwrap_or("")
    }

    /// Beside the weights, PyTorch and TensorFlow save counters that have no part in any result.
    fn is_known_unused(&self, name: &str) -> bool {
        let plain = unwrapped(name);
        let norm = plain.strip_suffix("num_batches_tracked");
        norm.is_some_and(|norm| self.find(&[norm, "running_mean"].concat()).is_some())
            || matches!(&*plain, "save_counter" | "global_step")
            || self.unused.contains(name)
            || self.unused.contains(&*plain)
            || self
                .naming
                .unused
                .iter()
                .any(|pattern| matches(pattern, name) || matches(pattern, &plain))
    }
}

impl BoundTensors {
    pub(crate) fn in_order(Catalog { tensors, .. }: Catalog) -> Self {
        let feed =
            |index| Feed { variable: index, tensor: index, tied: Vec::new(), allow_infinite: true };
        let feeds = (0..tensors.len()).map(feed).collect();
        Self { tensors, feeds, transposed: Vec::new(), branch: String::new(), path: None }
    }

    /// For each of the model's `count` variables, whether a tensor feeds it.
    pub(crate) fn fed(&self, count: usize) -> Vec<bool> {
        let mut is_fed = vec![false; count];
        self.feeds.iter().for_each(|feed| is_fed[feed.variable] = true);
        is_fed
    }

    /// The keys that feed nothing and stand for a variable that is fed, each with that variable.
    pub(crate) fn tied(&self) -> Vec<(usize, usize)> {
        let mut variable_of = HashMap::new();
        for feed in &self.feeds {
            let names = feed.tied.iter().chain([&feed.tensor]);
            variable_of
                .extend(names.map(|&tensor| (data_owner(&self.tensors, tensor), feed.variable)));
        }
        let fed: HashSet<usize> = self.feeds.iter().map(|feed| feed.tensor).collect();
        let others = (0..self.tensors.len())
            .filter(|tensor| !fed.contains(tensor) && !self.tensors[*tensor].is_alias);
        others
            .filter_map(|tensor| {
                Some((tensor, *variable_of.get(&data_owner(&self.tensors, tensor))?))
            })
            .collect()
    }

    /// The tensors that are tied to a feed's, and that the file's header does not show to be equal.
    pub(crate) fn ties_to_compare<'a>(
        &'a self,
        feed: &'a Feed,
    ) -> impl Iterator<Item = usize> + Clone {
        let identity =
            |tensor: usize| (data_owner(&self.tensors, tensor), self.transposed.contains(&tensor));
        let content = |tensor: usize| {
            let stored = &self.tensors[tensor];
            stored.stored_crc32().map(|sum| (sum, &stored.dtype))
        };
        feed.tied.iter().copied().filter(move |&other| {
            identity(other) != identity(feed.tensor)
                && (content(other).is_none() || content(other) != content(feed.tensor))
        })
    }

    /// Compares the tensors that are declared to be one weight, by their CRC-32 if they are in a
    /// file, so that it is read in order.
    pub(crate) fn check_ties(&self, feed: &Feed, source: &mut dyn TensorData) -> Result<()> {
        for other in self.ties_to_compare(feed) {
            let (a, b) = (&self.tensors[feed.tensor], &self.tensors[other]);
            let is_equal = match source.view(feed.tensor).zip(source.view(other)) {
                _ if a.dtype != b.dtype => false,
                Some((a, b)) => match (a.elements(), b.elements()) {
                    (Elements::Host(a), Elements::Host(b)) => a == b,
                    (one, other) => one == other || a.to_tensor()? == b.to_tensor()?,
                },
                None => a.crc32(feed.tensor, source)? == b.crc32(other, source)?,
            };
            let (a, b) = (&a.name, &b.name);
            ensure!(is_equal, Mismatch, "`{a}` and `{b}` are declared tied, but they differ");
        }
        Ok(())
    }
}

/// The first tensor of the file with this tensor's data, which may be this one.
pub(crate) fn data_owner(tensors: &[StoredTensor], index: usize) -> usize {
    tensors[index].same_data_as.unwrap_or(index)
}

impl<'a> BranchMatch<'a> {
    /// `members` are the tensors of the branch, whose name takes the first `skipped` bytes of theirs.
    pub(super) fn new(
        binding: &'a Binding,
        variables: &'a Variables,
        tensors: &'a [StoredTensor],
        (members, skipped): (impl Iterator<Item = usize>, usize),
    ) -> Self {
        let naming = &variables.naming;
        let keys = members.map(|tensor| (tensor, &tensors[tensor].name[skipped..]));
        let keys = keys.filter(|(_, key)| !binding.ignores(key));
        let keys: Vec<_> = keys.map(|(tensor, key)| (tensor, key, binding.renamed(key))).collect();
        let prefix = variables.likeliest_prefix(&keys);

        let (feeds, transposed, feed_of, unused) = Default::default();
        let mut matched = Self { binding, feeds, transposed, feed_of, unused, fault: None };
        let (mut unmatched, mut matched_data) = (Vec::new(), HashSet::new());
        for (tensor, key, name) in keys {
            let name = if prefix.is_empty() { name } else { [prefix, &name].concat().into() };
            let stored = &tensors[tensor];
            let Some(variable) = variables.find(&name) else {
                if naming.constants.contains(&*unwrapped(&name)) && binding.only.is_empty() {
                    matched.fault.get_or_insert(constant(&name));
                }
                // An alias stands in for its key, unless that is in the branch too.
                let branch = &stored.name[..skipped];
                let is_spare = stored.is_alias
                    && tensors[data_owner(tensors, tensor)].name.starts_with(branch);
                if !(is_spare
                    || stored.is_extra
                    || key.starts_with(RESERVED)
                    || variables.is_known_unused(&name))
                {
                    unmatched.push((tensor, key));
                }
                continue;
            };
            matched_data.extend(stored.same_data_as);
            let own_name = &variables.list[variable].name;
            if !binding.wants(own_name, naming) {
                continue;
            }
            if stored.shape.len() > 1 && binding.transposes(key, own_name) {
                matched.transposed.push(tensor);
            }
            let is_tie = stored.is_alias
                || binding.is_tie(key)
                || (name != *own_name && unwrapped(&name) != unwrapped(own_name));
            matched.feed_of.resize(variables.list.len(), None);
            let Some((feed, is_first_tie)) = matched.feed_of[variable] else {
                matched.feed_of[variable] = Some((matched.feeds.len(), is_tie));
                let allow_infinite =
                    binding.allows_infinite(own_name) || naming.may_be_infinite.contains(own_name);
                matched.feeds.push(Feed { variable, tensor, tied: Vec::new(), allow_infinite });
                continue;
            };
            let first = matched.feeds[feed].tensor;
            if !(is_tie
                || is_first_tie
                || data_owner(tensors, first) == data_owner(tensors, tensor))
            {
                matched
                    .fault
                    .get_or_insert(fed_twice([&tensors[first].name, &stored.name], own_name));
            }
            matched.feeds[feed].tied.push(tensor);
        }

        if binding.only.is_empty() && !unmatched.is_empty() {
            // A key counts as used if another key with the same data is.
            matched_data.extend(matched.feeds.iter().map(|feed| feed.tensor));
            unmatched.retain(|&(tensor, _)| !matched_data.contains(&data_owner(tensors, tensor)));
            matched.unused = unmatched.into_iter().map(|(_, key)| key).collect();
        }
        matched
    }

    fn missing<'v>(&self, variables: &'v Variables) -> impl Iterator<Item = &'v str> {
        let all = variables.list.iter().map(|variable| variable.name.as_str()).enumerate();
        let unfed = all.filter(|(index, _)| self.feed_of.get(*index).is_none_or(Option::is_none));
        unfed.map(|(_, name)| name).filter(|name| self.binding.wants(name, &variables.naming))
    }

    /// Whether the branch has all that the variables need, whatever else it has.
    pub(super) fn suffices(&self, variables: &Variables, tensors: &[StoredTensor]) -> bool {
        self.missing(variables).next().is_none() && self.check_types(variables, tensors).is_ok()
    }

    pub(super) fn check(&self, variables: &Variables, tensors: &[StoredTensor]) -> Result<()> {
        if let Some(fault) = &self.fault {
            return Err(fault.clone());
        }
        let missing: Vec<&str> = self.missing(variables).collect();
        if !missing.is_empty() || !self.unused.is_empty() {
            let fed = self.feeds.iter().map(|feed| tensors[feed.tensor].name.as_str());
            let may_be_lost = variables.naming.may_have_lost_weights
                || (missing.is_empty() && suggest::share_a_layer(&self.unused, fed));
            return Err(suggest::mismatch(&missing, &self.unused, may_be_lost));
        }
        self.check_types(variables, tensors)
    }

    fn check_types(&self, variables: &Variables, tensors: &[StoredTensor]) -> Result<()> {
        const SHOWN: usize = 8;
        let mut faults = Vec::new();
        for feed in &self.feeds {
            let Variable { dtype, shape: wanted, .. } = &variables.list[feed.variable];
            for index in [&feed.tensor].into_iter().chain(&feed.tied) {
                let stored = &tensors[*index];
                let is_float = stored.dtype.as_float().is_some();
                if !is_float && stored.dtype.as_integer().is_none() {
                    return Err(stored.unusable());
                }
                let is_transposed = self.transposed.binary_search(index).is_ok();
                let shape =
                    if is_transposed { transposed(&stored.shape) } else { stored.shape.clone() };
                if shape == *wanted && is_float == dtype.is_float() {
                    continue;
                }
                let hint = match is_transposed {
                    true => ", once it is transposed",
                    false if shape != *wanted && transposed(&shape) == *wanted => {
                        ", its transpose (--transpose)"
                    }
                    false => "",
                };
                let (name, needed) = (&stored.name, describe(*dtype, wanted));
                let found = format!("{}{}", stored.dtype, bracketed(&shape));
                faults.push(format!("`{name}` is {found} where the model needs {needed}{hint}"));
            }
        }
        let more = faults.len().saturating_sub(SHOWN);
        faults.truncate(SHOWN);
        faults.extend((more > 0).then(|| format!("{more} more do not fit")));
        let faults = faults.join("; ");
        ensure!(faults.is_empty(), Mismatch, "{faults}; is it another model's checkpoint?");
        Ok(())
    }
}

fn constant(name: &str) -> Error {
    error!(
        NotRestorable,
        "the model uses `{name}` as a constant, which cannot be restored; only if it never changes, \
         declare it with `ignore` (--ignore)"
    )
}

fn fed_twice(keys: [&String; 2], variable: &str) -> Error {
    error!(
        Mismatch,
        "{} both feed the variable `{variable}`; declare one with `ignore` (--ignore), or with `tie` \
         (--tie) if they are one weight",
        quoted(keys)
    )
}
