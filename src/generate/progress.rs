//! A line on the terminal that shows how far a long call is.

use std::fmt;
use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

const QUIET_TIME: Duration = Duration::from_secs(2);

pub(super) struct ProgressLine {
    started: Instant,
    is_shown: bool,
}

impl ProgressLine {
    pub(super) fn new() -> Self {
        Self { started: Instant::now(), is_shown: false }
    }

    /// Shows nothing during a short call, or where stderr is no terminal.
    pub(super) fn update(&mut self, what: fmt::Arguments, count: usize, unit: &str) {
        let elapsed = self.started.elapsed();
        if elapsed >= QUIET_TIME && stderr().is_terminal() {
            let rate = count as f64 / elapsed.as_secs_f64();
            write!(stderr(), "\r\x1b[K{what}, {count} {unit}, {rate:.0}/s").ok();
            self.is_shown = true;
        }
    }

    pub(super) fn clear(&mut self) {
        if std::mem::take(&mut self.is_shown) {
            write!(stderr(), "\r\x1b[K").ok();
        }
    }
}
