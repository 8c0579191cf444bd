//! Branches on shapes, and loops over an axis.

use super::Handler::{Many, One};
use super::{NodeContext, OnnxValue, OpTable, tensors};
use crate::error::{Result, ensure, error};
use crate::graph::Value;
use crate::onnx::proto;

pub(super) const OPS: OpTable =
    &[("CumSum", One(cumulative_sum)), ("If", Many(branch)), ("Scan", Many(scan))];

fn subgraph<'a>(c: &NodeContext<'_, 'a>, name: &str) -> Result<&'a proto::Graph> {
    let graph = c.attribute(name).and_then(|attribute| attribute.graph.as_ref());
    graph.ok_or_else(|| error!(InvalidGraph, "`{name}` is missing"))
}

/// Exports branch on shapes, which are known here, so only one branch enters the graph.
fn branch(c: &mut NodeContext) -> Result<Vec<OnnxValue>> {
    let condition = c.number(0)?.ok_or_else(|| c.invalid("its condition is missing"))?;
    let (then, otherwise) = (subgraph(c, "then_branch")?, subgraph(c, "else_branch")?);
    c.importer.inline(if condition.int() != 0 { then } else { otherwise }, &[])
}

fn cumulative_sum(c: &mut NodeContext) -> Result<Value> {
    let (x, axis) = (c.arg(0)?, c.number(1)?.ok_or_else(|| c.invalid("its axis is missing"))?);
    let axis = c.axis(axis.int() as isize, c.rank(x)?)?;
    let (exclusive, reverse) = (c.flag("exclusive", false), c.flag("reverse", false));
    let (terms, zero) = (c.move_axis(x, axis, 0)?, c.scalar_like(x, 0.0)?);
    let shape = c.shape(terms)?;
    let zeros = c.broadcast(zero, &shape[1..])?;
    let (_, sums) = c.scan(&[terms], &[zeros], reverse, |g, term, before| {
        let sum = g.add(before[0], term[0])?;
        Ok((vec![sum], vec![if exclusive { before[0] } else { sum }]))
    })?;
    c.move_axis(sums[0], 0, axis)
}

fn scan(c: &mut NodeContext) -> Result<Vec<OnnxValue>> {
    ensure!(c.opset() >= 9, Unsupported, "its form before opset 9 is not supported");
    let (body, mut initial) = (subgraph(c, "body")?, c.args()?);
    let carries = initial.len().checked_sub(c.count("num_scan_inputs", 0)?);
    let carries = carries.ok_or_else(|| c.invalid("it has too few inputs"))?;
    let entry = |list: Option<&[i64]>, index: usize| {
        list.and_then(|list| list.get(index)).map_or(0, |&entry| entry as isize)
    };

    let (axes, directions) = (c.ints("scan_input_axes"), c.ints("scan_input_directions"));
    let mut sequences = initial.split_off(carries);
    for (index, sequence) in sequences.iter_mut().enumerate() {
        let axis = c.axis(entry(axes, index), c.rank(*sequence)?)?;
        let moved = c.move_axis(*sequence, axis, 0)?;
        *sequence = if entry(directions, index) == 0 { moved } else { c.reverse(moved, 0)? };
    }
    let open = c.begin_scan(&sequences, &initial)?;
    let outcome =
        c.importer.inline(body, &[&open.carries[..], &open.items].concat()).and_then(|items| {
            let mut next = items.iter().map(OnnxValue::tensor).collect::<Result<Vec<_>>>()?;
            let kept = next.split_off(carries.min(next.len()));
            Ok((next, kept))
        });
    let (mut outputs, stacked) = c.end_scan(open, false, outcome)?;

    let (axes, directions) = (c.ints("scan_output_axes"), c.ints("scan_output_directions"));
    for (index, stack) in stacked.into_iter().enumerate() {
        let axis = c.axis(entry(axes, index), c.rank(stack)?)?;
        let stack = if entry(directions, index) == 0 { stack } else { c.reverse(stack, 0)? };
        outputs.push(c.move_axis(stack, 0, axis)?);
    }
    Ok(tensors(outputs))
}
