//! Products and convolutions: which tile, how many parts of the depth, or else cuBLAS.

use super::reduce::{blocks_for, team_for};
use super::{Frame, total};
use crate::backend::cuda::blas::{Gemm, Stack, WORKSPACE_BYTES};
use crate::backend::cuda::functions::{Function, Functions};
use crate::backend::cuda::params::{Divisor, NO_OP, Product, Quads, View};
use crate::backend::cuda::target::QUAD;
use crate::compile::Layout;
use crate::compile::kernel::MatMul;
use crate::error::Result;

/// A shorter depth is not worth a second launch.
const SHORTEST_CUT_DEPTH: usize = 256;
const SHORTEST_PART: usize = 64;
const MOST_PARTIAL_SUMS: usize = 1 << 22;
/// Those of an H100. Work is cut up alike on every GPU.
const MULTIPROCESSORS: usize = 132;

/// A kernel, and estimates of what its blocks cost.
struct Tile {
    function: fn(&Functions) -> &Function<Product>,
    rows: usize,
    columns: usize,
    /// The depth that it takes at a time.
    slab: usize,
    /// The nanoseconds of a slab: on a multiprocessor that is full, and for a block that is alone.
    busy: usize,
    alone: usize,
    /// Those that each block adds on a multiprocessor that is full.
    ends: usize,
}

#[rustfmt::skip]
const TILES: [Tile; 7] = [
    Tile { function: |all| &all.product_1x32, rows: 1, columns: 32, slab: 256, busy: 700, alone: 900, ends: 300 },
    Tile { function: |all| &all.product_4x32, rows: 4, columns: 32, slab: 128, busy: 400, alone: 700, ends: 500 },
    Tile { function: |all| &all.product_32x32, rows: 32, columns: 32, slab: 64, busy: 800, alone: 1000, ends: 400 },
    Tile { function: |all| &all.product_128x32, rows: 128, columns: 32, slab: 16, busy: 640, alone: 900, ends: 700 },
    Tile { function: |all| &all.product_64x64, rows: 64, columns: 64, slab: 16, busy: 600, alone: 850, ends: 700 },
    Tile { function: |all| &all.product_128x64, rows: 128, columns: 64, slab: 16, busy: 940, alone: 1200, ends: 1400 },
    Tile { function: |all| &all.product_128x128, rows: 128, columns: 128, slab: 16, busy: 1620, alone: 1950, ends: 2800 },
];

impl Tile {
    fn count(&self, [batch, m, _, n]: [usize; 4]) -> usize {
        batch * m.div_ceil(self.rows) * n.div_ceil(self.columns)
    }

    fn depth_per_part(&self, k: usize, parts: usize) -> usize {
        k.div_ceil(parts).next_multiple_of(self.slab.min(SHORTEST_PART))
    }

    fn nanoseconds(&self, sizes @ [batch, m, k, n]: [usize; 4], parts: usize) -> usize {
        const LAUNCH: usize = 3000;
        const PARTIAL_SUMS_PER_NANOSECOND: usize = 400;
        let turns = (self.count(sizes) * parts).div_ceil(MULTIPROCESSORS);
        let slabs = self.depth_per_part(k, parts).div_ceil(self.slab);
        let adding = LAUNCH + batch * m * n * parts / PARTIAL_SUMS_PER_NANOSECOND;
        slabs * self.alone.max(turns * self.busy)
            + turns * self.ends
            + usize::from(parts > 1) * adding
    }
}

/// The tile and the number of parts that should be the fastest.
fn choose(sizes @ [_, m, k, _]: [usize; 4], sums: usize) -> (&'static Tile, usize) {
    let most_parts = most_parts(k).min(MOST_PARTIAL_SUMS / sums).max(1);
    // Those of few rows read the right operand again for each tile.
    let suits = |tile: &&Tile| tile.rows > QUAD || m <= QUAD * tile.rows;
    let ways = TILES.iter().filter(suits).flat_map(|tile| {
        let filling =
            move |turns: usize| (turns * MULTIPROCESSORS / tile.count(sizes)).clamp(1, most_parts);
        [0, 1, 2, 3, 4, 6].map(|turns| (tile, filling(turns)))
    });
    ways.min_by_key(|&(tile, parts)| tile.nanoseconds(sizes, parts)).unwrap_or((&TILES[0], 1))
}

fn most_parts(k: usize) -> usize {
    if k < SHORTEST_CUT_DEPTH { 0 } else { k / SHORTEST_PART }
}

fn sizes(product: &MatMul, layout: &Layout) -> [usize; 4] {
    [product.batch, product.m, product.k, product.n].map(|size| layout.size(size))
}

/// Below this, cuBLAS gains less than a launch of its own for the epilogue costs.
pub(in crate::backend::cuda) fn suits_blas(product: &MatMul, layout: &Layout) -> bool {
    let sizes = sizes(product, layout);
    product.depth.axes.len() == 1
        && sizes[1..].iter().all(|&size| size >= 64)
        && sizes.into_iter().fold(1, usize::saturating_mul) >= 1 << 26
}

pub(super) fn scratch_bytes(product: &MatMul, layout: &Layout) -> usize {
    let [batch, m, k, n] = sizes(product, layout);
    let parts = most_parts(k);
    let sums = [batch, m, n.next_multiple_of(QUAD)].into_iter().fold(parts, usize::saturating_mul);
    let workspace = if suits_blas(product, layout) { WORKSPACE_BYTES } else { 0 };
    workspace.max(sums.min(MOST_PARTIAL_SUMS) * size_of::<f32>())
}

impl Frame<'_> {
    pub(super) fn product(&self, product: &MatMul) -> Result<()> {
        let sizes @ [batch, m, k, n] = sizes(product, self.layout);
        let pitch = n.next_multiple_of(QUAD);
        let sums = total([batch, m, pitch])?;
        if sums == 0 {
            return Ok(());
        }
        total([batch, k, pitch])?;
        let (tile, parts) = choose(sizes, sums);
        let depth_per_part = tile.depth_per_part(k, parts).max(1);
        let parts = k.div_ceil(depth_per_part).max(1);
        let (a, depth, output) =
            (self.view(&product.a)?, self.view(&product.depth)?, self.view(&product.output)?);
        let (depth, epilogue) = (View { start: 0, ..depth }, self.epilogue(&product.epilogue)?);
        let left_quads = if has_quads(&depth) && a.is_aligned_from(0) {
            Quads::AlongDepth
        } else if has_quads(&a) && depth.is_aligned_from(0) && m.is_multiple_of(QUAD) {
            Quads::AlongRows
        } else {
            Quads::None
        };
        let stores_quads =
            n == pitch && output.is_aligned_from(0) && epilogue.addend.is_aligned_from(0);
        let mut params = Product {
            a,
            depth,
            b: self.buffer(product.b),
            output,
            epilogue,
            partial_sums: 0,
            m: Divisor::new(m),
            quads_in_row: Divisor::new(pitch / QUAD),
            row_tiles: Divisor::new(m.div_ceil(tile.rows)),
            column_tiles: Divisor::new(n.div_ceil(tile.columns)),
            team: team_for(1, sums / QUAD),
            batch: batch as u32,
            k: k as u32,
            n: n as u32,
            column_step: self.count(product.column_step)? as u32,
            parts: parts as u32,
            depth_per_part: depth_per_part as u32,
            left_quads,
            stores_quads: stores_quads.into(),
        };
        let blas = self.blas.filter(|_| suits_blas(product, self.layout));
        let needs_finish = match blas.zip(as_gemm(&params)) {
            Some((blas, gemm)) if blas.multiply(&gemm, self.scratch) => {
                self.has_used_blas.set(true);
                let epilogue = &params.epilogue;
                [epilogue.bias, epilogue.scale, epilogue.shift, epilogue.addend.start] != [0; 4]
                    || epilogue.activation != NO_OP
            }
            _ => {
                params.partial_sums = if parts > 1 { self.scratch } else { 0 };
                #[cfg(test)]
                crate::backend::cuda::tests::note(|tally| {
                    tally.tiles.insert((tile.rows, tile.columns, left_quads));
                });
                params.team = team_for(parts, sums / QUAD);
                self.launch(
                    (tile.function)(self.functions()),
                    [tile.count(sizes), parts],
                    &params,
                )?;
                parts > 1
            }
        };
        let blocks = if needs_finish { blocks_for(sums / QUAD, params.team) } else { 0 };
        self.launch(&self.functions().finish_product, [blocks, 1], &params)
    }
}

/// Whether every four positions in a row are an aligned vector.
fn has_quads(view: &View) -> bool {
    let along = view.axes[0];
    along.stride == 1 && along.length.value.is_multiple_of(QUAD as u32) && view.is_aligned_from(1)
}

/// The product in cuBLAS's terms, if its rows lie at equal distances.
fn as_gemm(product: &Product) -> Option<Gemm> {
    let sizes @ [_, m, k, n] =
        [product.batch, product.m.value, product.k, product.n].map(|size| size as i32);
    let stack = |rows: &View| {
        let (pitch, distance) = match *rows.axes() {
            [row] => (row.stride, i64::from(m) * i64::from(row.stride)),
            [row, matrix] if row.length.value as i32 == m => (row.stride, matrix.stride.into()),
            _ => return None,
        };
        (distance >= 0).then_some(Stack { start: rows.start, pitch, distance })
    };
    let (a, output) =
        (stack(&product.a)?, stack(&product.output).filter(|output| output.pitch >= n)?);
    let (a, a_is_transposed) = match (a.pitch, product.depth.axes()) {
        (pitch, [along]) if along.stride == 1 && pitch >= k => (a, false),
        (1, [along]) if along.stride >= m => (Stack { pitch: along.stride, ..a }, true),
        _ => return None,
    };
    let pitch = product.quads_in_row.value as i32 * QUAD as i32;
    let b = Stack { start: product.b, pitch, distance: i64::from(k) * i64::from(pitch) };
    Some(Gemm { a, a_is_transposed, b, output, sizes })
}
