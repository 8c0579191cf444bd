//! Deep Q-learning (Mnih et al., 2015).

use super::agent::{check_settings, observation_input, pick, ramp};
use super::{Agent, Batch, Env, Exploration, Replay, Request};
use crate::error::Result;
use crate::graph::{Graph, GraphBuilder};
use crate::nn::{self, Mode, Network, Optimizer};
use crate::runtime::{Options, Trainer};
use crate::shape;
use crate::tensor::{DType, TensorView};

/// The settings of [`Dqn`]. A step is one of the optimizer, and a round is one collection of
/// experience with the learning that follows it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DqnSettings {
    /// Adam's learning rate.
    pub lr: f32,
    /// The discount factor, γ.
    pub discount: f32,
    /// The size of a minibatch.
    pub batch: usize,
    /// The number of transitions that the replay buffer holds.
    pub capacity: usize,
    /// The number of transitions that the buffer must hold before learning starts, or resumes.
    pub warmup: usize,
    /// The number of transitions that each round collects.
    pub transitions: usize,
    /// The number of steps in each round. After them the target network is replaced.
    pub steps: usize,
    /// The probability of a random action, at first and after `exploring_steps`.
    pub epsilon: [f32; 2],
    /// The number of steps over which `epsilon` falls linearly.
    pub exploring_steps: u64,
    /// The seed for sampling from the replay buffer.
    pub seed: u64,
}

impl Default for DqnSettings {
    fn default() -> Self {
        Self {
            lr: 1e-3,
            discount: 0.99,
            batch: 64,
            capacity: 100_000,
            warmup: 2000,
            transitions: 1000,
            steps: 250,
            epsilon: [1.0, 0.1],
            exploring_steps: 20_000,
            seed: 0,
        }
    }
}

/// Deep Q-learning with a replay buffer and a target network.
#[derive(Debug)]
pub struct Dqn<E: Env> {
    trainer: Trainer,
    replay: Replay<E>,
    sample: Batch<E>,
    settings: DqnSettings,
}

impl<E: Env<Action = i64>> Dqn<E> {
    /// The network maps observations to a value for each action. Its weights keep their names, and
    /// the target network's are under `target.`. Batch norms learn in [`Mode::Train`].
    ///
    /// To start from pretrained weights, have its [trainer](Agent::trainer) restore them with
    /// `Binding::new().keep("target")`, and then run the entry `sync_target`.
    pub fn new(env: &E, network: &Graph, settings: DqnSettings, options: Options) -> Result<Self> {
        let DqnSettings { lr, discount, batch, transitions, steps, epsilon, seed, .. } = settings;
        check_settings(
            &[("discount", discount), ("epsilon", epsilon[0]), ("epsilon", epsilon[1])],
            &[("lr", lr)],
            &[("batch", batch), ("transitions", transitions), ("steps", steps)],
        )?;
        let trainer = Trainer::new(&graph(network, discount, seed)?, options)?;
        let replay = Replay::new(env, settings.capacity, seed)?;
        Ok(Self { trainer, replay, sample: Batch::new(env), settings })
    }
}

fn graph(network: &Graph, discount: f32, seed: u64) -> Result<Graph> {
    let mut builder = GraphBuilder::with_seed(seed);
    let g = &mut builder;
    let (online, target) = (Network::new(g, "", network)?, Network::frozen(g, "target.", network)?);
    let obs = observation_input(g, "obs", network)?;
    let values = online.forward(g, &[obs], Mode::Eval)?[0];
    g.entry("act", &[obs], &[("values", values)])?;

    let next = observation_input(g, "next", network)?;
    let action = g.input("action", DType::I64, shape!["batch"])?;
    let reward = g.input("reward", DType::F32, shape!["batch"])?;
    let terminated = g.input("terminated", DType::Bool, shape!["batch"])?;
    let lr = g.input("lr", DType::F32, shape![])?;

    let next_values = target.forward(g, &[next], Mode::Eval)?[0];
    let td_target = g.expr(terminated.select(reward, reward + next_values.max(&[1]) * discount))?;
    let values = online.forward(g, &[obs], Mode::Train)?[0];
    let predicted = pick(g, values, action)?;
    let loss = nn::mse(g, predicted, td_target)?;
    let step = Optimizer::adam().minimize(g, loss, lr)?;
    let inputs = [obs, next, action, reward, terminated, lr];
    g.training_entry("train", &inputs, &[("loss", loss)], step)?;

    let replacement = target.copy_from(g, &online)?;
    g.training_entry("sync_target", &[], &[], replacement)?;
    builder.seal()
}

impl<E: Env<Action = i64>> Agent<E> for Dqn<E> {
    fn trainer(&mut self) -> &mut Trainer {
        &mut self.trainer
    }

    fn request(&self) -> Request {
        let DqnSettings { transitions, epsilon, exploring_steps, .. } = self.settings;
        Request {
            transitions,
            exploration: Exploration::Epsilon(ramp(epsilon, self.trainer.steps(), exploring_steps)),
        }
    }

    fn learn(&mut self, batches: &[Batch<E>]) -> Result<Option<f32>> {
        let DqnSettings { lr, batch, capacity, warmup, steps, .. } = self.settings;
        batches.iter().try_for_each(|batch| self.replay.add(batch))?;
        if self.replay.len() < warmup.min(capacity) {
            return Ok(None);
        }
        let (lr, mut loss) = ([lr], None);
        for _ in 0..steps {
            self.replay.sample(batch, &mut self.sample)?;
            let ([obs, next], rows) = (self.sample.observation_views()?, [self.sample.len()]);
            let inputs = [
                obs,
                next,
                TensorView::new(&self.sample.actions, &rows)?,
                TensorView::new(&self.sample.rewards, &rows)?,
                TensorView::new(&self.sample.terminated, &rows)?,
                TensorView::new(&lr, &[])?,
            ];
            loss = Some(self.trainer.run("train", &inputs)?.get(0)?.as_slice()?[0]);
        }
        self.trainer.run("sync_target", &[])?;
        Ok(loss)
    }
}
