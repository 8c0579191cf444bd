//! Ops that take parts of a tensor or of a sequence.

use super::Handler::{Many, One};
use super::shapes::resolve_axes;
use super::{NodeContext, OnnxValue, OpTable, tensors};
use crate::error::{Result, ensure, error};
use crate::graph::{Op, Value};
use crate::onnx::budget::check_list_length;
use crate::onnx::partial_eval::is_less;
use crate::onnx::sizes::fixing_cure;
use crate::tensor::Dim;

pub(super) const OPS: OpTable = &[
    ("ConcatFromSequence", One(concat_sequence)),
    ("Gather", One(gather)),
    ("GatherElements", One(gather_elements)),
    ("SequenceAt", One(sequence_at)),
    ("SequenceConstruct", Many(|c| Ok(vec![OnnxValue::Sequence(c.args()?.into())]))),
    ("Slice", One(slice)),
    ("Split", Many(split)),
    ("SplitToSequence", Many(split_to_sequence)),
];

/// Exporters write a bound at least this far out for the end of an axis.
const OPEN_END: i64 = i32::MAX as i64;

/// One known index is a view, and needs no kernel.
fn gather(c: &mut NodeContext) -> Result<Value> {
    let (data, indices) = (c.arg(0)?, c.arg(1)?);
    let axis = c.axis_of(data, 0)?;
    let Some(index) = c.static_integer(indices)? else {
        return c.gather(data, indices, axis as isize);
    };
    let shape = c.shape(data)?;
    let one = c.slice(data, axis as isize, from_start(&index, &shape[axis]), 1)?;
    let shape = [&shape[..axis], &c.shape(indices)?, &shape[axis + 1..]].concat();
    c.reshape(one, &shape)
}

fn gather_elements(c: &mut NodeContext) -> Result<Value> {
    let (data, indices, axis) = (c.arg(0)?, c.arg(1)?, c.int("axis", 0));
    c.gather_elements(data, indices, axis as isize)
}

/// Resolves a position that counts from the end if it is negative.
fn from_start(position: &Dim, extent: &Dim) -> Dim {
    position + is_less(position, &Dim::ZERO) * extent
}

fn slice(c: &mut NodeContext) -> Result<Value> {
    let (mut x, starts, ends) =
        (c.arg(0)?, c.dims_or_attribute(1, "starts", 10)?, c.dims_or_attribute(2, "ends", 10)?);
    let count = starts.len();
    let axes = c.ints_or_input("axes", 3)?.unwrap_or_else(|| (0..count as i64).collect());
    let steps = c.ints_or_input("steps", 4)?.unwrap_or_else(|| vec![1; count]);
    let agree = [ends.len(), axes.len(), steps.len()] == [count; 3] && !steps.contains(&0);
    ensure!(agree, InvalidGraph, "it needs a start, an end and a step other than 0 for each axis");
    for (index, axis) in resolve_axes(c, &axes, c.rank(x)?)?.into_iter().enumerate() {
        let (extent, step) = (c.shape(x)?.swap_remove(axis), steps[index].clamp(-1 << 48, 1 << 48));
        let lowest = Dim::int(step.min(0).signum());
        let highest = &extent + &lowest;
        let mut start = bound(&starts[index], &extent, &Dim::ZERO, &highest);
        let mut end = bound(&ends[index], &extent, &lowest, &highest);
        // Bounds that only trim the ends are not clamped: if they needed it, nothing would be left.
        if extent.fixed().is_none() && step > 0 {
            start = starts[index]
                .fixed()
                .filter(|start| (0..OPEN_END).contains(start))
                .map_or(start, Dim::int);
            end = ends[index]
                .fixed()
                .filter(|end| (1 - OPEN_END..0).contains(end))
                .map_or(end, |end| &extent + Dim::int(end));
        }
        let distance = if step > 0 { &end - &start } else { &start - &end };
        let length = (distance + Dim::int(step.abs() - 1)).floor_div(Dim::int(step.abs()));
        let length = if Dim::ZERO.at_least(&length) { Dim::ZERO } else { length };
        x = c.apply(Op::Slice { axis, start, length, step }, &[x])?;
    }
    Ok(x)
}

/// ONNX clamps a slice's bounds. Clamping `:seq` or `-1:` would hide from the shape rules that the
/// length is `seq` or 1, so such bounds are taken to be in range, and runs check that they are.
fn bound(position: &Dim, extent: &Dim, lowest: &Dim, highest: &Dim) -> Dim {
    match (position.fixed(), extent.fixed()) {
        (Some(OPEN_END..), None) => highest.clone(),
        (Some(far), None) if far <= -OPEN_END => lowest.clone(),
        (Some(-1..=1), None) => from_start(position, extent),
        (Some(0..), _) => position.min(highest),
        (Some(_), _) => (extent + position).max(lowest),
        (None, _) if position.at_least(highest) => highest.clone(),
        (None, _) => from_start(position, extent),
    }
}

fn split(c: &mut NodeContext) -> Result<Vec<OnnxValue>> {
    c.ignore_attributes(&["num_outputs"]);
    let x = c.arg(0)?;
    let axis = c.axis_of(x, 0)?;
    let stated =
        c.ints("split").map(|lengths| lengths.iter().map(|&length| Dim::int(length)).collect());
    let lengths = match c.optional_dims(1)?.or(stated) {
        Some(lengths) => lengths,
        None => {
            let (extent, count) = (c.shape(x)?.swap_remove(axis), c.node.outputs.len().max(1));
            equal_parts(&extent, &(&extent + (count - 1)).floor_div(count), count)
        }
    };
    cut(c, x, axis, &lengths).map(tensors)
}

fn split_to_sequence(c: &mut NodeContext) -> Result<Vec<OnnxValue>> {
    let x = c.arg(0)?;
    let (axis, keep, given) = (c.axis_of(x, 0)?, c.flag("keepdims", true), c.optional_dims(1)?);
    let extent = c.shape(x)?.swap_remove(axis);
    let lengths = match given.clone() {
        Some(lengths) if c.rank(c.arg(1)?)? > 0 => lengths,
        single => {
            let length = c.single(single.unwrap_or(vec![Dim::ONE]), 1)?;
            let count = match extent.floor_div(&length) {
                exact if &exact * &length == extent => exact,
                _ => (&extent + &length - 1).floor_div(&length),
            };
            let count = count.as_usize().ok_or_else(|| {
                error!(Unsupported, "the number of parts must be fixed{}", fixing_cure([&count]))
            })?;
            check_list_length(count, "parts")?;
            equal_parts(&extent, &length, count)
        }
    };
    let mut parts = cut(c, x, axis, &lengths)?;
    if given.is_none() && !keep {
        parts =
            parts.into_iter().map(|part| c.squeeze(part, axis as isize)).collect::<Result<_>>()?;
    }
    Ok(vec![OnnxValue::Sequence(parts.into())])
}

/// The last part takes what is left.
fn equal_parts(extent: &Dim, length: &Dim, count: usize) -> Vec<Dim> {
    (1..=count)
        .map(|part| if part < count { length.clone() } else { extent - length * (count - 1) })
        .collect()
}

fn cut(c: &mut NodeContext, x: Value, axis: usize, lengths: &[Dim]) -> Result<Vec<Value>> {
    check_list_length(lengths.len(), "parts")?;
    let mut start = Dim::ZERO;
    let part = |length: &Dim| {
        let end = &start + length;
        let part = c.slice(x, axis as isize, std::mem::replace(&mut start, end), length)?;
        c.importer.charge_new_nodes().map(|()| part)
    };
    let parts = lengths.iter().map(part).collect();
    // If the budget ran out, that is the error to report, and not the lengths.
    c.importer.charge_new_nodes()?;
    let is_whole = (start - &c.shape(x)?[axis]).fixed().is_none_or(|surplus| surplus == 0);
    ensure!(is_whole, InvalidGraph, "its parts do not add up to the axis");
    parts
}

fn concat_sequence(c: &mut NodeContext) -> Result<Value> {
    let mut parts = sequence(c)?.to_vec();
    c.importer.charge_operands(&parts)?;
    let axis = c.int("axis", 0) as isize;
    if c.flag("new_axis", false) {
        parts = parts.into_iter().map(|part| c.unsqueeze(part, axis)).collect::<Result<_>>()?;
    }
    c.concat(&parts, axis)
}

fn sequence_at(c: &mut NodeContext) -> Result<Value> {
    let position = c.number(1)?.ok_or_else(|| c.invalid("its position is missing"))?.int();
    let parts = sequence(c)?;
    let position = if position < 0 { position + parts.len() as i64 } else { position };
    parts.get(position as usize).copied().ok_or_else(|| c.invalid("the position is out of range"))
}

fn sequence<'c>(c: &'c NodeContext) -> Result<&'c [Value]> {
    match c.item(0)? {
        OnnxValue::Sequence(parts) => Ok(parts),
        OnnxValue::Tensor(_) => Err(c.invalid("it needs a sequence")),
    }
}
