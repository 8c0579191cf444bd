//! Packing, copies, and loops, whose iterations are launched one after the other.

use super::{Launcher, MANY_BLOCKS, checked_size};
use crate::backend::cuda::params::{CopyParams, Divisor, MAX_COPIES, PackParams, THREADS, Taps};
use crate::backend::cuda::target::VEC4;
use crate::compile::kernel::{BufferId, Loop, LoopCarry, Pack, SizeId};
use crate::error::Result;

impl Launcher<'_> {
    pub(super) fn pack(&self, pack: &Pack) -> Result<()> {
        const SIDE: usize = 32;
        let (k, n) = (self.count(pack.k.length)?, self.count(pack.n.length)?);
        let (batch, pitch) = (self.count(pack.batch)?, n.next_multiple_of(VEC4));
        checked_size([batch, k, pitch])?;
        let (row_tiles, column_tiles) = (k.div_ceil(SIDE), n.div_ceil(SIDE));
        let params = PackParams {
            matrices: self.view(&pack.matrices)?,
            output: self.buffer(pack.output),
            taps: Taps::new(self.count(pack.taps)?, k),
            row_tiles: Divisor::new(row_tiles),
            column_tiles: Divisor::new(column_tiles),
            element_bytes: pack.matrices.dtype.size() as u32,
            rows: k as u32,
            columns: n as u32,
            pitch: pitch as u32,
            row_stride: self.stride(pack.k.stride)?,
            column_stride: self.stride(pack.n.stride)?,
        };
        self.launch(
            &self.functions().layout()?.pack,
            [batch * row_tiles * column_tiles, 1],
            &params,
        )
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
            self.launch(&self.functions().layout()?.copy_each, [blocks, count], &params)?;
        }
        Ok(())
    }
}
