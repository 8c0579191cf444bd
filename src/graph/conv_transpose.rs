//! The transpose of a convolution, which is also the gradient of its input.
//!
//! It is a polyphase decomposition. The output positions that are equal modulo the stride form a
//! *phase*, and each phase sees its own part of the kernel. So one plain convolution computes a set
//! of channels for each phase, and those are then interleaved.

use super::{GraphBuilder, Op, Value, WindowAxis};
use crate::error::Result;
use crate::tensor::Dim;

/// How one axis is divided into phases.
struct Phases {
    step: usize,
    /// The number of phases that the kernel reaches. The others are zeros.
    count: usize,
    /// The number of the kernel's elements in each phase.
    taps: Dim,
    /// Zeros before the kernel, which make the padding a whole number of steps.
    lead: usize,
    /// Whole steps at each end that would only be cropped, and so are not computed.
    skipped: [usize; 2],
}

impl Phases {
    fn new(stride: &WindowAxis, kernel: &Dim) -> Self {
        let (step, span) = (stride.step, stride.span(kernel));
        let taps = (&span + (step - 1)).floor_div(step);
        let plain = Self { step, count: step, taps, lead: 0, skipped: [0; 2] };
        let Some(span) = span.as_usize().filter(|&span| span > 0) else { return plain };
        let (taps, [before, after]) = (span.div_ceil(step), &stride.padding);
        let before = before.as_usize().unwrap_or(0);
        let lead = before.next_multiple_of(step) - before;
        let lead = if span >= step && span + lead <= taps * step { lead } else { 0 };
        let unused = after.as_usize().map_or(0, |after| taps * step - span - lead + after);
        let skipped = [before + lead, unused].map(|length| (length / step).min(taps - 1));
        Self { count: step.min(span), lead, skipped, ..plain }
    }

    /// Gives this axis's stride and padding in the plain convolution.
    fn stride(&self) -> WindowAxis {
        let padding = self.skipped.map(|skipped| &self.taps - 1 - skipped);
        WindowAxis { step: 1, dilation: 1, padding }
    }
}

impl GraphBuilder {
    /// The padding is cropped from the result, and a negative one adds zeros. `weight` is `[in, out
    /// / groups, ..]`.
    #[track_caller]
    pub(crate) fn conv_transpose(
        &mut self,
        x: Value,
        weight: Value,
        strides: &[WindowAxis],
        groups: usize,
    ) -> Result<Value> {
        let (x_shape, shape) = (self.shape(x)?, self.shape(weight)?);
        let are_positive = strides.iter().all(|stride| stride.step > 0 && stride.dilation > 0);
        if !(are_positive && groups > 0 && [x_shape.len(), shape.len()] == [strides.len() + 2; 2]) {
            return Err(self.invalid("its operands, strides and groups do not agree"));
        }
        let axes: Vec<_> =
            strides.iter().zip(&shape[2..]).map(|(a, b)| Phases::new(a, b)).collect();
        let grouped = [&[groups.into(), shape[0].floor_div(groups)], &shape[1..]].concat();
        let weight = self.reshape(weight, &grouped)?;
        let mut weight = self.move_axis(weight, 2, 1)?;
        for (index, phases) in axes.iter().enumerate().rev() {
            weight = self.dilate(weight, index + 3, strides[index].dilation)?;
            weight = self.split_phases(weight, index + 3, phases)?;
        }
        let grouped = self.shape(weight)?;
        let weight = self.reshape(weight, &[&[&grouped[1] * groups], &grouped[2..]].concat())?;
        let plain = Op::Conv { strides: axes.iter().map(Phases::stride).collect(), groups };
        let y = self.apply(plain, &[x, weight])?;
        let mut y = self.interleave(y, &axes, groups)?;
        for (axis, (stride, phases)) in (2..).zip(strides.iter().zip(&axes)) {
            let [before, after] = &stride.padding;
            let length = (&x_shape[axis] - 1) * stride.step + stride.span(&shape[axis]);
            let front = before + phases.lead - phases.skipped[0] * phases.step;
            let back = self.shape(y)?.swap_remove(axis) - &front - (length - before - after);
            y = self.pad(y, axis, [&-&front, &-&back], None)?;
        }
        Ok(y)
    }

    /// Puts `step - 1` zeros between the elements of an axis.
    #[track_caller]
    pub(crate) fn dilate(&mut self, x: Value, axis: usize, step: usize) -> Result<Value> {
        if step == 1 {
            return Ok(x);
        }
        let mut shape = self.shape(x)?;
        shape[axis] = &shape[axis] * step;
        let column = self.unsqueeze(x, axis as isize + 1)?;
        let gap = Dim::from(step - 1);
        let rows = self.pad(column, axis + 1, [&Dim::ZERO, &gap], None)?;
        let joined = self.reshape(rows, &shape)?;
        self.pad(joined, axis, [&Dim::ZERO, &-&gap], None)
    }

    /// Gives each group of `[groups, out, in, ..]` its output channels once per phase, reversed.
    #[track_caller]
    fn split_phases(&mut self, weight: Value, axis: usize, phases: &Phases) -> Result<Value> {
        let mut shape = self.shape(weight)?;
        let trail = &phases.taps * phases.count - &shape[axis] - phases.lead;
        let filled = self.pad(weight, axis, [&phases.lead.into(), &trail], None)?;
        shape[axis] = phases.taps.clone();
        let phased = [&shape[..=axis], &[phases.count.into()], &shape[axis + 1..]].concat();
        let phased = self.reshape(filled, &phased)?;
        let reversed = self.reverse(phased, axis)?;
        let gathered = self.move_axis(reversed, axis + 1, 1)?;
        shape[1] = &shape[1] * phases.count;
        self.reshape(gathered, &shape)
    }

    /// Moves each phase from the channels to its axis. The channels are last meanwhile, since that
    /// is how a convolution's result lies in memory.
    #[track_caller]
    fn interleave(&mut self, y: Value, axes: &[Phases], groups: usize) -> Result<Value> {
        if axes.iter().all(|phases| phases.step == 1) {
            return Ok(y);
        }
        let last = axes.len() + 1;
        let mut y = self.move_axis(y, 1, last)?;
        for (axis, phases) in (1..).zip(axes) {
            let mut shape = self.shape(y)?;
            shape[last] = shape[last].floor_div(phases.count);
            let channels = [groups.into(), phases.count.into(), shape[last].floor_div(groups)];
            let phased = self.reshape(y, &[&shape[..last], &channels].concat())?;
            let moved = self.move_axis(phased, last + 1, axis + 1)?;
            let unreached = Dim::from(phases.step - phases.count);
            let filled = self.pad(moved, axis + 1, [&Dim::ZERO, &unreached], None)?;
            shape[axis] = &shape[axis] * phases.step;
            y = self.reshape(filled, &shape)?;
        }
        self.move_axis(y, last, 1)
    }
}
