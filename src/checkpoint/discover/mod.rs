//! Finding the newest checkpoint of a location, from evidence.
//!
//! An `Inventory` knows what a folder holds. `series` and `order` weigh the names against the times,
//! and `decision` adds what the folder's markers say. One restore and a follower alike ask a
//! [`Location`].

mod candidate;
mod context;
mod decision;
mod inventory;
mod listing;
mod location;
pub(crate) mod markers;
mod meaning;
pub(super) mod names;
mod nested;
mod order;
mod passed_over;
mod place;
#[cfg(feature = "rollout")]
pub(crate) mod recovery;
mod roll;
mod series;
#[cfg(test)]
mod tests;
mod tokens;

pub(crate) use candidate::Candidate;
pub(crate) use listing::{Listing, Query};
pub(crate) use location::Location;

use super::read::formats::{SIGNATURE, looks_like_checkpoint};
use super::read::reader::Found;
use super::read::shards::History;
use super::{Binding, Reader, Variables, store};
use crate::error::{Error, ErrorKind, Result, error};
use std::path::Path;

/// The variables that a checkpoint is for, and the rules for its names.
pub(crate) type Wanted<'a> = (&'a Variables, &'a Binding);

/// The file that a path stands for: itself, or a folder's newest.
pub(crate) fn find(path: &Path, query: &Query<'_>) -> Result<Found<'static>> {
    /// A writer that never rests must not keep a caller for ever.
    const MOST_TRIES: usize = 4;
    // TensorFlow's checkpoints go by several names.
    let path =
        markers::folder_of_state_file(path).or(names::index_of_data(path)).unwrap_or(path.into());
    let missing = match store::of(&path)?.open(&path) {
        Ok(Some(blob)) => {
            let step = place::step_in_path(&path);
            return Ok(Found { path, blob, step, history: History::default() });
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
        let outcome = match (&listing.objection, listing.newer.first(), listing.complaint()) {
            (None, Some(newest), _) => newest.open(History::default()),
            (_, _, Some(complaint)) => return Err(complaint),
            (_, _, None) => {
                listing.wait_out()?;
                Err(error!(Incomplete, "{} is being written to; try again", path.display()))
            }
        };
        // Retention may have removed the newest since, for a newer one.
        let may_pass =
            |cause: &Error| matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::Incomplete);
        if tries == MOST_TRIES || !outcome.as_ref().is_err_and(may_pass) {
            return outcome;
        }
    }
}

impl Candidate {
    pub(crate) fn open<'a>(&self, history: History<'a>) -> Result<Found<'a>> {
        let blob = store::of(&self.path)?.open(&self.path)?;
        let blob =
            blob.ok_or_else(|| error!(NotFound, "{} is no longer a file", self.path.display()))?;
        // A link such as `latest` leads to a name that says more.
        let step = self.place.step.or_else(|| place::step_in_path(&store::resolved(&self.path)));
        Ok(Found { path: self.path.clone(), blob, step, history })
    }
}

/// Why a file can never be restored as it is, if its header shows that: it is of another kind, or
/// has other names or shapes than are wanted.
pub(crate) fn misfit(path: &Path, wanted: Option<Wanted<'_>>) -> Option<Error> {
    match (Reader::peek(path), wanted) {
        (Ok((catalog, _)), Some((variables, binding))) => {
            binding.bind(variables, catalog).err().map(|cause| cause.context(path.display()))
        }
        (Ok(_), None) => None,
        (Err(cause), _) => Some(cause).filter(|cause| cause.kind() == ErrorKind::Unsupported),
    }
}

/// Whether a file's first bytes are a checkpoint's. One that may not be read is none.
fn sniff(path: &Path) -> bool {
    store::read_start(path, SIGNATURE)
        .is_ok_and(|start| start.is_some_and(|start| looks_like_checkpoint(&start)))
}
