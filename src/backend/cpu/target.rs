//! What the CPU's kernels can do, for the compiler.

use super::elementwise::BLOCK;
use super::isa::{Chosen, Isa, with_isa};
use crate::compile::Target;

pub(super) fn of(isa: Chosen) -> Target {
    Target {
        panel_width: with_isa!(isa, isa => isa.panel_width()),
        packs_row_major: false,
        register_length: Some(BLOCK),
        fuses_clamp: true,
        fuses_sum: true,
        packs_on_the_fly: true,
        has_winograd: true,
    }
}
