//! Resumes training from a folder whose newest checkpoints may be damaged.

use super::{Location, Query};
use crate::error::{Error, ErrorKind, Result};
use std::path::{Path, PathBuf};

pub(crate) struct Resumed {
    /// Why the newest checkpoint was not the one used, if it was not.
    pub(crate) note: Option<String>,
}

/// A folder's checkpoints, newest first. A folder that does not exist has none.
pub(crate) fn checkpoints_in(folder: &Path) -> Result<Vec<PathBuf>> {
    const MAX_TRIED: usize = 32;
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let listing = Location::new(folder).own_files_only().list(&Query {
        limit: MAX_TRIED,
        obeys_hold: false,
        takes_fallbacks: false,
        ..Query::default()
    })?;
    let found = match listing.refusal {
        Some(refusal) if refusal.kind() == ErrorKind::Mismatch && listing.newer.is_empty() => {
            return Err(refusal);
        }
        _ => listing.newer,
    };
    Ok(found.into_iter().map(|candidate| candidate.path).collect())
}

/// Calls `resume`, which gives the step, on each checkpoint until it succeeds. `None` means none
/// exist.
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
            // A missing file is reported before a damaged one, since a retry may find its
            // successor.
            NotFound => damage = Some(cause),
            Corrupt | Incomplete | NonFinite => damage = damage.or(Some(cause)),
            Mismatch => return Err(cause),
            _ => return Err(cause.context("cannot resume")),
        }
    }
    let advice = "every checkpoint is damaged, so remove them to start afresh";
    damage.map_or(Ok(None), |cause| Err(cause.context(advice)))
}
