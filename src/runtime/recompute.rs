//! Choosing a training step that recomputes activations, for an arena that does not fit.

use super::sizes::NamedSizes;
use crate::backend::Sizing;
use crate::compile::{Layout, Program};

pub(super) struct Recomputing {
    pub(super) program: Program,
    pub(super) layout: Layout,
    /// It is above the limit if no such step fits.
    pub(super) arena_bytes: usize,
}

pub(super) fn recompute_to_fit(
    program: &Program,
    sizes: &NamedSizes,
    sizing: &dyn Sizing,
    limit: usize,
) -> Option<Recomputing> {
    let (mut layout, size) = (program.layout(), |name: &str| sizes.get(name));
    program.bind(&mut layout, &size)?;
    let scratch = sizing.arena_bytes(program, &layout).saturating_sub(layout.arena_bytes());
    // A sixteenth is left, where possible, for other entries and for what the ledger does not count.
    let program = program.recomputing(&layout, (limit - limit / 16).saturating_sub(scratch));
    program.bind(&mut layout, &size)?;
    Some(Recomputing { arena_bytes: sizing.arena_bytes(&program, &layout), program, layout })
}
