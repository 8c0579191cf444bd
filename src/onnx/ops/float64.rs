//! Refusing catastrophic cancellation where a file computes in `f64` and this runtime in `f32`: the
//! difference of a large input and a value close to it, as in a normaliser of a Unix time.
//!
//! Rounding moves a number by up to 2⁻²⁴ of itself. So where a normaliser's mean and standard
//! deviation are weights, they alone bound its error: each restore checks that, and runs pay
//! nothing.

use super::NodeContext;
use crate::error::Result;
use crate::graph::BinaryOp::{self, Div, Max, Mul};
use crate::graph::{NodeId, Op, Value};
use crate::onnx::proto;
use std::collections::{HashMap, HashSet};

const ROUNDING: f64 = f32::EPSILON as f64 / 2.0;
/// The largest error that passes, in units of the scaled difference, which for a normaliser are
/// standard deviations.
const TOLERANCE: f64 = 0.01;
/// A standard deviation this small is that of a constant, which rounds just as its mean does.
const CONSTANT_STD: f64 = 1e-12;
/// How many nodes back from a scale its standard deviation is looked for.
const MAX_STEPS: usize = 16;

/// What an import tracks about `f64` subtractions.
pub(in crate::onnx) struct Cancellations<'a> {
    /// The names that a product or quotient takes, and whose error is judged after that scaling.
    scaled: HashSet<&'a str>,
    /// The subtractions whose scaling has not been imported yet, by their nodes.
    unscaled: HashMap<NodeId, Cancellation>,
    /// How each node so far depends on the inputs.
    dependences: Vec<Dependence>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Dependence {
    Fixed,
    Computed,
    /// The value holds an input's own elements.
    Input,
}

#[derive(Clone)]
struct Cancellation {
    /// How far rounding may have moved the difference.
    error: Value,
    /// The difference's magnitude, if the error varies by run. A large difference tolerates a large
    /// error.
    magnitude: Option<Value>,
    description: String,
}

impl<'a> Cancellations<'a> {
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
        Self { scaled, unscaled: HashMap::new(), dependences: Vec::new() }
    }

    /// Forgets all but the first `count` nodes.
    pub(in crate::onnx) fn truncate(&mut self, count: usize) {
        self.unscaled.retain(|&node, _| node < count);
        self.dependences.truncate(count);
    }
}

impl Cancellation {
    /// Describes the subtraction of two of the node's inputs, whose magnitude is about `size`.
    fn new(
        c: &mut NodeContext,
        size: Value,
        magnitude: Option<Value>,
        inputs: [usize; 2],
    ) -> Result<Self> {
        let [a, b] = inputs.map(|position| &c.node.inputs[position]);
        let description = format!("`{a}` and `{b}`");
        Ok(Self { error: c.expr(size * ROUNDING)?, magnitude, description })
    }
}

/// Gives a batch norm's weight, behind the check on the subtraction of its mean.
pub(super) fn checked_norm_weight(
    c: &mut NodeContext,
    operands: [Value; 5],
    epsilon: f32,
) -> Result<Value> {
    let [_, weight, _, mean, variance] = operands;
    let (size, padded) = (c.abs(mean)?, c.expr(variance + epsilon)?);
    let (difference, std_dev) = (Cancellation::new(c, size, None, [0, 3])?, c.sqrt(padded)?);
    let ones = check_error(c, &difference, Div, std_dev)?;
    c.mul(weight, ones)
}

pub(super) fn subtract(c: &mut NodeContext, a: Value, b: Value) -> Result<Value> {
    let difference = c.sub(a, b)?;
    let (size_of_a, size_of_b) = (c.abs(a)?, c.abs(b)?);
    let (size, magnitude) = match (dependence(c, a), dependence(c, b)) {
        (Dependence::Fixed, Dependence::Fixed) | (Dependence::Computed, Dependence::Computed) => {
            return Ok(difference);
        }
        (Dependence::Fixed, _) => (size_of_a, None),
        (_, Dependence::Fixed) => (size_of_b, None),
        _ => (c.minimum(size_of_a, size_of_b)?, Some(c.abs(difference)?)),
    };
    let found = Cancellation::new(c, size, magnitude, [0, 1])?;
    let cancellations = &mut c.importer.cancellations;
    if c.node.outputs.iter().any(|output| cancellations.scaled.contains(output.as_str())) {
        cancellations.unscaled.insert(difference.node, found);
        return Ok(difference);
    }
    let one = c.scalar_like(difference, 1.0)?;
    let ones = check_error(c, &found, Mul, one)?;
    c.mul(difference, ones)
}

/// Gives `a op b`, and checks an operand that is such a difference.
pub(super) fn scale(
    c: &mut NodeContext,
    op: BinaryOp,
    mut a: Value,
    mut b: Value,
) -> Result<Value> {
    let waiting = |x: Value| c.importer.cancellations.unscaled.get(&x.node).cloned();
    let (found, factor) = match (waiting(a), waiting(b)) {
        (Some(found), _) => (found, &mut b),
        (None, Some(found)) if op == Mul => (found, &mut a),
        _ => return c.binary(op, a, b),
    };
    let ones = check_error(c, &found, op, *factor)?;
    *factor = c.mul(*factor, ones)?;
    c.binary(op, a, b)
}

/// Gives ones, and refuses the run or restore if the difference's error is too large once `op` has
/// applied the factor to it.
fn check_error(
    c: &mut NodeContext,
    difference: &Cancellation,
    op: BinaryOp,
    factor: Value,
) -> Result<Value> {
    let size = c.abs(factor)?;
    let mut error = c.binary(op, difference.error, size)?;
    if let Some(magnitude) = difference.magnitude {
        let scaled = c.binary(op, magnitude, size)?;
        error = c.expr(error / scaled.maximum(1.0))?;
    }
    if let Some(std_dev) = variable_behind(c, factor) {
        error = c.expr(std_dev.abs().less(CONSTANT_STD).select(0.0, error))?;
    }
    let is_too_large = c.expr(error.greater(TOLERANCE))?;
    let reason = format!(
        "{} are float64, and too large beside their difference to be subtracted as float32; take \
         a fixed offset off the input before it reaches the model, in training too",
        difference.description
    );
    c.refuse_where(is_too_large, &reason)
}

/// Finds the float variable from which a scale is computed element by element.
fn variable_behind(c: &NodeContext, scale: Value) -> Option<Value> {
    let (nodes, mut pending) = (c.nodes(), vec![scale.node]);
    for _ in 0..MAX_STEPS {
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

fn dependence(c: &mut NodeContext, value: Value) -> Dependence {
    let (nodes, dependences) =
        (c.importer.builder.nodes(), &mut c.importer.cancellations.dependences);
    for node in &nodes[dependences.len()..] {
        let inherited = node.operands.iter().map(|&operand| dependences[operand]).max();
        let computes = matches!(node.op, Op::Unary(_) | Op::MatMul | Op::Conv { .. })
            || matches!(node.op, Op::Binary(op) if !matches!(op, Max | BinaryOp::Min));
        dependences.push(match inherited.unwrap_or(Dependence::Fixed) {
            _ if matches!(node.op, Op::Input(_)) => Dependence::Input,
            Dependence::Input if computes => Dependence::Computed,
            inherited => inherited,
        });
    }
    dependences[value.node]
}
