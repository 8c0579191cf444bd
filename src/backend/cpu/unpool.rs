//! The gradient of a max pool, an image and a vector of channels at a time.

use super::frame::Frame;
use super::isa::Isa;
use super::pool::PoolAxis;
use super::simd::{load_padded, store_first};
use super::threads::Team;
use super::vector::{Mask, Vector};
use crate::compile::Layout;
use crate::compile::kernel::Unpool;

pub(super) fn cost(unpool: &Unpool, layout: &Layout) -> usize {
    let sizes = unpool.axes.iter().flat_map(|axis| [axis.output, axis.kernel]);
    let sizes = sizes.chain([unpool.images, unpool.channels]);
    sizes.fold(8, |cost, size| cost.saturating_mul(layout.size(size)))
}

#[inline(never)]
pub(super) fn run<I: Isa>(
    isa: I,
    unpool: &Unpool,
    frame: &Frame,
    output: &mut [u8],
    team: &mut Team,
) {
    let (axes, channels) =
        (unpool.axes.map(|axis| PoolAxis::new(axis, frame)), frame.size(unpool.channels));
    let length = axes.iter().fold(channels, |length, axis| length * axis.input);
    let pooled_length = axes.iter().fold(channels, |length, axis| length * axis.output);
    if length == 0 {
        return;
    }
    let [x, y, dy] = unpool.operands.each_ref().map(|view| frame.elements::<f32>(view));
    let output = &mut bytemuck::cast_slice_mut(output)[..frame.size(unpool.images) * length];
    team.for_each_chunk(cost(unpool, frame), output, length, |start, part, _| {
        for (dx, index) in part.chunks_exact_mut(length).zip(start / length..) {
            dx.fill(0.0);
            let [y, dy] = [y, dy].map(|pooled| &pooled[index * pooled_length..][..pooled_length]);
            let mut image = Image { axes, channels, x: &x[index * length..][..length], y, dy, dx };
            isa.vectorize(
                #[inline(always)]
                || {
                    for window in 0..pooled_length / channels {
                        image.spread(isa, window);
                    }
                },
            );
        }
    });
}

struct Image<'a> {
    axes: [PoolAxis; 3],
    channels: usize,
    x: &'a [f32],
    y: &'a [f32],
    dy: &'a [f32],
    dx: &'a mut [f32],
}

impl Image<'_> {
    /// Routes a window's gradient to its first maximum.
    #[inline(always)]
    fn spread<I: Isa>(&mut self, isa: I, window: usize) {
        let ([depth, height, width], zero) = (self.axes, isa.splat(0.0));
        let (row, column) = (window / width.output, window % width.output);
        let (z, y) = (row / height.output, row % height.output);
        for channel in (0..self.channels).step_by(I::LANES) {
            let count = I::LANES.min(self.channels - channel);
            let lanes = |pixel: usize| {
                let start = pixel * self.channels + channel;
                start..start + count
            };
            let mut unspent = load_padded(isa, &self.dy[lanes(window)], 0.0);
            let largest = load_padded(isa, &self.y[lanes(window)], 0.0);
            for plane in depth.places(0, z) {
                for input_row in height.places(plane, y) {
                    for place in width.places(input_row, column) {
                        let is_it = load_padded(isa, &self.x[lanes(place)], 0.0).simd_eq(largest);
                        let dx = &mut self.dx[lanes(place)];
                        store_first(
                            isa,
                            load_padded(isa, dx, 0.0) + is_it.select(unspent, zero),
                            dx,
                        );
                        unspent = is_it.select(zero, unspent);
                    }
                }
            }
        }
    }
}
