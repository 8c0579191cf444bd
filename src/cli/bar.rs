//! A progress bar on a terminal, and an occasional plain line in a log.

use super::report::Progress;
use indicatif::{ProgressBar, ProgressStyle};
use std::time::Duration;

pub(super) struct Bar {
    /// It hides itself where stderr is no terminal.
    bar: ProgressBar,
    log: Progress,
}

impl Bar {
    pub(super) fn new(length: u64) -> Self {
        let style =
            ProgressStyle::with_template("{wide_bar} {msg}").expect("the template is fixed");
        Self { bar: ProgressBar::new(length).with_style(style), log: Progress::new() }
    }

    /// The line stays under 80 columns, to leave the bar some.
    pub(super) fn update(&mut self, position: u64, line: impl FnOnce() -> String) {
        if self.bar.is_hidden() {
            return self.log.update(line);
        }
        self.bar.set_position(position);
        self.bar.set_message(line());
    }

    /// A line that stays.
    pub(super) fn note(&self, line: &str) {
        self.bar.suspend(|| self.log.note(line));
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// The rate and the time left, as in `8.4/s  3m07s left`.
pub(super) fn pace(done: u64, left: u64, elapsed: Duration) -> String {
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
            assert_eq!(pace(done, left, Duration::from_secs(10)), text);
        }
    }
}
