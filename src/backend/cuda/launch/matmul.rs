//! Matrix products and convolutions: chooses a tile and a split-K factor, or else cuBLAS.

use super::reduce::{blocks_for, group_for};
use super::{Launcher, checked_size, grid};
use crate::backend::cuda::blas::{BlasGemm, StridedBatch, WORKSPACE_BYTES};
use crate::backend::cuda::params::{DeviceView, Divisor, GemmParams, NO_OP, Vec4Axis, dtype_code};
use crate::backend::cuda::products::{FAMILIES, TileConfig};
use crate::backend::cuda::stream::Grid;
use crate::backend::cuda::target::VEC4;
use crate::compile::Layout;
use crate::compile::kernel::MatMul;
use crate::error::Result;
use crate::tensor::DType;

/// A shorter `k` is not worth split-K's second launch.
const MIN_K_TO_SPLIT: usize = 256;
const MIN_K_PER_SPLIT: usize = 64;
const MAX_PARTIAL_SUMS: usize = 1 << 22;
/// An H100 has this many. Work is split alike on every GPU, so that results repeat.
const MULTIPROCESSORS: usize = 132;

impl TileConfig {
    fn count(&self, [batch, m, _, n]: [usize; 4]) -> usize {
        batch * m.div_ceil(self.rows) * n.div_ceil(self.columns)
    }

    fn k_per_split(&self, k: usize, splits: usize) -> usize {
        k.div_ceil(splits).next_multiple_of(self.k_step.min(MIN_K_PER_SPLIT))
    }

    fn nanoseconds(&self, sizes @ [batch, m, k, n]: [usize; 4], splits: usize) -> usize {
        const LAUNCH: usize = 3000;
        const PARTIAL_SUMS_PER_NANOSECOND: usize = 400;
        let waves = (self.count(sizes) * splits).div_ceil(MULTIPROCESSORS);
        let steps = self.k_per_split(k, splits).div_ceil(self.k_step);
        let adding = LAUNCH + batch * m * n * splits / PARTIAL_SUMS_PER_NANOSECOND;
        steps * self.alone_ns.max(waves * self.busy_ns)
            + waves * self.fixed_ns
            + usize::from(splits > 1) * adding
    }
}

/// The index of the tile, and the number of splits, that should be the fastest. B's type has no say,
/// so that it changes no sum's order.
fn choose(tiles: &[TileConfig], sizes @ [_, m, k, _]: [usize; 4], sums: usize) -> (usize, usize) {
    let max_splits = max_splits(k).min(MAX_PARTIAL_SUMS / sums).max(1);
    // Tiles of few rows read B again for each tile, so they suit only a small `m`.
    let suits = |(_, tile): &(_, &TileConfig)| tile.rows > VEC4 || m <= VEC4 * tile.rows;
    let choices = tiles.iter().enumerate().filter(suits).flat_map(|(index, tile)| {
        let filling =
            move |waves: usize| (waves * MULTIPROCESSORS / tile.count(sizes)).clamp(1, max_splits);
        [0, 1, 2, 3, 4, 6].map(|waves| (index, filling(waves)))
    });
    choices.min_by_key(|&(index, splits)| tiles[index].nanoseconds(sizes, splits)).unwrap_or((0, 1))
}

/// The choice for a batch-invariant product, in which the rows decide the tile and nothing else.
fn choose_invariant(tiles: &[TileConfig], sizes @ [.., k, n]: [usize; 4]) -> (usize, usize) {
    let (splits, in_order) =
        (invariant_splits(k, n), (0..tiles.len()).filter(|&it| tiles[it].sums_in_order));
    (in_order.min_by_key(|&index| tiles[index].nanoseconds(sizes, splits)).unwrap_or(0), splits)
}

/// Enough splits to fill the GPU when decoding, but few enough that a prompt's partial sums stay cheap.
fn invariant_splits(k: usize, n: usize) -> usize {
    const MOST: usize = 8;
    const TILE_COLUMNS: usize = 64;
    (MULTIPROCESSORS / n.div_ceil(TILE_COLUMNS).max(1)).min(max_splits(k)).clamp(1, MOST)
}

fn max_splits(k: usize) -> usize {
    if k < MIN_K_TO_SPLIT { 0 } else { k / MIN_K_PER_SPLIT }
}

fn sizes(matmul: &MatMul, layout: &Layout) -> [usize; 4] {
    [matmul.batch, matmul.m, matmul.k, matmul.n].map(|size| layout.size(size))
}

/// Below this, cuBLAS gains less than a launch of its own for the epilogue costs. It has no product
/// of `f32` and a narrow type.
pub(crate) fn suits_blas(matmul: &MatMul, layout: &Layout) -> bool {
    let sizes = sizes(matmul, layout);
    matmul.b_dtype == DType::F32
        && !matmul.is_batch_invariant
        && matmul.k_offsets.axes.len() == 1
        && sizes[1..].iter().all(|&size| size >= 64)
        && sizes.into_iter().fold(1, usize::saturating_mul) >= 1 << 26
}

pub(super) fn scratch_bytes(matmul: &MatMul, layout: &Layout) -> usize {
    let [batch, m, k, n] = sizes(matmul, layout);
    let bytes_for = |splits: usize| {
        [batch, m, n.next_multiple_of(VEC4), size_of::<f32>()]
            .into_iter()
            .fold(splits, usize::saturating_mul)
    };
    if matmul.is_batch_invariant {
        return Some(invariant_splits(k, n)).filter(|&splits| splits > 1).map_or(0, bytes_for);
    }
    let workspace = if suits_blas(matmul, layout) { WORKSPACE_BYTES } else { 0 };
    workspace.max(bytes_for(max_splits(k)).min(MAX_PARTIAL_SUMS * size_of::<f32>()))
}

impl Launcher<'_> {
    pub(super) fn matmul(&self, matmul: &MatMul) -> Result<()> {
        let sizes @ [batch, m, k, n] = sizes(matmul, self.layout);
        let pitch = n.next_multiple_of(VEC4);
        let sums = checked_size([batch, m, pitch])?;
        if sums == 0 {
            return Ok(());
        }
        checked_size([batch, k, pitch])?;
        let family = self.cores.family(matmul.b_dtype);
        let (index, splits) = match matmul.is_batch_invariant {
            true => choose_invariant(FAMILIES[family].tiles, sizes),
            false => choose(FAMILIES[family].tiles, sizes, sums),
        };
        checked_size([sums, splits])?;
        let tile = &FAMILIES[family].tiles[index];
        let k_per_split = tile.k_per_split(k, splits).max(1);
        let splits = k.div_ceil(k_per_split).max(1);
        let (a, k_offsets, output) =
            (self.view(&matmul.a)?, self.view(&matmul.k_offsets)?, self.view(&matmul.output)?);
        let (k_offsets, epilogue) =
            (DeviceView { start: 0, ..k_offsets }, self.epilogue(&matmul.epilogue)?);
        let a_vec4_axis = if has_vec4s(&k_offsets) && a.is_aligned_from(0) {
            Vec4Axis::AlongK
        } else if has_vec4s(&a) && k_offsets.is_aligned_from(0) && m.is_multiple_of(VEC4) {
            Vec4Axis::AlongM
        } else {
            Vec4Axis::None
        };
        let stores_vec4 =
            n == pitch && output.is_aligned_from(0) && epilogue.residual.is_aligned_from(0);
        let mut params = GemmParams {
            a,
            k_offsets,
            b: self.buffer(matmul.b),
            output,
            epilogue,
            partial_sums: 0,
            m: Divisor::new(m),
            vec4s_per_row: Divisor::new(pitch / VEC4),
            row_tiles: Divisor::new(m.div_ceil(tile.rows)),
            column_tiles: Divisor::new(n.div_ceil(tile.columns)),
            group: group_for(1, sums / VEC4),
            batch: batch as u32,
            k: k as u32,
            n: n as u32,
            epilogue_stride: self.count(matmul.epilogue_stride)? as u32,
            splits: splits as u32,
            k_per_split: k_per_split as u32,
            a_vec4_axis,
            stores_vec4: stores_vec4.into(),
            b_dtype: dtype_code(matmul.b_dtype).into(),
            b_is_constant: self.is_constant(matmul.b).into(),
        };
        let blas = self.blas.filter(|_| suits_blas(matmul, self.layout));
        let needs_finish = match blas.zip(as_gemm(&params)) {
            Some((blas, gemm)) if self.sink.multiply(blas, &gemm, self.scratch) => {
                let epilogue = &params.epilogue;
                [epilogue.bias, epilogue.scale, epilogue.shift, epilogue.residual.start] != [0; 4]
                    || epilogue.activation != NO_OP
            }
            _ => {
                params.partial_sums = if splits > 1 { self.scratch } else { 0 };
                #[cfg(test)]
                crate::backend::cuda::tests::note(|queued| {
                    queued.tiles.insert((self.cores, index, matmul.b_dtype, a_vec4_axis));
                });
                if !matmul.is_batch_invariant {
                    params.group = group_for(splits, sums / VEC4);
                }
                let shared_bytes = FAMILIES[family].shared_bytes;
                let grid = Grid { shared_bytes, ..grid([tile.count(sizes), splits]) };
                self.sink.launch(&self.functions().products(family)?[index], grid, &params)?;
                splits > 1
            }
        };
        let blocks = if needs_finish { blocks_for(sums / VEC4, params.group) } else { 0 };
        self.launch(&self.functions().finish_gemm()?.finish_gemm, [blocks, 1], &params)
    }
}

/// Whether every four positions in a row are an aligned vector.
fn has_vec4s(view: &DeviceView) -> bool {
    let along = view.axes[0];
    along.stride == 1 && along.length.value.is_multiple_of(VEC4 as u32) && view.is_aligned_from(1)
}

/// The product in cuBLAS's terms, if its rows have a constant stride.
fn as_gemm(params: &GemmParams) -> Option<BlasGemm> {
    let sizes @ [_, m, k, n] =
        [params.batch, params.m.value, params.k, params.n].map(|size| size as i32);
    let stack = |rows: &DeviceView| {
        let (pitch, stride) = match *rows.axes() {
            [row] => (row.stride, i64::from(m) * i64::from(row.stride)),
            [row, matrix] if row.length.value as i32 == m => (row.stride, matrix.stride.into()),
            _ => return None,
        };
        (stride >= 0).then_some(StridedBatch { start: rows.start, pitch, stride })
    };
    let (a, output) =
        (stack(&params.a)?, stack(&params.output).filter(|output| output.pitch >= n)?);
    let (a, a_is_transposed) = match (a.pitch, params.k_offsets.axes()) {
        (pitch, [along]) if along.stride == 1 && pitch >= k => (a, false),
        (1, [along]) if along.stride >= m => (StridedBatch { pitch: along.stride, ..a }, true),
        _ => return None,
    };
    let pitch = params.vec4s_per_row.value as i32 * VEC4 as i32;
    let b = StridedBatch { start: params.b, pitch, stride: i64::from(k) * i64::from(pitch) };
    Some(BlasGemm { a, a_is_transposed, b, output, sizes })
}
