//! Which checkpoints of a location are newer than the one that is served.

use super::candidate::Candidate;
use super::inventory::{Inventory, Pattern};
use super::markers::{self, FINISHED, HOLD, Hold, Markers};
use super::names::{self, Role};
use super::passed_over::{self, Note};
use super::place::Place;
use super::{Wanted, misfit, order};
use crate::checkpoint::Fingerprint;
use crate::checkpoint::store::timeline::{HICCUP, PAUSE};
use crate::checkpoint::store::{self, Look};
use crate::error::{Error, ErrorKind, Result, error};
use crate::interrupt::wait_until;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// What a caller wants to know.
#[derive(Clone, Copy)]
pub(crate) struct Query<'a> {
    pub(crate) served: Option<&'a Candidate>,
    /// How many checkpoints to list.
    pub(crate) most: usize,
    pub(crate) obeys_hold: bool,
    pub(crate) wanted: Option<Wanted<'a>>,
}

impl Default for Query<'_> {
    fn default() -> Self {
        Self { served: None, most: 1, obeys_hold: true, wanted: None }
    }
}

/// The answer.
#[derive(Clone, Default)]
pub(crate) struct Listing {
    /// Those that are newer than the one being served, newest first.
    pub(crate) newer: Vec<Candidate>,
    /// Why the newest is not among them. A follower takes an older one meanwhile and says so,
    /// which one restore cannot.
    pub(crate) objection: Option<Error>,
    /// What else looks like newer weights, or that there are none at all.
    note: Option<Note>,
    /// The writer has said that it is done, and its last checkpoint is to be seen.
    pub(crate) is_final: bool,
    pub(crate) held: Option<u64>,
    /// The answer may be another one from then on, with no change in the folder.
    expires: Option<Instant>,
}

impl Listing {
    /// Whether the newest checkpoint has yet to rest before it is believed.
    pub(crate) fn is_pending(&self) -> bool {
        self.expires.is_some() && self.complaint().is_none()
    }

    pub(crate) fn wait_out(&self) -> Result<()> {
        let left = self.expires.map(|time| time.saturating_duration_since(Instant::now()));
        wait_until(left.unwrap_or_default(), || Ok(false)).map(drop)
    }

    /// What a follower that has restored all that it can has to report.
    pub(crate) fn complaint(&self) -> Option<Error> {
        let note = self.note.as_ref().filter(|note| note.counts_from <= Instant::now());
        self.objection.clone().or(note.map(|note| note.cause.clone()))
    }
}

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
            None => self.checkpoints().iter().filter_map(|one| one.step()).collect(),
        }
    }

    /// The newest checkpoint of a step, as of the last listing.
    pub(crate) fn at_step(&self, step: u64) -> Listing {
        let hold = Some(Hold { step, generation: None });
        match &self.below {
            Some(below) => below.at_step(step),
            None => self.decide(&Markers::default(), hold, &Query::default()),
        }
    }

    pub(crate) fn list(&mut self, query: &Query<'_>) -> Result<Listing> {
        let path = self.inventory.folder.clone();
        // What was served from a link's former target has no bearing on its new one.
        let target = store::resolved(&path);
        if self.target.as_ref().is_none_or(|known| known.0 != target)
            && (target != path || self.target.is_none() || path.exists())
        {
            self.inventory = Inventory::new(path.clone(), self.inventory.pattern.take());
            (self.target, self.below, self.last) = (Some((target, Instant::now())), None, None);
        }
        let is_current = |served: &&Candidate| {
            self.target.as_ref().is_some_and(|target| served.seen_at >= target.1)
        };
        let query = &Query { served: query.served.filter(is_current), ..*query };
        let markers = match self.poll() {
            Ok(Ok(markers)) => markers,
            Ok(Err(file)) => return single(&path, file, query.served),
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

    /// Markers are written last, so they are read first. One that turns out to be new, or gone,
    /// costs a second poll. A file gives its fingerprint instead.
    fn poll(&mut self) -> Result<Result<Markers, Fingerprint>> {
        let mut is_second = false;
        loop {
            let had = self.inventory.has_marker;
            let markers = Markers::read(&self.inventory.folder, had)?;
            if let Some(file) = self.inventory.poll()? {
                return Ok(Err(file));
            }
            let has = self.inventory.has_marker;
            if had[..markers::READ] == has[..markers::READ]
                || std::mem::replace(&mut is_second, true)
            {
                return Ok(Ok(Markers { is_hugging_face: has[markers::READ], ..markers }));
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
            Ok(hold) => self.decide(markers, hold, query),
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
        let is_needed = || self.descents > 0 && self.checkpoints().is_empty();
        match found[..] {
            [(name, weights)] if (weights.is_some() || self.below.is_some()) && is_needed() => {
                Some(name)
            }
            _ => None,
        }
    }

    fn checkpoints(&self) -> Vec<&Candidate> {
        let named =
            Vec::from_iter(self.inventory.files().filter(|one| one.role == Role::Checkpoint));
        if named.is_empty() { self.inventory.sniffed().collect() } else { named }
    }

    fn decide(&self, markers: &Markers, hold: Option<Hold>, query: &Query<'_>) -> Listing {
        let (folder, mut all, mut served) =
            (&self.inventory.folder, self.checkpoints(), query.served);
        let mut listing = Listing { held: hold.map(|hold| hold.step), ..Listing::default() };
        let mut announced = None;
        if let Some(hold) = hold {
            let is_held = |one: &&Candidate| hold.covers(one.generation(), one.step());
            all.retain(is_held);
            served = served.filter(is_held);
            if all.is_empty() && served.is_none() {
                let (folder, step) = (folder.display(), hold.step);
                listing.objection = Some(error!(
                    NotFound,
                    "{folder} is held at step {step}, which is not there; `hold` another step, or `release` it"
                ));
            }
        } else if let Some((file, text)) =
            markers.state.as_ref().filter(|_| self.inventory.pattern.is_none())
            && all.iter().any(|one| one.is_tensorflows())
        {
            announced = markers::newest_index(file, text).map(|name| folder.join(name));
            let awaited = keep_announced(&mut all, announced.as_deref(), served);
            listing.objection = awaited.map(|cause| cause.context(folder.join(file).display()));
        }
        listing.is_final = hold.is_none()
            && markers.finished.as_ref().is_some_and(|text| {
                let last = Place::of(text.trim());
                let is_there =
                    |one: &Candidate| one.place.is_published() && one.place.rank() >= last.rank();
                (!last.is_published() && listing.objection.is_none())
                    || all.iter().copied().chain(served).any(is_there)
            });

        let is_misfit = |one: &Candidate| misfit(&one.path, query.wanted).is_some();
        let context = order::Context {
            is_hugging_face: markers.is_hugging_face,
            announced: announced.as_deref(),
            is_misfit: &is_misfit,
        };
        self.rank(all, &Query { served, ..*query }, &context, &mut listing);
        listing.is_final &= listing.expires.is_none();

        if hold.is_none() && listing.note.is_none() && listing.expires.is_none() {
            let newest = listing.newer.first().or(served);
            let fits = |one: &Candidate| query.wanted.is_some() && !is_misfit(one);
            listing.note =
                passed_over::find(&self.inventory, newest, markers.is_hugging_face, &fits);
            let objection = listing.note.as_ref().filter(|note| note.is_objection);
            listing.objection =
                listing.objection.take().or(objection.map(|note| note.cause.clone()));
            if newest.is_none()
                && listing.note.as_ref().is_none_or(|note| note.counts_from > Instant::now())
            {
                listing.expires = listing.note.as_ref().map(|note| note.counts_from);
                listing.note =
                    Some(Note::now(error!(NotFound, "{} holds no checkpoint", folder.display())));
            }
        }
        listing
    }

    /// Takes the newest again and again, until it comes to the one that is served.
    fn rank<'a>(
        &self,
        mut all: Vec<&'a Candidate>,
        query: &Query<'a>,
        context: &order::Context<'_>,
        listing: &mut Listing,
    ) {
        let served = query.served;
        // The one that is served counts even when it has gone, unless the trainer has started over.
        let is_there = |served: &&Candidate| {
            all.iter().any(|one| one.path.as_os_str() == served.path.as_os_str())
        };
        let gone = served.filter(|served| !is_there(served) && !has_started_over(&all, served));
        all.extend(gone);
        all.sort_by(|a, b| {
            (a.time(), a.place.rank(), &a.name).cmp(&(b.time(), b.place.rank(), &b.name))
        });
        while listing.newer.len() < query.most
            && let Some(newest) = order::newest(&all, context)
        {
            let (one, is_first) =
                (newest.candidate, listing.newer.is_empty() && listing.note.is_none());
            if let Some(rival) = newest.rival {
                if is_first {
                    listing.objection = Some(order::unsettled(&self.inventory.folder, one, rival));
                }
                return;
            }
            if served.is_some_and(|served| served.is_same(one)) {
                return;
            }
            // What may be the start of a copy, or of a save, has to rest before it is believed.
            let is_lone_secondary =
                one.name.split_once('/').is_some_and(|(_, inner)| names::is_secondary(inner))
                    && self.inventory.pattern.as_ref().is_none_or(|pattern| pattern.part.is_none());
            let rest = if is_lone_secondary {
                PAUSE
            } else if newest.has_gone_back {
                HICCUP
            } else {
                Duration::ZERO
            };
            if is_first && one.rested() < rest {
                listing.expires = Some(Instant::now() + rest.saturating_sub(one.rested()));
                return;
            }
            let has_primary = |other: &&Candidate| {
                other.place.series == one.place.series
                    && other.obstacle.is_none()
                    && !names::is_secondary(&other.name)
            };
            let lacks_model = (is_lone_secondary && all.iter().any(has_primary)).then(|| {
                error!(Incomplete, "{} is passed over, since earlier saves have another network; name it with a pattern if it is the model", one.path.display())
            });
            match one.obstacle.clone().or(lacks_model) {
                None => listing.newer.push(one.clone()),
                // A save that has not ended is no reason to refuse the last whole one.
                Some(cause) if is_first && cause.kind() == ErrorKind::Incomplete => {
                    listing.note = Some(Note::now(cause))
                }
                Some(cause) if is_first => _ = listing.objection.get_or_insert(cause),
                Some(_) => {}
            }
            all.retain(|other| !std::ptr::eq(*other, one));
            if let Some(served) = served.filter(|served| served.path == one.path) {
                all.insert(all.partition_point(|other| other.time() <= served.time()), served);
            }
        }
    }
}

/// Whether the series of the checkpoint that is served has been removed, and begun again.
fn has_started_over(all: &[&Candidate], served: &Candidate) -> bool {
    let is_new = |one: &&Candidate| match served.generation() {
        Some(generation) => one.seen_at > served.seen_at && one.generation() != Some(generation),
        None => one.time() > served.time(),
    };
    let mut series =
        all.iter().copied().filter(|one| one.place.series == served.place.series).peekable();
    series.peek().is_some() && series.all(|one| is_new(&one))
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

/// Drops the TensorFlow checkpoints that a state file has not announced: they are still being
/// written, or are of a run that was given up. Says what is wrong if it announces none that is there.
fn keep_announced(
    all: &mut Vec<&Candidate>,
    named: Option<&Path>,
    served: Option<&Candidate>,
) -> Option<Error> {
    let name = named.and_then(Path::file_name).map(|name| name.to_string_lossy());
    let place = name.as_deref().map(Place::of);
    let is_announced = |one: &&Candidate| {
        let is_earlier =
            |last: &Place| last.series == one.place.series && one.place.rank() < last.rank();
        !one.is_tensorflows() || named == Some(&one.path) || place.as_ref().is_some_and(is_earlier)
    };
    let is_there = all.iter().any(|one| named == Some(&one.path));
    // With nothing served and nothing announced, the names are all there is to go by.
    if served.is_some() || all.iter().any(|one| one.is_tensorflows() && is_announced(one)) {
        all.retain(is_announced);
    }
    match name {
        _ if is_there => None,
        Some(name) => Some(error!(Incomplete, "it names `{name}`, which is not there")),
        None => Some(error!(Incomplete, "it names no checkpoint: damaged, or being written")),
    }
}
