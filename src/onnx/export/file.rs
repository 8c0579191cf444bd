//! Writing a model's file, with the weights streamed from where they lie and not copied first.

use crate::error::{Result, ensure, error};
use crate::graph::Scalar;
use crate::onnx::proto::{self, GRAPH_FIELD, INITIALIZER_FIELD, RAW_DATA_FIELD};
use crate::onnx::tensors;
use crate::tensor::{DType, TensorView};
use prost::Message;
use std::collections::HashMap;
use std::io::{self, Write};
use std::path::Path;

/// Encodes the key and length that stand before the `length` bytes of a field.
fn field_header(field: u8, length: usize) -> Vec<u8> {
    const LENGTH_DELIMITED: u8 = 2;
    let mut start = vec![field << 3 | LENGTH_DELIMITED];
    prost::encode_length_delimiter(length, &mut start).expect("a vector grows");
    start
}

/// All of a model's file but the values of its weights, so that it can be written again and again
/// with new ones.
pub(crate) struct ModelTemplate {
    /// The model's fields other than its graph.
    pub(in crate::onnx) model: proto::Model,
    /// The encoded graph, without its initializers.
    graph: Vec<u8>,
    /// Each weight's name, with all of its initializer that stands before its values.
    weights: Vec<(String, Vec<u8>)>,
    /// The encoded length of the graph with its initializers.
    graph_bytes: usize,
}

impl ModelTemplate {
    /// Only the names, types and shapes of `weights` are used.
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
            let header = proto::Tensor {
                name: name.into(),
                dims: weight.shape().iter().map(|&length| length as i64).collect(),
                data_type: tensors::code(dtype),
                ..proto::Tensor::default()
            };
            let header = [header.encode_to_vec(), field_header(RAW_DATA_FIELD, bytes)].concat();
            let header = [field_header(INITIALIZER_FIELD, header.len() + bytes), header].concat();
            graph_bytes += header.len() + bytes;
            (name.into(), header)
        });
        let weights = weights.collect();
        let template = Self { model, graph, weights, graph_bytes };
        template.check_size().map(|()| template)
    }

    fn check_size(&self) -> Result<()> {
        let bytes = self.model.encoded_len()
            + field_header(GRAPH_FIELD, self.graph_bytes).len()
            + self.graph_bytes;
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
        let values = self.weights.iter().map(|(name, header)| {
            let weight = weights
                .get(&name[..])
                .ok_or_else(|| error!(InvalidGraph, "there is no weight `{name}`"))?;
            Ok((header, weight.dtype(), weight.as_bytes()?))
        });
        let values = values.collect::<Result<Vec<_>>>()?;
        // A message's fields may come in any order.
        crate::files::replace(path, |file| {
            file.write_all(&self.model.encode_to_vec())?;
            file.write_all(&field_header(GRAPH_FIELD, self.graph_bytes))?;
            file.write_all(&self.graph)?;
            values.into_iter().try_for_each(|(header, dtype, bytes)| {
                file.write_all(header).and_then(|()| write_widened(file, dtype, bytes))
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
