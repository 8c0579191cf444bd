//! The product of a decoding step. The weights stream from memory once and are widened in registers,
//! so it suits any number of rows from 1 to a prompt's.
//!
//! Each element is one running sum for each block of `k`, and those blocks depend on `k` alone. So
//! no tile, task or other row has a say in its bits.
#![allow(unsafe_code)]

use super::gemm::cost;
use crate::backend::cpu::epilogue::BoundEpilogue;
use crate::backend::cpu::frame::Frame;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::narrow::{HighHalves, Weight, with_weight_type};
use crate::backend::cpu::simd::{
    CACHE_LINE, load_masked, prefetch_near, prefetch_to_write, store_masked,
};
use crate::backend::cpu::threads::partition::{product_grid, share_of, tasks_per_thread};
use crate::backend::cpu::threads::{SharedOutput, Team};
use crate::backend::cpu::vector::Vector;
use crate::compile::kernel::MatMul;
use std::hint::black_box;
use std::ops::Range;

/// A block of A stays in L2, and one of a narrow panel in L1.
const BLOCK_ROWS: usize = 132;
const BLOCK_DEPTH: usize = 1024;
/// How many bytes ahead a lone tile prefetches its own panels.
const PREFETCH_DISTANCE: usize = 2048;

/// The most panels in a tile. One or two rows take more, for enough independent sums. But memory is
/// fastest in few streams, so the widest vectors take no more.
const fn tile_panels<I: Isa>(rows: usize) -> usize {
    // A panel takes two registers for each row, and a few more to be widened in.
    match (rows, I::LANES) {
        (3.., _) | (_, 16) => I::REGISTERS / 16,
        (2, _) => I::REGISTERS / 8,
        _ => 4,
    }
}

/// As many rows as leave room for widening the panels. NEON also holds A's elements in registers.
const fn tile_rows<I: Isa>() -> usize {
    match (I::REGISTERS, I::LANES) {
        (32, 4) => 4,
        (32, _) => 6,
        _ => 5,
    }
}

const fn has_tile<I: Isa>(rows: usize, panels: usize) -> bool {
    rows <= tile_rows::<I>() && panels <= tile_panels::<I>(rows)
}

struct Product<'a, T> {
    a: &'a [f32],
    panels: &'a [T],
    output: SharedOutput<'a, f32>,
    k: usize,
    n: usize,
}

#[derive(Clone, Copy)]
struct Tile {
    row: usize,
    panel: usize,
    first_k: usize,
    depth: usize,
    ahead: Lookahead,
}

/// What a tile prefetches in each round, in bytes.
#[derive(Clone, Copy)]
struct Lookahead {
    /// From the tile's first weight.
    start: usize,
    step: usize,
    /// The distance between the addresses of one round, which has one for each panel.
    apart: usize,
}

impl Lookahead {
    const NONE: Self = Self { start: 0, step: 0, apart: 0 };
}

/// The product [`is_dense`](MatMul::is_dense), and A is one matrix with no gaps.
#[inline(never)]
pub(super) fn run<I: Isa>(
    isa: I,
    matmul: &MatMul,
    frame: &Frame,
    output: &mut [f32],
    team: &mut Team,
) {
    let [m, k, n] = [matmul.m, matmul.k, matmul.n].map(|size| frame.size(size));
    if m == 0 {
        return;
    }
    assert!(
        matmul.is_dense
            && (m == 1 || matches!(matmul.a.axes[..], [rows] if frame.size(rows.stride) == k))
    );
    // With few rows, a core waits for memory as long as it would compute with this many.
    let cost = cost(matmul, frame).max(16 * k * n);
    let panels = n.div_ceil(I::PANEL);
    let threads = team.threads_for(cost);
    // Each task starts its streams anew, which shows when reading is all the work.
    let each = if m > tile_rows::<I>() { tasks_per_thread(cost, threads) } else { 1 };
    let [row_parts, column_parts] = product_grid([1, m, n], I::PANEL, threads);
    let (row_blocks, parts) =
        (m.div_ceil(row_parts).div_ceil(BLOCK_ROWS), panels.min(column_parts * each));
    // Cutting through a tile's panels costs more than uneven parts do, unless those are small.
    let unit = Some(tile_panels::<I>(m)).filter(|unit| panels > 4 * unit * parts).unwrap_or(1);
    let epilogue = BoundEpilogue::new(&matmul.epilogue, frame);
    with_weight_type!(matmul.b_dtype, T => {
        let product = Product::<T> {
            a: &frame.elements(&matmul.a)[..m * k],
            panels: &frame.buffer(matmul.b)[..panels * I::PANEL * k],
            output: SharedOutput::new(&mut output[..m * n]),
            k,
            n,
        };
        team.spread(threads, row_parts * parts * row_blocks, |task, _, _| {
            let rows = part(0..m, row_parts, task / row_blocks / parts);
            let rows = part(rows, row_blocks, task % row_blocks);
            let own = share_of(&(0..panels), unit, parts, task / row_blocks % parts);
            let columns = own.start * I::PANEL..n.min(own.end * I::PANEL);
            // SAFETY: the ranges lie within the sizes, and no other task has this block.
            unsafe { product.multiply(isa, rows.clone(), own) };
            isa.vectorize(
                #[inline(always)]
                || {
                    for row in rows {
                        // SAFETY: the row is in this task's block.
                        let sums = unsafe { product.output.part(row * n + columns.start, columns.len()) };
                        epilogue.apply_to_row(isa, frame, row, columns.start, sums);
                    }
                },
            );
        });
    })
}

/// One of `count` parts of a range, whose lengths differ by at most 1.
#[inline(always)]
fn part(whole: Range<usize>, count: usize, index: usize) -> Range<usize> {
    share_of(&whole, 1, count, index)
}

impl<T: Weight> Product<'_, T> {
    /// The rows of a panel that fill a cache line, or 1.
    const fn round<I: Isa>() -> usize {
        (CACHE_LINE * size_of::<f32>()).div_ceil(I::PANEL * size_of::<T>())
    }

    /// What one of the `tiles` of a group of panels prefetches. Several tiles share the next group, in
    /// the order of its addresses, so that it arrives evenly and as one stream.
    fn lookahead<I: Isa>(
        &self,
        [tiles, index]: [usize; 2],
        [depth, panels]: [usize; 2],
    ) -> Lookahead {
        let row_bytes = I::PANEL * size_of::<T>();
        let (round_bytes, panel_bytes) = (Self::round::<I>() * row_bytes, self.k * row_bytes);
        if tiles == 1 {
            return Lookahead { start: PREFETCH_DISTANCE, step: round_bytes, apart: panel_bytes };
        }
        let width = tile_panels::<I>(tile_rows::<I>());
        let sharers = tiles / width;
        let (panel, nth) = (index / sharers, index % sharers);
        // The tiles that are left over, once each panel has as many, fetch nothing.
        if panel == width {
            return Lookahead::NONE;
        }
        let start = (panels + panel) * panel_bytes + depth * nth / sharers * row_bytes;
        Lookahead { start, step: round_bytes.div_ceil(sharers), apart: 0 }
    }

    /// # Safety
    /// The ranges lie within the sizes, and nothing else touches that block of the output.
    unsafe fn multiply<I: Isa>(&self, isa: I, rows: Range<usize>, panels: Range<usize>) {
        let (blocks, tiles) = (self.k.div_ceil(BLOCK_DEPTH), rows.len().div_ceil(tile_rows::<I>()));
        let groups = panels.len().div_ceil(tile_panels::<I>(rows.len()));
        for block in (0..blocks).map(|block| part(0..self.k, blocks, block)) {
            for group in (0..groups).map(|group| part(panels.clone(), groups, group)) {
                for index in 0..tiles {
                    let rows = part(rows.clone(), tiles, index);
                    let tile = Tile {
                        row: rows.start,
                        panel: group.start,
                        first_k: block.start,
                        depth: block.len(),
                        ahead: self.lookahead::<I>([tiles, index], [block.len(), group.len()]),
                    };
                    macro_rules! run_one_of {
                        ($($rows:literal x $panels:literal),*) => {
                            match (rows.len(), group.len()) {
                                $(($rows, $panels) if const { has_tile::<I>($rows, $panels) } => {
                                    // SAFETY: passed on from the caller.
                                    unsafe { self.tile::<I, $rows, $panels>(isa, tile) }
                                })*
                                shape => unreachable!("no tile is {shape:?}"),
                            }
                        };
                    }
                    run_one_of!(
                        1 x 1, 1 x 2, 1 x 3, 1 x 4, 2 x 1, 2 x 2, 2 x 3, 2 x 4,
                        3 x 1, 3 x 2, 4 x 1, 4 x 2, 5 x 1, 5 x 2, 6 x 1, 6 x 2
                    );
                }
            }
        }
    }

    /// # Safety
    /// As for [`multiply`](Self::multiply).
    #[inline(never)]
    // Indexing by constants is what lets the compiler keep the arrays in registers.
    #[allow(clippy::needless_range_loop)]
    unsafe fn tile<I: Isa, const ROWS: usize, const PANELS: usize>(&self, isa: I, tile: Tile) {
        let (k, n, output) = (self.k, self.n, self.output.as_ptr());
        let a = self.a[tile.row * k + tile.first_k..].as_ptr();
        let b = self.panels[(tile.panel * k + tile.first_k) * I::PANEL..].as_ptr();
        isa.vectorize(
            #[inline(always)]
            move || {
                let (round, mask) = (const { Self::round::<I>() }, HighHalves::new());
                let mut sums = [[[isa.splat(0.0); 2]; PANELS]; ROWS];
                // Another core may have the output's lines, from the last kernel that read them.
                for row in 0..ROWS {
                    let first = output.wrapping_add((tile.row + row) * n + tile.panel * I::PANEL);
                    for line in (0..PANELS * I::PANEL).step_by(CACHE_LINE) {
                        prefetch_to_write(first.wrapping_add(line));
                    }
                }
                let mut ahead = b.wrapping_byte_add(tile.ahead.start);
                // SAFETY: the tile lies within A, B and the output.
                unsafe {
                    for first in (0..tile.depth / round).map(|nth| nth * round) {
                        for panel in 0..PANELS {
                            for byte in (0..round * I::PANEL * size_of::<T>())
                                .step_by(CACHE_LINE * size_of::<f32>())
                            {
                                prefetch_near(
                                    ahead.wrapping_byte_add(panel * tile.ahead.apart + byte).cast(),
                                );
                            }
                        }
                        ahead = ahead.wrapping_byte_add(tile.ahead.step);
                        for at in 0..round {
                            add_step(
                                isa,
                                &mut sums,
                                (a.add(first + at), b.add((first + at) * I::PANEL)),
                                (k, mask),
                            );
                        }
                    }
                    for at in tile.depth / round * round..tile.depth {
                        add_step(isa, &mut sums, (a.add(at), b.add(at * I::PANEL)), (k, mask));
                    }
                    // If the loop below is not unrolled, it must keep only a copy in memory.
                    let is_neon = const { I::REGISTERS == 32 && I::LANES == 4 };
                    let sums = if is_neon { black_box(sums) } else { sums };
                    for row in 0..ROWS {
                        for panel in 0..PANELS {
                            let [first, second] = sums[row][panel];
                            let halves = if T::SPLITS_BY_PARITY {
                                first.interleave(second)
                            } else {
                                (first, second)
                            };
                            let column = (tile.panel + panel) * I::PANEL;
                            let to = output.add((tile.row + row) * n + column);
                            put(isa, halves.0, to, n - column, tile.first_k > 0);
                            put(
                                isa,
                                halves.1,
                                to.wrapping_add(I::LANES),
                                (n - column).saturating_sub(I::LANES),
                                tile.first_k > 0,
                            );
                        }
                    }
                }
            },
        );
    }
}

/// Adds the outer product of a column of A and a row of each panel.
///
/// # Safety
/// There are `ROWS` rows of `k` elements at `a`, and `PANELS` panels of `k` rows at `b`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn add_step<I: Isa, T: Weight, const ROWS: usize, const PANELS: usize>(
    isa: I,
    sums: &mut [[[I::Vector; 2]; PANELS]; ROWS],
    (a, b): (*const f32, *const T),
    (k, mask): (usize, HighHalves),
) {
    let mut weights = [[isa.splat(0.0); 2]; PANELS];
    for panel in 0..PANELS {
        // SAFETY: passed on from the caller.
        weights[panel] = unsafe { T::load_pair(isa, b.add(panel * k * I::PANEL), mask) };
    }
    for row in 0..ROWS {
        // SAFETY: passed on from the caller.
        let factor = isa.splat(unsafe { *a.add(row * k) });
        for panel in 0..PANELS {
            for half in 0..2 {
                let sum = &mut sums[row][panel][half];
                *sum = factor.mul_add(weights[panel][half], *sum);
            }
        }
    }
}

/// Stores or adds as much of a vector as there is `room` for.
///
/// # Safety
/// That much is writable at `to`.
#[inline(always)]
unsafe fn put<I: Isa>(isa: I, sums: I::Vector, to: *mut f32, room: usize, adds: bool) {
    let count = room.min(I::LANES);
    if count > 0 {
        // SAFETY: passed on from the caller.
        unsafe {
            store_masked(
                isa,
                if adds { sums + load_masked(isa, to, count) } else { sums },
                to,
                count,
            )
        }
    }
}
#[cfg(test)]
#[test]
fn every_shape_of_tile_gives_the_exact_product() {
    use crate::backend::cpu::isa::{AnyIsa, with_isa};
    fn check<I: Isa, T: Weight>(isa: I, narrow: fn(f32) -> T, [m, k, n]: [usize; 3]) {
        // Small integers are exact in every type, and so are their sums in any order.
        let (rng, count) = (&mut fastrand::Rng::with_seed(0), n.div_ceil(I::PANEL));
        let mut draw = |length| Vec::from_iter((0..length).map(|_| f32::from(rng.i8(-8..8))));
        let (a, b) = (draw(m * k), draw(count * k * I::PANEL));
        let panels = Vec::from_iter(b.iter().copied().map(narrow));
        let mut found = vec![f32::NAN; m * n];
        let product =
            Product { a: &a, panels: &panels, output: SharedOutput::new(&mut found), k, n };
        // SAFETY: the ranges are the sizes, and there is no other thread.
        unsafe { product.multiply(isa, 0..m, 0..count) };
        for (at, &found) in found.iter().enumerate() {
            let (row, column) = (at / n, at % n);
            let weights = b[column / I::PANEL * k * I::PANEL + column % I::PANEL..].iter();
            let terms = a[row * k..][..k].iter().zip(weights.step_by(I::PANEL));
            assert_eq!(found, terms.map(|(x, y)| x * y).sum::<f32>(), "{at} of {m}×{k}×{n}");
        }
    }
    for (_, any_isa) in AnyIsa::all() {
        with_isa!(any_isa, isa => for (m, panels) in (1..15).flat_map(|m| (1..6).map(move |n| (m, n))) {
            let k = if panels == 4 && m < 6 { BLOCK_DEPTH + 3 } else { 11 };
            let sizes = [m, k, panels * isa.panel_width() - m % 8];
            check(isa, |x| x, sizes);
            check(isa, half::f16::from_f32, sizes);
            check(isa, half::bf16::from_f32, sizes);
        });
    }
}
