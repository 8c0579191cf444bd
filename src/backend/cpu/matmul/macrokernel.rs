//! The macro-kernel: walks a block that fits the caches in tiles that fit the registers.
#![allow(unsafe_code)]

use super::microkernel::{RUN, Tile};
use super::panels::{Panels, Prefetch};
use crate::backend::cpu::epilogue::BoundEpilogue;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::narrow::Weight;
use crate::backend::cpu::simd::{CACHE_LINE, prefetch, prefetch_to_write};

/// The rows of a tile. They fill 16 registers at two vectors to a row, and 32 at four.
pub(crate) const MR: usize = 6;
/// A tile that is one vector wide needs more rows, to hide the latency of a multiply-add.
const NARROW_MR: usize = 8;
pub(crate) const MAX_NR: usize = 64;

/// Where a row starts, indexed by [`IN_A`], [`IN_OUTPUT`] and [`IN_RESIDUAL`].
pub(crate) type RowOffsets = [usize; 3];
pub(super) const IN_A: usize = 0;
pub(super) const IN_OUTPUT: usize = 1;
pub(super) const IN_RESIDUAL: usize = 2;

/// The longest block of `k`.
pub(crate) const KC: usize = 512;

/// A tile of this many steps takes about as long as a cache miss.
const MIN_STEPS_TO_FETCH: usize = 48;

/// The strides of a contiguous row.
pub(crate) static UNIT_STRIDES: [isize; KC] = [1; KC];

pub(crate) struct MacroKernel<'a> {
    pub(crate) a: *const f32,
    pub(crate) rows: &'a [RowOffsets],
    /// The step from each element of a row of A to the next. The last step is not taken.
    pub(crate) strides: &'a [isize],
    /// B at the block's first column, with a row for each stride.
    pub(crate) b: Panels,
    /// The row stride of B.
    pub(crate) ldb: isize,
    pub(crate) next_panels: NextPanels,
    pub(crate) output: *mut f32,
    /// Whether the output and the residual are worth prefetching.
    pub(crate) is_output_cold: bool,
    /// The columns count from the starts of the rows.
    pub(crate) columns: std::ops::Range<usize>,
    /// Whether the product is added to the output (beta is 1).
    pub(crate) accumulates: bool,
    /// The epilogue, with the column of its buffers at which the rows start.
    pub(crate) epilogue: Option<(&'a BoundEpilogue<'a>, usize)>,
}

/// Weights come from DRAM, so the next panels of B are prefetched while a strip is computed.
#[derive(Clone, Copy)]
pub(crate) struct NextPanels {
    /// The panels that the block's first strip prefetches.
    pub(crate) panels: Panels,
    /// The floats to prefetch from each panel.
    pub(crate) length: usize,
    /// What the last strip prefetches, if that is not simply the next panels.
    pub(crate) last: Option<*const f32>,
}

impl NextPanels {
    pub(crate) const NONE: Self =
        Self { panels: Panels { start: std::ptr::null(), stride: 0 }, length: 0, last: None };
}

/// The columns of a tile.
pub(crate) const fn nr<I: Isa>() -> usize {
    if I::REGISTERS == 32 { 2 * I::PANEL } else { I::PANEL }
}

impl MacroKernel<'_> {
    /// # Safety
    /// Every address that the fields describe is valid, the panels for whole vectors, and nothing
    /// else touches those of the output.
    pub(crate) unsafe fn run<I: Isa>(&self, isa: I) {
        let (nr, mut column) = (nr::<I>(), self.columns.start);
        while column < self.columns.end {
            // Five vectors are quicker as two and three than as four and one.
            let (left, panel) =
                (self.columns.end - column, (column - self.columns.start) / I::PANEL);
            let width = if left.div_ceil(I::LANES) == 5 { I::PANEL } else { nr.min(left) };
            let b = Panels { start: self.b.start.wrapping_add(panel * self.b.stride), ..self.b };
            let NextPanels { panels, last, .. } = self.next_panels;
            let next = last.filter(|_| column + width == self.columns.end);
            let next = next.unwrap_or(panels.start.wrapping_add(panel * panels.stride));
            let strip = Strip { block: self, b, next, column, width };
            // SAFETY: passed on from the caller.
            unsafe {
                match width.div_ceil(I::LANES) {
                    1 => strip.run::<I, f32, 1>(isa),
                    3 if const { I::REGISTERS == 32 } => strip.run::<I, f32, 3>(isa),
                    4 if const { I::REGISTERS == 32 } => strip.run::<I, f32, 4>(isa),
                    _ => strip.run::<I, f32, 2>(isa),
                }
            }
            column += width;
        }
    }

    /// Runs one strip of the full width, whose B is of a narrow type and is widened in registers.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    pub(crate) unsafe fn run_narrow<I: Isa, T: Weight>(&self, isa: I) {
        let next = self.next_panels.last.unwrap_or(self.next_panels.panels.start);
        let (column, width) = (self.columns.start, self.columns.len());
        let strip = Strip { block: self, b: self.b, next, column, width };
        // SAFETY: passed on from the caller.
        unsafe {
            if const { I::REGISTERS == 32 } {
                strip.run::<I, T, 4>(isa)
            } else {
                strip.run::<I, T, 2>(isa)
            }
        }
    }
}

/// A strip of columns one tile wide, whose part of B stays in L1.
struct Strip<'a> {
    block: &'a MacroKernel<'a>,
    b: Panels,
    /// The start of the weights that this strip prefetches.
    next: *const f32,
    column: usize,
    width: usize,
}

impl Strip<'_> {
    /// # Safety
    /// As for [`MacroKernel::run`]. `VECTORS` is the width in vectors, rounded up.
    #[inline(never)]
    unsafe fn run<I: Isa, T: Weight, const VECTORS: usize>(&self, isa: I) {
        isa.vectorize(
            #[inline(always)]
            || {
                let has_runs = 2 * VECTORS * I::LANES <= nr::<I>() && has_runs(self.block.strides);
                let is_f32 = size_of::<T>() == size_of::<f32>();
                let tallest = if VECTORS == 1 && is_f32 { NARROW_MR } else { MR };
                let (mut left, tiles) = (self.block.rows, self.block.rows.len().div_ceil(tallest));
                let NextPanels { panels, length, .. } = self.block.next_panels;
                // Successive tiles prefetch alternate panels.
                let (count, kc) = (nr::<I>() / I::PANEL, self.block.strides.len());
                let step =
                    if length > 0 { length.div_ceil((tiles / count).max(1) * kc) } else { 0 };
                for index in 0..tiles {
                    // A last tile of one or two rows would have too few sums to hide their latency.
                    let is_ragged = (tallest + 1..=tallest + 2).contains(&left.len());
                    let height = if is_ragged { tallest - 2 } else { tallest.min(left.len()) };
                    let rows;
                    (rows, left) = left.split_at(height);
                    let done = index / count * kc * step;
                    let fetch = match done < length {
                        true => Prefetch {
                            start: self.next.wrapping_add(index % count * panels.stride + done),
                            step,
                        },
                        // The hardware does not follow the rows of a B that is read in place. So the
                        // first tiles each fetch a line of every row of the next strip.
                        false
                            if I::LANES == CACHE_LINE
                                && index < VECTORS
                                && self.block.ldb > MAX_NR as isize =>
                        {
                            Prefetch {
                                start: self.b.start.wrapping_add((VECTORS + index) * CACHE_LINE),
                                step: self.block.ldb as usize,
                            }
                        }
                        false => Prefetch { start: self.b.start, step: 0 },
                    };
                    let fetch = (fetch, has_runs);
                    // SAFETY: passed on from the caller.
                    unsafe {
                        if const { size_of::<T>() < size_of::<f32>() } {
                            // Reading B is most of the work here, so half as many variants do.
                            match rows.len() {
                                1 | 2 => self.tile::<I, T, 2, VECTORS>(isa, rows, fetch),
                                3 | 4 => self.tile::<I, T, 4, VECTORS>(isa, rows, fetch),
                                _ => self.tile::<I, T, MR, VECTORS>(isa, rows, fetch),
                            }
                        } else {
                            match rows.len() {
                                1 => self.tile::<I, T, 1, VECTORS>(isa, rows, fetch),
                                2 => self.tile::<I, T, 2, VECTORS>(isa, rows, fetch),
                                3 => self.tile::<I, T, 3, VECTORS>(isa, rows, fetch),
                                4 => self.tile::<I, T, 4, VECTORS>(isa, rows, fetch),
                                5 => self.tile::<I, T, 5, VECTORS>(isa, rows, fetch),
                                7.. if const { VECTORS == 1 } => {
                                    self.tile::<I, T, NARROW_MR, VECTORS>(isa, rows, fetch)
                                }
                                _ => self.tile::<I, T, MR, VECTORS>(isa, rows, fetch),
                            }
                        }
                    }
                }
            },
        );
    }

    /// # Safety
    /// As for [`run`](Self::run), with `ROWS` rows. For a narrow B or tile there may be one fewer, and
    /// the last row is then computed twice.
    #[inline(always)]
    unsafe fn tile<I: Isa, T: Weight, const ROWS: usize, const VECTORS: usize>(
        &self,
        isa: I,
        rows: &[RowOffsets],
        (fetch, has_runs): (Prefetch, bool),
    ) {
        let is_narrow = size_of::<T>() < size_of::<f32>() || ROWS == NARROW_MR;
        let (block, rows) = (self.block, if is_narrow { rows } else { &rows[..ROWS] });
        let stride = self.b.stride * (size_of::<f32>() / size_of::<T>());
        let b = Panels { start: self.b.start.cast::<T>(), stride };
        let starts = |base: *const f32, which: usize| row_starts::<ROWS>(rows, base, which);
        let output = block.output.wrapping_add(self.column);
        let residual = block.epilogue.and_then(|(epilogue, _)| epilogue.residual);
        let residual = residual.map(|(residual, _)| residual.as_ptr().wrapping_add(self.column));
        if block.is_output_cold {
            // A tile of few steps ends before its own lines could come, so it fetches the next strip's.
            let (width, is_short) = (VECTORS * I::LANES, block.strides.len() < MIN_STEPS_TO_FETCH);
            let ahead = if is_short { width } else { 0 };
            prefetch_rows(starts(output.wrapping_add(ahead), IN_OUTPUT), width, prefetch_to_write);
            if let Some(residual) = residual {
                prefetch_rows(starts(residual.wrapping_add(ahead), IN_RESIDUAL), width, prefetch);
            }
        }
        let mut tile = Tile::<I, ROWS, VECTORS>::zeros(isa, self.width);
        // SAFETY: the caller vouches for the operands.
        unsafe {
            let a = (&starts(block.a, IN_A), block.strides);
            tile.accumulate(a, (b, block.ldb), fetch, has_runs && ROWS >= MR);
            if block.accumulates {
                tile.combine(
                    starts(output, IN_OUTPUT),
                    #[inline(always)]
                    |a, b| a + b,
                );
            }
            if let Some((epilogue, first_column)) = block.epilogue {
                tile.finish(
                    epilogue,
                    first_column + self.column,
                    #[inline(always)]
                    |all| starts(all.wrapping_add(self.column), IN_RESIDUAL),
                );
            }
            tile.store(starts(output, IN_OUTPUT));
        }
    }
}

/// Whether the elements of a row come in contiguous runs of [`RUN`], but for a last, shorter one.
#[inline(always)]
fn has_runs(strides: &[isize]) -> bool {
    let is_contiguous = |run: &[isize; RUN]| run[..RUN - 1].iter().all(|&stride| stride == 1);
    strides.as_ptr() == UNIT_STRIDES.as_ptr() || strides.as_chunks().0.iter().all(is_contiguous)
}

/// Where each row of a tile starts. A plain loop is inlined in every build, and `array::from_fn` is not.
#[inline(always)]
fn row_starts<const ROWS: usize>(
    rows: &[RowOffsets],
    base: *const f32,
    which: usize,
) -> [*const f32; ROWS] {
    let mut starts = [base; ROWS];
    #[allow(clippy::needless_range_loop)]
    for row in 0..ROWS {
        starts[row] = base.wrapping_add(rows[row.min(rows.len() - 1)][which]);
    }
    starts
}

#[inline(always)]
fn prefetch_rows<const ROWS: usize>(
    rows: [*const f32; ROWS],
    width: usize,
    prefetch: impl Fn(*const f32),
) {
    #[allow(clippy::needless_range_loop)]
    for row in 0..ROWS {
        for line in 0..width.div_ceil(CACHE_LINE) {
            prefetch(rows[row].wrapping_add(line * CACHE_LINE));
        }
    }
}
