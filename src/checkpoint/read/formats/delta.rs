//! A delta: a magic number, a JSON header with its length and checksum, and then for each tensor
//! either its [changes](crate::checkpoint::read::changes) since the base, or all of its data.

use super::limits::{MOST_TENSORS, check_count, check_index_length, check_tensor};
use crate::checkpoint::read::changes::{ChangeList, GAP_BYTES};
use crate::checkpoint::read::checksum::Checksum;
use crate::checkpoint::read::contents::Contents;
use crate::checkpoint::read::delta::DeltaData;
use crate::checkpoint::read::window::Files;
use crate::checkpoint::{Stamp, StoredTensor, StoredType};
use crate::error::{Result, ensure, error};
use crate::stored;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use std::collections::HashSet;

/// Read as the length of a safetensors header, it is far beyond the limit.
pub(super) const MAGIC: &[u8; 8] = b"\x89SGDELTA";
/// The magic number, the header's length, and the header's CRC-32.
const PREAMBLE_BYTES: usize = MAGIC.len() + size_of::<u64>() + size_of::<u32>();

#[derive(Serialize, Deserialize)]
pub(in crate::checkpoint) struct Header {
    pub(in crate::checkpoint) generation: u64,
    pub(in crate::checkpoint) step: u64,
    pub(in crate::checkpoint) base_step: u64,
    pub(in crate::checkpoint) series: u64,
    /// A delta lists all that those of its series with lower numbers list.
    pub(in crate::checkpoint) sequence: u64,
    pub(in crate::checkpoint) tensors: Vec<HeaderEntry>,
}

#[derive(Serialize, Deserialize)]
pub(in crate::checkpoint) struct HeaderEntry {
    pub(in crate::checkpoint) name: String,
    pub(in crate::checkpoint) dtype: Dtype,
    pub(in crate::checkpoint) shape: Vec<usize>,
    /// That of the whole tensor at this step.
    pub(in crate::checkpoint) crc32: u32,
    /// Without it, the file holds the whole tensor.
    pub(in crate::checkpoint) changes: Option<HeaderChanges>,
}

#[derive(Serialize, Deserialize)]
pub(in crate::checkpoint) struct HeaderChanges {
    pub(in crate::checkpoint) count: usize,
    pub(in crate::checkpoint) crc32: u32,
    pub(in crate::checkpoint) base_crc32: u32,
}

#[derive(Deserialize)]
struct Versioned {
    version: Option<u64>,
}

impl Header {
    /// All of the file that comes before its data.
    pub(in crate::checkpoint) fn encode(&self) -> Vec<u8> {
        let json = stored::DELTA.to_json(self).to_string().into_bytes();
        let (length, sum) = (json.len() as u64, crc32fast::hash(&json));
        [&MAGIC[..], &length.to_le_bytes(), &sum.to_le_bytes(), &json].concat()
    }

    /// Also gives the offset of the data.
    fn read(files: &mut Files<'_>) -> Result<(Self, u64)> {
        const CUT: &str = "it ends in its header: truncated, or being written";
        ensure!(files.length(0) >= PREAMBLE_BYTES as u64, Incomplete, "{CUT}");
        let numbers = &files.fetch(0, 0, PREAMBLE_BYTES)?[MAGIC.len()..];
        let length = u64::from_le(bytemuck::pod_read_unaligned(&numbers[..size_of::<u64>()]));
        let sum = u32::from_le(bytemuck::pod_read_unaligned(&numbers[size_of::<u64>()..]));
        let end = length.saturating_add(PREAMBLE_BYTES as u64);
        ensure!(end <= files.length(0), Incomplete, "{CUT}");
        check_index_length(length, "its header")?;
        let json = files.read_vec(0, PREAMBLE_BYTES as u64, length as usize)?;
        let is_intact = crc32fast::hash(&json) == sum;
        ensure!(is_intact, Corrupt, "the header fails its checksum: it is damaged or was edited");
        let malformed = |cause| error!(Corrupt, "its header is malformed: {cause}");
        let Versioned { version } = serde_json::from_slice(&json).map_err(malformed)?;
        stored::DELTA.check(version)?;
        Ok((serde_json::from_slice(&json).map_err(malformed)?, end))
    }
}

pub(super) fn parse(files: &mut Files<'_>) -> Result<Contents> {
    let (Header { generation, step, base_step, series, sequence, tensors: entries }, data_start) =
        Header::read(files)?;
    check_count(entries.len(), MOST_TENSORS, "tensors")?;
    let mut names = HashSet::with_capacity(entries.len());
    for HeaderEntry { name, shape, .. } in &entries {
        check_tensor(name, shape.len())?;
        ensure!(names.insert(name), Corrupt, "two of its tensors go by the name `{name}`");
    }
    let (mut tensors, mut starts, mut end) = (Vec::new(), Vec::new(), data_start);
    for HeaderEntry { name, dtype, shape, crc32, changes } in entries {
        let changes = changes.map(|HeaderChanges { count, crc32, base_crc32 }| ChangeList {
            count,
            crc32,
            base_step,
            base_crc32,
            series,
            sequence,
        });
        let stored = StoredTensor {
            checksum: Some(Checksum::Crc32 { seed: 0, sum: crc32 }),
            changes,
            ..StoredTensor::new(name, dtype.into(), shape[..].into())
        };
        starts.push(end);
        end = end.saturating_add(bytes_in_file(&stored)?);
        let name = &stored.name;
        ensure!(
            end <= files.length(0),
            Incomplete,
            "it ends in `{name}`: truncated, or being written"
        );
        tensors.push(stored);
    }
    let surplus = files.length(0) - end;
    ensure!(surplus == 0, Corrupt, "{surplus} stray bytes follow its last tensor");
    Ok(Contents {
        stamp: Some(Stamp { generation: Some(generation), step: Some(step) }),
        delta: Some(DeltaData::new((generation, base_step), tensors, starts)),
        ..Contents::new("delta")
    })
}

fn bytes_in_file(stored: &StoredTensor) -> Result<u64> {
    let StoredTensor { name, dtype, shape, changes, .. } = stored;
    let StoredType::Ours(dtype) = dtype else { return Err(stored.unusable()) };
    // With the zeros counted as ones, no order of multiplying the axes can overflow.
    let most = shape.iter().try_fold(dtype.size(), |bytes, &axis| bytes.checked_mul(axis.max(1)));
    ensure!(
        most.is_some_and(|bytes| bytes < 1 << 58),
        Corrupt,
        "the shape of `{name}` is too large"
    );
    let elements: usize = shape.iter().product();
    let Some(ChangeList { count, .. }) = *changes else {
        return Ok((elements * dtype.size()) as u64);
    };
    ensure!(count <= elements, Corrupt, "`{name}` has more changes than elements");
    Ok((count * (GAP_BYTES + dtype.size())) as u64)
}
