//! Import and export of ONNX models.
//!
//! The file's weights become variables under their own names, so the trainer's checkpoints restore
//! into them. From PyTorch, export with `steadygraph.export` or with
//! `torch.onnx.export(..., optimize=False)`. Other settings fold, merge or rename weights; such
//! files run, but restoring them is refused.
#![forbid(unsafe_code)]

mod branches;
mod budget;
mod context;
mod export;
mod exporters;
mod identity;
mod import;
mod in_memory;
mod initializers;
mod manifest;
pub(crate) mod metadata;
mod ops;
mod partial_eval;
mod prescan;
mod proto;
pub(crate) mod revision;
mod sizes;
mod skim;
pub(crate) mod stripped;
mod tensors;

use crate::error::{Error, Result, ensure};
use crate::graph::{Graph, InitialValue, WeightsFile};
use initializers::{InFiles, Initializers};
use prost::Message;
use prost::bytes::Bytes;
use sizes::FixedSizes;
use std::panic::Location;
use std::path::Path;
use std::sync::Arc;

/// Reads a model, and any external data beside it, as a sealed graph with one entry, `main`.
///
/// The graph holds the weights. [`Model::load`](crate::Model::load) makes a model without that copy.
///
/// ```
/// let graph = steadygraph::onnx::load("examples/cartpole/policy.onnx")?;
/// assert_eq!(graph.entries()[0].inputs()[0].name(), "obs");
/// assert_eq!(graph.why_not_restorable(), None);
/// # Ok::<(), steadygraph::Error>(())
/// ```
#[track_caller]
pub fn load(path: impl AsRef<Path>) -> Result<Graph> {
    with_weights_read(open(path.as_ref())?)
}

/// As [`load`], for the bytes of a model's file. One with external data is refused.
///
/// ```
/// let bytes = std::fs::read("tests/golden/1/job/policy.onnx").unwrap();
/// let graph = steadygraph::onnx::load_bytes(&bytes)?;
/// assert_eq!(graph.entries()[0].inputs()[0].name(), "obs");
/// # Ok::<(), steadygraph::Error>(())
/// ```
#[track_caller]
pub fn load_bytes(bytes: &[u8]) -> Result<Graph> {
    load_bytes_with_sizes(bytes, &[])
}

/// As [`load`], with some of the inputs' named sizes fixed. A file needs this if it branches on a
/// size, and both branches are valid.
///
/// ```
/// let graph = steadygraph::onnx::load_with_sizes("examples/cartpole/policy.onnx", &[("batch", 8)])?;
/// assert_eq!(graph.entries()[0].inputs()[0].shape(), steadygraph::shape![8, 4]);
/// # Ok::<(), steadygraph::Error>(())
/// ```
#[track_caller]
pub fn load_with_sizes(path: impl AsRef<Path>, sizes: &[(&str, usize)]) -> Result<Graph> {
    with_weights_read(open_with_sizes(path.as_ref(), sizes)?)
}

/// As [`load_with_sizes`], for the bytes of a model's file.
#[track_caller]
pub fn load_bytes_with_sizes(bytes: &[u8], sizes: &[(&str, usize)]) -> Result<Graph> {
    Ok(in_memory::read(bytes, sizes)?.0)
}

/// As [`load`], but large weights stay in their files, for a model to stream from.
#[track_caller]
pub(crate) fn open(path: &Path) -> Result<Graph> {
    open_with_sizes(path, &[])
}

#[track_caller]
pub(crate) fn open_with_sizes(path: &Path, sizes: FixedSizes) -> Result<Graph> {
    Ok(read(path, sizes)?.0)
}

fn with_weights_read(mut graph: Graph) -> Result<Graph> {
    let initial = Arc::get_mut(&mut graph.initial).expect("the graph is new");
    let read = |value: InitialValue| value.into_tensor().map(InitialValue::InMemory);
    initial.0 = initial.0.drain(..).map(read).collect::<Result<_>>()?;
    Ok(graph)
}

#[track_caller]
fn read<'p>(path: &'p Path, sizes: FixedSizes) -> Result<(Graph, proto::Model, InFiles<'p>)> {
    let line = Location::caller();
    let failed = |cause| Error::io("read", path, &cause);
    check_file(&std::fs::metadata(path).map_err(failed)?)
        .map_err(|cause| cause.context(path.display()))?;
    let file = WeightsFile::open(path).map_err(failed)?;
    let skim::Skimmed { bytes, skipped } = skim::skim(&file).map_err(failed)?;
    let mut initializers = InFiles::new(path, file, skipped);
    let all = decode(bytes, initializers.absent_bytes()).and_then(|model| {
        Ok((import::import(&model, &mut initializers, path, sizes, line)?, model, initializers))
    });
    all.map_err(|cause| cause.context(path.display()))
}

/// The CRC-32 of a model's file, and then of the initializers that lie beside it. It is stored, so it
/// must not depend on what the importer makes of them.
pub(crate) fn checksum(path: &Path) -> Result<u32> {
    let bytes = std::fs::read(path).map_err(|cause| Error::io("read", path, &cause))?;
    let mut sum = crc32fast::Hasher::new();
    sum.update(&bytes);
    let initializers = decode(bytes, 0)?.graph.unwrap_or_default().initializers;
    for tensor in initializers.iter().filter(|tensor| tensor.data_location == proto::EXTERNAL) {
        sum.update(tensors::decode(tensor, path)?.bytes());
    }
    Ok(sum.finalize())
}

fn decode(bytes: Vec<u8>, absent_bytes: usize) -> Result<proto::Model> {
    ensure!(
        !bytes.starts_with(b"version https://git-lfs"),
        InvalidGraph,
        "it is a Git LFS pointer; fetch the file with `git lfs pull`"
    );
    prescan::check(&bytes, absent_bytes)?;
    proto::Model::decode(Bytes::from(bytes)).map_err(prescan::malformed)
}

fn check_file(found: &std::fs::Metadata) -> Result<()> {
    // A pipe or a device may never end. Reading a folder gives its own error.
    ensure!(found.is_file() || found.is_dir(), InvalidArgument, "it is not a file");
    check_length(found.len())
}

fn check_length(bytes: u64) -> Result<()> {
    ensure!(
        bytes <= i32::MAX as u64,
        Unsupported,
        "it has {bytes} bytes: the limit of an ONNX file is 2 GiB, and larger weights go in external data"
    );
    Ok(())
}

/// Writes an entry as a model of opset 20, which other runtimes can run, with the graph's initial
/// weights. It has just the variables that the entry reads, under their own names, and any
/// checkpoint of the whole graph restores into it. For trained weights, see
/// [`Trainer::graph`](crate::Trainer::graph).
pub fn save(graph: &Graph, entry: &str, path: impl AsRef<Path>) -> Result<()> {
    export::export(graph, entry)?.write(path.as_ref(), export::initial_weights(graph))
}
