//! Writing a model's file, with its weights going there straight from where they lie.

use crate::error::{Result, ensure, error};
use crate::graph::Scalar;
use crate::onnx::{proto, tensors};
use crate::tensor::{DType, TensorView};
use prost::Message;
use std::collections::HashMap;
use std::io::{self, Write};
use std::path::Path;

/// The numbers of the fields that lead from a model to a weight's bytes.
const GRAPH: u8 = 7;
const INITIALIZER: u8 = 5;
const RAW_DATA: u8 = 9;

/// What stands before the `length` bytes of a field.
fn start_of(field: u8, length: usize) -> Vec<u8> {
    const LENGTH_DELIMITED: u8 = 2;
    let mut start = vec![field << 3 | LENGTH_DELIMITED];
    prost::encode_length_delimiter(length, &mut start).expect("a vector grows");
    start
}

/// All of a model's file but the values of its weights.
pub(crate) struct Skeleton {
    /// It has no graph.
    pub(in crate::onnx) model: proto::Model,
    /// The graph, without its initializers.
    graph: Vec<u8>,
    /// Each weight's name, with all of its initializer that stands before its values.
    weights: Vec<(String, Vec<u8>)>,
    /// Of the graph with its initializers.
    graph_bytes: usize,
}

impl Skeleton {
    /// `weights` give their names, types and shapes.
    pub(super) fn new<'a>(
        mut model: proto::Model,
        weights: impl Iterator<Item = (&'a str, TensorView<'a>)>,
    ) -> Result<Self> {
        let graph = model.graph.take().unwrap_or_default().encode_to_vec();
        let mut graph_bytes = graph.len();
        let weights = weights.map(|(name, weight)| {
            // A variable is `f32` whatever the width of its initial value.
            let dtype = weight.dtype().computed_as();
            let bytes = dtype.size() * weight.shape().iter().product::<usize>();
            let head = proto::Tensor {
                name: name.into(),
                dims: weight.shape().iter().map(|&length| length as i64).collect(),
                data_type: tensors::code(dtype),
                ..proto::Tensor::default()
            };
            let head = [head.encode_to_vec(), start_of(RAW_DATA, bytes)].concat();
            let head = [start_of(INITIALIZER, head.len() + bytes), head].concat();
            graph_bytes += head.len() + bytes;
            (name.into(), head)
        });
        let weights = weights.collect();
        let skeleton = Self { model, graph, weights, graph_bytes };
        skeleton.check_size().map(|()| skeleton)
    }

    fn check_size(&self) -> Result<()> {
        let bytes =
            self.model.encoded_len() + start_of(GRAPH, self.graph_bytes).len() + self.graph_bytes;
        ensure!(bytes < i32::MAX as usize, Unsupported, "an ONNX file holds less than 2 GiB");
        Ok(())
    }

    /// `weights` have the shapes that they had when this was made. Others among them are left out.
    pub(crate) fn write<'a>(
        &self,
        path: &Path,
        weights: impl IntoIterator<Item = (&'a str, TensorView<'a>)>,
    ) -> Result<()> {
        self.check_size()?;
        let weights: HashMap<_, _> = weights.into_iter().collect();
        let values = self.weights.iter().map(|(name, head)| {
            let weight = weights
                .get(&name[..])
                .ok_or_else(|| error!(InvalidGraph, "there is no weight `{name}`"))?;
            Ok((head, weight.dtype(), weight.as_bytes()?))
        });
        let values = values.collect::<Result<Vec<_>>>()?;
        // A message's fields may come in any order.
        crate::files::replace(path, |file| {
            file.write_all(&self.model.encode_to_vec())?;
            file.write_all(&start_of(GRAPH, self.graph_bytes))?;
            file.write_all(&self.graph)?;
            values.into_iter().try_for_each(|(head, dtype, bytes)| {
                file.write_all(head).and_then(|()| write_widened(file, dtype, bytes))
            })
        })
    }
}

fn write_widened(file: &mut dyn Write, dtype: DType, bytes: &[u8]) -> io::Result<()> {
    if dtype == dtype.computed_as() {
        return file.write_all(bytes);
    }
    (0..bytes.len() / dtype.size())
        .try_for_each(|at| file.write_all(&Scalar::read(dtype, bytes, at).float().to_le_bytes()))
}
