//! A product's operands, once their views have been checked.

use crate::backend::cpu::epilogue::BoundEpilogue;
use crate::backend::cpu::frame::Frame;
use crate::backend::cpu::threads::SharedOutput;
use crate::compile::kernel::MatMul;

/// A product whose views have been checked against their buffers.
pub(super) struct Gemm<'a> {
    pub(super) matmul: &'a MatMul,
    pub(super) frame: &'a Frame<'a>,
    pub(super) a: &'a [f32],
    /// B's panels, in its own type. This is empty unless B is packed ahead of the run.
    pub(super) b: &'a [u8],
    pub(super) packs_a: bool,
    /// The row stride of an unpacked B, if the microkernel reads it in place.
    pub(super) ldb: Option<isize>,
    /// Whether the elements are computed as dot products.
    pub(super) takes_dots: bool,
    pub(super) epilogue: BoundEpilogue<'a>,
    pub(super) output: SharedOutput<'a, f32>,
}
