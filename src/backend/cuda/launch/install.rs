//! The table of tasks for `kernels/install.cu`, which checks, converts and packs new weights.

use super::{checked_size, grid};
use crate::backend::Piece;
use crate::backend::cuda::params::{
    Divisor, InstallParams, InstallTask, PatchParams, THREADS, Taps, dtype_code,
};
use crate::backend::cuda::stream::Sink;
use crate::backend::cuda::target::VEC4;
use crate::compile::Packing;
use crate::error::Result;
use crate::tensor::floats::Allowed;

const TILE: usize = 64;
const TILES_PER_BLOCK: usize = 4;

/// A piece, its address on the GPU, and that of its variable unless it is only to be checked.
pub(crate) struct Install {
    pub(crate) piece: Piece,
    pub(crate) from: u64,
    pub(crate) to: Option<u64>,
}

/// Writes a task for each, and gives the number of blocks that they take.
pub(crate) fn plan_installs(
    installs: impl Iterator<Item = Install>,
    tasks: &mut [InstallTask],
) -> Result<usize> {
    let mut blocks = 0;
    for (Install { piece, from, to }, task) in installs.zip(tasks) {
        let Piece { id, location, first, count, dtype, allowed } = piece;
        checked_size([location.range.bytes / location.dtype.size()])?;
        let (columns, pitch, offset, taps) = match location.packing {
            None => (TILE, TILE, first, Taps::new(1, 0)),
            Some(Packing { k, n, by_columns, taps }) => {
                let pitch = n.next_multiple_of(VEC4);
                let (columns, offset) =
                    if by_columns { (k, first / k) } else { (n, first / n * pitch) };
                (columns, pitch, offset, Taps::new(taps, k))
            }
        };
        assert!(offset.is_multiple_of(VEC4), "a piece starts inside a vector");
        let (rows, column_tiles) = (count.div_ceil(columns), columns.div_ceil(TILE));
        *task = InstallTask {
            from,
            to: to.map_or(0, |to| to + (offset * location.dtype.size()) as u64),
            taps,
            column_tiles: Divisor::new(column_tiles),
            first_block: blocks as u32,
            count: count as u32,
            rows: rows as u32,
            columns: columns as u32,
            pitch: pitch as u32,
            tensor: id as u32,
            from_dtype: dtype_code(dtype),
            to_dtype: dtype_code(location.dtype),
            transposes: location.packing.is_some_and(|packing| packing.by_columns).into(),
            allowed: match allowed {
                Allowed::Finite => 0,
                Allowed::AllButNan => 1,
                Allowed::All => 2,
            },
        };
        blocks += (rows.div_ceil(TILE) * column_tiles).div_ceil(TILES_PER_BLOCK);
    }
    Ok(blocks)
}

/// Runs a table that is on the GPU, given as its address and its length.
pub(crate) fn install(
    sink: &dyn Sink,
    (tasks, count): (u64, usize),
    blocks: usize,
    verdict: u64,
) -> Result<()> {
    let params = InstallParams { tasks, verdict, task_count: count as u32 };
    sink.launch(&sink.gpu().functions.install()?.install, grid([blocks, 1]), &params)
}

/// Applies a list of patches that is on the GPU, given as its address and its length.
pub(crate) fn patch(sink: &dyn Sink, (patches, count): (u64, usize), bank: u64) -> Result<()> {
    let params = PatchParams { patches, bank, count: count as u32 };
    sink.launch(&sink.gpu().functions.install()?.patch, grid([count.div_ceil(THREADS), 1]), &params)
}
