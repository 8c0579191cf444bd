//! The file in which a pack says what it holds, and how far it has come.

use super::shards::files::Pair;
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
        });
        crate::files::replace(&folder.join(NAME), |file| writeln!(file, "{fields:#}"))
    }

    /// Those of a pack that can be trained on.
    pub(super) fn shards(&self, folder: &Path) -> Result<Vec<Pair>> {
        ensure!(
            self.is_finished,
            Incomplete,
            "the pack in {} is not finished; run the same `pack` again",
            folder.display()
        );
        self.written(folder).map(|name| name.map(|name| [name.clone(), name])).collect()
    }

    /// The names of the shards so far, each checked to be there.
    pub(super) fn written(&self, folder: &Path) -> impl Iterator<Item = Result<String>> {
        (0..self.shards).map(shard_name).map(|name| {
            let is_there = folder.join(&name).is_file();
            ensure!(is_there, NotFound, "the pack in {} has lost {name}", folder.display());
            Ok(name)
        })
    }
}
