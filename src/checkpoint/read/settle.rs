//! Making sure that a file with no checksums has been written to its end.
//!
//! A writer that overwrites in place leaves, at every moment, a file that parses.

use super::window::Files;
use crate::checkpoint::store::timeline::COPY_GAP;
use crate::error::{Result, ensure};
use crate::files::Writers;
use crate::interrupt::wait_until;
use std::time::Duration;

/// Where nothing says that the writer is done, its files must have been left alone for this long.
pub(super) const QUIET: Duration = Duration::from_secs(1);

impl Files<'_> {
    /// Refuses files that are open for writing. Gives how long they must have gone unchanged.
    pub(super) fn check_writers(&mut self) -> Result<Duration> {
        let (mut quiet, is_recent) = (Duration::ZERO, self.unchanged_for() < QUIET);
        for file in 0..self.count() {
            // A write sets both times alike, so a later change was the writer's rename or `utime`.
            let found = self.fingerprint(file);
            let needs_proof = is_recent && found.changed <= found.modified;
            let mut writers = Writers::Open;
            // A child that the writer has just started has the descriptor until its `exec`.
            wait_until(COPY_GAP, || {
                writers = match self.blob(file) {
                    blob if needs_proof => blob.writers(),
                    blob => {
                        if blob.has_writer() {
                            Writers::Open
                        } else {
                            Writers::Unknown
                        }
                    }
                };
                if writers == Writers::Open {
                    self.check_unchanged().map(|()| false)
                } else {
                    Ok(true)
                }
            })?;
            ensure!(
                writers != Writers::Open,
                Incomplete,
                "{} is open for writing; it can be read once its writer has closed it",
                self.describe(file)
            );
            if writers == Writers::Unknown && needs_proof {
                quiet = QUIET;
            }
        }
        Ok(quiet)
    }

    pub(super) fn has_writer(&mut self) -> bool {
        (0..self.count()).any(|file| self.blob(file).has_writer())
    }

    /// Waits until no file has changed for this long, and fails as soon as one does.
    pub(super) fn wait_for_quiet(&self, duration: Duration) -> Result<()> {
        if duration.is_zero() {
            return Ok(());
        }
        let left = duration.saturating_sub(self.unchanged_for());
        if !left.is_zero() {
            wait_until(left, || self.check_unchanged().map(|()| false))?;
        }
        Ok(())
    }

    pub(super) fn unchanged_for(&self) -> Duration {
        self.fingerprints().map(|file| file.unchanged_for()).min().unwrap_or_default()
    }
}
