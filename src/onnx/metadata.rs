//! What a model's file says beside its graph: the `metadata_props`, which any ONNX runtime shows.

use super::{export, proto, read, write};
use crate::error::Result;
use crate::graph::Graph;
use std::path::Path;

/// [`load`](super::load), which also gives the text that the file has under `key`.
#[track_caller]
pub(crate) fn load_with_property(path: &Path, key: &str) -> Result<(Graph, Option<String>)> {
    let (model, graph) = read(path)?;
    Ok((graph, proto::property(&model.metadata, key).map(String::from)))
}

/// [`save`](super::save), with `value` under `key`.
pub(crate) fn save_with_property(
    graph: &Graph,
    entry: &str,
    path: &Path,
    (key, value): (&str, String),
) -> Result<()> {
    let mut model = export::export(graph, entry)?;
    model.metadata.push(proto::Property { key: key.into(), value });
    write(&model, path)
}
