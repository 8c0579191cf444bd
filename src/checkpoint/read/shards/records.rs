//! The records in which Git and the Hub's client say that files are of one commit.
//!
//! Both fetch shards in parallel and in any order, so the times alone would look torn.

use super::Shard;
use crate::checkpoint::store::timeline::{BACK_TO_BACK, since};
use crate::checkpoint::store::{self, Fingerprint};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

/// `folder` has no links in it. Shards that look torn must be committed, and not just staged.
pub(super) fn are_of_one_commit(folder: &Path, shards: &[Shard<'_>], looks_torn: bool) -> bool {
    // A checkpoint may lie a few folders down in its repository.
    folder.ancestors().take(4).any(|root| {
        let inner = folder.strip_prefix(root).unwrap_or(folder);
        is_hub_snapshot(root, folder, shards)
            || is_hub_download(&root.join(".cache/huggingface/download").join(inner), shards)
            || is_git_checkout(root, shards, looks_torn)
    })
}

/// The cache has `snapshots/COMMIT`, whose files are links to their blobs.
fn is_hub_snapshot(root: &Path, folder: &Path, shards: &[Shard<'_>]) -> bool {
    let commit = root.file_name().unwrap_or_default().as_encoded_bytes();
    root.parent().is_some_and(|parent| parent.ends_with("snapshots"))
        && commit.len() == 40
        && commit.iter().all(u8::is_ascii_hexdigit)
        && shards.iter().all(|shard| folder.join(shard.name).is_symlink())
}

/// With `local_dir`, each file has a record of three lines: the commit, a tag and the time.
fn is_hub_download(records: &Path, shards: &[Shard<'_>]) -> bool {
    let commit_of = |shard: &Shard<'_>| {
        let path = records.join(format!("{}.metadata", shard.name.display()));
        let text = String::from_utf8(store::read_start(&path, 1024).ok()??).ok()?;
        let [commit, _, time] = Vec::from_iter(text.lines())[..] else { return None };
        let recorded =
            UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(time.parse().ok()?).ok()?)?;
        // The record follows its file, so a file that is newer has been replaced since.
        (since(recorded, shard.file.written()) < BACK_TO_BACK).then(|| commit.to_owned())
    };
    let first = shards.first().and_then(commit_of);
    first.is_some() && shards.iter().all(|shard| commit_of(shard) == first)
}

/// Git's index has the time and the size of each file as Git wrote or last compared it.
fn is_git_checkout(root: &Path, shards: &[Shard<'_>], needs_commit: bool) -> bool {
    /// In every version an entry has ten big-endian numbers, which these bytes run through from
    /// the time of modification to the size.
    const FROM_TIME_TO_SIZE: usize = 32;
    let Ok(Some(index)) = store::read_start(&root.join(".git/index"), 16 << 20) else {
        return false;
    };
    let is_listed = |file: &Fingerprint| {
        let time = since(UNIX_EPOCH, file.modified);
        let [seconds, nanoseconds, size] =
            [time.as_secs() as u32, time.subsec_nanos(), file.length as u32].map(u32::to_be_bytes);
        // Git writes a size of zero for a file that is as new as the index.
        index.windows(FROM_TIME_TO_SIZE).any(|entry| {
            entry[..4] == seconds
                && entry[4..8] == nanoseconds
                && [size, [0; 4]].iter().any(|size| entry.ends_with(size))
        })
    };
    // The extension `TREE` starts with the root's count of entries, which staging sets to -1.
    let is_committed = || {
        index
            .windows(10)
            .any(|part| part.starts_with(b"TREE") && part[8] == 0 && part[9].is_ascii_digit())
    };
    shards.iter().all(|shard| is_listed(&shard.file)) && (!needs_commit || is_committed())
}
