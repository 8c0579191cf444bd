//! Gathers and scatters by several indices at once, and `ScatterElements`.

use super::Handler::One;
use super::{NodeContext, OpTable};
use crate::error::{Result, error};
use crate::graph::BinaryOp::{self, Add, Max, Min, Mul};
use crate::graph::Value;
use crate::tensor::{Dim, element_count};

pub(super) const OPS: OpTable = &[
    ("GatherND", One(gather_nd)),
    ("Scatter", One(scatter_elements)),
    ("ScatterElements", One(scatter_elements)),
    ("ScatterND", One(scatter_nd)),
];

/// Merges the axes of the data that the batch and the indices cover, and gives flat indices along
/// the merged axis.
fn flattened(c: &mut NodeContext, batch_axes: usize) -> Result<(Value, Value)> {
    let (data, indices) = (c.arg(0)?, c.arg(1)?);
    let (shape, mut outer) = (c.shape(data)?, c.shape(indices)?);
    let covered = outer.pop().and_then(|parts| parts.as_usize()?.checked_add(batch_axes));
    let covered = covered.filter(|&covered| covered <= shape.len() && batch_axes <= outer.len());
    let covered =
        covered.ok_or_else(|| error!(InvalidGraph, "its indices do not suit its data"))?;

    let batches = c.iota(element_count(&shape[..batch_axes]))?;
    let batch_shape = [&shape[..batch_axes], &vec![Dim::ONE; outer.len() - batch_axes]].concat();
    let mut flat_indices = c.reshape(batches, &batch_shape)?;
    for (part, length) in shape[batch_axes..covered].iter().enumerate() {
        let (index, valid) = (c.slice(indices, -1, part, 1)?, c.iota(length)?);
        let index = c.reshape(index, &outer)?;
        // Gathering the index from the valid ones checks it, and resolves a negative one.
        let (index, length) = (c.gather(valid, index, 0)?, c.size(length)?);
        flat_indices = c.expr(flat_indices * length + index)?;
    }
    let rows =
        c.reshape(data, &[&[element_count(&shape[..covered])], &shape[covered..]].concat())?;
    Ok((rows, c.broadcast(flat_indices, &outer)?))
}

fn gather_nd(c: &mut NodeContext) -> Result<Value> {
    let (rows, flat_indices) = flattened(c, c.int("batch_dims", 0) as usize)?;
    c.gather(rows, flat_indices, 0)
}

fn reduction(c: &NodeContext) -> Result<Option<BinaryOp>> {
    c.choice(
        "reduction",
        &[
            ("none", None),
            ("add", Some(Add)),
            ("mul", Some(Mul)),
            ("max", Some(Max)),
            ("min", Some(Min)),
        ],
    )
}

fn scatter_nd(c: &mut NodeContext) -> Result<Value> {
    let (shape, updates, combine) = (c.shape(c.arg(0)?)?, c.arg(2)?, reduction(c)?);
    let (rows, flat_indices) = flattened(c, 0)?;
    let wanted = [&c.shape(flat_indices)?, &c.shape(rows)?[1..]].concat();
    let updates = c.broadcast(updates, &wanted)?;
    let changed = c.scatter([rows, flat_indices, updates], 0, false, combine)?;
    c.reshape(changed, &shape)
}

/// Off the axis the indices may be shorter than the data, whose other parts are joined on again.
fn scatter_elements(c: &mut NodeContext) -> Result<Value> {
    let (mut data, indices, updates) = (c.arg(0)?, c.arg(1)?, c.arg(2)?);
    let (axis, combine, wanted) = (c.axis_of(data, 0)?, reduction(c)?, c.shape(indices)?);
    let mut rests = Vec::new();
    for (other, (have, want)) in c.shape(data)?.iter().zip(&wanted).enumerate() {
        if other != axis && have != want {
            rests.push((other as isize, c.slice(data, other as isize, want, have - want)?));
            data = c.slice(data, other as isize, 0, want)?;
        }
    }
    let updates = c.broadcast(updates, &wanted)?;
    let changed = c.scatter([data, indices, updates], axis, true, combine)?;
    rests.into_iter().rev().try_fold(changed, |part, (other, rest)| c.concat(&[part, rest], other))
}
