//! The manifest: what `steadygraph.export` writes into a file about the module that it came from.
//! The manual describes its format.

use super::proto::{self, property};
use crate::error::{Result, error, quoted};
use crate::graph::{Condition, Graph, Naming, Op, TensorInfo};
use crate::stored;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, HashSet};

const KEY: &str = "steadygraph.manifest";

pub(super) struct ModelManifest {
    /// The initializers that are variables. Any other is a constant.
    pub(super) variables: HashSet<String>,
    pub(super) naming: Naming,
    /// The conditions on sizes under which the file is right.
    pub(super) assumes: Vec<String>,
}

/// The manifest as it is stored. The fields stand in the order in which they are written.
#[derive(Serialize, Deserialize)]
struct StoredManifest {
    #[serde(skip_serializing_if = "Option::is_none")]
    assumes: Option<Vec<String>>,
    buffers: Vec<String>,
    frozen: Vec<String>,
    infinite: Vec<String>,
    nodes: u64,
    parameters: Vec<String>,
    prefixes: Vec<String>,
    ties: BTreeMap<String, String>,
    unused: Vec<String>,
    version: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    why_not_trainable: Option<String>,
}

/// The version is read first and alone, since a later one may differ in all other fields.
#[derive(Deserialize)]
struct ManifestVersion {
    version: u64,
}

/// Writes the manifest of a file that has this graph's variables, and this many nodes.
pub(super) fn describe(graph: &Graph, nodes: usize) -> proto::Property {
    let (naming, names) = (&graph.structure.naming, graph.variables().iter().map(TensorInfo::name));
    let select = |is_selected: &dyn Fn(&str) -> bool| {
        names.clone().filter(|name| is_selected(name)).map(String::from).collect()
    };
    let assumes = Vec::from_iter(assumptions(graph));
    let manifest = StoredManifest {
        assumes: (!assumes.is_empty()).then_some(assumes),
        buffers: select(&|name| !naming.frozen.contains(name) && naming.untrained.contains(name)),
        frozen: select(&|name| naming.frozen.contains(name)),
        infinite: select(&|name| naming.may_be_infinite.contains(name)),
        nodes: nodes as u64,
        parameters: select(&|name| {
            !naming.frozen.contains(name) && !naming.untrained.contains(name)
        }),
        prefixes: naming.prefixes.clone(),
        ties: naming.ties.clone().into_iter().collect(),
        unused: naming.unused.clone(),
        version: stored::MANIFEST.version,
        why_not_trainable: naming.why_not_trainable.clone(),
    };
    let value = serde_json::to_string(&manifest).expect("the keys of its one map are strings");
    proto::Property { key: KEY.into(), value }
}

/// Lists the graph's conditions that can be parsed again. One whose size has an operator in its
/// name cannot.
fn assumptions(graph: &Graph) -> BTreeSet<String> {
    let sizes: HashSet<&str> = graph.entries()[0].size_names().collect();
    let conditions = graph.structure.nodes.iter().filter_map(|node| match &node.op {
        Op::Assume(condition) => Some(condition.to_string()),
        _ => None,
    });
    conditions
        .filter(|text| Condition::parse(text, &|name| sizes.contains(name)).is_some())
        .collect()
}

impl ModelManifest {
    pub(super) fn of(model: &proto::Model, graph: &proto::Graph) -> Result<Option<Self>> {
        let text = property(&model.metadata, KEY);
        text.map(|text| Self::parse(text, graph).map_err(|cause| cause.context("its manifest")))
            .transpose()
    }

    fn parse(text: &str, graph: &proto::Graph) -> Result<Self> {
        let malformed =
            |cause| error!(InvalidGraph, "it is malformed: {:.300}", format!("{cause}"));
        let ManifestVersion { version } = serde_json::from_str(text).map_err(malformed)?;
        stored::MANIFEST.check(Some(version))?;
        let json: StoredManifest = serde_json::from_str(text).map_err(malformed)?;
        let variables = [&json.parameters[..], &json.buffers, &json.frozen].concat();
        let naming = Naming {
            why_not_restorable: signs_of_editing(graph, &variables, json.nodes),
            why_not_trainable: json.why_not_trainable,
            ties: json.ties.into_iter().collect(),
            unused: json.unused,
            prefixes: json.prefixes,
            untrained: json.buffers.into_iter().chain(json.frozen.clone()).collect(),
            frozen: json.frozen.into_iter().collect(),
            may_be_infinite: json.infinite.into_iter().collect(),
            ..Naming::default()
        };
        let assumes = json.assumes.unwrap_or_default();
        Ok(Self { variables: variables.into_iter().collect(), naming, assumes })
    }
}

/// The export proved the graph that it wrote. A tool that ran later may have folded weights.
fn signs_of_editing(graph: &proto::Graph, listed: &[String], nodes: u64) -> Option<String> {
    let present: HashSet<&String> = graph.initializers.iter().map(|tensor| &tensor.name).collect();
    let lost: Vec<_> = listed.iter().filter(|name| !present.contains(name)).collect();
    let evidence = match graph.nodes.len() {
        _ if !lost.is_empty() => format!("it has lost {}", quoted(lost)),
        count if count as u64 != nodes => format!("it has {count} nodes for {nodes}"),
        _ => return None,
    };
    Some(format!(
        "it was edited after `steadygraph.export` ({evidence}), so new weights could leave stale \
         ones behind; use the file as it was exported"
    ))
}
