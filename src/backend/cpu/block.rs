//! A block of a matrix product that fits the caches, cut into tiles that fit the registers.
#![allow(unsafe_code)]

use super::epilogue::Finish;
use super::isa::Isa;
use super::tile::{Panels, Tile, prefetch};

/// With two vectors to a row that fills 16 registers, and with four it fills 32.
pub(super) const TILE_ROWS: usize = 6;
pub(super) const WIDEST_TILE: usize = 64;
/// Floats in a cache line.
const LINE: usize = 16;

/// Where a row starts in the left operand, the output and the addend.
pub(super) type Row = [usize; 3];
/// From the start of a row of the left operand, where some of its elements start, and how many.
pub(super) type Stretch = [isize; 2];

pub(super) struct Block<'a> {
    pub(super) a: *const f32,
    pub(super) rows: &'a [Row],
    pub(super) stretches: &'a [Stretch],
    /// Between the elements of a stretch.
    pub(super) stride: isize,
    /// At the block's first column, with a row for each element of the stretches.
    pub(super) b: Panels,
    pub(super) depth: usize,
    pub(super) output: *mut f32,
    /// From the starts of the rows.
    pub(super) columns: std::ops::Range<usize>,
    /// Adds to what the output holds.
    pub(super) resumes: bool,
    /// With the column in its buffers at which the rows start.
    pub(super) finish: Option<(&'a Finish<'a>, usize)>,
}

impl Block<'_> {
    /// # Safety
    /// Every place that the fields describe is valid, the panels for whole vectors, and nothing
    /// else touches those of the output.
    pub(super) unsafe fn run<I: Isa>(&self, isa: I) {
        let tile_columns = if I::LANES == 16 { 2 * I::PANEL } else { I::PANEL };
        for column in self.columns.clone().step_by(tile_columns) {
            let (width, panel) = (
                tile_columns.min(self.columns.end - column),
                (column - self.columns.start) / I::PANEL,
            );
            let b = Panels { start: self.b.start.wrapping_add(panel * self.b.stride), ..self.b };
            // After the last strip comes the first again, deeper down.
            let next = match column + width < self.columns.end {
                true => b.start.wrapping_add(tile_columns / I::PANEL * b.stride),
                false => self.b.start.wrapping_add(self.depth * I::PANEL),
            };
            let strip = Strip { block: self, b, next, column, width };
            // SAFETY: passed on from the caller.
            unsafe {
                match width.div_ceil(I::LANES) {
                    1 => strip.run::<I, 1>(isa),
                    3 if I::LANES == 16 => strip.run::<I, 3>(isa),
                    4 if I::LANES == 16 => strip.run::<I, 4>(isa),
                    _ => strip.run::<I, 2>(isa),
                }
            }
        }
    }
}

/// Columns one tile wide, whose part of the right operand stays in the first-level cache.
struct Strip<'a> {
    block: &'a Block<'a>,
    b: Panels,
    /// Where the next strip's part of the right operand starts.
    next: *const f32,
    column: usize,
    width: usize,
}

impl Strip<'_> {
    /// # Safety
    /// As for [`Block::run`]. `VECTORS` is the width in vectors, rounded up.
    #[inline(never)]
    unsafe fn run<I: Isa, const VECTORS: usize>(&self, isa: I) {
        isa.enter(
            #[inline(always)]
            || {
                let tiles = self.block.rows.chunks(TILE_ROWS);
                // Weights come from memory. Each tile fetches a share of the next strip's meanwhile.
                let share = (self.block.depth * I::PANEL / LINE).div_ceil(tiles.len()).min(32);
                for (index, rows) in tiles.enumerate() {
                    for line in index * share..(index + 1) * share {
                        for panel in 0..VECTORS.div_ceil(2) {
                            prefetch(self.next.wrapping_add(panel * self.b.stride + line * LINE));
                        }
                    }
                    // SAFETY: passed on from the caller.
                    unsafe {
                        match rows.len() {
                            1 => self.tile::<I, 1, VECTORS>(isa, rows),
                            2 => self.tile::<I, 2, VECTORS>(isa, rows),
                            3 => self.tile::<I, 3, VECTORS>(isa, rows),
                            4 => self.tile::<I, 4, VECTORS>(isa, rows),
                            5 => self.tile::<I, 5, VECTORS>(isa, rows),
                            _ => self.tile::<I, TILE_ROWS, VECTORS>(isa, rows),
                        }
                    }
                }
            },
        );
    }

    /// # Safety
    /// As for [`run`](Self::run), with `ROWS` rows.
    #[inline(always)]
    unsafe fn tile<I: Isa, const ROWS: usize, const VECTORS: usize>(&self, isa: I, rows: &[Row]) {
        let (block, rows) = (self.block, &rows[..ROWS]);
        let starts = |base: *const f32, which: usize| -> [*const f32; ROWS] {
            std::array::from_fn(
                #[inline(always)]
                |row| base.wrapping_add(rows[row][which]),
            )
        };
        let output = block.output.wrapping_add(self.column);
        let addend = block.finish.and_then(|(finish, _)| finish.addend);
        let addend = addend.map(|(addend, _)| addend.as_ptr().wrapping_add(self.column));
        for vector in (0..VECTORS * I::LANES).step_by(LINE) {
            starts(output, 1).iter().for_each(|row| prefetch(row.wrapping_add(vector)));
            if let Some(addend) = addend {
                starts(addend, 2).iter().for_each(|row| prefetch(row.wrapping_add(vector)));
            }
        }
        let mut tile = Tile::<I, ROWS, VECTORS>::zeros(isa);
        let (a, mut b) = (starts(block.a, 0), self.b);
        // SAFETY: the caller vouches for the operands, and a tile that would overhang the last
        // column goes through the spare, of which only `width` columns reach the output.
        unsafe {
            for &[first, length] in block.stretches {
                tile.accumulate(&a, first, block.stride, b, length as usize);
                b.start = b.start.wrapping_add(length as usize * I::PANEL);
            }
            if self.width < VECTORS * I::LANES {
                let mut spare = std::mem::MaybeUninit::<[[f32; WIDEST_TILE]; ROWS]>::uninit();
                let spare = spare.as_mut_ptr().cast::<f32>();
                tile.store(std::array::from_fn(|row| spare.add(row * WIDEST_TILE)));
                return self.store_narrow(spare, rows);
            }
            if block.resumes {
                tile.combine(
                    starts(output, 1),
                    #[inline(always)]
                    |a, b| a + b,
                );
            }
            if let Some((finish, first_column)) = block.finish {
                let each_row =
                    |values: &[f32]| [values.as_ptr().add(first_column + self.column); ROWS];
                if let Some(bias) = finish.bias {
                    tile.combine(
                        each_row(bias),
                        #[inline(always)]
                        |a, b| a + b,
                    );
                }
                if let Some(scale) = finish.scale {
                    tile.combine(
                        each_row(scale),
                        #[inline(always)]
                        |a, b| a * b,
                    );
                }
                if let Some(shift) = finish.shift {
                    tile.combine(
                        each_row(shift),
                        #[inline(always)]
                        |a, b| a + b,
                    );
                }
                if let Some(addend) = addend {
                    tile.combine(
                        starts(addend, 2),
                        #[inline(always)]
                        |a, b| a + b,
                    );
                }
                if finish.relu {
                    tile.relu();
                }
            }
            tile.store(starts(output, 1).map(<*const f32>::cast_mut));
        }
    }

    /// # Safety
    /// As for [`run`](Self::run). `sums` has `width` values for each row, [`WIDEST_TILE`] apart.
    #[inline(never)]
    unsafe fn store_narrow(&self, sums: *const f32, rows: &[Row]) {
        let Self { block, column, width, .. } = *self;
        for (index, &[_, output, addend]) in rows.iter().enumerate() {
            // SAFETY: passed on from the caller.
            let (sums, output) = unsafe {
                (
                    std::slice::from_raw_parts(sums.add(index * WIDEST_TILE), width),
                    std::slice::from_raw_parts_mut(block.output.add(output + column), width),
                )
            };
            for (output, &sum) in output.iter_mut().zip(sums) {
                *output = if block.resumes { sum + *output } else { sum };
            }
            if let Some((finish, first_column)) = block.finish {
                finish.up_to_relu(output, first_column + column, addend + column);
            }
        }
    }
}
