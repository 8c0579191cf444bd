//! Fused elementwise code, interpreted a block at a time.
//!
//! Each instruction fills a register of [`BLOCK`] elements, so decoding costs little per element
//! and nothing between the loads and the store leaves the first-level cache. Floats are held as
//! `f32` and everything else as `i64`.

mod accumulator;
mod fast_path;
pub(super) mod map;
pub(super) mod map_sum;
pub(super) mod update;

use super::threads::Scratch;
use crate::compile::kernel::{Code, Registers};
use crate::tensor::DType;

pub(super) const BLOCK: usize = 256;

type Register = [u64];

/// Where in its row of scratch memory an instruction's result starts. Floats fill half a row, and
/// take the halves in turn so as to use every set of the cache.
#[inline(always)]
fn start_in_row(row: usize, dtype: DType) -> usize {
    usize::from(dtype.is_float() && row & 2 != 0) * BLOCK / 2
}

/// Code with the registers that it runs in.
#[derive(Clone, Copy)]
struct Routine<'a> {
    code: &'a Code,
    registers: &'a Registers,
}

impl Routine<'_> {
    #[inline(always)]
    fn result(self, position: usize, scratch: &mut Scratch) -> &mut Register {
        let row = self.registers[position].index;
        &mut scratch[row][start_in_row(row, self.code[position].1)..]
    }
}
