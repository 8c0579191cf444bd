//! Where the arrays of a file lie, for a reader that takes their rows in an order of its own.

use super::contents::Contents;
use super::formats;
use super::header_cache::HeaderCache;
use super::window::{Files, READ_AHEAD};
use crate::checkpoint::{StoredTensor, store};
use crate::error::{Result, ensure, error};
use std::path::Path;

/// What the array of an `.npy` file goes by.
pub(crate) const NAMELESS: &str = "";

pub(crate) struct Array {
    pub(crate) stored: StoredTensor,
    /// Where the data starts in the file, if it is row-major and little-endian there.
    pub(crate) start: Option<u64>,
}

/// The tensors of a safetensors file, or the one array of an `.npy` file.
pub(crate) fn locate(path: &Path) -> Result<Vec<Array>> {
    let blob = store::of(path)?.open(path)?;
    let mut window = vec![0; READ_AHEAD];
    let files = &mut Files::new(
        path.into(),
        blob.ok_or_else(|| error!(Corrupt, "it is a folder"))?,
        &mut window,
    );
    let length = files.length(0);
    let mut contents = if length > 8 && files.fetch(0, 0, 6)? == b"\x93NUMPY" {
        let array = formats::numpy::single(files, NAMELESS)?;
        let (stored, placement) =
            array.ok_or_else(|| error!(Unsupported, "it holds text or objects, not numbers"))?;
        let span = placement.span(&stored.shape, stored.width()?);
        let is_whole = span.is_some_and(|span| span as u64 <= placement.extent.length);
        ensure!(is_whole, Incomplete, "it ends early: truncated, or being written");
        Contents { tensors: vec![(stored, placement)], ..Contents::default() }
    } else {
        formats::parse_single(files, 0, &mut HeaderCache::default())?
    };
    let (catalog, placements) = contents.finish()?;
    let arrays = catalog.tensors.into_iter().zip(placements).map(|(stored, mut placement)| {
        // With one axis, Fortran's order is C's.
        placement.strides.take_if(|strides| strides[..] == [1]);
        let is_plain = placement.is_plain() && !placement.extent.has_header;
        Array { stored, start: is_plain.then_some(placement.extent.start + placement.offset) }
    });
    Ok(arrays.collect())
}
