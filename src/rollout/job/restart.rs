//! Starting this program again, as a job's worker.

use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

/// Python sets the command that starts a worker, since the system knows only the interpreter.
static WORKER_COMMAND: OnceLock<Vec<OsString>> = OnceLock::new();

pub(crate) fn start_workers_with(command: Vec<OsString>) {
    WORKER_COMMAND.get_or_init(|| command);
}

pub(super) fn worker_command() -> Command {
    let (program, arguments) = match WORKER_COMMAND.get().and_then(|given| given.split_first()) {
        Some((program, arguments)) => (program.into(), arguments.to_vec()),
        None => {
            // The file may have been replaced since, by a build or an upgrade.
            let program = std::env::current_exe().ok().filter(|path| path.exists());
            (program.unwrap_or("/proc/self/exe".into()), std::env::args_os().skip(1).collect())
        }
    };
    let mut command = Command::new(program);
    command.args(arguments).stdout(Stdio::null());
    command
}
