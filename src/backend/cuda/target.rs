//! What the kernels of `kernels/` can do, for the compiler.

use crate::compile::Target;

/// The floats in a `float4`. Each row of a product's right operand is padded to a multiple of it.
pub(super) const VEC4: usize = 4;

pub(super) const TARGET: Target = Target {
    panel_width: VEC4,
    packs_row_major: true,
    register_length: None,
    fuses_clamp: false,
    fuses_gate: false,
    fuses_sum: false,
    packs_on_the_fly: false,
    has_winograd: false,
    has_narrow_weights: true,
    gathers_packed: true,
    has_transposing_copy: false,
    microbatches: None,
};
