//! The formats, which are told apart by their first bytes. Each parser says where tensors lie, and
//! reads none.

#[cfg(feature = "formats")]
mod archive;
#[cfg(feature = "formats")]
mod bare_pickle;
pub(in crate::checkpoint) mod delta;
#[cfg(feature = "formats")]
mod flax;
mod foreign;
pub(crate) mod integrity;
mod limits;
#[cfg(feature = "formats")]
pub(super) mod numpy;
#[cfg(feature = "onnx")]
mod onnx;
#[cfg(feature = "formats")]
mod pickle;
#[cfg(feature = "formats")]
mod pickle_walk;
#[cfg(feature = "formats")]
mod pickled_array;
mod safetensors;
#[cfg(any(feature = "formats", feature = "onnx"))]
mod section;
mod sharded;
#[cfg(feature = "formats")]
mod tensorflow;
#[cfg(feature = "formats")]
mod torch;
#[cfg(feature = "formats")]
mod zip;

pub(super) use sharded::FORMAT as SHARDED;
pub(crate) use sharded::text;
#[cfg(feature = "formats")]
pub(super) use zip::{unpack, without_header};

use super::contents::Contents;
use super::header_cache::HeaderCache;
use super::window::Files;
use crate::error::{Result, ensure};

/// This many first bytes tell the format.
pub(crate) const SIGNATURE: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum FileFormat {
    Safetensors,
    Delta,
    Index,
    Zip,
    TensorFlow,
    Pickle,
    Flax,
    Onnx,
    Other,
}

fn recognise(start: &[u8]) -> FileFormat {
    match start {
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => FileFormat::Zip,
        // The table's first entry has no key, and a value that starts with the number of shards.
        [0, 0, 2..=127, 8, ..] => FileFormat::TensorFlow,
        _ if start.starts_with(delta::MAGIC) => FileFormat::Delta,
        _ if safetensors::header_length(start).is_some() => FileFormat::Safetensors,
        [0x80, 2..=5, ..] => FileFormat::Pickle,
        // A map of any size starts with a text as its first key.
        [0x81..=0x8f, key, ..] | [0xde, _, _, key, ..] | [0xdf, _, _, _, _, key, ..]
            if matches!(key, 0xa0..=0xbf | 0xd9) =>
        {
            FileFormat::Flax
        }
        // The version is followed by one of the fields up to the graph.
        [8, 3..=20, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a, ..] => FileFormat::Onnx,
        _ if text(start).trim_start().starts_with('{') => FileFormat::Index,
        _ => FileFormat::Other,
    }
}

/// What its first bytes say of a file whose name says nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Signature {
    Checkpoint,
    /// Programs keep all kinds of data in this format, and sometimes weights.
    AnyData,
    Other,
}

pub(crate) fn signature(start: &[u8]) -> Signature {
    match recognise(start) {
        FileFormat::Safetensors if start.get(8) == Some(&b'{') => Signature::Checkpoint,
        FileFormat::Delta | FileFormat::Zip | FileFormat::TensorFlow => Signature::Checkpoint,
        FileFormat::Pickle | FileFormat::Flax => Signature::AnyData,
        _ => Signature::Other,
    }
}

pub(super) fn parse(files: &mut Files<'_>, cache: &mut HeaderCache) -> Result<Contents> {
    match format_of(files, 0)? {
        FileFormat::Index => {
            files.check_has_folder("JSON, such as an index of shards")?;
            sharded::parse(files)
        }
        FileFormat::Delta => {
            files.check_has_folder("a delta")?;
            delta::parse(files)
        }
        #[cfg(feature = "formats")]
        FileFormat::TensorFlow => {
            files.check_has_folder("a TensorFlow index")?;
            tensorflow::parse(files)
        }
        #[cfg(feature = "onnx")]
        FileFormat::Onnx => onnx::parse(files),
        _ => parse_single(files, 0, cache),
    }
}

/// Parses a file that refers to no other.
pub(super) fn parse_single(
    files: &mut Files<'_>,
    file: usize,
    cache: &mut HeaderCache,
) -> Result<Contents> {
    match format_of(files, file)? {
        FileFormat::Safetensors => safetensors::parse(files, file, cache),
        #[cfg(feature = "formats")]
        FileFormat::Zip => archive::parse(files, file, cache),
        #[cfg(feature = "formats")]
        FileFormat::Pickle => bare_pickle::parse(files, file),
        #[cfg(feature = "formats")]
        FileFormat::Flax => flax::parse(files, file),
        #[cfg(not(feature = "onnx"))]
        FileFormat::Onnx => Err(crate::error::error!(
            Unsupported,
            "it is an ONNX model, which needs steadygraph's feature `onnx`"
        )),
        #[cfg(not(feature = "formats"))]
        FileFormat::Zip | FileFormat::TensorFlow | FileFormat::Pickle | FileFormat::Flax => {
            Err(crate::error::error!(
                Unsupported,
                "it is not a safetensors file, and other formats need steadygraph's feature `formats`"
            ))
        }
        _ => Err(foreign::refusal(files, file)?),
    }
}

fn format_of(files: &mut Files<'_>, file: usize) -> Result<FileFormat> {
    let length = files.length(file);
    ensure!(length > 8, Incomplete, "it has only {length} bytes: truncated, or being written");
    let start = files.fetch(file, 0, SIGNATURE.min(length as usize))?;
    ensure!(start[..9] != [0; 9], Incomplete, "it starts with zeros: damaged, or being written");
    Ok(recognise(start))
}

#[cfg(not(feature = "formats"))]
pub(super) use plain::{unpack, without_header};

/// Only a zip archive has headers and compression.
#[cfg(not(feature = "formats"))]
mod plain {
    use super::{Files, Result};
    use crate::checkpoint::read::contents::FileRange;

    pub(in crate::checkpoint) fn without_header(
        _files: &mut Files<'_>,
        extent: FileRange,
    ) -> Result<FileRange> {
        Ok(extent)
    }

    pub(in crate::checkpoint) fn unpack(
        files: &mut Files<'_>,
        extent: &FileRange,
        to: &mut [u8],
    ) -> Result<()> {
        files.read_into(extent.file, extent.start, to)
    }
}
