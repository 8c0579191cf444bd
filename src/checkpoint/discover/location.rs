//! A path that checkpoints come from, which is polled again and again.

use super::candidate::Candidate;
use super::decision::decide;
use super::fallback::{self, Choice};
use super::inventory::EntryPattern;
use super::level::FolderLevel;
use super::listing::{Listing, Query};
use super::markers::{self, FINISHED, HOLD, Hold, Markers};
use super::names;
use crate::checkpoint::Fingerprint;
use crate::checkpoint::store::{self, PathContents};
use crate::error::{ErrorKind, Result, error};
use std::path::{Path, PathBuf};
use std::time::Instant;

/// A folder, those of its entries that match a pattern, or one checkpoint that is rewritten.
pub(crate) struct Location {
    /// The location's own folder, and then a chain of subfolders such as `checkpoints`.
    pub(super) levels: Vec<FolderLevel>,
    max_levels: usize,
    cached: Option<(CacheKey, Listing)>,
}

/// All that a listing depends on.
#[derive(PartialEq)]
struct CacheKey {
    levels: Vec<(u64, Option<Instant>, Markers)>,
    served: Option<((Fingerprint, u64), Instant)>,
    limit: usize,
}

impl Location {
    pub(crate) fn new(path: &Path) -> Self {
        let has_star = |path: &&Path| {
            path.file_name().is_some_and(|name| name.as_encoded_bytes().contains(&b'*'))
        };
        // A folder above may really have a star in its name.
        let starred =
            path.ancestors().filter(has_star).filter(|at| *at == path || !at.exists()).last();
        let pattern = starred.and_then(|starred| {
            let part = path.strip_prefix(starred).ok()?.to_str().filter(|part| !part.is_empty());
            Some(EntryPattern {
                entry: starred.file_name()?.to_str()?.into(),
                part: part.map(String::from),
            })
        });
        let folder = starred.filter(|_| pattern.is_some()).map_or(path, store::folder_of);
        Self { levels: vec![FolderLevel::new(folder.into(), pattern)], max_levels: 4, cached: None }
    }

    /// Ignores subfolders such as `checkpoints`, for a trainer that is about to write here.
    pub(super) fn own_files_only(self) -> Self {
        Self { max_levels: 1, ..self }
    }

    /// The folders in which markers may lie, outermost first.
    pub(crate) fn folders(&self) -> impl DoubleEndedIterator<Item = &Path> {
        self.levels.iter().map(|level| &*level.inventory.folder)
    }

    /// The steps in the names of the checkpoints, as of the last listing.
    pub(crate) fn steps(&self) -> Vec<u64> {
        let all = self.levels.iter().flat_map(|level| level.inventory.checkpoints());
        let mut all = Vec::from_iter(all);
        if let Choice::Fallbacks(files) = fallback::choose(&self.levels, &all, &Query::default()) {
            all = files;
        }
        all.iter().filter_map(|file| file.parsed.hold_step).collect()
    }

    /// The newest checkpoint of a step, as of the last listing.
    pub(crate) fn at_step(&self, step: u64) -> Listing {
        decide(&self.levels, Some(Hold { step, generation: None }), &Query::default())
    }

    pub(crate) fn list(&mut self, query: &Query<'_>) -> Result<Listing> {
        let path = self.levels[0].inventory.folder.clone();
        match self.levels[0].poll() {
            Ok(None) => self.poll_subfolders()?,
            Ok(Some(file)) => return list_single_file(&path, file, query.served),
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                // A TensorFlow checkpoint may be named by the prefix of its files.
                let index = PathBuf::from(format!("{}.index", path.display()));
                return match store::of(&index)?.list(&index, &|_| false) {
                    Ok(PathContents::File(file)) => list_single_file(&index, file, query.served),
                    _ => Err(cause),
                };
            }
            Err(cause) => return Err(cause),
        }
        let served = query
            .served
            .filter(|served| !self.levels.iter().any(|level| level.has_replaced(served)));
        let levels = self
            .levels
            .iter()
            .map(|level| (level.inventory.changes, level.replaced_at, level.markers.clone()));
        let key = CacheKey {
            levels: levels.collect(),
            served: served.map(|served| (served.state(), served.seen_at)),
            limit: query.limit,
        };
        let listing = self
            .cached_listing(&key, served)
            .unwrap_or_else(|| self.decide(&Query { served, ..*query }));
        Ok(self.cached.insert((key, listing)).1.clone())
    }

    /// The last listing, if it still holds.
    fn cached_listing(&mut self, key: &CacheKey, served: Option<&Candidate>) -> Option<Listing> {
        let (then, mut listing) = self.cached.take()?;
        let is_now_served = listing.newer.len() == 1
            && served.is_some_and(|it| it.is_same_state(&listing.newer[0]));
        if is_now_served {
            listing.newer.clear();
        }
        let is_valid = (&then.levels, then.limit) == (&key.levels, key.limit)
            && (is_now_served || then.served == key.served)
            && listing.expires_at.is_none_or(|time| Instant::now() < time);
        is_valid.then_some(listing)
    }

    fn poll_subfolders(&mut self) -> Result<()> {
        for depth in 1..self.max_levels {
            let known = self.levels.get(depth).map(|level| &*level.inventory.folder);
            let container = self.levels[depth - 1].container(known);
            if container.as_deref() != known {
                self.levels.truncate(depth);
                self.levels.extend(container.map(|folder| FolderLevel::new(folder, None)));
                self.cached = None;
            }
            match self.levels.get_mut(depth).map(FolderLevel::poll) {
                Some(Ok(None)) => {}
                Some(Err(cause)) if cause.kind() != ErrorKind::NotFound => return Err(cause),
                _ => {
                    self.levels.truncate(depth);
                    break;
                }
            }
        }
        Ok(())
    }

    fn decide(&mut self, query: &Query<'_>) -> Listing {
        let held = self.levels.iter().filter(|_| query.obeys_hold).find_map(|level| {
            let marker = level.inventory.folder.join(HOLD);
            let unreadable =
                |cause| error!(Corrupt, "{}: {cause}; `release` removes it", marker.display());
            Some(Hold::parse(level.markers.hold.as_deref()?).map_err(unreadable))
        });
        let listing = match held.transpose() {
            Ok(hold) => decide(&self.levels, hold, query),
            Err(cause) => Listing { refusal: Some(cause), ..Listing::default() },
        };
        for file in listing.newer.iter().chain(query.served) {
            self.levels.iter_mut().for_each(|level| level.inventory.watch(file));
        }
        listing
    }
}

/// The listing of a location that is one file, which its trainer overwrites.
fn list_single_file(path: &Path, file: Fingerprint, served: Option<&Candidate>) -> Result<Listing> {
    let (folder, name) =
        (store::folder_of(path), path.file_name().unwrap_or_default().to_string_lossy());
    let is_finished = markers::read(&path.with_file_name(FINISHED))?.is_some();
    // The marker was read after the file was seen, and may be about a later state of the file.
    let file = match is_finished.then(|| store::of(path)?.list(path, &|_| false)).transpose()? {
        Some(PathContents::File(file)) => file,
        _ => file,
    };
    let mut only =
        Candidate { path: path.into(), ..Candidate::new(folder, &name, file, Instant::now()) };
    if let Some(stem) = names::stem_of_index(&name) {
        let shards = store::entries(folder, &|name| names::stem_of_shard(name) == Some(stem))?;
        only.set_shards(&Vec::from_iter(shards.iter().filter_map(|shard| shard.fingerprint)));
    }
    let newer =
        Vec::from_iter(served.is_none_or(|served| !served.is_same_state(&only)).then_some(only));
    Ok(Listing { newer, is_finished, ..Listing::default() })
}
