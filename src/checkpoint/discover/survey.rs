//! Which of a folder's entries are checkpoints.

use super::candidate::Candidate;
use super::markers;
use super::names::{self, Place, Role};
use crate::checkpoint::Fingerprint;
use crate::checkpoint::read::formats::{SIGNATURE, looks_like_checkpoint};
use crate::checkpoint::store::{self, Entry, Look};
use crate::error::{Error, ErrorKind, Result, ensure, error, quoted};
use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::Path;

/// Bounds the time of one look at a folder full of other things.
const MOST_OPENED: usize = 64;
const MOST_SUBFOLDERS: usize = 4;

/// Remembers what the first bytes said of files whose names say nothing.
#[derive(Default)]
pub(super) struct Survey(HashMap<String, (Fingerprint, bool)>);

impl Survey {
    /// Also says why there is none, if the folder has what looks like one.
    pub(super) fn candidates(
        &mut self,
        folder: &Path,
        entries: &[Entry],
    ) -> Result<(Vec<Candidate>, Option<Error>)> {
        let with_role = |role| files(entries).filter(move |(name, _)| names::role(name) == role);
        let mut chosen: Vec<_> = with_role(Role::Checkpoint).collect();
        if chosen.is_empty() {
            chosen = self.by_content(folder, with_role(Role::Unknown).collect())?;
        }
        let mut found = candidates_of(folder, entries, chosen);
        if !found.iter().any(Candidate::is_published) {
            found.extend(in_subfolders(folder, entries)?);
        }
        let unreadable = with_role(Role::Unreadable).next().filter(|_| found.is_empty());
        let complaint = unreadable.map(|(name, _)| {
            let cure = match name.ends_with(".distcp") {
                true => "convert it in Python with\n  torch.distributed.checkpoint.format_utils.dcp_to_torch_save(path, 'weights.pt')",
                false => "`inspect` on that file says how to convert it",
            };
            error!(Unsupported, "{} holds `{name}` and no checkpoint that can be read; {cure}", folder.display())
        });
        let unindexed = with_role(Role::Shard).next().filter(|_| found.is_empty());
        let unindexed = unindexed.map(|(name, _)| {
            error!(Incomplete, "{} holds the shard `{name}` and no index yet", folder.display())
        });
        Ok((found, complaint.or(unindexed)))
    }

    fn by_content<'a>(
        &mut self,
        folder: &Path,
        mut files: Vec<(&'a str, Fingerprint)>,
    ) -> Result<Vec<(&'a str, Fingerprint)>> {
        files.sort_by_key(|(_, fingerprint)| Reverse(fingerprint.modified));
        files.truncate(MOST_OPENED);
        let (known, mut chosen) = (std::mem::take(&mut self.0), Vec::new());
        for (name, fingerprint) in files {
            let is_one = match known.get(name) {
                Some(&(then, is_one)) if then == fingerprint => is_one,
                _ => {
                    let start = markers::read_start(&folder.join(name), SIGNATURE);
                    // One that may not be read is no reason to pass over the others.
                    let Ok(start) = start else { continue };
                    start.is_some_and(|start| looks_like_checkpoint(&start))
                }
            };
            self.0.insert(name.into(), (fingerprint, is_one));
            chosen.extend(is_one.then_some((name, fingerprint)));
        }
        Ok(chosen)
    }
}

/// The files whose names the user has chosen, whatever they look like.
pub(super) fn matching(
    folder: &Path,
    entries: &[Entry],
    is_chosen: impl Fn(&str) -> bool,
) -> Vec<Candidate> {
    let is_wanted = |name: &str| {
        is_chosen(name) && !names::is_temporary(name) && names::role(name) != Role::Shard
    };
    candidates_of(folder, entries, files(entries).filter(|(name, _)| is_wanted(name)).collect())
}

fn candidates_of(
    folder: &Path,
    entries: &[Entry],
    chosen: Vec<(&str, Fingerprint)>,
) -> Vec<Candidate> {
    let shards = shards_by_stem(entries);
    let candidate = |(name, fingerprint): (&str, _)| {
        Candidate::new(folder.join(name), (fingerprint, digest(&shards, name)), Place::of(name))
    };
    chosen.into_iter().map(candidate).collect()
}

/// Hugging Face's trainer, Accelerate and Ray make a folder for each checkpoint. Only the highest
/// few are looked into.
pub(super) fn highest_subfolders(entries: &[Entry]) -> Vec<(Place, &str)> {
    let folders = entries
        .iter()
        .filter(|entry| entry.fingerprint.is_none() && names::is_checkpoint_folder(&entry.name));
    let mut folders: Vec<_> =
        folders.map(|entry| (Place::of(&entry.name), entry.name.as_str())).collect();
    folders.sort_by(|a, b| b.0.rank.cmp(&a.0.rank));
    folders.truncate(MOST_SUBFOLDERS);
    folders
}

fn in_subfolders(folder: &Path, entries: &[Entry]) -> Result<Vec<Candidate>> {
    let mut found = Vec::new();
    for (place, name) in highest_subfolders(entries) {
        let folder = folder.join(name);
        let entries = entries_of(&folder)?;
        let mut weights: Vec<_> =
            files(&entries).filter(|(name, _)| names::role(name) == Role::Checkpoint).collect();
        let usual = ["model.", "pytorch_model."].iter().find_map(|stem| {
            weights
                .iter()
                .copied()
                .filter(|(name, _)| name.starts_with(stem))
                .max_by_key(|weights| weights.0)
        });
        weights = usual.map_or(weights, |usual| vec![usual]);
        ensure!(
            weights.len() < 2,
            Mismatch,
            "{} holds {}, and nothing says which has the model's weights; name one",
            folder.display(),
            quoted(weights.iter().map(|weights| weights.0))
        );
        found.extend(weights.into_iter().map(|(name, fingerprint)| {
            let shards = digest(&shards_by_stem(&entries), name);
            Candidate::new(folder.join(name), (fingerprint, shards), place.clone())
        }));
    }
    Ok(found)
}

/// What changes with any shard of this index, which need not be rewritten with them.
pub(super) fn shards_of(index: &Path) -> Result<u64> {
    match index
        .file_name()
        .and_then(|name| name.to_str())
        .filter(|name| names::stem_of_index(name).is_some())
    {
        Some(name) => Ok(digest(&shards_by_stem(&entries_of(store::folder_of(index))?), name)),
        None => Ok(0),
    }
}

/// None, if it has been removed.
fn entries_of(folder: &Path) -> Result<Vec<Entry>> {
    match store::of(folder)?.look(folder, &|name| names::role(name) != Role::Other) {
        Ok(Look::Folder(entries)) => Ok(entries),
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(cause),
        _ => Ok(Vec::new()),
    }
}

fn files(entries: &[Entry]) -> impl Iterator<Item = (&str, Fingerprint)> {
    entries.iter().filter_map(|entry| Some((entry.name.as_str(), entry.fingerprint?)))
}

fn shards_by_stem(entries: &[Entry]) -> HashMap<&str, Vec<Fingerprint>> {
    let mut shards: HashMap<_, Vec<_>> = HashMap::new();
    for (name, fingerprint) in files(entries) {
        names::stem_of_shard(name)
            .into_iter()
            .for_each(|stem| shards.entry(stem).or_default().push(fingerprint));
    }
    shards
}

fn digest(shards: &HashMap<&str, Vec<Fingerprint>>, index: &str) -> u64 {
    let shards = names::stem_of_index(index).and_then(|stem| shards.get(stem));
    Fingerprint::digest(shards.into_iter().flatten().copied())
}
