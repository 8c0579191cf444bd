//! The file in which a pack says what it holds, and how far it has come.

use super::Reading;
use super::naming::{are_same_classes, has_extension};
use super::shards::{self, Shards, files::Pair};
use crate::error::{Error, Result, ensure, error};
use crate::stored;
use serde_json::{Value, from_value, json};
use std::io::ErrorKind;
use std::path::Path;

pub(super) const NAME: &str = "steadygraph-pack.json";

#[derive(Default)]
pub(super) struct Manifest {
    pub(super) class_names: Vec<String>,
    /// The type and shape of a sample, for people to read.
    pub(super) sample: String,
    pub(super) samples_per_shard: u64,
    pub(super) shards: u64,
    /// That of the loader after the last shard, which also tells the source and its settings.
    pub(super) position: Vec<u64>,
    /// A digest of the revisions of the samples before that position.
    pub(super) revisions: u64,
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

/// What the labels of shards stand for, where they are not opened as a pack. Not every stored shard
/// of a pack has the names itself.
pub(super) fn class_names_of(
    folder: &Path,
    pairs: &[Pair],
    reading: &Reading,
) -> Result<Vec<String>> {
    let mut first: Option<(&String, Vec<String>)> = None;
    for [name, _] in pairs {
        let path = folder.join(name);
        let mut names =
            if has_extension(name, &["npy"]) { None } else { shards::class_names_in(&path)? };
        if names.is_none() && is_shard_name(name) {
            names = Manifest::read(folder)?.map(|manifest| manifest.class_names);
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

impl Manifest {
    /// Gives `None` for a folder that has none.
    pub(super) fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(NAME);
        let text = match std::fs::read(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            text => text.map_err(|cause| Error::io("read", &path, &cause))?,
        };
        let malformed = |cause| error!(Corrupt, "{} is malformed: {cause}", path.display());
        let fields: Value = serde_json::from_slice(&text).map_err(malformed)?;
        let field = |name: &str| fields[name].clone();
        let version = fields["version"].as_u64();
        stored::PACK.check(version).map_err(|cause| cause.context(path.display()))?;
        let parse = || {
            Ok(Self {
                class_names: from_value(field("class_names"))?,
                sample: from_value(field("sample"))?,
                samples_per_shard: from_value(field("samples_per_shard"))?,
                shards: from_value(field("shards"))?,
                position: from_value(field("position"))?,
                revisions: from_value(field("revisions"))?,
                is_finished: from_value(field("finished"))?,
                checksums: from_value(field("checksums"))?,
            })
        };
        parse().map(Some).map_err(malformed)
    }

    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        let fields = json!({
            "version": stored::PACK.version,
            "class_names": self.class_names,
            "sample": self.sample,
            "samples_per_shard": self.samples_per_shard,
            "shards": self.shards,
            "position": self.position,
            "revisions": self.revisions,
            "finished": self.is_finished,
            "checksums": self.checksums,
        });
        crate::files::replace(&folder.join(NAME), |file| writeln!(file, "{fields:#}"))
    }

    /// Those of a pack that can be trained on.
    pub(super) fn finished_shards(&self, folder: &Path) -> Result<Shards> {
        ensure!(
            self.is_finished,
            Incomplete,
            "the pack in {} is not finished; run the same `pack` again",
            folder.display()
        );
        self.written_shards(folder).map_err(shards::with_cure)
    }

    /// Those so far, of which there must be one.
    pub(super) fn written_shards(&self, folder: &Path) -> Result<Shards> {
        let pair = |name: String| -> Result<Pair> {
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
