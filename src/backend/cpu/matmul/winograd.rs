//! Convolutions by 3×3 with a quarter of the multiplications: Winograd's F(4×4, 3×3).
//!
//! A patch of 6×6 inputs and each 3×3 of weights are evaluated at 36 points. Each point is then a
//! matrix product over the channels, from which 4×4 outputs are interpolated. The weights are
//! evaluated anew in each run, while they are in the cache, so a bank holds nothing more.
//! Outputs that [a far larger neighbour](outliers) would spoil are computed directly instead.
#![allow(unsafe_code)]

use super::gemm::{BLOCK_ROWS, Job, cost};
use super::macrokernel::{Block, DENSE, Row, Upcoming, WIDEST_TILE};
use super::operands::Panels;
use super::outliers::{self, Energies, Exceptions, Outputs};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::math;
use crate::backend::cpu::simd::{LINE, load, store};
use crate::backend::cpu::strided::position;
use crate::backend::cpu::threads::{Crew, MOST_SCRATCH_ROWS, Scratch, ScratchRow, carve};
use crate::compile::kernel::View;
use fearless_simd::{SimdBase, SimdFloat};
use std::ops::Range;

/// Along each axis the points are 0, ±A, ±B and infinity. These round less than 1 and 2 do.
const A: f32 = 0.625;
const B: f32 = 1.5;
const POINTS: usize = 36;
/// The input and output channels of the weights that are evaluated at a time.
const DEPTH: usize = 64;
const COLUMNS: usize = WIDEST_TILE;
/// Between the points of a buffer. A power of two would put them all in one set of the cache.
const WEIGHT_PITCH: usize = DEPTH * COLUMNS + LINE;

/// Whether it is faster this way, which depends on the shape alone. If so, it is done.
#[inline(never)]
pub(super) fn try_run<I: Isa>(isa: I, job: &Job, crew: &mut Crew) -> bool {
    let Job { product, frame, .. } = *job;
    let Some([height, width]) = product.three_by_three.map(|sides| sides.map(|x| frame.size(x)))
    else {
        return false;
    };
    let (m, channels, n) =
        (frame.size(product.m), frame.size(product.k) / 9, frame.size(product.n));
    let Some([patches, most]) = patches_if_faster([m, height, width, channels, n]) else {
        return false;
    };
    let steps = |view| Steps::of(view, job, width);
    let addend = job.finish.addend.map_or(Steps::default(), |addend| steps(addend.1));
    let steps = [steps(&product.a), steps(&product.output), addend];
    let plan = Plan { job, height, width, channels, steps };

    let (cost, strips) = (cost(product, frame), n.div_ceil(COLUMNS));
    let (threads, mut blocks) = (crew.threads_for(cost), patches.div_ceil(most));
    // Each block evaluates its weights and each group of columns its inputs, which costs less.
    let groups = if blocks < threads { threads.div_ceil(blocks).min(strips) } else { 1 };
    if !(blocks * groups).is_multiple_of(threads) {
        blocks = blocks.next_multiple_of(threads).min(patches);
    }
    crew.each(cost, blocks * groups, |task, scratch| {
        let (block, group) = (task / groups, task % groups);
        let columns = [group, group + 1].map(|group| n.min(strips * group / groups * COLUMNS));
        let patches = patches * block / blocks..patches * (block + 1) / blocks;
        // SAFETY: the ranges lie within the sizes, and no other task has this block.
        unsafe { plan.block(isa, patches, columns[0]..columns[1], scratch) };
    });
    true
}

/// Their number, and the most that fit the scratch.
fn patches_if_faster([m, height, width, channels, n]: [usize; 5]) -> Option<[usize; 2]> {
    let patches = m / (height * width) * height.div_ceil(4) * width.div_ceil(4);
    let room =
        MOST_SCRATCH_ROWS * size_of::<ScratchRow>() / 4 - 6 * WEIGHT_PITCH - 4 * POINTS * LINE;
    let most = room / (POINTS * (channels + COLUMNS) + 2 * size_of::<Row>());
    // In multiply-adds for each pair of channels, with the evaluations' share as measured.
    let cost = || (52 + 1400 / channels.min(n)) * patches + 170 * patches.div_ceil(most);
    (most > 0 && height.min(width) > 1 && cost() <= 9 * m).then_some([patches, most])
}

/// From a pixel to the one below it, and to the one beside it.
#[derive(Clone, Copy, Default)]
struct Steps([isize; 2]);

impl Steps {
    fn of(view: &View, job: &Job, width: usize) -> Self {
        let [first, below, beside] = [0, width, 1].map(|row| position(view, job.frame, row));
        Self([below, beside].map(|other| other.wrapping_sub(first) as isize))
    }

    #[inline(always)]
    fn to(self, y: usize, x: usize) -> isize {
        y as isize * self.0[0] + x as isize * self.0[1]
    }
}

struct Plan<'a> {
    job: &'a Job<'a>,
    height: usize,
    width: usize,
    channels: usize,
    /// In the input, the output and the addend.
    steps: [Steps; 3],
}

/// Where its first pixel is in those three, and then how many lines and pixels of output it has.
type Patch = [usize; 5];

impl Plan<'_> {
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
        let (patches, rows): (&mut [Patch], &mut [Row]) =
            (carve(&mut scratch, count), carve(&mut scratch, count));
        let [direct, empty] = [(); 2].map(|()| carve::<Outputs>(&mut scratch, count));
        let (mut buffers, [input_pitch, sum_pitch]) =
            (&mut *scratch, [channels, COLUMNS].map(|length| count * length + LINE));
        let [inputs, sums, weights] = [POINTS * input_pitch, POINTS * sum_pitch, 6 * WEIGHT_PITCH]
            .map(|length| carve::<f32>(&mut buffers, length).as_mut_ptr());
        for (own, index) in range.enumerate() {
            (patches[own], rows[own]) = (self.patch(index), [own * channels, own * COLUMNS, 0]);
        }
        // SAFETY: the job's views were checked, and the buffers were carved to these sizes.
        unsafe { self.evaluate_inputs(isa, patches, (inputs, input_pitch), [direct, empty]) };
        for column in columns.clone().step_by(COLUMNS) {
            let width = COLUMNS.min(columns.end - column);
            for first in (0..channels).step_by(DEPTH) {
                let depth = DEPTH.min(channels - first);
                let next = if first + depth < channels {
                    [column, first + depth]
                } else {
                    [column + width, 0]
                };
                for point in 0..POINTS {
                    let b = weights.wrapping_add(point % 6 * WEIGHT_PITCH);
                    let block = Block {
                        a: inputs.wrapping_add(point * input_pitch + first),
                        rows,
                        strides: &DENSE[..depth],
                        b: Panels { start: b, stride: depth * I::PANEL },
                        pitch: I::PANEL as isize,
                        is_output_cold: false,
                        upcoming: self.upcoming::<I>(next, point),
                        output: sums.wrapping_add(point * sum_pitch),
                        columns: 0..width,
                        resumes: first > 0,
                        finish: None,
                    };
                    // SAFETY: as above, and a line of points is evaluated before its products.
                    unsafe {
                        if point % 6 == 0 {
                            let part = [column..column + width, first..first + depth];
                            self.evaluate_weights(isa, part, point / 6, weights);
                        }
                        block.run(isa);
                    }
                }
            }
            // SAFETY: as above, and the caller vouches for the output.
            unsafe {
                self.interpolate(isa, (patches, empty), (sums, sum_pitch), column..column + width)
            };
        }
        if direct.iter().any(|&outputs| outputs != 0) {
            // SAFETY: passed on from the caller. The buffers are no longer in use.
            unsafe { self.redo(isa, (patches, direct), columns, scratch) };
        }
    }

    /// Computes some outputs of each patch again, as any other convolution's.
    ///
    /// # Safety
    /// As for [`block`](Self::block).
    #[cold]
    unsafe fn redo<I: Isa>(
        &self,
        isa: I,
        (patches, direct): (&[Patch], &[Outputs]),
        columns: Range<usize>,
        mut scratch: &mut [u64],
    ) {
        let shifts = [0, columns.start, columns.start];
        let mut waiting = patches.iter().zip(direct).flat_map(|(patch, &direct)| {
            let [.., lines, pixels] = *patch;
            let places = (0..lines).flat_map(move |y| (0..pixels).map(move |x| (y, x)));
            places.filter(move |&(y, x)| outliers::has(direct, y, x)).map(|(y, x)| -> Row {
                std::array::from_fn(|which| {
                    (patch[which] + shifts[which]).wrapping_add_signed(self.steps[which].to(y, x))
                })
            })
        });
        let rows: &mut [Row] = carve(&mut scratch, BLOCK_ROWS);
        loop {
            let mut count = 0;
            for row in waiting.by_ref().take(BLOCK_ROWS) {
                (rows[count], count) = (row, count + 1);
            }
            if count == 0 {
                return;
            }
            #[cfg(test)]
            outliers::tests::DIRECT.set(outliers::tests::DIRECT.get() + count);
            // SAFETY: these outputs exist, and the caller vouches for them.
            unsafe { self.job.rows(isa, 0, &rows[..count], columns.clone(), scratch) };
        }
    }

    fn patch(&self, index: usize) -> Patch {
        let Self { job: Job { product, frame, finish, .. }, height, width, .. } = *self;
        let (down, across) = (height.div_ceil(4), width.div_ceil(4));
        let (image, y, x) = (index / across / down, index / across % down * 4, index % across * 4);
        let start = |view| position(view, frame, (image * height + y) * width + x);
        let addend = finish.addend.map_or(0, |addend| start(addend.1));
        [start(&product.a), start(&product.output), addend, 4.min(height - y), 4.min(width - x)]
    }

    /// Of one panel of the packed weights.
    #[inline(always)]
    fn weights_at<I: Isa>(&self, column: usize, tap: usize, channel: usize) -> *const f32 {
        let place = column * 9 * self.channels + (tap * self.channels + channel) * I::PANEL;
        self.job.b.as_ptr().wrapping_add(place)
    }

    /// Each of the products asks for a share of the weights that are evaluated next.
    fn upcoming<I: Isa>(&self, [column, channel]: [usize; 2], point: usize) -> Upcoming {
        let (tap, quarter, length) = (point / 4, point % 4, DEPTH * I::PANEL / 4);
        let start = self.weights_at::<I>(column, tap, channel).wrapping_add(quarter * length);
        let is_there = column < self.job.frame.size(self.job.product.n);
        let panels = Panels { start, stride: 9 * self.channels * I::PANEL };
        Upcoming { panels, length: if is_there { length } else { 0 }, last: None }
    }

    /// Also finds each patch's [`Exceptions`].
    ///
    /// # Safety
    /// `to` has `pitch` floats for each point, with a row of channels for each patch.
    #[inline(never)]
    unsafe fn evaluate_inputs<I: Isa>(
        &self,
        isa: I,
        patches: &[Patch],
        (to, pitch): (*mut f32, usize),
        [direct, empty]: [&mut [Outputs]; 2],
    ) {
        isa.enter(
            #[inline(always)]
            || {
                for (index, &[start, _, _, lines, pixels]) in patches.iter().enumerate() {
                    // Past the edge the last pixel repeats. It has no part in the outputs that exist.
                    let ys: [_; 6] = std::array::from_fn(|y| self.steps[0].to(y.min(lines + 1), 0));
                    let xs: [_; 6] =
                        std::array::from_fn(|x| self.steps[0].to(0, x.min(pixels + 1)));
                    let mut energies = Energies::new(isa);
                    for channel in (0..self.channels).step_by(I::LANES) {
                        let from = self.job.a.as_ptr().wrapping_add(start + channel);
                        let to = to.wrapping_add(index * self.channels + channel);
                        let mut grid = [[isa.splat(0.0); 6]; 6];
                        for (y, line) in grid.iter_mut().enumerate() {
                            for (value, x) in line.iter_mut().zip(xs) {
                                // SAFETY: it lies in the window of an output that exists.
                                *value = unsafe { load(isa, from.wrapping_offset(ys[y] + x)) };
                            }
                            energies.add_line(y, line);
                            *line = evaluate(isa, *line);
                        }
                        for x in 0..6 {
                            for (y, value) in
                                evaluate(isa, column_of::<I>(&grid, x)).iter().enumerate()
                            {
                                // SAFETY: passed on from the caller.
                                unsafe { store::<I>(*value, to.add((y * 6 + x) * pitch)) };
                            }
                        }
                    }
                    let found = match energies.exceptions([lines, pixels]) {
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
    /// Each sum of `start`, a `y` and an `x` is the place of a pixel in the input.
    #[inline(always)]
    unsafe fn inspect<I: Isa>(
        &self,
        isa: I,
        start: usize,
        [ys, xs]: [&[isize; 6]; 2],
    ) -> Exceptions {
        let mut peaks = [isa.splat(0.0); 36];
        for (line, y) in peaks.chunks_exact_mut(6).zip(ys) {
            for channel in (0..self.channels).step_by(I::LANES) {
                let from = self.job.a.as_ptr().wrapping_add(start + channel).wrapping_offset(*y);
                for (peak, &x) in line.iter_mut().zip(xs) {
                    // SAFETY: passed on from the caller.
                    *peak = peak.max(unsafe { load(isa, from.wrapping_offset(x)) }.abs());
                }
            }
        }
        outliers::inspect(isa, &peaks)
    }

    /// Evaluates some columns and channels at the six points of one line.
    ///
    /// # Safety
    /// The ranges are within the sizes and their limits, and `to` has six times [`WEIGHT_PITCH`] floats.
    #[inline(never)]
    unsafe fn evaluate_weights<I: Isa>(
        &self,
        isa: I,
        [columns, channels]: [Range<usize>; 2],
        line: usize,
        to: *mut f32,
    ) {
        let (length, tap) = (channels.len() * I::PANEL, self.channels * I::PANEL);
        isa.enter(
            #[inline(always)]
            || {
                let point = isa.splat([0.0, A, -A, B, -B, 0.0][line]);
                for (panel, column) in columns.step_by(I::PANEL).enumerate() {
                    let from = self.weights_at::<I>(column, 0, channels.start);
                    for at in (0..length).step_by(I::LANES) {
                        let mut taps = [point; 3];
                        // SAFETY: passed on from the caller. Panels are whole.
                        unsafe {
                            for (x, value) in taps.iter_mut().enumerate() {
                                let [top, middle, bottom] = [x, x + 3, x + 6];
                                let from = from.add(at);
                                *value =
                                    load(isa, from.add(if line == 0 { top } else { bottom } * tap));
                                if (1..5).contains(&line) {
                                    *value =
                                        value.mul_add(point, load(isa, from.add(middle * tap)));
                                    *value = value.mul_add(point, load(isa, from.add(top * tap)));
                                }
                            }
                            for (x, value) in evaluate_taps(isa, taps).iter().enumerate() {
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
    unsafe fn interpolate<I: Isa>(
        &self,
        isa: I,
        (patches, empty): (&[Patch], &[Outputs]),
        (sums, pitch): (*const f32, usize),
        columns: Range<usize>,
    ) {
        let Job { finish, output, .. } = self.job;
        isa.enter(
            #[inline(always)]
            || {
                for (index, &[_, start, addend, lines, pixels]) in patches.iter().enumerate() {
                    let place = |y, x| start.wrapping_add_signed(self.steps[1].to(y, x));
                    let empty = empty[index];
                    for column in columns.clone().step_by(I::LANES) {
                        let from = sums.wrapping_add(index * COLUMNS + column - columns.start);
                        let mut grid = [[isa.splat(0.0); 4]; 6];
                        for (y, line) in grid.iter_mut().enumerate() {
                            let mut points = [isa.splat(0.0); 6];
                            for (x, value) in points.iter_mut().enumerate() {
                                // SAFETY: passed on from the caller.
                                *value = unsafe { load(isa, from.add((y * 6 + x) * pitch)) };
                            }
                            *line = interpolate(isa, points);
                        }
                        for x in 0..pixels {
                            let values = interpolate(isa, column_of::<I>(&grid, x));
                            for (y, value) in values.into_iter().enumerate().take(lines) {
                                let addend = addend.wrapping_add_signed(self.steps[2].to(y, x));
                                let mut value = [value];
                                if empty != 0 && outliers::has(empty, y, x) {
                                    // A product, so that a NaN among the weights still shows.
                                    value[0] *= isa.splat(0.0);
                                }
                                finish.vectors(
                                    isa,
                                    &mut value,
                                    [column, addend + column],
                                    I::LANES,
                                );
                                // SAFETY: the views were checked, and the columns are whole vectors.
                                unsafe {
                                    store::<I>(value[0], output.as_ptr().add(place(y, x) + column))
                                };
                            }
                        }
                    }
                    let Some(op) = finish.other_activation else { continue };
                    for pixel in 0..lines * pixels {
                        let first = place(pixel / pixels, pixel % pixels) + columns.start;
                        // SAFETY: passed on from the caller.
                        math::apply_in_place(isa, op, unsafe { output.part(first, columns.len()) });
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn column_of<I: Isa>(grid: &[impl AsRef<[I::Floats]>; 6], x: usize) -> [I::Floats; 6] {
    let mut column = [grid[0].as_ref()[x]; 6];
    for (value, line) in column.iter_mut().zip(grid) {
        *value = line.as_ref()[x];
    }
    column
}

/// The polynomial with these coefficients, at each point.
#[inline(always)]
fn evaluate_taps<I: Isa>(isa: I, [g0, g1, g2]: [I::Floats; 3]) -> [I::Floats; 6] {
    let (a, b) = (g2.mul_add(isa.splat(A * A), g0), g2.mul_add(isa.splat(B * B), g0));
    let [plus_a, minus_a] = either_sign(isa, a, A, g1);
    let [plus_b, minus_b] = either_sign(isa, b, B, g1);
    [g0, plus_a, minus_a, plus_b, minus_b, g2]
}

/// For each point, the inputs weighted by the polynomial that is zero at all other finite points.
#[inline(always)]
fn evaluate<I: Isa>(isa: I, [d0, d1, d2, d3, d4, d5]: [I::Floats; 6]) -> [I::Floats; 6] {
    let (a, b) = (isa.splat(-A * A), isa.splat(-B * B));
    let (product, sum) = (isa.splat(A * A * B * B), isa.splat(-A * A - B * B));
    let [plus_a, minus_a] = either_sign(isa, d2.mul_add(b, d4), A, d1.mul_add(b, d3));
    let [plus_b, minus_b] = either_sign(isa, d2.mul_add(a, d4), B, d1.mul_add(a, d3));
    let zero = d0.mul_add(product, d2.mul_add(sum, d4));
    [zero, plus_a, minus_a, plus_b, minus_b, d1.mul_add(product, d3.mul_add(sum, d5))]
}

/// Output `i` weighs a point `p` by `pⁱ`, over the value there of the polynomial of [`evaluate`].
#[inline(always)]
fn interpolate<I: Isa>(isa: I, [m0, m1, m2, m3, m4, m5]: [I::Floats; 6]) -> [I::Floats; 4] {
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
fn either_sign<I: Isa>(isa: I, even: I::Floats, point: f32, odd: I::Floats) -> [I::Floats; 2] {
    [odd.mul_add(isa.splat(point), even), odd.mul_add(isa.splat(-point), even)]
}

#[cfg(test)]
mod tests {
    use crate::backend::cases::THREE_BY_THREE;

    #[test]
    fn the_table_of_cases_comes_this_way() {
        for [images, height, width, inputs, outputs] in THREE_BY_THREE {
            let sizes = [images * height * width, height, width, inputs, outputs];
            assert!(super::patches_if_faster(sizes).is_some(), "{sizes:?}");
        }
    }
}
