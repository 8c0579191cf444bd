//! What an environment's observations and actions are, as Gymnasium's spaces say it.

use super::Env;
use crate::error::{Result, ensure};
use crate::tensor::{DType, Element};

/// The name of an observation that has only one part.
const WHOLE_OBSERVATION: &str = "obs";

/// An environment's observations and actions. A reference to an [`Env`] converts into it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Spaces {
    /// The parts of an observation, by name. They are the policy's inputs.
    pub observations: Vec<(String, ObservationSpace)>,
    /// The action.
    pub action: ActionSpace,
}

/// One part of an observation.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ObservationSpace {
    /// Numbers of this type and shape.
    Array(DType, Vec<usize>),
    /// `u8` pixels of this shape. The channels, if there are any, come first or last.
    Image(Vec<usize>),
    /// An `i64` below this number.
    Discrete(usize),
    /// An `i64` below each of these numbers.
    MultiDiscrete(Vec<usize>),
}

/// What an action is.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ActionSpace {
    /// An `i64` that picks one of the choices that the policy has scores for.
    Discrete,
    /// An `i64` below each of these numbers.
    MultiDiscrete(Vec<usize>),
    /// An `f32` for each pair of bounds, which may be infinite. An environment gets actions that
    /// are clipped to them.
    Box {
        /// The least value of each element.
        low: Vec<f32>,
        /// The greatest.
        high: Vec<f32>,
    },
    /// So many numbers of this type. Only an [`Agent`](super::Agent) of your own can learn them.
    Array(DType, usize),
}

impl Spaces {
    /// For an observation with several parts, as Gymnasium's `Dict` has.
    pub fn new(observations: Vec<(String, ObservationSpace)>, action: ActionSpace) -> Self {
        Self { observations, action }
    }
}

impl<E: Env> From<&E> for Spaces {
    fn from(env: &E) -> Self {
        let observation =
            ObservationSpace::Array(E::Observation::DTYPE, env.observation_shape().into());
        Self::new(vec![(WHOLE_OBSERVATION.into(), observation)], env.action_space())
    }
}

impl From<&Spaces> for Spaces {
    fn from(spaces: &Spaces) -> Self {
        spaces.clone()
    }
}

impl ObservationSpace {
    pub(super) fn layout(&self) -> (DType, Vec<usize>) {
        match self {
            Self::Array(dtype, shape) => (*dtype, shape.clone()),
            Self::Image(shape) => (DType::U8, shape.clone()),
            Self::Discrete(_) => (DType::I64, Vec::new()),
            Self::MultiDiscrete(sizes) => (DType::I64, vec![sizes.len()]),
        }
    }
}

impl ActionSpace {
    /// All that the type and the length of an action tell.
    pub(super) fn of(dtype: DType, length: usize) -> Self {
        match (dtype, length) {
            (DType::I64, 1) => Self::Discrete,
            (DType::F32, _) => Self::Box {
                low: vec![f32::NEG_INFINITY; length],
                high: vec![f32::INFINITY; length],
            },
            _ => Self::Array(dtype, length),
        }
    }

    pub(super) fn layout(&self) -> (DType, Vec<usize>) {
        match self {
            Self::Discrete => (DType::I64, Vec::new()),
            Self::MultiDiscrete(sizes) => (DType::I64, vec![sizes.len()]),
            Self::Box { low, .. } => (DType::F32, vec![low.len()]),
            Self::Array(dtype, length) => (*dtype, vec![*length]),
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self::Box { low, high } = self else { return Ok(()) };
        let is_ordered =
            low.len() == high.len() && low.iter().zip(high).all(|(low, high)| low <= high);
        ensure!(is_ordered, InvalidArgument, "no action lies between {low:?} and {high:?}");
        Ok(())
    }

    /// The bounds of a `Box`, if they are all finite.
    pub(super) fn finite_bounds(&self) -> Option<[&[f32]; 2]> {
        let Self::Box { low, high } = self else { return None };
        low.iter().chain(high).all(|bound| bound.is_finite()).then_some([low, high])
    }
}
