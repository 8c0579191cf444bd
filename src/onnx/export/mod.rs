//! An entry of a graph as an ONNX model.

mod file;
mod ops;
mod writer;

use super::{manifest, proto, tensors};
use crate::error::{Result, ensure, error, quoted};
use crate::graph::{Entry, Graph, Node, NodeId, Op, ScanOp, TensorInfo, Type, scans_of};
use crate::tensor::{Dim, TensorView};
pub(crate) use file::ModelTemplate;
use std::collections::HashSet;
use writer::{NodeWriter, attribute};

const OPSET: i64 = 20;
const IR_VERSION: i64 = 9;
const IR_VERSION_WITH_NODE_METADATA: i64 = 10;

pub(super) fn export(graph: &Graph, entry: &str) -> Result<ModelTemplate> {
    if let Some(reason) = graph.why_not_restorable() {
        return Err(error!(NotRestorable, "its weights are not those of its module: {reason}"));
    }
    let names = graph.entries().iter().map(Entry::name);
    let found = graph.entries().iter().find(|other| other.name() == entry);
    let missing = || error!(InvalidArgument, "no entry `{entry}` among {}", quoted(names));
    let graph = graph.with_only_entries(&[found.ok_or_else(missing)?])?;
    let (entry, nodes) = (&graph.entries()[0], &graph.structure.nodes);
    let mut seen = HashSet::new();
    for info in entry.inputs().iter().chain(entry.outputs()).chain(graph.variables()) {
        let name = info.name();
        ensure!(seen.insert(name), Unsupported, "in ONNX two tensors cannot both be `{name}`");
    }

    let mut exporter = Exporter {
        nodes,
        scans: scans_of(nodes)?,
        names: vec![String::new(); nodes.len()],
        out: NodeWriter::new(entry),
    };
    for info in entry.inputs().iter().chain(graph.variables()) {
        exporter.names[info.node] = info.name().into();
    }
    let is_needed = needed(nodes, entry);
    for id in (0..nodes.len()).filter(|&id| is_needed[id] && !nodes[id].op.is_fed()) {
        exporter.node(id, &is_needed).map_err(|cause| cause.context(&nodes[id].origin))?;
    }
    for output in entry.outputs() {
        let value = &exporter.names[output.node];
        exporter.out.emit_as("Identity", &[value], vec![output.name().into()], Vec::new());
    }

    let describe = |tensors: &[TensorInfo]| {
        tensors.iter().map(|info| value_info(info.name(), &info.ty)).collect()
    };
    let has_marks = nodes.iter().any(|node| matches!(node.op, Op::StopGradient | Op::SelectByMode));
    let nodes = exporter.out.main;
    let model = proto::Model {
        ir_version: if has_marks { IR_VERSION_WITH_NODE_METADATA } else { IR_VERSION },
        producer_name: "steadygraph".into(),
        opset_import: vec![proto::OperatorSet { domain: String::new(), version: OPSET }],
        metadata: vec![manifest::describe(&graph, nodes.len())],
        graph: Some(proto::Graph {
            name: entry.name().into(),
            nodes,
            inputs: describe(entry.inputs()),
            outputs: describe(entry.outputs()),
            ..proto::Graph::default()
        }),
    };
    ModelTemplate::new(model, initial_weights(&graph))
}

pub(super) fn initial_weights(graph: &Graph) -> impl Iterator<Item = (&str, TensorView<'_>)> {
    graph
        .variables()
        .iter()
        .map(TensorInfo::name)
        .zip(graph.initial.0.iter().map(|it| it.tensor().view()))
}

/// ONNX has ops for the composites, so their definitions are left out.
fn needed(nodes: &[Node], entry: &Entry) -> Vec<bool> {
    let mut is_needed = vec![false; nodes.len()];
    entry.roots().for_each(|root| is_needed[root] = true);
    for (id, node) in nodes.iter().enumerate().rev() {
        let skipped = usize::from(matches!(node.op, Op::Composite(_) | Op::BatchNorm { .. }));
        if is_needed[id] {
            node.operands[skipped..].iter().for_each(|&operand| is_needed[operand] = true);
        }
    }
    is_needed
}

fn value_info(name: &str, ty: &Type) -> proto::ValueInfo {
    let dim = |dim: &Dim| proto::Dimension {
        value: dim.fixed(),
        name: dim.fixed().map_or_else(|| dim.to_string(), |_| String::new()),
    };
    let shape = Some(proto::Shape { dims: ty.shape.iter().map(dim).collect() });
    let tensor = Some(proto::TensorType { element: tensors::code(ty.dtype), shape });
    proto::ValueInfo { name: name.into(), ty: Some(proto::Type { tensor }), metadata: Vec::new() }
}

struct Exporter<'a> {
    nodes: &'a [Node],
    scans: Vec<Option<usize>>,
    /// For each node, the name of its value in the file.
    names: Vec<String>,
    out: NodeWriter<'a>,
}

impl Exporter<'_> {
    fn node(&mut self, id: NodeId, is_needed: &[bool]) -> Result<()> {
        let node = &self.nodes[id];
        self.out.is_in_body = self.scans[id].is_some();
        match node.op {
            Op::Scan(ScanOp::Item { .. } | ScanOp::Carry { .. }) => {
                self.names[id] = self.out.fresh_name()
            }
            Op::Scan(ScanOp::Loop { scan, carries, reverse, .. }) => {
                self.scan(id, scan, carries, reverse, is_needed)?
            }
            // The loop has already named its results.
            Op::Scan(_) => {}
            _ => {
                let operands: Vec<&str> =
                    node.operands.iter().map(|&operand| self.names[operand].as_str()).collect();
                self.names[id] =
                    ops::export(&mut self.out, node, &operands, &node.operand_types(self.nodes))?;
            }
        }
        Ok(())
    }

    fn scan(
        &mut self,
        id: NodeId,
        scan: usize,
        carries: usize,
        reverse: bool,
        is_needed: &[bool],
    ) -> Result<()> {
        let nodes = self.nodes;
        let pairs = nodes[id].operands.chunks_exact(2).take(carries);
        let items: Vec<NodeId> =
            (0..id).filter(|&item| nodes[item].op == Op::Scan(ScanOp::Item { scan })).collect();
        ensure!(
            items.iter().any(|&item| is_needed[item]),
            Unsupported,
            "in ONNX a scan must read a sequence"
        );
        let inputs: Vec<NodeId> = pairs
            .clone()
            .map(|pair| pair[0])
            .chain(items.into_iter().filter(|&item| is_needed[item]))
            .collect();
        let results = (id + 1..nodes.len()).filter(|&result| {
            matches!(nodes[result].op, Op::Scan(_)) && nodes[result].operands[0] == id
        });
        let (lasts, stacks): (Vec<NodeId>, Vec<NodeId>) =
            results.partition(|&result| nodes[result].op == Op::Scan(ScanOp::Last));

        self.out.is_in_body = true;
        let given =
            pairs.map(|pair| pair[1]).chain(stacks.iter().map(|&stack| nodes[stack].operands[1]));
        let outputs = given.map(|value| {
            let name = self.out.emit("Identity", &[&self.names[value]], Vec::new());
            value_info(&name, &nodes[value].ty)
        });
        let body = proto::Graph {
            outputs: outputs.collect(),
            inputs: inputs.iter().map(|&id| value_info(&self.names[id], &nodes[id].ty)).collect(),
            nodes: self.out.end_body(),
            name: self.out.fresh_name(),
            ..proto::Graph::default()
        };
        let results: Vec<String> = body.outputs.iter().map(|_| self.out.fresh_name()).collect();
        let directions = |count| vec![i64::from(reverse); count];
        let mut attributes = vec![
            attribute::int("num_scan_inputs", (inputs.len() - carries) as i64),
            attribute::ints("scan_input_directions", directions(inputs.len() - carries)),
            attribute::graph("body", body),
        ];
        attributes.extend(
            (!stacks.is_empty())
                .then(|| attribute::ints("scan_output_directions", directions(stacks.len()))),
        );
        let sources: Vec<&str> =
            inputs.iter().map(|&input| self.names[nodes[input].operands[0]].as_str()).collect();
        self.out.emit_as("Scan", &sources, results.clone(), attributes);
        for last in lasts {
            let carry = inputs.iter().position(|&carry| carry == nodes[last].operands[1]);
            self.names[last] = results[carry.unwrap_or(0)].clone();
        }
        for (stack, name) in stacks.into_iter().zip(&results[carries..]) {
            self.names[stack] = name.clone();
        }
        Ok(())
    }
}
