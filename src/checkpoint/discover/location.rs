//! Which checkpoints a folder holds, and which of them is newest.

mod retired;
mod roll;
#[cfg(test)]
mod tests;

pub(crate) use super::candidate::Candidate;
use super::candidate::{check_one_network, gone_back, sort_newest_first};
use super::markers::{self, COACH_STATE, FINISHED, TENSORFLOW_STATE};
use super::names::{self, Place, Role};
use super::survey::{Survey, matching, shards_of};
use crate::checkpoint::Fingerprint;
use crate::checkpoint::store::{self, Entry, Look};
use crate::error::{Error, ErrorKind, Result, error};
use crate::graph::matches;
use retired::Retired;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

/// In the order in which they are believed.
const MARKERS: [&str; 3] = [FINISHED, COACH_STATE, TENSORFLOW_STATE];

/// One look at a folder, or at a single file that is rewritten.
pub(crate) struct Listing {
    /// Those that follow the one being served, newest first.
    pub(crate) newer: Vec<Candidate>,
    /// The writer has said that it is done, and its last checkpoint is to be seen.
    pub(crate) is_final: bool,
    /// Why what looks like the trainer's latest work is not among them.
    pub(crate) complaint: Option<Error>,
}

/// A folder, those of its files that match a pattern, or one checkpoint that is rewritten.
pub(crate) struct Location {
    path: PathBuf,
    pattern: Option<String>,
    looks: u64,
    /// Each candidate of the last look, with the look that first found it so.
    seen: HashMap<PathBuf, (Fingerprint, u64)>,
    /// Which of the markers the last look found.
    has_marker: [bool; MARKERS.len()],
    survey: Survey,
    retired: Retired,
}

impl Location {
    pub(crate) fn new(path: &Path) -> Self {
        let pattern =
            path.file_name().and_then(|name| name.to_str()).filter(|name| name.contains('*'));
        Self {
            path: if pattern.is_some() { store::folder_of(path) } else { path }.into(),
            pattern: pattern.map(String::from),
            looks: 0,
            seen: HashMap::new(),
            has_marker: Default::default(),
            survey: Survey::default(),
            retired: Retired::default(),
        }
    }

    pub(crate) fn list(&mut self, served: Option<&Candidate>) -> Result<Listing> {
        let listing = self.list_unretired(served);
        self.retired.need_if(listing.as_ref().is_err_and(|why| why.kind() == ErrorKind::Mismatch));
        if !self.retired.are_needed {
            return listing;
        }
        let known = std::mem::take(&mut self.retired).into_files();
        self.seen.extend(known.map(|(name, then)| (self.path.join(&*name), (then, 0))));
        self.list_unretired(served)
    }

    fn list_unretired(&mut self, served: Option<&Candidate>) -> Result<Listing> {
        let (look, [finished, coach, tensorflow]) = match self.look() {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                // A TensorFlow checkpoint goes by the prefix of its files.
                let mut index = self.path.clone().into_os_string();
                index.push(".index");
                let is_missing = |other: &Error| other.kind() == ErrorKind::NotFound;
                return single(index.as_ref(), served)
                    .map_err(|other| if is_missing(&other) { cause } else { other });
            }
            other => other?,
        };
        let Look::Folder(entries) = look else { return single(&self.path, served) };
        let (mut all, mut complaint) = match &self.pattern {
            Some(pattern) => (matching(&self.path, &entries, |name| matches(pattern, name)), None),
            None => self.survey.candidates(&self.path, &entries)?,
        };
        self.date(&mut all);
        if !all.iter().any(Candidate::is_published) {
            let foreign = all.iter().filter(|one| !is_index(one));
            check_one_network(foreign).map_err(|cause| cause.context(self.path.display()))?;
        }
        let state = coach
            .map(|text| (COACH_STATE, text))
            .or(tensorflow.map(|text| (TENSORFLOW_STATE, text)));
        let mut named = None;
        if let Some((file, text)) =
            state.filter(|_| self.pattern.is_none() && all.iter().any(is_index))
        {
            named = markers::newest_index(file, &text).map(|name| self.path.join(name));
            let awaited = keep_announced(&mut all, named.as_deref(), served);
            complaint =
                complaint.or(awaited.map(|why| why.context(self.path.join(file).display())));
        }
        let is_awaited =
            complaint.as_ref().is_some_and(|cause| cause.kind() == ErrorKind::Incomplete);

        // A trainer that has no generations starts over by emptying its folder, or by saying so.
        let was_emptied = served.is_some_and(|served| {
            let mut series = all.iter().filter(|other| other.place.series == served.place.series);
            series.all(|other| other.path != served.path && other.is_later_than(served))
        });
        let follows = |one: &Candidate| {
            served.is_none_or(|served| {
                one.follows(served, was_emptied || named.as_ref() == Some(&one.path))
            })
        };
        let is_served_there =
            served.is_some_and(|served| all.iter().any(|one| one.path == served.path));
        let may_clash =
            all.iter().any(|one| one.seen_at == self.looks && self.retired.may_clash_with(one));
        let (mut newer, older): (Vec<_>, Vec<_>) = all.into_iter().partition(follows);
        sort_newest_first(&mut newer);
        if let Some(position) = newer.iter().position(|one| named.as_ref() == Some(&one.path)) {
            let first = newer.iter().position(is_index).unwrap_or(position);
            newer[first..=position].rotate_right(1);
        }

        let is_final = finished.is_some_and(|text| {
            let last = Place::of(text.trim());
            let is_there = |one: &Candidate| one.is_published() && one.place.rank >= last.rank;
            (last.series.is_some() && !is_awaited)
                || newer.iter().chain(&older).chain(served).any(is_there)
        });
        let complaint = complaint
            .or_else(|| gone_back(served.filter(|_| newer.is_empty() && named.is_none())?, &older));

        let is_ordinary = is_served_there && complaint.is_none();
        self.retired.need_if(!is_ordinary || may_clash);
        if is_ordinary && !self.retired.are_needed {
            let current = newer.iter().chain(served).map(|one| &*one.path).chain(named.as_deref());
            self.retired.extend(&entries, &older, current);
        }
        Ok(Listing { newer, is_final, complaint })
    }

    fn date(&mut self, all: &mut [Candidate]) {
        self.looks += 1;
        for one in all.iter_mut() {
            let known = self.seen.get(&one.path).filter(|seen| seen.0 == one.fingerprint);
            one.seen_at = known.map_or(self.looks, |seen| seen.1);
        }
        self.seen =
            all.iter().map(|one| (one.path.clone(), (one.fingerprint, one.seen_at))).collect();
    }

    /// Markers are written last, so they are read first. One that turns out to be new, or gone,
    /// costs a second look.
    fn look(&mut self) -> Result<(Look, [Option<String>; MARKERS.len()])> {
        let wanted = |name: &str| match &self.pattern {
            _ if MARKERS.contains(&name) => true,
            Some(pattern) => matches(pattern, name) || names::stem_of_shard(name).is_some(),
            None => names::role(name) != Role::Other,
        };
        let mut is_second = false;
        loop {
            let mut texts = [const { None }; MARKERS.len()];
            for marker in (0..MARKERS.len()).filter(|&marker| self.has_marker[marker]) {
                texts[marker] = markers::read(&self.path.join(MARKERS[marker]))?;
            }
            let look = self.retired.look(&self.path, &wanted)?;
            let entries: &[Entry] = if let Look::Folder(entries) = &look { entries } else { &[] };
            let is_there = |marker| {
                entries.iter().any(|entry| entry.name == marker && entry.fingerprint.is_some())
            };
            let had = std::mem::replace(&mut self.has_marker, MARKERS.map(is_there));
            if had == self.has_marker || std::mem::replace(&mut is_second, true) {
                return Ok((look, texts));
            }
        }
    }
}

fn single(path: &Path, served: Option<&Candidate>) -> Result<Listing> {
    let is_final = markers::read(&path.with_file_name(FINISHED))?.is_some();
    let Look::File(fingerprint) = store::of(path)?.look(path, &|_| false)? else {
        return Err(error!(NotFound, "{} is not a file", path.display()));
    };
    let only = Candidate::new(path.into(), (fingerprint, shards_of(path)?), Place::of(""));
    let newer =
        Vec::from_iter(served.is_none_or(|served| only.follows(served, false)).then_some(only));
    Ok(Listing { newer, is_final, complaint: None })
}

fn is_index(candidate: &Candidate) -> bool {
    candidate.path.extension().is_some_and(|extension| extension == "index")
}

/// Drops the TensorFlow checkpoints that a state file has not announced: they are still being
/// written, or are of a run that was given up. Says what is wrong if it announces none that is there.
fn keep_announced(
    all: &mut Vec<Candidate>,
    named: Option<&Path>,
    served: Option<&Candidate>,
) -> Option<Error> {
    let name = named.and_then(Path::file_name).map(|name| name.to_string_lossy());
    let place = name.as_deref().map(Place::of);
    let is_announced = |one: &Candidate| {
        let is_earlier =
            |last: &Place| last.series == one.place.series && one.place.rank < last.rank;
        !is_index(one) || named == Some(&one.path) || place.as_ref().is_some_and(is_earlier)
    };
    let is_there = all.iter().any(|one| named == Some(&one.path));
    // With nothing served and nothing announced, the names are all there is to go by.
    if served.is_some() || all.iter().any(|one| is_index(one) && is_announced(one)) {
        all.retain(is_announced);
    }
    match name {
        _ if is_there => None,
        Some(name) => Some(error!(Incomplete, "it names `{name}`, which is not there")),
        None => Some(error!(Incomplete, "it names no checkpoint: damaged, or being written")),
    }
}

pub(crate) fn newest(location: &Path) -> Result<PathBuf> {
    let Listing { newer, complaint, .. } = Location::new(location).list(None)?;
    let empty = || error!(NotFound, "{} holds no checkpoint", location.display());
    if let [first, second, ..] = &newer[..]
        && first.is_level_with(second)
        && !is_index(first)
    {
        let (location, a, b) = (location.display(), first.name(), second.name());
        return Err(error!(
            Mismatch,
            "{location}: neither names nor times say if `{a}` or `{b}` is newer; name one"
        ));
    }
    match (newer.into_iter().next(), complaint) {
        // A follower takes an older one meanwhile and says so, which one restore cannot.
        (Some(newest), Some(complaint)) if is_index(&newest) => Err(complaint),
        (Some(newest), _) => Ok(newest.path),
        (None, complaint) => Err(complaint.unwrap_or_else(empty)),
    }
}
