//! The entries of a large folder that a follower has left behind, so that a look costs little more
//! than reading their names.
//!
//! They are still examined, a few at each look. If one has changed, or anything else is out of the
//! ordinary, the whole folder is examined again.

use super::is_index;
use super::roll::Roll;
use crate::checkpoint::Fingerprint;
use crate::checkpoint::discover::candidate::Candidate;
use crate::checkpoint::discover::names;
use crate::checkpoint::discover::survey::highest_subfolders;
use crate::checkpoint::store::{self, Entry, Look};
use crate::error::Result;
use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::HashSet;
use std::path::Path;

/// Up to this many entries, all are examined at each look.
const MOST_IN_SMALL_FOLDER: usize = 128;
/// At most this many retired ones are, on average.
const MOST_RECHECKED: usize = 128;
/// The files that changed last are the likeliest to change again.
const RECENT: usize = 8;

#[derive(Default)]
pub(super) struct Retired {
    /// With no fingerprint for what matters only by its name.
    roll: Roll<Option<Fingerprint>>,
    /// Those that retired checkpoints are of.
    networks: HashSet<String>,
    looks: usize,
    /// The last look cannot be believed without them.
    pub(super) are_needed: bool,
}

impl Retired {
    /// As [`Store::look`](store::Store::look), without the retired entries.
    pub(super) fn look(&mut self, folder: &Path, wanted: &dyn Fn(&str) -> bool) -> Result<Look> {
        let store = store::of(folder)?;
        if self.roll.len() == 0 {
            return store.look(folder, wanted);
        }
        self.looks += 1;
        // A remote listing brings all fingerprints anyway.
        let period = match store::is_remote(folder) {
            true => 1,
            false => self.roll.len().div_ceil(MOST_RECHECKED).next_power_of_two(),
        };
        self.roll.begin_listing();
        let (now, roll) = (self.looks, RefCell::new(&mut self.roll));
        let mut look = store.look(folder, &|name| {
            let mut roll = roll.borrow_mut();
            if let Some((position, fingerprint)) = roll.call(name) {
                return fingerprint.is_some() && (position + now) & (period - 1) == 0;
            }
            let is_wanted = wanted(name);
            if !is_wanted {
                roll.insert(name, None);
            }
            is_wanted
        })?;
        self.roll.end_listing();
        if let Look::Folder(entries) = &mut look {
            entries.retain(|entry| {
                let then = self.roll.get(&entry.name);
                self.are_needed |= then.is_some_and(|then| *then != entry.fingerprint);
                then.is_none()
            });
        }
        Ok(look)
    }

    pub(super) fn need_if(&mut self, is_unusual: bool) {
        self.are_needed |= is_unusual && self.roll.len() > 0;
    }

    /// Whether a retired checkpoint could be another network's at the same step.
    pub(super) fn may_clash_with(&self, one: &Candidate) -> bool {
        network(one).is_some_and(|own| self.networks.iter().any(|other| other != own))
    }

    /// Retires what is neither `current` nor needed to judge the next arrival.
    pub(super) fn extend<'a>(
        &mut self,
        entries: &[Entry],
        older: &'a [Candidate],
        current: impl Iterator<Item = &'a Path>,
    ) {
        if self.roll.len() + entries.len() <= MOST_IN_SMALL_FOLDER {
            return;
        }
        // That there are any of these kinds changes how a folder is read.
        let lasts = [Candidate::is_published, is_index].map(|is_of_kind| {
            older.iter().filter(|one| is_of_kind(one)).max_by_key(|one| &one.place.rank)
        });
        let paths = current.chain(lasts.into_iter().flatten().map(|one| &*one.path));
        let mut kept: HashSet<&str> = paths.filter_map(file_name).collect();
        kept.extend(highest_subfolders(entries).into_iter().map(|(_, name)| name));
        let mut by_time: Vec<&Entry> = entries.iter().collect();
        by_time.sort_by_key(|entry| Reverse(entry.fingerprint.map(|one| one.modified)));
        let files = by_time.iter().filter(|entry| entry.fingerprint.is_some());
        kept.extend(files.take(RECENT).map(|entry| entry.name.as_str()));

        // A name with no number, such as `best.pt`, is there to be written again.
        let is_old = |name: &str| !kept.contains(name) && name.contains(char::is_numeric);
        let all = || entries.iter().map(|entry| entry.name.as_str());
        let mut stems: HashSet<&str> = all().filter_map(names::stem_of_index).collect();
        for stem in all().filter(|name| !is_old(name)).filter_map(names::stem_of_index) {
            stems.remove(stem);
        }
        for Entry { name, fingerprint } in entries {
            // Shards go with their index, whose state they are a part of.
            if names::stem_of_shard(name).map_or_else(|| is_old(name), |of| stems.contains(of)) {
                self.roll.insert(name, *fingerprint);
            }
        }
        let is_retired = |one: &&Candidate| file_name(&one.path).is_some_and(is_old);
        self.networks.extend(older.iter().filter(is_retired).filter_map(network).map(String::from));
    }

    pub(super) fn into_files(self) -> impl Iterator<Item = (Box<str>, Fingerprint)> {
        self.roll.into_iter().filter_map(|(name, fingerprint)| Some((name, fingerprint?)))
    }
}

fn file_name(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()
}

fn network(one: &Candidate) -> Option<&str> {
    one.place.network().filter(|_| !one.place.rank.is_empty())
}
