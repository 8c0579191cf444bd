//! Proximal policy optimization (Schulman et al., 2017), for discrete actions.

use super::agent::{check_settings, observation_input, pick, ramp};
use super::{Agent, Batch, Env, Exploration, Request};
use crate::error::{Result, ensure};
use crate::graph::{Graph, GraphBuilder};
use crate::nn::{self, Mode, Network, Optimizer};
use crate::runtime::{Options, Trainer};
use crate::shape;
use crate::tensor::{DType, TensorView};

/// The settings of [`Ppo`]. A step is one of the optimizer, and a round is one collection of
/// experience with the learning that follows it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PpoSettings {
    /// Adam's learning rate, at first and after `annealing_steps`.
    pub lr: [f32; 2],
    /// The number of steps over which the learning rate falls linearly.
    pub annealing_steps: u64,
    /// The discount factor, γ.
    pub discount: f32,
    /// The λ of generalised advantage estimation.
    pub lambda: f32,
    /// The clip range: the ratio of an action's new probability to its old one is clipped to 1 ±
    /// this.
    pub clip: f32,
    /// The coefficient of the value loss.
    pub value_weight: f32,
    /// The coefficient of the entropy bonus.
    pub entropy_weight: f32,
    /// The norm to which the gradients are clipped.
    pub clip_norm: f32,
    /// The number of transitions that each round collects.
    pub transitions: usize,
    /// The number of passes over a round's transitions.
    pub epochs: usize,
    /// The approximate size of a minibatch.
    pub batch: usize,
    /// The seed that shuffles the minibatches.
    pub seed: u64,
}

impl Default for PpoSettings {
    fn default() -> Self {
        Self {
            lr: [1e-3, 1e-4],
            annealing_steps: 8000,
            discount: 0.98,
            lambda: 0.8,
            clip: 0.2,
            value_weight: 0.5,
            entropy_weight: 0.0,
            clip_norm: 0.5,
            transitions: 256,
            epochs: 20,
            batch: 256,
            seed: 0,
        }
    }
}

/// PPO with a clipped objective and generalised advantage estimation.
#[derive(Debug)]
pub struct Ppo<E: Env> {
    trainer: Trainer,
    settings: PpoSettings,
    rng: fastrand::Rng,
    round: Experience<E>,
    minibatch: Experience<E>,
    order: Vec<usize>,
}

/// Transitions, with the advantage and the return of each.
#[derive(Debug)]
struct Experience<E: Env> {
    batch: Batch<E>,
    advantages: Vec<f32>,
    returns: Vec<f32>,
}

impl<E: Env> Experience<E> {
    fn new(env: &E) -> Self {
        Self { batch: Batch::new(env), advantages: Vec::new(), returns: Vec::new() }
    }

    /// Replaces these transitions with some rows of `source`.
    fn select(&mut self, source: &Self, rows: &[usize]) -> Result<()> {
        self.advantages.clear();
        self.advantages.extend(rows.iter().map(|&row| source.advantages[row]));
        self.returns.clear();
        self.returns.extend(rows.iter().map(|&row| source.returns[row]));
        self.batch.select(&source.batch, rows.iter().copied())
    }
}

impl<E: Env<Action = i64>> Ppo<E> {
    /// The network maps observations to two outputs: the actions' logits, and the state's value.
    ///
    /// Batch norms stay in [`Mode::Eval`], with their statistics fixed: the objective compares
    /// probabilities with those that the workers computed in that mode.
    pub fn new(env: &E, network: &Graph, settings: PpoSettings, options: Options) -> Result<Self> {
        let PpoSettings { lr, discount, lambda, clip, transitions, epochs, batch, .. } = settings;
        check_settings(
            &[("discount", discount), ("lambda", lambda)],
            &[
                ("lr", lr[0]),
                ("lr", lr[1]),
                ("clip", clip),
                ("value_weight", settings.value_weight),
                ("entropy_weight", settings.entropy_weight),
                ("clip_norm", settings.clip_norm),
            ],
            &[("transitions", transitions), ("epochs", epochs), ("batch", batch)],
        )?;
        let trainer = Trainer::new(&graph(network, &settings)?, options)?;
        let rng = fastrand::Rng::with_seed(settings.seed);
        let (round, minibatch) = (Experience::new(env), Experience::new(env));
        Ok(Self { trainer, settings, rng, round, minibatch, order: Vec::new() })
    }

    fn add_with_advantages(&mut self, batch: &Batch<E>) -> Result<()> {
        let PpoSettings { discount, lambda, .. } = self.settings;
        let Experience { batch: all, advantages, returns } = &mut self.round;
        let start = all.len();
        let (count, envs) = (batch.len(), batch.envs);
        ensure!(
            envs > 0 && count.is_multiple_of(envs),
            InvalidArgument,
            "{count} transition(s) are not whole steps of the batch's {envs} `envs`"
        );
        all.append(batch)?;
        // Until the loop below, `returns` holds each observation's value, and `advantages` the next
        // observation's.
        for (list, observations) in
            [&mut *returns, &mut *advantages].into_iter().zip(batch.observation_views()?)
        {
            list.truncate(start);
            list.extend(self.trainer.run("value", &[observations])?.get(0)?.as_slice::<f32>()?);
        }
        let (advantages, returns) = (&mut advantages[start..], &mut returns[start..]);
        for at in (0..batch.len()).rev() {
            let next_value = if batch.terminated[at] { 0.0 } else { advantages[at] };
            let continues = !batch.terminated[at] && !batch.truncated[at];
            let next_advantage =
                advantages.get(at + batch.envs).filter(|_| continues).unwrap_or(&0.0);
            advantages[at] =
                batch.rewards[at] + discount * (next_value + lambda * next_advantage) - returns[at];
            returns[at] += advantages[at];
        }
        Ok(())
    }
}

fn graph(network: &Graph, settings: &PpoSettings) -> Result<Graph> {
    let outputs = network.entries()[0].outputs();
    ensure!(
        outputs.len() == 2,
        InvalidArgument,
        "the network must give logits and a value, not {outputs:?}"
    );
    let mut builder = GraphBuilder::with_seed(settings.seed);
    let g = &mut builder;
    let (obs, network) = (observation_input(g, "obs", network)?, Network::new(g, "", network)?);
    let outputs = network.forward(g, &[obs], Mode::Eval)?;
    let (logits, value) = (outputs[0], g.reshape(outputs[1], shape!["batch"])?);
    g.entry("act", &[obs], &[("logits", logits)])?;
    g.entry("value", &[obs], &[("value", value)])?;

    let action = g.input("action", DType::I64, shape!["batch"])?;
    let old_log_prob = g.input("old_log_prob", DType::F32, shape!["batch"])?;
    let advantage = g.input("advantage", DType::F32, shape!["batch"])?;
    let returns = g.input("return", DType::F32, shape!["batch"])?;
    let lr = g.input("lr", DType::F32, shape![])?;
    let inputs = [obs, action, old_log_prob, advantage, returns, lr];

    let log_probs = g.log_softmax(logits, 1)?;
    let (advantage, log_prob) = (g.standardize(advantage, 0, 1e-16)?, pick(g, log_probs, action)?);
    let ratio = g.expr((log_prob - old_log_prob).exp())?;
    let clipped = ratio.clamp(1.0 - settings.clip, 1.0 + settings.clip);
    let mut loss = -(ratio * advantage).minimum(clipped * advantage).mean_all();
    // A term with no weight is left out, so that it costs no time and trains no weight.
    if settings.value_weight != 0.0 {
        loss = loss + nn::mse(g, value, returns)? * settings.value_weight;
    }
    if settings.entropy_weight != 0.0 {
        loss = loss + (log_probs.exp() * log_probs).sum(&[1]).mean_all() * settings.entropy_weight;
    }
    let loss = g.expr(loss)?;
    let adam = Optimizer::adam().epsilon(1e-5).clip_norm(settings.clip_norm.into());
    let step = adam.minimize(g, loss, lr)?;
    g.training_entry("train", &inputs, &[("loss", loss)], step)?;
    builder.seal()
}

impl<E: Env<Action = i64>> Agent<E> for Ppo<E> {
    fn trainer(&mut self) -> &mut Trainer {
        &mut self.trainer
    }

    fn request(&self) -> Request {
        Request { transitions: self.settings.transitions, exploration: Exploration::Sample }
    }

    fn learn(&mut self, batches: &[Batch<E>]) -> Result<Option<f32>> {
        self.round.batch.clear();
        batches.iter().try_for_each(|batch| self.add_with_advantages(batch))?;
        let PpoSettings { lr, annealing_steps, epochs, batch, .. } = self.settings;
        let count = self.round.batch.len();
        let (lr, mut loss) = ([ramp(lr, self.trainer.steps(), annealing_steps)], None);
        self.order.clear();
        self.order.extend(0..count);
        for _ in 0..epochs {
            self.rng.shuffle(&mut self.order);
            // The minibatches are of equal size, so that none is a small and noisy remainder.
            for chosen in self.order.chunks(count.div_ceil((count / batch.max(1)).max(1)).max(1)) {
                self.minibatch.select(&self.round, chosen)?;
                let Experience { batch, advantages, returns } = &self.minibatch;
                let ([obs, _], rows) = (batch.observation_views()?, [chosen.len()]);
                let inputs = [
                    obs,
                    TensorView::new(&batch.actions, &rows)?,
                    TensorView::new(&batch.log_probs, &rows)?,
                    TensorView::new(advantages, &rows)?,
                    TensorView::new(returns, &rows)?,
                    TensorView::new(&lr, &[])?,
                ];
                loss = Some(self.trainer.run("train", &inputs)?.get(0)?.as_slice()?[0]);
            }
        }
        Ok(loss)
    }
}
