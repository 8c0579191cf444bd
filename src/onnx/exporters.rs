//! What each exporter does to weights: which initializers are variables, and whether replacing them
//! by name is safe.
//!
//! PyTorch's exporters, left to their defaults, delete zero biases, fold batch norms under the
//! convolution's name, merge equal tensors and store transposed copies. Such a file is right for
//! the weights that it was exported with, and silently wrong for any others. tf2onnx, which Keras
//! exports with, does the same and cannot be told not to.

use super::manifest::ModelManifest;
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
enum Producer {
    Dynamo,
    Legacy,
    TensorFlow,
    Other,
}

pub(super) struct ExportAnalysis<'a> {
    pub(super) graph: &'a proto::Graph,
    producer: Producer,
    pub(super) manifest: Option<ModelManifest>,
    /// What dynamo says that each of its inputs and initializers is.
    kinds: HashMap<&'a str, &'a str>,
    /// Values from which shapes, axes and the like are computed.
    static_inputs: HashSet<&'a str>,
}

fn is_float(tensor: &proto::Tensor) -> bool {
    dtype(tensor.data_type.into()).is_ok_and(DType::is_float)
}

impl<'a> ExportAnalysis<'a> {
    pub(super) fn new(model: &proto::Model, graph: &'a proto::Graph) -> Result<Self> {
        let values = || graph.inputs.iter().chain(&graph.value_info).chain(&graph.outputs);
        let properties = values().map(|value| &value.metadata);
        let properties = properties.chain(graph.nodes.iter().map(|node| &node.metadata));
        let by_dynamo = |key: &str| key.starts_with("pkg.torch.") || key == REWRITE_RULE;
        let is_dynamo = properties.chain([&graph.metadata]).flatten().any(|p| by_dynamo(&p.key));
        let producer = match model.producer_name.as_str() {
            _ if is_dynamo => Producer::Dynamo,
            "pytorch" => Producer::Legacy,
            "tf2onnx" | "keras2onnx" => Producer::TensorFlow,
            _ => Producer::Other,
        };
        let kinds =
            values().filter_map(|v| Some((v.name.as_str(), property(&v.metadata, INPUT_KIND)?)));
        Ok(Self {
            graph,
            producer,
            manifest: ModelManifest::of(model, graph)?,
            kinds: kinds.collect(),
            static_inputs: static_inputs(graph),
        })
    }

    /// An initializer that is no variable is a constant, which no checkpoint feeds and which may
    /// give a shape.
    pub(super) fn is_variable(&self, initializer: &proto::Tensor) -> bool {
        if let Some(manifest) = &self.manifest {
            return manifest.variables.contains(&initializer.name);
        }
        let name = initializer.name.as_str();
        match (self.producer, self.kinds.get(name)) {
            (Producer::Dynamo, Some(&kind)) => kind != "CONSTANT_TENSOR",
            _ if self.static_inputs.contains(name) => false,
            (Producer::Legacy, _) => is_float(initializer) || !name.starts_with(LEGACY_DERIVED),
            _ => is_float(initializer),
        }
    }

    /// Whether it is a variable that keeps its exported value.
    pub(super) fn is_frozen(&self, initializer: &proto::Tensor) -> bool {
        self.manifest.as_ref().is_some_and(|it| it.naming.frozen.contains(&initializer.name))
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
                    may_have_lost_weights: self.producer == Producer::TensorFlow,
                    untrained,
                    constants,
                    ..Naming::default()
                }
            }
        }
    }

    fn why_not_restorable(&self) -> Option<String> {
        let (evidence, recipe) = match self.producer {
            Producer::Dynamo => (self.signs_of_dynamo_optimiser()?, "optimize=False"),
            Producer::Legacy => (
                self.signs_of_legacy_folding()?,
                "dynamo=False, do_constant_folding=False, keep_initializers_as_inputs=True",
            ),
            Producer::TensorFlow => return self.why_tf2onnx_is_not_restorable(),
            Producer::Other => return None,
        };
        Some(format!(
            "{evidence}, so new weights would leave stale ones behind; \
             export it again with `steadygraph.export`, or with `torch.onnx.export(..., {recipe})`"
        ))
    }

    fn why_tf2onnx_is_not_restorable(&self) -> Option<String> {
        let weights = self.graph.initializers.iter().filter(|tensor| self.is_variable(tensor));
        let weights: HashSet<&str> =
            weights.filter(|t| !t.dims.is_empty()).map(|tensor| tensor.name.as_str()).collect();
        let names = self.graph.initializers.iter().map(|tensor| tensor.name.as_str());
        let folded = names.filter(|name| weights.contains(name) && is_folded_by_tf2onnx(name));
        if let Some(evidence) = evidence("tf2onnx folded or rearranged weights into", folded) {
            return Some(format!(
                "{evidence}, which no checkpoint holds; export it with `steadygraph.export_keras`"
            ));
        }
        let evidence = evidence("there is no bias after", self.unbiased(&weights).into_iter())?;
        Some(format!(
            "{evidence}, and tf2onnx drops a bias that is 0, as a new layer's is, without a trace; \
             export it with `steadygraph.export_keras`"
        ))
    }

    /// Finds the weights of the products and convolutions to whose result no bias is added.
    fn unbiased(&self, weights: &HashSet<&str>) -> Vec<&'a str> {
        let (mut biased, mut found) = (HashSet::new(), Vec::new());
        for node in self.graph.nodes.iter().rev() {
            let weight = node.inputs.iter().find(|input| weights.contains(input.as_str()));
            let is_biased = node.outputs.iter().any(|output| biased.contains(output));
            match node.op_type.as_str() {
                "Add" if weight.is_some() => biased.extend(&node.inputs),
                "BatchNormalization" => biased.extend(node.inputs.first()),
                "Reshape" | "Transpose" | "Squeeze" | "Identity" if is_biased => {
                    biased.extend(node.inputs.first())
                }
                "MatMul" | "Gemm" | "Einsum" | "Conv" | "ConvTranspose"
                    if !is_biased && node.inputs.len() < 3 =>
                {
                    found.extend(weight.map(String::as_str))
                }
                _ => {}
            }
        }
        found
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
            t.name.starts_with(LEGACY_DERIVED) && !self.static_inputs.contains(t.name.as_str())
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

/// A folded tensor is named after the op that computed it, and one that tf2onnx made ends in a count.
fn is_folded_by_tf2onnx(name: &str) -> bool {
    const COMPUTED: [&str; 8] =
        ["mul", "sub", "add", "truediv", "rsqrt", "concat", "merged_input", "strided_slice"];
    let last = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    let op = last.trim_end_matches(|c: char| c.is_ascii_digit() || matches!(c, ':' | '_'));
    COMPUTED.contains(&op) || last.contains("__") || last.contains("fused_bn")
}

/// Finds the values that flow into an input which must be known before a run, such as a shape.
fn static_inputs(graph: &proto::Graph) -> HashSet<&str> {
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
            "OneHot" | "Pad" | "TopK" | "Upsample" => 1..2,
            "Loop" => 0..2,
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
