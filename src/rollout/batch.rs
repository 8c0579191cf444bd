//! A batch of experience, stored as one list for each field.

use super::Env;
use crate::error::{Result, ensure};
use crate::memory::check_room;
use crate::tensor::{Element, Extents, TensorView};
use std::fmt;
use std::ops::Range;

/// Transitions, with one entry for each in every list but `episode_returns`.
///
/// A worker fills it in the order `[steps, envs]`. A batch that is filled again reuses its memory.
/// One whose lists do not agree in length, or that is for environments of another shape, is refused
/// wherever it is passed.
pub struct Batch<E: Env> {
    /// The observations that the policy acted on.
    pub observations: Vec<E::Observation>,
    /// The actions that it took.
    pub actions: Vec<E::Action>,
    /// Each action's log-probability under [`Sample`](super::Exploration::Sample), and otherwise 0.
    pub log_probs: Vec<f32>,
    /// The reward for each action.
    pub rewards: Vec<f32>,
    /// The observation after each action. At an episode's end it is the final one, before the
    /// reset.
    pub next_observations: Vec<E::Observation>,
    /// Whether the episode reached a terminal state.
    pub terminated: Vec<bool>,
    /// Whether the episode was cut off, as by a time limit.
    pub truncated: Vec<bool>,
    /// The acting policy's training step or, if that is not known, its version's sequence number.
    pub versions: Vec<i64>,
    /// The returns of the episodes that ended.
    pub episode_returns: Vec<f32>,
    /// The number of environments that were stepped together.
    pub envs: usize,
    observation_shape: Extents,
    action_length: usize,
}

impl<E: Env> Batch<E> {
    /// An empty batch for environments like this one.
    pub fn new(env: &E) -> Self {
        Self::shaped(env.observation_shape().into(), env.action_length())
    }

    /// An empty batch for the same environments.
    pub(super) fn empty_like(&self) -> Self {
        Self::shaped(self.observation_shape.clone(), self.action_length)
    }

    fn shaped(observation_shape: Extents, action_length: usize) -> Self {
        Self {
            observations: Vec::new(),
            actions: Vec::new(),
            log_probs: Vec::new(),
            rewards: Vec::new(),
            next_observations: Vec::new(),
            terminated: Vec::new(),
            truncated: Vec::new(),
            versions: Vec::new(),
            episode_returns: Vec::new(),
            envs: 1,
            observation_shape,
            action_length,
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
    }

    /// `observations` and `next_observations` as inputs: `[transitions, ..]`.
    pub fn observation_views(&self) -> Result<[TensorView<'_>; 2]> {
        let shape: Extents =
            [self.len()].into_iter().chain(self.observation_shape.iter().copied()).collect();
        Ok([
            TensorView::new(&self.observations, &shape)?,
            TensorView::new(&self.next_observations, &shape)?,
        ])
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

    /// Refuses a batch that is for other observations or actions.
    pub(super) fn check_shape(
        &self,
        observation_shape: &[usize],
        action_length: usize,
    ) -> Result<()> {
        let (own, wanted) =
            ((&self.observation_shape[..], self.action_length), (observation_shape, action_length));
        ensure!(
            own == wanted,
            InvalidArgument,
            "the batch is for observations {:?} and actions [{}], not {observation_shape:?} and \
             [{action_length}]; make it with `Batch::new` from the same environment",
            own.0,
            own.1
        );
        Ok(())
    }

    /// Refuses a batch from which transitions cannot be copied into this one.
    pub(super) fn check_source(&self, other: &Self) -> Result<()> {
        other.check_shape(&self.observation_shape, self.action_length)?;
        other.check_lengths()
    }

    fn check_lengths(&self) -> Result<()> {
        let (count, obs_len) = (self.len(), self.observation_shape.iter().product());
        let lists = [
            ("observations", self.observations.len(), obs_len),
            ("actions", self.actions.len(), self.action_length),
            ("log_probs", self.log_probs.len(), 1),
            ("next_observations", self.next_observations.len(), obs_len),
            ("terminated", self.terminated.len(), 1),
            ("truncated", self.truncated.len(), 1),
            ("versions", self.versions.len(), 1),
        ];
        for (name, length, each) in lists {
            let wanted = count.saturating_mul(each);
            ensure!(
                length == wanted,
                InvalidArgument,
                "the batch has {count} reward(s), so its `{name}` must have {wanted} element(s), not {length}"
            );
        }
        Ok(())
    }

    pub(super) fn resize(&mut self, length: usize) -> Result<()> {
        let bytes = self.transition_bytes().saturating_mul(length);
        if length > self.rewards.capacity() {
            check_room(bytes).map_err(|cause| {
                cause.context(format_args!("ask for fewer than {length} transitions"))
            })?;
        }
        self.set_len(length);
        Ok(())
    }

    fn set_len(&mut self, length: usize) {
        let obs_len = self.observation_shape.iter().product::<usize>();
        self.observations.resize(length * obs_len, Default::default());
        self.actions.resize(length * self.action_length, Default::default());
        self.log_probs.resize(length, 0.0);
        self.rewards.resize(length, 0.0);
        self.next_observations.resize(length * obs_len, Default::default());
        self.terminated.resize(length, false);
        self.truncated.resize(length, false);
        self.versions.resize(length, 0);
    }

    /// Overwrites the transitions from `to` on.
    #[inline]
    pub(super) fn copy(&mut self, to: usize, from: &Self, range: Range<usize>) {
        #[inline]
        fn copy<T: Element>(
            list: &mut [T],
            to: usize,
            from: &[T],
            range: &Range<usize>,
            width: usize,
        ) {
            list[to * width..][..range.len() * width]
                .copy_from_slice(&from[range.start * width..range.end * width]);
        }
        let obs_len = self.observation_shape.iter().product();
        copy(&mut self.observations, to, &from.observations, &range, obs_len);
        copy(&mut self.actions, to, &from.actions, &range, self.action_length);
        copy(&mut self.log_probs, to, &from.log_probs, &range, 1);
        copy(&mut self.rewards, to, &from.rewards, &range, 1);
        copy(&mut self.next_observations, to, &from.next_observations, &range, obs_len);
        copy(&mut self.terminated, to, &from.terminated, &range, 1);
        copy(&mut self.truncated, to, &from.truncated, &range, 1);
        copy(&mut self.versions, to, &from.versions, &range, 1);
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

    fn transition_bytes(&self) -> usize {
        let observation =
            self.observation_shape.iter().product::<usize>() * size_of::<E::Observation>();
        2 * observation
            + self.action_length * size_of::<E::Action>()
            + 2 * size_of::<f32>()
            + 2
            + size_of::<i64>()
    }
}

impl<E: Env> fmt::Debug for Batch<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("len", &self.len())
            .field("envs", &self.envs)
            .finish_non_exhaustive()
    }
}
