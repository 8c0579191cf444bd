//! Printing a command's result, as text or as JSON.

use crate::error::{Error, Result, error};
use serde_json::json;
use std::io::{self, Write};

pub(super) struct Report {
    pub(super) text: String,
    pub(super) json: serde_json::Value,
    /// The command has failed, and its figures are printed all the same.
    pub(super) failure: Option<Error>,
    /// `watch` and `supervise` pass on how their command ended.
    pub(super) exit_code: u8,
}

impl Report {
    pub(super) fn new(text: String, json: serde_json::Value) -> Self {
        Self { text, json, failure: None, exit_code: 0 }
    }

    /// The report of a command that has nothing to show but its failure.
    pub(super) fn of_failure(cause: Error) -> Self {
        Self { failure: Some(cause), ..Self::new(String::new(), json!({})) }
    }

    /// The JSON object, with any failure under `error`.
    pub(super) fn json_line(&mut self) -> String {
        if let Some(cause) = &self.failure {
            let kind = format!("{:?}", cause.kind());
            self.json["error"] = json!({"kind": kind, "message": cause.to_string()});
        }
        self.json.to_string()
    }

    /// With `wraps_command`, stdout belongs to another program, so text goes to stderr.
    pub(super) fn print(mut self, as_json: bool, wraps_command: bool) -> Result<u8> {
        let text = if as_json { self.json_line() } else { printable(self.text.trim_end()) };
        let printed = match (wraps_command, as_json) {
            (false, _) => writeln!(io::stdout(), "{text}"),
            // The other program may have left its last line open.
            (true, true) => writeln!(io::stdout(), "\n{text}"),
            (true, false) => writeln!(io::stderr(), "{text}").or(Ok(())),
        };
        match printed {
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
                Err(error!(Io, "cannot print: {cause}"))
            }
            _ => self.failure.map_or(Ok(self.exit_code), Err),
        }
    }
}

/// Names come from files, and must not be able to send a terminal commands.
pub(super) fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() && c != '\n' { char::REPLACEMENT_CHARACTER } else { c })
        .collect()
}
