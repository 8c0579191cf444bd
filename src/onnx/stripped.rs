//! A model's file, stripped of its weights and with its external constants inlined. With a model's
//! weights it makes that model again in another process, even if the file has changed or gone.

use super::{import, proto, read, tensors};
use crate::error::{Result, error};
use crate::graph::{Graph, InitialWeights, TensorInfo};
use crate::tensor::{Tensor, byte_length, fixed_extents};
use prost::Message;
use std::collections::{BTreeMap, HashSet};
use std::panic::Location;
use std::path::Path;
use std::sync::Arc;

/// Marks, as its `data_location`, a tensor whose data is left out.
const LEFT_OUT: i32 = -1;

/// As [`load`](super::load), and also gives the stripped file.
#[track_caller]
pub fn load_and_strip(path: &Path) -> Result<(Graph, Vec<u8>)> {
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
        inline_external_data(main, path)?;
    }
    Ok((graph, model.encode_to_vec()))
}

fn inline_external_data(graph: &mut proto::Graph, path: &Path) -> Result<()> {
    let inline = |tensor: &mut proto::Tensor| -> Result<()> {
        if tensor.data_location == proto::EXTERNAL {
            *tensor = tensors::encode(&tensor.name, &tensors::decode(tensor, path)?);
        }
        Ok(())
    };
    graph.initializers.iter_mut().try_for_each(inline)?;
    for attribute in graph.nodes.iter_mut().flat_map(|node| &mut node.attributes) {
        attribute.tensor.iter_mut().try_for_each(inline)?;
        attribute.graph.iter_mut().try_for_each(|branch| inline_external_data(branch, path))?;
    }
    Ok(())
}

/// Imports a stripped file, with these as its initial weights.
#[track_caller]
pub fn load_stripped(stripped: &[u8], mut weights: BTreeMap<String, Tensor>) -> Result<Graph> {
    let broken = || error!(InvalidGraph, "the weights are not those of the model");
    let mut model = proto::Model::decode(stripped).map_err(|_| broken())?;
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
    Ok(Graph { structure, initial: Arc::new(InitialWeights(initial)) })
}
