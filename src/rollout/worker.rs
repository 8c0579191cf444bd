//! A policy acting in a batch of environments.

use super::collector::Collector;
use super::env::EnvList;
use super::{Batch, Env, Exploration};
use crate::error::Result;
use crate::runtime::{Model, Session, Version};
use std::fmt;

/// Steps a vector of environments with one run of the policy for all, and resets each when its
/// episode ends. It always acts on the model's live weights, so a restore takes effect by itself.
///
/// The policy is the model's first entry. It takes observations, `[environments, ..]`, and its
/// first output is actions or a score for each choice. A recurrent one has its
/// [state](crate::Graph::with_state) reset with each episode.
///
/// ```
/// use steadygraph::rollout::{Batch, CartPole, Exploration, Worker};
/// use steadygraph::{Model, Options, onnx};
///
/// let model = Model::new(&onnx::load("examples/cartpole/policy.onnx")?, Options::default())?;
/// let mut worker = Worker::new(&model, vec![CartPole::default(); 8], 0)?;
/// let mut batch = Batch::new(&CartPole::default());
/// worker.collect(100, Exploration::Greedy, &mut batch)?;
/// assert_eq!(batch.len(), 800);
/// # Ok::<(), steadygraph::Error>(())
/// ```
pub struct Worker<E: Env> {
    session: Session,
    collector: Collector<EnvList<Vec<E>>>,
}

impl<E: Env> Worker<E> {
    /// Starts an episode in each environment. The seed decides the episodes and the exploration.
    pub fn new(model: &Model, envs: Vec<E>, seed: u64) -> Result<Self> {
        let session = seeded_session(model, seed)?;
        let mut collector = Collector::new(EnvList(envs), session.entry(), seed)?;
        collector.restart().map(|()| Self { session, collector })
    }

    /// Fills `batch` with the next `steps` steps of every environment, each tagged with the version
    /// that took it. Returns the last of those versions or, for no steps, the live one.
    pub fn collect(
        &mut self,
        steps: usize,
        exploration: Exploration,
        batch: &mut Batch,
    ) -> Result<Version> {
        let last = self.collector.collect(&mut self.session, steps, exploration, batch)?;
        Ok(last.unwrap_or_else(|| {
            let live = self.session.pin();
            self.session.unpin();
            live
        }))
    }
}

impl<E: Env> fmt::Debug for Worker<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("envs", &self.collector.envs.0.len()).finish_non_exhaustive()
    }
}

pub(super) fn seeded_session(model: &Model, seed: u64) -> Result<Session> {
    let mut session = model.session()?;
    session.seed(seed);
    Ok(session)
}

/// The mean return of one greedy episode in each environment. The seed decides the episodes.
pub fn evaluate<E: Env>(model: &Model, envs: &mut [E], seed: u64) -> Result<f64> {
    Ok(evaluate_while(model, envs, seed, || Ok(true))?.unwrap_or(f64::NAN))
}

/// Asks `keep_going` before each step, and returns `None` if that says no.
pub(super) fn evaluate_while<E: Env>(
    model: &Model,
    envs: &mut [E],
    seed: u64,
    keep_going: impl FnMut() -> Result<bool>,
) -> Result<Option<f64>> {
    let mut session = seeded_session(model, seed)?;
    let mut collector = Collector::new(EnvList(envs), session.entry(), seed)?;
    let returns = collector.play(&mut session, Exploration::Greedy, keep_going)?;
    Ok(returns.map(|returns| returns.iter().sum::<f64>() / returns.len() as f64))
}
