//! Our side of `scripts/gpu-check`: memory figures and timed work on the first GPU.
//!
//! Each job prints one line of JSON. Those that are timed then [serve](serve::serve).

mod driver;
mod generation;
mod language;
mod large;
mod memory;
mod restores;
mod serve;
mod steps;

use std::path::Path;
use std::process::ExitCode;
use steadygraph::{Device, Options};
use steps::Placement;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn on_gpu() -> Options {
    Options::default().device(Device::Cuda(0))
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    // `cargo bench` and `cargo test --benches` start every bench, with or without a GPU.
    if arguments.is_empty() || arguments.contains(&"--bench") {
        eprintln!("scripts/gpu-check runs this one");
        return ExitCode::SUCCESS;
    }
    let Err(cause) = execute(&arguments) else { return ExitCode::SUCCESS };
    eprintln!("error: {cause}");
    ExitCode::FAILURE
}

fn execute(arguments: &[&str]) -> Result {
    let large = |folder, width: &str| large::Large::write(Path::new(folder), width.parse()?);
    let resident = |precision: &str| Placement::resident(precision.parse()?);
    let figures = match *arguments {
        ["describe"] => driver::describe()?,
        ["taxi", folder] => memory::taxi(Path::new(folder))?,
        ["growth", folder, restores] => memory::growth(Path::new(folder), restores.parse()?)?,
        ["release", folder, width] => memory::release(&large(folder, width)?)?,
        ["in-place", folder, width] => memory::in_place(&large(folder, width)?)?,
        ["restore", folder, width] => return restores::time(&large(folder, width)?),
        ["restore-bf16", folder, divisor] => {
            return restores::time(&language::write(Path::new(folder), divisor.parse()?)?);
        }
        ["generate", folder, divisor] => {
            return generation::time(Path::new(folder), divisor.parse()?);
        }
        ["run", folder] => return steps::time_runs(Path::new(folder), &Placement::Host),
        ["train", folder] => return steps::time_training(Path::new(folder), &Placement::Host),
        ["run-resident", folder, precision] => {
            return steps::time_runs(Path::new(folder), &resident(precision)?);
        }
        ["train-resident", folder, precision] => {
            return steps::time_training(Path::new(folder), &resident(precision)?);
        }
        _ => return Err(format!("there is no job {arguments:?}").into()),
    };
    println!("{figures}");
    Ok(())
}
