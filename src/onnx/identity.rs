//! What makes two files the same graph: all that they compute with, but the values of their variables.
//!
//! A model that takes all its variables from such a file is that file's model, whatever the exporter
//! folded into them. The names of nodes, stack traces and the place of a tensor's data play no part.

use super::exporters::ExportAnalysis;
use super::initializers::Initializers;
use super::proto::{self, mark, property};
use super::tensors;
use crate::error::Result;
use crate::graph::{InitializerIdentity, OnnxIdentity};
use crate::tensor::Tensor;
use prost::Message;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::Arc;

/// Reads a tensor. One of the main graph's initializers comes with its position among them.
pub(super) type ReadTensor<'a> = dyn FnMut(Option<usize>, &proto::Tensor) -> Result<Tensor> + 'a;

/// A tensor that cannot be read is left for the importer to report, if it needs that one.
pub(super) fn of_import(
    model: &proto::Model,
    analysis: &ExportAnalysis<'_>,
    initializers: &mut dyn Initializers,
    path: &Path,
) -> Option<Arc<OnnxIdentity>> {
    let identity = of_file(model, analysis, &mut |position, tensor| match position {
        Some(position) => initializers.copy(position, tensor),
        None => tensors::decode(tensor, path),
    });
    identity.ok().map(Arc::new)
}

pub(super) fn of_file(
    model: &proto::Model,
    analysis: &ExportAnalysis<'_>,
    read: &mut ReadTensor<'_>,
) -> Result<OnnxIdentity> {
    let (graph, mut initializers) = (analysis.graph, BTreeMap::new());
    for (position, tensor) in graph.initializers.iter().enumerate() {
        let value = match analysis.is_variable(tensor) {
            false => Some(read(Some(position), tensor)?),
            // A pickled model has these only as it computes with them.
            true if analysis.is_frozen(tensor) => Some(read(Some(position), tensor)?.widened()?),
            true => None,
        };
        let identity = InitializerIdentity {
            type_and_shape: digest((tensor.data_type, &tensor.dims)),
            value: value.map(|value| digest(value.bytes())),
        };
        initializers.insert(tensor.name.clone(), identity);
    }
    let opsets = Vec::from_iter(model.opset_import.iter().map(|set| (&set.domain, set.version)));
    let inputs = graph.inputs.iter().filter(|input| !initializers.contains_key(&input.name));
    let assumes = analysis.manifest.as_ref().map(|manifest| &manifest.assumes);
    let ends = (described(inputs), described(&graph.outputs));
    let interface = digest((opsets, ends, assumes, graph.initializers.len()));
    let nodes = graph.nodes.iter().map(|node| of_node(node, read)).collect::<Result<_>>()?;
    Ok(OnnxIdentity { interface, nodes, initializers })
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn described<'a>(values: impl IntoIterator<Item = &'a proto::ValueInfo>) -> Vec<u64> {
    let one =
        |it: &proto::ValueInfo| digest((&it.name, it.ty.as_ref().map(Message::encode_to_vec)));
    values.into_iter().map(one).collect()
}

fn of_node(node: &proto::Node, read: &mut ReadTensor<'_>) -> Result<u64> {
    let proto::Node { inputs, outputs, name: _, op_type, attributes, domain, metadata } = node;
    let attributes = attributes.iter().map(|attribute| of_attribute(attribute, read));
    let attributes = attributes.collect::<Result<Vec<_>>>()?;
    Ok(digest((domain, op_type, inputs, outputs, attributes, property(metadata, mark::KEY))))
}

fn of_attribute(attribute: &proto::Attribute, read: &mut ReadTensor<'_>) -> Result<u64> {
    let proto::Attribute { name, float, int, text, tensor, graph, floats, ints, texts, kind } =
        attribute;
    let floats = (float.map(f32::to_bits), bytemuck::cast_slice::<_, u32>(floats));
    let tensor = tensor.as_ref().map(|tensor| of_constant(tensor, read)).transpose()?;
    let graph = graph.as_ref().map(|graph| of_subgraph(graph, read)).transpose()?;
    Ok(digest((name, kind, floats, int, ints, text, texts, tensor, graph)))
}

fn of_constant(tensor: &proto::Tensor, read: &mut ReadTensor<'_>) -> Result<u64> {
    Ok(digest((tensor.data_type, &tensor.dims, read(None, tensor)?.bytes())))
}

/// A subgraph's initializers are all constants.
fn of_subgraph(graph: &proto::Graph, read: &mut ReadTensor<'_>) -> Result<u64> {
    let constants = graph.initializers.iter().map(|it| Ok((&it.name, of_constant(it, read)?)));
    let constants = constants.collect::<Result<Vec<_>>>()?;
    let nodes = graph.nodes.iter().map(|node| of_node(node, read)).collect::<Result<Vec<_>>>()?;
    Ok(digest((described(&graph.inputs), described(&graph.outputs), constants, nodes)))
}
