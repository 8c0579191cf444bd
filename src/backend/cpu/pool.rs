//! Pools and depthwise convolutions, a few vectors of channels at a time.
#![allow(unsafe_code)]

use super::epilogue::Finish;
use super::frame::Frame;
use super::isa::Isa;
use super::math;
use super::simd::{LINE, load_first, prefetch, store_first};
use super::strided::position;
use super::threads::Crew;
use crate::compile::Layout;
use crate::compile::kernel::{Pool, PoolOp, WindowAxis};
use fearless_simd::SimdFloat;
use std::ops::Range;

pub(super) fn cost(pool: &Pool, layout: &Layout) -> usize {
    let sizes = pool.axes.iter().flat_map(|axis| [axis.output, axis.kernel]);
    let sizes = sizes.chain([pool.images, pool.channels]);
    sizes.fold(3, |cost, size| cost.saturating_mul(layout.size(size)))
}

#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub(super) input: usize,
    pub(super) output: usize,
    kernel: usize,
    padding: usize,
    step: usize,
    dilation: usize,
}

impl Axis {
    pub(super) fn new(axis: WindowAxis, layout: &Layout) -> Self {
        let WindowAxis { input, output, kernel, padding, step, dilation } = axis;
        let [input, output, kernel, padding] =
            [input, output, kernel, padding].map(|size| layout.size(size));
        Self { input, output, kernel, padding, step, dilation }
    }

    /// The taps of window `at` that are no padding, and where its tap 0 is, which may wrap.
    #[inline(always)]
    fn taps(&self, at: usize) -> (Range<usize>, usize) {
        let start = at * self.step;
        let taps_before = |place: usize| match place.saturating_sub(start) {
            distance if self.dilation == 1 => distance,
            distance => distance.div_ceil(self.dilation),
        };
        let taps =
            taps_before(self.padding)..taps_before(self.padding + self.input).min(self.kernel);
        (taps, start.wrapping_sub(self.padding))
    }

    /// The places of those taps, after a place along the earlier axes.
    #[inline(always)]
    pub(super) fn places(self, outer: usize, at: usize) -> impl Iterator<Item = usize> {
        let (taps, first) = self.taps(at);
        taps.map(move |tap| outer * self.input + first.wrapping_add(tap * self.dilation))
    }
}

#[inline(never)]
pub(super) fn run<I: Isa>(isa: I, pool: &Pool, frame: &Frame, output: &mut [u8], crew: &mut Crew) {
    let axes = pool.axes.map(|axis| Axis::new(axis, frame));
    let [images, channels] = [pool.images, pool.channels].map(|size| frame.size(size));
    let over_axes =
        |length: fn(&Axis) -> usize| axes.iter().map(length).product::<usize>() * channels;
    let output = &mut bytemuck::cast_slice_mut(output)[..images * over_axes(|axis| axis.output)];
    if output.is_empty() {
        return;
    }
    let units: [_; 3] = std::array::from_fn(|axis| {
        let later = axes[axis + 1..].iter().map(|axis| [axis.input, axis.kernel]);
        later.fold([channels; 2], |unit, own| [0, 1].map(|at| unit[at].wrapping_mul(own[at])))
    });
    let strides = [0, 1, 2].map(|at| [units[at][0].wrapping_mul(axes[at].dilation), units[at][1]]);
    let job = Job {
        axes,
        units,
        strides,
        channels,
        op: pool.op,
        input: &frame.elements(&pool.input)[..images * over_axes(|axis| axis.input)],
        weights: match pool.op {
            PoolOp::Weighted(weights) => &frame.buffer(weights)[..over_axes(|axis| axis.kernel)],
            PoolOp::Max | PoolOp::Sum => &[],
        },
        finish: Finish::new(&pool.epilogue, frame),
        frame,
    };
    let length = axes[2].output * channels;
    crew.each_part(cost(pool, frame), output, length, |first, part, _| {
        for (pixels, line) in part.chunks_exact_mut(length).zip(first / length..) {
            let mut channel = 0;
            while channel < channels {
                channel += match (channels - channel) / I::LANES {
                    4.. => job.line::<I, 4>(isa, line, channel, pixels),
                    2.. => job.line::<I, 2>(isa, line, channel, pixels),
                    _ => job.line::<I, 1>(isa, line, channel, pixels),
                };
            }
            if let Some(op) = job.finish.other_activation {
                math::apply_in_place(isa, op, pixels);
            }
        }
    });
}

/// Its input and its weights are as long as the sizes say.
struct Job<'a> {
    axes: [Axis; 3],
    /// Between neighbours along each axis, in the input and in the weights.
    units: [[usize; 2]; 3],
    /// From one [`Tap`] to the next, along each axis.
    strides: [[usize; 2]; 3],
    channels: usize,
    op: PoolOp,
    input: &'a [f32],
    weights: &'a [f32],
    finish: Finish<'a>,
    frame: &'a Frame<'a>,
}

// Indexing by constants is what lets the compiler keep the arrays in registers.
#[allow(clippy::needless_range_loop)]
impl Job<'_> {
    /// Computes `VECTORS` from `channel` on for a line of pixels, and says how many channels that
    /// is. Only a single vector may be cut short.
    #[inline(never)]
    fn line<I: Isa, const VECTORS: usize>(
        &self,
        isa: I,
        line: usize,
        channel: usize,
        pixels: &mut [f32],
    ) -> usize {
        isa.enter(
            #[inline(always)]
            || {
                // In here it is a constant, which a captured value is not.
                let count =
                    if VECTORS > 1 { I::LANES } else { I::LANES.min(self.channels - channel) };
                assert!(channel + VECTORS * count <= self.channels);
                let [depth, height, width] = self.axes.map(|axis| axis.output);
                let (image, z, y) = (line / height / depth, line / height % depth, line % height);
                let image = &self.input[image * self.axes[0].input * self.units[0][0]..];
                let (plane, planes) = self.enter(0, z, [image.as_ptr(), self.weights.as_ptr()]);
                let (top, lines) = self.enter(1, y, plane);

                // Passes over a few channels of each pixel are too scattered for a prefetcher, so
                // together they ask for the next line's new input, and its output, front to back.
                let next_input = top[0].wrapping_add(lines.wrapping_mul(self.strides[1][0]));
                let next_output = pixels.as_ptr_range().end;
                let pace = self.axes[1].step.saturating_mul(self.axes[2].step);

                for (x, pixel) in pixels.chunks_exact_mut(self.channels).enumerate() {
                    let done = channel * width + x * VECTORS * count;
                    for own in (0..VECTORS * I::LANES).step_by(LINE) {
                        prefetch(next_output.wrapping_add(done + own));
                        let first = next_input.wrapping_add((done + own).wrapping_mul(pace));
                        (0..pace.min(4)).for_each(|at| prefetch(first.wrapping_add(at * LINE)));
                    }
                    let (corner, across) = self.enter(2, x, advance(top, [channel; 2]));
                    let window = Window { corner, taps: [planes, lines, across], count };
                    // SAFETY: the taps leave the padding out. Each arm has a loop of its own.
                    let mut totals: [_; VECTORS] = unsafe {
                        match self.op {
                            PoolOp::Max => self.total(isa, PoolOp::Max, window),
                            PoolOp::Sum => self.total(isa, PoolOp::Sum, window),
                            op @ PoolOp::Weighted(_) => self.total(isa, op, window),
                        }
                    };
                    let addend = match self.finish.addend {
                        Some((_, view)) => position(view, self.frame, line * width + x),
                        None => 0,
                    };
                    self.finish.vectors(isa, &mut totals, [channel, addend + channel], count);
                    for vector in 0..VECTORS {
                        let to = pixel.as_mut_ptr().wrapping_add(channel + vector * count);
                        // SAFETY: the pixel has these channels.
                        unsafe { store_first(isa, totals[vector], to, count) };
                    }
                }
                VECTORS * count
            },
        )
    }

    /// Goes along an axis to the first tap of window `at` that is no padding, and counts those.
    #[inline(always)]
    fn enter(&self, axis: usize, at: usize, from: Tap) -> (Tap, usize) {
        let ((taps, zeroth), units) = (self.axes[axis].taps(at), self.units[axis]);
        let place = zeroth.wrapping_add(taps.start.wrapping_mul(self.axes[axis].dilation));
        let by = [place.wrapping_mul(units[0]), taps.start.wrapping_mul(units[1])];
        (advance(from, by), taps.len())
    }

    /// # Safety
    /// The window lies in the input, and in the weights if they are used.
    #[inline(always)]
    unsafe fn total<I: Isa, const VECTORS: usize>(
        &self,
        isa: I,
        op: PoolOp,
        Window { corner: mut plane, taps, count }: Window,
    ) -> [I::Floats; VECTORS] {
        let start = if matches!(op, PoolOp::Max) { f32::NEG_INFINITY } else { 0.0 };
        let mut totals = [isa.splat(start); VECTORS];
        for _ in 0..taps[0] {
            let mut line = plane;
            for _ in 0..taps[1] {
                // SAFETY: passed on from the caller. The usual width is unrolled.
                unsafe {
                    match taps[2] {
                        3 => self.add_taps(isa, op, &mut totals, (line, count), 3),
                        taps => self.add_taps(isa, op, &mut totals, (line, count), taps),
                    }
                }
                line = advance(line, self.strides[1]);
            }
            plane = advance(plane, self.strides[0]);
        }
        totals
    }

    /// # Safety
    /// As for [`total`](Self::total), for so many taps along the last axis.
    #[inline(always)]
    unsafe fn add_taps<I: Isa, const VECTORS: usize>(
        &self,
        isa: I,
        op: PoolOp,
        totals: &mut [I::Floats; VECTORS],
        (mut tap, count): (Tap, usize),
        taps: usize,
    ) {
        for _ in 0..taps {
            let [values, weights] = tap;
            for vector in 0..VECTORS {
                let (total, own) = (totals[vector], vector * I::LANES);
                // SAFETY: passed on from the caller.
                totals[vector] = unsafe {
                    let x = load_first(isa, values.add(own), count);
                    match op {
                        PoolOp::Max => math::max::<I>(total, x),
                        PoolOp::Sum => total + x,
                        PoolOp::Weighted(_) => {
                            x.mul_add(load_first(isa, weights.add(own), count), total)
                        }
                    }
                };
            }
            tap = advance(tap, self.strides[2]);
        }
    }
}

/// A place in the input, and one in the weights.
type Tap = [*const f32; 2];

#[inline(always)]
fn advance([values, weights]: Tap, by: [usize; 2]) -> Tap {
    [values.wrapping_add(by[0]), weights.wrapping_add(by[1])]
}

/// The part of one that is no padding.
#[derive(Clone, Copy)]
struct Window {
    corner: Tap,
    taps: [usize; 3],
    /// The channels in each vector.
    count: usize,
}
