//! Printing for the commands that run another, whose standard output is that command's.

use super::report::{Report, printable};
use crate::error::Result;
use std::io::{self, Write};
use std::process::ExitCode;

/// Prints the text on stderr or the object on stdout, and exits with the code.
pub(super) fn conclude(outcome: Result<(Report, u8)>, as_json: bool) -> ExitCode {
    let outcome = outcome
        .or_else(|cause| if as_json { Ok((Report::of_failure(cause), 1)) } else { Err(cause) });
    let printed = outcome.and_then(|(report, code)| {
        if as_json {
            // The command may have left its last line open.
            writeln!(io::stdout()).ok();
            return report.print(true).map(|()| code);
        }
        writeln!(io::stderr(), "{}", printable(report.text.trim_end())).ok();
        report.failure.map_or(Ok(code), Err)
    });
    ExitCode::from(printed.unwrap_or_else(|cause| {
        writeln!(io::stderr(), "error: {}", printable(&cause.to_string())).ok();
        1
    }))
}
