//! A map from the names in a folder, which is compared with one listing after another.
//!
//! A folder lists its names in much the same order each time. So they are kept in that order, and
//! most are found by one comparison, in a fraction of the time that hashing them would take.

use std::collections::HashMap;
use std::ops::Range;

pub(super) struct NameTable<T> {
    rows: Vec<NameRow<T>>,
    /// The rows' names, one after another, so that a listing reads them in order.
    names: String,
    positions: HashMap<Box<str>, usize>,
    /// Rises with each name that is listed.
    clock: u64,
    /// The clock when the last complete listing began. Rows that were listed earlier are gone.
    valid_since: u64,
    /// How many names the table holds.
    count: usize,
    listing: CurrentListing,
}

#[derive(Default)]
struct CurrentListing {
    began: u64,
    /// The row that is expected next.
    cursor: usize,
    found: usize,
    out_of_order: usize,
}

struct NameRow<T> {
    name: Range<usize>,
    value: T,
    listed_at: u64,
}

impl<T> Default for NameTable<T> {
    fn default() -> Self {
        let (rows, names, positions, listing) = Default::default();
        Self { rows, names, positions, clock: 0, valid_since: 0, count: 0, listing }
    }
}

impl<T> NameTable<T> {
    /// The number of rows, counting the few that are gone but not yet cleared away.
    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn insert(&mut self, name: &str, value: T) {
        self.positions.insert(name.into(), self.rows.len());
        let name = append(&mut self.names, name);
        self.rows.push(NameRow { name, value, listed_at: self.clock });
        (self.count, self.listing.found) = (self.count + 1, self.listing.found + 1);
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.positions.get(name).copied().filter(|&at| self.rows[at].listed_at >= self.valid_since)
    }

    pub(super) fn get_mut(&mut self, name: &str) -> Option<&mut T> {
        self.position(name).map(|at| &mut self.rows[at].value)
    }

    pub(super) fn begin_listing(&mut self) {
        self.clock += 1;
        self.listing = CurrentListing { began: self.clock, ..CurrentListing::default() };
    }

    /// Notes that the listing has a name. Gives its position and value, if the table has it too.
    pub(super) fn mark_listed(&mut self, name: &str) -> Option<(usize, &mut T)> {
        let is_next = |row: &NameRow<T>| {
            self.names.as_bytes()[row.name.clone()] == *name.as_bytes()
                && row.listed_at >= self.valid_since
        };
        if !self.rows.get(self.listing.cursor).is_some_and(is_next) {
            self.listing.cursor = self.position(name)?;
            self.listing.out_of_order += 1;
        }
        let (position, row) = (self.listing.cursor, &mut self.rows[self.listing.cursor]);
        (self.listing.cursor, self.listing.found) = (position + 1, self.listing.found + 1);
        self.clock += 1;
        row.listed_at = self.clock;
        Some((position, &mut row.value))
    }

    /// Drops the names that the listing lacked, and says whether there were any.
    pub(super) fn end_listing(&mut self) -> bool {
        let has_dropped =
            std::mem::replace(&mut self.count, self.listing.found) > self.listing.found;
        self.valid_since = self.listing.began;
        let disorder =
            self.rows.len().saturating_sub(self.listing.found) + self.listing.out_of_order;
        if disorder > self.rows.len() / 16 {
            self.rows.retain(|row| row.listed_at >= self.valid_since);
            self.rows.sort_by_key(|row| row.listed_at);
            let (former, mut positions) = (std::mem::take(&mut self.names), HashMap::new());
            for (position, row) in self.rows.iter_mut().enumerate() {
                let name = &former[row.name.clone()];
                positions.insert(name.into(), position);
                row.name = append(&mut self.names, name);
            }
            self.positions = positions;
        }
        has_dropped
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &T)> {
        let listed = self.rows.iter().filter(|row| row.listed_at >= self.valid_since);
        listed.map(|row| (&self.names[row.name.clone()], &row.value))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (&str, &mut T)> {
        let listed = self.rows.iter_mut().filter(|row| row.listed_at >= self.valid_since);
        listed.map(|row| (&self.names[row.name.clone()], &mut row.value))
    }
}

fn append(names: &mut String, name: &str) -> Range<usize> {
    names.push_str(name);
    names.len() - name.len()..names.len()
}
