//! Evidence beyond the checkpoints' own names and times. Most of it takes a look into the store, so
//! it is gathered only when the order depends on it.

use super::candidate::Candidate;
use super::{Wanted, misfit};
use crate::checkpoint::store::timeline::{HICCUP, Span, idle_times};
use crate::checkpoint::store::{self, Fingerprint};
use crate::checkpoint::{Reader, Stamp};
use std::cell::OnceCell;
use std::path::Path;

#[derive(Default)]
pub(super) struct Context<'c> {
    pub(super) folder: Option<&'c Path>,
    pub(super) wanted: Option<Wanted<'c>>,
    /// The folder has a `config.json`, so `model.*` is the model.
    pub(super) is_hugging_face: bool,
    /// The checkpoint that TensorFlow's state file names.
    pub(super) announced: Option<&'c Path>,
    /// All that lies in the folder, of any kind.
    pub(super) files: OnceCell<Vec<Fingerprint>>,
}

impl Context<'_> {
    /// Whether its header shows that it is no checkpoint, or is another model's.
    pub(super) fn is_misfit(&self, one: &Candidate) -> bool {
        misfit(&one.path, self.wanted).is_some()
    }

    /// What a copy of a publisher's file says of itself.
    pub(super) fn stamp(&self, one: &Candidate) -> Stamp {
        Reader::peek(&one.path).map(|(_, stamp)| stamp).unwrap_or_default()
    }

    /// Whether files were written without a break from the one to the other, so that the time
    /// between them was a copier's, spent on optimizer states, buffers or logs.
    pub(super) fn is_bridged(
        &self,
        from: Span,
        to: Span,
        span_of: fn(&Fingerprint) -> Span,
    ) -> bool {
        const MOST_FOLDERS: usize = 256;
        let files = self.files.get_or_init(|| {
            // Without birth times, sizes alone would explain too much.
            let folder = self.folder.filter(|folder| !store::is_remote(folder));
            let found =
                folder.and_then(|folder| store::files_below(folder, MOST_FOLDERS, &|_| true).ok());
            found.into_iter().flatten().map(|(_, file)| file).collect()
        });
        let mut between: Vec<Span> = files
            .iter()
            .map(span_of)
            .filter(|span| (from.end..=to.end).contains(&span.end))
            .collect();
        between.sort_by_key(|span| span.end);
        between.len() > 2
            && idle_times(&[&[from], &between[..]].concat()).iter().all(|idle| idle.usual <= HICCUP)
    }
}
