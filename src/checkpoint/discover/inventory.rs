//! All that a folder holds, kept up to date for little more than the cost of reading its names.
//!
//! A poll examines the entries that are new or likely to change, and a few of the rest in turn. So
//! the decision always has every checkpoint before it, and is made again only after a change.

use super::candidate::Candidate;
use super::names::{self, Role};
use super::place::{Place, Standing};
use super::roll::Roll;
use super::{markers, nested, sniff};
use crate::checkpoint::store::timeline::Span;
use crate::checkpoint::store::{self, Entry, Fingerprint, Look};
use crate::error::Result;
use crate::graph::matches;
use crate::interrupt::Interrupt;
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// How many old files, and how many old folders, a poll examines on average.
const FILES_IN_TURN: usize = 128;
const FOLDERS_IN_TURN: usize = 4;
/// The entries that changed last are the likeliest to change again.
const RECENT_FILES: usize = 8;
const RECENT_FOLDERS: usize = 3;
/// Bounds the time of one poll in a folder full of other things.
const MOST_SNIFFED: usize = 64;
const MOST_SEARCHED: usize = 16;

/// The entries that the user has chosen, as in `q_net_*` or `global_step_*/actor`.
pub(super) struct Pattern {
    pub(super) entry: String,
    pub(super) part: Option<String>,
}

pub(super) struct Inventory {
    pub(super) folder: PathBuf,
    pub(super) pattern: Option<Pattern>,
    roll: Roll<Item>,
    polls: usize,
    /// The numbers of files and of saves' folders.
    counts: [usize; 2],
    has_other_folders: bool,
    /// The last poll that found new weights.
    last_arrival: Instant,
    /// Which of [`markers::ALL`] the folder has.
    pub(super) has_marker: [bool; markers::ALL.len()],
    /// Counts the changes that polls have found.
    pub(super) changes: u64,
    /// A poll that failed midway may have left a change unaccounted for.
    is_dirty: bool,
}

struct Item {
    kind: Kind,
    /// Each poll examines it.
    is_watched: bool,
    /// The role of `weights`, kept here so that a scan of thousands need not follow each pointer.
    role: Role,
    seen_at: Instant,
    weights: Option<Box<Candidate>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Ignored,
    /// It has not been examined yet, or it is a link that leads nowhere.
    Unexamined,
    File,
    /// A file whose name says nothing, and whether its first bytes are a checkpoint's.
    Sniffed(bool),
    SaveFolder,
    /// With the time of its next search.
    OtherFolder(Instant),
}

impl Inventory {
    pub(super) fn new(folder: PathBuf, pattern: Option<Pattern>) -> Self {
        let (roll, counts, has_marker) = Default::default();
        Self {
            folder,
            pattern,
            roll,
            polls: 0,
            counts,
            has_other_folders: false,
            last_arrival: Instant::now(),
            has_marker,
            changes: 0,
            is_dirty: false,
        }
    }

    /// The files of some roles, and the weights in each save's folder.
    pub(super) fn files(
        &self,
        has_role: impl Fn(Role) -> bool,
    ) -> impl Iterator<Item = &Candidate> {
        let is_own =
            move |item: &Item| has_role(item.role) && !matches!(item.kind, Kind::OtherFolder(_));
        self.roll
            .iter()
            .filter(move |(_, item)| is_own(item))
            .filter_map(|(_, item)| item.weights.as_deref())
    }

    /// Files whose names say nothing count only if no name does.
    pub(super) fn checkpoints(&self) -> Vec<&Candidate> {
        let named = Vec::from_iter(self.files(|role| role == Role::Checkpoint));
        if named.is_empty() { self.sniffed().collect() } else { named }
    }

    /// The files that are checkpoints by their first bytes alone.
    pub(super) fn sniffed(&self) -> impl Iterator<Item = &Candidate> {
        let sniffed = self.roll.iter().filter(|(_, item)| item.kind == Kind::Sniffed(true));
        sniffed.filter_map(|(_, item)| item.weights.as_deref())
    }

    /// The folders that are no one save, each with the weights that were written last in it.
    pub(super) fn other_folders(&self) -> impl Iterator<Item = (&str, Option<&Candidate>)> {
        let all = self.roll.iter().take_while(|_| self.has_other_folders);
        let others = all.filter(|(_, item)| matches!(item.kind, Kind::OtherFolder(_)));
        others.map(|(name, item)| (name, item.weights.as_deref()))
    }

    /// Has each poll examine this checkpoint, until the next change.
    pub(super) fn watch(&mut self, one: &Candidate) {
        self.roll.get_mut(one.entry()).into_iter().for_each(|item| item.is_watched = true);
        if let Some(stem) = names::stem_of_index(&one.name) {
            let shards =
                self.roll.iter_mut().filter(|(name, _)| names::stem_of_shard(name) == Some(stem));
            shards.for_each(|(_, item)| item.is_watched = true);
        }
    }

    /// For each entry with weights, whether it is watched.
    #[cfg(test)]
    pub(super) fn watched(&mut self) -> impl Iterator<Item = &mut bool> {
        self.roll
            .iter_mut()
            .filter(|(_, item)| item.weights.is_some())
            .map(|(_, item)| &mut item.is_watched)
    }

    /// Gives the fingerprint if the path is a file's.
    pub(super) fn poll(&mut self) -> Result<Option<Fingerprint>> {
        let (now, is_remote) = (Instant::now(), store::is_remote(&self.folder));
        self.polls += 1;
        let period = |count: usize, most: usize| count.div_ceil(most).next_power_of_two();
        // A remote listing brings all files' fingerprints anyway, and each folder costs a request.
        let periods = match is_remote {
            true => [1, period(self.counts[1], 1)],
            false => {
                [period(self.counts[0], FILES_IN_TURN), period(self.counts[1], FOLDERS_IN_TURN)]
            }
        };
        self.roll.begin_listing();
        let (polls, pattern) = (self.polls, self.pattern.as_ref());
        let state =
            RefCell::new((&mut self.roll, HashSet::<Box<str>>::new(), [false; markers::ALL.len()]));
        let look = store::of(&self.folder)?.look(&self.folder, &|name| {
            let (roll, asked, has_marker) = &mut *state.borrow_mut();
            let is_due = match roll.call(name) {
                Some((position, item)) => match item.kind {
                    Kind::Ignored | Kind::OtherFolder(_) => false,
                    Kind::Unexamined => true,
                    kind => {
                        let period = periods[usize::from(kind == Kind::SaveFolder)];
                        item.is_watched || (position + polls) & (period - 1) == 0
                    }
                },
                None => {
                    let kind = if is_of_interest(name, pattern) {
                        Kind::Unexamined
                    } else {
                        Kind::Ignored
                    };
                    roll.insert(
                        name,
                        Item {
                            kind,
                            is_watched: true,
                            role: Role::Other,
                            seen_at: now,
                            weights: None,
                        },
                    );
                    kind == Kind::Unexamined
                }
            };
            if let Some(marker) = markers::ALL.iter().position(|marker| *marker == name) {
                has_marker[marker] = true;
            }
            is_due && asked.insert(name.into())
        })?;
        let (_, mut asked, has_marker) = state.into_inner();
        self.is_dirty |= self.roll.end_listing() || has_marker != self.has_marker;
        self.has_marker = has_marker;
        let entries = match look {
            Look::File(fingerprint) => return Ok(Some(fingerprint)),
            Look::Folder(entries) => entries,
        };
        entries.iter().for_each(|entry| _ = asked.remove(&*entry.name));
        asked.iter().for_each(|gone| self.record(gone, Kind::Unexamined, None, now));
        self.examine(entries, now)?;
        self.search_other_folders(now);
        if std::mem::take(&mut self.is_dirty) {
            self.changes += 1;
            self.take_stock();
        }
        Ok(None)
    }

    fn examine(&mut self, entries: Vec<Entry>, now: Instant) -> Result<()> {
        let (mut saves, part) =
            (Vec::new(), self.pattern.as_ref().and_then(|pattern| pattern.part.clone()));
        for Entry { name, fingerprint } in entries {
            let Some(fingerprint) = fingerprint else {
                let is_chosen = self.pattern.is_some();
                match Place::of_step_folder(&name).or_else(|| is_chosen.then(|| Place::of(&name))) {
                    _ if matches!(names::role(&name), Role::Temporary | Role::Companion) => {
                        self.record(&name, Kind::Ignored, None, now)
                    }
                    Some(place) => saves.push((name, place)),
                    None => {
                        self.has_other_folders = true;
                        self.record(&name, Kind::OtherFolder(now), None, now);
                    }
                }
                continue;
            };
            let known = self.roll.get_mut(&name).and_then(|item| item.weights.as_ref());
            if known.is_some_and(|known| {
                known.fingerprint == fingerprint
                    && known.fingerprint.modified == fingerprint.modified
            }) {
                continue;
            }
            let mut file = Candidate::new(&self.folder, &name, fingerprint, now);
            if self.pattern.is_some() && !matches!(file.role, Role::Shard | Role::Temporary) {
                file.role = if part.is_some() { Role::Other } else { Role::Checkpoint };
            }
            self.record(&name, Kind::File, Some(file), now);
        }
        let folder = self.folder.clone();
        let found = each(&saves, store::is_remote(&folder), |(name, place)| {
            nested::weights_of_save(&folder, (name, place), part.as_deref(), now)
        })?;
        saves
            .iter()
            .zip(found)
            .for_each(|((name, _), weights)| self.record(name, Kind::SaveFolder, weights, now));
        Ok(())
    }

    /// Notes what an entry has turned out to be.
    fn record(&mut self, name: &str, kind: Kind, mut weights: Option<Candidate>, now: Instant) {
        let Some(item) = self.roll.get_mut(name) else { return };
        let is_same = match (&item.weights, &weights) {
            (Some(then), Some(now)) => {
                then.is_same(now)
                    && then.fingerprint.modified == now.fingerprint.modified
                    && then.obstacle.is_some() == now.obstacle.is_some()
            }
            (then, now) => then.is_none() && now.is_none(),
        };
        let was = std::mem::replace(&mut item.kind, kind);
        if is_same && std::mem::discriminant(&was) == std::mem::discriminant(&kind) {
            return;
        }
        let known_since = item.weights.as_ref().map(|then| then.seen_at);
        if let Some(one) = &mut weights {
            // A link such as `latest` is the trainer's word, as of the moment when it was pointed.
            let may_be_link =
                one.place.standing == Standing::Latest && !names::is_usual_model(name);
            one.linked_at =
                may_be_link.then(|| store::linked_at(&self.folder.join(name))).flatten();
            if let Some(time) = one.linked_at {
                one.span = one.span.covering(Span::instant(time));
            }
            let was_rewritten = item.weights.as_ref().is_some_and(|then| then.is_rewritten);
            one.is_rewritten =
                was_rewritten || known_since.is_some_and(|since| since < self.last_arrival);
            self.last_arrival = now;
        }
        item.role = weights.as_ref().map_or(Role::Other, |one| one.role);
        (item.weights, item.seen_at, self.is_dirty) = (weights.map(Box::new), now, true);
    }

    /// They may hold anything, in any amount, so they are searched seldom.
    fn search_other_folders(&mut self, now: Instant) {
        let all = self.roll.iter().take_while(|_| self.has_other_folders);
        let mut due = Vec::from_iter(all.filter_map(|(name, item)| match item.kind {
            Kind::OtherFolder(due) if due <= now => {
                Some((!names::is_container(name), due, name.to_owned()))
            }
            _ => None,
        }));
        due.sort();
        due.truncate(MOST_SEARCHED);
        // A publisher's folder is its own.
        let is_wanted = due.is_empty()
            || !self.files(|role| role == Role::Checkpoint).any(|one| one.place.is_published());
        let least = Duration::from_secs(if store::is_remote(&self.folder) { 30 } else { 1 });
        for (_, _, name) in due {
            let started = Instant::now();
            // A folder that cannot be searched is no reason to pass over the checkpoints.
            let search = || nested::latest_weights(&self.folder, &name, now).ok().flatten();
            let weights = is_wanted.then(search).flatten();
            let next = Instant::now() + least.max(started.elapsed() * 100);
            self.record(&name, Kind::OtherFolder(next), weights, now);
        }
    }

    fn take_stock(&mut self) {
        self.choose_watched();
        self.attach_shards();
        self.sniff_unknown();
    }

    fn choose_watched(&mut self) {
        let time = |item: &Item| (item.seen_at, item.weights.as_ref().map(|one| one.span.end));
        let class = |item: &Item| usize::from(item.kind == Kind::SaveFolder);
        // Per class, the times of the most recent, from the earliest.
        let (mut recent, most) = ([Vec::new(), Vec::new()], [RECENT_FILES, RECENT_FOLDERS]);
        self.counts = [0; 2];
        for (_, item) in
            self.roll.iter().filter(|(_, item)| item.weights.is_some() || class(item) == 1)
        {
            let (times, is_full) =
                (&mut recent[class(item)], self.counts[class(item)] >= most[class(item)]);
            self.counts[class(item)] += 1;
            if !is_full
                || times.first().is_some_and(|first: &(Instant, _)| {
                    item.seen_at >= first.0 && time(item) > *first
                })
            {
                times.drain(..usize::from(is_full));
                times.insert(times.partition_point(|other| *other < time(item)), time(item));
            }
        }
        for (name, item) in self.roll.iter_mut() {
            let is_recent = |first: &(Instant, _)| item.seen_at >= first.0 && time(item) >= *first;
            // A name with no number, such as `best.pt`, is there to be written again.
            item.is_watched = recent[class(item)].first().is_none_or(is_recent)
                || !name.bytes().any(|byte| byte.is_ascii_digit());
        }
    }

    /// Makes shards a part of their indexes.
    fn attach_shards(&mut self) {
        let mut shards: HashMap<String, Vec<(Fingerprint, Instant)>> = HashMap::new();
        for one in self.files(|role| role == Role::Shard) {
            let stem = names::stem_of_shard(&one.name).unwrap_or_default();
            shards.entry(stem.into()).or_default().push((one.fingerprint, one.seen_at));
        }
        for (name, item) in self.roll.iter_mut().filter(|(_, item)| item.kind == Kind::File) {
            if let Some((stem, index)) = names::stem_of_index(name).zip(item.weights.as_mut()) {
                let own = shards.get(stem).map_or(&[][..], |own| own);
                index.set_shards(&Vec::from_iter(own.iter().map(|shard| shard.0)));
                index.seen_at = own.iter().map(|shard| shard.1).fold(index.seen_at, Instant::max);
            }
        }
    }

    /// Where no name is a checkpoint's, any file may be the newest. Elsewhere only the latest matter.
    fn sniff_unknown(&mut self) {
        let has_named = self.files(|role| role == Role::Checkpoint).next().is_some();
        let unknown = self
            .roll
            .iter_mut()
            .filter(|(_, item)| item.role == Role::Unknown && item.kind == Kind::File);
        let mut unknown: Vec<&mut Item> = unknown.map(|(_, item)| item).collect();
        unknown.sort_by_key(|item| item.weights.as_ref().map(|one| one.span.end));
        unknown.drain(..if has_named { unknown.len().saturating_sub(MOST_SNIFFED) } else { 0 });
        let paths = Vec::from_iter(
            unknown.iter().filter_map(|item| Some(item.weights.as_ref()?.path.clone())),
        );
        let found = each(&paths, store::is_remote(&self.folder), |path| Ok(sniff(path)));
        for (item, is_checkpoint) in unknown.into_iter().zip(found.unwrap_or_default()) {
            item.kind = Kind::Sniffed(is_checkpoint);
        }
    }
}

fn is_of_interest(name: &str, pattern: Option<&Pattern>) -> bool {
    match (names::role(name), pattern) {
        (Role::Other, _) => false,
        (Role::Shard, _) | (_, None) => true,
        (_, Some(pattern)) => matches(&pattern.entry, name),
    }
}

/// Does the work for each of `all`. A remote store is slow to answer, so it is asked in parallel.
fn each<T: Sync, U: Send>(
    all: &[T],
    is_remote: bool,
    work: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    const AT_A_TIME: usize = 16;
    let in_turn = |some: &[T]| some.iter().map(&work).collect::<Result<Vec<U>>>();
    if !is_remote || all.len() <= AT_A_TIME {
        return in_turn(all);
    }
    let interrupt = Interrupt::current();
    std::thread::scope(|scope| {
        let start = |some| {
            let (interrupt, in_turn) = (interrupt.clone(), &in_turn);
            std::thread::Builder::new()
                .spawn_scoped(scope, move || interrupt.during(|| in_turn(some)).0)
                .map_err(|_| some)
        };
        let mut found = Vec::new();
        for started in Vec::from_iter(all.chunks(all.len().div_ceil(AT_A_TIME)).map(start)) {
            found.extend(match started {
                Ok(thread) => {
                    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?
                }
                Err(some) => in_turn(some)?,
            });
        }
        Ok(found)
    })
}
