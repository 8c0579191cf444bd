//! Soft actor-critic (Haarnoja et al., 2018).

use super::agent::{ACT, Means, PREDICT, SAMPLE};
use super::normalization::Normalizer;
use super::observing::{Observed, Observer, batch_input, setting_input};
use super::off_policy::{Experience, Transitions};
use super::policy::{LOG_PROBS, SAMPLED_ACTIONS};
use super::settings::{check_non_negative, check_settings};
use super::{Agent, Batch, Exploration, Normalization, Request, Spaces};
use crate::error::{Result, ensure, error};
use crate::graph::{Expr, Graph, GraphBuilder, RESERVED, Value, mix};
use crate::interrupt::check_cancelled;
use crate::nn::{self, Init, Mode, Network, Optimizer, SquashedGaussian};
use crate::runtime::{Options, Trainer};
use crate::shape;
use crate::tensor::{Tensor, TensorView};

const TRAIN_CRITIC: &str = "train_critic";
const TRAIN_ACTOR: &str = "train_actor";
const CRITIC_METRICS: [&str; 1] = ["critic_loss"];
const ACTOR_METRICS: [&str; 3] = ["actor_loss", "ent_coef", "ent_coef_loss"];
const LOG_STD_BOUNDS: [f32; 2] = [-20.0, 2.0];

/// The settings of [`Sac`], whose defaults are Stable-Baselines3's. A step is one of each
/// optimizer, and a round is one collection of experience with the learning that follows it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SacSettings {
    /// Adam's learning rate, for the actor, the critic and the entropy's weight.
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
    /// Until then the actions are uniformly random.
    pub warmup: usize,
    /// The number of transitions that each round collects.
    pub transitions: usize,
    /// The number of steps in each round.
    pub steps: usize,
    /// The fraction of the way that the target critic moves to the critic.
    pub tau: f32,
    /// The number of steps between two such moves.
    pub target_interval: usize,
    /// The weight of the entropy, α, or its first value if it is learned.
    pub entropy_weight: f32,
    /// Whether α is learned, so that the entropy approaches `target_entropy`.
    pub learns_entropy_weight: bool,
    /// By default it is minus the length of an action.
    pub target_entropy: Option<f32>,
    /// What is normalised.
    pub normalization: Normalization,
    /// The seed for sampling from the replay buffer and from the actor.
    pub seed: u64,
}

impl Default for SacSettings {
    fn default() -> Self {
        Self {
            lr: 3e-4,
            discount: 0.99,
            batch: 256,
            capacity: 1_000_000,
            preallocate: true,
            warmup: 100,
            transitions: 1,
            steps: 1,
            tau: 0.005,
            target_interval: 1,
            entropy_weight: 1.0,
            learns_entropy_weight: true,
            target_entropy: None,
            normalization: Normalization::default(),
            seed: 0,
        }
    }
}

/// Soft actor-critic, for continuous actions with finite bounds.
#[derive(Debug)]
pub struct Sac {
    #[doc(hidden)]
    pub trainer: Trainer,
    settings: SacSettings,
    #[doc(hidden)]
    pub experience: Experience,
    /// The last step's draws: for the actions at the next observations, and then at the current.
    #[doc(hidden)]
    pub noise: Vec<f32>,
    critic_means: Means<1>,
    actor_means: Means<3>,
}

impl Sac {
    /// The actor maps observations to the mean and the log standard deviation of a Gaussian. The
    /// critic maps observations and actions, scaled to ±1, to one value or more, of which the least
    /// counts. Their weights are under `actor.`, `critic.` and `critic_target.`.
    pub fn new(
        env: impl Into<Spaces>,
        [actor, critic]: [&Graph; 2],
        settings: SacSettings,
        options: Options,
    ) -> Result<Self> {
        let SacSettings { lr, discount, batch, capacity, warmup, steps, tau, seed, .. } = settings;
        check_settings(
            &[("discount", discount), ("tau", tau)],
            &[("lr", lr), ("entropy_weight", settings.entropy_weight)],
            &[
                ("batch", batch),
                ("transitions", settings.transitions),
                ("steps", steps),
                ("target_interval", settings.target_interval),
            ],
        )?;
        let can_learn = settings.entropy_weight > 0.0 || !settings.learns_entropy_weight;
        ensure!(can_learn, InvalidArgument, "an `entropy_weight` that is learned must be above 0");
        let spaces = env.into();
        let (graph, normalizer) = graph(&spaces, [actor, critic], &settings)?;
        let experience =
            Experience::new(&spaces, [capacity, warmup], settings.preallocate, normalizer, seed)?;
        Ok(Self {
            trainer: Trainer::new(&graph, options)?,
            settings,
            experience,
            noise: Vec::new(),
            critic_means: Means::new(CRITIC_METRICS),
            actor_means: Means::new(ACTOR_METRICS),
        })
    }

    /// Sets the learning rate, for a schedule of your own.
    pub fn set_lr(&mut self, lr: f32) -> Result<()> {
        check_non_negative("lr", lr).map(|()| self.settings.lr = lr)
    }

    /// The critic steps first, in an entry of its own, since the actor must see its new weights.
    fn step(&mut self) -> Result<f32> {
        let SacSettings { lr, batch, tau, target_interval, seed, .. } = self.settings;
        let (step, parts) = (self.trainer.steps(), self.experience.minibatch.observations.len());
        let shape = [batch, self.experience.minibatch.actions.row_shape()[0]];
        let (key, draws) = (mix(mix(3, seed), step), shape[0] * shape[1]);
        let (lr, tau) =
            ([lr], [if step.is_multiple_of(target_interval as u64) { tau } else { 0.0 }]);
        let (lr, mut inputs) = (TensorView::new(&lr, &[])?, self.experience.sample(batch)?);
        self.noise.clear();
        self.noise.extend((0..2 * draws as u64).map(|at| nn::standard_normal(key, at)));
        inputs.extend([TensorView::new(&self.noise[..draws], &shape)?, lr.clone()]);
        let loss = self.critic_means.add(self.trainer.run(TRAIN_CRITIC, &inputs)?)?;
        inputs.truncate(parts);
        inputs.extend([
            TensorView::new(&self.noise[draws..], &shape)?,
            lr,
            TensorView::new(&tau, &[])?,
        ]);
        self.actor_means.add(self.trainer.run(TRAIN_ACTOR, &inputs)?)?;
        Ok(loss)
    }
}

impl Agent for Sac {
    fn trainer(&mut self) -> &mut Trainer {
        &mut self.trainer
    }

    fn request(&self) -> Request {
        let is_warm = self.experience.is_warm();
        let exploration = if is_warm { Exploration::Sample } else { Exploration::Uniform };
        Request::new(self.settings.transitions, exploration)
    }

    fn learn(&mut self, batches: &[Batch]) -> Result<Option<f32>> {
        self.experience.add(&mut self.trainer, batches)?;
        if !self.experience.is_warm() {
            return Ok(None);
        }
        self.critic_means.clear();
        self.actor_means.clear();
        (0..self.settings.steps)
            .try_fold(None, |_, _| check_cancelled().and_then(|()| self.step()).map(Some))
    }

    fn metrics(&self) -> Vec<(&'static str, f32)> {
        let count = if self.settings.learns_entropy_weight { 3 } else { 2 };
        self.critic_means.iter().chain(self.actor_means.iter().take(count)).collect()
    }
}

/// A network with the graph that it came from.
struct SacNetwork<'a>(Network, &'a Graph);

impl SacNetwork<'_> {
    fn policy(
        &self,
        g: &mut GraphBuilder,
        observed: &Observed,
        mode: Mode,
    ) -> Result<SquashedGaussian> {
        let inputs = observed.inputs_of(g, self.1, None)?;
        let &[mean, log_std] = &self.0.forward(g, &inputs, mode)?[..] else {
            let outputs = self.1.entries()[0].outputs();
            return Err(error!(
                InvalidArgument,
                "the actor must give a mean and a log standard deviation, not {outputs:?}"
            ));
        };
        let log_std = g.expr(log_std.clamp(LOG_STD_BOUNDS[0], LOG_STD_BOUNDS[1]))?;
        SquashedGaussian::new(g, mean, log_std)
    }

    fn values(
        &self,
        g: &mut GraphBuilder,
        (observed, action): (&Observed, Value),
        mode: Mode,
    ) -> Result<Vec<Value>> {
        let inputs = observed.inputs_of(g, self.1, Some(action))?;
        let values = self.0.forward(g, &inputs, mode)?;
        values.into_iter().map(|value| g.reshape(value, shape!["batch"])).collect()
    }

    fn least_value(&self, g: &mut GraphBuilder, of: (&Observed, Value)) -> Result<Expr> {
        let values = self.values(g, of, Mode::Eval)?.into_iter().map(Expr::from);
        values.reduce(Expr::minimum).ok_or_else(|| g.invalid("the critic gives no value"))
    }
}

fn graph(
    spaces: &Spaces,
    [actor, critic]: [&Graph; 2],
    settings: &SacSettings,
) -> Result<(Graph, Normalizer)> {
    let [low, high] = spaces.action.finite_bounds().ok_or_else(|| {
        error!(
            Unsupported,
            "SAC needs a `Box` of actions with finite bounds, not {:?}", spaces.action
        )
    })?;
    let mut builder = GraphBuilder::with_seed(settings.seed);
    let g = &mut builder;
    let observer = Observer::new(g, spaces, settings.normalization)?;
    let actor = SacNetwork(Network::new(g, "actor.", actor)?, actor);
    let target = SacNetwork(Network::frozen(g, "critic_target.", critic)?, critic);
    let critic = SacNetwork(Network::new(g, "critic.", critic)?, critic);
    let length = low.len();
    let (low, high) =
        (g.constant(Tensor::new(low, &[length])?)?, g.constant(Tensor::new(high, &[length])?)?);
    let (middle, radius) = (g.expr((high + low) * 0.5)?, g.expr((high - low) * 0.5)?);

    let batch = Transitions::new(g, spaces, &observer)?;
    let (observed, policy) = (&batch.observed, actor.policy(g, &batch.observed, Mode::Eval)?);
    let (mode, [sampled, log_prob]) = (policy.mode(g)?, policy.sample(g)?);
    let fits = g.shape(mode)? == *shape!["batch", length];
    ensure!(
        fits,
        InvalidArgument,
        "the actor's mean must have {length} element(s), as an action has"
    );
    let [mode, sampled] = [mode, sampled].map(|action| (middle + action * radius).clamp(low, high));
    let (mode, sampled) = (g.expr(mode)?, g.expr(sampled)?);
    let acting = [("actions", mode), (SAMPLED_ACTIONS, sampled), (LOG_PROBS, log_prob)];
    g.entry(ACT, &observed.inputs, &acting)?;
    g.entry(PREDICT, &observed.inputs, &[("actions", mode)])?;
    g.entry(SAMPLE, &observed.inputs, &[("actions", sampled)])?;

    let (lr, tau) = (setting_input(g, "lr")?, setting_input(g, "tau")?);
    let noise = batch_input(g, &format!("{RESERVED}noise"), spaces.action.layout())?;
    let first = Init::Constant(settings.entropy_weight.ln());
    let log_weight = (settings.learns_entropy_weight)
        .then(|| nn::parameter(g, "", "log_ent_coef", &[], first))
        .transpose()?;
    let weight =
        g.expr(log_weight.map_or(settings.entropy_weight.into(), |it| it.exp().stop_gradient()))?;

    let [action, log_prob] = actor.policy(g, &batch.next, Mode::Eval)?.sample_with(g, noise)?;
    let next_value = target.least_value(g, (&batch.next, action))? - weight * log_prob;
    let next_value = g.expr(next_value)?;
    let wanted = batch.target(g, next_value, settings.discount)?;
    // An element whose bounds are equal has a radius of 0.
    let taken = g.expr((batch.action - middle) / radius.maximum(f32::MIN_POSITIVE))?;
    let values = critic.values(g, (observed, taken), Mode::Train)?;
    let errors = values.into_iter().map(|value| (value - wanted).square().mean_all());
    let loss = g.expr(errors.fold(Expr::from(0.0), |sum, error| sum + error) * 0.5)?;
    let step = Optimizer::adam().only("critic").named("critic").minimize(g, loss, lr)?;
    g.training_entry(
        TRAIN_CRITIC,
        &batch.inputs(&[noise, lr]),
        &[(CRITIC_METRICS[0], loss)],
        step.uncounted(),
    )?;

    let [action, log_prob] = actor.policy(g, observed, Mode::Train)?.sample_with(g, noise)?;
    let loss = (weight * log_prob - critic.least_value(g, (observed, action))?).mean_all();
    let (loss, mut weight_loss) = (g.expr(loss)?, g.expr(0.0)?);
    let step = Optimizer::adam().only("actor").named("actor").minimize(g, loss, lr)?;
    let mut step = step.and(target.0.move_towards(g, &critic.0, tau)?);
    if let Some(log_weight) = log_weight {
        let excess = log_prob.mean_all() + settings.target_entropy.unwrap_or(-(length as f32));
        weight_loss = g.expr(-log_weight * excess.stop_gradient())?;
        let optimizer = Optimizer::adam().only("log_ent_coef").named("ent_coef");
        step = step.and(optimizer.minimize(g, weight_loss, lr)?);
    }
    let inputs = [&observed.inputs[..], &[noise, lr, tau]].concat();
    let outputs = Vec::from_iter(ACTOR_METRICS.into_iter().zip([loss, weight, weight_loss]));
    g.training_entry(TRAIN_ACTOR, &inputs, &outputs, step)?;

    let normalizer = observer.statistics.finish(g, spaces, settings.discount)?;
    Ok((builder.seal()?, normalizer))
}
