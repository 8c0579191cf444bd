//! What the CPU's kernels can do, for the compiler.

use super::elementwise::CHUNK;
use super::isa::{AnyIsa, Isa, with_isa};
use super::microbatch;
use crate::compile::Target;
use crate::compile::microbatch::MicrobatchPolicy;

pub(super) fn of(isa: AnyIsa, threads: usize) -> Target {
    Target {
        panel_width: with_isa!(isa, isa => isa.panel_width()),
        packs_row_major: false,
        register_length: Some(CHUNK),
        fuses_clamp: true,
        fuses_gate: true,
        fuses_sum: true,
        packs_on_the_fly: true,
        has_winograd: true,
        has_narrow_weights: true,
        gathers_packed: true,
        has_transposing_copy: true,
        microbatches: Some(MicrobatchPolicy { threads, choose: microbatch::choose }),
    }
}
