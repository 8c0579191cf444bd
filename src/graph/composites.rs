//! Composites: ops that are written in primitives. That is their definition even where a back end
//! has one fused kernel for them.

use super::{Composite, FloatBits, GraphBuilder, NodeId, Op, ReduceOp, UnaryOp, Value};
use crate::error::Result;
use crate::tensor::{DType, Dim, element_count};
use std::collections::HashSet;
use std::f64::consts::FRAC_2_PI;

impl GraphBuilder {
    /// `x` times the transpose of `weight`, plus `bias`. The weight is `[out, in]`, as in PyTorch.
    #[track_caller]
    pub fn linear(&mut self, x: Value, weight: Value, bias: Option<Value>) -> Result<Value> {
        let product = x.matmul(weight.transpose(&[1, 0]));
        self.expr(if let Some(bias) = bias { product + bias } else { product })
    }

    /// `exp(x)`, scaled to sum to 1 along the axis.
    #[track_caller]
    pub fn softmax(&mut self, x: Value, axis: isize) -> Result<Value> {
        let last = self.axis_to_end(x, axis)?;
        let (_, exponentials) = self.stable_exponentials(last)?;
        let sum = self.reduce(ReduceOp::Sum, exponentials, &[-1], true)?;
        let definition = self.div(exponentials, sum)?;
        self.mark_composite(Composite::Softmax, definition, last, axis)
    }

    /// The logarithm of [`softmax`](Self::softmax), accurate for probabilities near 0 and near 1.
    #[track_caller]
    pub fn log_softmax(&mut self, x: Value, axis: isize) -> Result<Value> {
        let last = self.axis_to_end(x, axis)?;
        let (shifted, exponentials) = self.stable_exponentials(last)?;
        // The largest term is 1. It is summed apart from the rest, which would be rounded away
        // beside it.
        let ones = self.floor(exponentials)?;
        let rest = self.sub(exponentials, ones)?;
        let rest = self.reduce(ReduceOp::Sum, rest, &[-1], true)?;
        let ones = self.reduce(ReduceOp::Sum, ones, &[-1], true)?;
        let definition = self.expr(shifted - (rest + (ones - 1.0)).log1p())?;
        self.mark_composite(Composite::LogSoftmax, definition, last, axis)
    }

    /// Shifts and scales `x` to mean 0 and variance 1 over `axis` and all later axes. Multiply
    /// and add to get a layer norm's weight and bias.
    #[track_caller]
    pub fn standardize(&mut self, x: Value, axis: isize, epsilon: f32) -> Result<Value> {
        let shape = self.shape(x)?;
        let axis = self.axis(axis, shape.len())?;
        let x = self.reshape(x, &[&shape[..axis], &[element_count(&shape[axis..])]].concat())?;
        let mean = self.reduce_mean(x, &[-1], true)?;
        let centred = self.sub(x, mean)?;
        let std_dev = self.root_mean_square(centred, &[-1], epsilon)?;
        let definition = self.div(centred, std_dev)?;
        let kind = Composite::Normalize { epsilon: FloatBits::new(epsilon) };
        let normalized = self.mark_composite(kind, definition, x, -1)?;
        self.reshape(normalized, &shape)
    }

    /// An RMS norm over the last axis, without its weight.
    #[track_caller]
    pub(crate) fn rms_normalize(&mut self, x: Value, epsilon: f32) -> Result<Value> {
        let root = self.root_mean_square(x, &[-1], epsilon)?;
        let definition = self.div(x, root)?;
        let kind = Composite::RmsNormalize { epsilon: FloatBits::new(epsilon) };
        self.mark_composite(kind, definition, x, -1)
    }

    #[track_caller]
    pub(crate) fn root_mean_square(
        &mut self,
        x: Value,
        axes: &[isize],
        epsilon: f32,
    ) -> Result<Value> {
        let squares = self.square(x)?;
        let mean = self.reduce_mean(squares, axes, true)?;
        self.expr((mean + epsilon).sqrt())
    }

    /// Batch norm with given statistics, all per channel of `[batch, channels, ..]`. Where they are
    /// variables, each restore turns them into one scale and shift for the convolution before it.
    #[track_caller]
    pub fn batch_norm(
        &mut self,
        x: Value,
        [weight, bias]: [Value; 2],
        [mean, variance]: [Value; 2],
        epsilon: f32,
    ) -> Result<Value> {
        self.batch_norm_with_momentum([x, weight, bias, mean, variance], epsilon, 0.1)
    }

    /// `momentum` is a batch's weight in the running statistics, in case the graph is trained
    /// later.
    #[track_caller]
    pub(crate) fn batch_norm_with_momentum(
        &mut self,
        operands: [Value; 5],
        epsilon: f32,
        momentum: f32,
    ) -> Result<Value> {
        let [x, weight, bias, mean, variance] = operands;
        let scale = self.expr(weight / (variance + epsilon).sqrt())?;
        let (shift, scale) = (self.expr(bias - mean * scale)?, self.per_channel(scale, x)?);
        let scaled = self.mul(x, scale)?;
        let definition = self.add_to_channels(scaled, Some(shift))?;
        let op =
            Op::BatchNorm { epsilon: FloatBits::new(epsilon), momentum: FloatBits::new(momentum) };
        self.apply(op, &[&[definition], &operands[..]].concat())
    }

    /// Batch norm with the batch's own statistics. An entry that trains through it also moves the
    /// running ones towards those.
    #[track_caller]
    pub(crate) fn batch_norm_in_training(
        &mut self,
        operands: [Value; 5],
        epsilon: f32,
        momentum: f32,
    ) -> Result<Value> {
        let [x, weight, bias, running_mean, running_variance] = operands;
        let mut shape = self.shape(x)?;
        let channels = shape.remove(self.axis(1, shape.len())?);
        let axes: Vec<isize> = (0..=shape.len() as isize).filter(|&axis| axis != 1).collect();
        let count = element_count(&shape);
        let mean = self.reduce_mean(x, &axes, true)?;
        let centred = self.sub(x, mean)?;
        let squares = self.mul(centred, centred)?;
        let variance = self.reduce_mean(squares, &axes, true)?;
        let std_dev = self.expr((variance + epsilon).sqrt())?;
        let (weight, bias) = (self.per_channel(weight, x)?, self.per_channel(bias, x)?);
        let definition = self.expr(centred * (weight / std_dev) + bias)?;
        let y =
            self.apply(Op::BatchNormInTraining, &[definition, x, weight, bias, mean, std_dev])?;

        // The running variance is the unbiased one, as in PyTorch.
        let (count, count_minus_one) =
            (self.float_size(count.clone())?, self.float_size(count - 1)?);
        let unbiased = self.expr(variance * (count / count_minus_one))?;
        for (running, of_batch) in [(running_mean, mean), (running_variance, unbiased)] {
            let of_batch = self.reshape(of_batch, std::slice::from_ref(&channels))?;
            let (next, name) = (
                self.expr(running + (of_batch - running) * momentum)?,
                self.variable_name(running)?,
            );
            let guard = self.require_finite(of_batch, &format!("the batch's part of `{name}`"))?;
            let updates = self.assign(running, next)?.and(guard);
            self.implied_updates.push((y.node, updates));
        }
        let counter =
            self.variable_name(running_mean)?.replace("running_mean", "num_batches_tracked");
        let counter = self.variables_by_name.get(&counter[..]).copied();
        if let Some(counter) = counter.filter(|&counter| counter != running_mean) {
            let counted = self.increment(counter)?.1;
            self.implied_updates.push((y.node, counted));
        }
        Ok(y)
    }

    /// Finds the variables that batch norms read as running statistics, which no optimizer may
    /// change.
    pub(crate) fn running_statistics(&self) -> HashSet<NodeId> {
        let norms = self.nodes().iter().filter(|node| matches!(node.op, Op::BatchNorm { .. }));
        norms.flat_map(|norm| norm.operands[4..].iter().copied()).collect()
    }

    #[track_caller]
    pub(crate) fn float_size(&mut self, dim: Dim) -> Result<Value> {
        let size = self.size(dim)?;
        self.cast(size, DType::F32)
    }

    /// `softmax(queries keysᵀ / sqrt(width) + mask) values`, for `[.., count, width]`. It runs as
    /// one kernel that never holds all the scores.
    #[track_caller]
    pub fn attention(
        &mut self,
        queries: Value,
        keys: Value,
        values: Value,
        mask: Option<Value>,
    ) -> Result<Value> {
        let shape = self.shape(keys)?;
        let last = self.axis(-2, shape.len())? + 1;
        let (keys, width) = (self.move_axis(keys, last, last - 1)?, self.size(&shape[last])?);
        let scores = queries.matmul(keys) / width.cast(self.dtype(keys)?).sqrt();
        let scores = if let Some(mask) = mask { scores + mask } else { scores };
        self.expr(scores.softmax(-1).matmul(values))
    }

    #[track_caller]
    fn axis_to_end(&mut self, x: Value, axis: isize) -> Result<Value> {
        let rank = self.rank(x)?;
        self.move_axis(x, self.axis(axis, rank)?, rank)
    }

    /// Marks `definition` as a composite over the last axis of `x`, and moves that axis back to
    /// `axis`.
    #[track_caller]
    fn mark_composite(
        &mut self,
        kind: Composite,
        definition: Value,
        x: Value,
        axis: isize,
    ) -> Result<Value> {
        let (marked, rank) = (self.apply(Op::Composite(kind), &[definition, x])?, self.rank(x)?);
        self.move_axis(marked, rank - 1, self.axis(axis, rank)?)
    }

    /// `x` where it is positive, and `slope * x` elsewhere.
    #[track_caller]
    pub fn leaky_relu(&mut self, x: Value, slope: f32) -> Result<Value> {
        self.expr(x.less_equal(0).select(x * slope, x))
    }

    /// `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.
    #[track_caller]
    pub fn elu(&mut self, x: Value, alpha: f32) -> Result<Value> {
        // As one op, the usual ELU fits in the epilogue of a product.
        if alpha == 1.0 { self.unary(UnaryOp::Elu, x) } else { self.elu_with_exponent(x, x, alpha) }
    }

    /// `x` where it is positive, and `alpha * (exp(exponent) - 1)` elsewhere.
    #[track_caller]
    pub(crate) fn elu_with_exponent(
        &mut self,
        x: Value,
        exponent: Value,
        alpha: f32,
    ) -> Result<Value> {
        // An overflow in the branch that is not selected would still make the gradient NaN.
        let is_low = self.expr(x.less_equal(0))?;
        self.expr(is_low.select((is_low.select(exponent, 0).exp() - 1.0) * alpha, x))
    }

    /// `x * sigmoid(x)`
    #[track_caller]
    pub fn silu(&mut self, x: Value) -> Result<Value> {
        self.expr(x * x.sigmoid())
    }

    /// `log(1 + exp(x))`, without its overflow.
    #[track_caller]
    pub fn softplus(&mut self, x: Value) -> Result<Value> {
        let correction = self.expr((-x.abs()).exp().log1p())?;
        // Unlike `relu`, a maximum has the slope 1/2 at 0, as softplus has.
        self.expr(x.maximum(0.0) + correction)
    }

    /// The tanh approximation of [`gelu`](Self::gelu).
    #[track_caller]
    pub fn gelu_tanh(&mut self, x: Value) -> Result<Value> {
        let scale = 2.0 * FRAC_2_PI.sqrt();
        // `(1 + tanh(y)) / 2` is `sigmoid(2 y)`, which stays accurate where it is small.
        self.expr(x * (x * (x.square() * (0.044715 * scale) + scale)).sigmoid())
    }

    /// Gives `x` minus its maximum along the last axis, and the exponentials of that.
    #[track_caller]
    fn stable_exponentials(&mut self, x: Value) -> Result<(Value, Value)> {
        let largest = self.reduce(ReduceOp::Max, x, &[-1], true)?;
        let shifted = self.sub(x, largest)?;
        Ok((shifted, self.exp(shifted)?))
    }
}
