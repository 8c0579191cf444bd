//! Refusing what a file computes in `f64` and `f32` cannot. That is the difference of a large input
//! and a value close to it, as in a normaliser of a Unix time.
//!
//! Rounding moves a number by up to 2⁻²⁴ of itself. So where a normaliser's mean and spread are
//! weights, they alone say how far it can be off: each restore checks that, and runs pay nothing.

use super::Call;
use crate::error::Result;
use crate::graph::BinaryOp::{self, Div, Less, Max, Mul};
use crate::graph::{NodeId, Op, Value};
use crate::onnx::proto;
use crate::tensor::{DType, Tensor};
use std::collections::{HashMap, HashSet};

const ROUNDING: f64 = f32::EPSILON as f64 / 2.0;
/// The most error that passes, in units of the scaled difference: of a normaliser's spread.
const TOLERANCE: f64 = 0.01;
/// A spread this small is that of a constant, which rounds just as its mean does.
const NO_SPREAD: f64 = 1e-12;
/// How far back from a scale its spread is looked for.
const MOST_STEPS: usize = 16;

/// What an import keeps about such differences.
pub(in crate::onnx) struct Differences<'a> {
    /// The names that a product or quotient takes, and whose error is judged after it.
    scaled: HashSet<&'a str>,
    /// By its node, each difference that waits for its scale.
    unscaled: HashMap<NodeId, Difference>,
    /// Per node so far.
    sources: Vec<Source>,
}

/// How a value depends on a run's inputs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Fixed,
    Computed,
    /// It holds an input's own elements.
    Input,
}

#[derive(Clone)]
struct Difference {
    /// How far rounding may have moved it.
    error: Value,
    /// Its magnitude, where the error varies by run. A large difference bears a large error.
    magnitude: Option<Value>,
    description: String,
}

impl<'a> Differences<'a> {
    pub(in crate::onnx) fn new(graph: &'a proto::Graph) -> Self {
        let mut scaled = HashSet::new();
        for node in graph.nodes.iter().rev() {
            let is_scaled = || node.outputs.iter().any(|output| scaled.contains(output.as_str()));
            let count = match node.op_type.as_str() {
                "Mul" => 2,
                "Div" => 1,
                "Cast" | "CastLike" | "Identity" if is_scaled() => 1,
                _ => 0,
            };
            scaled.extend(node.inputs.iter().take(count).map(String::as_str));
        }
        Self { scaled, unscaled: HashMap::new(), sources: Vec::new() }
    }
}

impl Difference {
    /// Of two of the node's inputs, which are about `size` large.
    fn new(
        c: &mut Call,
        size: Value,
        magnitude: Option<Value>,
        inputs: [usize; 2],
    ) -> Result<Self> {
        let [a, b] = inputs.map(|position| &c.node.inputs[position]);
        let description = format!("`{a}` and `{b}`");
        Ok(Self { error: c.with_number(Mul, size, ROUNDING)?, magnitude, description })
    }
}

/// The weight of a batch norm, where the difference from its mean passes.
pub(super) fn norm_weight(c: &mut Call, operands: [Value; 5], epsilon: f32) -> Result<Value> {
    let [_, weight, _, mean, variance] = operands;
    let (size, padded) = (c.abs(mean)?, c.with_number(BinaryOp::Add, variance, epsilon.into())?);
    let (difference, deviation) = (Difference::new(c, size, None, [0, 3])?, c.sqrt(padded)?);
    let ones = required(c, &difference, Div, deviation)?;
    c.mul(weight, ones)
}

pub(super) fn subtract(c: &mut Call, a: Value, b: Value) -> Result<Value> {
    let difference = c.sub(a, b)?;
    let (size_of_a, size_of_b) = (c.abs(a)?, c.abs(b)?);
    let (size, magnitude) = match (source(c, a), source(c, b)) {
        (Source::Fixed, Source::Fixed) | (Source::Computed, Source::Computed) => {
            return Ok(difference);
        }
        (Source::Fixed, _) => (size_of_a, None),
        (_, Source::Fixed) => (size_of_b, None),
        _ => (c.minimum(size_of_a, size_of_b)?, Some(c.abs(difference)?)),
    };
    let found = Difference::new(c, size, magnitude, [0, 1])?;
    let differences = &mut c.importer.differences;
    if c.node.outputs.iter().any(|output| differences.scaled.contains(output.as_str())) {
        differences.unscaled.insert(difference.node, found);
        return Ok(difference);
    }
    let one = c.scalar_like(difference, 1.0)?;
    let ones = required(c, &found, Mul, one)?;
    c.mul(difference, ones)
}

/// `a op b`, where either may be such a difference.
pub(super) fn scale(c: &mut Call, op: BinaryOp, mut a: Value, mut b: Value) -> Result<Value> {
    let waiting = |x: Value| c.importer.differences.unscaled.get(&x.node).cloned();
    let (found, factor) = match (waiting(a), waiting(b)) {
        (Some(found), _) => (found, &mut b),
        (None, Some(found)) if op == Mul => (found, &mut a),
        _ => return c.binary(op, a, b),
    };
    let ones = required(c, &found, op, *factor)?;
    *factor = c.mul(*factor, ones)?;
    c.binary(op, a, b)
}

/// Ones, if the difference's error passes once `op` has applied the factor to it.
fn required(c: &mut Call, difference: &Difference, op: BinaryOp, factor: Value) -> Result<Value> {
    let size = c.abs(factor)?;
    let mut error = c.binary(op, difference.error, size)?;
    if let Some(magnitude) = difference.magnitude {
        let scaled = c.binary(op, magnitude, size)?;
        let unit = c.with_number(Max, scaled, 1.0)?;
        error = c.binary(Div, error, unit)?;
    }
    if let Some(spread) = variable_behind(c, factor) {
        let size = c.abs(spread)?;
        let (is_constant, zero) =
            (c.with_number(Less, size, NO_SPREAD)?, c.scalar_like(error, 0.0)?);
        error = c.select(is_constant, zero, error)?;
    }
    let tolerance = c.scalar_like(error, TOLERANCE)?;
    let is_too_large = c.binary(Less, tolerance, error)?;
    let (faults, one) =
        (c.cast(is_too_large, DType::I64)?, c.constant(Tensor::new(&[1f32], &[1])?)?);
    let reason = format!(
        "{} are float64, and too large beside their difference to be subtracted as float32; take \
         a fixed offset off the input before it reaches the model, in training too",
        difference.description
    );
    c.apply(Op::Require(reason.into()), &[one, faults])
}

/// The float variable from which a scale is computed element by element.
fn variable_behind(c: &Call, scale: Value) -> Option<Value> {
    let (nodes, mut pending) = (c.nodes(), vec![scale.node]);
    for _ in 0..MOST_STEPS {
        let id = pending.pop()?;
        match &nodes[id].op {
            Op::Variable(_) if nodes[id].ty.dtype.is_float() => return Some(c.value(id)),
            op if op.is_elementwise() || matches!(op, Op::Broadcast(_)) => {
                pending.extend(nodes[id].operands.iter().rev())
            }
            _ => {}
        }
    }
    None
}

fn source(c: &mut Call, value: Value) -> Source {
    let (nodes, sources) = (c.importer.builder.nodes(), &mut c.importer.differences.sources);
    for node in &nodes[sources.len()..] {
        let inherited = node.operands.iter().map(|&operand| sources[operand]).max();
        let computes = matches!(node.op, Op::Unary(_) | Op::MatMul | Op::Conv { .. })
            || matches!(node.op, Op::Binary(op) if !matches!(op, Max | BinaryOp::Min));
        sources.push(match inherited.unwrap_or(Source::Fixed) {
            _ if matches!(node.op, Op::Input(_)) => Source::Input,
            Source::Input if computes => Source::Computed,
            inherited => inherited,
        });
    }
    sources[value.node]
}
