//! Evidence beyond the checkpoints' own names and times: their headers, and the folder's other
//! files. Most of it costs a read of the store, so it is gathered only when the order needs it.

use super::candidate::Candidate;
use crate::checkpoint::adapter::is_adapter;
use crate::checkpoint::read::formats::{SIGNATURE, Signature, signature};
use crate::checkpoint::store::timeline::{COPY_GAP, WriteSpan, idle_times};
use crate::checkpoint::store::{self, Fingerprint};
use crate::checkpoint::{Binding, Reader, Variables};
use crate::error::{Error, ErrorKind, error};
use std::cell::OnceCell;
use std::path::Path;

/// The variables that a checkpoint has to feed, and the rules for matching its names to them.
pub(crate) type ModelVariables<'a> = (&'a Variables, &'a Binding);

#[derive(Default)]
pub(super) struct FolderFacts<'c> {
    pub(super) folder: Option<&'c Path>,
    pub(super) wanted: Option<ModelVariables<'c>>,
    /// The folder has a `config.json`, so `model.*` is the model.
    pub(super) is_hugging_face: bool,
    /// The checkpoint that TensorFlow's state file names.
    pub(super) announced: Option<&'c Path>,
    /// Every file in and below the folder, listed on first use.
    pub(super) files: OnceCell<Vec<Fingerprint>>,
}

impl FolderFacts<'_> {
    /// Whether the file's header shows that it is no checkpoint, or is another model's.
    pub(super) fn is_incompatible(&self, file: &Candidate) -> bool {
        incompatibility(&file.path, self.wanted).is_some()
    }

    /// Whether other files were written without a break between `from` and `to`. The gap is then no
    /// trainer's pause, but time that a copier spent on optimizer states, buffers or logs.
    pub(super) fn is_gap_filled(
        &self,
        from: WriteSpan,
        to: WriteSpan,
        span_of: fn(&Fingerprint) -> WriteSpan,
    ) -> bool {
        const MAX_FOLDERS: usize = 256;
        let files = self.files.get_or_init(|| {
            // An object store has no birth times, and sizes alone would explain away too many gaps.
            let folder = self.folder.filter(|folder| !store::is_remote(folder));
            let found =
                folder.and_then(|folder| store::files_below(folder, MAX_FOLDERS, &|_| true).ok());
            found.into_iter().flatten().map(|(_, file)| file).collect()
        });
        let is_between = |span: &WriteSpan| (from.end..=to.end).contains(&span.end);
        let mut between = Vec::from_iter(files.iter().map(span_of).filter(is_between));
        between.sort_by_key(|span| span.end);
        between.insert(0, from);
        between.len() > 3 && idle_times(&between).iter().all(|idle| idle.usual <= COPY_GAP)
    }
}

/// Why a file can never be restored, if its header shows that: its format is not supported, or its
/// names or shapes are not the model's.
pub(crate) fn incompatibility(path: &Path, wanted: Option<ModelVariables<'_>>) -> Option<Error> {
    match (Reader::peek(path), wanted) {
        (Ok(_), Some((variables, _))) if is_adapter(path, variables) => None,
        (Ok((catalog, _)), Some((variables, binding))) => {
            binding.bind(variables, catalog).err().map(|cause| cause.context(path.display()))
        }
        (Ok(_), None) => None,
        (Err(cause), _) if cause.kind() == ErrorKind::Unsupported => Some(cause),
        // A pickle that cannot be read, or not yet, is likelier a replay buffer than weights.
        (Err(cause), _) => {
            (signature_of(path) == Signature::AnyData).then(|| error!(Unsupported, "{cause}"))
        }
    }
}

/// How a file starts. An unreadable file is no checkpoint.
pub(super) fn signature_of(path: &Path) -> Signature {
    let start = store::read_start(path, SIGNATURE).ok().flatten();
    start.map_or(Signature::Other, |start| signature(&start))
}
