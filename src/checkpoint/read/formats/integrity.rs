//! The metadata that makes a plain safetensors file one of ours: a stamp and checksums.
//!
//! The header's checksum covers the stamp and each tensor's name, type, shape and checksum, in
//! order of name, and then the ties. It does not cover offsets, so another library may write the file out again.

use crate::checkpoint::read::checksum::Checksum;
use crate::checkpoint::read::contents::Contents;
use crate::checkpoint::{Stamp, StoredTensor};
use crate::error::{Result, ensure, error};
use crate::stored;
use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

const PREFIX: &str = "steadygraph.";
const FORMAT: &str = "steadygraph.format";
const GENERATION: &str = "steadygraph.generation";
const STEP: &str = "steadygraph.step";
const HEADER_CRC: &str = "steadygraph.header_crc32";
const TENSOR_CRC: &str = "steadygraph.crc32.";

pub(super) type Metadata<'a> = HashMap<Cow<'a, str>, Cow<'a, str>>;

/// `ties` are other names, each with a key. They are written as safetensors' `save_model` does.
pub(in crate::checkpoint) fn encode(
    stamp: Stamp,
    tensors: &[StoredTensor],
    mut ties: Vec<(String, String)>,
) -> HashMap<String, String> {
    ties.retain(|(other, _)| !other.starts_with(PREFIX));
    ties.sort();
    ties.dedup_by(|a, b| a.0 == b.0);
    let numbers = [
        (FORMAT, Some(stored::CHECKPOINT.version)),
        (GENERATION, stamp.generation),
        (STEP, stamp.step),
        (HEADER_CRC, Some(header_crc32(stamp, tensors.iter(), &ties).into())),
    ];
    let numbers = numbers.into_iter().map(|(key, number)| (key.to_string(), number));
    let checksums = tensors.iter().map(|t| (format!("{TENSOR_CRC}{}", t.name), crc32(t)));
    let numbers =
        numbers.chain(checksums).filter_map(|(key, number)| Some((key, number?.to_string())));
    numbers.chain(ties).collect()
}

/// Finds the ties. In a file of ours it also fills in the stamp and the checksums, and verifies the
/// header.
pub(super) fn decode(metadata: &Metadata<'_>, contents: &mut Contents) -> Result<()> {
    let mut others = metadata.iter().filter(|(key, _)| !key.starts_with(PREFIX)).peekable();
    if others.peek().is_some() {
        let keys: HashSet<&str> =
            contents.tensors.iter().map(|(stored, _)| &*stored.name).collect();
        let ties = others.filter(|(_, value)| keys.contains(&***value));
        contents.ties = ties.map(|(other, key)| (other.to_string(), key.to_string())).collect();
        contents.ties.sort();
    }
    if !metadata.keys().any(|key| key.starts_with(PREFIX)) {
        return Ok(());
    }
    let damaged = |key: &str| {
        error!(Corrupt, "`{key}` is missing or unreadable: the header is damaged or was edited")
    };
    let optional = |key: &str| {
        metadata.get(key).map(|text| text.parse::<u64>().map_err(|_| damaged(key))).transpose()
    };
    let required = |key: &str| optional(key)?.ok_or_else(|| damaged(key));
    stored::CHECKPOINT.check(Some(required(FORMAT)?))?;
    let mut key = String::from(TENSOR_CRC);
    for (tensor, placement) in &mut contents.tensors {
        key.replace_range(TENSOR_CRC.len().., &tensor.name);
        let sum = u32::try_from(required(&key)?).map_err(|_| damaged(&key))?;
        tensor.checksum = Some(Checksum::Crc32 { seed: 0, sum });
        placement.extent.checksum = tensor.checksum;
    }
    let stamp = Stamp { generation: optional(GENERATION)?, step: optional(STEP)? };
    let sum =
        header_crc32(stamp, contents.tensors.iter().map(|(stored, _)| stored), &contents.ties);
    let intact = required(HEADER_CRC)? == u64::from(sum);
    ensure!(intact, Corrupt, "the header fails its checksum: it is damaged or was edited");
    contents.stamp = Some(stamp);
    Ok(())
}

/// Checks the version of a header that does not parse, since a later one may have new types.
pub(super) fn check_version_in(header: &[u8]) -> Result<()> {
    let key = format!("\"{FORMAT}\":\"");
    let found = header.windows(key.len()).position(|part| part == key.as_bytes()).and_then(|at| {
        let digits = header[at + key.len()..].split(|&byte| byte == b'"').next()?;
        str::from_utf8(digits).ok()?.parse().ok()
    });
    found.map_or(Ok(()), |version| stored::CHECKPOINT.check(Some(version)))
}

fn crc32(tensor: &StoredTensor) -> Option<u64> {
    match tensor.checksum {
        Some(Checksum::Crc32 { sum, .. }) => Some(sum.into()),
        _ => None,
    }
}

/// Little-endian `u64`s throughout; a list or a text has its length in front.
fn header_crc32<'a>(
    stamp: Stamp,
    tensors: impl Iterator<Item = &'a StoredTensor>,
    ties: &[(String, String)],
) -> u32 {
    fn numbers(bytes: &mut Vec<u8>, list: impl ExactSizeIterator<Item = u64>) {
        bytes.extend((list.len() as u64).to_le_bytes());
        bytes.extend(list.flat_map(u64::to_le_bytes));
    }
    fn text(bytes: &mut Vec<u8>, text: &str) {
        bytes.extend((text.len() as u64).to_le_bytes());
        bytes.extend(text.as_bytes());
    }
    let mut sorted: Vec<&StoredTensor> = tensors.collect();
    sorted.sort_by_key(|tensor| &tensor.name);
    let mut bytes = Vec::new();
    numbers(&mut bytes, stamp.generation.into_iter());
    numbers(&mut bytes, stamp.step.into_iter());
    for tensor in sorted {
        text(&mut bytes, &tensor.name);
        text(&mut bytes, &tensor.dtype.to_string());
        numbers(&mut bytes, tensor.shape.iter().map(|&length| length as u64));
        numbers(&mut bytes, crc32(tensor).into_iter());
    }
    ties.iter().flat_map(|(other, key)| [other, key]).for_each(|name| text(&mut bytes, name));
    crc32fast::hash(&bytes)
}
