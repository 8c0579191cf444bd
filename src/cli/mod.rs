//! The command line: arguments and printing. It is public only for the binary to call.
#![forbid(unsafe_code)]

mod arguments;
mod bar;
mod bench;
mod completions;
mod convert;
mod dataset;
mod devices;
mod estimate;
mod eval;
mod fit;
mod hold;
mod inspect;
mod learning;
mod pack;
mod profile;
mod regression;
mod report;
mod run;
mod soak;
mod supervise;
mod train;
mod watch;
mod worker;
mod wrapping;

pub(crate) use arguments::size as parse_size;

use crate::error::error;
use crate::memory::exhaustion;
use clap::{Parser, Subcommand};
use report::Report;
use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

/// Runs neural networks whose weights are replaced for ever, in flat memory.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 success, 1 a refusal or failure, 2 wrong usage.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object instead of text
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Restore each checkpoint in order, then run the model once
    Run(run::Run),
    /// Measure the median time of a run, of a restore, and of a training step
    Bench(bench::Bench),
    /// Restore in turn while sessions run; fail on any growth or mixed output
    Soak(soak::Soak),
    /// Say how much memory a model needs, and the largest batch that fits, without taking it
    Estimate(estimate::Estimate),
    /// Describe a model or a checkpoint, and say whether it can be restored
    Inspect(inspect::Inspect),
    /// Write any readable checkpoint as safetensors, with the same keys and types
    Convert(convert::Convert),
    /// Act greedily in an environment, reloading as checkpoints appear
    Worker(worker::Worker),
    /// Make all followers of a location serve one step, while the trainer goes on
    Hold(hold::Hold),
    /// End a hold, so that followers take the newest checkpoint again
    Release(hold::Release),
    /// Train a policy on experience from worker processes
    Train(train::Train),
    /// Train a classifier on a data set of any size; the same command resumes
    Fit(Box<fit::Fit>),
    /// Measure a classifier's accuracy on a data set
    Eval(Box<eval::Eval>),
    /// Decode and resize pictures once, into shards that later epochs read as they are
    Pack(pack::Pack),
    /// Follow the memory of any command or process, and say whether it leaks
    Watch(watch::Watch),
    /// Run a resumable job, and restart it when it nears a memory limit or crashes
    Supervise(supervise::Supervise),
    /// List the processor and the GPUs, without opening any
    Devices,
    /// Print the script with which a shell completes commands and flags
    Completions(completions::Completions),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

/// The words are made now, since there will be no memory for them then.
fn refuse_when_memory_runs_out(as_json: bool) {
    let cause = error!(OutOfMemory, "{}", exhaustion::explanation());
    let stderr = format!("error: {cause}\n");
    // Another program may have left its last line open.
    let stdout = as_json.then(|| format!("\n{}\n", Report::of_failure(cause).json_line()));
    exhaustion::exit_in_place_of_abort([stdout.unwrap_or_default(), stderr]);
}

pub(crate) fn run(arguments: Vec<OsString>) -> ExitCode {
    let cli = Cli::parse_from(arguments);
    refuse_when_memory_runs_out(cli.json);
    let report = match cli.command {
        Command::Run(command) => command.execute(),
        Command::Bench(command) => command.execute(),
        Command::Soak(command) => command.execute(),
        Command::Estimate(command) => command.execute(),
        Command::Inspect(command) => command.execute(),
        Command::Convert(command) => command.execute(),
        Command::Worker(command) => command.execute(),
        Command::Hold(command) => command.execute(),
        Command::Release(command) => command.execute(),
        Command::Train(command) => command.execute(),
        Command::Fit(command) => command.execute(),
        Command::Eval(command) => command.execute(),
        Command::Pack(command) => command.execute(),
        Command::Watch(command) => return wrapping::conclude(command.execute(), cli.json),
        Command::Supervise(command) => return wrapping::conclude(command.execute(), cli.json),
        Command::Completions(command) => Ok(command.execute()),
        Command::Devices => devices::execute(),
    };
    let report =
        report.or_else(|cause| if cli.json { Ok(Report::of_failure(cause)) } else { Err(cause) });
    match report.and_then(|report| report.print(cli.json)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(cause) => {
            writeln!(std::io::stderr(), "error: {}", report::printable(&cause.to_string())).ok();
            ExitCode::FAILURE
        }
    }
}
