//! The distributions that policies draw their actions from.

use crate::error::Result;
use crate::graph::{Expr, GraphBuilder, Value};
use crate::tensor::Dim;
use std::f64::consts::TAU;
use std::fmt::Debug;

/// A distribution for each row of a batch, as in `torch.distributions`. The last axis of its
/// parameters is one action's, so a log-probability or an entropy has no such axis.
///
/// ```
/// use steadygraph::nn::{Categorical, Distribution};
/// # use steadygraph::{DType, GraphBuilder, shape};
/// # let mut g = GraphBuilder::new();
/// # let logits = g.input("logits", DType::F32, shape!["batch", 3])?;
/// let policy = Categorical::new(&mut g, logits)?;
/// let action = policy.sample(&mut g)?;
/// let log_prob = policy.log_prob(&mut g, action)?;
/// assert_eq!(g.shape(log_prob)?, shape!["batch"]);
/// # Ok::<(), steadygraph::Error>(())
/// ```
pub trait Distribution: Debug {
    /// Draws an action, anew in each run.
    fn sample(&self, g: &mut GraphBuilder) -> Result<Value>;

    /// The most probable action.
    fn mode(&self, g: &mut GraphBuilder) -> Result<Value>;

    /// The logarithm of an action's probability, or of its density.
    fn log_prob(&self, g: &mut GraphBuilder, action: Value) -> Result<Value>;

    /// The entropy, in nats.
    fn entropy(&self, g: &mut GraphBuilder) -> Result<Value>;
}

/// One choice among several. Its actions are `i64`.
#[derive(Clone, Copy, Debug)]
pub struct Categorical {
    logits: Value,
    log_probs: Value,
}

impl Categorical {
    /// Takes logits `[.., choices]`. One of minus infinity masks its choice.
    #[track_caller]
    pub fn new(g: &mut GraphBuilder, logits: Value) -> Result<Self> {
        Ok(Self { logits, log_probs: g.log_softmax(logits, -1)? })
    }
}

impl Distribution for Categorical {
    fn sample(&self, g: &mut GraphBuilder) -> Result<Value> {
        g.categorical(self.logits)
    }

    fn mode(&self, g: &mut GraphBuilder) -> Result<Value> {
        g.argmax(self.logits, -1)
    }

    fn log_prob(&self, g: &mut GraphBuilder, action: Value) -> Result<Value> {
        g.expr(self.log_probs.gather_elements(action.unsqueeze(-1), -1).squeeze(-1))
    }

    fn entropy(&self, g: &mut GraphBuilder) -> Result<Value> {
        // Without the floor, a masked choice would add 0 times infinity.
        g.expr(-(self.log_probs.exp() * self.log_probs.maximum(-1e9)).sum(&[-1]))
    }
}

/// Several independent choices. Its actions are `i64`, with an element for each.
#[derive(Clone, Debug)]
pub struct MultiCategorical {
    parts: Vec<Categorical>,
}

impl MultiCategorical {
    /// The last axis of `logits` has those of each choice in turn, as many as `sizes` says.
    #[track_caller]
    pub fn new(g: &mut GraphBuilder, logits: Value, sizes: &[usize]) -> Result<Self> {
        let total = sizes.iter().fold(0usize, |total, &size| total.saturating_add(size));
        let width = g.shape(logits)?.pop().unwrap_or(Dim::ZERO);
        let fits = width.as_usize() == Some(total) && !sizes.is_empty() && !sizes.contains(&0);
        g.require(fits, format_args!("{width} logits do not fit choices among {sizes:?}"))?;
        let (mut parts, mut start) = (Vec::new(), 0);
        for &size in sizes {
            let own = g.slice(logits, -1, start, size)?;
            parts.push(Categorical::new(g, own)?);
            start += size;
        }
        Ok(Self { parts })
    }

    /// Stacks a value of each choice along a new last axis.
    fn stack(
        &self,
        g: &mut GraphBuilder,
        of: impl Fn(&mut GraphBuilder, usize, &Categorical) -> Result<Value>,
    ) -> Result<Value> {
        let mut columns = Vec::new();
        for (index, part) in self.parts.iter().enumerate() {
            let value = of(g, index, part)?;
            columns.push(g.unsqueeze(value, -1)?);
        }
        g.concat(&columns, -1)
    }
}

impl Distribution for MultiCategorical {
    fn sample(&self, g: &mut GraphBuilder) -> Result<Value> {
        self.stack(g, |g, _, part| part.sample(g))
    }

    fn mode(&self, g: &mut GraphBuilder) -> Result<Value> {
        self.stack(g, |g, _, part| part.mode(g))
    }

    fn log_prob(&self, g: &mut GraphBuilder, action: Value) -> Result<Value> {
        let each = self.stack(g, |g, index, part| {
            let choice = g.slice(action, -1, index, 1)?;
            let choice = g.squeeze(choice, -1)?;
            part.log_prob(g, choice)
        })?;
        g.sum(each, &[-1])
    }

    fn entropy(&self, g: &mut GraphBuilder) -> Result<Value> {
        let each = self.stack(g, |g, _, part| part.entropy(g))?;
        g.sum(each, &[-1])
    }
}

/// Independent normal distributions along the last axis. A sample passes gradients on to the
/// parameters, as PyTorch's `rsample` does.
#[derive(Clone, Copy, Debug)]
pub struct Gaussian {
    mean: Value,
    log_std: Value,
}

impl Gaussian {
    /// `log_std`, the logarithm of the standard deviation, is broadcast to the shape of `mean`.
    #[track_caller]
    pub fn new(g: &mut GraphBuilder, mean: Value, log_std: Value) -> Result<Self> {
        Ok(Self { mean, log_std: g.broadcast(log_std, &g.shape(mean)?)? })
    }

    /// The action that lies `noise` standard deviations from the mean.
    fn at(&self, noise: Value) -> Expr {
        self.mean + self.log_std.exp() * noise
    }

    /// The log-density of each element of that action.
    fn log_densities(&self, noise: impl Into<Expr>) -> Expr {
        noise.into().square() * -0.5 - self.log_std - TAU.ln() / 2.0
    }
}

impl Distribution for Gaussian {
    fn sample(&self, g: &mut GraphBuilder) -> Result<Value> {
        let noise = g.normal(&g.shape(self.mean)?)?;
        g.expr(self.at(noise))
    }

    fn mode(&self, _: &mut GraphBuilder) -> Result<Value> {
        Ok(self.mean)
    }

    fn log_prob(&self, g: &mut GraphBuilder, action: Value) -> Result<Value> {
        g.expr(self.log_densities((action - self.mean) * (-self.log_std).exp()).sum(&[-1]))
    }

    fn entropy(&self, g: &mut GraphBuilder) -> Result<Value> {
        g.expr((self.log_std + (1.0 + TAU.ln()) / 2.0).sum(&[-1]))
    }
}

/// The `tanh` of a [`Gaussian`], whose actions lie between -1 and 1.
///
/// It is no [`Distribution`], since its entropy has no closed form, and an action near a bound does
/// not tell its density. So a sample comes with its log-probability.
#[derive(Clone, Copy, Debug)]
pub struct SquashedGaussian(Gaussian);

impl SquashedGaussian {
    /// The parameters are those of the Gaussian, before the `tanh`.
    #[track_caller]
    pub fn new(g: &mut GraphBuilder, mean: Value, log_std: Value) -> Result<Self> {
        Gaussian::new(g, mean, log_std).map(Self)
    }

    /// The action at the Gaussian's mean.
    pub fn mode(&self, g: &mut GraphBuilder) -> Result<Value> {
        g.tanh(self.0.mean)
    }

    /// Draws an action, and gives it with its log-probability. Both pass gradients on.
    pub fn sample(&self, g: &mut GraphBuilder) -> Result<[Value; 2]> {
        let noise = g.normal(&g.shape(self.0.mean)?)?;
        self.sample_with(g, noise)
    }

    /// As [`sample`](Self::sample), from the given draws of a standard normal distribution.
    pub fn sample_with(&self, g: &mut GraphBuilder, noise: Value) -> Result<[Value; 2]> {
        let action = g.expr(self.0.at(noise).tanh())?;
        // The small term keeps the logarithm finite where `tanh` has rounded to 1.
        let log_slope = (1.0 - action.square() + 1e-6).log();
        Ok([action, g.expr((self.0.log_densities(noise) - log_slope).sum(&[-1]))?])
    }
}
