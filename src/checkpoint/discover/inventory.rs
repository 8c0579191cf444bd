//! The contents of a folder, kept up to date for little more than the cost of listing its names.
//!
//! A poll examines (`stat`s) the entries that are new or likely to change, and a few of the rest in
//! rotation. So the decision always sees every checkpoint, and is made again only after a change.

use super::candidate::{Candidate, attach_shards};
use super::facts::signature_of;
use super::name_table::NameTable;
use super::names::{self, FileRole};
use super::parsed_name::{ParsedName, Recency};
use super::{fallback, markers, nested};
use crate::checkpoint::read::formats::Signature;
use crate::checkpoint::store::timeline::WriteSpan;
use crate::checkpoint::store::{self, Fingerprint, FolderEntry, PathContents};
use crate::error::Result;
use crate::graph::matches;
use crate::interrupt::Interrupt;
use std::cell::RefCell;
use std::collections::HashSet;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// How many old files, and how many old folders, a poll examines on average.
const OLD_FILES_PER_POLL: usize = 128;
const OLD_FOLDERS_PER_POLL: usize = 4;
/// The entries that changed last are the likeliest to change again.
const RECENT_FILES: usize = 8;
const RECENT_FOLDERS: usize = 3;
/// These bound the time of one poll in a folder that is full of other things.
const MAX_SNIFFED: usize = 64;
const MAX_SEARCHED: usize = 16;

/// A user's pattern. In `global_step_*/actor`, `entry` is `global_step_*` and `part` is `actor`.
pub(super) struct EntryPattern {
    pub(super) entry: String,
    pub(super) part: Option<String>,
}

pub(super) struct Inventory {
    pub(super) folder: PathBuf,
    pub(super) pattern: Option<EntryPattern>,
    table: NameTable<TrackedEntry>,
    polls: usize,
    /// How many files there are, and how many folders that hold one save.
    counts: [usize; 2],
    has_other_folders: bool,
    /// When a poll last found new weights.
    last_arrival: Instant,
    /// Which of [`markers::ALL`] the folder has.
    pub(super) has_marker: [bool; markers::ALL.len()],
    /// Counts the changes that polls have found.
    pub(super) changes: u64,
    /// Something has changed since the last `refresh`. It outlasts a poll that fails midway.
    is_dirty: bool,
}

struct TrackedEntry {
    kind: EntryKind,
    /// Every poll examines the entry, and not only those on which its turn comes.
    is_watched: bool,
    /// The role of `weights`, kept here so that a scan of thousands need not follow each pointer.
    role: FileRole,
    seen_at: Instant,
    weights: Option<Box<Candidate>>,
    /// For a save, the other files that may hold its weights.
    fallbacks: Vec<Candidate>,
}

#[derive(Clone, Copy, PartialEq)]
enum EntryKind {
    Ignored,
    /// The entry has not been examined yet, or is a dangling link.
    Unexamined,
    File,
    /// A file with no known extension, and how it starts.
    Sniffed(Signature),
    /// A folder that holds one save, such as `checkpoint-500`.
    SaveFolder,
    /// Any other folder, with the time at which it is next searched for weights.
    OtherFolder(Instant),
}

impl Inventory {
    pub(super) fn new(folder: PathBuf, pattern: Option<EntryPattern>) -> Self {
        let (table, counts, has_marker) = Default::default();
        Self {
            folder,
            pattern,
            table,
            polls: 0,
            counts,
            has_other_folders: false,
            last_arrival: Instant::now(),
            has_marker,
            changes: 0,
            is_dirty: false,
        }
    }

    /// The files whose role is accepted. A save's folder counts as the weights in it.
    pub(super) fn files(
        &self,
        has_role: impl Fn(FileRole) -> bool,
    ) -> impl Iterator<Item = &Candidate> {
        let is_own = move |entry: &TrackedEntry| {
            has_role(entry.role) && !matches!(entry.kind, EntryKind::OtherFolder(_))
        };
        self.table
            .iter()
            .filter(move |(_, entry)| is_own(entry))
            .filter_map(|(_, entry)| entry.weights.as_deref())
    }

    pub(super) fn files_of(&self, role: FileRole) -> impl Iterator<Item = &Candidate> {
        self.files(move |own| own == role)
    }

    /// Files with no known extension count only if no file has a checkpoint's name.
    pub(super) fn checkpoints(&self) -> Vec<&Candidate> {
        let named = Vec::from_iter(self.files_of(FileRole::Checkpoint));
        if named.is_empty() { self.sniffed().collect() } else { named }
    }

    /// The files that are checkpoints by their first bytes alone.
    pub(super) fn sniffed(&self) -> impl Iterator<Item = &Candidate> {
        let sniffed = self
            .table
            .iter()
            .filter(|(_, entry)| entry.kind == EntryKind::Sniffed(Signature::Checkpoint));
        sniffed.filter_map(|(_, entry)| entry.weights.as_deref())
    }

    /// The files that count only where no usual checkpoint does, and only if they fit the model.
    pub(super) fn fallbacks(&self) -> impl Iterator<Item = &Candidate> {
        let asks_for_onnx = self.asks_for_onnx();
        self.table.iter().flat_map(move |(_, entry)| {
            let own = entry.weights.as_deref().filter(|file| match entry.role {
                FileRole::Flax => true,
                FileRole::Onnx => asks_for_onnx || fallback::is_numbered_export(file),
                _ => entry.kind == EntryKind::Sniffed(Signature::AnyData),
            });
            own.into_iter().chain(&entry.fallbacks)
        })
    }

    pub(super) fn asks_for_onnx(&self) -> bool {
        self.pattern.as_ref().is_some_and(|it| it.entry.ends_with(".onnx"))
    }

    /// The folders that are not a single save's, each with the weights last written in it.
    pub(super) fn other_folders(&self) -> impl Iterator<Item = (&str, Option<&Candidate>)> {
        let all = self.table.iter().take_while(|_| self.has_other_folders);
        let others = all.filter(|(_, entry)| matches!(entry.kind, EntryKind::OtherFolder(_)));
        others.map(|(name, entry)| (name, entry.weights.as_deref()))
    }

    /// Makes every poll examine this checkpoint and its shards, until the folder next changes.
    pub(super) fn watch(&mut self, file: &Candidate) {
        self.table.get_mut(file.entry()).into_iter().for_each(|entry| entry.is_watched = true);
        if let Some(stem) = names::stem_of_index(&file.name) {
            let shards =
                self.table.iter_mut().filter(|(name, _)| names::stem_of_shard(name) == Some(stem));
            shards.for_each(|(_, entry)| entry.is_watched = true);
        }
    }

    #[cfg(test)]
    pub(super) fn watched(&mut self) -> impl Iterator<Item = &mut bool> {
        self.table
            .iter_mut()
            .filter(|(_, entry)| entry.weights.is_some())
            .map(|(_, entry)| &mut entry.is_watched)
    }

    /// Brings the inventory up to date. If the path turns out to be a file, gives its fingerprint.
    pub(super) fn poll(&mut self) -> Result<Option<Fingerprint>> {
        let (now, is_remote) = (Instant::now(), store::is_remote(&self.folder));
        self.polls += 1;
        let period = |count: usize, limit: usize| count.div_ceil(limit).next_power_of_two();
        // A remote listing brings all files' fingerprints anyway, and each folder costs a request.
        let files_period = if is_remote { 1 } else { period(self.counts[0], OLD_FILES_PER_POLL) };
        let folders_period =
            period(self.counts[1], if is_remote { 1 } else { OLD_FOLDERS_PER_POLL });
        self.table.begin_listing();
        let (polls, pattern) = (self.polls, self.pattern.as_ref());
        let has_turn = |position: usize, period: usize| (position + polls) & (period - 1) == 0;
        let (asked, has_marker) = (HashSet::<Box<str>>::new(), [false; markers::ALL.len()]);
        let state = RefCell::new((&mut self.table, asked, has_marker));
        let contents = store::of(&self.folder)?.list(&self.folder, &|name| {
            let (table, asked, has_marker) = &mut *state.borrow_mut();
            let is_due = match table.mark_listed(name) {
                Some((position, entry)) => match entry.kind {
                    EntryKind::Ignored | EntryKind::OtherFolder(_) => false,
                    EntryKind::Unexamined => true,
                    EntryKind::SaveFolder => entry.is_watched || has_turn(position, folders_period),
                    _ => entry.is_watched || has_turn(position, files_period),
                },
                None => {
                    let is_due = is_of_interest(name, pattern);
                    let kind = if is_due { EntryKind::Unexamined } else { EntryKind::Ignored };
                    let (role, weights, seen_at) = (FileRole::Other, None, now);
                    let entry = TrackedEntry {
                        kind,
                        is_watched: true,
                        role,
                        seen_at,
                        weights,
                        fallbacks: Vec::new(),
                    };
                    table.insert(name, entry);
                    is_due
                }
            };
            if let Some(marker) = markers::ALL.iter().position(|marker| *marker == name) {
                has_marker[marker] = true;
            }
            is_due && asked.insert(name.into())
        })?;
        let (_, mut asked, has_marker) = state.into_inner();
        self.is_dirty |= self.table.end_listing() || has_marker != self.has_marker;
        self.has_marker = has_marker;
        let entries = match contents {
            PathContents::File(fingerprint) => return Ok(Some(fingerprint)),
            PathContents::Folder(entries) => entries,
        };
        entries.iter().for_each(|entry| _ = asked.remove(&*entry.name));
        asked.iter().for_each(|gone| self.record(gone, EntryKind::Unexamined, None, now));
        self.examine(entries, now)?;
        self.search_other_folders(now);
        if std::mem::take(&mut self.is_dirty) {
            self.changes += 1;
            self.refresh();
        }
        Ok(None)
    }

    fn examine(&mut self, entries: Vec<FolderEntry>, now: Instant) -> Result<()> {
        let (mut saves, part) =
            (Vec::new(), self.pattern.as_ref().and_then(|pattern| pattern.part.clone()));
        for FolderEntry { name, fingerprint } in entries {
            let Some(fingerprint) = fingerprint else {
                let by_pattern = || self.pattern.as_ref().map(|_| ParsedName::new(&name));
                if matches!(names::role(&name), FileRole::Temporary | FileRole::Companion) {
                    self.record(&name, EntryKind::Ignored, None, now);
                } else if let Some(parsed) = ParsedName::of_step_folder(&name).or_else(by_pattern) {
                    saves.push((name, parsed));
                } else {
                    self.has_other_folders = true;
                    self.record(&name, EntryKind::OtherFolder(now), None, now);
                }
                continue;
            };
            let known = self.table.get_mut(&name).and_then(|entry| entry.weights.as_ref());
            if known.is_some_and(|known| known.fingerprint.is_identical(&fingerprint)) {
                continue;
            }
            let mut file = Candidate::new(&self.folder, &name, fingerprint, now);
            if self.pattern.is_some()
                && !matches!(file.role, FileRole::Shard | FileRole::Temporary | FileRole::Onnx)
            {
                file.role = if part.is_some() { FileRole::Other } else { FileRole::Checkpoint };
            }
            if file.role == FileRole::Onnx && part.is_some() {
                file.role = FileRole::Other;
            }
            self.record(&name, EntryKind::File, Some(file), now);
        }
        let folder = self.folder.clone();
        let found = map_parallel(&saves, store::is_remote(&folder), |(name, parsed)| {
            nested::weights_of_save(&folder, name, parsed, part.as_deref(), now)
        })?;
        for ((name, _), (weights, fallbacks)) in saves.iter().zip(found) {
            self.record(name, EntryKind::SaveFolder, weights, now);
            self.record_fallbacks(name, fallbacks);
        }
        Ok(())
    }

    fn record_fallbacks(&mut self, name: &str, found: Vec<Candidate>) {
        let Some(TrackedEntry { fallbacks, .. }) = self.table.get_mut(name) else { return };
        let mut pairs = fallbacks.iter().zip(&found);
        if fallbacks.len() != found.len() || !pairs.all(|(then, now)| then.is_same_state(now)) {
            (*fallbacks, self.is_dirty) = (found, true);
        }
    }

    /// Records what an entry has turned out to be, and notes whether that is a change.
    fn record(&mut self, name: &str, kind: EntryKind, weights: Option<Candidate>, now: Instant) {
        let Some(entry) = self.table.get_mut(name) else { return };
        let is_same = match (&entry.weights, &weights) {
            (Some(then), Some(now)) => {
                then.is_same_state(now)
                    && then.fingerprint.is_identical(&now.fingerprint)
                    && then.why_unusable.is_some() == now.why_unusable.is_some()
            }
            (then, now) => then.is_none() && now.is_none(),
        };
        let was = std::mem::replace(&mut entry.kind, kind);
        if kind != EntryKind::SaveFolder {
            entry.fallbacks.clear();
        }
        if is_same && std::mem::discriminant(&was) == std::mem::discriminant(&kind) {
            return;
        }
        let mut weights = weights.map(Box::new);
        let known_since = entry.weights.as_ref().map(|then| then.seen_at);
        if let Some(file) = &mut weights {
            // A link such as `latest` dates from when it was set, even if its target is older.
            let may_be_link =
                file.parsed.recency == Recency::Latest && !names::is_standard_name(name);
            file.linked_at =
                may_be_link.then(|| store::linked_at(&self.folder.join(name))).flatten();
            if let Some(time) = file.linked_at {
                file.span = file.span.covering(WriteSpan::instant(time));
            }
            let was_rewritten = entry.weights.as_ref().is_some_and(|then| then.is_rewritten);
            file.is_rewritten =
                was_rewritten || known_since.is_some_and(|since| since < self.last_arrival);
            if file.role != FileRole::Onnx {
                self.last_arrival = now;
            }
        }
        entry.role = weights.as_ref().map_or(FileRole::Other, |file| file.role);
        (entry.weights, entry.seen_at, self.is_dirty) = (weights, now, true);
    }

    /// Other folders may hold anything in any amount, so they are searched seldom.
    fn search_other_folders(&mut self, now: Instant) {
        let all = self.table.iter().take_while(|_| self.has_other_folders);
        let mut due = Vec::from_iter(all.filter_map(|(name, entry)| match entry.kind {
            EntryKind::OtherFolder(due) if due <= now => {
                Some((!names::is_container(name), due, name.to_owned()))
            }
            _ => None,
        }));
        due.sort();
        due.truncate(MAX_SEARCHED);
        // Beside a publisher's files, no subfolder is a source of checkpoints.
        let should_search = due.is_empty()
            || !self.files_of(FileRole::Checkpoint).any(|file| file.parsed.is_published());
        let min_interval = Duration::from_secs(if store::is_remote(&self.folder) { 30 } else { 1 });
        for (_, _, name) in due {
            let started = Instant::now();
            // A folder that cannot be searched is no reason to pass over the checkpoints.
            let search = || nested::latest_weights(&self.folder, &name, now).ok().flatten();
            let weights = should_search.then(search).flatten();
            let next = Instant::now() + min_interval.max(started.elapsed() * 100);
            self.record(&name, EntryKind::OtherFolder(next), weights, now);
        }
    }

    fn refresh(&mut self) {
        self.choose_watched();
        let sharded = self.table.iter_mut().filter(|(name, entry)| {
            entry.kind == EntryKind::File
                && (entry.role == FileRole::Shard || names::stem_of_index(name).is_some())
        });
        attach_shards(sharded.filter_map(|(_, entry)| entry.weights.as_deref_mut()).collect());
        self.sniff_unknown();
    }

    fn choose_watched(&mut self) {
        let time = |entry: &TrackedEntry| {
            (entry.seen_at, entry.weights.as_ref().map(|file| file.span.end))
        };
        let class = |entry: &TrackedEntry| usize::from(entry.kind == EntryKind::SaveFolder);
        // For files and for folders, the times of the most recent entries in ascending order.
        let (mut recent, limit) = ([Vec::new(), Vec::new()], [RECENT_FILES, RECENT_FOLDERS]);
        self.counts = [0; 2];
        for (_, entry) in self.table.iter() {
            let class = class(entry);
            if class == 0 && entry.weights.is_none() {
                continue;
            }
            let (times, is_full) = (&mut recent[class], self.counts[class] >= limit[class]);
            self.counts[class] += 1;
            let is_later = |first: &(Instant, _)| entry.seen_at >= first.0 && time(entry) > *first;
            if !is_full || times.first().is_some_and(is_later) {
                times.drain(..usize::from(is_full));
                times.insert(times.partition_point(|other| *other < time(entry)), time(entry));
            }
        }
        for (name, entry) in self.table.iter_mut() {
            let is_recent =
                |first: &(Instant, _)| entry.seen_at >= first.0 && time(entry) >= *first;
            // A name with no number, such as `best.pt`, is likely to be overwritten.
            entry.is_watched = recent[class(entry)].first().is_none_or(is_recent)
                || !name.bytes().any(|byte| byte.is_ascii_digit());
        }
    }

    /// Reads the first bytes of files with no known extension. Where no file has a checkpoint's
    /// name, any of them may be the newest. Elsewhere only the latest few matter, for a warning.
    fn sniff_unknown(&mut self) {
        let has_named = self.files_of(FileRole::Checkpoint).next().is_some();
        let unknown = self
            .table
            .iter_mut()
            .filter(|(_, entry)| entry.role == FileRole::Unknown && entry.kind == EntryKind::File);
        let mut unknown: Vec<&mut TrackedEntry> = unknown.map(|(_, entry)| entry).collect();
        unknown.sort_by_key(|entry| entry.weights.as_ref().map(|file| file.span.end));
        unknown.drain(..if has_named { unknown.len().saturating_sub(MAX_SNIFFED) } else { 0 });
        let paths = Vec::from_iter(
            unknown.iter().filter_map(|entry| Some(entry.weights.as_ref()?.path.clone())),
        );
        let is_remote = store::is_remote(&self.folder);
        let found = map_parallel(&paths, is_remote, |path| Ok(signature_of(path)));
        for (entry, signature) in unknown.into_iter().zip(found.unwrap_or_default()) {
            entry.kind = EntryKind::Sniffed(signature);
        }
    }
}

fn is_of_interest(name: &str, pattern: Option<&EntryPattern>) -> bool {
    match (names::role(name), pattern) {
        (FileRole::Other, _) => false,
        (FileRole::Shard, _) | (_, None) => true,
        (_, Some(pattern)) => matches(&pattern.entry, name),
    }
}

/// Maps `work` over `all`, in parallel for a remote store, which is slow to answer.
fn map_parallel<T: Sync, U: Send>(
    all: &[T],
    is_remote: bool,
    work: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    const MAX_THREADS: usize = 16;
    let serially = |some: &[T]| some.iter().map(&work).collect::<Result<Vec<U>>>();
    if !is_remote || all.len() <= MAX_THREADS {
        return serially(all);
    }
    let interrupt = Interrupt::current();
    std::thread::scope(|scope| {
        let start = |some| {
            let (interrupt, serially) = (interrupt.clone(), &serially);
            std::thread::Builder::new()
                .spawn_scoped(scope, move || interrupt.during(|| serially(some)).0)
                .map_err(|_| some)
        };
        let mut found = Vec::new();
        for started in Vec::from_iter(all.chunks(all.len().div_ceil(MAX_THREADS)).map(start)) {
            found.extend(match started {
                Ok(thread) => thread.join().unwrap_or_else(|panic| resume_unwind(panic))?,
                Err(some) => serially(some)?,
            });
        }
        Ok(found)
    })
}
