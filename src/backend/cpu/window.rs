//! Pools and depthwise convolutions, a few vectors of channels at a time.
#![allow(unsafe_code)]

use super::epilogue::Finish;
use super::frame::Frame;
use super::isa::Isa;
use super::lanes::{LINE, load_first, prefetch, store_first};
use super::math;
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
    let job = Job {
        axes,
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
                let (along_z, along_y) = (self.axes[0].taps(z), self.axes[1].taps(y));
                let mut finishes = [self.finish.lanes(isa, channel, count); VECTORS];
                for vector in 1..VECTORS {
                    finishes[vector] = self.finish.lanes(isa, channel + vector * count, count);
                }
                // Passes over a few channels of each pixel are too scattered for a prefetcher, so
                // together they ask for the next line's new input, and its output, front to back.
                let [deep, tall, wide] = self.axes;
                let (input_row, pace) =
                    (wide.input * self.channels, tall.step.saturating_mul(wide.step));
                let plane = (image * deep.input).wrapping_add(along_z.1);
                let below =
                    along_y.1.wrapping_add(tall.kernel.saturating_sub(1) * tall.dilation + 1);
                let row = plane.wrapping_mul(tall.input).wrapping_add(below);
                let next_input = self.input.as_ptr().wrapping_add(row.wrapping_mul(input_row));
                let next_output = pixels.as_ptr_range().end;
                for (x, pixel) in pixels.chunks_exact_mut(self.channels).enumerate() {
                    let done = channel * width + x * VECTORS * count;
                    for own in (0..VECTORS * I::LANES).step_by(LINE) {
                        prefetch(next_output.wrapping_add(done + own));
                        let first = next_input.wrapping_add((done + own).wrapping_mul(pace));
                        (0..pace.min(4)).for_each(|at| prefetch(first.wrapping_add(at * LINE)));
                    }
                    let taps = [along_z.clone(), along_y.clone(), self.axes[2].taps(x)];
                    let (place, lanes) = ((image, taps), [channel, count]);
                    // Each arm has a loop of its own.
                    let totals: [_; VECTORS] = match self.op {
                        PoolOp::Max => self.window(isa, PoolOp::Max, place, lanes),
                        PoolOp::Sum => self.window(isa, PoolOp::Sum, place, lanes),
                        op @ PoolOp::Weighted(_) => self.window(isa, op, place, lanes),
                    };
                    let addend = self.finish.addend.map(|addend| addend.1);
                    let addend =
                        addend.map_or(0, |view| position(view, self.frame, line * width + x));
                    for vector in 0..VECTORS {
                        let own = channel + vector * count;
                        let values = finishes[vector].apply(totals[vector], addend + own);
                        // SAFETY: the pixel has these channels.
                        unsafe { store_first(isa, values, pixel.as_mut_ptr().add(own), count) };
                    }
                }
                VECTORS * count
            },
        )
    }

    /// The channels are among those that there are.
    #[inline(always)]
    fn window<I: Isa, const VECTORS: usize>(
        &self,
        isa: I,
        op: PoolOp,
        (image, taps): (usize, [(Range<usize>, usize); 3]),
        [channel, count]: [usize; 2],
    ) -> [I::Floats; VECTORS] {
        // From a place in the input and in the kernel over the earlier axes, to those over this one too.
        let along = |axis: usize, (place, tap): (usize, usize)| {
            let (Axis { input, kernel, dilation, .. }, (taps, first)) =
                (self.axes[axis], taps[axis].clone());
            taps.map(move |own| {
                (place * input + first.wrapping_add(own * dilation), tap * kernel + own)
            })
        };
        let start = if matches!(op, PoolOp::Max) { f32::NEG_INFINITY } else { 0.0 };
        let mut totals = [isa.splat(start); VECTORS];
        for plane in along(0, (image, 0)) {
            for line in along(1, plane) {
                let (across, (own, first)) = (self.axes[2], taps[2].clone());
                let first = first.wrapping_add(own.start * across.dilation);
                let (place, tap) = (
                    (line.0 * across.input).wrapping_add(first),
                    line.1 * across.kernel + own.start,
                );
                let [values, weights] =
                    [(self.input, place), (self.weights, tap)].map(|(all, at)| {
                        all.as_ptr()
                            .wrapping_add(at.wrapping_mul(self.channels).wrapping_add(channel))
                    });
                let starts = (values, weights, count);
                // The usual width is unrolled.
                // SAFETY: the taps leave the padding out.
                unsafe {
                    match own.len() {
                        3 => self.add_taps(isa, op, &mut totals, starts, 3),
                        taps => self.add_taps(isa, op, &mut totals, starts, taps),
                    }
                }
            }
        }
        totals
    }

    /// # Safety
    /// So many taps along the last axis are no padding, and there are weights if they are used.
    #[inline(always)]
    unsafe fn add_taps<I: Isa, const VECTORS: usize>(
        &self,
        isa: I,
        op: PoolOp,
        totals: &mut [I::Floats; VECTORS],
        (values, weights, count): (*const f32, *const f32, usize),
        taps: usize,
    ) {
        for tap in 0..taps {
            let values = values.wrapping_add(tap * self.axes[2].dilation * self.channels);
            let weights = weights.wrapping_add(tap * self.channels);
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
        }
    }
}
