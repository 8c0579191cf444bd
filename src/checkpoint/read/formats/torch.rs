//! What `torch.save` and `torch.jit.save` write: a zip archive with a pickle, whose tensors are
//! strided views of the archive's other members.

use super::limits::CatalogBudget;
use super::pickle::{InOrder, Pickle};
use super::pickle_walk::{Storages, Walk, bytes_to_read};
use super::section::read_failure;
use super::zip::{self, Members};
use crate::checkpoint::read::checksum::Checksum;
use crate::checkpoint::read::contents::{Contents, FileRange};
use crate::checkpoint::read::header_cache::{HeaderCache, HeaderKind};
use crate::checkpoint::read::window::Files;
use crate::error::{Result, ensure, error};
use flate2::CrcReader;
use std::io::{self, BufReader};

/// `prefix` goes in front of every name. `length` is that of the outermost file.
pub(super) fn parse(
    files: &mut Files<'_>,
    members: &Members,
    prefix: &str,
    length: u64,
    cache: &mut HeaderCache,
) -> Result<Contents> {
    let found =
        members.iter().find_map(|(name, extent)| Some((name.strip_suffix("data.pkl")?, *extent)));
    let (folder, member) = found.ok_or_else(|| error!(Corrupt, "it has no `data.pkl`"))?;
    let (mut allowance, mut bytes) = (CatalogBudget::for_file(length), Vec::new());
    // A pickle that is too long for the cache is never in memory whole.
    let streamed = read_member(files, member, |input| match member.length as usize {
        long if long > cache.most_bytes() => {
            Pickle::read(&mut InOrder::new(input), &mut allowance).map(Some)
        }
        _ => input.read_to_end(&mut bytes).map(|_| None).map_err(read_failure),
    })?;
    let is_big_endian = match members.get(&format!("{folder}byteorder")) {
        Some(&order) => read_member(files, order, |input| {
            let mut word = [0; 3];
            input.read_exact(&mut word).map_err(read_failure).map(|()| word == *b"big")
        })?,
        None => false,
    };
    let storages = Storages { members, folder, pickle: member, file_length: length };
    let is_cacheable = streamed.is_none() && !is_big_endian;
    if is_cacheable && let Some(known) = recall(cache, (&bytes, prefix), storages) {
        return Ok(known);
    }

    let pickle = streamed
        .map_or_else(|| Pickle::read(&mut InOrder::new(&mut &bytes[..]), &mut allowance), Ok)?;
    let Walk { contents, storage_keys, allowance, .. } =
        Walk::run(&pickle, storages, prefix, is_big_endian, allowance)?;
    if is_cacheable {
        let Contents { format, main_branch, ref tensors, ref branches, .. } = contents;
        let kind = HeaderKind::Pickle { format, main_branch, spent: allowance.spent() };
        let texts =
            [prefix].into_iter().chain(storage_keys).chain(branches.iter().map(|text| &**text));
        cache.store(kind, [&bytes, &[]], tensors, texts);
    }
    Ok(contents)
}

/// What walking the pickle gives, if it is the cached one and this file's limits allow it. Where the
/// storages lie and what their checksums are is taken from this file.
fn recall(
    cache: &HeaderCache,
    (pickle, prefix): (&[u8], &str),
    storages: Storages<'_>,
) -> Option<Contents> {
    let Some((HeaderKind::Pickle { format, main_branch, spent }, known)) = cache.header() else {
        return None;
    };
    let mut texts = cache.further_texts();
    if known != pickle || texts.next() != Some(prefix) {
        return None;
    }
    CatalogBudget::for_file(storages.file_length).spend(spent).ok()?;
    let (mut tensors, mut room) = (cache.tensors(), storages.room());
    for tensor in &mut tensors {
        tensor.1.extent = storages.get(texts.next()?)?;
        room = room.checked_sub(bytes_to_read(tensor))?;
    }
    storages.mark_extras(&mut tensors);
    let (branches, has_distinct_names) = (texts.map(String::from).collect(), true);
    Some(Contents { tensors, has_distinct_names, branches, main_branch, ..Contents::new(format) })
}

/// A failed checksum outranks an error from `read`, since it is the cause.
fn read_member<T>(
    files: &mut Files<'_>,
    member: FileRange,
    read: impl FnOnce(&mut dyn io::Read) -> Result<T>,
) -> Result<T> {
    let mut input = BufReader::new(CrcReader::new(zip::open(files, member)?));
    let outcome = read(&mut input);
    io::copy(&mut input, &mut io::sink()).map_err(read_failure)?;
    let found = Checksum::Crc32 { seed: 0, sum: input.get_ref().crc().sum() };
    let is_intact = member.checksum.is_none_or(|wanted| wanted == found);
    ensure!(is_intact, Corrupt, "its list of tensors fails its checksum: the file is damaged");
    outcome
}
