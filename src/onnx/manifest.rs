//! What `steadygraph.export` writes into a file about the module that it came from. The format is
//! described in docs/export.md.

use super::proto::{self, property};
use crate::error::{Result, error, quoted};
use crate::graph::{Condition, Graph, Naming, Op, TensorInfo};
use crate::stored;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet, HashSet};

const KEY: &str = "steadygraph.manifest";

pub(super) struct Manifest {
    /// Any other initializer is a constant.
    pub(super) variables: HashSet<String>,
    pub(super) naming: Naming,
    /// The conditions on sizes under which the file is right.
    pub(super) assumes: Vec<String>,
}

/// The manifest of a file that has this graph's variables, and this many nodes.
pub(super) fn describe(graph: &Graph, nodes: usize) -> proto::Property {
    let (naming, names) = (&graph.structure.naming, graph.variables().iter().map(TensorInfo::name));
    let those = |is_one: &dyn Fn(&str) -> bool| {
        names.clone().filter(|name| is_one(name)).collect::<Vec<_>>()
    };
    let mut json = json!({
        "version": stored::MANIFEST.version,
        "parameters": those(&|name| !naming.frozen.contains(name) && !naming.untrained.contains(name)),
        "buffers": those(&|name| !naming.frozen.contains(name) && naming.untrained.contains(name)),
        "frozen": those(&|name| naming.frozen.contains(name)),
        "infinite": those(&|name| naming.may_be_infinite.contains(name)),
        "ties": naming.ties.iter().collect::<BTreeMap<_, _>>(),
        "unused": naming.unused,
        "prefixes": naming.prefixes,
        "nodes": nodes,
    });
    if let Some(reason) = &naming.why_not_trainable {
        json["why_not_trainable"] = json!(reason);
    }
    let assumes = assumptions(graph);
    if !assumes.is_empty() {
        json["assumes"] = json!(assumes);
    }
    proto::Property { key: KEY.into(), value: json.to_string() }
}

/// Those that can be read back, which a size with a sign in its name cannot.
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

impl Manifest {
    pub(super) fn of(model: &proto::Model, graph: &proto::Graph) -> Result<Option<Self>> {
        let text = property(&model.metadata, KEY);
        text.map(|text| Self::parse(text, graph).map_err(|cause| cause.context("its manifest")))
            .transpose()
    }

    fn parse(text: &str, graph: &proto::Graph) -> Result<Self> {
        let json: Value =
            serde_json::from_str(text).map_err(|cause| error!(InvalidGraph, "{cause}"))?;
        let malformed = |key: &str| error!(InvalidGraph, "`{key}` is missing or malformed");
        let number = |key: &str| json[key].as_u64().ok_or_else(|| malformed(key));
        stored::MANIFEST.check(Some(number("version")?))?;
        let text = |value: &Value| value.as_str().map(String::from);
        let names = |key: &str| {
            let names: Option<Vec<String>> =
                json[key].as_array().and_then(|list| list.iter().map(text).collect());
            names.ok_or_else(|| malformed(key))
        };
        let ties = json["ties"].as_object().and_then(|ties| {
            ties.iter().map(|(key, name)| Some((key.clone(), text(name)?))).collect()
        });
        let listed = [names("parameters")?, names("buffers")?, names("frozen")?].concat();
        let naming = Naming {
            why_not_restorable: signs_of_editing(graph, &listed, number("nodes")?),
            why_not_trainable: text(&json["why_not_trainable"]),
            may_have_lost_weights: false,
            ties: ties.ok_or_else(|| malformed("ties"))?,
            unused: names("unused")?,
            prefixes: names("prefixes")?,
            frozen: names("frozen")?.into_iter().collect(),
            constants: HashSet::new(),
            untrained: [names("buffers")?, names("frozen")?].concat().into_iter().collect(),
            may_be_infinite: names("infinite")?.into_iter().collect(),
        };
        let assumes = if json["assumes"].is_null() { Vec::new() } else { names("assumes")? };
        Ok(Self { variables: listed.into_iter().collect(), naming, assumes })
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
