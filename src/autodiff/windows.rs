//! Gradients of convolutions and pools. Those of a convolution are convolutions.

use super::zeros;
use crate::error::{Result, error};
use crate::graph::BinaryOp::Add;
use crate::graph::{GraphBuilder, Op, Value, WindowAxis};
use crate::tensor::{Dim, element_count, fixed_extents};

/// Gives how much of the padded input lies past the last window.
fn unreached(stride: &WindowAxis, length: &Dim, kernel: &Dim) -> Dim {
    stride.padded(length) - (stride.count(length, kernel) - 1) * stride.step - stride.span(kernel)
}

/// A convolution or pool of `x`, whose result has the gradient `dy`.
#[derive(Clone, Copy)]
pub(super) struct WindowRule<'a> {
    pub(super) x: Value,
    pub(super) strides: &'a [WindowAxis],
    pub(super) dy: Value,
}

impl WindowRule<'_> {
    pub(super) fn conv_input(
        self,
        g: &mut GraphBuilder,
        weight: Value,
        groups: usize,
    ) -> Result<Value> {
        let Self { x, strides, dy } = self;
        let (shape, kernel, mut strides) = (g.shape(x)?, g.shape(weight)?, strides.to_vec());
        for (axis, stride) in (2..).zip(&mut strides) {
            stride.padding[1] = &stride.padding[1] - unreached(stride, &shape[axis], &kernel[axis]);
        }
        g.conv_transpose(dy, weight, &strides, groups)
    }

    /// The weight's gradient is a convolution too: batch and channels change places, `dy` is the
    /// kernel, and strides and dilations swap.
    pub(super) fn conv_weight(
        self,
        g: &mut GraphBuilder,
        weight: Value,
        groups: usize,
    ) -> Result<Value> {
        let Self { x, strides, dy } = self;
        let (shape, kernel) = (g.shape(x)?, g.shape(weight)?);
        let is_unpadded = |stride: &WindowAxis| stride.padding.iter().all(|side| side.is(0));
        if groups == 1
            && kernel[2..].iter().all(|length| length.is(1))
            && strides.iter().all(is_unpadded)
        {
            return self.pointwise_weight(g, &kernel);
        }
        let grouped = [&[shape[0].clone(), groups.into(), kernel[1].clone()], &shape[2..]].concat();
        let x = g.reshape(x, &grouped)?;
        let x =
            g.transpose(x, &[2, 1, 0].into_iter().chain(3..=shape.len()).collect::<Vec<_>>())?;
        let mut x =
            g.reshape(x, &[&[kernel[1].clone(), &shape[0] * groups], &shape[2..]].concat())?;
        let mut swapped = Vec::new();
        for (axis, stride) in (2..).zip(strides) {
            // Cropping the unreached input leaves one window for each of the kernel's elements.
            let after = &stride.padding[1] - unreached(stride, &shape[axis], &kernel[axis]);
            x = g.pad(x, axis, [&Dim::ZERO, &after.min(0)], None)?;
            swapped.push(WindowAxis {
                step: stride.dilation,
                dilation: stride.step,
                padding: [stride.padding[0].clone(), after.max(0)],
            });
        }
        let dy = g.move_axis(dy, 1, 0)?;
        let sums = g.apply(Op::Conv { strides: swapped, groups }, &[x, dy])?;
        g.move_axis(sums, 1, 0)
    }

    /// In a 1×1 convolution `x` can be the kernel instead, so the sums come in the weight's layout.
    fn pointwise_weight(self, g: &mut GraphBuilder, kernel: &[Dim]) -> Result<Value> {
        let Self { mut x, strides, dy } = self;
        let lengths = g.shape(dy)?.split_off(2);
        for (axis, (stride, length)) in (2..).zip(strides.iter().zip(lengths)) {
            x = g.apply(
                Op::Slice { axis, start: Dim::ZERO, length, step: stride.step as i64 },
                &[x],
            )?;
        }
        let plain = WindowAxis { step: 1, dilation: 1, padding: [Dim::ZERO, Dim::ZERO] };
        let operands = [g.move_axis(dy, 1, 0)?, g.move_axis(x, 1, 0)?];
        let sums =
            g.apply(Op::Conv { strides: vec![plain; strides.len()], groups: 1 }, &operands)?;
        g.reshape(sums, kernel)
    }

    pub(super) fn sum_pool(self, g: &mut GraphBuilder, kernel: &[Dim]) -> Result<Value> {
        let as_planes = |g: &mut GraphBuilder, value: Value| {
            let shape = g.shape(value)?;
            g.reshape(value, &[&[&shape[0] * &shape[1], Dim::ONE], &shape[2..]].concat())
        };
        let planes = Self { x: as_planes(g, self.x)?, dy: as_planes(g, self.dy)?, ..self };
        let one = g.scalar_like(self.x, 1.0)?;
        let ones = g.broadcast(one, &[&[Dim::ONE, Dim::ONE], kernel].concat())?;
        let gradient = planes.conv_input(g, ones, 1)?;
        g.reshape(gradient, &g.shape(self.x)?)
    }

    /// Each window's gradient goes to the first of its elements that equals its result.
    pub(super) fn max_pool(self, g: &mut GraphBuilder, y: Value, kernel: &[Dim]) -> Result<Value> {
        let definition = self.to_first_equal(g, y, kernel)?;
        let definition = g.broadcast(definition, &g.shape(self.x)?)?;
        let op = Op::MaxPoolGradient { kernel: kernel.into(), strides: self.strides.into() };
        g.apply(op, &[definition, self.x, y, self.dy])
    }

    fn to_first_equal(self, g: &mut GraphBuilder, y: Value, kernel: &[Dim]) -> Result<Value> {
        let Self { x, strides, dy } = self;
        const MAX_TAPS: usize = 1 << 12;
        let kernel = fixed_extents(kernel).filter(|kernel| {
            kernel.iter().fold(1, |all: usize, &each| all.saturating_mul(each)) <= MAX_TAPS
        });
        let kernel = kernel.ok_or_else(|| {
            error!(Unsupported, "the window of this max pool is too large for a gradient")
        })?;
        let (shape, windows, minus_infinity) =
            (g.shape(x)?, g.shape(y)?, g.scalar_like(x, f64::NEG_INFINITY)?);
        let mut padded = x;
        for (axis, stride) in (2..).zip(strides) {
            padded = g.pad(padded, axis, stride.padding.each_ref(), Some(minus_infinity))?;
        }
        let whole = g.shape(padded)?;
        let pitches: Vec<Dim> =
            (3..=whole.len()).map(|inner| element_count(&whole[inner..])).collect();

        let mut indices = g.size(0)?;
        for flat in (0..kernel.iter().product()).rev() {
            let (mut tap, mut offset, mut rest) = (padded, Dim::ZERO, flat);
            for (index, stride) in strides.iter().enumerate().rev() {
                let (axis, start) = (index + 2, Dim::from(rest % kernel[index] * stride.dilation));
                (offset, rest) = (offset + &start * &pitches[index], rest / kernel[index]);
                let (length, step) = (windows[axis].clone(), stride.step as i64);
                tap = g.apply(Op::Slice { axis, start, length, step }, &[tap])?;
            }
            let (is_max, offset) = (g.equal(tap, y)?, g.size(offset)?);
            indices = g.select(is_max, offset, indices)?;
        }
        for (index, stride) in strides.iter().enumerate() {
            let (mut window_starts, pitch) =
                (g.iota(&windows[index + 2])?, g.size(&pitches[index] * stride.step)?);
            for _ in index + 1..strides.len() {
                window_starts = g.unsqueeze(window_starts, -1)?;
            }
            indices = g.expr(indices + window_starts * pitch)?;
        }

        let flat = |g: &mut GraphBuilder, value: Value| {
            let lengths = g.shape(value)?;
            g.reshape(value, &[shape[0].clone(), shape[1].clone(), element_count(&lengths[2..])])
        };
        let planes = flat(g, padded)?;
        let operands = [zeros(g, planes)?, flat(g, indices)?, flat(g, dy)?];
        let sums = g.scatter(operands, 2, true, Some(Add))?;
        let mut sums = g.reshape(sums, &whole)?;
        for (axis, stride) in (2..).zip(strides) {
            sums = g.slice(sums, axis as isize, &stride.padding[0], &shape[axis])?;
        }
        Ok(sums)
    }
}
