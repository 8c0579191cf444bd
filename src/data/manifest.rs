//! The file in which a pack says what it holds, and how far it has come.

use super::Reading;
use super::naming::{are_same_classes, has_extension};
use super::shards::{self, Shards, files::FilePair};
use crate::error::{Error, Result, ensure};
use crate::stored;
use serde::{Deserialize, Serialize};
use std::io::ErrorKind;
use std::path::Path;

pub(super) const NAME: &str = "steadygraph-pack.json";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct PackManifest {
    pub(super) class_names: Vec<String>,
    /// The type and shape of a sample, for people to read.
    pub(super) sample: String,
    pub(super) samples_per_shard: u64,
    pub(super) shards: u64,
    /// The loader's position after the last shard. It also identifies the source and its settings.
    pub(super) position: Vec<u64>,
    /// A digest of the revisions of the samples before that position.
    pub(super) revisions: u64,
    #[serde(rename = "finished")]
    pub(super) is_finished: bool,
    /// A digest of the shards' checksums, once it is finished. Not every stored pack has one.
    pub(super) checksums: Option<u64>,
}

pub(super) fn shard_name(index: u64) -> String {
    format!("shard-{index:06}.safetensors")
}

fn is_shard_name(name: &str) -> bool {
    let number = name.trim_matches(|c: char| !c.is_ascii_digit());
    number.parse().is_ok_and(|index| shard_name(index) == name)
}

/// The names of the classes of shards that are opened on their own, and not as a pack. Shards that
/// an earlier release packed do not hold the names themselves.
pub(super) fn class_names_of(
    folder: &Path,
    pairs: &[FilePair],
    reading: &Reading,
) -> Result<Vec<String>> {
    let mut first: Option<(&String, Vec<String>)> = None;
    for [name, _] in pairs {
        let path = folder.join(name);
        let mut names =
            if has_extension(name, &["npy"]) { None } else { shards::class_names_in(&path)? };
        if names.is_none() && is_shard_name(name) {
            names = PackManifest::read(folder)?.map(|manifest| manifest.class_names);
            ensure!(
                names.is_some() || reading.class_names.is_empty() || !shards::has_checksums(&path)?,
                InvalidInput,
                "{} is named like a shard of a pack, and nothing says which classes its labels are; \
                 put the pack's {NAME} beside it, or rename it if they are numbered as in training",
                path.display()
            );
        }
        let names = names.unwrap_or_default();
        let (other, theirs) = first.get_or_insert_with(|| (name, names.clone()));
        ensure!(
            names == *theirs || are_same_classes(&names, theirs),
            Mismatch,
            "{} has other classes than {other}, so their labels do not agree; pack their pictures together",
            path.display()
        );
    }
    Ok(first.map(|first| first.1).unwrap_or_default())
}

impl PackManifest {
    pub(super) fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(NAME);
        let text = match std::fs::read(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            text => text.map_err(|cause| Error::io("read", &path, &cause))?,
        };
        stored::PACK.parse_json(&text).map(Some).map_err(|cause| cause.context(path.display()))
    }

    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        let json = stored::PACK.to_json(self);
        crate::files::replace(&folder.join(NAME), |file| writeln!(file, "{json:#}"))
    }

    /// Opens the shards to train on, which is refused until the pack is finished.
    pub(super) fn finished_shards(&self, folder: &Path) -> Result<Shards> {
        ensure!(
            self.is_finished,
            Incomplete,
            "the pack in {} is not finished; run the same `pack` again",
            folder.display()
        );
        self.written_shards(folder).map_err(shards::with_cure)
    }

    /// Opens the shards that have been written so far. There must be at least one.
    pub(super) fn written_shards(&self, folder: &Path) -> Result<Shards> {
        let pair = |name: String| -> Result<FilePair> {
            let is_there = folder.join(&name).is_file();
            ensure!(is_there, NotFound, "the pack in {} has lost {name}", folder.display());
            Ok([name.clone(), name])
        };
        let pairs = (0..self.shards).map(shard_name).map(pair).collect::<Result<Vec<_>>>()?;
        let shards = Shards::open(folder, &pairs)?;
        ensure!(
            self.checksums.is_none_or(|own| own == shards.digest_of_checksums()),
            Corrupt,
            "some shards in {} are not the ones that `pack` wrote there",
            folder.display()
        );
        Ok(shards)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_manifest_is_written_again_as_it_was() -> Result<()> {
        let (golden, copy) = (Path::new("tests/golden/1/pack"), tempfile::tempdir().unwrap());
        PackManifest::read(golden)?.unwrap().write(copy.path())?;
        let text = |folder: &Path| std::fs::read_to_string(folder.join(NAME)).unwrap();
        // That pack is older than the key `checksums`.
        assert_eq!(text(copy.path()), text(golden).replacen('{', "{\n  \"checksums\": null,", 1));
        Ok(())
    }
}
