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

/// What an import keeps about such differences.
pub(in crate::onnx) struct Differences<'a> {
    /// The names that a product or quotient takes, and whose error is judged after it.
    scaled: HashSet<&'a str>,
    /// By its node, each difference that waits for its scale.
    unscaled: HashMap<NodeId, Difference>,
    /// Per node so far, whether it depends on a run's inputs.
    varies: Vec<bool>,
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
        Self { scaled, unscaled: HashMap::new(), varies: Vec::new() }
    }
}

pub(super) fn subtract(c: &mut Call, a: Value, b: Value) -> Result<Value> {
    let difference = c.sub(a, b)?;
    let (input, other, name) = match (input_behind(c, a), input_behind(c, b)) {
        (Some(name), _) => (a, b, name),
        (None, Some(name)) => (b, a, name),
        (None, None) => return Ok(difference),
    };
    let (mut size, mut magnitude) = (c.abs(other)?, None);
    if varies(c, other) {
        let own = c.abs(input)?;
        (size, magnitude) = (c.minimum(size, own)?, Some(c.abs(difference)?));
    }
    let description =
        format!("`{}` and the input `{name}`", c.node.inputs[usize::from(other == b)]);
    let found = Difference { error: c.with_number(Mul, size, ROUNDING)?, magnitude, description };
    let differences = &mut c.importer.differences;
    if c.node.outputs.iter().any(|output| differences.scaled.contains(output.as_str())) {
        differences.unscaled.insert(difference.node, found);
        return Ok(difference);
    }
    let one = c.scalar_like(difference, 1.0)?;
    let one = checked(c, &found, Mul, one)?;
    c.mul(difference, one)
}

/// `a op b`, where either may be such a difference.
pub(super) fn scale(c: &mut Call, op: BinaryOp, mut a: Value, mut b: Value) -> Result<Value> {
    let waiting = |x: Value| c.importer.differences.unscaled.get(&x.node).cloned();
    match (waiting(a), waiting(b)) {
        (Some(found), _) => b = checked(c, &found, op, b)?,
        (None, Some(found)) if op == Mul => a = checked(c, &found, op, a)?,
        _ => {}
    }
    c.binary(op, a, b)
}

/// `factor`, where the error that it makes of the difference's passes.
fn checked(c: &mut Call, difference: &Difference, op: BinaryOp, factor: Value) -> Result<Value> {
    let size = c.abs(factor)?;
    let mut error = c.binary(op, difference.error, size)?;
    if let Some(magnitude) = difference.magnitude {
        let scaled = c.binary(op, magnitude, size)?;
        let unit = c.with_number(Max, scaled, 1.0)?;
        error = c.binary(Div, error, unit)?;
    }
    let tolerance = c.scalar_like(error, TOLERANCE)?;
    let is_too_large = c.binary(Less, tolerance, error)?;
    let (faults, one) =
        (c.cast(is_too_large, DType::I64)?, c.constant(Tensor::new(&[1f32], &[1])?)?);
    let reason = format!(
        "{} are float64, and too large beside their difference to be subtracted as float32; take \
         a fixed offset off that input before it reaches the model, in training too",
        difference.description
    );
    let ones = c.apply(Op::Require(reason.into()), &[one, faults])?;
    c.mul(factor, ones)
}

/// The name of the input whose own elements a value holds.
fn input_behind(c: &Call, value: Value) -> Option<String> {
    const MOST_STEPS: usize = 32;
    let nodes = c.nodes();
    let lineage = std::iter::successors(Some(&nodes[value.node]), |node| match node.op {
        Op::Cast(_) | Op::Reshape(_) | Op::Transpose(_) | Op::Broadcast(_) | Op::Slice { .. } => {
            Some(&nodes[node.operands[0]])
        }
        Op::Gather { .. } | Op::Concat { .. } | Op::StopGradient => Some(&nodes[node.operands[0]]),
        _ => None,
    });
    match &lineage.take(MOST_STEPS).last()?.op {
        Op::Input(name) => Some(name.to_string()),
        _ => None,
    }
}

fn varies(c: &mut Call, value: Value) -> bool {
    let (nodes, varies) = (c.importer.builder.nodes(), &mut c.importer.differences.varies);
    for node in &nodes[varies.len()..] {
        let inherits = node.operands.iter().any(|&operand| varies[operand]);
        varies.push(inherits || matches!(node.op, Op::Input(_)));
    }
    varies[value.node]
}
