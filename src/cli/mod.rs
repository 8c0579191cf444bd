//! The command line: arguments and printing. It is public only for the binary to call.
#![forbid(unsafe_code)]

mod arguments;
mod bench;
mod completions;
mod convert;
mod dataset;
mod devices;
mod estimate;
mod eval;
mod fit;
mod generate;
mod hold;
mod inspect;
mod optimizer;
mod pack;
mod profile;
mod progress;
mod regression;
mod report;
mod run;
mod serve;
mod soak;
mod supervise;
mod train;
mod train_gymnasium;
mod watch;
mod worker;

pub(crate) use train_gymnasium::GYMNASIUM_TRAINER;
pub use train_gymnasium::GymnasiumTrainer;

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
    Run(run::RunCommand),
    /// Measure the median time of a run, of a restore, and of a training step
    Bench(bench::BenchCommand),
    /// Restore in turn while sessions run; fail on any growth or mixed output
    Soak(soak::SoakCommand),
    /// Say how much memory a model needs, and the largest batch that fits, without taking it
    Estimate(estimate::EstimateCommand),
    /// Describe a model or a checkpoint, and say whether it can be restored
    Inspect(inspect::InspectCommand),
    /// Write any readable checkpoint as safetensors, with the same keys and types
    Convert(convert::ConvertCommand),
    /// Act greedily in an environment, reloading as checkpoints appear
    Worker(worker::WorkerCommand),
    /// Continue a prompt with a language model, and print the text as it comes
    Generate(Box<generate::GenerateCommand>),
    /// Serve a language model by OpenAI's HTTP interface, reloading as checkpoints appear
    Serve(Box<serve::ServeCommand>),
    /// Make all followers of a location serve one step, while the trainer goes on
    Hold(hold::HoldCommand),
    /// End a hold, so that followers take the newest checkpoint again
    Release(hold::ReleaseCommand),
    /// Train a policy by reinforcement learning; the same command resumes
    Train(Box<train::TrainCommand>),
    /// Train a classifier on a data set of any size; the same command resumes
    Fit(Box<fit::FitCommand>),
    /// Measure a classifier's accuracy on a data set
    Eval(Box<eval::EvalCommand>),
    /// Decode and resize pictures once, into shards that later epochs read as they are
    Pack(pack::PackCommand),
    /// Follow the memory of any command or process, and say whether it leaks
    Watch(watch::WatchCommand),
    /// Run a resumable job, and restart it when it nears a memory limit or crashes
    Supervise(supervise::SuperviseCommand),
    /// List the processor and the GPUs, without opening any
    Devices,
    /// Print the script with which a shell completes commands and flags
    Completions(completions::CompletionsCommand),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    run(std::env::args_os().collect())
}

/// The message is formatted now, since there will be no memory for that later.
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
    let wraps_command = matches!(cli.command, Command::Watch(_) | Command::Supervise(_));
    let report = match cli.command {
        Command::Run(command) => command.execute(),
        Command::Bench(command) => command.execute(),
        Command::Soak(command) => command.execute(),
        Command::Estimate(command) => command.execute(),
        Command::Inspect(command) => command.execute(),
        Command::Convert(command) => command.execute(),
        Command::Worker(command) => command.execute(),
        Command::Generate(command) => command.execute(!cli.json),
        Command::Serve(command) => command.execute(),
        Command::Hold(command) => command.execute(),
        Command::Release(command) => command.execute(),
        Command::Train(command) => command.execute(),
        Command::Fit(command) => command.execute(),
        Command::Eval(command) => command.execute(),
        Command::Pack(command) => command.execute(),
        Command::Watch(command) => command.execute(),
        Command::Supervise(command) => command.execute(),
        Command::Completions(command) => Ok(command.execute()),
        Command::Devices => devices::execute(),
    };
    let report =
        report.or_else(|cause| if cli.json { Ok(Report::of_failure(cause)) } else { Err(cause) });
    match report.and_then(|report| report.print(cli.json, wraps_command)) {
        Ok(code) => code.into(),
        Err(cause) => {
            writeln!(std::io::stderr(), "error: {}", report::printable(&cause.to_string())).ok();
            ExitCode::FAILURE
        }
    }
}
