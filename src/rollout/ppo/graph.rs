//! PPO's policy and its loss.

use super::PpoSettings;
use crate::error::{Result, error};
use crate::graph::{Expr, Graph, GraphBuilder, RESERVED, Value};
use crate::nn::{
    self, Categorical, Distribution, Gaussian, Init, Mode, MultiCategorical, Network, Optimizer,
};
use crate::rollout::agent::{ACT, PREDICT, SAMPLE};
use crate::rollout::normalization::Normalizer;
use crate::rollout::observing::{Observer, batch_input, floats_input, setting_input};
use crate::rollout::policy::{LOG_PROBS, SAMPLED_ACTIONS};
use crate::rollout::{ActionSpace, Spaces};
use crate::shape;
use crate::tensor::Tensor;

pub(super) const VALUE: &str = "value";
/// It takes the observations, the actions, their log-probabilities, advantages, returns and values,
/// and then the learning rate and the two clip ranges.
pub(super) const TRAIN: &str = "train";
/// It takes the same, and gives `approx_kl` alone, with no step.
pub(super) const DIVERGENCE: &str = "divergence";
pub(super) const METRICS: [&str; 6] =
    ["loss", "policy_gradient_loss", "value_loss", "entropy_loss", "approx_kl", "clip_fraction"];

pub(super) fn build(
    spaces: &Spaces,
    graph: &Graph,
    settings: &PpoSettings,
) -> Result<(Graph, Normalizer)> {
    let mut builder = GraphBuilder::with_seed(settings.seed);
    let g = &mut builder;
    let observer = Observer::new(g, spaces, settings.normalization)?;
    let (observed, network) = (observer.current(g)?, Network::new(g, "", graph)?);
    let inputs = observed.inputs_of(g, graph, None)?;
    let outputs = network.forward(g, &inputs, Mode::Eval)?;
    let policy = policy(g, &spaces.action, &outputs, settings.log_std).map_err(|cause| {
        cause.context(format_args!("the network gives {:?}", graph.entries()[0].outputs()))
    })?;
    let value = g.reshape(outputs[1], shape!["batch"])?;
    acting_entries(g, &spaces.action, &observed.inputs, outputs[0], &*policy)?;
    g.entry(VALUE, &observed.inputs, &[("value", value)])?;

    let action = batch_input(g, &format!("{RESERVED}action"), spaces.action.layout())?;
    let (old_log_prob, advantage) = (floats_input(g, "log_prob")?, floats_input(g, "advantage")?);
    let (returns, old_value) = (floats_input(g, "return")?, floats_input(g, "value")?);
    let (lr, clip, value_clip) =
        (setting_input(g, "lr")?, setting_input(g, "clip")?, setting_input(g, "value_clip")?);
    let given = [action, old_log_prob, advantage, returns, old_value, lr, clip, value_clip];
    let inputs = [&observed.inputs[..], &given].concat();

    let log_prob = policy.log_prob(g, action)?;
    let log_ratio = g.sub(log_prob, old_log_prob)?;
    let ratio = g.exp(log_ratio)?;
    let clipped = ratio.clamp(1.0 - clip, 1.0 + clip);
    let policy_loss = g.expr(-(ratio * advantage).minimum(clipped * advantage).mean_all())?;
    let value = match settings.value_clip {
        Some(_) => g.expr(old_value + (value - old_value).clamp(-value_clip, value_clip))?,
        None => value,
    };
    let (value_loss, entropy) = (nn::mse(g, value, returns)?, policy.entropy(g)?);
    let entropy_loss = g.expr(-entropy.mean_all())?;
    // A term with no weight is left out, so that it has no gradient to compute and trains no weight.
    let terms = [(value_loss, settings.value_weight), (entropy_loss, settings.entropy_weight)];
    let weighted = terms.into_iter().filter(|&(_, weight)| weight != 0.0);
    let loss =
        g.expr(weighted.fold(Expr::from(policy_loss), |sum, (term, weight)| sum + term * weight))?;
    let divergence = g.expr((ratio - 1.0 - log_ratio).mean_all())?;
    let clip_fraction = g.expr((ratio - 1.0).abs().greater(clip).select(1.0, 0.0).mean_all())?;

    let adam = Optimizer::adam().epsilon(1e-5).clip_norm(settings.clip_norm.into());
    let step = adam.minimize(g, loss, lr)?;
    let outputs = [loss, policy_loss, value_loss, entropy_loss, divergence, clip_fraction];
    g.training_entry(TRAIN, &inputs, &Vec::from_iter(METRICS.into_iter().zip(outputs)), step)?;
    if settings.target_kl.is_some() {
        g.entry(DIVERGENCE, &inputs, &[("approx_kl", divergence)])?;
    }
    let normalizer = observer.statistics.finish(g, spaces, settings.discount)?;
    Ok((builder.seal()?, normalizer))
}

fn policy(
    g: &mut GraphBuilder,
    space: &ActionSpace,
    outputs: &[Value],
    first_log_std: f32,
) -> Result<Box<dyn Distribution>> {
    let is_matrix = |g: &GraphBuilder, x| g.rank(x).is_ok_and(|rank| rank == 2);
    match (space, outputs) {
        (ActionSpace::Discrete, &[logits, _]) if is_matrix(g, logits) => {
            Ok(Box::new(Categorical::new(g, logits)?))
        }
        (ActionSpace::MultiDiscrete(sizes), &[logits, _]) if is_matrix(g, logits) => {
            Ok(Box::new(MultiCategorical::new(g, logits, sizes)?))
        }
        (ActionSpace::Box { low, .. }, &[mean, _, ref rest @ ..])
            if rest.len() < 2 && g.shape(mean)? == *shape!["batch", low.len()] =>
        {
            let log_std = match rest {
                &[given] => given,
                _ => nn::parameter(g, "", "log_std", &[low.len()], Init::Constant(first_log_std))?,
            };
            Ok(Box::new(Gaussian::new(g, mean, log_std)?))
        }
        (ActionSpace::Box { low, .. }, _) => Err(error!(
            InvalidArgument,
            "it must give the means of the {} element(s) of an action, and a value",
            low.len()
        )),
        (ActionSpace::Array(..), _) => {
            Err(error!(Unsupported, "PPO cannot learn {space:?}; define `Env::action_space`"))
        }
        _ => Err(error!(InvalidArgument, "it must give logits and a value")),
    }
}

/// Workers sample a discrete action from its logits, and any other in the graph.
fn acting_entries(
    g: &mut GraphBuilder,
    space: &ActionSpace,
    inputs: &[Value],
    logits: Value,
    policy: &dyn Distribution,
) -> Result<()> {
    let clip = |g: &mut GraphBuilder, action| match space {
        ActionSpace::Box { low, high } => {
            let [low, high] = [low, high].map(|bound| Tensor::new(bound, &[bound.len()]));
            let (low, high) = (g.constant(low?)?, g.constant(high?)?);
            g.expr(Expr::from(action).maximum(low).minimum(high))
        }
        _ => Ok(action),
    };
    let (mode, sampled) = (policy.mode(g)?, policy.sample(g)?);
    let (greedy, clipped, log_prob) =
        (clip(g, mode)?, clip(g, sampled)?, policy.log_prob(g, sampled)?);
    let drawn = [(SAMPLED_ACTIONS, sampled), (LOG_PROBS, log_prob)];
    match space {
        ActionSpace::Discrete => g.entry(ACT, inputs, &[("logits", logits)])?,
        _ => g.entry(ACT, inputs, &[("actions", greedy), drawn[0], drawn[1]])?,
    }
    g.entry(PREDICT, inputs, &[("actions", greedy)])?;
    g.entry(SAMPLE, inputs, &[("actions", clipped), drawn[0], drawn[1]])
}
