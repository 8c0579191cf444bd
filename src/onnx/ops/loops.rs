//! `Loop`, where the number of iterations is known before a run. It becomes a scan.
//!
//! PyTorch states that number. tf2onnx carries a counter, and compares it with a limit in the body.
//! So the body is first imported on trial, with the iteration's number as a named size, to prove
//! by induction which carries are counters and when the condition ends.

use super::Handler::Many;
use super::control::{as_condition, subgraph};
use super::{NodeContext, OnnxValue, OpTable, tensors};
use crate::error::{Error, Result, ensure, error};
use crate::graph::{BinaryOp, Condition, Op, Value};
use crate::onnx::proto;
use crate::tensor::{DType, Dim, Tensor, bracketed};
use std::collections::{HashMap, HashSet};

pub(super) const OPS: OpTable = &[("Loop", Many(counted_loop))];

/// Exporters write a limit about this high, or higher, to say that there is none.
const NO_LIMIT: i64 = 1 << 30;
/// Each trial after the second rules out at least one supposed counter.
const MAX_TRIALS: usize = 8;

struct Carry {
    initial: Value,
    /// The body only passes it on, as tf2onnx does with weights, so it stays outside the scan.
    is_invariant: bool,
    counter: Option<Counter>,
}

/// An integer that is `start + step * iteration`.
#[derive(Clone, PartialEq)]
struct Counter {
    start: Dim,
    step: Dim,
}

fn counted_loop(c: &mut NodeContext) -> Result<Vec<OnnxValue>> {
    let body = subgraph(c, "body")?;
    let mut carries = carries(c, body)?;
    let count = iteration_count(c, body, &mut carries)?;
    let varying = carries.iter().filter(|carry| !carry.is_invariant);
    let initial: Vec<Value> = varying.map(|carry| carry.initial).collect();
    let iterations = c.iota(count)?;
    let open = c.begin_scan(&[iterations], &initial)?;
    let current = with_invariants(&carries, &open.carries);
    let outcome = import_body(c, body, open.items[0], &current).and_then(|outputs| {
        let (next, kept) = outputs[1..].split_at(carries.len());
        let next = next.iter().zip(&carries).zip(&body.inputs[2..]);
        let next =
            next.filter(|((_, carry), _)| !carry.is_invariant).map(|((&next, carry), input)| {
                check_shape_stays(c, &input.name, carry.initial, next).map(|()| next)
            });
        Ok((next.collect::<Result<_>>()?, kept.to_vec()))
    });
    let (last, stacked) = c.end_scan(open, false, outcome)?;
    Ok(tensors(with_invariants(&carries, &last).into_iter().chain(stacked)))
}

fn carries(c: &NodeContext, body: &proto::Graph) -> Result<Vec<Carry>> {
    let count = c.node.inputs.len().saturating_sub(2);
    let agrees = body.inputs.len() == 2 + count && body.outputs.len() > count;
    ensure!(agrees, InvalidGraph, "its body must take and give a condition and {count} carries");
    let mut sources: HashMap<&String, &String> = HashMap::new();
    for node in body.nodes.iter().filter(|node| node.op_type == "Identity") {
        if let ([input], [output]) = (&node.inputs[..], &node.outputs[..]) {
            sources.insert(output, sources.get(input).copied().unwrap_or(input));
        }
    }
    let carry = |index: usize| {
        let (input, output) = (&body.inputs[2 + index].name, &body.outputs[1 + index].name);
        let is_invariant = sources.get(output).copied().unwrap_or(output) == input;
        Ok(Carry { initial: c.arg(2 + index)?, is_invariant, counter: None })
    };
    (0..count).map(carry).collect()
}

/// Gives a value for each carry, given those of the ones that vary.
fn with_invariants(carries: &[Carry], varying: &[Value]) -> Vec<Value> {
    let mut varying = varying.iter().copied();
    let value =
        |carry: &Carry| if carry.is_invariant { Some(carry.initial) } else { varying.next() };
    carries.iter().filter_map(value).collect()
}

/// Gives the condition, the next carries and the values to stack.
fn import_body<'a>(
    c: &mut NodeContext<'_, 'a>,
    body: &'a proto::Graph,
    iteration: Value,
    carries: &[Value],
) -> Result<Vec<Value>> {
    let goes_on = c.constant(Tensor::new(&[true], &[])?)?;
    let outputs = c.importer.inline(body, &[&[iteration, goes_on], carries].concat())?;
    outputs.iter().map(OnnxValue::tensor).collect()
}

/// A scan would broadcast the next value, where a `Loop` lets its shape change.
fn check_shape_stays(c: &NodeContext, name: &str, initial: Value, next: Value) -> Result<()> {
    let (before, after) = (c.shape(initial)?, c.shape(next)?);
    let may_agree = |(a, b): (&Dim, &Dim)| a == b || (!b.is(1) && (a - b).fixed().is_none());
    ensure!(
        before.len() == after.len() && before.iter().zip(&after).all(may_agree),
        Unsupported,
        "`{name}` changes from {} to {} in an iteration, and a carried value must keep its shape",
        bracketed(&before),
        bracketed(&after)
    );
    Ok(())
}

fn iteration_count<'a>(
    c: &mut NodeContext<'_, 'a>,
    body: &'a proto::Graph,
    carries: &mut [Carry],
) -> Result<Dim> {
    let mut single =
        |position| c.optional_dims(position)?.map(|dims| c.single(dims, position)).transpose();
    let (stated, starts) = (single(0)?, single(1)?.unwrap_or(Dim::ONE));
    let is_limit = |limit: &Dim| limit.fixed().is_none_or(|limit| limit < NO_LIMIT);
    let of_body = limits_of_body(c, body, carries)?;
    let least = |limits: Vec<Dim>| {
        let limits = stated.iter().cloned().chain(limits).filter(is_limit);
        limits
            .reduce(|a, b| a.min(b))
            .map(|least| least.max(0))
            .ok_or_else(|| error!(Unsupported, "nothing limits it to under {NO_LIMIT} iterations"))
    };
    // The body's condition cannot prevent the first iteration.
    let exact = starts * least(of_body.iter().map(|limit| limit.max(1)).collect())?;
    if exact.fixed().is_some() {
        return Ok(exact);
    }
    // The exact expression would hide from the shape rules that the count is an input's length.
    let usual = least(of_body)?;
    if usual != exact {
        let subject = format!("the count of Loop `{}`", c.node.label());
        c.importer.assumptions.push((Condition::equal(usual.clone(), exact), subject));
    }
    Ok(usual)
}

/// Lists the numbers of iterations after which the body's condition turns false.
fn limits_of_body<'a>(
    c: &mut NodeContext<'_, 'a>,
    body: &'a proto::Graph,
    carries: &mut [Carry],
) -> Result<Vec<Dim>> {
    for carry in carries.iter_mut().filter(|carry| !carry.is_invariant) {
        if matches!(c.dtype(carry.initial)?, DType::I32 | DType::I64) {
            let start = c.static_integer(carry.initial)?;
            carry.counter = start.map(|start| Counter { start, step: Dim::ZERO });
        }
    }
    let (mark, iteration) = (c.importer.mark(), c.importer.unused_size());
    for trial in 0..MAX_TRIALS {
        let mut current = Vec::new();
        for carry in carries.iter() {
            current.push(on_trial(c, carry, &iteration)?);
        }
        let number = c.size(&iteration)?;
        let outputs = import_body(c, body, number, &current)?;
        let mut is_proven = true;
        for (carry, &next) in carries.iter_mut().zip(&outputs[1..]) {
            let Some(Counter { start, step }) = carry.counter.clone() else { continue };
            let change = c.static_integer(next)?.map(|next| next - &start - &step * &iteration);
            if change.as_ref() != Some(&step) {
                // The first trial guesses the step, and the next ones check it.
                let guess = change.filter(|change| trial == 0 && change.fixed().is_some());
                (carry.counter, is_proven) = (guess.map(|step| Counter { start, step }), false);
            }
        }
        let limits =
            is_proven.then(|| limits_of_condition(c, outputs[0], &iteration)).transpose()?;
        c.importer.roll_back(&mark);
        if let Some(limits) = limits {
            return Ok(limits);
        }
    }
    Err(not_counted())
}

/// Gives what is known of a carry's value in any iteration.
fn on_trial(c: &mut NodeContext, carry: &Carry, iteration: &Dim) -> Result<Value> {
    let (dtype, shape) = (c.dtype(carry.initial)?, c.shape(carry.initial)?);
    match &carry.counter {
        _ if carry.is_invariant => Ok(carry.initial),
        Some(Counter { start, step }) => {
            let value = c.size(start + step * iteration)?;
            c.expr(value.cast(dtype).reshape(&shape))
        }
        None => c.input("carried by the loop", dtype, &shape),
    }
}

/// The condition must be a conjunction of comparisons, each of which a counter approaches.
fn limits_of_condition(c: &mut NodeContext, condition: Value, iteration: &Dim) -> Result<Vec<Dim>> {
    let (mut pending, mut seen, mut limits) = (vec![condition], HashSet::new(), Vec::new());
    while let Some(condition) = pending.pop() {
        let node = c.importer.builder.node(condition)?;
        if let Op::Binary(BinaryOp::Min) | Op::Reshape(_) | Op::Broadcast(_) = node.op {
            let new = node.operands.iter().filter(|&&operand| seen.insert(operand));
            pending.extend(new.map(|&operand| c.value(operand)));
        } else if let Some(holds) = c.static_integer(condition)?.and_then(|holds| holds.fixed()) {
            limits.extend((holds == 0).then_some(Dim::ONE));
        } else {
            let slack = as_condition(c, condition)?.and_then(|condition| condition.slack());
            limits.push(slack.and_then(|slack| limit(&slack, iteration)).ok_or_else(not_counted)?);
        }
    }
    Ok(limits)
}

/// Counts the iterations up to and including the first in which `slack` is negative.
fn limit(slack: &Dim, iteration: &Dim) -> Option<Dim> {
    let at = |number| {
        slack.substitute(&|name| (iteration.name() == Some(name)).then(|| Dim::int(number)))
    };
    let (first, fall) = (at(0), at(0) - at(1));
    let is_linear = fall.fixed()? > 0 && *slack == &first - &fall * iteration;
    is_linear.then(|| first.floor_div(fall) + 2)
}

fn not_counted() -> Error {
    error!(
        Unsupported,
        "its body decides during a run when it ends; only a loop that counts up to a constant or \
         to the length of an axis is supported"
    )
}
