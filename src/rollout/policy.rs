//! Running a model on observations, and choosing actions from its output.

use super::Env;
use crate::error::{Result, ensure, error};
use crate::graph::ReduceOp;
use crate::runtime::{Model, Session, Version};
use crate::tensor::{DType, Element, Extents, TensorView, fixed_extents};

/// How an action is chosen from a policy's scores: its logits or Q-values. If the model's first
/// output is the action itself, as a continuous one is, that is taken as it is, and the graph must
/// do any exploring.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Exploration {
    /// The action with the highest score.
    Greedy,
    /// A random action with this probability, and otherwise the greedy one.
    Epsilon(f32),
    /// An action sampled from the softmax of the scores.
    Sample,
}

#[derive(Debug)]
pub(super) struct Policy {
    session: Session,
    /// The shape of the model's input, with the number of environments first.
    shape: Extents,
    rng: fastrand::Rng,
}

impl Policy {
    pub(super) fn new(model: &Model, env: &impl Env, seed: u64) -> Result<Self> {
        let mut session = model.session()?;
        session.seed(seed);
        let own = env.observation_shape();
        let wanted = session
            .entry()
            .inputs()
            .first()
            .and_then(|input| fixed_extents(input.shape().get(1..)?));
        // A policy may take a single number with an axis for it or without.
        let inner = wanted.filter(|wanted| own.iter().chain(wanted).all(|&length| length == 1));
        let shape = [0].into_iter().chain(inner.unwrap_or(own.into())).collect();
        Ok(Self { session, shape, rng: fastrand::Rng::with_seed(seed) })
    }

    /// Acts in as many environments as there are `log_probs`.
    pub(super) fn act<E: Env>(
        &mut self,
        observations: &[E::Observation],
        exploration: Exploration,
        actions: &mut [E::Action],
        log_probs: &mut [f32],
    ) -> Result<Version> {
        let count = log_probs.len();
        self.shape[0] = count;
        let outputs = self.session.run(&[TensorView::new(observations, &self.shape)?])?;
        let output = outputs.get(0)?;
        log_probs.fill(0.0);
        match (output.dtype(), output.shape()) {
            (DType::F32, &[rows, choices @ 1..=usize::MAX])
                if E::Action::DTYPE == DType::I64 && rows == count && actions.len() == count =>
            {
                let rows = output.as_slice::<f32>()?.chunks_exact(choices);
                for ((scores, action), log_prob) in rows.zip(actions).zip(log_probs) {
                    // Minus infinity masks an action, and some action must be left.
                    ensure!(
                        scores.iter().all(|&score| score < f32::INFINITY)
                            && scores.iter().any(|score| score.is_finite()),
                        NonFinite,
                        "the policy's scores are {:?}; check its observations and weights",
                        &scores[..choices.min(16)]
                    );
                    let chosen;
                    (chosen, *log_prob) = choose(scores, exploration, &mut self.rng);
                    *action = bytemuck::checked::pod_read_unaligned(&(chosen as i64).to_le_bytes());
                }
            }
            (dtype, [rows, rest @ ..])
                if dtype == E::Action::DTYPE
                    && *rows == count
                    && count * rest.iter().product::<usize>() == actions.len() =>
            {
                if dtype == DType::F32
                    && let Some(bad) = output.as_slice::<f32>()?.iter().find(|x| !x.is_finite())
                {
                    return Err(error!(
                        NonFinite,
                        "the policy's actions hold {bad}; check its observations and weights"
                    ));
                }
                actions.copy_from_slice(output.as_slice()?);
            }
            _ => {
                let (dtype, length) = (E::Action::DTYPE, actions.len() / count.max(1));
                let scores = if dtype == DType::I64 {
                    format!(", or scores, f32[{count}, choices]")
                } else {
                    String::new()
                };
                return Err(error!(
                    InvalidInput,
                    "the first output is {output:?}, and the environment needs actions, {dtype}[{count}, {length}]{scores}"
                ));
            }
        }
        Ok(outputs.version())
    }

    /// Gives the weight version that the next action would come from.
    pub(super) fn live_version(&mut self) -> Version {
        let version = self.session.pin();
        self.session.unpin();
        version
    }

    /// Resets a recurrent policy's state for an environment whose episode has ended.
    pub(super) fn forget(&mut self, environment: usize) -> Result<()> {
        match self.is_recurrent() {
            true => self.session.reset_state_of(environment),
            false => Ok(()),
        }
    }

    pub(super) fn is_recurrent(&self) -> bool {
        !self.session.entry().state().is_empty()
    }
}

/// Checks that the environments have observations and actions of one shape, and gives the first.
pub(super) fn first<E: Env>(envs: &[E]) -> Result<&E> {
    ensure!(!envs.is_empty(), InvalidArgument, "it takes at least one environment");
    let is_alike = |env: &E| {
        env.observation_shape() == envs[0].observation_shape()
            && env.action_length() == envs[0].action_length()
    };
    ensure!(
        envs.iter().all(is_alike),
        InvalidArgument,
        "the environments must have observations and actions of one shape"
    );
    Ok(&envs[0])
}

/// Gives an action, with its log-probability if it was sampled and 0 otherwise.
#[inline]
fn choose(scores: &[f32], exploration: Exploration, rng: &mut fastrand::Rng) -> (usize, f32) {
    let better = |best: usize, other: usize| {
        if ReduceOp::ArgMax.prefers(scores[other], scores[best]) { other } else { best }
    };
    let best = (1..scores.len()).fold(0, better);
    match exploration {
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
