//! What a format's parser finds: the tensors, and where the data of each lies.

use super::catalog::FileGraph;
use super::checksum::Checksum;
use super::delta::DeltaData;
use crate::checkpoint::{Catalog, Stamp, StoredTensor};
use crate::error::{Result, ensure, error};
use crate::tensor::Extents;
use std::collections::HashMap;
use std::sync::Arc;

#[derive(Default)]
pub(super) struct Contents {
    /// The format's name, for people to read.
    pub(super) format: &'static str,
    pub(super) tensors: Vec<(StoredTensor, Placement)>,
    /// The names are known to differ from each other.
    pub(super) has_distinct_names: bool,
    /// Pairs of another name and the key that it stands for. The other name may be a key too.
    pub(super) ties: Vec<(String, String)>,
    pub(super) branches: Vec<String>,
    pub(super) main_branch: &'static str,
    /// Only our own files have a stamp, and their checksums cover every byte that matters.
    pub(super) stamp: Option<Stamp>,
    /// A delta has its tensors here, since most of their data lies in another file.
    pub(super) delta: Option<DeltaData>,
    pub(super) graph: Option<FileGraph>,
}

/// A run of bytes in one of a checkpoint's files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FileRange {
    pub(super) file: usize,
    pub(super) start: u64,
    /// The length after any decompression.
    pub(super) length: u64,
    /// A zip member's header stands at `start`. Only reading that tells how long it is, which is
    /// put off so that a remote file is read in order.
    pub(super) has_header: bool,
    pub(super) deflated_length: Option<u64>,
    pub(super) checksum: Option<Checksum>,
}

/// A block of a partitioned tensor.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Slice {
    pub(super) origin: Extents,
    pub(super) shape: Extents,
    pub(super) extent: FileRange,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Placement {
    /// For a partitioned tensor, this is the first slice's.
    pub(super) extent: FileRange,
    /// The tensor starts this many bytes into the range.
    pub(super) offset: u64,
    /// The strides count elements. A dense tensor has none.
    pub(super) strides: Option<Vec<usize>>,
    pub(super) is_big_endian: bool,
    /// The data is a UTF-8 text of this length with a character for each byte, as a pickle's may be.
    pub(super) text_bytes: Option<u64>,
    /// The slices tile the tensor, and its other names share them.
    pub(super) slices: Arc<[Slice]>,
}

impl Placement {
    pub(super) fn of(extent: FileRange) -> Self {
        Self { extent, ..Self::default() }
    }

    /// Whether the bytes can be passed on as they lie in the file.
    pub(super) fn is_plain(&self) -> bool {
        self.strides.is_none()
            && !self.is_big_endian
            && self.text_bytes.is_none()
            && self.slices.is_empty()
            && self.extent.deflated_length.is_none()
    }

    /// The bytes from the first element to the last.
    pub(super) fn span(&self, shape: &[usize], width: usize) -> Option<usize> {
        // With the zeros counted as ones, no order of multiplying the axes can overflow.
        let most = shape.iter().try_fold(width, |bytes, &axis| bytes.checked_mul(axis.max(1)));
        let dense = most.filter(|&bytes| bytes < 1 << 60)?;
        match &self.strides {
            _ if shape.contains(&0) => Some(0),
            None => Some(dense),
            Some(strides) => {
                let mut steps = shape.iter().zip(strides);
                let elements = steps.try_fold(1usize, |elements, (&axis, &stride)| {
                    elements.checked_add((axis - 1).checked_mul(stride)?)
                });
                elements?.checked_mul(width)
            }
        }
    }
}

impl Contents {
    pub(super) fn new(format: &'static str) -> Self {
        Self { format, ..Self::default() }
    }

    /// Checks that each tensor lies in its extent, orders them, and finds those that share data.
    pub(super) fn finish(&mut self) -> Result<(Catalog, Vec<Placement>)> {
        if let Some(delta) = &self.delta {
            return Ok((delta.catalog(), Vec::new()));
        }
        self.tensors.sort_by(|a, b| a.1.cmp(&b.1));
        let (mut tensors, mut placements): (Vec<_>, Vec<_>) = self.tensors.drain(..).unzip();
        for index in 0..tensors.len() {
            let (stored, placement) = (&tensors[index], &placements[index]);
            let Some(width) = stored.dtype.width() else { continue };
            let outside = || error!(Corrupt, "`{}` reaches beyond its data", stored.name);
            let span = placement.span(&stored.shape, width).ok_or_else(outside)? as u64;
            let end = placement.offset.saturating_add(span);
            if span > 0 && end > placement.extent.length && placement.slices.is_empty() {
                return Err(outside());
            }
            let is_same = |&earlier: &usize| {
                span > 0
                    && placements[earlier] == *placement
                    && (&tensors[earlier].dtype, &tensors[earlier].shape)
                        == (&stored.dtype, &stored.shape)
            };
            let twin = index.checked_sub(1).filter(is_same);
            tensors[index].same_data_as =
                twin.map(|twin| tensors[twin].same_data_as.unwrap_or(twin));
            // A tensor that is all of its extent is verified as it streams by, and the others beforehand.
            if placement.is_plain() && placement.offset == 0 && span == placement.extent.length {
                tensors[index].checksum = placement.extent.checksum;
            }
        }
        let aliases = match self.has_distinct_names && self.ties.is_empty() {
            true => Vec::new(),
            false => resolve(std::mem::take(&mut self.ties), &mut tensors)?,
        };
        for (alias, twin) in aliases {
            let same_data_as = Some(tensors[twin].same_data_as.unwrap_or(twin));
            tensors.push(StoredTensor {
                name: alias,
                same_data_as,
                is_alias: true,
                ..tensors[twin].clone()
            });
            placements.push(placements[twin].clone());
        }
        let branches = std::mem::take(&mut self.branches);
        let catalog =
            Catalog { tensors, branches, main_branch: self.main_branch, graph: self.graph.take() };
        Ok((catalog, placements))
    }
}

/// Marks the keys that are tied, and gives the other names that are not keys.
fn resolve(
    ties: Vec<(String, String)>,
    tensors: &mut [StoredTensor],
) -> Result<Vec<(String, usize)>> {
    let mut by_name = HashMap::with_capacity(tensors.len());
    for (index, StoredTensor { name, .. }) in tensors.iter().enumerate() {
        let is_new = by_name.insert(name.as_str(), index).is_none();
        ensure!(is_new, Unsupported, "two of its tensors go by the name `{name}`");
    }
    let (mut aliases, mut twins) = (Vec::new(), Vec::new());
    for (other, key) in ties {
        match (by_name.get(other.as_str()), by_name.get(key.as_str())) {
            (None, Some(&key)) => aliases.push((other, key)),
            (Some(&other), Some(&key)) => twins.push((other, key)),
            (_, None) => {}
        }
    }
    for (other, key) in twins {
        let (a, b) = (&tensors[other], &tensors[key]);
        if a.checksum.is_some()
            && (a.checksum, &a.dtype, &a.shape) == (b.checksum, &b.dtype, &b.shape)
        {
            tensors[other].same_data_as = Some(b.same_data_as.unwrap_or(key));
        }
    }
    Ok(aliases)
}
