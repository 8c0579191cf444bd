//! Finding the files of shards, and pairing samples with labels.

use crate::data::naming::{LABELS, SAMPLES, entries, has_extension, pairing_keys};
use crate::error::{Result, ensure, error};
use std::collections::{HashMap, HashSet};
use std::path::Path;

pub(in crate::data) const EXTENSIONS: [&str; 2] = ["npy", "safetensors"];

/// The names of the files with `x` and with `y`, which may be one.
pub(in crate::data) type FilePair = [String; 2];

/// All shards in a folder, sorted by name.
pub(in crate::data) fn in_folder(folder: &Path) -> Result<Vec<FilePair>> {
    let names = names(folder)?;
    let pairs = pair(&names);
    // A shard that lacks its other half is lost data, while `mean.npy` is just a stray file.
    let pattern = |name: &str| name.replace(|c: char| c.is_ascii_digit(), "");
    let paired: HashSet<&String> = pairs.iter().flatten().collect();
    let patterns: HashSet<String> = paired.iter().map(|name| pattern(name)).collect();
    let is_lone = |name: &&String| {
        !paired.contains(name) && (paired.is_empty() || patterns.contains(&pattern(name)))
    };
    if let Some(lone) = names.iter().find(is_lone) {
        return Err(unpaired(&folder.join(lone)));
    }
    ensure!(!pairs.is_empty(), NotFound, "{} has no shards", folder.display());
    Ok(pairs)
}

/// The shard that this file is, or is half of.
pub(in crate::data) fn of_file(folder: &Path, name: &str) -> Result<FilePair> {
    if !has_extension(name, &["npy"]) {
        return Ok([name.into(), name.into()]);
    }
    let found = pair(&names(folder)?).into_iter().find(|pair| pair.iter().any(|half| half == name));
    found.ok_or_else(|| unpaired(&folder.join(name)))
}

fn unpaired(path: &Path) -> crate::error::Error {
    error!(
        NotFound,
        "{} lacks its other half: samples and labels are paired by names that differ in just `x` and `y`, such as x_0.npy and y_0.npy",
        path.display()
    )
}

fn names(folder: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in entries(folder)? {
        let name = entry?.file_name();
        if has_extension(&name, &EXTENSIONS) {
            let unreadable = |name| error!(Unsupported, "the name {name:?} is not UTF-8");
            names.push(name.into_string().map_err(unreadable)?);
        }
    }
    names.sort_unstable();
    Ok(names)
}

fn pair(names: &[String]) -> Vec<FilePair> {
    let keyed =
        names.iter().flat_map(|name| pairing_keys(name, &LABELS).map(move |key| (key, name)));
    let labels: HashMap<String, &String> = keyed.collect();
    let with_labels = |name: &String| {
        let other = match has_extension(name, &["npy"]) {
            true => *pairing_keys(name, &SAMPLES).find_map(|key| labels.get(&key))?,
            false => name,
        };
        Some([name.clone(), other.clone()])
    };
    names.iter().filter_map(with_labels).collect()
}
