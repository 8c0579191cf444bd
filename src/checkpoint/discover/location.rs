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
    pub(super) inventory: Inventory,
    /// Where the path led when it was first listed so, and when that was.
    target: Option<(PathBuf, Instant)>,
    /// How many folders such as `checkpoints` it may still go down into.
    descents: usize,
    below: Option<Box<Location>>,
    last: Option<(Question, Listing)>,
}

enum Polled {
    Folder(Markers),
    File(Fingerprint),
}

/// All that a listing depends on.
#[derive(PartialEq)]
struct Question {
    changes: u64,
    markers: Markers,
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
        Self {
            inventory: Inventory::new(folder.into(), pattern),
            target: None,
            descents: 3,
            below: None,
            last: None,
        }
    }

    /// For a folder that is about to be written to.
    #[cfg(feature = "rollout")]
    pub(super) fn own_files_only(self) -> Self {
        Self { descents: 0, ..self }
    }

    /// Where its markers lie.
    pub(crate) fn folder(&self) -> &Path {
        self.below.as_ref().map_or(&self.inventory.folder, |below| below.folder())
    }

    /// The steps that its checkpoints are named for.
    pub(crate) fn steps(&self) -> Vec<u64> {
        match &self.below {
            Some(below) => below.steps(),
            None => self.inventory.checkpoints().iter().filter_map(|one| one.step()).collect(),
        }
    }

    /// The newest checkpoint of a step, as of the last listing.
    pub(crate) fn at_step(&self, step: u64) -> Listing {
        let hold = Some(Hold { step, generation: None });
        match &self.below {
            Some(below) => below.at_step(step),
            None => decide(&self.inventory, &Markers::default(), hold, &Query::default()),
        }
    }

    pub(crate) fn list(&mut self, query: &Query<'_>) -> Result<Listing> {
        let (path, since) = (self.inventory.folder.clone(), self.follow_links());
        // What was served from a link's former target has no bearing on its new one.
        let query =
            &Query { served: query.served.filter(|served| served.seen_at >= since), ..*query };
        let markers = match self.poll() {
            Ok(Polled::Folder(markers)) => markers,
            Ok(Polled::File(file)) => return single(&path, file, query.served),
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                // A TensorFlow checkpoint goes by the prefix of its files.
                let index = PathBuf::from(format!("{}.index", path.display()));
                return match store::of(&index)?.look(&index, &|_| false) {
                    Ok(Look::File(file)) => single(&index, file, query.served),
                    _ => Err(cause),
                };
            }
            Err(cause) => return Err(cause),
        };

        let served = query.served.map(|served| (served.state(), served.seen_at));
        let question =
            Question { changes: self.inventory.changes, markers, served, most: query.most };
        let is_valid = |(asked, listing): &&(Question, Listing)| {
            *asked == question && listing.expires.is_none_or(|time| Instant::now() < time)
        };
        // A follower has restored the one checkpoint that it was given, and nothing else has changed.
        if let Some((asked, listing)) = &mut self.last
            && let ([only], Some(served)) = (&listing.newer[..], query.served)
            && served.is_same(only)
        {
            (asked.served, listing.newer) = (question.served, Vec::new());
        }
        let listing = match self.last.as_ref().filter(is_valid) {
            Some((_, listing)) => listing.clone(),
            None => {
                let listing = self.answer(&question.markers, query);
                listing.newer.iter().chain(query.served).for_each(|one| self.inventory.watch(one));
                self.last.insert((question, listing)).1.clone()
            }
        };
        self.below.as_mut().map_or(Ok(listing), |below| below.list(query))
    }

    /// Starts afresh if the path leads elsewhere now. Gives the time since which it has led there.
    fn follow_links(&mut self) -> Instant {
        let path = &self.inventory.folder;
        let target = store::resolved(path);
        match &self.target {
            // A path that leads nowhere resolves to itself.
            Some((known, since)) if *known == target || (target == *path && !path.exists()) => {
                *since
            }
            _ => {
                self.inventory = Inventory::new(path.clone(), self.inventory.pattern.take());
                (self.below, self.last) = (None, None);
                self.target.insert((target, Instant::now())).1
            }
        }
    }

    /// Markers are written last, so they are read first. One that turns out to be new, or gone,
    /// costs a second poll.
    fn poll(&mut self) -> Result<Polled> {
        let mut is_second = false;
        loop {
            let had = self.inventory.has_marker;
            let markers = Markers::read(&self.inventory.folder, had)?;
            if let Some(file) = self.inventory.poll()? {
                return Ok(Polled::File(file));
            }
            let has = self.inventory.has_marker;
            if had[..markers::READ] == has[..markers::READ]
                || std::mem::replace(&mut is_second, true)
            {
                return Ok(Polled::Folder(Markers {
                    is_hugging_face: has[markers::READ],
                    ..markers
                }));
            }
        }
    }

    fn answer(&mut self, markers: &Markers, query: &Query<'_>) -> Listing {
        let container = self.container().map(|name| self.inventory.folder.join(name));
        if self.below.as_ref().map(|below| &below.inventory.folder) != container.as_ref() {
            let below = |path: PathBuf| Self { descents: self.descents - 1, ..Self::new(&path) };
            self.below = container.map(below).map(Box::new);
        }
        match markers.hold.as_deref().filter(|_| query.obeys_hold).map(Hold::parse).transpose() {
            Ok(hold) => decide(&self.inventory, markers, hold, query),
            Err(cause) => {
                let cause = error!(
                    Corrupt,
                    "{}: {cause}; `release` removes it",
                    self.inventory.folder.join(HOLD).display()
                );
                Listing { objection: Some(cause), ..Listing::default() }
            }
        }
    }

    /// The one folder such as `checkpoints` that stands for this one, which has none of its own.
    fn container(&self) -> Option<&str> {
        let mut found = Vec::from_iter(
            self.inventory.other_folders().filter(|(name, _)| names::is_container(name)),
        );
        if found.len() > 1 {
            found.retain(|(_, weights)| weights.is_some());
        }
        let is_needed = || self.descents > 0 && self.inventory.checkpoints().is_empty();
        match found[..] {
            [(name, weights)] if (weights.is_some() || self.below.is_some()) && is_needed() => {
                Some(name)
            }
            _ => None,
        }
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
