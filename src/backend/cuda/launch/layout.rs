//! Packing, and loops, whose turns are launched one after the other.

use super::{Frame, MANY_BLOCKS, grid, total};
use crate::backend::cuda::params::{self, Copies, Divisor, MOST_COPIES, THREADS};
use crate::backend::cuda::stream::Sink;
use crate::backend::cuda::target::QUAD;
use crate::compile::Packing;
use crate::compile::kernel::{BufferId, Carry, Loop, Pack, Size};
use crate::error::Result;
use crate::tensor::DType;

/// Matrices of `[rows, columns]`, and where they go.
struct Source {
    matrices: params::View,
    dtype: DType,
    /// Those of the batch, the rows and the columns.
    lengths: [usize; 3],
    strides: [i32; 2],
    taps: usize,
    output: u64,
    pitch: usize,
}

impl Source {
    fn launch(self, sink: &dyn Sink) -> Result<()> {
        const SIDE: usize = 32;
        let Self { matrices, dtype, lengths: [batch, rows, columns], strides, taps, output, pitch } =
            self;
        total([batch, rows, pitch])?;
        let (row_tiles, column_tiles) = (rows.div_ceil(SIDE), columns.div_ceil(SIDE));
        let params = params::Pack {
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
        sink.launch(
            &sink.gpu().functions.pack,
            grid([batch * row_tiles * column_tiles, 1]),
            &params,
        )
    }
}

/// Packs a variable's elements from `first` on into its home: whole rows, or whole panels of them.
pub(in crate::backend::cuda) fn pack_piece(
    sink: &dyn Sink,
    (from, dtype, count): (u64, DType, usize),
    first: usize,
    Packing { k, n, by_columns, taps }: Packing,
    home: u64,
) -> Result<()> {
    let pitch = n.next_multiple_of(QUAD);
    total([k, pitch])?;
    let (lengths, strides, offset) = match by_columns {
        true => ([1, k, count / k], [1, k as i32], first / k),
        false => ([1, count / n, n], [n as i32, 1], first / n * pitch),
    };
    let output = home + (offset * size_of::<f32>()) as u64;
    Source { matrices: params::View::at(from), dtype, lengths, strides, taps, output, pitch }
        .launch(sink)
}

impl Frame<'_> {
    pub(super) fn pack(&self, pack: &Pack) -> Result<()> {
        let (k, n) = (self.count(pack.k.length)?, self.count(pack.n.length)?);
        let source = Source {
            matrices: self.view(&pack.matrices)?,
            dtype: DType::F32,
            lengths: [self.count(pack.batch)?, k, n],
            strides: [self.stride(pack.k.stride)?, self.stride(pack.n.stride)?],
            taps: self.count(pack.taps)?,
            output: self.buffer(pack.output),
            pitch: n.next_multiple_of(QUAD),
        };
        source.launch(self.sink)
    }

    pub(super) fn repeat(
        &self,
        Loop { turns, reverse, items, carries, body, stacks }: &Loop,
    ) -> Result<()> {
        let turns = self.layout.size(*turns);
        // The places count slices.
        let copy = |from: (BufferId, usize), to: (BufferId, usize), bytes: Size| {
            let bytes = self.layout.size(bytes) as u64;
            let [from, to] = [from, to].map(|(buffer, at)| self.buffer(buffer) + at as u64 * bytes);
            [from, to, bytes]
        };
        let carrying = |ends: fn(&Carry) -> [BufferId; 2]| {
            carries
                .iter()
                .map(move |carry| copy((ends(carry)[0], 0), (ends(carry)[1], 0), carry.bytes))
        };
        self.copy_each(carrying(|carry| [carry.initial, carry.current]))?;
        for turn in (0..turns).map(|turn| if *reverse { turns - 1 - turn } else { turn }) {
            self.copy_each(
                items
                    .iter()
                    .map(|item| copy((item.whole, turn), (item.slice, 0), item.slice_bytes)),
            )?;
            self.launch_each(body)?;
            let stacking = stacks
                .iter()
                .map(|stack| copy((stack.slice, 0), (stack.whole, turn), stack.slice_bytes));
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

    /// Each is from, to, and the bytes. They run at once.
    pub(in crate::backend::cuda) fn copy_each(
        &self,
        copies: impl Iterator<Item = [u64; 3]>,
    ) -> Result<()> {
        let mut copies = copies.filter(|&[_, _, bytes]| bytes > 0).peekable();
        while copies.peek().is_some() {
            let mut params = Copies([[0; 3]; MOST_COPIES]);
            let count =
                params.0.iter_mut().zip(&mut copies).map(|(slot, copy)| *slot = copy).count();
            let longest = params.0.iter().map(|&[_, _, bytes]| bytes as usize).max().unwrap_or(0);
            let blocks = longest.div_ceil(16 * THREADS).min(8 * MANY_BLOCKS);
            self.launch(&self.functions().copy_each, [blocks, count], &params)?;
        }
        Ok(())
    }
}
