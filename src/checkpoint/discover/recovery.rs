//! Going on from a folder whose newest checkpoints may be damaged.

use super::{Location, Query};
use crate::error::{Error, ErrorKind, Result};
use std::path::{Path, PathBuf};

pub(crate) struct Resumed {
    /// Why it was not from the newest, if it was not.
    pub(crate) note: Option<String>,
}

/// Newest first. A folder that does not exist has none.
pub(crate) fn checkpoints_in(folder: &Path) -> Result<Vec<PathBuf>> {
    const MOST: usize = 32;
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let listing = Location::new(folder).own_files_only().list(&Query {
        most: MOST,
        obeys_hold: false,
        ..Query::default()
    })?;
    let found = match listing.objection {
        Some(objection) if objection.kind() == ErrorKind::Mismatch && listing.newer.is_empty() => {
            return Err(objection);
        }
        _ => listing.newer,
    };
    Ok(found.into_iter().map(|candidate| candidate.path).collect())
}

/// Tries each checkpoint until `resume` takes one, and gives its step. `None` if there are none.
pub(crate) fn resume_newest(
    folder: &Path,
    mut resume: impl FnMut(&Path) -> Result<u64>,
) -> Result<Option<Resumed>> {
    use ErrorKind::{Corrupt, Incomplete, Mismatch, NonFinite, NotFound};
    let mut damage: Option<Error> = None;
    for path in checkpoints_in(folder)? {
        let cause = match resume(&path) {
            Ok(step) => {
                let note = damage.map(|cause| format!("went back to step {step}: {cause}"));
                return Ok(Some(Resumed { note }));
            }
            Err(cause) => cause,
        };
        match cause.kind() {
            // It outranks damage, since another look may find its successor.
            NotFound => damage = Some(cause),
            Corrupt | Incomplete | NonFinite => damage = damage.or(Some(cause)),
            Mismatch => return Err(cause),
            _ => return Err(cause.context("cannot resume")),
        }
    }
    let hopeless = "every checkpoint is damaged, so remove them to start afresh";
    damage.map_or(Ok(None), |cause| Err(cause.context(hopeless)))
}
