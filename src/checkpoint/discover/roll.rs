//! A set of names that is checked against one listing of a folder after another.
//!
//! A folder gives its names in much the same order each time. So they are kept in that order, and
//! most are found by one comparison, in a fraction of the time that hashing them would take.

use std::collections::HashMap;
use std::ops::Range;

pub(super) struct Roll<T> {
    rows: Vec<Row<T>>,
    /// The rows' names, one after another, so that a listing reads them in order.
    names: String,
    positions: HashMap<Box<str>, usize>,
    /// The row that is expected next.
    cursor: usize,
    /// Counts the calls.
    clock: u64,
    /// When the last whole listing began, and the one that is under way.
    began: [u64; 2],
    /// How many names are on the roll.
    listed: usize,
    /// Those of this listing: the names that were found, and found out of turn.
    found: usize,
    surprises: usize,
}

struct Row<T> {
    name: Range<usize>,
    value: T,
    called_at: u64,
}

impl<T> Default for Roll<T> {
    fn default() -> Self {
        let (rows, names, positions, began) = Default::default();
        Self {
            rows,
            names,
            positions,
            cursor: 0,
            clock: 0,
            began,
            listed: 0,
            found: 0,
            surprises: 0,
        }
    }
}

impl<T> Roll<T> {
    /// With the few that have gone and are not yet cleared away.
    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn insert(&mut self, name: &str, value: T) {
        self.positions.insert(name.into(), self.rows.len());
        self.rows.push(Row { name: append(&mut self.names, name), value, called_at: self.clock });
        (self.listed, self.found) = (self.listed + 1, self.found + 1);
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.positions.get(name).copied().filter(|&at| self.rows[at].called_at >= self.began[0])
    }

    pub(super) fn get_mut(&mut self, name: &str) -> Option<&mut T> {
        self.position(name).map(|at| &mut self.rows[at].value)
    }

    pub(super) fn begin_listing(&mut self) {
        self.clock += 1;
        (self.cursor, self.began[1], self.found, self.surprises) = (0, self.clock, 0, 0);
    }

    /// Notes that a name is in the listing. Gives its position and value, if it is on the roll.
    pub(super) fn call(&mut self, name: &str) -> Option<(usize, &mut T)> {
        let is_next = |row: &Row<T>| {
            self.names.as_bytes()[row.name.clone()] == *name.as_bytes()
                && row.called_at >= self.began[0]
        };
        if !self.rows.get(self.cursor).is_some_and(is_next) {
            self.cursor = self.position(name)?;
            self.surprises += 1;
        }
        let (position, row) = (self.cursor, &mut self.rows[self.cursor]);
        (self.cursor, self.clock, self.found) = (position + 1, self.clock + 1, self.found + 1);
        row.called_at = self.clock;
        Some((position, &mut row.value))
    }

    /// The names that it lacked are off the roll from now on. Says whether there were any.
    pub(super) fn end_listing(&mut self) -> bool {
        let has_lost = std::mem::replace(&mut self.listed, self.found) > self.found;
        self.began[0] = self.began[1];
        let disorder = self.rows.len().saturating_sub(self.found) + self.surprises;
        if disorder > self.rows.len() / 16 {
            self.rows.retain(|row| row.called_at >= self.began[0]);
            self.rows.sort_by_key(|row| row.called_at);
            let (former, mut positions) = (std::mem::take(&mut self.names), HashMap::new());
            for (position, row) in self.rows.iter_mut().enumerate() {
                let name = &former[row.name.clone()];
                positions.insert(name.into(), position);
                row.name = append(&mut self.names, name);
            }
            self.positions = positions;
        }
        has_lost
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &T)> {
        let listed = self.rows.iter().filter(|row| row.called_at >= self.began[0]);
        listed.map(|row| (&self.names[row.name.clone()], &row.value))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (&str, &mut T)> {
        let listed = self.rows.iter_mut().filter(|row| row.called_at >= self.began[0]);
        listed.map(|row| (&self.names[row.name.clone()], &mut row.value))
    }
}

fn append(names: &mut String, name: &str) -> Range<usize> {
    names.push_str(name);
    names.len() - name.len()..names.len()
}
