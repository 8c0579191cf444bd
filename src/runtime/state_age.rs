//! Which weights a session's state goes back to.

use super::Version;

/// The version of the first run since each environment's state was zeroed.
#[derive(Default)]
pub(super) struct StateAge {
    oldest: Option<Version>,
    /// Per environment, once one has been reset alone. `None` stands for the next run's version.
    starts: Vec<Option<Version>>,
}

impl StateAge {
    pub(super) fn reset(&mut self) {
        self.oldest = None;
        self.starts.clear();
    }

    pub(super) fn reset_environment(&mut self, environment: usize, count: usize) {
        self.starts.resize(count, self.oldest);
        self.starts[environment] = None;
        self.oldest = None;
    }

    /// Notes a run, and gives the oldest version that its state rests on.
    #[inline]
    pub(super) fn after_run(&mut self, version: Version) -> Version {
        *self.oldest.get_or_insert_with(|| {
            let starts = self.starts.iter_mut().map(|start| *start.get_or_insert(version));
            starts.min().unwrap_or(version)
        })
    }
}
