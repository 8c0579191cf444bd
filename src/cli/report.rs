//! What commands print: the result on stdout, and progress on stderr.

use crate::error::{Error, Result, error};
use serde_json::json;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

pub(super) struct Report {
    pub(super) text: String,
    pub(super) json: serde_json::Value,
    /// The figures are printed all the same.
    pub(super) failure: Option<Error>,
}

impl Report {
    pub(super) fn new(text: String, json: serde_json::Value) -> Self {
        Self { text, json, failure: None }
    }

    /// For a command that has nothing to show but its failure.
    pub(super) fn of_failure(cause: Error) -> Self {
        Self { text: String::new(), json: json!({}), failure: Some(cause) }
    }

    /// The object, with the failure in it.
    pub(super) fn json_line(&mut self) -> String {
        if let Some(cause) = &self.failure {
            let kind = format!("{:?}", cause.kind());
            self.json["error"] = json!({"kind": kind, "message": cause.to_string()});
        }
        self.json.to_string()
    }

    pub(super) fn print(mut self, as_json: bool) -> Result<()> {
        let text = if as_json { self.json_line() } else { printable(self.text.trim_end()) };
        match writeln!(io::stdout(), "{text}") {
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
                Err(error!(Io, "cannot print: {cause}"))
            }
            _ => self.failure.map_or(Ok(()), Err),
        }
    }
}

/// Names come from files, and must not be able to send a terminal commands.
pub(super) fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() && c != '\n' { char::REPLACEMENT_CHARACTER } else { c })
        .collect()
}

/// One line that is rewritten on a terminal, and an occasional new line in a log.
pub(super) struct Progress {
    is_terminal: bool,
    last: Instant,
}

impl Progress {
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

    /// A line that stays.
    pub(super) fn note(&self, line: &str) {
        self.write(line, "\n");
    }

    fn write(&self, line: &str, end: &str) {
        let clear = if self.is_terminal { "\r\x1b[K" } else { "" };
        write!(io::stderr(), "{clear}{}{end}", printable(line)).ok();
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.write("", "");
    }
}
