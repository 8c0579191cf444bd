//! Choosing the branch of a nested checkpoint that holds the model's weights.

use super::binding::unwrapped;
use super::matching::{BranchMatch, data_owner};
use crate::checkpoint::{Binding, BoundTensors, Catalog, Feed, Variables};
use crate::error::{Result, ensure, error, quoted};
use crate::graph::is_under;
use std::cmp::Reverse;

impl Binding {
    /// Checks names, shapes and types before any data is read.
    pub(crate) fn bind(&self, variables: &Variables, catalog: Catalog) -> Result<BoundTensors> {
        self.check_names_exist(variables)?;
        self.check_graph(variables, catalog.graph.as_ref())?;
        let branch = match &self.selected {
            Some(name) => catalog.branch_named(name)?,
            None if catalog.branches.is_empty() => String::new(),
            None => self.fitting_branch(variables, &catalog)?.into(),
        };
        let keys = catalog.tensors.iter().filter_map(|stored| stored.name.strip_prefix(&branch));
        self.check_transposes(keys.chain(variables.list.iter().map(|variable| &*variable.name)))?;
        let members = (catalog.members(&branch), branch.len());
        let matched = BranchMatch::new(self, variables, &catalog.tensors, members);
        matched.check(variables, &catalog.tensors).map_err(|cause| match branch.is_empty() {
            true => cause,
            false => cause.context(format_args!("in its branch `{}`", shown(&branch))),
        })?;
        let BranchMatch { feeds, transposed, .. } = matched;
        Ok(BoundTensors { tensors: catalog.tensors, feeds, transposed, branch, path: None })
    }

    /// Per variable: whether a restore under these rules feeds it.
    pub(crate) fn feeds(&self, variables: &Variables) -> Result<Vec<bool>> {
        self.check_names_exist(variables)?;
        Ok(variables.list.iter().map(|one| self.wants(&one.name, &variables.naming)).collect())
    }

    fn check_names_exist(&self, variables: &Variables) -> Result<()> {
        for name in self.only.iter().chain(&self.kept) {
            let exists = variables.list.iter().any(|variable| is_under(name, &variable.name));
            ensure!(exists, InvalidArgument, "the model has no variable under `{name}`");
        }
        Ok(())
    }

    /// The branch that has all the weights or, for a useful error, the one that comes closest.
    fn fitting_branch<'a>(&self, variables: &Variables, catalog: &'a Catalog) -> Result<&'a str> {
        let tensors = &catalog.tensors;
        let mut by_name: Vec<usize> = (0..tensors.len()).collect();
        by_name.sort_by_key(|&index| &tensors[index].name);
        // Branches that would feed the same data count as one contender.
        let mut contenders: Vec<(&str, Vec<(usize, usize)>)> = Vec::new();
        let mut best = None;
        let match_branch = |branch: &str| {
            let first = by_name.partition_point(|&index| *tensors[index].name < *branch);
            let count =
                by_name[first..].partition_point(|&index| tensors[index].name.starts_with(branch));
            let mut members = by_name[first..][..count].to_vec();
            members.sort_unstable();
            (BranchMatch::new(self, variables, tensors, (members.into_iter(), branch.len())), count)
        };
        // Where the format says which branch holds the weights, no callback's copy is a candidate.
        let branches =
            catalog.branches.iter().filter(|branch| branch.starts_with(catalog.main_branch));
        for branch in branches.map(String::as_str).chain([""]) {
            let (matched, count) = match_branch(branch);
            let suffices = !matched.feeds.is_empty() && matched.suffices(variables, tensors);
            if suffices {
                let fed = matched
                    .feeds
                    .iter()
                    .map(|feed| (feed.variable, data_owner(tensors, feed.tensor)));
                let mut fed: Vec<_> = fed.collect();
                fed.sort_unstable();
                if contenders.iter().all(|other| other.1 != fed) {
                    contenders.push((branch, fed));
                }
            }
            let fits = suffices && matched.check(variables, tensors).is_ok();
            let distance = Reverse(count.abs_diff(variables.list.len()));
            best = best.max(Some((fits, suffices, matched.feeds.len(), distance, branch)));
        }
        // The trained weights may need a rename, while a copy of them happens to need none.
        if let [(only, fed)] = &contenders[..]
            && !only.is_empty()
            && catalog.main_branch.is_empty()
        {
            let (name, only) = (&variables.list[fed[0].0].name, *only);
            let prefixes =
                tensors.iter().filter(|stored| stored.same_data_as.is_none() && !stored.is_alias);
            let prefixes = prefixes.filter_map(|stored| stored.name.strip_suffix(name.as_str()));
            let mut others =
                prefixes.filter(|prefix| prefix.ends_with('.') && !prefix.starts_with(only));
            let is_own =
                |feed: &Feed| fed.contains(&(feed.variable, data_owner(tensors, feed.tensor)));
            let rival = others.find(|prefix| {
                let matched = match_branch(prefix).0;
                matched.suffices(variables, tensors) && !matched.feeds.iter().all(is_own)
            });
            contenders.extend(rival.map(|rival| (rival, Vec::new())));
        }
        ensure!(
            contenders.len() < 2,
            Mismatch,
            "its branches {} each hold the model's weights; choose one with `select` (--select)",
            quoted(contenders.iter().map(|contender| shown(contender.0)))
        );
        Ok(best.map_or("", |best| best.4))
    }
}

impl Catalog {
    /// What the keys under a name start with.
    pub(crate) fn branch_named(&self, name: &str) -> Result<String> {
        let name = shown(name);
        if name.is_empty() {
            return Ok(String::new());
        }
        let mut prefixes = ['.', '/'].into_iter().map(|separator| format!("{name}{separator}"));
        let wrapped = || {
            let dotted = format!("{name}.");
            let mut prefixes = self.tensors.iter().flat_map(|stored| {
                stored.name.match_indices('.').map(|(at, _)| &stored.name[..=at])
            });
            prefixes.find(|prefix| unwrapped(prefix) == dotted).map(String::from)
        };
        let found = prefixes.find(|prefix| self.members(prefix).next().is_some());
        found.or_else(wrapped).ok_or_else(|| {
            let heads = self.tensors.iter().filter_map(|stored| stored.name.split_once(['.', '/']));
            let heads = quoted(std::collections::BTreeSet::from_iter(heads.map(|(head, _)| head)));
            error!(Mismatch, "it has no tensors under `{name}`; its branches are {heads}")
        })
    }

    pub(crate) fn members(&self, branch: &str) -> impl Iterator<Item = usize> {
        (0..self.tensors.len()).filter(move |&index| self.tensors[index].name.starts_with(branch))
    }
}

fn shown(branch: &str) -> &str {
    branch.strip_suffix(['.', '/']).unwrap_or(branch)
}
