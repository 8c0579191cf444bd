//! A model's file as a checkpoint: its identity, and where its variables lie. Nothing is imported.

use super::exporters::ExportAnalysis;
use super::proto::{self, property};
use super::skim::{Skimmed, skim_stream};
use super::{decode, identity, import, tensors};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::graph::OnnxIdentity;
use crate::tensor::{DType, Extents, Tensor};
use std::collections::BTreeMap;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::path::Path;

/// A file without the data of its large initializers.
pub(crate) struct Outline(Skimmed);

/// Bytes of the model's file, or of the external file at `location`.
pub(crate) struct Place<'a> {
    pub(crate) location: Option<&'a str>,
    pub(crate) range: Range<u64>,
}

/// Where data is read from. `T` says where some bytes are.
pub(crate) trait Storage<T> {
    /// Fails unless the place exists.
    fn locate(&mut self, place: Place<'_>) -> Result<T>;

    fn read(&mut self, located: T, to: &mut [u8]) -> Result<()>;

    /// Keeps bytes that lie nowhere as they are.
    fn keep(&mut self, bytes: &[u8]) -> T;
}

pub(crate) struct Revision<T> {
    pub(crate) identity: OnnxIdentity,
    /// How a message refers to each node.
    pub(crate) labels: Vec<String>,
    pub(crate) variables: Vec<(String, DType, Extents, T)>,
}

impl Outline {
    pub(crate) fn read(stream: impl Read + Seek, length: u64) -> io::Result<Self> {
        skim_stream(stream, length).map(Self)
    }

    pub(crate) fn into_revision<T>(self, storage: &mut dyn Storage<T>) -> Result<Revision<T>> {
        let Skimmed { bytes, skipped } = self.0;
        let absent = skipped.values().map(|range| (range.end - range.start) as usize).sum();
        let model = decode(bytes, absent).map_err(|cause| match cause.kind() {
            ErrorKind::InvalidGraph => error!(Incomplete, "{cause}"),
            _ => cause,
        })?;
        revision(&model, &skipped, storage).map_err(|cause| match cause.kind() {
            ErrorKind::InvalidGraph => error!(Corrupt, "{cause}"),
            _ => cause,
        })
    }
}

fn revision<T>(
    model: &proto::Model,
    skipped: &BTreeMap<usize, Range<u64>>,
    storage: &mut dyn Storage<T>,
) -> Result<Revision<T>> {
    // The opsets are written after the graph.
    let graph = model.graph.as_ref().filter(|_| !model.opset_import.is_empty());
    let graph =
        graph.ok_or_else(|| error!(Incomplete, "it ends early: truncated, or being written"))?;
    import::check_manifest_length(model)?;
    let analysis = ExportAnalysis::new(model, graph)?;
    let identity = identity::of_file(model, &analysis, &mut |position, tensor| {
        let Some(place) = place(tensor, position.and_then(|at| skipped.get(&at)))? else {
            return tensors::decode(tensor, Path::new(""));
        };
        let (located, (dtype, shape)) = (storage.locate(place)?, tensors::type_of(tensor)?);
        Tensor::filled(dtype, &shape, |to| storage.read(located, to))
    })?;
    let mut variables = Vec::new();
    for (position, tensor) in graph.initializers.iter().enumerate() {
        if analysis.is_variable(tensor) && !analysis.is_frozen(tensor) {
            let (dtype, shape) = tensors::type_of(tensor)?;
            let located = match place(tensor, skipped.get(&position))? {
                Some(place) => storage.locate(place)?,
                None => storage.keep(tensors::decode(tensor, Path::new(""))?.bytes()),
            };
            variables.push((tensor.name.clone(), dtype, shape, located));
        }
    }
    let labels = graph.nodes.iter().map(|node| format!("{} `{}`", node.op_type, node.label()));
    Ok(Revision { identity, labels: labels.collect(), variables })
}

/// Gives `None` for a tensor whose data the decoded model has.
fn place<'a>(tensor: &'a proto::Tensor, skipped: Option<&Range<u64>>) -> Result<Option<Place<'a>>> {
    let (name, length) = (&tensor.name, tensors::byte_count(tensor, tensors::type_of(tensor)?.0));
    let number = |key: &str| {
        let parsed = property(&tensor.external_data, key).map(str::parse::<u64>).transpose();
        parsed.map_err(|_| error!(Corrupt, "the {key} of `{name}` is not a number"))
    };
    let (location, start, stated) = match skipped {
        _ if tensor.data_location == proto::EXTERNAL => {
            let stated = number("length")?.unwrap_or(length);
            (Some(tensors::location(tensor)), number("offset")?.unwrap_or(0), stated)
        }
        Some(range) => (None, range.start, range.end - range.start),
        None => return Ok(None),
    };
    ensure!(stated == length, Corrupt, "the data of `{name}` does not fit its shape");
    Ok(Some(Place { location, range: start..start.saturating_add(length) }))
}
