//! Batch norm and layer norm.

use super::{Init, Mode, checks, parameter};
use crate::error::Result;
use crate::graph::{GraphBuilder, NodeId, Value};
use crate::tensor::{Tensor, element_count};

const EPSILON: f32 = 1e-5;

/// `torch.nn.BatchNorm1d`, `BatchNorm2d` or `BatchNorm3d`
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct BatchNorm {
    /// Weight, bias, running mean and running variance.
    variables: [Value; 4],
    epsilon: f32,
    momentum: f32,
}

impl BatchNorm {
    /// Makes `name.weight`, `name.bias`, `name.running_mean`, `name.running_var` and
    /// `name.num_batches_tracked`.
    #[track_caller]
    pub fn new(g: &mut GraphBuilder, name: &str, channels: usize) -> Result<Self> {
        let mut make = |part, value| parameter(g, name, part, &[channels], Init::Constant(value));
        let variables = [
            make("weight", 1.0)?,
            make("bias", 0.0)?,
            make("running_mean", 0.0)?,
            make("running_var", 1.0)?,
        ];
        let counter = g.variable_name(variables[2])?.replace("running_mean", "num_batches_tracked");
        g.variable(&counter, Tensor::new(&[0i64], &[])?)?;
        Ok(Self { variables, epsilon: EPSILON, momentum: 0.1 })
    }

    /// What is added to the variance. The default is 1e-5.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// The weight of a new batch in the running statistics. The default is 0.1.
    pub fn momentum(self, momentum: f32) -> Self {
        Self { momentum, ..self }
    }

    /// Normalises `[batch, channels, ..]`. A training entry may use the layer in training mode
    /// once. In a plain entry that mode uses the batch's statistics, and leaves the running ones as
    /// they are.
    #[track_caller]
    pub fn forward(&self, g: &mut GraphBuilder, x: Value, mode: Mode) -> Result<Value> {
        let [weight, bias, mean, variance] = self.variables;
        check_epsilon(g, self.epsilon)?;
        let is_fraction = (0.0..=1.0).contains(&self.momentum);
        g.require(is_fraction, format_args!("the momentum must be 0 to 1, not {}", self.momentum))?;
        let mut shape = g.shape(x)?;
        let channels = g.axis(1, shape.len())?;
        shape[channels] = g.shape(weight)?.remove(0);
        let x = checks::with_exact_shape(g, x, &shape, "the batch norm's input")?;
        let operands = [x, weight, bias, mean, variance];
        match mode {
            Mode::Eval => g.batch_norm_with_momentum(operands, self.epsilon, self.momentum),
            Mode::Train => {
                let y = g.batch_norm_in_training(operands, self.epsilon, self.momentum)?;
                require_batch_variance(g, y, y.node)
            }
        }
    }
}

/// Gives `output`, and refuses any run in which a batch norm in training mode, from node `first`
/// on, would take the variance of a single value.
#[track_caller]
pub(super) fn require_batch_variance(
    g: &mut GraphBuilder,
    mut output: Value,
    first: NodeId,
) -> Result<Value> {
    const RULE: &str = "a batch norm in training mode needs more than one value per channel";
    for norm in g.norms_in_training(first) {
        let mut shape = g.shape(norm)?;
        shape.remove(1);
        output = checks::at_least(g, output, element_count(&shape), 2, RULE)?;
    }
    Ok(output)
}

#[track_caller]
fn check_epsilon(g: &GraphBuilder, epsilon: f32) -> Result<()> {
    let is_valid = epsilon >= 0.0 && epsilon.is_finite();
    g.require(is_valid, format_args!("epsilon must be finite and at least 0, not {epsilon}"))
}

/// `torch.nn.LayerNorm`
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct LayerNorm {
    weight: Value,
    bias: Value,
    epsilon: f32,
}

impl LayerNorm {
    /// Makes `name.weight` and `name.bias`, with the shape of the trailing axes that it normalises.
    #[track_caller]
    pub fn new(g: &mut GraphBuilder, name: &str, shape: &[usize]) -> Result<Self> {
        g.require(!shape.is_empty(), "a layer norm needs at least one axis")?;
        let weight = parameter(g, name, "weight", shape, Init::Constant(1.0))?;
        let bias = parameter(g, name, "bias", shape, Init::Constant(0.0))?;
        Ok(Self { weight, bias, epsilon: EPSILON })
    }

    /// What is added to the variance. The default is 1e-5.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// Normalises the trailing axes of `x`, and keeps its shape.
    #[track_caller]
    pub fn forward(&self, g: &mut GraphBuilder, x: Value) -> Result<Value> {
        check_epsilon(g, self.epsilon)?;
        let (mut leading, own) = (g.shape(x)?, g.shape(self.weight)?);
        leading.truncate(leading.len().saturating_sub(own.len()));
        let x = checks::with_exact_shape(
            g,
            x,
            &[&leading[..], &own].concat(),
            "the layer norm's input",
        )?;
        g.expr(x.standardize(-(own.len() as isize), self.epsilon) * self.weight + self.bias)
    }
}
