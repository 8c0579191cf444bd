//! Pools and depthwise convolutions, a vector of channels at a time.

use super::epilogue::Finish;
use super::frame::Frame;
use super::isa::Isa;
use super::threads::Crew;
use crate::compile::Layout;
use crate::compile::kernel::{Pool, PoolOp, WindowAxis};
use crate::graph::BinaryOp;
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
    let job = Job { isa, pool, frame, axes: pool.axes.map(|axis| Axis::new(axis, frame)) };
    let output = bytemuck::cast_slice_mut(output);
    match pool.op {
        PoolOp::Max => job.run(output, crew, None, f32::NEG_INFINITY, |best, x, _| {
            BinaryOp::Max.on_floats(best, x)
        }),
        PoolOp::Sum => job.run(output, crew, None, 0.0, |sum, x, _| sum + x),
        PoolOp::Weighted(weights) => {
            job.run(output, crew, Some(frame.buffer(weights)), 0.0, |sum, x, weight| {
                sum + x * weight
            });
        }
    }
}

struct Job<'a, I> {
    isa: I,
    pool: &'a Pool,
    frame: &'a Frame<'a>,
    axes: [Axis; 3],
}

impl<I: Isa> Job<'_, I> {
    fn run(
        &self,
        output: &mut [f32],
        crew: &mut Crew,
        weights: Option<&[f32]>,
        start: f32,
        fold: impl Fn(f32, f32, f32) -> f32 + Sync,
    ) {
        let Self { isa, pool, frame, axes } = *self;
        let (channels, [depth, height, width]) =
            (frame.size(pool.channels), axes.map(|axis| axis.output));
        let output = &mut output[..frame.size(pool.images) * depth * height * width * channels];
        if output.is_empty() {
            return;
        }
        let (input, finish) = (frame.elements(&pool.input), Finish::new(&pool.epilogue, frame));
        crew.each_part(cost(pool, frame), output, width * channels, |first, part, _| {
            isa.enter(
                #[inline(always)]
                || {
                    let lines =
                        part.chunks_exact_mut(width * channels).zip(first / (width * channels)..);
                    for (pixels, line) in lines {
                        let (image, z, y) =
                            (line / height / depth, line / height % depth, line % height);
                        let (along_z, along_y) = (axes[0].taps(z), axes[1].taps(y));
                        for (x, pixel) in pixels.chunks_exact_mut(channels).enumerate() {
                            let taps = [along_z.clone(), along_y.clone(), axes[2].taps(x)];
                            let window =
                                Window { axes: &axes, image, taps, channels, input, weights };
                            let done = window.fold::<32>(0, pixel, start, &fold);
                            let done = window.fold::<8>(done, pixel, start, &fold);
                            window.fold::<1>(done, pixel, start, &fold);
                            finish.row(isa, frame, line * width + x, 0, pixel);
                        }
                    }
                },
            );
        });
    }
}

struct Window<'a> {
    axes: &'a [Axis; 3],
    image: usize,
    taps: [(Range<usize>, usize); 3],
    channels: usize,
    input: &'a [f32],
    weights: Option<&'a [f32]>,
}

impl Window<'_> {
    /// Computes `N` channels at a time from `channel` on, and says how far that came.
    #[inline(always)]
    fn fold<const N: usize>(
        &self,
        mut channel: usize,
        pixel: &mut [f32],
        start: f32,
        fold: &impl Fn(f32, f32, f32) -> f32,
    ) -> usize {
        // From a place in the input and in the kernel over the earlier axes, to those over this one too.
        let along = |axis: usize, (place, tap): (usize, usize)| {
            let (Axis { input, kernel, dilation, .. }, (taps, first)) =
                (self.axes[axis], self.taps[axis].clone());
            taps.map(move |own| {
                (place * input + first.wrapping_add(own * dilation), tap * kernel + own)
            })
        };
        while channel + N <= self.channels {
            let mut totals = [start; N];
            for plane in along(0, (self.image, 0)) {
                for line in along(1, plane) {
                    for (place, tap) in along(2, line) {
                        let values = &self.input[place * self.channels + channel..][..N];
                        let weights = self
                            .weights
                            .map_or(values, |all| &all[tap * self.channels + channel..][..N]);
                        for lane in 0..N {
                            totals[lane] = fold(totals[lane], values[lane], weights[lane]);
                        }
                    }
                }
            }
            pixel[channel..][..N].copy_from_slice(&totals);
            channel += N;
        }
        channel
    }
}
