//! Import and export of ONNX models.
//!
//! The file's weights become variables under their own names, so the trainer's checkpoints restore
//! into them. From PyTorch, export with `steadygraph.export` or with
//! `torch.onnx.export(..., optimize=False)`. Other settings fold, merge or rename weights; such
//! files run, but restoring them is refused.
#![forbid(unsafe_code)]

mod budget;
mod context;
mod export;
mod exporters;
mod import;
mod manifest;
pub(crate) mod metadata;
mod ops;
mod partial_eval;
mod prescan;
mod proto;
pub(crate) mod stripped;
mod tensors;

use crate::error::{Error, Result, ensure};
use crate::graph::Graph;
use crate::memory::check_room;
use prost::Message;
use prost::bytes::Bytes;
use std::panic::Location;
use std::path::Path;

/// Reads a model, and any external data beside it, as a sealed graph with one entry, `main`.
///
/// ```
/// let graph = steadygraph::onnx::load("examples/cartpole/policy.onnx")?;
/// assert_eq!(graph.entries()[0].inputs()[0].name(), "obs");
/// assert_eq!(graph.why_not_restorable(), None);
/// # Ok::<(), steadygraph::Error>(())
/// ```
#[track_caller]
pub fn load(path: impl AsRef<Path>) -> Result<Graph> {
    Ok(read(path.as_ref())?.1)
}

#[track_caller]
fn read(path: &Path) -> Result<(proto::Model, Graph)> {
    let line = Location::caller();
    let failed = |cause| Error::io("read", path, &cause);
    check_file(&std::fs::metadata(path).map_err(failed)?)
        .map_err(|cause| cause.context(path.display()))?;
    let bytes = std::fs::read(path).map_err(failed)?;
    let both = decode(bytes)
        .and_then(|model| import::import(&model, path, line).map(|graph| (model, graph)));
    both.map_err(|cause| cause.context(path.display()))
}

/// The CRC-32 of a model's file, and then of the initializers that lie beside it. It is stored, so it
/// must not depend on what the importer makes of them.
pub(crate) fn checksum(path: &Path) -> Result<u32> {
    let bytes = std::fs::read(path).map_err(|cause| Error::io("read", path, &cause))?;
    let mut sum = crc32fast::Hasher::new();
    sum.update(&bytes);
    let initializers = decode(bytes)?.graph.unwrap_or_default().initializers;
    for tensor in initializers.iter().filter(|tensor| tensor.data_location == proto::EXTERNAL) {
        sum.update(tensors::decode(tensor, path)?.bytes());
    }
    Ok(sum.finalize())
}

fn decode(bytes: Vec<u8>) -> Result<proto::Model> {
    prescan::check(&bytes)?;
    proto::Model::decode(Bytes::from(bytes)).map_err(prescan::malformed)
}

fn check_file(found: &std::fs::Metadata) -> Result<()> {
    // A pipe or a device may never end. Reading a folder gives its own error.
    ensure!(found.is_file() || found.is_dir(), InvalidArgument, "it is not a file");
    ensure!(
        found.len() <= i32::MAX as u64,
        Unsupported,
        "it has {} bytes: the limit of an ONNX file is 2 GiB, and larger weights go in external data",
        found.len()
    );
    check_room(found.len() as usize)
}

/// Writes an entry as a model of opset 20, which other runtimes can run, with the graph's initial
/// weights. It has just the variables that the entry reads, under their own names, and any
/// checkpoint of the whole graph restores into it. For trained weights, see
/// [`Trainer::graph`](crate::Trainer::graph).
pub fn save(graph: &Graph, entry: &str, path: impl AsRef<Path>) -> Result<()> {
    export::export(graph, entry)?.write(path.as_ref(), export::initial_weights(graph))
}
