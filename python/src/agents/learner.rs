//! Making an agent from the settings of Python's, which have Stable-Baselines3's names.

use super::gymnasium::GymnasiumSpaces;
use crate::caller;
use crate::failure::{Failure, Outcome, refusal};
use crate::graph::{Graph, Options};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use steadygraph::rollout::parts::Experience;
use steadygraph::rollout::{
    Agent, Dqn, DqnSettings, Networks, Normalization, Ppo, PpoSettings, Sac, SacSettings,
};
use steadygraph::{ErrorKind, GraphBuilder, Result};

#[expect(clippy::large_enum_variant, reason = "an agent has one, on the heap")]
pub enum Learner {
    Ppo(Ppo),
    Sac(Sac),
    Dqn(Dqn),
}

/// A dict whose values Python has checked. Schedules are left out, and are set before each round.
struct Settings<'a, 'py>(&'a Bound<'py, PyDict>);

impl<'py> Settings<'_, 'py> {
    fn get<T: FromPyObjectOwned<'py>>(&self, name: &str) -> PyResult<T> {
        self.0.as_any().get_item(name)?.extract().map_err(Into::into)
    }

    fn normalization(&self) -> PyResult<Normalization> {
        let mut normalization = Normalization::default();
        normalization.observations = self.get("clip_obs")?;
        normalization.rewards = self.get("clip_reward")?;
        Ok(normalization)
    }

    fn ppo(&self) -> PyResult<PpoSettings> {
        let mut to = PpoSettings::default();
        to.transitions = self.get("transitions")?;
        to.batch = self.get("batch_size")?;
        to.epochs = self.get("n_epochs")?;
        to.discount = self.get("gamma")?;
        to.lambda = self.get("gae_lambda")?;
        to.value_weight = self.get("vf_coef")?;
        to.entropy_weight = self.get("ent_coef")?;
        to.clip_norm = self.get("max_grad_norm")?;
        to.target_kl = self.get("target_kl")?;
        to.value_clip = self.get::<bool>("clips_values")?.then_some(0.0);
        to.log_std = self.get("log_std_init")?;
        to.normalize_advantages = self.get("normalize_advantage")?;
        to.normalization = self.normalization()?;
        to.seed = self.get("seed")?;
        Ok(to)
    }

    fn sac(&self) -> PyResult<SacSettings> {
        let mut to = SacSettings::default();
        to.transitions = self.get("transitions")?;
        to.batch = self.get("batch_size")?;
        to.steps = self.get("gradient_steps")?;
        to.capacity = self.get("buffer_size")?;
        to.warmup = self.get("warmup")?;
        to.preallocate = false;
        to.discount = self.get("gamma")?;
        to.tau = self.get("tau")?;
        to.target_interval = self.get("target_update_interval")?;
        to.entropy_weight = self.get("ent_coef")?;
        to.learns_entropy_weight = self.get("learns_ent_coef")?;
        to.target_entropy = self.get("target_entropy")?;
        to.normalization = self.normalization()?;
        to.seed = self.get("seed")?;
        Ok(to)
    }

    fn dqn(&self) -> PyResult<DqnSettings> {
        let mut to = DqnSettings::default();
        to.transitions = self.get("transitions")?;
        to.batch = self.get("batch_size")?;
        to.steps = self.get("gradient_steps")?;
        to.capacity = self.get("buffer_size")?;
        to.warmup = self.get("warmup")?;
        to.preallocate = false;
        to.discount = self.get("gamma")?;
        to.tau = self.get("tau")?;
        to.target_interval = self.get("target_update_interval")?;
        to.clip_norm = self.get("max_grad_norm")?;
        to.huber = true;
        to.normalization = self.normalization()?;
        to.seed = self.get("seed")?;
        Ok(to)
    }

    fn networks(&self, spaces: &GymnasiumSpaces) -> Outcome<Networks> {
        let mut to = Networks::new(spaces.spaces());
        to.activation = Some(match self.get::<String>("activation_fn")?.as_str() {
            "tanh" => GraphBuilder::tanh,
            "elu" => |g, x| g.elu(x, 1.0),
            "leakyrelu" => |g, x| g.leaky_relu(x, 0.01),
            "gelu" => GraphBuilder::gelu,
            "silu" => GraphBuilder::silu,
            "relu" => GraphBuilder::relu,
            other => return Err(unknown("activation", other)),
        });
        let policy: String = self.get("policy")?;
        to.convolves = policy != "MlpPolicy";
        to.image_features = self.get("features_dim")?;
        if policy == "CnnPolicy" && !to.has_convolutions() {
            let why =
                "`CnnPolicy` needs an image of at least 36 by 36, as a Box of uint8 from 0 to 255";
            return Err(refusal(ErrorKind::InvalidArgument, why));
        }
        to.orthogonal = self.get("ortho_init")?;
        to.seed = self.get("seed")?;
        Ok(to)
    }
}

fn unknown(subject: &str, name: &str) -> Failure {
    refusal(ErrorKind::InvalidArgument, format_args!("there is no {subject} `{name}`"))
}

impl Learner {
    /// `given` are the user's own networks, if there are any.
    pub fn new(
        algorithm: &str,
        spaces: &GymnasiumSpaces,
        given: &[PyRef<'_, Graph>],
        settings: &Bound<'_, PyDict>,
        options: &Options,
    ) -> Outcome<Self> {
        let (py, settings, options) = (settings.py(), Settings(settings), options.inner.clone());
        let (networks, width, spaces) =
            (settings.networks(spaces)?, spaces.policy_width(), spaces.spaces());
        // The Atari network ends in a hidden layer of its own.
        let is_one_image = networks.has_convolutions() && spaces.observations.len() == 1;
        let usual = if is_one_image { Vec::new() } else { vec![64, 64] };
        let (actor, critic) =
            settings.get::<Option<_>>("net_arch")?.unwrap_or((usual.clone(), usual));
        let given = Vec::from_iter(given.iter().map(|graph| graph.0.clone()));
        let given_or = |position: usize, default: &dyn Fn() -> Result<steadygraph::Graph>| {
            given.get(position).cloned().map_or_else(default, Ok)
        };
        match algorithm {
            "PPO" => {
                let settings = settings.ppo()?;
                caller::make(py, || {
                    let network = given_or(0, &|| networks.actor_critic(width, &actor, &critic))?;
                    Ppo::new(spaces, &network, settings, options).map(Self::Ppo)
                })
            }
            "SAC" => {
                let (count, settings) = (settings.get("n_critics")?, settings.sac()?);
                caller::make(py, || {
                    let actor = given_or(0, &|| networks.squashed_actor(&actor))?;
                    let critic = given_or(1, &|| networks.critics(count, &critic))?;
                    Sac::new(spaces, [&actor, &critic], settings, options).map(Self::Sac)
                })
            }
            "DQN" => {
                let settings = settings.dqn()?;
                caller::make(py, || {
                    let network = given_or(0, &|| networks.q_network(width, &critic))?;
                    Dqn::new(spaces, &network, settings, options).map(Self::Dqn)
                })
            }
            other => Err(unknown("algorithm", other)),
        }
    }

    pub fn agent(&mut self) -> &mut (dyn Agent + Send) {
        match self {
            Self::Ppo(agent) => agent,
            Self::Sac(agent) => agent,
            Self::Dqn(agent) => agent,
        }
    }

    pub fn trainer(&mut self) -> &mut steadygraph::Trainer {
        self.agent().trainer()
    }

    pub fn trainer_and_experience(
        &mut self,
    ) -> (&mut steadygraph::Trainer, Option<&mut Experience>) {
        match self {
            Self::Ppo(agent) => (agent.trainer(), None),
            Self::Sac(agent) => (&mut agent.trainer, Some(&mut agent.experience)),
            Self::Dqn(agent) => (&mut agent.trainer, Some(&mut agent.experience)),
        }
    }

    /// Sets what a schedule gives.
    pub fn set(&mut self, name: &str, value: f32) -> Outcome<()> {
        Ok(match (self, name) {
            (Self::Ppo(agent), "learning_rate") => agent.set_lr(value),
            (Self::Sac(agent), "learning_rate") => agent.set_lr(value),
            (Self::Dqn(agent), "learning_rate") => agent.set_lr(value),
            (Self::Ppo(agent), "clip_range") => agent.set_clip(value),
            (Self::Ppo(agent), "clip_range_vf") => agent.set_value_clip(value),
            (Self::Dqn(agent), "exploration_rate") => agent.set_epsilon(value),
            _ => return Err(unknown("schedule", name)),
        }?)
    }
}
