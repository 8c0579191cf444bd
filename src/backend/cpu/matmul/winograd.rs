//! 3×3 convolutions with a quarter of the multiplications: Winograd's F(4×4, 3×3).
//!
//! A patch of 6×6 inputs and each 3×3 filter are transformed to 36 points. Each point is then a
//! matrix product over the channels, and the output transform gives 4×4 outputs. The weights are
//! transformed in each run, while they are in the cache, so a bank holds nothing more. Outputs that
//! [a far larger neighbour](outliers) would spoil are computed directly instead.
#![allow(unsafe_code)]

use super::gemm::{MC, cost};
use super::macrokernel::{IN_A, IN_OUTPUT, IN_RESIDUAL};
use super::macrokernel::{MAX_NR, MacroKernel, NextPanels, RowOffsets, UNIT_STRIDES};
use super::microkernel::Tile;
use super::operands::Gemm;
use super::outliers::{self, Energies, Exceptions, OutputMask};
use super::panels::Panels;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::math;
use crate::backend::cpu::narrow::{Weight, with_weight_type};
use crate::backend::cpu::simd::{CACHE_LINE, load, store};
use crate::backend::cpu::strided::position;
use crate::backend::cpu::threads::{MAX_SCRATCH_ROWS, Scratch, ScratchRow, Team, bump};
use crate::backend::cpu::vector::Vector;
use crate::compile::kernel::View;
use std::ops::Range;

/// Along each axis the points are 0, ±A, ±B and infinity. These round less than 1 and 2 do.
const A: f32 = 0.625;
const B: f32 = 1.5;
const POINTS: usize = 36;
/// The input and output channels of the weights that are transformed at a time.
const CHANNELS: usize = 64;
const COLUMNS: usize = MAX_NR;
/// The stride between points. A power of two would put them all in one cache set.
const WEIGHT_PITCH: usize = CHANNELS * COLUMNS + CACHE_LINE;

/// Runs the convolution if this algorithm is faster for its shape, and says whether it did.
#[inline(never)]
pub(super) fn try_run<I: Isa>(isa: I, gemm: &Gemm, team: &mut Team) -> bool {
    let Gemm { matmul, frame, .. } = *gemm;
    let Some([height, width]) = matmul.winograd_size.map(|sides| sides.map(|x| frame.size(x)))
    else {
        return false;
    };
    let (m, channels, n) = (frame.size(matmul.m), frame.size(matmul.k) / 9, frame.size(matmul.n));
    let whole_m = frame.size(matmul.whole_m);
    let Some([all_patches, per_block]) = patches_if_faster([whole_m, height, width, channels, n])
    else {
        return false;
    };
    let patches = all_patches / (whole_m / (height * width)) * (m / (height * width));
    let strides = |view| PixelStrides::of(view, gemm, width);
    let residual =
        gemm.epilogue.residual.map_or(PixelStrides::default(), |residual| strides(residual.1));
    let strides = [strides(&matmul.a), strides(&matmul.output), residual];
    let winograd = Winograd { gemm, height, width, channels, strides };

    let (cost, strips) = (cost(matmul, frame), n.div_ceil(COLUMNS));
    let (threads, mut blocks) = (team.threads_for(cost), patches.div_ceil(per_block));
    // Each block transforms its weights and each group of columns its inputs, which costs less.
    let groups = if blocks < threads { threads.div_ceil(blocks).min(strips) } else { 1 };
    if !(blocks * groups).is_multiple_of(threads) {
        blocks = blocks.next_multiple_of(threads).min(patches);
    }
    team.spread(threads, blocks * groups, |task, _, scratch| {
        let (block, group) = (task / groups, task % groups);
        let columns = [group, group + 1].map(|group| n.min(strips * group / groups * COLUMNS));
        let patches = patches * block / blocks..patches * (block + 1) / blocks;
        // SAFETY: the ranges lie within the sizes, and no other task has this block.
        unsafe { winograd.block(isa, patches, columns[0]..columns[1], scratch) };
    });
    true
}

/// Returns the number of patches, and the most that fit the scratch memory.
fn patches_if_faster([m, height, width, channels, n]: [usize; 5]) -> Option<[usize; 2]> {
    let patches = m / (height * width) * height.div_ceil(4) * width.div_ceil(4);
    let room =
        MAX_SCRATCH_ROWS * size_of::<ScratchRow>() / 4 - 6 * WEIGHT_PITCH - 4 * POINTS * CACHE_LINE;
    let per_block = room / (POINTS * (channels + COLUMNS) + 2 * size_of::<RowOffsets>());
    // The unit is a multiply-add per pair of channels. The transforms' share was measured.
    let cost = || (52 + 1400 / channels.min(n)) * patches + 170 * patches.div_ceil(per_block);
    (per_block > 0 && height.min(width) > 1 && cost() <= 9 * m).then_some([patches, per_block])
}

/// The distances from a pixel to the one below it, and to the one beside it.
#[derive(Clone, Copy, Default)]
struct PixelStrides([isize; 2]);

impl PixelStrides {
    fn of(view: &View, gemm: &Gemm, width: usize) -> Self {
        let [first, below, beside] = [0, width, 1].map(|row| position(view, gemm.frame, row));
        Self([below, beside].map(|other| other.wrapping_sub(first) as isize))
    }

    #[inline(always)]
    fn to(self, y: usize, x: usize) -> isize {
        y as isize * self.0[0] + x as isize * self.0[1]
    }
}

struct Winograd<'a> {
    gemm: &'a Gemm<'a>,
    height: usize,
    width: usize,
    channels: usize,
    /// The strides are indexed like [`RowOffsets`].
    strides: [PixelStrides; 3],
}

/// The [`RowOffsets`] of a patch's first pixel, and then the height and width of its output.
type Patch = [usize; 5];

impl Winograd<'_> {
    /// # Safety
    /// The ranges are within the sizes, and nothing else touches that block of the output.
    unsafe fn block<I: Isa>(
        &self,
        isa: I,
        range: Range<usize>,
        columns: Range<usize>,
        scratch: &mut Scratch,
    ) {
        let (count, channels, mut scratch) =
            (range.len(), self.channels, scratch.as_flattened_mut());
        let (patches, rows): (&mut [Patch], &mut [RowOffsets]) =
            (bump(&mut scratch, count), bump(&mut scratch, count));
        let [direct, empty] = [(); 2].map(|()| bump::<OutputMask>(&mut scratch, count));
        let (mut buffers, [input_pitch, sum_pitch]) =
            (&mut *scratch, [channels, COLUMNS].map(|length| count * length + CACHE_LINE));
        let [inputs, sums, weights] = [POINTS * input_pitch, POINTS * sum_pitch, 6 * WEIGHT_PITCH]
            .map(|length| bump::<f32>(&mut buffers, length).as_mut_ptr());
        for (own, index) in range.enumerate() {
            (patches[own], rows[own]) = (self.patch(index), [own * channels, own * COLUMNS, 0]);
        }
        // SAFETY: the product's views were checked, and the buffers have these sizes.
        unsafe { self.transform_inputs(isa, patches, (inputs, input_pitch), [direct, empty]) };
        for column in columns.clone().step_by(COLUMNS) {
            let width = COLUMNS.min(columns.end - column);
            for first in (0..channels).step_by(CHANNELS) {
                let kc = CHANNELS.min(channels - first);
                let next =
                    if first + kc < channels { [column, first + kc] } else { [column + width, 0] };
                for point in 0..POINTS {
                    let b = weights.wrapping_add(point % 6 * WEIGHT_PITCH);
                    let block = MacroKernel {
                        a: inputs.wrapping_add(point * input_pitch + first),
                        rows,
                        strides: &UNIT_STRIDES[..kc],
                        b: Panels { start: b, stride: kc * I::PANEL },
                        ldb: I::PANEL as isize,
                        is_output_cold: false,
                        next_panels: self.next_panels::<I>(next, point),
                        output: sums.wrapping_add(point * sum_pitch),
                        columns: 0..width,
                        accumulates: first > 0,
                        epilogue: None,
                    };
                    // SAFETY: as above, and a row of points is transformed before its products.
                    unsafe {
                        if point % 6 == 0 {
                            let part = [column..column + width, first..first + kc];
                            with_weight_type!(self.gemm.matmul.b_dtype, T => {
                            self.transform_weights::<I, T>(isa, part, point / 6, weights)
                            });
                        }
                        block.run(isa);
                    }
                }
            }
            // SAFETY: as above, and the caller vouches for the output.
            unsafe {
                self.transform_outputs(
                    isa,
                    (patches, empty),
                    (sums, sum_pitch),
                    column..column + width,
                )
            };
        }
        if direct.iter().any(|&outputs| outputs != 0) {
            // SAFETY: passed on from the caller. The buffers are no longer in use.
            unsafe { self.run_directly(isa, (patches, direct), columns, scratch) };
        }
    }

    /// Recomputes some outputs of each patch by direct convolution.
    ///
    /// # Safety
    /// As for [`block`](Self::block).
    #[cold]
    unsafe fn run_directly<I: Isa>(
        &self,
        isa: I,
        (patches, direct): (&[Patch], &[OutputMask]),
        columns: Range<usize>,
        mut scratch: &mut [u64],
    ) {
        let shifts = [0, columns.start, columns.start];
        let mut waiting = patches.iter().zip(direct).flat_map(|(patch, &direct)| {
            let [.., height, width] = *patch;
            let places = (0..height).flat_map(move |y| (0..width).map(move |x| (y, x)));
            places.filter(move |&(y, x)| outliers::has(direct, y, x)).map(|(y, x)| -> RowOffsets {
                std::array::from_fn(|which| {
                    (patch[which] + shifts[which]).wrapping_add_signed(self.strides[which].to(y, x))
                })
            })
        });
        let rows: &mut [RowOffsets] = bump(&mut scratch, MC);
        loop {
            let mut count = 0;
            for row in waiting.by_ref().take(MC) {
                (rows[count], count) = (row, count + 1);
            }
            if count == 0 {
                return;
            }
            #[cfg(test)]
            outliers::tests::DIRECT.set(outliers::tests::DIRECT.get() + count);
            // SAFETY: these outputs exist, and the caller vouches for them.
            unsafe { self.gemm.run_rows(isa, 0, &rows[..count], columns.clone(), scratch) };
        }
    }

    fn patch(&self, index: usize) -> Patch {
        let Self { gemm: Gemm { matmul, frame, epilogue, .. }, height, width, .. } = *self;
        let (down, across) = (height.div_ceil(4), width.div_ceil(4));
        let (image, y, x) = (index / across / down, index / across % down * 4, index % across * 4);
        let start = |view| position(view, frame, (image * height + y) * width + x);
        let residual = epilogue.residual.map_or(0, |residual| start(residual.1));
        [start(&matmul.a), start(&matmul.output), residual, 4.min(height - y), 4.min(width - x)]
    }

    /// The packed weights, from a row of the panel that starts at `column`.
    #[inline(always)]
    fn weights_at<I: Isa>(&self, column: usize, tap: usize, channel: usize) -> Panels {
        let place = column * 9 * self.channels + (tap * self.channels + channel) * I::PANEL;
        self.gemm.packed_b(place, 9 * self.channels * I::PANEL)
    }

    /// Each of the 36 products prefetches a share of the weights that are transformed next.
    fn next_panels<I: Isa>(&self, [column, channel]: [usize; 2], point: usize) -> NextPanels {
        let floats = CHANNELS * I::PANEL * self.gemm.matmul.b_dtype.size() / size_of::<f32>();
        let (tap, quarter, length) = (point / 4, point % 4, floats / 4);
        let mut panels = self.weights_at::<I>(column, tap, channel);
        panels.start = panels.start.wrapping_add(quarter * length);
        let is_there = column < self.gemm.frame.size(self.gemm.matmul.n);
        NextPanels { panels, length: if is_there { length } else { 0 }, last: None }
    }

    /// Also finds each patch's [`Exceptions`].
    ///
    /// # Safety
    /// `to` has `pitch` floats for each point, with a row of channels for each patch.
    #[inline(never)]
    unsafe fn transform_inputs<I: Isa>(
        &self,
        isa: I,
        patches: &[Patch],
        (to, pitch): (*mut f32, usize),
        [direct, empty]: [&mut [OutputMask]; 2],
    ) {
        isa.vectorize(
            #[inline(always)]
            || {
                for (index, &[start, _, _, height, width]) in patches.iter().enumerate() {
                    // Past the edge the last pixel repeats. It has no part in the outputs that exist.
                    let ys: [_; 6] =
                        std::array::from_fn(|y| self.strides[IN_A].to(y.min(height + 1), 0));
                    let xs: [_; 6] =
                        std::array::from_fn(|x| self.strides[IN_A].to(0, x.min(width + 1)));
                    let mut energies = Energies::new(isa);
                    for channel in (0..self.channels).step_by(I::LANES) {
                        let from = self.gemm.a.as_ptr().wrapping_add(start + channel);
                        let to = to.wrapping_add(index * self.channels + channel);
                        let mut grid = [[isa.splat(0.0); 6]; 6];
                        for (y, row) in grid.iter_mut().enumerate() {
                            for (value, x) in row.iter_mut().zip(xs) {
                                // SAFETY: the pixel lies in the window of an output that exists.
                                *value = unsafe { load(isa, from.wrapping_offset(ys[y] + x)) };
                            }
                            energies.add_row(y, row);
                            *row = input_transform(isa, *row);
                        }
                        for x in 0..6 {
                            for (y, value) in
                                input_transform(isa, column_of::<I>(&grid, x)).iter().enumerate()
                            {
                                // SAFETY: passed on from the caller.
                                unsafe { store::<I>(*value, to.add((y * 6 + x) * pitch)) };
                            }
                        }
                    }
                    let found = match energies.exceptions([height, width]) {
                        Some(found) => found,
                        // SAFETY: these are the pixels that were just read.
                        None => unsafe { self.inspect(isa, start, [&ys, &xs]) },
                    };
                    (direct[index], empty[index]) = (found.direct, found.empty);
                }
            },
        );
    }

    /// # Safety
    /// Each sum of `start`, a `y` and an `x` is the offset of a pixel in the input.
    #[inline(always)]
    unsafe fn inspect<I: Isa>(
        &self,
        isa: I,
        start: usize,
        [ys, xs]: [&[isize; 6]; 2],
    ) -> Exceptions {
        let mut peaks = [isa.splat(0.0); 36];
        for (row, y) in peaks.chunks_exact_mut(6).zip(ys) {
            for channel in (0..self.channels).step_by(I::LANES) {
                let from = self.gemm.a.as_ptr().wrapping_add(start + channel).wrapping_offset(*y);
                for (peak, &x) in row.iter_mut().zip(xs) {
                    // SAFETY: passed on from the caller.
                    *peak = peak.max(unsafe { load(isa, from.wrapping_offset(x)) }.abs());
                }
            }
        }
        outliers::inspect(isa, &peaks)
    }

    /// Transforms the weights of some columns and channels to the six points of one row.
    ///
    /// # Safety
    /// The ranges are within the sizes and their limits, and `to` has six times [`WEIGHT_PITCH`] floats.
    #[inline(never)]
    unsafe fn transform_weights<I: Isa, T: Weight>(
        &self,
        isa: I,
        [columns, channels]: [Range<usize>; 2],
        row: usize,
        to: *mut f32,
    ) {
        let (length, tap) = (channels.len() * I::PANEL, self.channels * I::PANEL);
        isa.vectorize(
            #[inline(always)]
            || {
                let point = isa.splat([0.0, A, -A, B, -B, 0.0][row]);
                for (panel, column) in columns.step_by(I::PANEL).enumerate() {
                    let from = self.weights_at::<I>(column, 0, channels.start).start.cast::<T>();
                    for at in (0..length).step_by(I::LANES) {
                        let mut taps = [point; 3];
                        // SAFETY: passed on from the caller. Panels are whole.
                        unsafe {
                            for (x, value) in taps.iter_mut().enumerate() {
                                let [top, middle, bottom] = [x, x + 3, x + 6];
                                let from = from.add(at);
                                *value = T::load(
                                    isa,
                                    from.add(if row == 0 { top } else { bottom } * tap),
                                );
                                if (1..5).contains(&row) {
                                    *value =
                                        value.mul_add(point, T::load(isa, from.add(middle * tap)));
                                    *value =
                                        value.mul_add(point, T::load(isa, from.add(top * tap)));
                                }
                            }
                            for (x, value) in filter_transform(isa, taps).iter().enumerate() {
                                store::<I>(*value, to.add(x * WEIGHT_PITCH + panel * length + at));
                            }
                        }
                    }
                }
            },
        );
    }

    /// # Safety
    /// `sums` has `pitch` floats for each point, with [`COLUMNS`] for each patch. Nothing else
    /// touches these columns of the patches' output.
    #[inline(never)]
    unsafe fn transform_outputs<I: Isa>(
        &self,
        isa: I,
        (patches, empty): (&[Patch], &[OutputMask]),
        (sums, pitch): (*const f32, usize),
        columns: Range<usize>,
    ) {
        let Gemm { epilogue, output, .. } = self.gemm;
        isa.vectorize(
            #[inline(always)]
            || {
                for (index, patch @ &[_, start, _, height, width]) in patches.iter().enumerate() {
                    let place = |y, x| start.wrapping_add_signed(self.strides[IN_OUTPUT].to(y, x));
                    let empty = empty[index];
                    for column in columns.clone().step_by(I::LANES) {
                        let from = sums.wrapping_add(index * COLUMNS + column - columns.start);
                        let mut grid = [[isa.splat(0.0); 4]; 6];
                        for (y, row) in grid.iter_mut().enumerate() {
                            let mut points = [isa.splat(0.0); 6];
                            for (x, value) in points.iter_mut().enumerate() {
                                // SAFETY: passed on from the caller.
                                *value = unsafe { load(isa, from.add((y * 6 + x) * pitch)) };
                            }
                            *row = output_transform(isa, points);
                        }
                        for x in 0..width {
                            let values = output_transform(isa, column_of::<I>(&grid, x));
                            // Past the edge the last row repeats, and is stored twice.
                            let mut sums = [[values[0]], [values[1]], [values[2]], [values[3]]];
                            if height < 4 || empty != 0 {
                                for y in 0..4 {
                                    if y >= height {
                                        sums[y] = sums[y - 1];
                                    } else if outliers::has(empty, y, x) {
                                        // A product, so that a NaN among the weights still shows.
                                        sums[y][0] *= isa.splat(0.0);
                                    }
                                }
                            }
                            let rows = |all: *const f32, which: usize| {
                                let top = all.wrapping_add(patch[which] + column);
                                let at = |y: usize| {
                                    top.wrapping_offset(
                                        self.strides[which].to(y.min(height - 1), x),
                                    )
                                };
                                [at(0), at(1), at(2), at(3)]
                            };
                            let mut tile = Tile::of(isa, sums, I::LANES);
                            // SAFETY: the views were checked, and the columns are whole vectors.
                            unsafe {
                                tile.finish(
                                    epilogue,
                                    column,
                                    #[inline(always)]
                                    |all| rows(all, IN_RESIDUAL),
                                );
                                tile.store(rows(output.as_ptr(), IN_OUTPUT));
                            }
                        }
                    }
                    let Some(op) = epilogue.other_activation else { continue };
                    for pixel in 0..height * width {
                        let first = place(pixel / width, pixel % width) + columns.start;
                        // SAFETY: passed on from the caller.
                        math::apply_in_place(isa, op, unsafe { output.part(first, columns.len()) });
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn column_of<I: Isa>(grid: &[impl AsRef<[I::Vector]>; 6], x: usize) -> [I::Vector; 6] {
    let mut column = [grid[0].as_ref()[x]; 6];
    for (value, row) in column.iter_mut().zip(grid) {
        *value = row.as_ref()[x];
    }
    column
}

/// The polynomial with these coefficients, at each point.
#[inline(always)]
fn filter_transform<I: Isa>(isa: I, [g0, g1, g2]: [I::Vector; 3]) -> [I::Vector; 6] {
    let (a, b) = (g2.mul_add(isa.splat(A * A), g0), g2.mul_add(isa.splat(B * B), g0));
    let [plus_a, minus_a] = either_sign(isa, a, A, g1);
    let [plus_b, minus_b] = either_sign(isa, b, B, g1);
    [g0, plus_a, minus_a, plus_b, minus_b, g2]
}

/// For each point, the inputs weighted by the polynomial that is zero at all other finite points.
#[inline(always)]
fn input_transform<I: Isa>(isa: I, [d0, d1, d2, d3, d4, d5]: [I::Vector; 6]) -> [I::Vector; 6] {
    let (a, b) = (isa.splat(-A * A), isa.splat(-B * B));
    let (product, sum) = (isa.splat(A * A * B * B), isa.splat(-A * A - B * B));
    let [plus_a, minus_a] = either_sign(isa, d2.mul_add(b, d4), A, d1.mul_add(b, d3));
    let [plus_b, minus_b] = either_sign(isa, d2.mul_add(a, d4), B, d1.mul_add(a, d3));
    let zero = d0.mul_add(product, d2.mul_add(sum, d4));
    [zero, plus_a, minus_a, plus_b, minus_b, d1.mul_add(product, d3.mul_add(sum, d5))]
}

/// Output `i` weighs a point `p` by `pⁱ`, over the value there of the polynomial of [`input_transform`].
#[inline(always)]
fn output_transform<I: Isa>(isa: I, [m0, m1, m2, m3, m4, m5]: [I::Vector; 6]) -> [I::Vector; 4] {
    const OF_A: f32 = 1.0 / (2.0 * A * A * (A * A - B * B));
    const OF_B: f32 = 1.0 / (2.0 * B * B * (B * B - A * A));
    let (even_a, odd_a) = ((m1 + m2) * isa.splat(OF_A), (m1 - m2) * isa.splat(OF_A * A));
    let (even_b, odd_b) = ((m3 + m4) * isa.splat(OF_B), (m3 - m4) * isa.splat(OF_B * B));
    let (a, b) = (isa.splat(A * A), isa.splat(B * B));
    [
        m0.mul_add(isa.splat(1.0 / (A * A * B * B)), even_a + even_b),
        odd_a + odd_b,
        even_a.mul_add(a, even_b * b),
        odd_a.mul_add(a, odd_b.mul_add(b, m5)),
    ]
}

/// `even ± point * odd`
#[inline(always)]
fn either_sign<I: Isa>(isa: I, even: I::Vector, point: f32, odd: I::Vector) -> [I::Vector; 2] {
    [odd.mul_add(isa.splat(point), even), odd.mul_add(isa.splat(-point), even)]
}

#[cfg(test)]
mod tests {
    use crate::backend::cases::THREE_BY_THREE;

    #[test]
    fn the_table_of_cases_takes_this_path() {
        for [images, height, width, inputs, outputs] in THREE_BY_THREE {
            let sizes = [images * height * width, height, width, inputs, outputs];
            assert!(super::patches_if_faster(sizes).is_some(), "{sizes:?}");
        }
    }
}
