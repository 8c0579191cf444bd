//! The interface of an environment.

use crate::error::Result;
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
