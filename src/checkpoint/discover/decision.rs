//! From a folder's inventory and markers to the checkpoints that are newer than the served one.

use super::candidate::Candidate;
use super::context::Context;
use super::listing::{Listing, Query};
use super::location::Level;
use super::markers::{self, Hold};
use super::passed_over::{self, Note};
use super::place::Place;
use super::series::Newest;
use super::{misfit, names, order};
use crate::checkpoint::store::timeline::{HICCUP, PAUSE};
use crate::error::{Error, ErrorKind, error};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// It looks past this many saves that cannot be restored.
const MOST_OBSTACLES: usize = 16;

struct Decision<'a> {
    levels: &'a [Level],
    folder: &'a Path,
    query: Query<'a>,
    /// The checkpoints that are still in question.
    all: Vec<&'a Candidate>,
    listing: Listing,
}

/// `levels` are the location's own folder and those below it.
pub(super) fn decide(levels: &[Level], hold: Option<Hold>, query: &Query<'_>) -> Listing {
    let all = levels.iter().flat_map(|level| level.inventory.checkpoints()).collect();
    let (folder, listing) = (&levels[0].inventory.folder, Listing::default());
    let mut decision = Decision { levels, folder, query: *query, all, listing };
    if let Some(hold) = hold {
        decision.keep_held(hold);
        decision.rank(None);
        return decision.listing;
    }
    let announced = decision.obey_state_file();
    let is_finished = decision.is_finished();
    decision.rank(announced.as_deref());
    decision.listing.is_final = is_finished && decision.listing.expires.is_none();
    if decision.listing.note.is_none() && decision.listing.expires.is_none() {
        decision.note_what_is_passed_over();
    }
    decision.listing
}

impl<'a> Decision<'a> {
    fn keep_held(&mut self, hold: Hold) {
        let is_held = |one: &&Candidate| hold.covers(one.generation(), one.place.count);
        self.all.retain(is_held);
        self.query.served = self.query.served.filter(is_held);
        self.listing.held = Some(hold.step);
        if self.all.is_empty() && self.query.served.is_none() {
            let (folder, step) = (self.folder.display(), hold.step);
            self.listing.objection = Some(error!(
                NotFound,
                "{folder} is held at step {step}, which is not there; `hold` another step, or \
                 `release` it"
            ));
        }
    }

    /// Gives the checkpoint that TensorFlow's state file names.
    fn obey_state_file(&mut self) -> Option<PathBuf> {
        let level = self.levels.iter().find(|level| level.markers.state.is_some())?;
        let (file, text) =
            level.markers.state.as_ref().filter(|_| level.inventory.pattern.is_none())?;
        self.all.iter().find(|one| one.is_tensorflows())?;
        let folder = &level.inventory.folder;
        let announced = markers::newest_index(file, text).map(|name| folder.join(name));
        let awaited = keep_announced(&mut self.all, announced.as_deref(), self.query.served);
        self.listing.objection = awaited.map(|cause| cause.context(folder.join(file).display()));
        announced
    }

    /// A publisher's marker names its last checkpoint, which may show later than the marker does.
    fn is_finished(&self) -> bool {
        let Some(last) = self
            .levels
            .iter()
            .find_map(|level| level.markers.finished.as_ref())
            .map(|text| Place::of(text.trim()))
        else {
            return false;
        };
        let is_last = |one: &Candidate| one.place.is_published() && one.place.rank() >= last.rank();
        (!last.is_published() && self.listing.objection.is_none())
            || self.all.iter().copied().chain(self.query.served).any(is_last)
    }

    /// Takes the newest again and again, until it comes to the one that is served.
    fn rank(&mut self, announced: Option<&Path>) {
        let Query { served, wanted, most, .. } = self.query;
        let is_hugging_face = self.levels.iter().any(|level| level.markers.is_hugging_face);
        let context = Context {
            folder: Some(self.folder),
            wanted,
            is_hugging_face,
            announced,
            ..Context::default()
        };

        // The one that is served counts even when it has gone, unless the trainer has started over.
        let is_there = |served: &Candidate| {
            self.all.iter().any(|one| {
                one.place.series == served.place.series
                    && one.place.rank() == served.place.rank()
                    && one.is_same_entry(served)
            })
        };
        let gone =
            served.filter(|served| !is_there(served) && !has_started_over(&self.all, served));
        self.all.extend(gone);
        sort_by_time(&mut self.all);
        for _ in 0..most + MOST_OBSTACLES {
            let newest =
                (self.listing.newer.len() < most).then(|| order::newest(&self.all, &context));
            let Some(newest) = newest.flatten().filter(|&newest| self.take(newest)) else { return };
            self.all.retain(|other| !std::ptr::eq(*other, newest.candidate));
            // What a rewritten file used to be still bounds how far a follower may fall back.
            if let Some(served) = served.filter(|served| served.is_same_entry(newest.candidate)) {
                let position = self.all.partition_point(|other| other.time() <= served.time());
                self.all.insert(position, served);
            }
        }
    }

    /// Lists it, or says why not. Gives whether to go on to the next newest.
    fn take(&mut self, newest: Newest<'a>) -> bool {
        let (one, is_lone_secondary) = (newest.candidate, self.is_lone_secondary(newest.candidate));
        let is_first = self.listing.newer.is_empty() && self.listing.note.is_none();
        if let Some(rival) = newest.rival {
            if is_first {
                self.listing.objection = Some(order::unsettled(self.folder, one, rival));
            }
            return false;
        }
        if self.query.served.is_some_and(|served| served.is_same(one)) {
            return false;
        }
        // What may be the start of a save, or of a copy, has to rest before it is believed.
        let may_be_first_of_two = self.query.served.is_none()
            && self.levels[0].inventory.pattern.is_none()
            && names::is_secondary(&one.name);
        let rest = match (is_lone_secondary || may_be_first_of_two, newest.has_gone_back) {
            (true, _) => PAUSE,
            (false, true) => HICCUP,
            (false, false) => Duration::ZERO,
        };
        if is_first && one.rested() < rest {
            self.listing.expires = Some(Instant::now() + rest.saturating_sub(one.rested()));
            return false;
        }
        let lacks_model = || is_lone_secondary.then(|| self.lacks_model(one)).flatten();
        match one.obstacle.clone().or_else(lacks_model) {
            None => self.listing.newer.push(one.clone()),
            Some(_) if !is_first => {}
            // A save that has not ended is no reason to refuse the last whole one.
            Some(cause) if cause.kind() == ErrorKind::Incomplete => {
                self.listing.note = Some(Note::now(cause))
            }
            Some(cause) => _ = self.listing.objection.get_or_insert(cause),
        }
        true
    }

    /// Whether a save's folder has only a critic or the like, which the user has not asked for.
    fn is_lone_secondary(&self, one: &Candidate) -> bool {
        let is_asked_for =
            self.levels[0].inventory.pattern.as_ref().is_some_and(|pattern| pattern.part.is_some());
        !is_asked_for
            && one.name.split_once('/').is_some_and(|(_, inner)| names::is_secondary(inner))
    }

    fn lacks_model(&self, one: &Candidate) -> Option<Error> {
        let has_model = |other: &&&Candidate| {
            other.place.series == one.place.series
                && other.obstacle.is_none()
                && !self.is_lone_secondary(other)
        };
        let (path, earlier) = (one.path.display(), &self.all.iter().rfind(has_model)?.name);
        Some(error!(
            Incomplete,
            "{path} is passed over, since it is another network than `{earlier}`; if it is the \
             model, name it with a pattern"
        ))
    }

    fn note_what_is_passed_over(&mut self) {
        let Self { levels, folder, query, listing, .. } = self;
        let newest = listing.newer.first().or(query.served);
        let fits =
            |one: &Candidate| query.wanted.is_some() && misfit(&one.path, query.wanted).is_none();
        let mut note = passed_over::find(levels, newest, &fits);
        if newest.is_none() && note.as_ref().is_none_or(|note| note.counts_from > Instant::now()) {
            listing.expires = note.map(|note| note.counts_from);
            let folder = folder.display();
            note = Some(Note::now(error!(NotFound, "{folder} holds no checkpoint")));
        }
        if let Some(note) = note.as_ref().filter(|note| note.is_objection) {
            listing.objection.get_or_insert(note.cause.clone());
        }
        listing.note = note;
    }
}

/// Equal times are in the order of the names. The keys are copied out, as there may be thousands.
fn sort_by_time(all: &mut Vec<&Candidate>) {
    let key = |one: &Candidate| {
        (one.time(), [0, 1].map(|at| one.place.rank().get(at).copied().unwrap_or(0)))
    };
    let mut keyed = Vec::from_iter(all.drain(..).map(|one| (key(one), one)));
    keyed.sort_unstable_by(|(own, a), (theirs, b)| {
        own.cmp(theirs).then_with(|| (a.place.rank(), &a.name).cmp(&(b.place.rank(), &b.name)))
    });
    all.extend(keyed.into_iter().map(|(_, one)| one));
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
