//! A place that checkpoints come from, as it is polled again and again.

use super::candidate::Candidate;
use super::decision::decide;
use super::inventory::{Inventory, Pattern};
use super::listing::{Listing, Query};
use super::markers::{self, FINISHED, HOLD, Hold, Markers};
use super::names;
use crate::checkpoint::Fingerprint;
use crate::checkpoint::store::{self, Look};
use crate::error::{ErrorKind, Result, error};
use std::path::{Path, PathBuf};
use std::time::Instant;

/// A folder, those of its entries that match a pattern, or one checkpoint that is rewritten.
pub(crate) struct Location {
    /// The location itself, and then each folder such as `checkpoints` below the one before.
    pub(super) levels: Vec<Level>,
    most_levels: usize,
    last: Option<(Inputs, Listing)>,
}

/// One folder of a location.
pub(super) struct Level {
    pub(super) inventory: Inventory,
    pub(super) markers: Markers,
    /// What its path led to at the last poll.
    identity: Option<u64>,
    /// When the path was last found to lead elsewhere, as a link that is pointed anew does.
    replaced_at: Option<Instant>,
}

/// All that a listing depends on.
#[derive(PartialEq)]
struct Inputs {
    levels: Vec<(u64, Option<Instant>, Markers)>,
    served: Option<((Fingerprint, u64), Instant)>,
    most: usize,
}

impl Location {
    pub(crate) fn new(path: &Path) -> Self {
        let has_star = |path: &&Path| {
            path.file_name().is_some_and(|name| name.as_encoded_bytes().contains(&b'*'))
        };
        // A folder above may really have a star in its name.
        let starred =
            path.ancestors().filter(has_star).filter(|one| *one == path || !one.exists()).last();
        let pattern = starred.and_then(|starred| {
            let part = path.strip_prefix(starred).ok()?.to_str().filter(|part| !part.is_empty());
            Some(Pattern {
                entry: starred.file_name()?.to_str()?.into(),
                part: part.map(String::from),
            })
        });
        let folder = starred.filter(|_| pattern.is_some()).map_or(path, store::folder_of);
        Self { levels: vec![Level::new(folder.into(), pattern)], most_levels: 4, last: None }
    }

    /// For a folder that is about to be written to.
    #[cfg(feature = "rollout")]
    pub(super) fn own_files_only(self) -> Self {
        Self { most_levels: 1, ..self }
    }

    /// The folders in which its markers may lie, from the top.
    pub(crate) fn folders(&self) -> impl DoubleEndedIterator<Item = &Path> {
        self.levels.iter().map(|level| &*level.inventory.folder)
    }

    /// The steps that its checkpoints are named for.
    pub(crate) fn steps(&self) -> Vec<u64> {
        let all = self.levels.iter().flat_map(|level| level.inventory.checkpoints());
        all.filter_map(|one| one.place.count).collect()
    }

    /// The newest checkpoint of a step, as of the last listing.
    pub(crate) fn at_step(&self, step: u64) -> Listing {
        decide(&self.levels, Some(Hold { step, generation: None }), &Query::default())
    }

    pub(crate) fn list(&mut self, query: &Query<'_>) -> Result<Listing> {
        let path = self.levels[0].inventory.folder.clone();
        match self.levels[0].poll() {
            Ok(None) => self.poll_below()?,
            Ok(Some(file)) => return single(&path, file, query.served),
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                // A TensorFlow checkpoint goes by the prefix of its files.
                let index = PathBuf::from(format!("{}.index", path.display()));
                return match store::of(&index)?.look(&index, &|_| false) {
                    Ok(Look::File(file)) => single(&index, file, query.served),
                    _ => Err(cause),
                };
            }
            Err(cause) => return Err(cause),
        }
        let served = query
            .served
            .filter(|served| !self.levels.iter().any(|level| level.has_dropped(served)));
        let levels = self
            .levels
            .iter()
            .map(|level| (level.inventory.changes, level.replaced_at, level.markers.clone()));
        let inputs = Inputs {
            levels: levels.collect(),
            served: served.map(|served| (served.state(), served.seen_at)),
            most: query.most,
        };
        let listing = self
            .unchanged(&inputs, served)
            .unwrap_or_else(|| self.answer(&Query { served, ..*query }));
        Ok(self.last.insert((inputs, listing)).1.clone())
    }

    /// The last listing, if it still holds.
    fn unchanged(&mut self, inputs: &Inputs, served: Option<&Candidate>) -> Option<Listing> {
        let (then, mut listing) = self.last.take()?;
        let has_taken_it =
            matches!((&listing.newer[..], served), ([only], Some(served)) if served.is_same(only));
        if has_taken_it {
            listing.newer.clear();
        }
        let holds = (&then.levels, then.most) == (&inputs.levels, inputs.most)
            && (has_taken_it || then.served == inputs.served)
            && listing.expires.is_none_or(|time| Instant::now() < time);
        holds.then_some(listing)
    }

    fn poll_below(&mut self) -> Result<()> {
        for depth in 1..self.most_levels {
            let known = self.levels.get(depth).map(|level| &*level.inventory.folder);
            let container = self.levels[depth - 1].container(known);
            if container.as_deref() != known {
                self.levels.truncate(depth);
                self.levels.extend(container.map(|folder| Level::new(folder, None)));
                self.last = None;
            }
            match self.levels.get_mut(depth).map(Level::poll) {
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

    fn answer(&mut self, query: &Query<'_>) -> Listing {
        let held = self.levels.iter().filter(|_| query.obeys_hold).find_map(|level| {
            let marker = level.inventory.folder.join(HOLD);
            let unreadable =
                |cause| error!(Corrupt, "{}: {cause}; `release` removes it", marker.display());
            Some(Hold::parse(level.markers.hold.as_deref()?).map_err(unreadable))
        });
        let listing = match held.transpose() {
            Ok(hold) => decide(&self.levels, hold, query),
            Err(cause) => Listing { objection: Some(cause), ..Listing::default() },
        };
        for one in listing.newer.iter().chain(query.served) {
            self.levels.iter_mut().for_each(|level| level.inventory.watch(one));
        }
        listing
    }
}

impl Level {
    fn new(folder: PathBuf, pattern: Option<Pattern>) -> Self {
        let inventory = Inventory::new(folder, pattern);
        Self { inventory, markers: Markers::default(), identity: None, replaced_at: None }
    }

    /// Gives the fingerprint if the path is a file's.
    fn poll(&mut self) -> Result<Option<Fingerprint>> {
        if let Some(identity) = store::identity(&self.inventory.folder)
            && self.identity.replace(identity).is_some_and(|former| former != identity)
        {
            self.inventory =
                Inventory::new(self.inventory.folder.clone(), self.inventory.pattern.take());
            self.replaced_at = Some(Instant::now());
        }
        // Markers are written last, so they are read first. One that turns out to be new, or gone,
        // costs a second poll.
        for _ in 0..2 {
            let had = self.inventory.has_marker;
            self.markers = Markers::read(&self.inventory.folder, had)?;
            if let Some(file) = self.inventory.poll()? {
                return Ok(Some(file));
            }
            if self.markers.is_current(had, self.inventory.has_marker) {
                break;
            }
        }
        Ok(None)
    }

    /// What was served from a folder's predecessor has no bearing on what the folder holds now.
    fn has_dropped(&self, served: &Candidate) -> bool {
        self.replaced_at.is_some_and(|time| served.seen_at < time)
            && served.path.starts_with(&self.inventory.folder)
    }

    /// The one folder such as `checkpoints` that has weights. The `known` one stays while it is there.
    fn container(&self, known: Option<&Path>) -> Option<PathBuf> {
        let folder = &self.inventory.folder;
        let is_known = |name: &str| known.is_some_and(|known| known.ends_with(name));
        let all = self.inventory.other_folders().filter(|(name, _)| names::is_container(name));
        let mut found = all.filter(|(name, weights)| weights.is_some() || is_known(name));
        found.next().filter(|_| found.next().is_none()).map(|(name, _)| folder.join(name))
    }
}

fn single(path: &Path, file: Fingerprint, served: Option<&Candidate>) -> Result<Listing> {
    let (folder, name) =
        (store::folder_of(path), path.file_name().unwrap_or_default().to_string_lossy());
    let is_final = markers::read(&path.with_file_name(FINISHED))?.is_some();
    // The marker was read after the file was seen, and may speak of a later state of it.
    let file = match is_final.then(|| store::of(path)?.look(path, &|_| false)).transpose()? {
        Some(Look::File(file)) => file,
        _ => file,
    };
    let mut only =
        Candidate { path: path.into(), ..Candidate::new(folder, &name, file, Instant::now()) };
    if let Some(stem) = names::stem_of_index(&name) {
        let shards = store::entries(folder, &|name| names::stem_of_shard(name) == Some(stem))?;
        only.set_shards(&Vec::from_iter(shards.iter().filter_map(|shard| shard.fingerprint)));
    }
    let newer = Vec::from_iter(served.is_none_or(|served| !served.is_same(&only)).then_some(only));
    Ok(Listing { newer, is_final, ..Listing::default() })
}
