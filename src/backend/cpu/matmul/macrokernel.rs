//! A block of a matrix product that fits the caches, cut into tiles that fit the registers.
#![allow(unsafe_code)]

use super::microkernel::Tile;
use super::operands::{Fetch, Panels};
use crate::backend::cpu::epilogue::Finish;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::simd::{LINE, prefetch};

/// With two vectors to a row that fills 16 registers, and with four it fills 32.
pub(crate) const TILE_ROWS: usize = 6;
pub(crate) const WIDEST_TILE: usize = 64;

/// Where a row starts in the left operand, the output and the addend.
pub(crate) type Row = [usize; 3];

/// The deepest block.
pub(crate) const BLOCK_DEPTH: usize = 320;

/// The strides of a row that has no gaps.
pub(crate) static DENSE: [isize; BLOCK_DEPTH] = [1; BLOCK_DEPTH];

pub(crate) struct Block<'a> {
    pub(crate) a: *const f32,
    pub(crate) rows: &'a [Row],
    /// From each element of a row to the next. The last one leads nowhere.
    pub(crate) strides: &'a [isize],
    /// At the block's first column, with a row for each stride.
    pub(crate) b: Panels,
    /// Between its rows.
    pub(crate) pitch: isize,
    pub(crate) upcoming: Upcoming,
    pub(crate) output: *mut f32,
    /// It and the addend are worth asking for ahead.
    pub(crate) is_output_cold: bool,
    /// From the starts of the rows.
    pub(crate) columns: std::ops::Range<usize>,
    /// Adds to what the output holds.
    pub(crate) resumes: bool,
    /// With the column in its buffers at which the rows start.
    pub(crate) finish: Option<(&'a Finish<'a>, usize)>,
}

/// Weights come from memory, so while one strip is computed, those that follow are fetched.
#[derive(Clone, Copy)]
pub(crate) struct Upcoming {
    /// Those that the block's first strip fetches.
    pub(crate) panels: Panels,
    /// The floats of each panel.
    pub(crate) length: usize,
    /// What its last strip fetches instead, if that is something else than the next panels.
    pub(crate) last: Option<*const f32>,
}

impl Upcoming {
    pub(crate) const NOTHING: Self =
        Self { panels: Panels { start: std::ptr::null(), stride: 0 }, length: 0, last: None };
}

pub(crate) const fn tile_columns<I: Isa>() -> usize {
    if I::LANES == 16 { 2 * I::PANEL } else { I::PANEL }
}

impl Block<'_> {
    /// # Safety
    /// Every place that the fields describe is valid, the panels for whole vectors, and nothing
    /// else touches those of the output.
    pub(crate) unsafe fn run<I: Isa>(&self, isa: I) {
        let tile_columns = tile_columns::<I>();
        for column in self.columns.clone().step_by(tile_columns) {
            let (width, panel) = (
                tile_columns.min(self.columns.end - column),
                (column - self.columns.start) / I::PANEL,
            );
            let b = Panels { start: self.b.start.wrapping_add(panel * self.b.stride), ..self.b };
            let Upcoming { panels, last, .. } = self.upcoming;
            let next = last.filter(|_| column + width == self.columns.end);
            let next = next.unwrap_or(panels.start.wrapping_add(panel * panels.stride));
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
    /// Where the weights start that it fetches.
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
                let Upcoming { panels, length, .. } = self.block.upcoming;
                // The tiles take turns at the panels.
                let (across, depth) = (tile_columns::<I>() / I::PANEL, self.block.strides.len());
                let pace = if length > 0 {
                    length.div_ceil((tiles.len() / across).max(1) * depth)
                } else {
                    0
                };
                for (index, rows) in tiles.enumerate() {
                    let done = index / across * depth * pace;
                    let fetch = match done < length {
                        true => Fetch {
                            start: self.next.wrapping_add(index % across * panels.stride + done),
                            pace,
                        },
                        false => Fetch { start: self.b.start, pace: 0 },
                    };
                    // SAFETY: passed on from the caller.
                    unsafe {
                        match rows.len() {
                            1 => self.tile::<I, 1, VECTORS>(isa, rows, fetch),
                            2 => self.tile::<I, 2, VECTORS>(isa, rows, fetch),
                            3 => self.tile::<I, 3, VECTORS>(isa, rows, fetch),
                            4 => self.tile::<I, 4, VECTORS>(isa, rows, fetch),
                            5 => self.tile::<I, 5, VECTORS>(isa, rows, fetch),
                            _ => self.tile::<I, TILE_ROWS, VECTORS>(isa, rows, fetch),
                        }
                    }
                }
            },
        );
    }

    /// # Safety
    /// As for [`run`](Self::run), with `ROWS` rows.
    #[inline(always)]
    unsafe fn tile<I: Isa, const ROWS: usize, const VECTORS: usize>(
        &self,
        isa: I,
        rows: &[Row],
        fetch: Fetch,
    ) {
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
        let fetch_rows = |rows: [*const f32; ROWS]| {
            for vector in (0..VECTORS * I::LANES).step_by(LINE) {
                rows.iter().for_each(|row| prefetch(row.wrapping_add(vector)));
            }
        };
        if block.is_output_cold {
            fetch_rows(starts(output, 1));
            addend.into_iter().for_each(|addend| fetch_rows(starts(addend, 2)));
        }
        let mut tile = Tile::<I, ROWS, VECTORS>::zeros(isa, self.width);
        // SAFETY: the caller vouches for the operands.
        unsafe {
            tile.accumulate((&starts(block.a, 0), block.strides), (self.b, block.pitch), fetch);
            if block.resumes {
                tile.combine(
                    starts(output, 1),
                    #[inline(always)]
                    |a, b| a + b,
                );
            }
            if let Some((finish, first_column)) = block.finish {
                let own = |values: &[f32]| values.as_ptr().add(first_column + self.column);
                if let Some(bias) = finish.bias {
                    tile.combine_all(
                        own(bias),
                        #[inline(always)]
                        |a, b| a + b,
                    );
                }
                if let Some(scale) = finish.scale {
                    tile.combine_all(
                        own(scale),
                        #[inline(always)]
                        |a, b| a * b,
                    );
                }
                if let Some(shift) = finish.shift {
                    tile.combine_all(
                        own(shift),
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
                tile.clamp(finish.bounds);
            }
            tile.store(starts(output, 1).map(<*const f32>::cast_mut));
        }
    }
}
