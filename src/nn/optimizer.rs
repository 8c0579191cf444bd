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
    algorithm: Algorithm,
    name: String,
    only: Vec<String>,
    /// The decay of the gradient's moving average, which SGD and RMSprop call momentum, and that of
    /// its square's.
    decays: [f64; 2],
    epsilon: f64,
    weight_decay: f64,
    max_norm: Option<f64>,
    max_value: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Algorithm {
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

struct Parameter {
    name: String,
    variable: Value,
    gradient: Value,
}

/// What the updates of all variables in one step have in common.
struct StepFactors {
    rate: Value,
    /// The factor on the gradients, from clipping and from averaging over batches.
    gradient_scale: Option<Value>,
    /// Adam's bias corrections, as factors on the learning rate and on the denominator.
    corrections: Option<[Value; 2]>,
    /// Whether the gradients are accumulated sums, which the step sets back to 0.
    clears_gradients: bool,
}

impl Optimizer {
    fn new(algorithm: Algorithm, decays: [f64; 2], weight_decay: f64) -> Self {
        let (name, only) = ("optimizer".into(), Vec::new());
        Self {
            algorithm,
            name,
            only,
            decays,
            epsilon: 1e-8,
            weight_decay,
            max_norm: None,
            max_value: None,
        }
    }

    /// Stochastic gradient descent, with no momentum.
    pub fn sgd() -> Self {
        Self::new(Algorithm::Sgd, [0.0, 0.0], 0.0)
    }

    /// RMSprop, with no momentum and an alpha of 0.99.
    pub fn rmsprop() -> Self {
        Self::new(Algorithm::RmsProp, [0.0, 0.99], 0.0)
    }

    /// Adam, with the betas 0.9 and 0.999.
    pub fn adam() -> Self {
        Self::new(Algorithm::Adam, [0.9, 0.999], 0.0)
    }

    /// AdamW: Adam with a decoupled weight decay of 0.01.
    pub fn adamw() -> Self {
        Self::new(Algorithm::AdamW, [0.9, 0.999], 0.01)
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

    /// What is added to the denominator, the root of the average square. The default is 1e-8.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// The weight decay, which is decoupled for AdamW and added to the gradient for the others.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Scales the gradients down together to at most this norm, as `clip_grad_norm_` does.
    pub fn clip_norm(self, largest: f64) -> Self {
        Self { max_norm: Some(largest), ..self }
    }

    /// Then clamps each element of the gradients, as `clip_grad_value_` does.
    pub fn clip_value(self, largest: f64) -> Self {
        Self { max_value: Some(largest), ..self }
    }

    /// Trains just the variables under this name. Call it again to add more.
    pub fn only(mut self, name: &str) -> Self {
        self.only.push(name.into());
        self
    }

    /// Names its state `steadygraph.{name}.*` in checkpoints. A graph's second optimizer needs a
    /// name other than the default, `optimizer`.
    pub fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Makes the updates of one step, for each variable that the loss depends on and that is not
    /// frozen. A step is refused if the learning rate is negative, or if it, the loss, a gradient
    /// or their norm is not finite.
    #[track_caller]
    pub fn minimize(&self, g: &mut GraphBuilder, loss: Value, rate: Value) -> Result<Updates> {
        self.check()?;
        let (rate, rate_checks) = checked_rate(g, rate)?;
        let trained = self.gradients(g, loss)?;
        let finite_checks = rate_checks.and(finite_checks(g, loss, &trained)?);
        Ok(finite_checks.and(self.step(g, &trained, rate, None)?))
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
        let mut add = finite_checks(g, loss, &trained)?.and(g.increment(batches)?.1);
        for one in &mut trained {
            let sum = self.state(g, one, "grad")?;
            let next = g.add(sum, one.gradient)?;
            add = add.and(g.assign(sum, next)?);
            one.gradient = sum;
        }

        let (rate, rate_checks) = checked_rate(g, rate)?;
        let (none, averaging) = (g.expr(0)?, g.expr(1.0 / batches.cast(DType::F32))?);
        let step = rate_checks
            .and(g.require_finite(averaging, "no batch was added since the last step: their mean")?)
            .and(g.assign(batches, none)?)
            .and(self.step(g, &trained, rate, Some(averaging))?);
        Ok(Accumulation { add, step })
    }

    /// If `averaging` is given, the gradients are variables that hold sums, and that factor turns
    /// them into means.
    #[track_caller]
    fn step(
        &self,
        g: &mut GraphBuilder,
        trained: &[Parameter],
        rate: Value,
        averaging: Option<Value>,
    ) -> Result<Updates> {
        let mut updates = Updates::default().counted_as_step();
        let (mut gradient_scale, mut corrections) = (averaging, None);
        if let Some(max_norm) = self.max_norm {
            let averaged = |x: Expr| if let Some(factor) = averaging { x * factor } else { x };
            let squares = trained.iter().map(|trained| trained.gradient.square().sum_all());
            let total = squares.fold(Expr::from(0.0), |total, sum| total + sum);
            let norm = g.expr(averaged(total.sqrt()))?;
            // An infinite norm would scale every gradient to 0.
            updates = updates.and(g.require_finite(norm, "the norm of the gradients")?);
            let clipping = (max_norm as f32 / (norm + 1e-6)).minimum(1.0);
            gradient_scale = Some(g.expr(averaged(clipping))?);
        }
        if matches!(self.algorithm, Algorithm::Adam | Algorithm::AdamW) {
            let steps = self.counter(g, "step")?;
            let (steps, counted) = g.increment(steps)?;
            let [first, second] = self.decays.map(|decay| bias_correction(decay, steps));
            corrections = Some([g.expr(first)?, g.expr(second.sqrt())?]);
            updates = updates.and(counted);
        }
        let clears_gradients = averaging.is_some();
        let factors = StepFactors { rate, gradient_scale, corrections, clears_gradients };
        for one in trained {
            updates = updates.and(self.update(g, one, &factors)?);
        }
        Ok(updates)
    }

    #[track_caller]
    fn counter(&self, g: &mut GraphBuilder, part: &str) -> Result<Value> {
        g.variable(&format!("{RESERVED}{}.{part}", self.name), Tensor::new(&[0i64], &[])?)
    }

    /// Makes a variable of zeros for the optimizer's state, in the shape of a trained one.
    #[track_caller]
    fn state(&self, g: &mut GraphBuilder, of: &Parameter, part: &str) -> Result<Value> {
        let shape = fixed_extents(&g.shape(of.variable)?).unwrap_or_default();
        let prefix = format!("{RESERVED}{}.{}", self.name, of.name);
        parameter(g, &prefix, part, &shape, Init::Constant(0.0))
    }

    fn check(&self) -> Result<()> {
        let decays_fit = self.decays.iter().all(|decay| (0.0..1.0).contains(decay));
        ensure!(
            decays_fit,
            InvalidArgument,
            "a momentum or decay is at least 0 and below 1, not {:?}",
            self.decays
        );
        let sizes = [Some(self.epsilon), Some(self.weight_decay), self.max_norm, self.max_value];
        let is_valid = |size: &f64| *size >= 0.0 && size.is_finite();
        let sizes_fit = sizes.iter().flatten().all(is_valid) && self.epsilon as f32 > 0.0;
        ensure!(
            sizes_fit,
            InvalidArgument,
            "epsilon must be above 0, weight decay and clipping not below, and all finite"
        );
        Ok(())
    }

    #[track_caller]
    fn gradients(&self, g: &mut GraphBuilder, loss: Value) -> Result<Vec<Parameter>> {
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
                Some(Parameter { name, variable, gradient: gradient? })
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
    fn update(
        &self,
        g: &mut GraphBuilder,
        trained: &Parameter,
        factors: &StepFactors,
    ) -> Result<Updates> {
        let [momentum, square_decay] = self.decays;
        let Parameter { variable, gradient, .. } = *trained;
        let (mut weight, mut writes) = (variable, Vec::new());
        // This makes a moving average, and gives its next value: `decay * state + gain * term`.
        let mut average = |g: &mut GraphBuilder, part, decay: f64, term: Value, gain: f64| {
            let state = self.state(g, trained, part)?;
            let next = g.expr(without_subnormals(state * decay + term * gain))?;
            writes.push((state, next));
            Result::<_>::Ok(next)
        };

        let mut step = factors.gradient_scale.map_or(Ok(gradient), |x| g.mul(gradient, x))?;
        if let Some(largest) = self.max_value {
            step = g.clamp(step, -largest, largest)?;
        }
        if self.weight_decay > 0.0 && self.algorithm == Algorithm::AdamW {
            weight = g.expr(weight * (factors.rate * -self.weight_decay + 1.0))?;
        } else if self.weight_decay > 0.0 {
            step = g.expr(step + weight * self.weight_decay)?;
        }

        let mut rate = factors.rate;
        if self.algorithm != Algorithm::Sgd {
            let part =
                if self.algorithm == Algorithm::RmsProp { "square_avg" } else { "exp_avg_sq" };
            let square = g.square(step)?;
            let squares = average(g, part, square_decay, square, 1.0 - square_decay)?;
            let mut denominator = g.sqrt(squares)?;
            if let Some([first, second]) = factors.corrections {
                step = average(g, "exp_avg", momentum, step, 1.0 - momentum)?;
                (rate, denominator) = (g.mul(rate, first)?, g.mul(denominator, second)?);
            }
            step = g.expr(step / (denominator + self.epsilon))?;
        }
        if momentum > 0.0 && factors.corrections.is_none() {
            step = average(g, "momentum_buffer", momentum, step, 1.0)?;
        }
        writes.push((variable, g.expr(weight - step * rate)?));
        if factors.clears_gradients {
            // Clearing the sum in the kernel that reads it saves a copy.
            writes.push((gradient, g.scalar_like(gradient, 0.0)?));
        }
        g.assign_together(&writes)
    }
}

/// Gives the learning rate with no axes, and the checks that it is finite and not negative.
#[track_caller]
fn checked_rate(g: &mut GraphBuilder, rate: Value) -> Result<(Value, Updates)> {
    let rate = g.reshape(rate, &[])?;
    let finite = g.require_finite(rate, "the learning rate")?;
    let root = g.sqrt(rate)?;
    Ok((rate, finite.and(g.require_finite(root, "the learning rate is negative: its root")?)))
}

#[track_caller]
fn finite_checks(g: &mut GraphBuilder, loss: Value, trained: &[Parameter]) -> Result<Updates> {
    let mut checks = Updates::default();
    for Parameter { name, gradient, .. } in trained {
        checks = checks.and(g.require_finite(*gradient, &format!("the gradient of `{name}`"))?);
    }
    // The check also covers squares, but nothing squares the loss. So it is scaled down until any
    // finite one passes.
    let scaled = g.expr(loss * 1e-20)?;
    Ok(checks.and(g.require_finite(scaled, "the loss")?))
}

/// The average for a unit that has died decays for ever, and would get stuck among the subnormal
/// floats, on which arithmetic is many times slower. Adding and taking away a tiny number ends it
/// at 0, and changes nothing above 1e-22.
#[track_caller]
fn without_subnormals(x: Expr) -> Expr {
    x + 1e-30 - 1e-30
}

/// Gives Adam's bias correction, `1 / (1 - decay^steps)`.
fn bias_correction(decay: f64, steps: Value) -> Expr {
    // This is `(1 + 1 / tanh(-steps ln(decay) / 2)) / 2`, which does not cancel for a decay near 1.
    0.5 / (steps.cast(DType::F32) * (-decay.ln() / 2.0)).tanh() + 0.5
}
