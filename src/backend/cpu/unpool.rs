//! The gradient of a max pool, an image and a vector of channels at a time.

use super::frame::Frame;
use super::isa::Isa;
use super::pool::PoolAxis;
use super::threads::Team;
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
                        let done = image.spread::<32>(window, 0);
                        let done = image.spread::<8>(window, done);
                        image.spread::<1>(window, done);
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
    /// Routes a window's gradient to its first maximum, `N` channels at a time from `channel` on.
    /// Returns the first channel that is left.
    #[inline(always)]
    fn spread<const N: usize>(&mut self, window: usize, mut channel: usize) -> usize {
        let [depth, height, width] = self.axes;
        while channel + N <= self.channels {
            let (row, start) = (window / width.output, window * self.channels + channel);
            let (mut unspent, mut largest) = ([0.0; N], [0.0; N]);
            unspent.copy_from_slice(&self.dy[start..][..N]);
            largest.copy_from_slice(&self.y[start..][..N]);
            for plane in depth.places(0, row / height.output) {
                for input_row in height.places(plane, row % height.output) {
                    for place in width.places(input_row, window % width.output) {
                        let start = place * self.channels + channel;
                        let (x, mut shares) = (&self.x[start..][..N], [0.0; N]);
                        for lane in 0..N {
                            let (is_it, all) = (x[lane] == largest[lane], unspent[lane]);
                            shares[lane] = if is_it { all } else { 0.0 };
                            unspent[lane] = if is_it { 0.0 } else { all };
                        }
                        let dx = &mut self.dx[start..][..N];
                        (0..N).for_each(|lane| dx[lane] += shares[lane]);
                    }
                }
            }
            channel += N;
        }
        channel
    }
}
