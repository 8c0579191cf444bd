//! Optimizers. Each variable's whole update is one kernel that writes in place.

use super::{Init, parameter};
use crate::error::{Result, ensure};
use crate::graph::{Expr, GraphBuilder, RESERVED, Updates, Value, is_under};
use crate::tensor::{DType, Tensor, fixed_extents};

/// How a loss is minimised. Each method computes what its namesake in `torch.optim` does, with the
/// same defaults. The learning rate is an input of the entry, so a schedule compiles nothing.
#[derive(Clone, Debug)]
#[must_use]
pub struct Optimizer {
    method: Method,
    name: String,
    only: Vec<String>,
    /// Of the gradient's average, which SGD and RMSprop call momentum, and of its square's.
    decays: [f64; 2],
    epsilon: f64,
    weight_decay: f64,
    largest_norm: Option<f64>,
    largest_value: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Method {
    Sgd,
    RmsProp,
    Adam,
    AdamW,
}

/// The two parts of a step over several batches. See [`Optimizer::accumulate`].
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Accumulation {
    /// Adds a batch's gradients to the sums, and moves the batch norms' statistics. It is refused
    /// if the loss or a gradient is not finite, and then the batches before it still count.
    pub add: Updates,
    /// Clips the mean over those batches, steps along it, and clears the sums. It reads only the
    /// rate, and is refused if no batch was added.
    pub step: Updates,
}

struct Trained {
    name: String,
    variable: Value,
    gradient: Value,
}

/// What all variables' updates have in common.
struct Shared {
    rate: Value,
    /// By which the gradients are multiplied.
    factor: Option<Value>,
    /// Adam's corrections for its averages starting at 0, as factors.
    corrections: Option<[Value; 2]>,
    /// Whether the gradients are sums, which start again from 0.
    clears: bool,
}

impl Optimizer {
    fn new(method: Method, decays: [f64; 2], weight_decay: f64) -> Self {
        let (name, only) = ("optimizer".into(), Vec::new());
        Self {
            method,
            name,
            only,
            decays,
            epsilon: 1e-8,
            weight_decay,
            largest_norm: None,
            largest_value: None,
        }
    }

    /// Stochastic gradient descent, with no momentum.
    pub fn sgd() -> Self {
        Self::new(Method::Sgd, [0.0, 0.0], 0.0)
    }

    /// RMSprop, with no momentum and squares that decay by 0.99.
    pub fn rmsprop() -> Self {
        Self::new(Method::RmsProp, [0.0, 0.99], 0.0)
    }

    /// Adam, with a momentum of 0.9 and squares that decay by 0.999.
    pub fn adam() -> Self {
        Self::new(Method::Adam, [0.9, 0.999], 0.0)
    }

    /// Adam with a weight decay of 0.01 that bypasses the averages.
    pub fn adamw() -> Self {
        Self::new(Method::AdamW, [0.9, 0.999], 0.01)
    }

    /// The momentum, which is Adam's first beta.
    pub fn momentum(mut self, momentum: f64) -> Self {
        self.decays[0] = momentum;
        self
    }

    /// How the average of the squares decays: Adam's second beta, and RMSprop's alpha.
    pub fn square_decay(mut self, decay: f64) -> Self {
        self.decays[1] = decay;
        self
    }

    /// What is added to the root of the squares. The default is 1e-8.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// The weight decay.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Scales the gradients down together to at most this norm, as `clip_grad_norm_` does.
    pub fn clip_norm(self, largest: f64) -> Self {
        Self { largest_norm: Some(largest), ..self }
    }

    /// Then clamps each element of the gradients, as `clip_grad_value_` does.
    pub fn clip_value(self, largest: f64) -> Self {
        Self { largest_value: Some(largest), ..self }
    }

    /// Trains just the variables under this name and any others given so.
    pub fn only(mut self, name: &str) -> Self {
        self.only.push(name.into());
        self
    }

    /// Names its state `steadygraph.{name}.*` in checkpoints. A graph's second optimizer needs a
    /// name other than the default, `optimizer`.
    pub fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// One step on each variable that the loss depends on and that is not frozen. A step is refused
    /// if the rate is negative, or if it, the loss, a gradient or their norm is not finite.
    #[track_caller]
    pub fn minimize(&self, g: &mut GraphBuilder, loss: Value, rate: Value) -> Result<Updates> {
        self.check()?;
        let (rate, rate_guards) = checked_rate(g, rate)?;
        let trained = self.gradients(g, loss)?;
        let guards = rate_guards.and(guards(g, loss, &trained)?);
        Ok(guards.and(self.step(g, &trained, rate, None)?))
    }

    /// As [`minimize`](Self::minimize) in two parts, for two entries, so that a step can follow the
    /// mean gradient of more samples than fit the memory at once. It keeps one more tensor for each
    /// variable.
    ///
    /// ```
    /// # use steadygraph::{DType, GraphBuilder, nn, shape};
    /// # let mut g = GraphBuilder::new();
    /// # let x = g.input("x", DType::F32, shape!["batch", 4])?;
    /// # let labels = g.input("labels", DType::I64, shape!["batch"])?;
    /// # let rate = g.input("rate", DType::F32, shape![])?;
    /// # let logits = nn::Linear::new(&mut g, "head", 4, 3)?.forward(&mut g, x)?;
    /// let loss = nn::cross_entropy(&mut g, logits, labels)?;
    /// let parts = nn::Optimizer::adam().accumulate(&mut g, loss, rate)?;
    /// g.training_entry("add", &[x, labels], &[("loss", loss)], parts.add)?;
    /// g.training_entry("step", &[rate], &[], parts.step)?;
    /// # Ok::<(), steadygraph::Error>(())
    /// ```
    #[track_caller]
    pub fn accumulate(
        &self,
        g: &mut GraphBuilder,
        loss: Value,
        rate: Value,
    ) -> Result<Accumulation> {
        self.check()?;
        let mut trained = self.gradients(g, loss)?;
        let batches = self.counter(g, "batches")?;
        let mut add = guards(g, loss, &trained)?.and(g.count_up(batches)?.1);
        for one in &mut trained {
            let sum = self.state(g, one, "grad")?;
            let next = g.add(sum, one.gradient)?;
            add = add.and(g.assign(sum, next)?);
            one.gradient = sum;
        }

        let (rate, rate_guards) = checked_rate(g, rate)?;
        let (none, share) = (g.expr(0)?, g.expr(1.0 / batches.cast(DType::F32))?);
        let step = rate_guards
            .and(g.require_finite(share, "no batch was added since the last step: their mean")?)
            .and(g.assign(batches, none)?)
            .and(self.step(g, &trained, rate, Some(share))?);
        Ok(Accumulation { add, step })
    }

    /// With a `share`, the gradients are variables that hold sums, and it takes them to means.
    #[track_caller]
    fn step(
        &self,
        g: &mut GraphBuilder,
        trained: &[Trained],
        rate: Value,
        share: Option<Value>,
    ) -> Result<Updates> {
        let mut updates = Updates::default().counted_as_step();
        let mut shared = Shared { rate, factor: share, corrections: None, clears: share.is_some() };
        if let Some(largest) = self.largest_norm {
            let squares = trained.iter().map(|trained| trained.gradient.square().sum_all());
            let norm = g.expr(squares.fold(Expr::from(0.0), |total, sum| total + sum).sqrt())?;
            let norm = share.map_or(Ok(norm), |share| g.mul(norm, share))?;
            // An infinite norm would scale every gradient to 0.
            updates = updates.and(g.require_finite(norm, "the norm of the gradients")?);
            let factor = g.expr((largest as f32 / (norm + 1e-6)).minimum(1.0))?;
            shared.factor = Some(share.map_or(Ok(factor), |share| g.mul(factor, share))?);
        }
        if matches!(self.method, Method::Adam | Method::AdamW) {
            let steps = self.counter(g, "step")?;
            let (steps, counted) = g.count_up(steps)?;
            let corrections =
                [correction(g, self.decays[0], steps)?, correction(g, self.decays[1], steps)?];
            (shared.corrections, updates) =
                (Some([corrections[0], g.sqrt(corrections[1])?]), updates.and(counted));
        }
        for one in trained {
            updates = updates.and(self.update(g, one, &shared)?);
        }
        Ok(updates)
    }

    #[track_caller]
    fn counter(&self, g: &mut GraphBuilder, part: &str) -> Result<Value> {
        g.variable(&format!("{RESERVED}{}.{part}", self.name), Tensor::new(&[0i64], &[])?)
    }

    /// Zeros in the shape of a variable.
    #[track_caller]
    fn state(&self, g: &mut GraphBuilder, of: &Trained, part: &str) -> Result<Value> {
        let shape = fixed_extents(&g.shape(of.variable)?).unwrap_or_default();
        parameter(g, &format!("{RESERVED}{}.{}", self.name, of.name), part, &shape, Init::All(0.0))
    }

    fn check(&self) -> Result<()> {
        let decays_fit = self.decays.iter().all(|decay| (0.0..1.0).contains(decay));
        ensure!(
            decays_fit,
            InvalidArgument,
            "a momentum or decay is at least 0 and below 1, not {:?}",
            self.decays
        );
        let sizes = [self.epsilon, self.weight_decay]
            .into_iter()
            .chain(self.largest_norm)
            .chain(self.largest_value);
        let sizes_fit =
            { sizes }.all(|size| size >= 0.0 && size.is_finite()) && self.epsilon as f32 > 0.0;
        ensure!(
            sizes_fit,
            InvalidArgument,
            "epsilon must be above 0, weight decay and clipping not below, and all finite"
        );
        Ok(())
    }

    #[track_caller]
    fn gradients(&self, g: &mut GraphBuilder, loss: Value) -> Result<Vec<Trained>> {
        let mut variables = g.variables();
        for name in &self.only {
            let exists = variables.iter().any(|variable| is_under(name, &variable.0));
            ensure!(exists, InvalidArgument, "there is no variable under `{name}`");
        }
        let statistics = g.running_statistics();
        variables.retain(|(name, variable)| {
            let is_chosen =
                self.only.is_empty() || self.only.iter().any(|only| is_under(only, name));
            is_chosen
                && !g.naming.untrained.contains(name)
                && !name.starts_with(RESERVED)
                && !statistics.contains(&variable.node)
        });
        let gradients =
            g.gradients(loss, &variables.iter().map(|variable| variable.1).collect::<Vec<_>>())?;
        let trained =
            variables.into_iter().zip(gradients).filter_map(|((name, variable), gradient)| {
                Some(Trained { name, variable, gradient: gradient? })
            });
        let trained: Vec<_> = trained.collect();
        if trained.is_empty() {
            return Err(g.invalid(
                "the loss depends on no variable that may be trained: each is frozen, as by \
                 `requires_grad=False`, or behind a stopped gradient, as under `no_grad`",
            ));
        }
        Ok(trained)
    }

    #[track_caller]
    fn update(&self, g: &mut GraphBuilder, trained: &Trained, shared: &Shared) -> Result<Updates> {
        let [momentum, square_decay] = self.decays;
        let Trained { variable, gradient, .. } = *trained;
        let (mut weight, mut writes) = (variable, Vec::new());
        // Makes a state, and gives its next value: `decay * state + share * term`.
        let mut average = |g: &mut GraphBuilder,
                           part: &str,
                           decay: f64,
                           term: Value,
                           share: f64|
         -> Result<Value> {
            let state = self.state(g, trained, part)?;
            let next = g.expr(without_subnormals(state * decay + term * share))?;
            writes.push((state, next));
            Ok(next)
        };

        let mut step = shared.factor.map_or(Ok(gradient), |factor| g.mul(gradient, factor))?;
        if let Some(largest) = self.largest_value {
            step = g.clamp(step, -largest, largest)?;
        }
        if self.weight_decay > 0.0 && self.method == Method::AdamW {
            weight = g.expr(weight * (shared.rate * -self.weight_decay + 1.0))?;
        } else if self.weight_decay > 0.0 {
            step = g.expr(step + weight * self.weight_decay)?;
        }

        let mut rate = shared.rate;
        if self.method != Method::Sgd {
            let (square, part) = (
                g.mul(step, step)?,
                if self.method == Method::RmsProp { "square_avg" } else { "exp_avg_sq" },
            );
            let squares = average(g, part, square_decay, square, 1.0 - square_decay)?;
            let mut root = g.sqrt(squares)?;
            if let Some([first, second]) = shared.corrections {
                step = average(g, "exp_avg", momentum, step, 1.0 - momentum)?;
                (rate, root) = (g.mul(rate, first)?, g.mul(root, second)?);
            }
            step = g.expr(step / (root + self.epsilon))?;
        }
        if momentum > 0.0 && shared.corrections.is_none() {
            step = average(g, "momentum_buffer", momentum, step, 1.0)?;
        }
        writes.push((variable, g.expr(weight - step * rate)?));
        if shared.clears {
            // In the kernel that reads the sum, or else it would have to be copied first.
            writes.push((gradient, g.scalar_like(gradient, 0.0)?));
        }
        g.assign_together(&writes)
    }
}

/// The rate with no axes, and the guards on it.
#[track_caller]
fn checked_rate(g: &mut GraphBuilder, rate: Value) -> Result<(Value, Updates)> {
    let rate = g.reshape(rate, &[])?;
    let finite = g.require_finite(rate, "the learning rate")?;
    let root = g.sqrt(rate)?;
    Ok((rate, finite.and(g.require_finite(root, "the learning rate is negative: its root")?)))
}

/// On the gradients and the loss.
#[track_caller]
fn guards(g: &mut GraphBuilder, loss: Value, trained: &[Trained]) -> Result<Updates> {
    let mut guards = Updates::default();
    for Trained { name, gradient, .. } in trained {
        guards = guards.and(g.require_finite(*gradient, &format!("the gradient of `{name}`"))?);
    }
    // Nothing squares the loss, so it is scaled until any finite one passes.
    let scaled = g.expr(loss * 1e-20)?;
    Ok(guards.and(g.require_finite(scaled, "the loss")?))
}

/// The average for a unit that has died decays for ever, and would get stuck among the subnormal
/// floats, on which arithmetic is many times slower. Adding and taking away a tiny number ends it
/// at 0, and changes nothing above 1e-22.
#[track_caller]
fn without_subnormals(x: Expr) -> Expr {
    x + 1e-30 - 1e-30
}

/// `1 / (1 - decay^steps)`
fn correction(g: &mut GraphBuilder, decay: f64, steps: Value) -> Result<Value> {
    // As `(1 + 1 / tanh(-steps ln(decay) / 2)) / 2`, which does not cancel for a decay near 1.
    g.expr(0.5 / (steps.cast(DType::F32) * (-decay.ln() / 2.0)).tanh() + 0.5)
}
