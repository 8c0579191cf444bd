//! Progress on stderr: redrawn in place on a terminal, and an occasional plain line in a log.

use super::report::printable;
use indicatif::{ProgressBar, ProgressStyle};
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

/// One line that is rewritten on a terminal, and an occasional new line in a log.
pub(super) struct StatusLine {
    is_terminal: bool,
    last: Instant,
}

impl StatusLine {
    pub(super) fn new() -> Self {
        Self { is_terminal: io::stderr().is_terminal(), last: Instant::now() }
    }

    pub(super) fn update(&mut self, line: impl FnOnce() -> String) {
        let interval =
            if self.is_terminal { Duration::from_millis(200) } else { Duration::from_secs(10) };
        if self.last.elapsed() >= interval {
            self.last = Instant::now();
            self.write(&line(), if self.is_terminal { "" } else { "\n" });
        }
    }

    /// Prints a line that is not overwritten.
    pub(super) fn note(&self, line: &str) {
        self.write(line, "\n");
    }

    fn write(&self, line: &str, end: &str) {
        let clear = if self.is_terminal { "\r\x1b[K" } else { "" };
        write!(io::stderr(), "{clear}{}{end}", printable(line)).ok();
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.write("", "");
    }
}

pub(super) struct StatusBar {
    /// The bar hides itself where stderr is no terminal, and `log` is used.
    bar: ProgressBar,
    log: StatusLine,
}

impl StatusBar {
    pub(super) fn new(length: u64) -> Self {
        let style =
            ProgressStyle::with_template("{wide_bar} {msg}").expect("the template is fixed");
        Self { bar: ProgressBar::new(length).with_style(style), log: StatusLine::new() }
    }

    /// `line` should stay under 80 columns, to leave room for the bar.
    pub(super) fn update(&mut self, position: u64, line: impl FnOnce() -> String) {
        if self.bar.is_hidden() {
            return self.log.update(line);
        }
        self.bar.set_position(position);
        self.bar.set_message(line());
    }

    /// Prints a line that is not overwritten.
    pub(super) fn note(&self, line: &str) {
        self.bar.suspend(|| self.log.note(line));
    }
}

impl Drop for StatusBar {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// The rate and the time left, as in `8.4/s  3m07s left`.
pub(super) fn rate_and_eta(done: u64, left: u64, elapsed: Duration) -> String {
    if done == 0 {
        return "starting".into();
    }
    let rate = done as f64 / elapsed.as_secs_f64();
    let left = match (left as f64 / rate).ceil() as u64 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ ..360_000 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d", seconds / 86_400),
    };
    match rate {
        ..100.0 => format!("{rate:.1}/s  {left} left"),
        ..1e4 => format!("{rate:.0}/s  {left} left"),
        _ => format!("{:.0}k/s  {left} left", rate / 1e3),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pace_is_short() {
        let cases = [
            (0, 5, "starting"),
            (84, 84, "8.4/s  10s left"),
            (5000, 93_500, "500/s  3m07s left"),
            (1, 726, "0.1/s  2h01m left"),
            (250_000, 25_000 * 86_400 * 9, "25k/s  9d left"),
        ];
        for (done, left, text) in cases {
            assert_eq!(rate_and_eta(done, left, Duration::from_secs(10)), text);
        }
    }
}
