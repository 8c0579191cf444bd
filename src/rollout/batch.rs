//! A batch of experience, stored as one list for each field.

use super::{Column, Spaces};
use crate::error::{Result, ensure, error};
use crate::memory::check_room;
use crate::tensor::{TensorView, bracketed};
use std::fmt;
use std::ops::Range;

/// Transitions, with one entry for each in every list but those of episodes.
///
/// A worker fills it in the order `[steps, envs]`. A batch that is filled again reuses its memory.
/// One whose lists do not agree in length, or that is for environments of another shape, is refused
/// wherever it is passed.
#[non_exhaustive]
pub struct Batch {
    /// The observations that the policy acted on, with a column for each part.
    pub observations: Vec<Column>,
    /// The actions that it took, before any clipping.
    pub actions: Column,
    /// Each action's log-probability under [`Sample`](super::Exploration::Sample), and otherwise 0.
    pub log_probs: Vec<f32>,
    /// The reward for each action.
    pub rewards: Vec<f32>,
    /// The observation after each action. At an episode's end it is the final one, before the
    /// reset.
    pub next_observations: Vec<Column>,
    /// Whether the episode reached a terminal state.
    pub terminated: Vec<bool>,
    /// Whether the episode was cut off, as by a time limit.
    pub truncated: Vec<bool>,
    /// False for a step that only reset the environment, as some of Gymnasium's vector
    /// environments take. No agent learns from it.
    pub valid: Vec<bool>,
    /// The acting policy's training step or, if that is not known, its version's sequence number.
    pub versions: Vec<i64>,
    /// The returns of the episodes that ended.
    pub episode_returns: Vec<f32>,
    /// Their lengths.
    pub episode_lengths: Vec<i64>,
    /// The number of environments that were stepped together.
    pub envs: usize,
}

/// Does the same for each list that has one number for each transition.
macro_rules! for_each_list {
    (|$list:ident $(, $other:ident)?| in $batch:ident $(, $from:ident)? => $work:expr) => {
        for_each_list!(@ [log_probs rewards terminated truncated valid versions]
            ($list $batch) ($($other $from)?) $work)
    };
    (@ [$($field:ident)*] $own:tt $others:tt $work:expr) => {{
        $(for_each_list!(@ $field $own $others $work);)*
    }};
    (@ $field:ident ($list:ident $batch:ident) ($($other:ident $from:ident)?) $work:expr) => {{
        let $list = &mut $batch.$field;
        $(let $other = &$from.$field;)?
        $work
    }};
}

impl Batch {
    /// An empty batch for an environment, or for [`Spaces`].
    pub fn new(env: impl Into<Spaces>) -> Self {
        let Spaces { observations, action } = env.into();
        let columns = observations.iter().map(|(name, space)| Column::new(name, space.layout()));
        Self::with_columns(columns.collect(), Column::new("actions", action.layout()))
    }

    /// An empty batch for the same environments.
    pub(super) fn empty_like(&self) -> Self {
        let observations = self.observations.iter().map(Column::empty_like);
        Self::with_columns(observations.collect(), self.actions.empty_like())
    }

    fn with_columns(observations: Vec<Column>, actions: Column) -> Self {
        Self {
            next_observations: observations.clone(),
            observations,
            actions,
            log_probs: Vec::new(),
            rewards: Vec::new(),
            terminated: Vec::new(),
            truncated: Vec::new(),
            valid: Vec::new(),
            versions: Vec::new(),
            episode_returns: Vec::new(),
            episode_lengths: Vec::new(),
            envs: 1,
        }
    }

    /// The number of transitions.
    pub fn len(&self) -> usize {
        self.rewards.len()
    }

    /// Whether the batch has no transitions.
    pub fn is_empty(&self) -> bool {
        self.rewards.is_empty()
    }

    /// Empties the batch, and keeps its memory.
    pub fn clear(&mut self) {
        self.set_len(0);
        self.episode_returns.clear();
        self.episode_lengths.clear();
    }

    /// `observations` and `next_observations` as inputs, `[transitions, ..]`, if they have one part.
    pub fn observation_views(&self) -> Result<[TensorView<'_>; 2]> {
        self.check_lengths()?;
        match (&self.observations[..], &self.next_observations[..]) {
            ([now], [next]) => Ok([now.view(), next.view()]),
            (all, _) => Err(error!(InvalidArgument, "view each of the columns {all:?} by itself")),
        }
    }

    /// Replaces the contents with the transitions of `from` at these indices.
    pub fn select(
        &mut self,
        from: &Self,
        indices: impl ExactSizeIterator<Item = usize>,
    ) -> Result<()> {
        self.check_source(from)?;
        self.resize(indices.len())?;
        for (to, index) in (0..self.len()).zip(indices) {
            let count = from.len();
            ensure!(index < count, InvalidArgument, "there is no transition {index} among {count}");
            self.copy(to, from, index..index + 1);
        }
        Ok(())
    }

    /// Appends another batch's transitions.
    pub fn append(&mut self, other: &Self) -> Result<()> {
        self.check_lengths()?;
        self.check_source(other)?;
        let start = self.len();
        self.resize(start + other.len())?;
        self.copy(start, other, 0..other.len());
        Ok(())
    }

    /// The observations, the next ones, and then the actions.
    pub(super) fn columns(&self) -> impl Iterator<Item = &Column> {
        self.observations.iter().chain(&self.next_observations).chain([&self.actions])
    }

    pub(super) fn columns_mut(&mut self) -> impl Iterator<Item = &mut Column> {
        self.observations.iter_mut().chain(&mut self.next_observations).chain([&mut self.actions])
    }

    /// Refuses a batch that is for other observations or actions than `wanted` is.
    pub(super) fn check_layout(&self, wanted: &Self) -> Result<()> {
        let counts = |batch: &Self| [batch.observations.len(), batch.next_observations.len()];
        let is_like = |(a, b): (&Column, &Column)| a.has_rows_like(b.dtype(), b.row_shape());
        ensure!(
            counts(self) == counts(wanted) && self.columns().zip(wanted.columns()).all(is_like),
            InvalidArgument,
            "the batch is for {}, not {}; make it with `Batch::new` from the same environment",
            self.describe_layout(),
            wanted.describe_layout()
        );
        Ok(())
    }

    fn describe_layout(&self) -> String {
        let describe = |it: &Column| format!("{} of {}", bracketed(it.row_shape()), it.dtype());
        let observations = Vec::from_iter(self.observations.iter().map(describe)).join(", ");
        format!("observations {observations} and actions {}", describe(&self.actions))
    }

    /// Refuses a batch from which transitions cannot be copied into this one.
    pub(super) fn check_source(&self, other: &Self) -> Result<()> {
        other.check_layout(self)?;
        other.check_lengths()
    }

    fn check_lengths(&self) -> Result<()> {
        let lists = [
            ("actions", self.actions.rows()),
            ("log_probs", self.log_probs.len()),
            ("terminated", self.terminated.len()),
            ("truncated", self.truncated.len()),
            ("valid", self.valid.len()),
            ("versions", self.versions.len()),
        ];
        let now = self.observations.iter().map(|it| ("observations", it.rows()));
        let next = self.next_observations.iter().map(|it| ("next_observations", it.rows()));
        let count = self.len();
        match now.chain(next).chain(lists).find(|&(_, rows)| rows != count) {
            None => Ok(()),
            Some((name, rows)) => Err(error!(
                InvalidArgument,
                "the batch has {count} reward(s), so its `{name}` must have as many rows, not {rows}"
            )),
        }
    }

    /// Refuses numbers that would spoil running statistics, or fail every step that samples them
    /// from a replay buffer.
    pub(super) fn check_finite(&self) -> Result<()> {
        let floats = self.columns().filter_map(|column| {
            // The type is asked first, since the error of a wrong one would allocate.
            let is_float = column.dtype() == crate::tensor::DType::F32;
            Some((column.name(), is_float.then(|| column.as_slice::<f32>().ok())??))
        });
        for (name, values) in floats.chain([("rewards", &self.rewards[..])]) {
            if let Some(value) = first_unusable(values) {
                return Err(error!(
                    NonFinite,
                    "the batch's `{name}` holds {value:e}; nothing was learned"
                ));
            }
        }
        Ok(())
    }

    pub(super) fn resize(&mut self, length: usize) -> Result<()> {
        if length > self.rewards.capacity() {
            let added = self.transition_bytes().saturating_mul(length - self.len());
            check_room(added).map_err(|cause| {
                cause.context(format_args!("ask for fewer than {length} transitions"))
            })?;
        }
        self.set_len(length);
        Ok(())
    }

    fn set_len(&mut self, length: usize) {
        self.columns_mut().for_each(|column| column.resize(length));
        for_each_list!(|list| in self => list.resize(length, Default::default()));
    }

    /// Overwrites the transitions from `to` on.
    #[inline]
    pub(super) fn copy(&mut self, to: usize, from: &Self, rows: Range<usize>) {
        let pairs = self.columns_mut().zip(from.columns());
        pairs.for_each(|(column, source)| column.copy(to, source, rows.clone()));
        for_each_list!(|list, source| in self, from => {
            list[to..][..rows.len()].copy_from_slice(&source[rows.clone()]);
        });
    }

    /// As [`select`](Self::select), for a source and rows that are known to fit.
    pub(super) fn gather(&mut self, from: &Self, rows: &[usize]) -> Result<()> {
        self.resize(rows.len())?;
        self.columns_mut().zip(from.columns()).for_each(|(own, source)| own.gather(source, rows));
        for_each_list!(|list, source| in self, from => {
            list.iter_mut().zip(rows).for_each(|(to, &row)| *to = source[row]);
        });
        Ok(())
    }

    pub(super) fn transition_bytes(&self) -> usize {
        let lists = 2 * size_of::<f32>() + 3 * size_of::<bool>() + size_of::<i64>();
        self.columns().fold(lists, |bytes, column| bytes.saturating_add(column.row_bytes()))
    }
}

/// The first number that is not finite, or whose square is not.
#[doc(hidden)]
pub fn first_unusable(values: &[f32]) -> Option<f32> {
    let is_usable = |x: f32| x * x < f32::INFINITY;
    // A pass that never stops early runs on vectors.
    let are_usable = values.iter().fold(true, |all, &x| all & is_usable(x));
    if are_usable { None } else { values.iter().copied().find(|&x| !is_usable(x)) }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("len", &self.len())
            .field("envs", &self.envs)
            .finish_non_exhaustive()
    }
}
