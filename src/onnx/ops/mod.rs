//! One small function per ONNX op, in files by family. Each file has a table of its own.

mod activations;
mod arithmetic;
mod attention;
mod control;
mod einsum;
mod float64;
mod generators;
mod indexing;
mod layers;
mod loops;
mod norms;
mod padding;
mod random;
mod recurrent;
mod reductions;
mod resize;
mod scattering;
mod shapes;
mod top_k;
mod trigonometry;
mod windows;

use super::context::NodeContext;
use super::import::OnnxValue;
use crate::error::Result;
use crate::graph::Value;

pub(super) use float64::Cancellations;

#[derive(Clone, Copy)]
pub(super) enum Handler {
    One(fn(&mut NodeContext) -> Result<Value>),
    /// For an op with several outputs, or whose one output may be a sequence.
    Many(fn(&mut NodeContext) -> Result<Vec<OnnxValue>>),
}

type OpTable = &'static [(&'static str, Handler)];

const FAMILIES: &[OpTable] = &[
    activations::OPS,
    arithmetic::OPS,
    attention::OPS,
    control::OPS,
    einsum::OPS,
    indexing::OPS,
    layers::OPS,
    loops::OPS,
    norms::OPS,
    padding::OPS,
    random::OPS,
    recurrent::OPS,
    reductions::OPS,
    resize::OPS,
    scattering::OPS,
    shapes::OPS,
    generators::OPS,
    top_k::OPS,
    trigonometry::OPS,
    windows::OPS,
];

pub(super) fn find(op_type: &str) -> Option<Handler> {
    FAMILIES.iter().copied().flatten().find(|op| op.0 == op_type).map(|op| op.1)
}

fn tensors(values: impl IntoIterator<Item = Value>) -> Vec<OnnxValue> {
    values.into_iter().map(OnnxValue::Tensor).collect()
}

#[cfg(test)]
#[test]
fn the_manual_lists_exactly_the_supported_ops() {
    let manual = include_str!("../../../docs/ops.md");
    let section =
        manual.split("## Supported ops\n\n").nth(1).unwrap().split("\n\n").next().unwrap();
    let listed: Vec<&str> =
        section.split([',', '.', ' ', '\n']).filter(|op| !op.is_empty()).collect();
    let mut supported: Vec<&str> = FAMILIES.iter().copied().flatten().map(|op| op.0).collect();
    supported.sort_unstable();
    assert!(listed == supported, "docs/ops.md should list: {}.", supported.join(", "));
}
