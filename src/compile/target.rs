//! What the compiler has to know about a back end.

use super::microbatch::MicrobatchPolicy;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    /// Columns per panel of a packed matrix.
    pub(crate) panel_width: usize,
    /// Whether a packed matrix is row-major, with its rows padded to whole panels. Otherwise one
    /// panel follows another.
    pub(crate) packs_row_major: bool,
    /// The elements in a register, where elementwise code is interpreted a chunk at a time. A load
    /// that gives the same values for every chunk then keeps its register.
    pub(crate) register_length: Option<usize>,
    /// Whether an epilogue can clamp to [`Clamp`](super::kernel::Clamp).
    pub(crate) fuses_clamp: bool,
    /// Whether an epilogue can [gate](super::kernel::Epilogue::gate).
    pub(crate) fuses_gate: bool,
    /// Whether there is a kernel for [`MapSum`](super::kernel::MapSum), which never stores its terms.
    pub(crate) fuses_sum: bool,
    /// Whether a product can take an [`Unpacked`](super::kernel::Unpacked) right operand.
    pub(crate) packs_on_the_fly: bool,
    /// Whether 3×3 convolutions can use Winograd's algorithm.
    pub(crate) has_winograd: bool,
    /// Whether products and gathers can read weights of `bf16` and `f16`.
    pub(crate) has_narrow_weights: bool,
    /// Whether a gather can read from a packed matrix, so that a tied embedding is stored once.
    pub(crate) gathers_packed: bool,
    /// Whether a copy that transposes is much quicker than elementwise code that loads across rows.
    pub(crate) has_transposing_copy: bool,
    /// Set if groups of kernels can run a few items of a batch at a time.
    pub(crate) microbatches: Option<MicrobatchPolicy>,
}
