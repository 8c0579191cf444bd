//! Fused elementwise code, interpreted a chunk at a time.
//!
//! Each instruction fills a register of [`CHUNK`] elements, so decoding costs little per element
//! and nothing between the loads and the store leaves L1. Floats are held as `f32` and everything
//! else as `i64`.

mod accumulator;
mod copy;
mod fast_path;
pub(super) mod map;
pub(super) mod map_sum;
pub(super) mod update;

use super::threads::Scratch;
use crate::compile::kernel::{Code, Registers};
use crate::tensor::DType;

pub(super) const CHUNK: usize = 256;

type ChunkRegister = [u64];

/// Where in its row of scratch memory an instruction's result starts. Floats fill half a row, and
/// alternate between the halves so as to use every cache set.
#[inline(always)]
fn start_in_row(row: usize, dtype: DType) -> usize {
    usize::from(dtype.is_float() && row & 2 != 0) * CHUNK / 2
}

#[derive(Clone, Copy)]
struct Routine<'a> {
    code: &'a Code,
    registers: &'a Registers,
}

impl Routine<'_> {
    #[inline(always)]
    fn result(self, position: usize, scratch: &mut Scratch) -> &mut ChunkRegister {
        let row = self.registers[position].index;
        &mut scratch[row][start_in_row(row, self.code[position].1)..]
    }
}
