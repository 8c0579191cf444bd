//! A model's file, stripped of its weights and with its external constants inlined. With a model's
//! weights it makes that model again in another process, even if the file has changed or gone.

use super::initializers::Initializers;
use super::{import, in_memory, proto, read, tensors};
use crate::error::{Error, Result, error};
use crate::graph::{Graph, InitialValue, TensorInfo};
use crate::tensor::Tensor;
use prost::Message;
use std::collections::{BTreeMap, HashSet};
use std::panic::Location;
use std::path::Path;

/// Marks, as its `data_location`, a tensor whose data is left out.
const LEFT_OUT: i32 = -1;

/// Gives the graph, whose large weights stay in their files, and the stripped file.
#[track_caller]
pub fn load_and_strip(path: &Path, sizes: &[(&str, usize)]) -> Result<(Graph, Vec<u8>)> {
    let (graph, model, mut initializers) = read(path, sizes)?;
    strip(graph, model, path, |position, tensor| initializers.absent(position, tensor))
}

/// As [`load_and_strip`], for the bytes of a file.
#[track_caller]
pub fn load_bytes_and_strip(bytes: &[u8], sizes: &[(&str, usize)]) -> Result<(Graph, Vec<u8>)> {
    let (graph, model) = in_memory::read(bytes, sizes)?;
    strip(graph, model, Path::new(""), |_, _| Ok(None))
}

/// `absent` gives the data of an initializer, if the decoded model lacks it.
fn strip(
    graph: Graph,
    mut model: proto::Model,
    path: &Path,
    mut absent: impl FnMut(usize, &proto::Tensor) -> Result<Option<Tensor>>,
) -> Result<(Graph, Vec<u8>)> {
    let variables: HashSet<_> = graph.variables().iter().map(TensorInfo::name).collect();
    if let Some(main) = &mut model.graph {
        for (position, tensor) in main.initializers.iter_mut().enumerate() {
            if variables.contains(tensor.name.as_str()) {
                let proto::Tensor { name, dims, data_type, .. } = std::mem::take(tensor);
                let data_location = LEFT_OUT;
                *tensor =
                    proto::Tensor { name, dims, data_type, data_location, ..Default::default() };
            } else if let Some(constant) = absent(position, tensor)? {
                *tensor = tensors::encode(&tensor.name, &constant);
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
pub fn load_stripped(
    stripped: &[u8],
    weights: BTreeMap<String, Tensor>,
    sizes: &[(&str, usize)],
) -> Result<Graph> {
    let model = proto::Model::decode(stripped).map_err(|_| other_weights())?;
    import::import(&model, &mut GivenWeights(weights), Path::new(""), sizes, Location::caller())
}

struct GivenWeights(BTreeMap<String, Tensor>);

impl Initializers for GivenWeights {
    fn absent_bytes(&self) -> usize {
        self.0.values().map(|weight| weight.bytes().len()).sum()
    }

    fn copy(&mut self, _: usize, tensor: &proto::Tensor) -> Result<Tensor> {
        self.0.get(&tensor.name).cloned().map_or_else(|| tensors::decode(tensor, Path::new("")), Ok)
    }

    fn value(&mut self, _: usize, tensor: &proto::Tensor) -> Result<InitialValue> {
        if tensor.data_location != LEFT_OUT {
            return tensors::decode(tensor, Path::new("")).map(InitialValue::InMemory);
        }
        let (dtype, shape) = tensors::type_of(tensor)?;
        let fits = |it: &Tensor| it.dtype() == dtype.computed_as() && *it.shape() == shape[..];
        let weight = self.0.remove(&tensor.name).filter(fits);
        weight.map(InitialValue::InMemory).ok_or_else(other_weights)
    }
}

fn other_weights() -> Error {
    error!(InvalidGraph, "the weights are not those of the model")
}
