//! Pickles that are in no archive: a plain one, and what `torch.save` wrote before PyTorch 1.6.
//!
//! That is five pickles: a magic number, a version, facts about the machine, the object, and the keys
//! of its storages. Each storage follows in turn, as its number of elements and then its data.

use super::limits::CatalogBudget;
use super::pickle::Pickle;
use super::pickle_walk::{Storages, TYPES, Walk};
use super::section::Section;
use super::zip::Members;
use crate::checkpoint::read::contents::{Contents, FileRange};
use crate::checkpoint::read::window::Files;
use crate::error::{Result, ensure, error};
use std::collections::HashMap;

/// The opcode of a long number, and PyTorch's magic one. A frame may stand before it.
const MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const VERSION: usize = 1001;

pub(super) fn parse(files: &mut Files<'_>, file: usize) -> Result<Contents> {
    let file_length = files.length(file);
    let start = files.fetch(file, 0, file_length.min(32) as usize)?;
    let is_torch =
        start[if start[2] == 0x95 { start.len().min(11) } else { 2 }..].starts_with(MAGIC);
    let (input, mut allowance) =
        (&mut Section::whole(files, file), CatalogBudget::for_file(file_length));
    let mut next = || Pickle::read(input, &mut allowance);
    let (first, mut members) = (next()?, Members::new());
    let (pickle, format) = if is_torch {
        let version = next()?;
        let is_known = version.count(version.root) == Some(VERSION);
        ensure!(is_known, Unsupported, "it has an unknown version of PyTorch's old format");
        let (_machine, pickle, keys) = (next()?, next()?, next()?);
        members = storages(input, &pickle, &keys, &mut allowance)?;
        (pickle, "PyTorch before 1.6")
    } else {
        ensure!(
            !is_at_a_pickle(input)?,
            Unsupported,
            "it holds several pickles, as a file that is opened with \"ab\" does, and any of them may \
             be the weights; save one object in each file"
        );
        (first, "pickle")
    };
    let storages = Storages { members: &members, folder: "", pickle: input.extent, file_length };
    Ok(Contents { format, ..Walk::run(&pickle, storages, "", false, allowance)?.contents })
}

fn is_at_a_pickle(input: &mut Section<'_, '_>) -> Result<bool> {
    let mut start = [0; 2];
    if input.position + start.len() as u64 <= input.extent.length {
        input.fill(&mut start)?;
    }
    Ok(matches!(start, [0x80, 2..=5]))
}

/// Finds the storages, whose data is little-endian on any machine. Only `pickle` has their types.
fn storages(
    input: &mut Section<'_, '_>,
    pickle: &Pickle,
    keys: &Pickle,
    allowance: &mut CatalogBudget,
) -> Result<Members> {
    let mut classes = HashMap::new();
    for description in pickle.persistent() {
        if let &[_, class, key, ..] = description
            && let Some((key, class)) = pickle.text(key).zip(pickle.global(class))
        {
            allowance.spend(size_of::<[&str; 2]>() + key.len())?;
            classes.entry(key).or_insert(class);
        }
    }
    let mut members = Members::new();
    for &key in keys.sequence(keys.root) {
        let known = keys.text(key).and_then(|key| classes.remove_entry(key));
        let (key, class) =
            known.ok_or_else(|| error!(Corrupt, "its list of storages is malformed"))?;
        let width = width(class).ok_or_else(|| {
            error!(Unsupported, "it has a storage of the unknown class `{class}`")
        })?;
        let mut count = [0; 8];
        input.fill(&mut count)?;
        let (start, length) = (input.position, u64::from_le_bytes(count).saturating_mul(width));
        input.pass(length)?;
        members.insert(format!("data/{key}"), FileRange { start, length, ..input.extent });
    }
    Ok(members)
}

/// The bytes of an element, also of the storages that are only passed over.
fn width(class: &str) -> Option<u64> {
    match class.rsplit('.').next().filter(|name| !name.is_empty())? {
        "UntypedStorage" | "QInt8Storage" | "QUInt8Storage" => Some(1),
        "QInt32Storage" => Some(4),
        "ComplexDoubleStorage" => Some(16),
        name => Some(TYPES.iter().find(|known| known.1 == name)?.0.bitsize() as u64 / 8),
    }
}
