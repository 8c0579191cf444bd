//! Ops that read or change a shape or the order of the elements.

use super::Handler::One;
use super::{NodeContext, OpTable};
use crate::error::{Result, ensure};
use crate::graph::{Condition, Op, Value};
use crate::onnx::tensors::check_rank;
use crate::tensor::{Dim, check_terms, element_count};

pub(super) const OPS: OpTable = &[
    ("Concat", One(concat)),
    ("DepthToSpace", One(|c| move_blocks(c, true))),
    ("Expand", One(expand)),
    ("Flatten", One(flatten)),
    ("Reshape", One(reshape)),
    ("Shape", One(shape)),
    ("Size", One(size)),
    ("SpaceToDepth", One(|c| move_blocks(c, false))),
    ("Squeeze", One(squeeze)),
    ("Tile", One(tile)),
    ("Transpose", One(transpose)),
    ("Unsqueeze", One(unsqueeze)),
];

fn concat(c: &mut NodeContext) -> Result<Value> {
    let (parts, axis) = (c.args()?, c.int("axis", 0));
    c.concat(&parts, axis as isize)
}

/// Moves square blocks of pixels to or from the channels. `mode` says whether a channel's own index
/// comes first or last.
fn move_blocks(c: &mut NodeContext, to_space: bool) -> Result<Value> {
    let (x, side) = (c.arg(0)?, c.count("blocksize", 0)?);
    let [batch, channels, height, width] = c.shape_of(x)?;
    let [channels, height, width] = match to_space {
        true => [channels.floor_div(side * side), height, width],
        false => [channels, height.floor_div(side), width.floor_div(side)],
    };
    let in_space =
        [batch.clone(), channels.clone(), height.clone(), side.into(), width.clone(), side.into()];
    let in_depth = c.choice("mode", &[("DCR", [0, 3, 5, 1, 2, 4]), ("CRD", [0, 1, 3, 5, 2, 4])])?;
    if !to_space {
        let shape = [batch, channels * (side * side), height, width];
        return c.expr(x.reshape(&in_space).transpose(&in_depth).reshape(&shape));
    }
    let mut back = [0, 1, 2, 3, 4, 5];
    back.sort_by_key(|&axis| in_depth[axis]);
    let blocks = x.reshape(&in_depth.map(|axis| in_space[axis].clone()));
    c.expr(blocks.transpose(&back).reshape(&[batch, channels, height * side, width * side]))
}

fn expand(c: &mut NodeContext) -> Result<Value> {
    let (x, wanted) = (c.arg(0)?, c.lengths(1)?);
    let shape = c.common_shape(&c.shape(x)?, &wanted)?;
    c.broadcast(x, &shape)
}

fn flatten(c: &mut NodeContext) -> Result<Value> {
    let x = c.arg(0)?;
    let shape = c.shape(x)?;
    let axis = if c.int("axis", 1) == shape.len() as i64 { shape.len() } else { c.axis_of(x, 1)? };
    c.reshape(x, &[element_count(&shape[..axis]), element_count(&shape[axis..])])
}

/// A length of -1 takes what is left, and one of 0 is copied from the operand.
fn reshape(c: &mut NodeContext) -> Result<Value> {
    let (x, mut shape) = (c.arg(0)?, c.lengths(1)?);
    let old = c.shape(x)?;
    if !c.flag("allowzero", false) {
        shape
            .iter_mut()
            .zip(&old)
            .filter(|(dim, _)| dim.is(0))
            .for_each(|(dim, old)| *dim = old.clone());
    }
    // A copied length may have many terms.
    check_terms(&shape)?;
    if let Some(free) = shape.iter().position(|dim| dim.is(-1)) {
        shape[free] = Dim::ONE;
        let others = element_count(&shape);
        ensure!(!others.is(0), InvalidGraph, "a length of -1 is ambiguous beside one of 0");
        shape[free] = element_count(&old).floor_div(others);
    }
    c.reshape(x, &shape)
}

fn shape(c: &mut NodeContext) -> Result<Value> {
    let shape = c.shape(c.arg(0)?)?;
    let rank = shape.len() as i64;
    let clamped =
        |bound: i64| (if bound < 0 { bound + rank } else { bound }).clamp(0, rank) as usize;
    let (start, end) = (clamped(c.int("start", 0)), clamped(c.int("end", rank)));
    c.vector_of(&shape[start..end.max(start)])
}

fn size(c: &mut NodeContext) -> Result<Value> {
    let count = element_count(&c.shape(c.arg(0)?)?);
    c.size(count)
}

/// With no axes given, the rank would depend on the run. Only fixed axes are dropped then. A run in
/// which a named size is 1 is refused, unless nothing is computed from the result.
fn squeeze(c: &mut NodeContext) -> Result<Value> {
    let mut x = c.arg(0)?;
    let shape = c.shape(x)?;
    let dropped = match c.ints_or_input("axes", 1)? {
        Some(axes) => resolve_axes(c, &axes, shape.len())?,
        None => {
            let is_used =
                c.importer.used.contains(c.node.outputs.first().map_or("", String::as_str));
            for length in shape.iter().filter(|length| is_used && length.fixed().is_none()) {
                x = c.apply(Op::Assume(Condition::at_most(2.into(), length.clone())), &[x])?;
            }
            (0..shape.len()).filter(|&axis| shape[axis].is(1)).collect()
        }
    };
    let kept = shape.into_iter().enumerate().filter(|(axis, _)| !dropped.contains(axis));
    c.reshape(x, &kept.map(|(_, dim)| dim).collect::<Vec<_>>())
}

fn unsqueeze(c: &mut NodeContext) -> Result<Value> {
    let (x, axes) = (c.arg(0)?, c.ints_or_input("axes", 1)?.unwrap_or_default());
    let mut shape = c.shape(x)?;
    check_rank(shape.len() + axes.len())?;
    let mut axes = resolve_axes(c, &axes, shape.len() + axes.len())?;
    axes.sort_unstable();
    ensure!(axes.is_sorted_by(|a, b| a < b), InvalidGraph, "it names an axis twice");
    axes.into_iter().for_each(|axis| shape.insert(axis, Dim::ONE));
    c.reshape(x, &shape)
}

pub(super) fn resolve_axes(c: &NodeContext, axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    ensure!(axes.len() <= rank, InvalidGraph, "it names {} of {rank} axes", axes.len());
    axes.iter().map(|&axis| c.axis(axis as isize, rank)).collect()
}

fn tile(c: &mut NodeContext) -> Result<Value> {
    let (mut x, repeats) = (c.arg(0)?, c.dims(1)?);
    ensure!(repeats.len() == c.rank(x)?, InvalidGraph, "it needs one count per axis");
    for (axis, count) in repeats.into_iter().enumerate().filter(|(_, count)| !count.is(1)) {
        let mut shape = c.shape(x)?;
        let stacked = [&shape[..axis], std::slice::from_ref(&count), &shape[axis..]].concat();
        shape[axis] = &shape[axis] * count;
        x = c.expr(x.unsqueeze(axis as isize).broadcast(&stacked).reshape(&shape))?;
    }
    Ok(x)
}

fn transpose(c: &mut NodeContext) -> Result<Value> {
    let x = c.arg(0)?;
    let order = match c.ints("perm") {
        Some(order) => resolve_axes(c, order, c.rank(x)?)?,
        None => (0..c.rank(x)?).rev().collect(),
    };
    c.transpose(x, &order)
}
