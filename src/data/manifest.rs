//! The file in which a pack says what it holds, and how far it has come.

use super::shards::{Shards, files::Pair};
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
        self.written_shards(folder)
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
            "some shards in {} are not the ones that `pack` wrote there; copy or pack it again",
            folder.display()
        );
        Ok(shards)
    }
}
