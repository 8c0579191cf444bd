//! Packing, copies, and loops, whose iterations are launched one after the other.

use super::{Launcher, MANY_BLOCKS, checked_size, grid};
use crate::backend::cuda::params::{
    CopyParams, DeviceView, Divisor, MAX_COPIES, PackParams, THREADS,
};
use crate::backend::cuda::stream::Sink;
use crate::backend::cuda::target::VEC4;
use crate::compile::Packing;
use crate::compile::kernel::{BufferId, Loop, LoopCarry, Pack, SizeId};
use crate::error::Result;
use crate::tensor::DType;

struct PackLaunch {
    matrices: DeviceView,
    dtype: DType,
    /// The lengths of the batch, the rows and the columns.
    lengths: [usize; 3],
    strides: [i32; 2],
    taps: usize,
    output: u64,
    pitch: usize,
}

impl PackLaunch {
    fn launch(self, sink: &dyn Sink) -> Result<()> {
        const SIDE: usize = 32;
        let Self { matrices, dtype, lengths: [batch, rows, columns], strides, taps, output, pitch } =
            self;
        checked_size([batch, rows, pitch])?;
        let (row_tiles, column_tiles) = (rows.div_ceil(SIDE), columns.div_ceil(SIDE));
        let params = PackParams {
            matrices,
            output,
            taps: Divisor::new(taps),
            row_tiles: Divisor::new(row_tiles),
            column_tiles: Divisor::new(column_tiles),
            dtype: dtype as u32,
            rows: rows as u32,
            rows_per_tap: (rows / taps.max(1)) as u32,
            columns: columns as u32,
            pitch: pitch as u32,
            row_stride: strides[0],
            column_stride: strides[1],
        };
        let grid = grid([batch * row_tiles * column_tiles, 1]);
        sink.launch(&sink.gpu().functions.pack, grid, &params)
    }
}

/// Packs a variable's elements from `first` on into the bank: whole rows, or whole panels of them.
pub(crate) fn pack_piece(
    sink: &dyn Sink,
    (from, dtype, count): (u64, DType, usize),
    first: usize,
    Packing { k, n, by_columns, taps }: Packing,
    to: u64,
) -> Result<()> {
    let pitch = n.next_multiple_of(VEC4);
    checked_size([k, pitch])?;
    let (lengths, strides, offset) = match by_columns {
        true => ([1, k, count / k], [1, k as i32], first / k),
        false => ([1, count / n, n], [n as i32, 1], first / n * pitch),
    };
    let output = to + (offset * size_of::<f32>()) as u64;
    PackLaunch { matrices: DeviceView::at(from), dtype, lengths, strides, taps, output, pitch }
        .launch(sink)
}

impl Launcher<'_> {
    pub(super) fn pack(&self, pack: &Pack) -> Result<()> {
        let (k, n) = (self.count(pack.k.length)?, self.count(pack.n.length)?);
        let source = PackLaunch {
            matrices: self.view(&pack.matrices)?,
            dtype: DType::F32,
            lengths: [self.count(pack.batch)?, k, n],
            strides: [self.stride(pack.k.stride)?, self.stride(pack.n.stride)?],
            taps: self.count(pack.taps)?,
            output: self.buffer(pack.output),
            pitch: n.next_multiple_of(VEC4),
        };
        source.launch(self.sink)
    }

    pub(super) fn run_loop(&self, scan: &Loop) -> Result<()> {
        let Loop { iterations, reverse, items, carries, body, stacks } = scan;
        let iterations = self.layout.size(*iterations);
        // The offsets count slices.
        let copy = |from: (BufferId, usize), to: (BufferId, usize), bytes: SizeId| {
            let bytes = self.layout.size(bytes) as u64;
            let [from, to] = [from, to].map(|(buffer, at)| self.buffer(buffer) + at as u64 * bytes);
            [from, to, bytes]
        };
        let carrying = |ends: fn(&LoopCarry) -> [BufferId; 2]| {
            carries
                .iter()
                .map(move |carry| copy((ends(carry)[0], 0), (ends(carry)[1], 0), carry.bytes))
        };
        self.copy_each(carrying(|carry| [carry.initial, carry.current]))?;
        for iteration in (0..iterations)
            .map(|iteration| if *reverse { iterations - 1 - iteration } else { iteration })
        {
            self.copy_each(
                items
                    .iter()
                    .map(|item| copy((item.whole, iteration), (item.slice, 0), item.slice_bytes)),
            )?;
            self.launch_each(body)?;
            let stacking = stacks
                .iter()
                .map(|stack| copy((stack.slice, 0), (stack.whole, iteration), stack.slice_bytes));
            let carrying = carrying(|carry| [carry.next, carry.current]);
            // The copies of one launch run at once, so none may read what another writes.
            if stacks.iter().any(|stack| carries.iter().any(|carry| carry.current == stack.slice)) {
                self.copy_each(stacking)?;
                self.copy_each(carrying)?;
            } else {
                self.copy_each(stacking.chain(carrying))?;
            }
        }
        self.copy_each(carrying(|carry| [carry.current, carry.last]))
    }

    /// Runs copies concurrently. Each is a source, a destination and a number of bytes.
    pub(crate) fn copy_each(&self, copies: impl Iterator<Item = [u64; 3]>) -> Result<()> {
        let mut copies = copies.filter(|&[_, _, bytes]| bytes > 0).peekable();
        while copies.peek().is_some() {
            let mut params = CopyParams([[0; 3]; MAX_COPIES]);
            let count =
                params.0.iter_mut().zip(&mut copies).map(|(slot, copy)| *slot = copy).count();
            let longest = params.0.iter().map(|&[_, _, bytes]| bytes as usize).max().unwrap_or(0);
            let blocks = longest.div_ceil(16 * THREADS).min(8 * MANY_BLOCKS);
            self.launch(&self.functions().copy_each, [blocks, count], &params)?;
        }
        Ok(())
    }
}
