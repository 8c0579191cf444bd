//! Choosing a training step that recomputes activations, for an arena that does not fit.

use crate::backend::Sizing;
use crate::compile::{Layout, Program};

/// Such a step, with its layout and the size of its arena. That is above `room` if nothing fits.
pub(super) fn squeeze(
    program: &Program,
    size: &impl Fn(&str) -> Option<i64>,
    sizing: &dyn Sizing,
    room: usize,
) -> Option<(Program, Layout, usize)> {
    let mut layout = program.layout();
    program.bind(&mut layout, size)?;
    let scratch = sizing.arena_bytes(program, &layout).saturating_sub(layout.arena_bytes());
    // Where it can, it leaves some for other entries, and for what the ledger does not count.
    let lean = program.recomputing(&layout, (room - room / 16).saturating_sub(scratch));
    lean.bind(&mut layout, size)?;
    let bytes = sizing.arena_bytes(&lean, &layout);
    Some((lean, layout, bytes))
}
