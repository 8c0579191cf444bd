//! Which initializers are a trainer's weights, and whether replacing them by name is safe.
//!
//! PyTorch's exporters, left to their defaults, delete zero biases, fold batch norms under the
//! convolution's name, merge equal tensors and store transposed copies. Such a file is right for
//! the weights that it was exported with, and silently wrong for any others.

use super::manifest::Manifest;
use super::proto::{self, property};
use super::tensors::dtype;
use crate::error::{Result, quoted};
use crate::graph::Naming;
use crate::tensor::DType;
use std::collections::{HashMap, HashSet};

const INPUT_KIND: &str = "pkg.torch.export.graph_signature.InputSpec.kind";
const REWRITE_RULE: &str = "pkg.onnxscript.rewriter.rule_name";
const FX_NODE: &str = "pkg.torch.onnx.fx_node";
const LEGACY_DERIVED: &str = "onnx::";

#[derive(Clone, Copy, PartialEq)]
enum Exporter {
    Dynamo,
    Legacy,
    Other,
}

pub(super) struct Provenance<'a> {
    graph: &'a proto::Graph,
    exporter: Exporter,
    manifest: Option<Manifest>,
    /// What dynamo says that each of its inputs and initializers is.
    kinds: HashMap<&'a str, &'a str>,
    /// Values from which shapes, axes and the like are computed.
    structural: HashSet<&'a str>,
}

fn is_float(tensor: &proto::Tensor) -> bool {
    dtype(tensor.data_type.into()).is_ok_and(DType::is_float)
}

impl<'a> Provenance<'a> {
    pub(super) fn new(model: &proto::Model, graph: &'a proto::Graph) -> Result<Self> {
        let values = || graph.inputs.iter().chain(&graph.value_info).chain(&graph.outputs);
        let properties = values().map(|value| &value.metadata);
        let properties = properties.chain(graph.nodes.iter().map(|node| &node.metadata));
        let by_dynamo = |key: &str| key.starts_with("pkg.torch.") || key == REWRITE_RULE;
        let is_dynamo = properties.chain([&graph.metadata]).flatten().any(|p| by_dynamo(&p.key));
        let exporter = match model.producer_name == "pytorch" {
            _ if is_dynamo => Exporter::Dynamo,
            true => Exporter::Legacy,
            false => Exporter::Other,
        };
        let kinds =
            values().filter_map(|v| Some((v.name.as_str(), property(&v.metadata, INPUT_KIND)?)));
        Ok(Self {
            graph,
            exporter,
            manifest: Manifest::of(model, graph)?,
            kinds: kinds.collect(),
            structural: structural_values(graph),
        })
    }

    /// Anything else is a constant, which no checkpoint feeds and which may give a shape.
    pub(super) fn is_variable(&self, initializer: &proto::Tensor) -> bool {
        if let Some(manifest) = &self.manifest {
            return manifest.variables.contains(&initializer.name);
        }
        let name = initializer.name.as_str();
        match (self.exporter, self.kinds.get(name)) {
            (Exporter::Dynamo, Some(&kind)) => kind != "CONSTANT_TENSOR",
            _ if self.structural.contains(name) => false,
            (Exporter::Legacy, _) => is_float(initializer) || !name.starts_with(LEGACY_DERIVED),
            _ => is_float(initializer),
        }
    }

    pub(super) fn naming(&self) -> Naming {
        match &self.manifest {
            Some(manifest) => manifest.naming.clone(),
            None => {
                let buffers = self.kinds.iter().filter(|(_, kind)| **kind == "BUFFER");
                let untrained = buffers.map(|(name, _)| name.to_string()).collect();
                let constants =
                    self.graph.initializers.iter().filter(|tensor| !self.is_variable(tensor));
                let constants = constants.map(|tensor| tensor.name.clone()).collect();
                Naming {
                    why_not_restorable: self.why_not_restorable(),
                    untrained,
                    constants,
                    ..Naming::default()
                }
            }
        }
    }

    fn why_not_restorable(&self) -> Option<String> {
        let (evidence, recipe) = match self.exporter {
            Exporter::Dynamo => (self.signs_of_dynamo_optimiser()?, "optimize=False"),
            Exporter::Legacy => (
                self.signs_of_legacy_folding()?,
                "dynamo=False, do_constant_folding=False, keep_initializers_as_inputs=True",
            ),
            Exporter::Other => return None,
        };
        Some(format!(
            "{evidence}, so new weights would leave stale ones behind; \
             export it again with `steadygraph.export`, or with `torch.onnx.export(..., {recipe})`"
        ))
    }

    fn signs_of_dynamo_optimiser(&self) -> Option<String> {
        let names = self.graph.initializers.iter().map(|initializer| initializer.name.as_str());
        let made_up = names.filter(|name| !self.kinds.contains_key(name));
        let rewritten =
            self.graph.nodes.iter().filter(|n| property(&n.metadata, REWRITE_RULE).is_some());
        evidence("PyTorch's optimiser made the tensors", made_up)
            .or_else(|| {
                evidence("PyTorch's optimiser rewrote the nodes", rewritten.map(proto::Node::label))
            })
            .or_else(|| {
                evidence("PyTorch's optimiser removed the arithmetic", self.removed_arithmetic())
            })
    }

    /// Multiplying by a weight that is 1, or adding one that is 0, is removed with no other trace
    /// than that the next node still names it. A file with a `Constant` has not been optimised.
    fn removed_arithmetic(&self) -> impl Iterator<Item = &'a str> {
        let nodes = &self.graph.nodes;
        let is_raw = nodes.iter().any(|node| node.op_type == "Constant");
        let lines = nodes
            .iter()
            .filter(move |_| !is_raw)
            .filter_map(|node| property(&node.metadata, FX_NODE));
        let names = |line: &'a str| {
            line.split('%').skip(1).filter_map(|rest| rest.split([' ', ',', ')', ']', '}']).next())
        };
        let defined: HashSet<&str> = lines.clone().filter_map(|line| names(line).next()).collect();
        let is_arithmetic = |name: &&str| {
            matches!(
                name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_'),
                "add" | "sub" | "mul" | "div" | "pow"
            )
        };
        lines.flat_map(names).filter(is_arithmetic).filter(move |name| !defined.contains(name))
    }

    fn signs_of_legacy_folding(&self) -> Option<String> {
        let initializers = || self.graph.initializers.iter();
        let folded = initializers().filter(|t| {
            t.name.starts_with(LEGACY_DERIVED) && !self.structural.contains(t.name.as_str())
        });
        // Initializers that are inputs are never merged for being equal.
        let inputs: HashSet<&String> = self.graph.inputs.iter().map(|input| &input.name).collect();
        let mergeable: HashSet<&String> =
            initializers().map(|t| &t.name).filter(|name| !inputs.contains(name)).collect();
        let copies = self.graph.nodes.iter().filter(|node| node.op_type == "Identity");
        let merged =
            copies.filter(|node| node.inputs.iter().any(|input| mergeable.contains(input)));
        let lost = merged.flat_map(|node| &node.outputs).map(String::as_str);
        evidence("the exporter folded weights into", folded.map(|tensor| tensor.name.as_str()))
            .or_else(|| evidence("the exporter merged equal weights and lost", lost))
    }
}

/// The values that reach an input which has to be known before a run.
fn structural_values(graph: &proto::Graph) -> HashSet<&str> {
    let mut values = HashSet::new();
    for node in graph.nodes.iter().rev() {
        let is_needed = node.outputs.iter().any(|output| values.contains(output.as_str()));
        let positions = match node.op_type.as_str() {
            "Shape" | "Size" => 0..0,
            "CastLike" if is_needed => 0..1,
            _ if is_needed => 0..usize::MAX,
            "ConstantOfShape" | "If" | "Range" => 0..usize::MAX,
            "CumSum" | "Dropout" | "Expand" | "Reshape" | "Resize" | "SequenceAt" | "Slice"
            | "Split" | "SplitToSequence" | "Squeeze" | "Tile" | "Unsqueeze" => 1..usize::MAX,
            "OneHot" | "Pad" => 1..2,
            op if op.starts_with("Reduce") => 1..2,
            _ => 0..0,
        };
        values.extend(
            node.inputs.iter().take(positions.end).skip(positions.start).map(String::as_str),
        );
    }
    values
}

fn evidence<'a>(finding: &str, names: impl Iterator<Item = &'a str>) -> Option<String> {
    let mut names = names.peekable();
    names.peek()?;
    Some(format!("{finding} {}", quoted(names)))
}
