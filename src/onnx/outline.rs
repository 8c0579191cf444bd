//! A model's file without its weights: what has to be kept to make the model again elsewhere, when
//! the file may have changed or gone.

use super::{import, proto, read, tensors};
use crate::error::{Result, error};
use crate::graph::{Graph, TensorInfo, Weights};
use crate::tensor::{Tensor, byte_length, fixed_extents};
use prost::Message;
use std::collections::{BTreeMap, HashSet};
use std::panic::Location;
use std::path::Path;
use std::sync::Arc;

/// Marks, as its `data_location`, a tensor whose data is left out.
const LEFT_OUT: i32 = -1;

/// [`load`](super::load), which also gives the outline.
#[track_caller]
pub fn load_with_outline(path: &Path) -> Result<(Graph, Vec<u8>)> {
    let (mut model, graph) = read(path)?;
    let variables: HashSet<_> = graph.variables().iter().map(TensorInfo::name).collect();
    if let Some(main) = &mut model.graph {
        for tensor in &mut main.initializers {
            if variables.contains(tensor.name.as_str()) {
                let proto::Tensor { name, dims, data_type, .. } = std::mem::take(tensor);
                let data_location = LEFT_OUT;
                *tensor =
                    proto::Tensor { name, dims, data_type, data_location, ..Default::default() };
            }
        }
        take_in_external_data(main, path)?;
    }
    Ok((graph, model.encode_to_vec()))
}

fn take_in_external_data(graph: &mut proto::Graph, path: &Path) -> Result<()> {
    let take_in = |tensor: &mut proto::Tensor| -> Result<()> {
        if tensor.data_location == 1 {
            *tensor = tensors::encode(&tensor.name, &tensors::decode(tensor, path)?);
        }
        Ok(())
    };
    graph.initializers.iter_mut().try_for_each(take_in)?;
    for attribute in graph.nodes.iter_mut().flat_map(|node| &mut node.attributes) {
        attribute.tensor.iter_mut().try_for_each(take_in)?;
        attribute.graph.iter_mut().try_for_each(|branch| take_in_external_data(branch, path))?;
    }
    Ok(())
}

/// The graph of an outline, with a model's weights as its initial ones.
#[track_caller]
pub fn fill_outline(outline: &[u8], mut weights: BTreeMap<String, Tensor>) -> Result<Graph> {
    let broken = || error!(InvalidGraph, "the weights are not those of the model's outline");
    let mut model = proto::Model::decode(outline).map_err(|_| broken())?;
    // Importing never looks at a variable's value, so zeros of the file's type can stand in.
    let initializers = model.graph.iter_mut().flat_map(|graph| &mut graph.initializers);
    for tensor in initializers.filter(|tensor| tensor.data_location == LEFT_OUT) {
        let shape = weights.get(&tensor.name).ok_or_else(broken)?.shape();
        let length = byte_length(tensors::dtype(tensor.data_type.into())?, shape);
        tensor.raw_data = vec![0; length.ok_or_else(broken)?].into();
    }
    let structure = import::import(&model, Path::new(""), Location::caller())?.structure;
    let take = |info: &TensorInfo| {
        let fits = |weight: &Tensor| {
            weight.dtype() == info.dtype()
                && fixed_extents(info.shape()).is_some_and(|shape| shape[..] == *weight.shape())
        };
        weights.remove(info.name()).filter(fits).ok_or_else(broken)
    };
    let initial = structure.variables.iter().map(take).collect::<Result<_>>()?;
    Ok(Graph { structure, initial: Arc::new(Weights(initial)) })
}
