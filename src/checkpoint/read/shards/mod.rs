//! Shards are of one save, or they are refused.
//!
//! Nothing in them ties them together, so the evidence lies around them: in their times, in what a
//! follower has seen, and in the records of whoever fetched them.

mod records;
mod times;

use super::settle::QUIET;
use super::window::Files;
use crate::checkpoint::store::timeline::SAVE_GAP;
use crate::checkpoint::store::{self, Fingerprint};
use crate::error::{Error, Result, error};
use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::Path;
use std::time::{Duration, SystemTime};
use times::{Doubt, Evidence};

/// What a follower knows of a checkpoint's shards.
#[derive(Clone, Copy, Default)]
pub(crate) struct ShardHistory<'a> {
    /// The shards of the same index, as a follower restored them last.
    pub(crate) served: &'a [Fingerprint],
    /// When the follower started.
    pub(crate) watched_since: Option<SystemTime>,
}

struct Shard<'a> {
    /// Its path within the index's folder.
    name: &'a Path,
    file: Fingerprint,
}

/// `files` are an index and its shards. Gives how long they must have gone unchanged.
pub(super) fn check_one_save(files: &Files<'_>, history: ShardHistory<'_>) -> Result<Duration> {
    /// Bounds the search for files that a copier was busy with.
    const MOST_FOLDERS: usize = 16;
    let (folder, fingerprints) =
        (store::folder_of(files.path(0)), Vec::from_iter(files.fingerprints()));
    let shard = |file: usize| {
        let path = files.path(file);
        Shard { name: path.strip_prefix(folder).unwrap_or(path), file: fingerprints[file] }
    };
    let shards: Vec<Shard> = (1..files.count()).map(shard).collect();
    let is_local = !store::is_remote(folder);
    let mut evidence = Evidence {
        index: fingerprints[0],
        shards: &fingerprints[1..],
        history,
        others: &[],
        folder_born: None,
        has_own_folder: folder.iter().rev().take(3).any(is_named_for_one_save),
        is_local,
    };
    let at_first = if shards.len() < 2 { Ok(Duration::ZERO) } else { evidence.judge() };
    let looks_torn = matches!(at_first, Err(Doubt::Torn(_) | Doubt::PartlyChanged(..)));
    if at_first == Ok(Duration::ZERO)
        || (is_local && records::are_of_one_commit(&store::resolved(folder), &shards, looks_torn))
    {
        return Ok(Duration::ZERO);
    }

    let names: HashSet<&Path> = shards.iter().map(|shard| shard.name).collect();
    let mut others =
        store::files_below(folder, if is_local { MOST_FOLDERS } else { 1 }, &|_| true)?;
    others.retain(|(name, _)| !names.contains(Path::new(name)));
    // rsync and rclone write `.NAME.XXXXXX` and `NAME.XXXXXX.partial`, and then rename.
    let mut growing = others.iter().filter(|(_, file)| file.unchanged_for() < SAVE_GAP + QUIET);
    let is_draft = |name: &str| {
        let name = name.trim_start_matches('.');
        name.match_indices('.').any(|(at, _)| names.contains(Path::new(&name[..at])))
    };
    if let Some((draft, _)) = growing.find(|(name, _)| is_draft(name)) {
        return Err(error!(Incomplete, "its shards are being copied, as `{draft}` shows"));
    }
    let others: Vec<Fingerprint> = others.into_iter().map(|(_, file)| file).collect();
    evidence.others = &others;
    evidence.folder_born = is_local.then(|| folder.metadata().ok()?.created().ok()).flatten();
    evidence.judge().map_err(|doubt| refusal(&doubt, &shards, is_local))
}

/// Accepts `checkpoint-500`, `global_step_20` or `005000`, and not a run's `ppo_1M_steps`.
fn is_named_for_one_save(name: &OsStr) -> bool {
    let name = name.to_string_lossy().to_ascii_lowercase();
    let label = name.trim_end_matches(|c: char| !c.is_alphabetic());
    let has_number = name[label.len()..].contains(char::is_numeric);
    let is_padded_step = label.is_empty() && name.starts_with('0');
    is_padded_step
        || has_number
            && ["checkpoint", "ckpt", "step", "global_step", "epoch", "iter"].contains(&label)
}

fn refusal(doubt: &Doubt, shards: &[Shard<'_>], is_local: bool) -> Error {
    let name = |shard: usize| shards[shard].name.display();
    let cause = match *doubt {
        Doubt::PartlyChanged(changed, same) => format!(
            "`{}` has changed since the save that is served, and `{}` has not",
            name(changed),
            name(same)
        ),
        Doubt::Torn(last_new) => format!(
            "`{}` is newer than the index and `{}` is older",
            name(last_new),
            name(last_new + 1)
        ),
        Doubt::Pause(pause) => {
            let by_time = || (0..shards.len()).map(|at| (shards[at].file.written(), at));
            let [first, last] =
                [by_time().min(), by_time().max()].map(|end| name(end.map_or(0, |end| end.1)));
            format!("nothing was written for {pause:.1?} between `{first}` and `{last}`")
        }
    };
    let cure = match is_local {
        true => "`touch` all of them and the index",
        false => "upload them to a prefix such as `checkpoint-500/`, the index last",
    };
    error!(
        Incomplete,
        "its shards may be of two saves: {cause}, as when a save or a copy has not ended; if you \
         know that they are of one save, {cure}"
    )
}
