//! The sorted table of a `.index` file, which has the format of LevelDB's.

use crate::checkpoint::read::formats::foreign::{FROM_TENSORFLOW, TABLE_MAGIC, convertible};
use crate::checkpoint::read::formats::limits::{
    CatalogBudget, MOST_NAME_BYTES, MOST_TENSORS, check_count,
};
use crate::error::{Error, Result, ensure, error};
use prost::encoding::decode_varint;
use std::collections::BTreeMap;

const FOOTER_BYTES: usize = 48;
/// Decoded, a value takes a dozen times its room. The longest list the slices of a variable.
const MOST_VALUE_BYTES: usize = 1 << 20;

pub(super) type Table<'a> = BTreeMap<Vec<u8>, &'a [u8]>;

pub(super) fn parse<'a>(file: &'a [u8], allowance: &mut CatalogBudget) -> Result<Table<'a>> {
    let footer = file.last_chunk::<FOOTER_BYTES>().filter(|footer| footer.ends_with(&TABLE_MAGIC));
    let mut footer = &footer
        .ok_or_else(|| error!(Incomplete, "its table has no end: truncated, or being written"))?[..];
    let (_filters, index) = (handle(&mut footer)?, handle(&mut footer)?);
    let (mut table, mut end) = (Table::new(), 0);
    for_each_entry(block(file, index)?, |_, mut value| {
        let (start, length) = handle(&mut value)?;
        // Blocks follow each other, so none is read twice.
        if start < std::mem::replace(&mut end, start.saturating_add(length)) {
            return Err(malformed());
        }
        for_each_entry(block(file, (start, length))?, |key, value| {
            check_count(table.len() + 1, MOST_TENSORS, "entries")?;
            check_count(value.len(), MOST_VALUE_BYTES, "bytes in one entry")?;
            allowance.spend(size_of::<(Vec<u8>, &[u8])>() + key.len())?;
            table.insert(key.into(), value);
            Ok(())
        })
    })?;
    Ok(table)
}

/// Stored checksums are rotated and offset, so that data which holds checksums sums well.
pub(super) fn unmasked(masked: u32) -> u32 {
    masked.wrapping_sub(0xa282_ead8).rotate_right(17)
}

pub(super) fn varint(bytes: &mut &[u8]) -> Result<usize> {
    decode_varint(bytes).map(|number| number as usize).map_err(|_| malformed())
}

/// The start and length of a block.
fn handle(bytes: &mut &[u8]) -> Result<(usize, usize)> {
    Ok((varint(bytes)?, varint(bytes)?))
}

/// After a block stand the kind of its compression, and a checksum of both.
fn block(file: &[u8], (start, length): (usize, usize)) -> Result<&[u8]> {
    let parts = file.get(start..).and_then(|rest| rest.split_at_checked(length.checked_add(1)?));
    let (block, sum) = parts
        .and_then(|(block, rest)| Some((block, *rest.first_chunk()?)))
        .ok_or_else(malformed)?;
    let is_intact = crc32c::crc32c(block) == unmasked(u32::from_le_bytes(sum));
    ensure!(is_intact, Corrupt, "its table fails a checksum: the file is damaged");
    match block[length] {
        0 => Ok(&block[..length]),
        _ => Err(convertible("a TensorFlow checkpoint with a compressed index", FROM_TENSORFLOW)),
    }
}

/// Each key is given as what it adds to a part of the one before.
fn for_each_entry<'a>(
    block: &'a [u8],
    mut take: impl FnMut(&[u8], &'a [u8]) -> Result<()>,
) -> Result<()> {
    let restarts = u32::from_le_bytes(*block.last_chunk().ok_or_else(malformed)?) as usize;
    let mut rest = &block[..block.len().checked_sub(4 * (restarts + 1)).ok_or_else(malformed)?];
    let mut key = Vec::new();
    while !rest.is_empty() {
        let (shared, added, length) = (varint(&mut rest)?, varint(&mut rest)?, varint(&mut rest)?);
        let (added, value) =
            rest.split_off(..added).zip(rest.split_off(..length)).ok_or_else(malformed)?;
        if shared > key.len() {
            return Err(malformed());
        }
        check_count(shared + added.len(), MOST_NAME_BYTES, "bytes in one key")?;
        key.truncate(shared);
        key.extend(added);
        take(&key, value)?;
    }
    Ok(())
}

fn malformed() -> Error {
    error!(Corrupt, "its table is malformed")
}
