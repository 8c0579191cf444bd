//! Branches on shapes, and loops over an axis.

use super::Handler::{Many, One};
use super::{NodeContext, OnnxValue, OpTable, tensors};
use crate::error::{Result, ensure, error};
use crate::graph::{BinaryOp, Condition, Op, Value};
use crate::onnx::proto;
use crate::onnx::sizes::fixing_cure;
use crate::tensor::{DType, Dim};

pub(super) const OPS: OpTable =
    &[("CumSum", One(cumulative_sum)), ("If", Many(branch)), ("Scan", Many(scan))];

pub(super) fn subgraph<'a>(c: &NodeContext<'_, 'a>, name: &str) -> Result<&'a proto::Graph> {
    let graph = c.attribute(name).and_then(|attribute| attribute.graph.as_ref());
    graph.ok_or_else(|| error!(InvalidGraph, "`{name}` is missing"))
}

/// Only one branch enters the graph. If the condition depends on a named size, each is tried.
fn branch(c: &mut NodeContext) -> Result<Vec<OnnxValue>> {
    let (then, otherwise) = (subgraph(c, "then_branch")?, subgraph(c, "else_branch")?);
    let value = c.arg(0)?;
    let holds = match c.static_integer(value)? {
        Some(known) if known.fixed().is_some() => !known.is(0),
        Some(flag) => {
            let plain = Condition::equal(flag, Dim::ZERO).negated();
            let condition = as_condition(c, value)?.unwrap_or(plain);
            c.importer.choices.decide(condition, c.node.label())?
        }
        None => c.number(0)?.is_some_and(|number| number.int() != 0),
    };
    c.importer.inline(if holds { then } else { otherwise }, &[])
}

/// Reads a bool as a comparison of two expressions over the named sizes, if it is one.
pub(super) fn as_condition(c: &mut NodeContext, value: Value) -> Result<Option<Condition>> {
    let (mut id, mut is_negated) = (value.node, false);
    loop {
        let node = c.nodes()[id].clone();
        let is_on_bools = node.operands.iter().all(|&id| c.nodes()[id].ty.dtype == DType::Bool);
        let (op, sides) = match (node.op, &node.operands[..]) {
            (Op::Reshape(_) | Op::Broadcast(_), &[operand]) => {
                id = operand;
                continue;
            }
            (Op::Binary(op), &[a, b]) if op.compares() => (op, [c.value(a), c.value(b)]),
            _ => return Ok(None),
        };
        let (Some(a), Some(b)) = (c.comparand(sides[0])?, c.comparand(sides[1])?) else {
            return Ok(None);
        };
        let condition = match op {
            BinaryOp::Equal if is_on_bools && b.is(0) => {
                (id, is_negated) = (sides[0].node, !is_negated);
                continue;
            }
            BinaryOp::Equal => Condition::equal(a, b),
            BinaryOp::Less => Condition::at_most(a + 1, b),
            _ => Condition::at_most(a, b),
        };
        return Ok(Some(if is_negated { condition.negated() } else { condition }));
    }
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
    if c.opset() >= 9 {
        let operands = c.args()?;
        return scan_one(c, operands, "scan_input_directions").map(tensors);
    }
    // At opset 8 every operand has a batch axis, whose samples are scanned one after another.
    ensure!(c.optional(0)?.is_none(), Unsupported, "`sequence_lens` is not supported");
    let operands = (1..c.node.inputs.len().max(2)).map(|position| c.arg(position));
    let operands = operands.collect::<Result<Vec<_>>>()?;
    let batch = c.shape(operands[0])?.swap_remove(c.axis(0, c.rank(operands[0])?)?);
    let count = batch.as_usize().ok_or_else(|| {
        error!(Unsupported, "at opset 8 it needs a fixed batch{}", fixing_cure([&batch]))
    })?;
    let mut results = vec![Vec::new(); c.node.outputs.len()];
    for sample in 0..count {
        let own = |&operand: &Value| c.slice(operand, 0, sample, 1).and_then(|x| c.squeeze(x, 0));
        let own = operands.iter().map(own).collect::<Result<_>>()?;
        for (parts, result) in results.iter_mut().zip(scan_one(c, own, "directions")?) {
            parts.push(c.unsqueeze(result, 0)?);
        }
        c.importer.charge_new_nodes()?;
    }
    results.iter().map(|parts| c.concat(parts, 0).map(OnnxValue::Tensor)).collect()
}

/// The operands are the initial carries and then the sequences.
fn scan_one(c: &mut NodeContext, mut initial: Vec<Value>, directions: &str) -> Result<Vec<Value>> {
    let body = subgraph(c, "body")?;
    let carries = initial.len().checked_sub(c.count("num_scan_inputs", 0)?);
    let carries = carries.ok_or_else(|| c.invalid("it has too few inputs"))?;
    let entry = |list: Option<&[i64]>, index: usize| {
        list.and_then(|list| list.get(index)).map_or(0, |&entry| entry as isize)
    };

    let (axes, directions) = (c.ints("scan_input_axes"), c.ints(directions));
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
    Ok(outputs)
}
