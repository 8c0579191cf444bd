//! A product's operands, from its checked buffers down to the pointers that the microkernel advances.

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

/// A position in B: a row of one panel, and the distance to the next panel.
#[derive(Clone, Copy)]
pub(crate) struct Panels<T = f32> {
    pub(crate) start: *const T,
    pub(crate) stride: usize,
}

/// Memory that is prefetched a little at each step, so that it arrives during the arithmetic.
pub(super) struct Prefetch {
    pub(super) start: *const f32,
    /// The floats to advance at each step.
    pub(super) step: usize,
}

/// The variables of the microkernel's loop over `k`.
pub(super) struct LoopState<'a> {
    /// The offset in each row of A.
    pub(super) at: isize,
    /// The strides of the steps that are left.
    pub(super) strides: &'a [isize],
    pub(super) b: *const f32,
    pub(super) fetch: Prefetch,
}
