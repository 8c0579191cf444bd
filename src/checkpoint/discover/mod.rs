//! Finds the newest checkpoint of a location. A restore and a follower both ask a [`Location`].
//!
//! It keeps an `inventory` of each folder, whose names `parsed_name` reads. `series` finds the
//! newest among names that differ only in their numbers, `order` compares the series, and
//! `decision` applies the folder's markers and gives a [`Listing`].

mod candidate;
mod decision;
mod facts;
mod fallback;
mod inventory;
mod level;
mod listing;
mod location;
pub(crate) mod markers;
mod name_table;
pub(crate) mod names;
mod nested;
mod numbers;
mod order;
mod parsed_name;
mod passed_over;
pub(crate) mod recovery;
mod series;
#[cfg(test)]
mod tests;
mod tokens;

pub(crate) use candidate::Candidate;
pub(crate) use facts::incompatibility;
pub(crate) use listing::{Listing, Query};
pub(crate) use location::Location;

use super::read::reader::FoundFile;
use super::read::shards::ShardHistory;
use super::store;
use crate::error::{Error, ErrorKind, Result, error};
use std::path::Path;

/// Opens the checkpoint that a path means: the file itself, or a folder's newest.
pub(crate) fn find(path: &Path, query: &Query<'_>) -> Result<FoundFile<'static>> {
    /// Without a limit, a writer that never pauses would keep the caller here for ever.
    const MAX_TRIES: usize = 4;
    // A TensorFlow checkpoint may be named by its state file or by one of its data files.
    let path =
        markers::folder_of_state_file(path).or(names::index_of_data(path)).unwrap_or(path.into());
    let missing = match store::of(&path)?.open(&path) {
        Ok(Some(blob)) => {
            let step = parsed_name::step_in_path(&path);
            return Ok(FoundFile { path, blob, step, history: ShardHistory::default() });
        }
        Ok(None) => None,
        Err(cause) if cause.kind() == ErrorKind::NotFound => Some(cause),
        Err(cause) => return Err(cause),
    };
    let (mut location, mut tries) = (Location::new(&path), 0);
    loop {
        tries += 1;
        let listing = location.list(query).map_err(|cause| {
            missing.clone().filter(|_| cause.kind() == ErrorKind::NotFound).unwrap_or(cause)
        })?;
        let outcome = match (&listing.refusal, listing.newer.first(), listing.problem()) {
            (None, Some(newest), _) => newest.open(ShardHistory::default()),
            (_, _, Some(problem)) => return Err(problem),
            (_, _, None) => {
                listing.wait_for_expiry()?;
                Err(error!(Incomplete, "{} is being written to; try again", path.display()))
            }
        };
        // Retention may have removed the newest checkpoint since the listing, for a newer one.
        let is_transient =
            |cause: &Error| matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::Incomplete);
        if tries == MAX_TRIES || !outcome.as_ref().is_err_and(is_transient) {
            return outcome;
        }
    }
}
