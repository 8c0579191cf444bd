//! The networks that agents get by default: Stable-Baselines3's, with its names for the weights.

use super::observing::batch_input;
use super::{ActionSpace, ObservationSpace, Spaces};
use crate::error::{Result, ensure, error};
use crate::graph::{Graph, GraphBuilder, RESERVED, Value, Window, mix};
use crate::nn::{Conv, Linear};
use crate::shape;
use crate::tensor::{DType, Dim};
use std::f32::consts::SQRT_2;

/// The channels, the kernel and the stride of each convolution of the Atari network (Mnih et al.,
/// 2015).
const ATARI_LAYERS: [[usize; 3]; 3] = [[32, 8, 4], [64, 4, 2], [64, 3, 1]];
/// Those layers leave nothing of a smaller image.
const LEAST_ATARI_SIDE: usize = 36;

/// Builds the networks of [`Ppo`](super::Ppo), [`Sac`](super::Sac) and [`Dqn`](super::Dqn) for any
/// [`Spaces`].
///
/// Each network turns the observation into features, and has an MLP on those. Arrays are flattened,
/// discrete parts become one-hot vectors, and pixels are scaled to 0 to 1. An image of at least 36
/// by 36 goes through the Atari network, and a smaller one is flattened.
///
/// ```
/// use steadygraph::Options;
/// use steadygraph::rollout::{CartPole, Networks, Ppo, PpoSettings};
///
/// let env = CartPole::default();
/// let network = Networks::new(&env).actor_critic(2, &[64, 64], &[64, 64])?;
/// let agent = Ppo::new(&env, &network, PpoSettings::default(), Options::default())?;
/// # Ok::<(), steadygraph::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Networks {
    spaces: Spaces,
    /// What follows each hidden layer. By default it is `tanh` for PPO, and otherwise `relu`.
    pub activation: Option<fn(&mut GraphBuilder, Value) -> Result<Value>>,
    /// Whether large images go through the Atari network, as they do by default.
    pub convolves: bool,
    /// The Atari network's outputs. By default it has 512, or 256 beside other parts.
    pub image_features: Option<usize>,
    /// Whether PPO's weights start orthogonal, as they do by default, and not as PyTorch's do.
    pub orthogonal: bool,
    /// The seed of the initial weights.
    pub seed: u64,
}

/// One network while it is built.
struct Builder<'a> {
    g: GraphBuilder,
    of: &'a Networks,
    is_orthogonal: bool,
    activation: fn(&mut GraphBuilder, Value) -> Result<Value>,
    inputs: Vec<Value>,
}

impl Networks {
    /// For an environment, or for [`Spaces`].
    pub fn new(env: impl Into<Spaces>) -> Self {
        let spaces = env.into();
        Self {
            spaces,
            activation: None,
            convolves: true,
            image_features: None,
            orthogonal: true,
            seed: 0,
        }
    }

    /// Whether a part of the observation goes through the Atari network.
    pub fn has_convolutions(&self) -> bool {
        self.spaces.observations.iter().any(|(_, space)| self.is_convolved(space))
    }

    /// PPO's network, with `outputs` logits or means, and an MLP of these widths each for them and
    /// for the value.
    pub fn actor_critic(&self, outputs: usize, actor: &[usize], critic: &[usize]) -> Result<Graph> {
        let mut net = self.builder(0, self.orthogonal, GraphBuilder::tanh);
        let features = net.features("")?;
        let actor = net.mlp("mlp_extractor.policy_net", features, actor)?;
        let critic = net.mlp("mlp_extractor.value_net", features, critic)?;
        let policy = net.linear("action_net", actor, outputs, 0.01)?;
        let value = net.linear("value_net", critic, 1, 1.0)?;
        net.seal(&[("policy", policy), ("value", value)])
    }

    /// DQN's network, with a value for each of `choices`.
    pub fn q_network(&self, choices: usize, hidden: &[usize]) -> Result<Graph> {
        let mut net = self.builder(0, false, GraphBuilder::relu);
        let features = net.features("q_net.")?;
        let values = net.mlp_with_head("q_net.q_net", features, hidden, choices)?;
        net.seal(&[("values", values)])
    }

    /// SAC's actor.
    pub fn squashed_actor(&self, hidden: &[usize]) -> Result<Graph> {
        let (mut net, length) = (self.builder(0, false, GraphBuilder::relu), self.action_length()?);
        let features = net.features("")?;
        let latent = net.mlp("latent_pi", features, hidden)?;
        let mean = net.linear("mu", latent, length, 1.0)?;
        let log_std = net.linear("log_std", latent, length, 1.0)?;
        net.seal(&[("mean", mean), ("log_std", log_std)])
    }

    /// SAC's critic, with `count` MLPs that each give a value.
    pub fn critics(&self, count: usize, hidden: &[usize]) -> Result<Graph> {
        ensure!(count > 0, InvalidArgument, "there must be at least one critic");
        // With the actor's seed, its features would start as the actor's do.
        let (mut net, length) = (self.builder(1, false, GraphBuilder::relu), self.action_length()?);
        let features = net.features("")?;
        let action =
            batch_input(&mut net.g, &format!("{RESERVED}action"), (DType::F32, vec![length]))?;
        net.inputs.push(action);
        let (both, mut values) = (net.g.concat(&[features, action], 1)?, Vec::new());
        for name in (0..count).map(|index| format!("qf{index}")) {
            values.push((net.mlp_with_head(&name, both, hidden, 1)?, name));
        }
        net.seal(&Vec::from_iter(values.iter().map(|(value, name)| (&name[..], *value))))
    }

    fn action_length(&self) -> Result<usize> {
        match &self.spaces.action {
            ActionSpace::Box { low, .. } => Ok(low.len()),
            other => Err(error!(Unsupported, "SAC needs a `Box` of actions, not {other:?}")),
        }
    }

    fn builder(
        &self,
        stream: u64,
        is_orthogonal: bool,
        usual: fn(&mut GraphBuilder, Value) -> Result<Value>,
    ) -> Builder<'_> {
        let (g, activation) =
            (GraphBuilder::with_seed(mix(self.seed, stream)), self.activation.unwrap_or(usual));
        Builder { g, of: self, is_orthogonal, activation, inputs: Vec::new() }
    }

    fn is_convolved(&self, space: &ObservationSpace) -> bool {
        let ObservationSpace::Image(shape) = space else { return false };
        let sides = channels_first(shape).into_iter().rev().take(2).map(|axis| shape[axis]);
        self.convolves && shape.len() >= 2 && sides.min() >= Some(LEAST_ATARI_SIDE)
    }
}

/// The order of an image's axes that ends in its height and width. The channels are the shortest of
/// its last three axes, and any axes before those are stacked frames.
fn channels_first(shape: &[usize]) -> Vec<usize> {
    let mut axes = Vec::from_iter(0..shape.len());
    if let [.., a, b, c] = *shape
        && a > b.min(c)
    {
        axes[shape.len() - 3..].rotate_right(1);
    }
    axes
}

impl Builder<'_> {
    /// Adds the inputs, and gives `[batch, features]`.
    fn features(&mut self, prefix: &str) -> Result<Value> {
        let (parts, mut features) = (&self.of.spaces.observations, Vec::new());
        for (key, space) in parts {
            let input = batch_input(&mut self.g, key, space.layout())?;
            self.inputs.push(input);
            let g = &mut self.g;
            let x = match space {
                ObservationSpace::Array(..) => g.cast(input, DType::F32)?,
                ObservationSpace::Image(shape) => scaled_image(g, input, shape)?,
                ObservationSpace::Discrete(size) => one_hot(g, input, &[*size])?,
                ObservationSpace::MultiDiscrete(sizes) => one_hot(g, input, sizes)?,
            };
            let (name, usual_width) = match parts.len() {
                1 => (format!("{prefix}features_extractor"), 512),
                _ => (format!("{prefix}features_extractor.extractors.{key}"), 256),
            };
            features.push(match self.of.is_convolved(space) {
                true => self.atari(&name, x, usual_width)?,
                false => flatten(g, x)?,
            });
        }
        self.g.concat(&features, 1)
    }

    fn atari(&mut self, name: &str, mut x: Value, usual_width: usize) -> Result<Value> {
        let g = &mut self.g;
        let mut channels = g.shape(x)?[1].as_usize().unwrap_or_default();
        for (index, [outputs, kernel, stride]) in ATARI_LAYERS.into_iter().enumerate() {
            let (name, window) =
                (format!("{name}.cnn.{}", 2 * index), Window::new().stride(&[stride]));
            let conv = match self.is_orthogonal {
                true => Conv::orthogonal(
                    g,
                    &name,
                    &[outputs, channels, kernel, kernel],
                    window,
                    SQRT_2,
                )?,
                false => Conv::new(g, &name, channels, outputs, &[kernel, kernel], window)?,
            };
            let convolved = conv.forward(g, x)?;
            (x, channels) = (g.relu(convolved)?, outputs);
        }
        let (flat, width) = (flatten(g, x)?, self.of.image_features.unwrap_or(usual_width));
        let features = self.linear(&format!("{name}.linear.0"), flat, width, SQRT_2)?;
        self.g.relu(features)
    }

    /// `gain` is that of an orthogonal weight.
    fn linear(&mut self, name: &str, x: Value, outputs: usize, gain: f32) -> Result<Value> {
        ensure!(outputs > 0, InvalidArgument, "the layer `{name}` needs a width of at least 1");
        let (inputs, g) = (self.g.shape(x)?[1].as_usize().unwrap_or_default(), &mut self.g);
        let layer = match self.is_orthogonal {
            true => Linear::orthogonal(g, name, inputs, outputs, gain)?,
            false => Linear::new(g, name, inputs, outputs)?,
        };
        layer.forward(g, x)
    }

    /// The layers are numbered as in a `torch.nn.Sequential` with their activations.
    fn mlp(&mut self, name: &str, x: Value, widths: &[usize]) -> Result<Value> {
        widths.iter().enumerate().try_fold(x, |x, (index, &width)| {
            let x = self.linear(&format!("{name}.{}", 2 * index), x, width, SQRT_2)?;
            (self.activation)(&mut self.g, x)
        })
    }

    fn mlp_with_head(
        &mut self,
        name: &str,
        x: Value,
        hidden: &[usize],
        outputs: usize,
    ) -> Result<Value> {
        let latent = self.mlp(name, x, hidden)?;
        self.linear(&format!("{name}.{}", 2 * hidden.len()), latent, outputs, 1.0)
    }

    fn seal(mut self, outputs: &[(&str, Value)]) -> Result<Graph> {
        self.g.entry("main", &self.inputs, outputs)?;
        self.g.seal()
    }
}

/// Gives `[batch, channels, height, width]` from 0 to 1. Stacked frames become channels.
fn scaled_image(g: &mut GraphBuilder, pixels: Value, shape: &[usize]) -> Result<Value> {
    let (mut x, axes) = (g.expr(pixels.cast(DType::F32) / 255.0)?, channels_first(shape));
    if !axes.is_sorted() {
        let after_batch = axes.iter().map(|axis| axis + 1);
        x = g.transpose(x, &Vec::from_iter(std::iter::once(0).chain(after_batch)))?;
    }
    let [ref channels @ .., height, width] = axes[..] else { return Ok(x) };
    let channels: usize = channels.iter().map(|&axis| shape[axis]).product();
    g.reshape(x, shape!["batch", channels, shape[height], shape[width]])
}

fn flatten(g: &mut GraphBuilder, x: Value) -> Result<Value> {
    let width = g.shape(x)?[1..].iter().fold(Dim::ONE, |width, length| width * length);
    g.reshape(x, &["batch".into(), width])
}

/// Joins a one-hot vector of each size, for the indices in a row of `x`.
fn one_hot(g: &mut GraphBuilder, x: Value, sizes: &[usize]) -> Result<Value> {
    let (x, mut vectors) = (flatten(g, x)?, Vec::new());
    for (at, &size) in sizes.iter().enumerate() {
        let (index, choices) = (g.slice(x, 1, at, 1)?, g.iota(size)?);
        vectors.push(g.expr(index.equal(choices).cast(DType::F32))?);
    }
    g.concat(&vectors, 1)
}
