//! A file that may be a location's newest checkpoint.

use super::names::{self, FileRole};
use super::parsed_name::{ParsedName, step_in_path};
use crate::checkpoint::store::timeline::WriteSpan;
use crate::checkpoint::{Fingerprint, FoundFile, ShardHistory, store};
use crate::error::{Error, Result, error};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

#[derive(Clone, Debug)]
pub(crate) struct Candidate {
    pub(crate) path: PathBuf,
    /// The file's path relative to the location.
    pub(super) name: Box<str>,
    pub(super) role: FileRole,
    /// What the file's name says, or that of its folder if the folder holds one save.
    pub(super) parsed: ParsedName,
    pub(crate) fingerprint: Fingerprint,
    /// A digest of the shards' fingerprints, if the file is an index.
    pub(super) shards: u64,
    /// When all the files of the checkpoint were written.
    pub(super) span: WriteSpan,
    /// For a symbolic link such as `latest`, when the link was last set.
    pub(super) linked_at: Option<SystemTime>,
    /// When a poll first saw the file in this state. It breaks ties between coarse file times.
    pub(super) seen_at: Instant,
    /// A poll has seen the file overwritten after another checkpoint had arrived.
    pub(super) is_rewritten: bool,
    /// Why the file cannot be restored, where the listing alone shows that.
    pub(super) why_unusable: Option<Error>,
}

impl Candidate {
    pub(super) fn new(
        folder: &Path,
        name: &str,
        fingerprint: Fingerprint,
        seen_at: Instant,
    ) -> Self {
        let file = names::file_name(name);
        Self {
            path: folder.join(name),
            name: name.into(),
            role: names::role(file),
            parsed: ParsedName::new(file),
            fingerprint,
            shards: 0,
            span: WriteSpan::of_writing(&fingerprint),
            linked_at: None,
            seen_at,
            is_rewritten: false,
            why_unusable: None,
        }
    }

    pub(crate) fn open<'a>(&self, history: ShardHistory<'a>) -> Result<FoundFile<'a>> {
        let blob = store::of(&self.path)?.open(&self.path)?;
        let blob =
            blob.ok_or_else(|| error!(NotFound, "{} is no longer a file", self.path.display()))?;
        // A link such as `latest` has no step in its name, but its target may.
        let step = self.parsed.step.or_else(|| step_in_path(&store::resolved(&self.path)));
        Ok(FoundFile { path: self.path.clone(), blob, step, history })
    }

    /// Why a file of this role is not taken for a checkpoint.
    pub(super) fn why_passed_over(&self) -> Option<Error> {
        let path = self.path.display();
        Some(match self.role {
            FileRole::UnsupportedFormat if self.name.ends_with(".distcp") => error!(
                Unsupported,
                "{path} is in a format that is not read; convert its folder in \
                 Python with\n  \
                 torch.distributed.checkpoint.format_utils.dcp_to_torch_save(path, 'weights.pt')"
            ),
            FileRole::UnsupportedFormat => error!(
                Unsupported,
                "{path} is in a format that is not read; `inspect` on that file says how to \
                 convert it"
            ),
            FileRole::Flax => self.beside_other_format(),
            FileRole::Shard => error!(Incomplete, "the shard {path} has no index yet"),
            FileRole::Temporary => error!(
                Incomplete,
                "{path} is passed over, since its name marks it as temporary; rename it if it is \
                 whole"
            ),
            FileRole::Unknown => error!(
                Unsupported,
                "{path} is passed over, since its name has no checkpoint's extension and others \
                 have; choose it with a pattern"
            ),
            FileRole::Companion => error!(
                Unsupported,
                "{path} is passed over, since it is named as an optimizer's state or the like; \
                 choose it with a pattern"
            ),
            FileRole::Checkpoint | FileRole::Onnx | FileRole::Other => return None,
        })
    }

    pub(super) fn beside_other_format(&self) -> Error {
        error!(
            Unsupported,
            "{} is passed over, since checkpoints of another format lie beside it; choose it with a \
             pattern",
            self.path.display()
        )
    }

    /// Shards can change while their index does not, so they count as a part of it.
    pub(super) fn set_shards(&mut self, shards: &[Fingerprint]) {
        self.shards = Fingerprint::digest(shards.iter().copied());
        let own = WriteSpan::of_writing(&self.fingerprint);
        self.span = shards.iter().map(WriteSpan::of_writing).fold(own, WriteSpan::covering);
    }

    /// A value that changes whenever the file or one of its shards does.
    pub(crate) fn state(&self) -> (Fingerprint, u64) {
        (self.fingerprint, self.shards)
    }

    pub(super) fn is_same_state(&self, other: &Self) -> bool {
        self.state() == other.state() && self.path == other.path
    }

    pub(super) fn file_name(&self) -> &str {
        names::file_name(&self.name)
    }

    /// The first component of `name`: the file itself, or the folder that it lies in.
    pub(super) fn entry(&self) -> &str {
        self.name.split('/').next().unwrap_or_default()
    }

    /// The folder that contains `entry`.
    pub(crate) fn folder(&self) -> &Path {
        self.path.ancestors().nth(self.name.split('/').count()).unwrap_or(&self.path)
    }

    /// Whether the two have the same path, or lie in the folder of the same save.
    pub(super) fn is_same_entry(&self, other: &Self) -> bool {
        self.entry() == other.entry() && self.folder() == other.folder()
    }

    pub(super) fn arrival(&self) -> WriteSpan {
        self.linked_at.map_or(WriteSpan::of_arrival(&self.fingerprint), WriteSpan::instant)
    }

    pub(super) fn sort_key(&self) -> &[u64] {
        self.parsed.sort_key()
    }

    pub(crate) fn step(&self) -> Option<u64> {
        self.parsed.step
    }

    /// The publisher's generation, if a `Publisher` named the file.
    pub(crate) fn generation(&self) -> Option<u64> {
        self.sort_key().first().copied().filter(|_| self.parsed.is_published())
    }

    pub(super) fn is_tensorflow_index(&self) -> bool {
        self.name.ends_with(".index")
    }

    /// The key that orders checkpoints by when they were written.
    pub(super) fn time(&self) -> (SystemTime, Instant) {
        (self.span.end, self.seen_at)
    }

    /// How long the checkpoint has been unchanged, by the store's clock or by ours.
    pub(super) fn unchanged_for(&self) -> Duration {
        let since = self.fingerprint.changed.max(self.span.end).elapsed().unwrap_or_default();
        since.max(self.seen_at.elapsed())
    }
}

/// Makes the shards among `files` a part of their indexes.
pub(super) fn attach_shards(files: Vec<&mut Candidate>) {
    let mut shards: HashMap<String, Vec<(Fingerprint, Instant)>> = HashMap::new();
    for shard in files.iter().filter(|file| file.role == FileRole::Shard) {
        let stem = names::stem_of_shard(&shard.name).unwrap_or_default();
        shards.entry(stem.into()).or_default().push((shard.fingerprint, shard.seen_at));
    }
    for index in files {
        let Some(stem) = names::stem_of_index(&index.name) else { continue };
        let own = shards.get(stem).map_or(&[][..], |own| own);
        index.set_shards(&Vec::from_iter(own.iter().map(|shard| shard.0)));
        index.seen_at = own.iter().map(|shard| shard.1).fold(index.seen_at, Instant::max);
    }
}
