//! NumPy's `.npz`: a zip archive of `.npy` files, each a header in Python's syntax and then the data.

use super::limits::{CatalogBudget, MOST_AXES, MOST_TENSORS, check_count};
use super::section::read_failure;
use super::zip::{self, Members};
use crate::checkpoint::read::checksum::Checksum;
use crate::checkpoint::read::contents::{Contents, FileRange, Placement};
use crate::checkpoint::read::rearrange::dense_strides;
use crate::checkpoint::read::window::Files;
use crate::checkpoint::{StoredTensor, StoredType};
use crate::error::{Result, ensure, error};
use crate::tensor::Extents;
use safetensors::Dtype;
use std::io::Read;

const MOST_HEADER_BYTES: usize = 1 << 20;
pub(super) const MOST_TYPE_BYTES: usize = 32;

pub(super) fn parse(
    files: &mut Files<'_>,
    members: &Members,
    mut allowance: CatalogBudget,
) -> Result<Contents> {
    let mut arrays: Vec<_> = members
        .iter()
        .filter_map(|(name, extent)| Some((name.strip_suffix(".npy")?, *extent)))
        .collect();
    check_count(arrays.len(), MOST_TENSORS, "tensors")?;
    arrays.sort_by_key(|array| array.1);
    let mut contents = Contents::new("NumPy");
    for (name, extent) in arrays {
        let array = array(files, name, extent, &mut allowance);
        contents
            .tensors
            .extend(array.map_err(|cause| cause.context(format_args!("`{name:.200}`")))?);
    }
    Ok(contents)
}

/// The array of an `.npy` file.
#[cfg(feature = "data")]
pub(in crate::checkpoint) fn single(
    files: &mut Files<'_>,
    name: &str,
) -> Result<Option<(StoredTensor, Placement)>> {
    let length = files.length(0);
    array(
        files,
        name,
        FileRange { length, ..FileRange::default() },
        &mut CatalogBudget::for_file(length),
    )
}

/// Gives `None` for what is no array of numbers, such as text or pickled objects.
fn array(
    files: &mut Files<'_>,
    name: &str,
    member: FileRange,
    allowance: &mut CatalogBudget,
) -> Result<Option<(StoredTensor, Placement)>> {
    let mut extent = zip::without_header(files, member)?;
    let (header, text_start) = header(&mut zip::open(files, extent)?)?;
    allowance.spend(header.len())?;
    let text = String::from_utf8_lossy(&header[text_start..]);
    let malformed = || error!(Corrupt, "its header is malformed");
    let after = |key: &str| Some(text.split_once(&format!("'{key}':"))?.1.trim_start());
    let Some(descr) = after("descr").ok_or_else(malformed)?.strip_prefix('\'') else {
        return Ok(None);
    };
    let (order, code) = descr
        .split_once('\'')
        .filter(|(descr, _)| descr.len() <= MOST_TYPE_BYTES)
        .and_then(|(descr, _)| descr.split_at_checked(1))
        .ok_or_else(malformed)?;
    let Some(dtype) = dtype(code) else { return Ok(None) };
    let shape = after("shape").and_then(shape).ok_or_else(malformed)?;
    allowance.spend_on_tensor(name, shape.len())?;
    let is_fortran = after("fortran_order").ok_or_else(malformed)?.starts_with("True");

    let mut offset = header.len() as u64;
    if extent.deflated_length.is_none() {
        // Then the data is all of its extent, and is verified as it streams by.
        (extent.start, extent.length, offset) = (extent.start + offset, extent.length - offset, 0);
        if let Some(Checksum::Crc32 { seed, .. }) = &mut extent.checksum {
            *seed = crc32fast::hash(&header);
        }
    }
    let strides = is_fortran.then(|| fortran_strides(&shape));
    let placement =
        Placement { offset, strides, is_big_endian: order == ">", ..Placement::of(extent) };
    // All of a compressed member is inflated, however little of it the shape accounts for.
    if let Some(span) = dtype.width().and_then(|width| placement.span(&shape, width)) {
        let surplus = extent.length.saturating_sub(offset + span as u64);
        let is_tight = surplus == 0 || extent.deflated_length.is_none();
        ensure!(is_tight, Corrupt, "{surplus} stray bytes follow its data");
    }
    Ok(Some((StoredTensor::new(name.into(), dtype, shape), placement)))
}

pub(super) fn fortran_strides(shape: &[usize]) -> Vec<usize> {
    let reversed = |axes: &[usize]| axes.iter().rev().copied().collect::<Vec<_>>();
    reversed(&dense_strides(&reversed(shape)))
}

/// All that stands before the data, and where its text starts.
fn header(member: &mut dyn Read) -> Result<(Vec<u8>, usize)> {
    let mut header = Vec::new();
    let mut read = |count: usize| {
        let start = header.len();
        header.resize(start + count, 0);
        member
            .read_exact(&mut header[start..])
            .map_err(read_failure)
            .map(|()| header[start..].to_vec())
    };
    let magic = read(8)?;
    ensure!(magic.starts_with(b"\x93NUMPY"), Corrupt, "it is not an array");
    ensure!(
        (1..=3).contains(&magic[6]),
        Unsupported,
        "it has version {} of NumPy's format",
        magic[6]
    );
    let length = read(if magic[6] == 1 { 2 } else { 4 })?;
    let text_length = length.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte));
    ensure!(
        text_length <= MOST_HEADER_BYTES,
        Unsupported,
        "its header has {text_length} bytes: the limit is {MOST_HEADER_BYTES}"
    );
    read(text_length)?;
    Ok((header, magic.len() + length.len()))
}

/// Stops at the first axis that is one too many.
fn shape(text: &str) -> Option<Extents> {
    let axes = text.strip_prefix('(')?.split_once(')')?.0.split(',').map(str::trim);
    // Python 2 marks its long integers.
    axes.filter(|axis| !axis.is_empty())
        .take(MOST_AXES + 1)
        .map(|axis| axis.trim_end_matches('L').parse().ok())
        .collect()
}

pub(super) fn dtype(code: &str) -> Option<StoredType> {
    let dtype = match code {
        "b1" => Dtype::BOOL,
        "i1" => Dtype::I8,
        "i2" => Dtype::I16,
        "i4" => Dtype::I32,
        "i8" => Dtype::I64,
        "u1" => Dtype::U8,
        "u2" => Dtype::U16,
        "u4" => Dtype::U32,
        "u8" => Dtype::U64,
        "f2" => Dtype::F16,
        "f4" => Dtype::F32,
        "f8" => Dtype::F64,
        // JAX's bfloat16 is saved as two bytes of no type, so it cannot be told from others.
        _ if code.starts_with(['f', 'c', 'V']) => {
            return Some(StoredType::Opaque(format!("NumPy's {code}")));
        }
        _ => return None,
    };
    Some(dtype.into())
}
