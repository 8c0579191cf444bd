//! Proximal policy optimization (Schulman et al., 2017).

mod graph;
mod round;

use super::agent::{Means, check_batches};
use super::normalization::Normalizer;
use super::settings::{check_non_negative, check_settings, ramp};
use super::{Agent, Batch, Exploration, Normalization, Request, Spaces};
use crate::error::{Result, ensure};
use crate::graph::Graph;
use crate::interrupt::check_cancelled;
use crate::runtime::{Options, Trainer};
use crate::tensor::TensorView;
use round::Round;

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
    /// How far a value may move from what it was at the start of the round, before its gradient
    /// ends. By default there is no limit.
    pub value_clip: Option<f32>,
    /// Ends a round before a step whose approximate KL divergence is 1.5 times this.
    pub target_kl: Option<f32>,
    /// Whether each minibatch's advantages are standardised.
    pub normalize_advantages: bool,
    /// The first value of the variable `log_std`, for continuous actions.
    pub log_std: f32,
    /// What is normalised.
    pub normalization: Normalization,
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
            value_clip: None,
            target_kl: None,
            normalize_advantages: true,
            log_std: 0.0,
            normalization: Normalization::default(),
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
pub struct Ppo {
    trainer: Trainer,
    settings: PpoSettings,
    rng: fastrand::Rng,
    normalizer: Normalizer,
    /// The batches of a round one after the other, if there are several.
    joined: Batch,
    round: Round,
    means: Means<6>,
    /// Those of the last epoch that took a step.
    epoch_means: Means<6>,
}

impl Ppo {
    /// The network maps observations to two outputs: the actions' logits, and the state's value. For
    /// continuous actions the first is the means, and a third may be their log standard deviations.
    ///
    /// Batch norms stay in [`Mode::Eval`](crate::nn::Mode), with their statistics fixed: the
    /// objective compares probabilities with those that the workers computed in that mode.
    pub fn new(
        env: impl Into<Spaces>,
        network: &Graph,
        settings: PpoSettings,
        options: Options,
    ) -> Result<Self> {
        let PpoSettings { lr, discount, lambda, clip, transitions, epochs, batch, .. } = settings;
        check_settings(
            &[("discount", discount), ("lambda", lambda)],
            &[
                ("lr", lr[0]),
                ("lr", lr[1]),
                ("clip", clip),
                ("value_clip", settings.value_clip.unwrap_or_default()),
                ("target_kl", settings.target_kl.unwrap_or_default()),
                ("value_weight", settings.value_weight),
                ("entropy_weight", settings.entropy_weight),
                ("clip_norm", settings.clip_norm),
            ],
            &[("transitions", transitions), ("epochs", epochs), ("batch", batch)],
        )?;
        let spaces = env.into();
        let (graph, normalizer) = graph::build(&spaces, network, &settings)?;
        Ok(Self {
            trainer: Trainer::new(&graph, options)?,
            rng: fastrand::Rng::with_seed(settings.seed),
            settings,
            normalizer,
            joined: Batch::new(&spaces),
            round: Round::new(&spaces),
            means: Means::new(graph::METRICS),
            epoch_means: Means::new(graph::METRICS),
        })
    }

    /// Sets a constant learning rate, for a schedule of your own.
    pub fn set_lr(&mut self, lr: f32) -> Result<()> {
        check_non_negative("lr", lr).map(|()| self.settings.lr = [lr; 2])
    }

    /// Sets the clip range.
    pub fn set_clip(&mut self, clip: f32) -> Result<()> {
        check_non_negative("clip", clip).map(|()| self.settings.clip = clip)
    }

    /// Sets the values' clip range, for an agent that was made with one.
    pub fn set_value_clip(&mut self, clip: f32) -> Result<()> {
        ensure!(self.settings.value_clip.is_some(), InvalidArgument, "it has no `value_clip`");
        check_non_negative("value_clip", clip).map(|()| self.settings.value_clip = Some(clip))
    }
}

impl Agent for Ppo {
    fn trainer(&mut self) -> &mut Trainer {
        &mut self.trainer
    }

    fn request(&self) -> Request {
        Request::new(self.settings.transitions, Exploration::Sample)
    }

    fn learn(&mut self, batches: &[Batch]) -> Result<Option<f32>> {
        let Self { trainer, settings, normalizer, joined, round, .. } = self;
        check_batches(joined, batches)?;
        normalizer.observe(trainer, batches)?;
        round.clear();
        for batch in batches {
            round.add(trainer, batch, normalizer, [settings.discount, settings.lambda])?;
        }
        joined.clear();
        let all = match batches {
            [only] => only,
            _ => batches.iter().try_for_each(|batch| joined.append(batch)).map(|()| &*joined)?,
        };

        let lr = ramp(settings.lr, trainer.steps(), settings.annealing_steps);
        let scalars = [[lr], [settings.clip], [settings.value_clip.unwrap_or_default()]];
        let (count, mut loss) = (round.valid_rows.len(), None);
        // The minibatches are of equal size, so that none is a small and noisy remainder.
        let size = count.div_ceil((count / settings.batch).max(1)).max(1);
        self.means.clear();
        for _ in 0..settings.epochs {
            self.rng.shuffle(&mut round.valid_rows);
            for first in (0..count).step_by(size) {
                check_cancelled()?;
                let chosen = first..count.min(first + size);
                let mut inputs = round.minibatch(all, chosen, settings.normalize_advantages)?;
                for scalar in &scalars {
                    inputs.push(TensorView::new(scalar, &[])?);
                }
                if let Some(target) = settings.target_kl
                    && trainer.run(graph::DIVERGENCE, &inputs)?.get(0)?.as_slice::<f32>()?[0]
                        > 1.5 * target
                {
                    return Ok(loss);
                }
                let outputs = trainer.run(graph::TRAIN, &inputs)?;
                if first == 0 {
                    self.epoch_means.clear();
                }
                loss = Some(self.means.add(outputs).and(self.epoch_means.add(outputs))?);
            }
        }
        Ok(loss)
    }

    fn metrics(&self) -> Vec<(&'static str, f32)> {
        let explained = Some(self.round.explained_variance()).filter(|share| share.is_finite());
        // The divergence tells how far the policy has moved, which is known only at the end.
        let pairs = self.means.iter().zip(self.epoch_means.iter());
        let means = pairs.map(|(all, last)| if all.0 == "approx_kl" { last } else { all });
        means.chain(explained.map(|share| ("explained_variance", share))).collect()
    }
}
