//! Lists the checkpoints that are newer than the served one, from the inventories and markers.

use super::candidate::Candidate;
use super::facts::{FolderFacts, incompatibility};
use super::fallback::{self, Choice};
use super::level::FolderLevel;
use super::listing::{Listing, Query, Warning};
use super::markers::{self, Hold};
use super::parsed_name::ParsedName;
use super::series::Newest;
use super::{names, order, passed_over};
use crate::checkpoint::store::timeline::{COPY_GAP, SAVE_GAP};
use crate::error::{Error, ErrorKind, error};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// The search for a usable checkpoint skips at most this many unusable ones.
const MAX_UNUSABLE: usize = 16;

struct Decision<'a> {
    levels: &'a [FolderLevel],
    folder: &'a Path,
    query: Query<'a>,
    /// The checkpoints that are still in question.
    remaining: Vec<&'a Candidate>,
    listing: Listing,
}

/// `levels` are the location's own folder and those below it.
pub(super) fn decide(levels: &[FolderLevel], hold: Option<Hold>, query: &Query<'_>) -> Listing {
    let remaining = levels.iter().flat_map(|level| level.inventory.checkpoints()).collect();
    let (folder, listing) = (&levels[0].inventory.folder, Listing::default());
    let mut decision = Decision { levels, folder, query: *query, remaining, listing };
    let unfit = decision.choose_format();
    if let Some(hold) = hold {
        decision.keep_held(hold);
        decision.list_newer(None);
        return decision.listing;
    }
    let announced = decision.obey_state_file();
    let is_finished = decision.is_finished();
    decision.list_newer(announced.as_deref());
    decision.listing.is_finished = is_finished && decision.listing.expires_at.is_none();
    if decision.listing.warning.is_none() && decision.listing.expires_at.is_none() {
        decision.warn_of_passed_over(unfit);
    }
    decision.listing
}

impl<'a> Decision<'a> {
    /// Turns to the fallbacks if they count. If none fits the model, it gives the newest one's fault.
    fn choose_format(&mut self) -> Option<Error> {
        match fallback::choose(self.levels, &self.remaining, &self.query) {
            Choice::Usual => {}
            Choice::Fallbacks(files) => {
                self.listing.warning = fallback::lag(&self.remaining, &files).map(Warning::now);
                self.remaining = files;
                return None;
            }
            Choice::NoneFits(cause) => {
                self.remaining.clear();
                return Some(cause);
            }
            Choice::Refused(cause) => {
                self.listing.refusal = Some(cause);
                self.remaining.clear();
                return None;
            }
        }
        if self.remaining.iter().any(|file| file.why_unusable.is_none()) {
            // A fallback that was served is no rival to a usual checkpoint.
            let is_usual = |file: &&Candidate| !fallback::is_fallback(self.levels, file);
            self.query.served = self.query.served.filter(is_usual);
        }
        None
    }

    fn keep_held(&mut self, hold: Hold) {
        let is_held = |file: &&Candidate| hold.covers(file.generation(), file.parsed.hold_step);
        self.remaining.retain(is_held);
        self.query.served = self.query.served.filter(is_held);
        self.listing.held_step = Some(hold.step);
        if self.remaining.is_empty() && self.query.served.is_none() {
            let (folder, step) = (self.folder.display(), hold.step);
            self.listing.refusal = Some(error!(
                NotFound,
                "{folder} is held at step {step}, which is not there; `hold` another step, or \
                 `release` it"
            ));
        }
    }

    /// Applies TensorFlow's state file, if there is one, and gives the checkpoint that it names.
    fn obey_state_file(&mut self) -> Option<PathBuf> {
        let level = self.levels.iter().find(|level| level.markers.state.is_some())?;
        let (file, text) =
            level.markers.state.as_ref().filter(|_| level.inventory.pattern.is_none())?;
        self.remaining.iter().find(|file| file.is_tensorflow_index())?;
        let folder = &level.inventory.folder;
        let announced = markers::newest_index(file, text).map(|name| folder.join(name));
        let awaited = keep_announced(&mut self.remaining, announced.as_deref(), self.query.served);
        self.listing.refusal = awaited.map(|cause| cause.context(folder.join(file).display()));
        announced
    }

    /// A publisher's marker names its last checkpoint, which may become visible after the marker.
    fn is_finished(&self) -> bool {
        let marker = self.levels.iter().find_map(|level| level.markers.finished.as_ref());
        let Some(last) = marker.map(|text| ParsedName::new(text.trim())) else { return false };
        let is_last =
            |file: &Candidate| file.parsed.is_published() && file.sort_key() >= last.sort_key();
        (!last.is_published() && self.listing.refusal.is_none())
            || self.remaining.iter().copied().chain(self.query.served).any(is_last)
    }

    /// Moves the newest remaining checkpoint to the listing, until it comes to the served one.
    fn list_newer(&mut self, announced: Option<&Path>) {
        let Query { served, wanted, limit, .. } = self.query;
        let is_hugging_face = self.levels.iter().any(|level| level.markers.is_hugging_face);
        let (folder, files) = (Some(self.folder), Default::default());
        let facts = FolderFacts { folder, wanted, is_hugging_face, announced, files };

        // A served checkpoint that was removed still takes part, so that a follower does not go
        // back to an older one, unless the trainer has started over.
        let is_there = |served: &Candidate| {
            self.remaining.iter().any(|file| {
                file.parsed.series == served.parsed.series
                    && file.sort_key() == served.sort_key()
                    && file.is_same_entry(served)
            })
        };
        let gone =
            served.filter(|served| !is_there(served) && !has_started_over(&self.remaining, served));
        self.remaining.extend(gone);
        sort_by_time(&mut self.remaining);
        for _ in 0..limit + MAX_UNUSABLE {
            let newest =
                (self.listing.newer.len() < limit).then(|| order::newest(&self.remaining, &facts));
            let Some(newest) = newest.flatten().filter(|&newest| self.consider(newest)) else {
                return;
            };
            self.remaining.retain(|other| !std::ptr::eq(*other, newest.candidate));
            // The earlier state of an overwritten file still limits how far a follower falls back.
            if let Some(served) = served.filter(|served| served.is_same_entry(newest.candidate)) {
                let position =
                    self.remaining.partition_point(|other| other.time() <= served.time());
                self.remaining.insert(position, served);
            }
        }
    }

    /// Lists a checkpoint or records why not, and says whether to go on to the next newest.
    fn consider(&mut self, newest: Newest<'a>) -> bool {
        let (file, is_lone_secondary) =
            (newest.candidate, self.is_lone_secondary(newest.candidate));
        let is_first = self.listing.newer.is_empty() && self.listing.warning.is_none();
        if let Some(rival) = newest.rival {
            if is_first {
                self.listing.refusal = Some(order::ambiguity_error(self.folder, file, rival));
            }
            return false;
        }
        if self.query.served.is_some_and(|served| served.is_same_state(file)) {
            return false;
        }
        // This may be only the first file of a save or a copy, so wait to see if more come.
        let may_be_first_of_two = self.query.served.is_none()
            && self.levels[0].inventory.pattern.is_none()
            && names::is_secondary(&file.name);
        let quiet_time = match (is_lone_secondary || may_be_first_of_two, newest.has_gone_back) {
            (true, _) => SAVE_GAP,
            (false, true) => COPY_GAP,
            (false, false) => Duration::ZERO,
        };
        if is_first && file.unchanged_for() < quiet_time {
            self.listing.expires_at =
                Some(Instant::now() + quiet_time.saturating_sub(file.unchanged_for()));
            return false;
        }
        let lacks_model = || is_lone_secondary.then(|| self.lacks_model(file)).flatten();
        match file.why_unusable.clone().or_else(lacks_model) {
            None => self.listing.newer.push(file.clone()),
            Some(_) if !is_first => {}
            // An unfinished save is no reason to refuse the last complete one.
            Some(cause) if cause.kind() == ErrorKind::Incomplete => {
                self.listing.warning = Some(Warning::now(cause))
            }
            Some(cause) => _ = self.listing.refusal.get_or_insert(cause),
        }
        true
    }

    /// Whether a save's folder has only a critic or the like, which the user has not asked for.
    fn is_lone_secondary(&self, file: &Candidate) -> bool {
        let is_asked_for =
            self.levels[0].inventory.pattern.as_ref().is_some_and(|pattern| pattern.part.is_some());
        !is_asked_for
            && file.name.split_once('/').is_some_and(|(_, inner)| names::is_secondary(inner))
    }

    fn lacks_model(&self, file: &Candidate) -> Option<Error> {
        let has_model = |other: &&&Candidate| {
            other.parsed.series == file.parsed.series
                && other.why_unusable.is_none()
                && !self.is_lone_secondary(other)
        };
        let (path, earlier) = (file.path.display(), &self.remaining.iter().rfind(has_model)?.name);
        Some(error!(
            Incomplete,
            "{path} is passed over, since it is another network than `{earlier}`; if it is the \
             model, name it with a pattern"
        ))
    }

    fn warn_of_passed_over(&mut self, unfit: Option<Error>) {
        let Self { levels, folder, query, listing, .. } = self;
        let newest = listing.newer.first().or(query.served);
        let fits = |file: &Candidate| {
            query.wanted.is_some() && incompatibility(&file.path, query.wanted).is_none()
        };
        let mut warning = passed_over::find(levels, newest, &fits);
        if newest.is_none()
            && warning.as_ref().is_none_or(|warning| warning.report_from > Instant::now())
        {
            listing.expires_at = warning.map(|warning| warning.report_from);
            let folder = folder.display();
            // A store may recover, and a model's external data may arrive, with no change that polls see.
            let may_pass =
                |cause: &Error| matches!(cause.kind(), ErrorKind::Incomplete | ErrorKind::Io);
            if unfit.as_ref().is_some_and(may_pass) {
                listing.expires_at = Some(Instant::now() + SAVE_GAP);
            }
            let reason = unfit.map(|cause| format!(" that fits; {cause}")).unwrap_or_default();
            warning = Some(Warning::now(error!(NotFound, "{folder} holds no checkpoint{reason}")));
        }
        if let Some(warning) = warning.as_ref().filter(|warning| warning.is_refusal) {
            listing.refusal.get_or_insert(warning.cause.clone());
        }
        listing.warning = warning;
    }
}

/// Sorts by time and then by name. The keys are copied out, since there may be thousands.
fn sort_by_time(all: &mut Vec<&Candidate>) {
    let key = |file: &Candidate| {
        (file.time(), [0, 1].map(|at| file.sort_key().get(at).copied().unwrap_or(0)))
    };
    let mut keyed = Vec::from_iter(all.drain(..).map(|file| (key(file), file)));
    keyed.sort_unstable_by(|(own, a), (theirs, b)| {
        own.cmp(theirs).then_with(|| (a.sort_key(), &a.name).cmp(&(b.sort_key(), &b.name)))
    });
    all.extend(keyed.into_iter().map(|(_, file)| file));
}

/// Whether every checkpoint of the served one's series is new, as after a wipe and a restart.
fn has_started_over(all: &[&Candidate], served: &Candidate) -> bool {
    let is_new = |file: &&Candidate| match served.generation() {
        Some(generation) => file.seen_at > served.seen_at && file.generation() != Some(generation),
        None => file.time() > served.time(),
    };
    let mut series =
        all.iter().copied().filter(|file| file.parsed.series == served.parsed.series).peekable();
    series.peek().is_some() && series.all(|file| is_new(&file))
}

/// Drops the TensorFlow checkpoints that the state file has not announced: they are still being
/// written, or belong to an abandoned run. Gives an error if the announced one is missing.
fn keep_announced(
    all: &mut Vec<&Candidate>,
    named: Option<&Path>,
    served: Option<&Candidate>,
) -> Option<Error> {
    let name = named.and_then(Path::file_name).map(|name| name.to_string_lossy());
    let parsed = name.as_deref().map(ParsedName::new);
    let is_announced = |file: &&Candidate| {
        !file.is_tensorflow_index()
            || named == Some(&file.path)
            || parsed.as_ref().is_some_and(|last| file.parsed.precedes(last))
    };
    let is_there = all.iter().any(|file| named == Some(&file.path));
    // With nothing served and nothing announced, the names are all there is to go by.
    if served.is_some() || all.iter().any(|file| file.is_tensorflow_index() && is_announced(file)) {
        all.retain(is_announced);
    }
    match name {
        _ if is_there => None,
        Some(name) => Some(error!(Incomplete, "it names `{name}`, which is not there")),
        None => Some(error!(Incomplete, "it names no checkpoint: damaged, or being written")),
    }
}
