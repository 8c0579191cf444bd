//! Convolution and pooling: ops that slide a window over the axes after batch and channels.

use super::{GraphBuilder, Op, ReduceOp, Value};
use crate::error::Result;
use crate::tensor::{Dim, element_count};

/// The stride, padding, dilation and groups of a convolution or pool. Each list has an entry per
/// spatial axis, or one for all of them.
///
/// ```
/// let halving = steadygraph::Window::new().stride(&[2]).padding(&[1]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Window {
    stride: Option<Vec<usize>>,
    padding: Vec<usize>,
    dilation: Vec<usize>,
    pub(crate) groups: usize,
}

impl Default for Window {
    fn default() -> Self {
        Self { stride: None, padding: vec![0], dilation: vec![1], groups: 1 }
    }
}

impl Window {
    /// Starts with PyTorch's defaults: no padding, no dilation, and one group. The stride is 1 for
    /// a convolution, and the kernel's size for a pool.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance from one window to the next.
    pub fn stride(self, stride: &[usize]) -> Self {
        Self { stride: Some(stride.into()), ..self }
    }

    /// How far windows reach past each end.
    pub fn padding(self, padding: &[usize]) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// The distance between the elements of a window.
    pub fn dilation(self, dilation: &[usize]) -> Self {
        Self { dilation: dilation.into(), ..self }
    }

    /// Into how many groups a convolution divides its channels.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WindowAxis {
    pub(crate) step: usize,
    pub(crate) dilation: usize,
    /// The padding before the axis, and after it.
    pub(crate) padding: [Dim; 2],
}

impl WindowAxis {
    /// Gives the dilated kernel's length, from its first element to its last.
    pub(crate) fn span(&self, kernel: &Dim) -> Dim {
        (kernel - 1) * self.dilation + 1
    }

    pub(crate) fn padded(&self, length: &Dim) -> Dim {
        length + &self.padding[0] + &self.padding[1]
    }

    /// Gives the number of windows that fit, which is the output's length.
    pub(crate) fn count(&self, length: &Dim, kernel: &Dim) -> Dim {
        (self.padded(length) - self.span(kernel)).floor_div(self.step) + 1
    }
}

impl GraphBuilder {
    /// A convolution as in PyTorch, over one to three axes: `x` is `[batch, in, ..]` and `weight`
    /// is `[out, in / groups, ..]`.
    #[track_caller]
    pub fn conv(
        &mut self,
        x: Value,
        weight: Value,
        bias: Option<Value>,
        window: &Window,
    ) -> Result<Value> {
        let strides = self.strides(x, window, &[1])?;
        let sums = self.apply(Op::Conv { strides, groups: window.groups }, &[x, weight])?;
        self.add_to_channels(sums, bias)
    }

    /// The largest element of each window of `[batch, channels, ..]`.
    #[track_caller]
    pub fn max_pool(&mut self, x: Value, kernel: &[usize], window: &Window) -> Result<Value> {
        self.pool(ReduceOp::Max, x, kernel, window)
    }

    /// The mean of each window of `[batch, channels, ..]`. Padding counts as zeros.
    #[track_caller]
    pub fn average_pool(&mut self, x: Value, kernel: &[usize], window: &Window) -> Result<Value> {
        let sums = self.pool(ReduceOp::Sum, x, kernel, window)?;
        let lengths = self.per_axis(x, kernel)?.into_iter().map(|length| length as f64);
        self.expr(sums / lengths.product::<f64>())
    }

    #[track_caller]
    fn pool(&mut self, op: ReduceOp, x: Value, kernel: &[usize], window: &Window) -> Result<Value> {
        let strides = self.strides(x, window, kernel)?;
        let kernel = self.per_axis(x, kernel)?.into_iter().map(Dim::from).collect();
        self.apply(Op::Pool { op, kernel, strides }, &[x])
    }

    /// Reshapes one value per channel so that it broadcasts against `like`.
    #[track_caller]
    pub(crate) fn per_channel(&mut self, values: Value, like: Value) -> Result<Value> {
        let mut shape = vec![Dim::ONE; self.rank(like)?.max(2) - 1];
        shape[0] = element_count(&self.shape(values)?);
        self.reshape(values, &shape)
    }

    #[track_caller]
    pub(crate) fn add_to_channels(&mut self, x: Value, bias: Option<Value>) -> Result<Value> {
        let Some(bias) = bias else { return Ok(x) };
        let bias = self.per_channel(bias, x)?;
        self.add(x, bias)
    }

    #[track_caller]
    fn strides(
        &self,
        x: Value,
        window: &Window,
        default_stride: &[usize],
    ) -> Result<Vec<WindowAxis>> {
        let (steps, padding) = (
            self.per_axis(x, window.stride.as_deref().unwrap_or(default_stride))?,
            self.per_axis(x, &window.padding)?,
        );
        let axes = steps.into_iter().zip(padding).zip(self.per_axis(x, &window.dilation)?);
        let stride = |((step, padding), dilation): ((usize, usize), usize)| WindowAxis {
            step,
            dilation,
            padding: [padding.into(), padding.into()],
        };
        Ok(axes.map(stride).collect())
    }

    #[track_caller]
    fn per_axis(&self, x: Value, list: &[usize]) -> Result<Vec<usize>> {
        match (list, self.rank(x)?.saturating_sub(2)) {
            (&[all], axes) => Ok(vec![all; axes]),
            (_, axes) if list.len() == axes => Ok(list.into()),
            (_, axes) => Err(self.invalid(format_args!("{list:?} does not suit {axes} axes"))),
        }
    }
}
