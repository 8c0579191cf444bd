//! Deep Q-learning (Mnih et al., 2015).

use super::agent::{ACT, Means, PREDICT};
use super::normalization::Normalizer;
use super::observing::{Observer, setting_input};
use super::off_policy::{Experience, Transitions};
use super::settings::{check_fraction, check_non_negative, check_settings, ramp};
use super::{ActionSpace, Agent, Batch, Exploration, Normalization, Request, Spaces};
use crate::error::{Result, ensure};
use crate::graph::{Graph, GraphBuilder};
use crate::interrupt::check_cancelled;
use crate::nn::{self, Mode, Network, Optimizer};
use crate::runtime::{Options, Trainer};
use crate::tensor::TensorView;

const TRAIN: &str = "train";
const MOVE_TARGET: &str = "move_target";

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
    /// Whether the replay buffer takes all its memory at the start, and not as it fills.
    pub preallocate: bool,
    /// The number of transitions that must be added before learning starts, or resumes.
    pub warmup: usize,
    /// The number of transitions that each round collects.
    pub transitions: usize,
    /// The number of steps in each round.
    pub steps: usize,
    /// The number of transitions between two moves of the target network. Those that fall due in a
    /// round are made before its steps. By default every round replaces the target network.
    pub target_interval: usize,
    /// The fraction of the way that the target network moves.
    pub tau: f32,
    /// Whether the loss is Huber's, and not the mean squared error.
    pub huber: bool,
    /// The norm to which the gradients are clipped. By default they are not.
    pub clip_norm: Option<f32>,
    /// What is normalised.
    pub normalization: Normalization,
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
            preallocate: true,
            warmup: 2000,
            transitions: 1000,
            steps: 250,
            target_interval: 1,
            tau: 1.0,
            huber: false,
            clip_norm: None,
            normalization: Normalization::default(),
            epsilon: [1.0, 0.1],
            exploring_steps: 20_000,
            seed: 0,
        }
    }
}

/// Deep Q-learning with a replay buffer and a target network.
#[derive(Debug)]
pub struct Dqn {
    #[doc(hidden)]
    pub trainer: Trainer,
    settings: DqnSettings,
    #[doc(hidden)]
    pub experience: Experience,
    means: Means<1>,
}

impl Dqn {
    /// The network maps observations to a value for each action. Its weights keep their names, and
    /// the target network's are under `target.`. Batch norms learn in [`Mode::Train`].
    ///
    /// To start from pretrained weights, have its [trainer](Agent::trainer) restore them with
    /// `Binding::new().keep("target")`, and then run the entry `sync_target`.
    pub fn new(
        env: impl Into<Spaces>,
        network: &Graph,
        settings: DqnSettings,
        options: Options,
    ) -> Result<Self> {
        let DqnSettings { lr, discount, batch, capacity, warmup, steps, epsilon, seed, .. } =
            settings;
        check_settings(
            &[
                ("discount", discount),
                ("epsilon", epsilon[0]),
                ("epsilon", epsilon[1]),
                ("tau", settings.tau),
            ],
            &[("lr", lr), ("clip_norm", settings.clip_norm.unwrap_or_default())],
            &[
                ("batch", batch),
                ("transitions", settings.transitions),
                ("steps", steps),
                ("target_interval", settings.target_interval),
            ],
        )?;
        let spaces = env.into();
        let (graph, normalizer) = graph(&spaces, network, &settings)?;
        let experience =
            Experience::new(&spaces, [capacity, warmup], settings.preallocate, normalizer, seed)?;
        let trainer = Trainer::new(&graph, options)?;
        Ok(Self { trainer, settings, experience, means: Means::new(["loss"]) })
    }

    /// Sets the learning rate, for a schedule of your own.
    pub fn set_lr(&mut self, lr: f32) -> Result<()> {
        check_non_negative("lr", lr).map(|()| self.settings.lr = lr)
    }

    /// Sets a constant probability of a random action.
    pub fn set_epsilon(&mut self, epsilon: f32) -> Result<()> {
        check_fraction("epsilon", epsilon).map(|()| self.settings.epsilon = [epsilon; 2])
    }

    fn target_moves_so_far(&self) -> usize {
        self.experience.replay.held().end / self.settings.target_interval
    }
}

fn graph(spaces: &Spaces, network: &Graph, settings: &DqnSettings) -> Result<(Graph, Normalizer)> {
    let space = &spaces.action;
    ensure!(
        *space == ActionSpace::Discrete,
        Unsupported,
        "DQN needs `Discrete` actions, not {space:?}"
    );
    let mut builder = GraphBuilder::with_seed(settings.seed);
    let g = &mut builder;
    let observer = Observer::new(g, spaces, settings.normalization)?;
    let (online, target) = (Network::new(g, "", network)?, Network::frozen(g, "target.", network)?);
    let batch = Transitions::new(g, spaces, &observer)?;
    let inputs = batch.observed.inputs_of(g, network, None)?;
    let values = online.forward(g, &inputs, Mode::Eval)?[0];
    let greedy = g.argmax(values, 1)?;
    g.entry(ACT, &batch.observed.inputs, &[("values", values)])?;
    g.entry(PREDICT, &batch.observed.inputs, &[("actions", greedy)])?;

    let next_inputs = batch.next.inputs_of(g, network, None)?;
    let next_values = target.forward(g, &next_inputs, Mode::Eval)?[0];
    let next_value = g.max(next_values, &[1])?;
    let wanted = batch.target(g, next_value, settings.discount)?;
    let values = online.forward(g, &inputs, Mode::Train)?[0];
    let predicted = g.expr(values.gather_elements(batch.action.unsqueeze(1), 1).squeeze(1))?;
    let loss = match settings.huber {
        true => nn::huber(g, predicted, wanted, 1.0)?,
        false => nn::mse(g, predicted, wanted)?,
    };
    let (lr, tau) = (setting_input(g, "lr")?, setting_input(g, "tau")?);
    let adam =
        settings.clip_norm.map(f64::from).into_iter().fold(Optimizer::adam(), Optimizer::clip_norm);
    let step = adam.minimize(g, loss, lr)?;
    g.training_entry(TRAIN, &batch.inputs(&[lr]), &[("loss", loss)], step)?;

    let (replacement, movement) =
        (target.copy_from(g, &online)?, target.move_towards(g, &online, tau)?);
    g.training_entry("sync_target", &[], &[], replacement)?;
    g.training_entry(MOVE_TARGET, &[tau], &[], movement)?;
    let normalizer = observer.statistics.finish(g, spaces, settings.discount)?;
    Ok((builder.seal()?, normalizer))
}

impl Agent for Dqn {
    fn trainer(&mut self) -> &mut Trainer {
        &mut self.trainer
    }

    fn request(&self) -> Request {
        let DqnSettings { transitions, epsilon, exploring_steps, .. } = self.settings;
        let epsilon = ramp(epsilon, self.trainer.steps(), exploring_steps);
        Request::new(transitions, Exploration::Epsilon(epsilon))
    }

    fn learn(&mut self, batches: &[Batch]) -> Result<Option<f32>> {
        let DqnSettings { lr, batch, steps, tau, .. } = self.settings;
        let moved = self.target_moves_so_far();
        self.experience.add(&mut self.trainer, batches)?;
        if let moves @ 1.. = self.target_moves_so_far() - moved {
            // The online network is the same for all of them, so they make one larger move.
            let tau = [1.0 - (1.0 - f64::from(tau)).powf(moves as f64)].map(|tau| tau as f32);
            self.trainer.run(MOVE_TARGET, &[TensorView::new(&tau, &[])?])?;
        }
        if !self.experience.is_warm() {
            return Ok(None);
        }
        let (lr, mut loss) = ([lr], None);
        self.means.clear();
        for _ in 0..steps {
            check_cancelled()?;
            let mut inputs = self.experience.sample(batch)?;
            inputs.push(TensorView::new(&lr, &[])?);
            loss = Some(self.means.add(self.trainer.run(TRAIN, &inputs)?)?);
        }
        Ok(loss)
    }

    fn metrics(&self) -> Vec<(&'static str, f32)> {
        self.means.iter().collect()
    }
}
