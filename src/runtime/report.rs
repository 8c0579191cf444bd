//! What a restore did with each of a checkpoint's tensors.

use super::Version;
use super::engine::Engine;
use crate::checkpoint::{BoundTensors, StoredType, Variables};
use crate::error::quoted;
use crate::tensor::DType;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// The outcome of a restore: the new version, and what was bound, tied, ignored and converted.
/// Keys are the checkpoint's, whole. It prints as a summary.
#[derive(Clone)]
pub struct RestoreReport {
    pub(super) version: Version,
    variables: Arc<Variables>,
    bound: Arc<BoundTensors>,
    /// Without it, each variable is stored in its own type.
    storage: Option<Arc<Storage>>,
}

/// The types in which a model stores its weights.
pub(super) struct Storage {
    /// The type that the model's options ask for.
    pub(super) dtype: DType,
    pub(super) of_variables: Vec<DType>,
}

impl RestoreReport {
    pub(crate) fn new(version: Version, variables: &Arc<Variables>, bound: BoundTensors) -> Self {
        Self { version, variables: Arc::clone(variables), bound: Arc::new(bound), storage: None }
    }

    pub(super) fn of_model(engine: &Engine, version: Version, bound: BoundTensors) -> Self {
        let storage = Some(Arc::clone(&engine.storage));
        Self { storage, ..Self::new(version, &engine.variables, bound) }
    }

    pub(super) fn bound_tensors(&self) -> &BoundTensors {
        &self.bound
    }

    /// The version that the restore made.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The file that was read, which for a folder is its newest. There is none for an `assign`.
    pub fn path(&self) -> Option<&Path> {
        self.bound.path.as_deref()
    }

    /// The branch that was taken, if the checkpoint is nested.
    pub fn branch(&self) -> Option<&str> {
        self.bound.branch.strip_suffix(['.', '/'])
    }

    /// Each key that was read, with the variable that it fed.
    pub fn bound(&self) -> impl Iterator<Item = (&str, &str)> {
        self.bound.feeds.iter().map(|feed| (self.key(feed.tensor), self.variable(feed.variable)))
    }

    /// Each further key for a weight that was read, with the variable that it stands for.
    pub fn tied(&self) -> impl Iterator<Item = (&str, &str)> {
        let tied = self.bound.tied().into_iter();
        tied.map(|(tensor, variable)| (self.key(tensor), self.variable(variable)))
    }

    /// The keys that were skipped, by a rule or for being in another branch.
    pub fn ignored(&self) -> impl Iterator<Item = &str> {
        let mut is_ignored: Vec<bool> =
            self.bound.tensors.iter().map(|stored| !stored.is_alias).collect();
        let fed = self.bound.feeds.iter().map(|feed| feed.tensor);
        let tied = self.bound.tied().into_iter().map(|(tensor, _)| tensor);
        fed.chain(tied).for_each(|tensor| is_ignored[tensor] = false);
        is_ignored.into_iter().enumerate().filter(|pair| pair.1).map(|(tensor, _)| self.key(tensor))
    }

    /// Each key that was converted to its variable's type, with the name of the type that it had, such
    /// as `bf16`. A key of the model's own [`dtype`](crate::Options::dtype) is never among them.
    pub fn converted(&self) -> impl Iterator<Item = (&str, String)> {
        self.bound.feeds.iter().filter_map(|feed| {
            let stored = &self.bound.tensors[feed.tensor];
            let own = match self.storage.as_deref() {
                Some(storage) => [storage.of_variables[feed.variable], storage.dtype],
                None => [self.variables.list[feed.variable].dtype; 2],
            };
            let is_own = own.into_iter().any(|dtype| stored.dtype == StoredType::Ours(dtype));
            (!is_own).then(|| (stored.name.as_str(), stored.dtype.to_string()))
        })
    }

    /// The keys that a rule transposed.
    pub fn transposed(&self) -> impl Iterator<Item = &str> {
        self.bound.transposed.iter().map(|&tensor| self.key(tensor))
    }

    /// The variables that kept their values.
    pub fn kept(&self) -> impl Iterator<Item = &str> {
        let is_fed = self.bound.fed(self.variables.list.len());
        (0..is_fed.len()).filter(move |&index| !is_fed[index]).map(|index| self.variable(index))
    }

    fn key(&self, tensor: usize) -> &str {
        &self.bound.tensors[tensor].name
    }

    fn variable(&self, variable: usize) -> &str {
        &self.variables.list[variable].name
    }
}

impl fmt::Display for RestoreReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "version {}: restored {} of {} variables",
            self.version,
            self.bound.feeds.len(),
            self.variables.list.len()
        )?;
        if let Some(branch) = self.branch() {
            write!(f, " from the branch `{branch}`")?;
        }
        self.path().iter().try_for_each(|path| write!(f, " in {}", path.display()))?;
        let lists: [(&str, Vec<&str>); 5] = [
            ("tied", self.tied().map(|pair| pair.0).collect()),
            ("converted", self.converted().map(|pair| pair.0).collect()),
            ("transposed", self.transposed().collect()),
            ("ignored", self.ignored().collect()),
            ("kept", self.kept().collect()),
        ];
        let mut lists = lists.iter().filter(|(_, names)| !names.is_empty());
        lists.try_for_each(|(what, names)| {
            write!(f, "\n  {} {what}: {}", names.len(), quoted(names))
        })
    }
}

impl fmt::Debug for RestoreReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
