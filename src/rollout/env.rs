//! The interface of an environment.

use super::{ActionSpace, Column, Spaces};
use crate::error::{Result, ensure, error};
use crate::tensor::Element;

/// One environment, as in Gymnasium. A [`Worker`](super::Worker) steps many of them as a batch.
///
/// Every episode must come to an end.
pub trait Env {
    /// The type of an observation's elements, and of the policy's input.
    type Observation: Element;
    /// `i64` for a choice among actions, and `f32` for continuous ones.
    type Action: Element;

    /// The shape of one observation.
    fn observation_shape(&self) -> &[usize];

    /// The number of elements in one action.
    fn action_length(&self) -> usize {
        1
    }

    /// What the actions are. By default one `i64` is a discrete choice, and floats have no bounds.
    fn action_space(&self) -> ActionSpace {
        ActionSpace::of(Self::Action::DTYPE, self.action_length())
    }

    /// Starts an episode, and writes its first observation. All that is random in the episode
    /// should follow from the seed.
    fn reset(&mut self, seed: u64, observation: &mut [Self::Observation]) -> Result<()>;

    /// Takes an action, and writes the next observation.
    fn step(
        &mut self,
        action: &[Self::Action],
        observation: &mut [Self::Observation],
    ) -> Result<Step>;
}

/// The columns of an observation, and the row of them to write.
#[doc(hidden)]
pub type ObservationRow<'a> = (&'a mut [Column], usize);

/// Environments whose types are known only at run time, as Python's are.
#[doc(hidden)]
pub trait VectorEnv {
    /// Fails unless there are environments, and they are all alike.
    fn spaces(&self) -> Result<Spaces>;

    fn count(&self) -> usize;

    fn reset(&mut self, env: usize, seed: u64, observation: ObservationRow<'_>) -> Result<()>;

    fn step(&mut self, env: usize, action: &[u8], observation: ObservationRow<'_>) -> Result<Step>;
}

/// Environments in Rust, in a list that is owned or borrowed.
pub(super) struct EnvList<L>(pub(super) L);

impl<E: Env, L: std::ops::DerefMut<Target = [E]>> VectorEnv for EnvList<L> {
    fn spaces(&self) -> Result<Spaces> {
        let mut all = self.0.iter().map(Spaces::from);
        let first = all
            .next()
            .ok_or_else(|| error!(InvalidArgument, "it takes at least one environment"))?;
        ensure!(
            all.all(|other| other == first),
            InvalidArgument,
            "the environments must have observations and actions of one shape"
        );
        let (dtype, shape) = first.action.layout();
        ensure!(
            (dtype, shape.iter().product()) == (E::Action::DTYPE, self.0[0].action_length()),
            InvalidArgument,
            "the `action_space` {:?} does not fit the environment's `Action` and `action_length`",
            first.action
        );
        Ok(first)
    }

    fn count(&self) -> usize {
        self.0.len()
    }

    #[inline]
    fn reset(&mut self, env: usize, seed: u64, (columns, row): ObservationRow<'_>) -> Result<()> {
        self.0[env].reset(seed, columns[0].rows_mut(row..row + 1)?)
    }

    #[inline]
    fn step(
        &mut self,
        env: usize,
        action: &[u8],
        (columns, row): ObservationRow<'_>,
    ) -> Result<Step> {
        let action = bytemuck::checked::try_cast_slice(action)
            .map_err(|cause| error!(InvalidInput, "an action is unreadable: {cause}"))?;
        self.0[env].step(action, columns[0].rows_mut(row..row + 1)?)
    }
}

/// The result of [`Env::step`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The reward for the action.
    pub reward: f32,
    /// Whether the episode has reached a terminal state, after which there is no reward.
    pub terminated: bool,
    /// Whether the episode was cut off, as by a time limit.
    pub truncated: bool,
}

impl Step {
    /// The arguments are in the order in which Gymnasium returns them.
    #[inline]
    pub fn new(reward: f32, terminated: bool, truncated: bool) -> Self {
        Self { reward, terminated, truncated }
    }
}
