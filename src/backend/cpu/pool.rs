//! Pools and depthwise convolutions, a few vectors of channels at a time.
#![allow(unsafe_code)]

use super::epilogue::BoundEpilogue;
use super::frame::Frame;
use super::isa::Isa;
use super::math;
use super::matmul::microkernel::Tile;
use super::strided::{assert_within, position};
use super::threads::Team;
use crate::compile::Layout;
use crate::compile::kernel::{Pool, PoolOp, PoolWindow};
use std::ops::Range;

/// So many pixels share each load of a weight, and the steps of the loops.
const PIXELS: usize = 4;

pub(super) fn cost(pool: &Pool, layout: &Layout) -> usize {
    let sizes = pool.axes.iter().flat_map(|axis| [axis.output, axis.kernel]);
    let sizes = sizes.chain([pool.images, pool.channels]);
    sizes.fold(3, |cost, size| cost.saturating_mul(layout.size(size)))
}

#[derive(Clone, Copy)]
pub(super) struct PoolAxis {
    pub(super) input: usize,
    pub(super) output: usize,
    kernel: usize,
    padding: usize,
    step: usize,
    dilation: usize,
}

impl PoolAxis {
    pub(super) fn new(axis: PoolWindow, layout: &Layout) -> Self {
        let PoolWindow { input, output, kernel, padding, step, dilation } = axis;
        let [input, output, kernel, padding] =
            [input, output, kernel, padding].map(|size| layout.size(size));
        Self { input, output, kernel, padding, step, dilation }
    }

    /// The taps (filter positions) of window `at` that are not padding, and the input position of
    /// its tap 0, which may wrap.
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

    /// The windows that have no padding.
    #[inline(always)]
    fn interior(&self) -> Range<usize> {
        let span = self.kernel.saturating_sub(1).saturating_mul(self.dilation);
        let end = (self.padding + self.input).saturating_sub(span).div_ceil(self.step);
        self.padding.div_ceil(self.step)..end.min(self.output)
    }

    /// The input positions of those taps, given the position along the outer axes.
    #[inline(always)]
    pub(super) fn places(self, outer: usize, at: usize) -> impl Iterator<Item = usize> {
        let (taps, first) = self.taps(at);
        taps.map(move |tap| outer * self.input + first.wrapping_add(tap * self.dilation))
    }
}

#[inline(never)]
pub(super) fn run<I: Isa>(isa: I, pool: &Pool, frame: &Frame, output: &mut [u8], team: &mut Team) {
    let axes = pool.axes.map(|axis| PoolAxis::new(axis, frame));
    let [images, channels] = [pool.images, pool.channels].map(|size| frame.size(size));
    let over_axes =
        |length: fn(&PoolAxis) -> usize| axes.iter().map(length).product::<usize>() * channels;
    let output = &mut bytemuck::cast_slice_mut(output)[..images * over_axes(|axis| axis.output)];
    if output.is_empty() {
        return;
    }
    let units: [_; 3] = std::array::from_fn(|axis| {
        let later = axes[axis + 1..].iter().map(|axis| [axis.input, axis.kernel]);
        later.fold([channels; 2], |unit, own| [0, 1].map(|at| unit[at].wrapping_mul(own[at])))
    });
    let strides = [0, 1, 2].map(|at| [units[at][0].wrapping_mul(axes[at].dilation), units[at][1]]);
    let pooling = Pooling {
        axes,
        units,
        strides,
        channels,
        op: pool.op,
        input: &frame.elements(&pool.input)[..images * over_axes(|axis| axis.input)],
        weights: match pool.op {
            PoolOp::Depthwise(weights) => &frame.buffer(weights)[..over_axes(|axis| axis.kernel)],
            PoolOp::Max | PoolOp::Sum => &[],
        },
        epilogue: BoundEpilogue::new(&pool.epilogue, frame),
        frame,
    };
    let BoundEpilogue { bias, scale, shift, residual, .. } = pooling.epilogue;
    assert!([bias, scale, shift].iter().flatten().all(|row| row.len() >= channels));
    if let Some((residual, starts)) = residual {
        assert_within(&[starts], frame, channels - 1, residual.len());
    }
    let length = axes[2].output * channels;
    team.for_each_chunk(cost(pool, frame), output, length, |first, part, _| {
        for (pixels, row) in part.chunks_exact_mut(length).zip(first / length..) {
            let mut channel = 0;
            while channel < channels {
                channel += match (channels - channel) / I::LANES {
                    4.. if const { I::REGISTERS == 32 } => {
                        pooling.row::<I, 4>(isa, row, channel, pixels)
                    }
                    2.. => pooling.row::<I, 2>(isa, row, channel, pixels),
                    _ => pooling.row::<I, 1>(isa, row, channel, pixels),
                };
            }
            if let Some(op) = pooling.epilogue.other_activation {
                math::apply_in_place(isa, op, pixels);
            }
        }
    });
}

/// The input and the weights have been checked to be as long as the sizes say.
struct Pooling<'a> {
    axes: [PoolAxis; 3],
    /// The distance between neighbours along each axis, in the input and in the weights.
    units: [[usize; 2]; 3],
    /// The distance from one [`Tap`] to the next, along each axis.
    strides: [[usize; 2]; 3],
    channels: usize,
    op: PoolOp,
    input: &'a [f32],
    weights: &'a [f32],
    epilogue: BoundEpilogue<'a>,
    frame: &'a Frame<'a>,
}

// Indexing by constants is what lets the compiler keep the arrays in registers.
#[allow(clippy::needless_range_loop)]
impl Pooling<'_> {
    /// Computes `VECTORS` vectors from `channel` on for a row of pixels, and returns how many
    /// channels that is. Only a single vector may be partial.
    #[inline(never)]
    fn row<I: Isa, const VECTORS: usize>(
        &self,
        isa: I,
        row: usize,
        channel: usize,
        pixels: &mut [f32],
    ) -> usize {
        isa.vectorize(
            #[inline(always)]
            || {
                // Inside the closure `count` is a constant, which a captured value would not be.
                let count = match VECTORS {
                    1 => I::LANES.min(self.channels - channel),
                    _ => VECTORS * I::LANES,
                };
                assert!(channel + count <= self.channels);
                let [depth, height, width] = self.axes.map(|axis| axis.output);
                assert_eq!(pixels.len(), width * self.channels);
                let (image, z, y) = (row / height / depth, row / height % depth, row % height);
                let image = &self.input[image * self.axes[0].input * self.units[0][0]..];
                let (plane, planes) = self.seek(0, z, [image.as_ptr(), self.weights.as_ptr()]);
                let (top, rows) = self.seek(1, y, plane);

                let (mut x, interior) = (0, self.axes[2].interior());
                while x < width {
                    // The last pixels of the interior overlap the ones before.
                    let is_wide = interior.len() >= PIXELS && interior.contains(&x);
                    let (first, end) = match is_wide {
                        true => (x.min(interior.end - PIXELS), (x + PIXELS).min(interior.end)),
                        false => (x, x + 1),
                    };
                    let (corner, across) = self.seek(2, first, advance(top, [channel; 2]));
                    let window = ClippedWindow { corner, taps: [planes, rows, across], count };
                    let to = pixels.as_mut_ptr().wrapping_add(first * self.channels + channel);
                    let place = (to, row * width + first, channel);
                    // SAFETY: the taps leave the padding out, and the row has these pixels.
                    unsafe {
                        match is_wide {
                            true => self.pixels::<I, PIXELS, VECTORS>(isa, window, place),
                            false => self.pixels::<I, 1, VECTORS>(isa, window, place),
                        }
                    }
                    x = end;
                }
                count
            },
        )
    }

    /// Computes neighbouring pixels whose windows are clipped alike. The first goes to `to`, and is
    /// number `pixel` of the output.
    ///
    /// # Safety
    /// The windows lie in the input, and in the weights if they are used. The output has the pixels.
    #[inline(always)]
    unsafe fn pixels<I: Isa, const COUNT: usize, const VECTORS: usize>(
        &self,
        isa: I,
        window: ClippedWindow,
        (to, pixel, channel): (*mut f32, usize, usize),
    ) {
        // SAFETY: passed on from the caller, and `run` has checked the epilogue's buffers.
        unsafe {
            // Each arm has a loop of its own.
            let mut tile: Tile<I, COUNT, VECTORS> = match self.op {
                PoolOp::Max => self.total(isa, PoolOp::Max, window),
                PoolOp::Sum => self.total(isa, PoolOp::Sum, window),
                op @ PoolOp::Depthwise(_) => self.total(isa, op, window),
            };
            let mut residuals = [0; COUNT];
            if let Some((_, view)) = self.epilogue.residual {
                for own in 0..COUNT {
                    residuals[own] = position(view, self.frame, pixel + own) + channel;
                }
            }
            tile.finish(
                &self.epilogue,
                channel,
                #[inline(always)]
                |all| residuals.map(|start| all.wrapping_add(start)),
            );
            tile.store(spaced(to, self.channels));
        }
    }

    /// Advances to the first tap of window `at` that is not padding, and counts such taps.
    #[inline(always)]
    fn seek(&self, axis: usize, at: usize, from: Tap) -> (Tap, usize) {
        let ((taps, zeroth), units) = (self.axes[axis].taps(at), self.units[axis]);
        let place = zeroth.wrapping_add(taps.start.wrapping_mul(self.axes[axis].dilation));
        let by = [place.wrapping_mul(units[0]), taps.start.wrapping_mul(units[1])];
        (advance(from, by), taps.len())
    }

    /// # Safety
    /// As for [`pixels`](Self::pixels).
    #[inline(always)]
    unsafe fn total<I: Isa, const COUNT: usize, const VECTORS: usize>(
        &self,
        isa: I,
        op: PoolOp,
        ClippedWindow { corner: mut plane, taps, count }: ClippedWindow,
    ) -> Tile<I, COUNT, VECTORS> {
        let start = if matches!(op, PoolOp::Max) { f32::NEG_INFINITY } else { 0.0 };
        let mut tile = Tile::of(isa, [[isa.splat(start); VECTORS]; COUNT], count);
        let pitch = self.channels.wrapping_mul(self.axes[2].step);
        for _ in 0..taps[0] {
            let mut row = plane;
            for _ in 0..taps[1] {
                let mut tap = row;
                for _ in 0..taps[2] {
                    let (values, weights) = (spaced(tap[0], pitch), tap[1]);
                    // SAFETY: passed on from the caller.
                    unsafe {
                        match op {
                            PoolOp::Max => tile.combine(
                                values,
                                #[inline(always)]
                                |a, b| math::max::<I>(a, b),
                            ),
                            PoolOp::Sum => tile.combine(
                                values,
                                #[inline(always)]
                                |a, b| a + b,
                            ),
                            PoolOp::Depthwise(_) => tile.add_scaled(values, weights),
                        }
                    }
                    tap = advance(tap, self.strides[2]);
                }
                row = advance(row, self.strides[1]);
            }
            plane = advance(plane, self.strides[0]);
        }
        tile
    }
}

#[inline(always)]
fn spaced<const COUNT: usize>(first: *const f32, pitch: usize) -> [*const f32; COUNT] {
    let mut all = [first; COUNT];
    (1..COUNT).for_each(|index| all[index] = first.wrapping_add(index.wrapping_mul(pitch)));
    all
}

/// A pointer into the input, and one into the weights.
type Tap = [*const f32; 2];

#[inline(always)]
fn advance([values, weights]: Tap, by: [usize; 2]) -> Tap {
    [values.wrapping_add(by[0]), weights.wrapping_add(by[1])]
}

/// The part of a window that is not padding.
#[derive(Clone, Copy)]
struct ClippedWindow {
    corner: Tap,
    taps: [usize; 3],
    /// The channels that are computed.
    count: usize,
}
