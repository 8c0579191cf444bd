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
        let mut quiet = Duration::ZERO;
        for file in 0..self.count() {
            let mut writers = Writers::Open;
            // A child that the writer has just started has the descriptor until its `exec`.
            wait_until(COPY_GAP, || {
                writers = self.writers(file);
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
            // A write sets both times alike, so a later change was the writer's rename or `utime`.
            let found = self.fingerprint(file);
            if writers == Writers::Unknown && found.changed <= found.modified {
                quiet = QUIET;
            }
        }
        Ok(quiet)
    }

    pub(super) fn has_writer(&mut self) -> bool {
        (0..self.count()).any(|file| self.writers(file) == Writers::Open)
    }

    /// Waits until no file has changed for this long, and fails as soon as one does.
    pub(super) fn wait_for_quiet(&self, duration: Duration) -> Result<()> {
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
