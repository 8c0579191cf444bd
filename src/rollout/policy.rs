//! Running a policy on observations, and choosing actions from its outputs.

use super::{ActionSpace, Column};
use crate::error::{Result, ensure, error};
use crate::graph::Entry;
use crate::runtime::{Outputs, Session, Trainer, Version};
use crate::tensor::{DType, TensorView};
use smallvec::SmallVec;
use std::hint::select_unpredictable;

/// The outputs by which a policy that gives actions lets workers choose whether to sample.
pub(super) const SAMPLED_ACTIONS: &str = "sampled_actions";
pub(super) const LOG_PROBS: &str = "log_probs";

/// The inputs of one run.
pub(super) type Views<'a> = SmallVec<[TensorView<'a>; 12]>;

/// How an action is chosen from a policy's scores: its logits or Q-values.
///
/// If the first output is the action itself, as a continuous one is, that is taken as it is. Under
/// `Sample`, the outputs `sampled_actions` and `log_probs` are taken instead if the policy has them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Exploration {
    /// The action with the highest score.
    Greedy,
    /// A random action with this probability, and otherwise the greedy one.
    Epsilon(f32),
    /// An action sampled from the softmax of the scores.
    Sample,
    /// A random action, evenly among the choices or within an [`ActionSpace::Box`]'s bounds.
    Uniform,
}

/// What runs a policy: a model's session, or a trainer's first entry.
#[doc(hidden)]
pub trait Policy {
    fn entry(&self) -> &Entry;

    fn run(&mut self, inputs: &[TensorView<'_>]) -> Result<Outputs<'_>>;

    /// Resets a recurrent policy's state for an environment whose episode has ended.
    fn forget(&mut self, _env: usize) -> Result<()> {
        Ok(())
    }
}

impl Policy for Session {
    fn entry(&self) -> &Entry {
        Session::entry(self)
    }

    fn run(&mut self, inputs: &[TensorView<'_>]) -> Result<Outputs<'_>> {
        Session::run(self, inputs)
    }

    fn forget(&mut self, env: usize) -> Result<()> {
        if Session::entry(self).state().is_empty() { Ok(()) } else { self.reset_state_of(env) }
    }
}

impl Policy for Trainer {
    fn entry(&self) -> &Entry {
        &self.entries()[0]
    }

    fn run(&mut self, inputs: &[TensorView<'_>]) -> Result<Outputs<'_>> {
        self.run_entry(0, inputs)
    }
}

/// Turns a policy's outputs into actions.
#[derive(Debug)]
pub(super) struct Chooser {
    space: ActionSpace,
    rng: fastrand::Rng,
    /// The positions of [`SAMPLED_ACTIONS`] and [`LOG_PROBS`] among the outputs.
    sampled: Option<[usize; 2]>,
}

impl Chooser {
    pub(super) fn new(space: ActionSpace, entry: &Entry, seed: u64) -> Result<Self> {
        space.check()?;
        let position = |name| entry.outputs().iter().position(|output| output.name() == name);
        let sampled = position(SAMPLED_ACTIONS).zip(position(LOG_PROBS)).map(Into::into);
        Ok(Self { space, rng: fastrand::Rng::with_seed(seed), sampled })
    }

    /// Writes an action and its log-probability for each row of the observations.
    pub(super) fn act(
        &mut self,
        policy: &mut impl Policy,
        observations: &[Column],
        exploration: Exploration,
        (actions, log_probs): (&mut Column, &mut [f32]),
    ) -> Result<Version> {
        let count = log_probs.len();
        let outputs = match observations {
            [only] => policy.run(&[only.view()])?,
            _ => policy.run(&Views::from_iter(observations.iter().map(Column::view)))?,
        };
        actions.resize(count);
        log_probs.fill(0.0);
        match (exploration, self.sampled, self.space.finite_bounds()) {
            (Exploration::Sample, Some([sampled, own]), _) => {
                self.take(outputs.get(sampled)?, exploration, actions, log_probs)?;
                let own = outputs.get(own)?.as_slice()?;
                ensure!(own.len() == count, InvalidInput, "`{LOG_PROBS}` needs one for each row");
                log_probs.copy_from_slice(own);
            }
            (Exploration::Uniform, _, Some([low, high])) => {
                let bounds = low.iter().zip(high).cycle();
                for (action, (low, high)) in actions.as_mut_slice::<f32>()?.iter_mut().zip(bounds) {
                    *action = low + (high - low) * self.rng.f32();
                }
            }
            _ => self.take(outputs.get(0)?, exploration, actions, log_probs)?,
        }
        Ok(outputs.version())
    }

    /// Takes the actions from an output that has them, or their scores.
    fn take(
        &mut self,
        output: TensorView<'_>,
        exploration: Exploration,
        actions: &mut Column,
        log_probs: &mut [f32],
    ) -> Result<()> {
        let (count, is_discrete) = (log_probs.len(), self.space == ActionSpace::Discrete);
        let length: usize = actions.row_shape().iter().product();
        match (output.dtype(), output.shape()) {
            (DType::F32, &[rows, choices @ 1..=usize::MAX]) if is_discrete && rows == count => {
                let rows = output.as_slice::<f32>()?.chunks_exact(choices);
                let actions = actions.as_mut_slice::<i64>()?;
                for ((scores, action), log_prob) in rows.zip(actions).zip(log_probs) {
                    let best = highest(scores);
                    // Minus infinity masks an action, and some action must be left.
                    ensure!(
                        scores[best].is_finite(),
                        NonFinite,
                        "the policy's scores are {:?}; check its observations and weights",
                        &scores[..choices.min(16)]
                    );
                    let chosen;
                    (chosen, *log_prob) = choose(scores, best, exploration, &mut self.rng);
                    *action = chosen as i64;
                }
            }
            (dtype, [rows, rest @ ..])
                if dtype == actions.dtype()
                    && *rows == count
                    && rest.iter().product::<usize>() == length =>
            {
                ensure!(
                    exploration != Exploration::Uniform,
                    InvalidArgument,
                    "`Uniform` needs a policy that gives scores, or actions with finite bounds"
                );
                if dtype == DType::F32
                    && let Some(bad) = output.as_slice::<f32>()?.iter().find(|x| !x.is_finite())
                {
                    return Err(error!(
                        NonFinite,
                        "the policy's actions hold {bad}; check its observations and weights"
                    ));
                }
                actions.set_bytes(output.as_bytes()?);
            }
            _ => {
                let dtype = actions.dtype();
                let scores = match is_discrete {
                    true => format!(", or scores, f32[{count}, choices]"),
                    false => String::new(),
                };
                return Err(error!(
                    InvalidInput,
                    "the first output is {output:?}, and the environment needs actions, {dtype}[{count}, {length}]{scores}"
                ));
            }
        }
        Ok(())
    }

    /// Clips the actions to the bounds that the environment has.
    #[inline]
    pub(super) fn clip(&self, actions: &mut Column) -> Result<()> {
        if let ActionSpace::Box { low, high } = &self.space {
            let bounds = low.iter().zip(high).cycle();
            for (action, (&low, &high)) in actions.as_mut_slice::<f32>()?.iter_mut().zip(bounds) {
                *action = action.clamp(low, high);
            }
        }
        Ok(())
    }
}

/// The position of the first of the highest scores, or of a NaN.
#[inline]
fn highest(scores: &[f32]) -> usize {
    let better = |best: (usize, f32), (other, &score): (usize, &f32)| {
        // A branch on the scores would be mispredicted half of the time.
        select_unpredictable((score > best.1) | score.is_nan(), (other, score), best)
    };
    scores.iter().enumerate().fold((0, f32::NEG_INFINITY), better).0
}

/// Gives an action, with its log-probability if it was sampled and 0 otherwise.
#[inline]
fn choose(
    scores: &[f32],
    best: usize,
    exploration: Exploration,
    rng: &mut fastrand::Rng,
) -> (usize, f32) {
    match exploration {
        Exploration::Uniform => (rng.usize(..scores.len()), 0.0),
        Exploration::Epsilon(epsilon) if rng.f32() < epsilon => (rng.usize(..scores.len()), 0.0),
        Exploration::Greedy | Exploration::Epsilon(_) => (best, 0.0),
        Exploration::Sample => {
            let weights = scores.iter().map(|score| libm::expf(score - scores[best]));
            let total: f32 = weights.clone().sum();
            let mut left = rng.f32() * total;
            let passes = |weight: f32| {
                left -= weight;
                left < 0.0
            };
            let chosen = { weights }.position(passes).unwrap_or(best);
            (chosen, scores[chosen] - scores[best] - libm::logf(total))
        }
    }
}
