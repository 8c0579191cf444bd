//! Shards with a JSON index, as Hugging Face's libraries write them. Its `weight_map` is the
//! authority: a tensor that it does not place in a shard is not read from there.

use super::limits::{MOST_SHARDS, MOST_TENSORS, check_count, check_index_length};
use super::parse_single;
use crate::checkpoint::read::contents::Contents;
use crate::checkpoint::read::header_cache::HeaderCache;
use crate::checkpoint::read::window::Files;
use crate::error::{Result, ensure, error, quoted};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

pub(in crate::checkpoint) const FORMAT: &str = "sharded";
const MOST_VALUES: usize = 2 * MOST_TENSORS;
/// An index needs three.
const MOST_CONTAINERS: usize = 10_000;

pub(super) fn parse(files: &mut Files<'_>) -> Result<Contents> {
    let path = &files.path(0).to_owned();
    let length = files.length(0);
    check_index_length(length, "its JSON")?;
    let json = text(&files.read_vec(0, 0, length as usize)?);
    check_counts(&json)?;
    let index: Value = serde_json::from_str(&json).map_err(|cause| match cause.is_eof() {
        true => error!(Incomplete, "its JSON ends early: truncated, or being written"),
        false => error!(Corrupt, "it is malformed JSON: {cause}"),
    })?;
    let map = index["weight_map"].as_object();
    let map = map.ok_or_else(|| {
        error!(Corrupt, "it is JSON with no `weight_map`, and so no index of shards")
    })?;
    check_count(map.len(), MOST_TENSORS, "tensors")?;
    let mut shards: BTreeMap<PathBuf, BTreeSet<&str>> = BTreeMap::new();
    for (key, shard) in map {
        let shard =
            shard.as_str().ok_or_else(|| error!(Corrupt, "the shard of `{key}` is no name"))?;
        shards.entry(inside_folder(shard.trim(), "shard")?).or_default().insert(key);
        check_count(shards.len(), MOST_SHARDS, "shards")?;
    }

    let mut contents = Contents::new(FORMAT);
    for (shard, mut keys) in shards {
        let (file, shard) =
            (files.add_part(&path.with_file_name(&shard), "shard")?, shard.display());
        let found = parse_single(files, file, &mut HeaderCache::default())
            .map_err(|cause| cause.context(format_args!("its shard `{shard}`")))?;
        let placed =
            found.tensors.into_iter().filter(|(stored, _)| keys.remove(stored.name.as_str()));
        contents.tensors.extend(placed);
        found.ties.iter().for_each(|(other, _)| _ = keys.remove(other.as_str()));
        contents.ties.extend(found.ties);
        ensure!(keys.is_empty(), Corrupt, "its shard `{shard}` lacks {}", quoted(keys));
    }
    // The names that were dropped as ties stand here, among other things.
    let notes = index["metadata"].as_object().into_iter().flatten();
    contents
        .ties
        .extend(notes.filter_map(|(other, key)| Some((other.clone(), key.as_str()?.into()))));
    Ok(contents)
}

/// UTF-8, or UTF-16 behind a byte order mark as PowerShell writes it.
pub(crate) fn text(bytes: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(
            &bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>(),
        )
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into(),
    }
}

/// Spelled in one way, so that no file is parsed once for each of many spellings.
pub(super) fn inside_folder(name: &str, what: &str) -> Result<PathBuf> {
    let parts = Path::new(name).components().filter(|&part| part != Component::CurDir);
    let stays = parts.clone().all(|part| matches!(part, Component::Normal(_)));
    let path: PathBuf = parts.collect();
    let is_named = !path.as_os_str().is_empty();
    ensure!(stays && is_named, Corrupt, "its {what} `{name}` is not inside its folder");
    Ok(path)
}

/// Once parsed, a value takes up to a hundred times the room of its text.
fn check_counts(json: &str) -> Result<()> {
    let (mut values, mut containers, mut is_text) = (1, 0, false);
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match (byte, is_text) {
            (b'"', _) => is_text = !is_text,
            (b'\\', true) => _ = bytes.next(),
            (b',', false) => values += 1,
            (b'{' | b'[', false) => containers += 1,
            _ => {}
        }
    }
    check_count(values, MOST_VALUES, "values in its JSON")?;
    check_count(containers, MOST_CONTAINERS, "objects and lists in its JSON")
}
