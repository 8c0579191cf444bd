//! Padding.

use super::Handler::One;
use super::shapes::resolve_axes;
use super::{NodeContext, OpTable};
use crate::error::{Result, ensure};
use crate::graph::BinaryOp::Rem;
use crate::graph::Value;
use crate::tensor::Dim;

pub(super) const OPS: OpTable = &[("Pad", One(pad))];

#[derive(Clone, Copy)]
enum PadMode {
    Edge,
    Reflect,
    Wrap,
}

fn pad(c: &mut NodeContext) -> Result<Value> {
    let modes = [
        ("constant", None),
        ("edge", Some(PadMode::Edge)),
        ("reflect", Some(PadMode::Reflect)),
        ("wrap", Some(PadMode::Wrap)),
    ];
    let (mut x, counts, mode) =
        (c.arg(0)?, c.dims_or_attribute(1, "pads", 11)?, c.choice("mode", &modes)?);
    let rank = c.rank(x)?;
    let axes = c.ints_or_input("axes", 3)?.unwrap_or_else(|| (0..rank as i64).collect());
    ensure!(counts.len() == 2 * axes.len(), InvalidGraph, "it needs two counts per axis");
    let filler = match c.opset() {
        ..11 => c.optional_float("value").map(|value| c.scalar_like(x, value.into())),
        _ => c.optional(2)?.map(|filler| c.reshape(filler, &[])),
    };
    let filler = filler.transpose()?;
    for (index, axis) in resolve_axes(c, &axes, rank)?.into_iter().enumerate() {
        let counts = [&counts[index], &counts[axes.len() + index]];
        x = match mode {
            _ if counts.iter().all(|count| count.is(0)) => x,
            None => c.pad(x, axis, counts, filler)?,
            Some(mode) => {
                let cropped = c.pad(x, axis, [&counts[0].min(0), &counts[1].min(0)], None)?;
                extend(c, cropped, axis, counts.map(|count| count.max(0)), mode)?
            }
        };
    }
    Ok(x)
}

/// Pads with the axis's own elements.
fn extend(
    c: &mut NodeContext,
    x: Value,
    axis: usize,
    [before, after]: [Dim; 2],
    mode: PadMode,
) -> Result<Value> {
    let length = c.shape(x)?.swap_remove(axis);
    let (counting, first) = (c.iota(&length + &before + after)?, c.size(-&before)?);
    let indices = c.add(counting, first)?;
    let indices = match mode {
        PadMode::Edge => {
            let last = c.size(length - 1)?;
            c.clamp(indices, 0, last)?
        }
        PadMode::Reflect => {
            let (distances, period) = (c.abs(indices)?, c.size((length - 1) * 2)?);
            let phase = c.binary(Rem, distances, period)?;
            c.expr(phase.minimum(period - phase))?
        }
        // A gather counts negative indices from the end.
        PadMode::Wrap => {
            let period = c.size(length)?;
            c.binary(Rem, indices, period)?
        }
    };
    c.gather(x, indices, axis as isize)
}
