//! What a model's file says beside its graph: the `metadata_props`, which any ONNX runtime shows.

pub(crate) use super::export::ModelTemplate;
use super::{export, proto, read, with_weights_read};
use crate::error::Result;
use crate::graph::Graph;
use std::path::Path;

/// [`load`](super::load), which also gives the text that the file has under `key`.
#[track_caller]
pub(crate) fn load_with_property(path: &Path, key: &str) -> Result<(Graph, Option<String>)> {
    let (graph, model, _) = read(path, &[])?;
    Ok((with_weights_read(graph)?, proto::property(&model.metadata, key).map(String::from)))
}

impl ModelTemplate {
    /// Makes the template of the file that [`save`](super::save) would write.
    pub(crate) fn of(graph: &Graph, entry: &str) -> Result<Self> {
        export::export(graph, entry)
    }

    pub(crate) fn set_property(&mut self, key: &str, value: String) {
        self.model.metadata.retain(|property| property.key != key);
        self.model.metadata.push(proto::Property { key: key.into(), value });
    }
}
