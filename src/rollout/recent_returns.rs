//! The mean return of the latest episodes.

use std::collections::VecDeque;

pub(crate) struct RecentReturns {
    returns: VecDeque<f32>,
    window: usize,
}

impl RecentReturns {
    /// The window is the usual 100 episodes, or one for each environment if that is more.
    pub(crate) fn new(envs: usize) -> Self {
        Self { returns: VecDeque::with_capacity(envs.max(100)), window: envs.max(100) }
    }

    pub(crate) fn add(&mut self, returns: &[f32]) {
        for &total in returns {
            if self.returns.len() == self.window {
                self.returns.pop_front();
            }
            self.returns.push_back(total);
        }
    }

    /// The mean is `None` until an episode has ended.
    pub(crate) fn mean(&self) -> Option<f64> {
        let sum: f64 = self.returns.iter().map(|&total| f64::from(total)).sum();
        (!self.returns.is_empty()).then(|| sum / self.returns.len() as f64)
    }
}
