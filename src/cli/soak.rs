use super::arguments::{BindingArgs, ModelArgs, count, read_inputs};
use super::progress::StatusLine;
use super::report::Report;
use crate::error::{Result, error};
use crate::{Tensor, monitor};
use serde_json::json;
use std::path::PathBuf;

#[derive(clap::Args)]
pub(super) struct SoakCommand {
    #[command(flatten)]
    model: ModelArgs,
    /// A safetensors file keyed by input name
    #[arg(long, value_name = "IN")]
    input: PathBuf,
    /// The checkpoints to restore in turn; it takes two to see a mixed version
    #[arg(long, value_name = "CKPT", num_args = 1.., required = true)]
    weights: Vec<PathBuf>,
    /// How many restores to judge, after a warm-up
    #[arg(long, value_name = "N", value_parser = count(u64::MAX))]
    restores: usize,
    /// Threads that run the model meanwhile [default: the cores but one, 1 to 4]
    #[arg(long, value_name = "N", value_parser = count(256))]
    sessions: Option<usize>,
    /// Leak nodes and a copy of the weights at each restore, to see the check fail
    #[arg(long)]
    leaky_control: bool,
    #[command(flatten)]
    names: BindingArgs,
}

impl SoakCommand {
    pub(super) fn execute(self) -> Result<Report> {
        let inputs = read_inputs(&self.input, &self.model.graph()?.entries()[0])?;
        let spare_cores = std::thread::available_parallelism().map_or(0, |cores| cores.get() - 1);
        let (restores, mut progress) = (self.restores as u64, StatusLine::new());
        let soak = monitor::soak::Soak {
            load: &|| self.model.model(self.model.options()?),
            inputs: &inputs.iter().map(Tensor::view).collect::<Vec<_>>(),
            checkpoints: &self.weights,
            binding: &self.names.binding(),
            restores,
            sessions: self.sessions.unwrap_or(spare_cores.clamp(1, 4)),
            leaky_control: self.leaky_control,
        };
        let found =
            soak.run(|done| progress.update(|| format!("{done} of {restores} restores")))?;

        let counts =
            [("restores", restores), ("runs", found.runs), ("mixed_outputs", found.mixed_outputs)];
        let counts =
            counts.map(|(name, count)| (name, count as i64)).into_iter().chain(found.growth);
        let seconds = found.elapsed.as_secs_f64();
        let mut report = Report::new(String::new(), json!({"seconds": seconds}));
        for (name, count) in counts.chain([("peak_rss_bytes", found.peak_rss_bytes as i64)]) {
            report.text += &format!("{name:<20} {count:>12}\n");
            report.json[name] = count.into();
        }
        let failures = found.failures();
        report.text += &format!(
            "{} after {seconds:.1} s",
            if failures.is_empty() { "flat" } else { "FAILED" }
        );
        report.failure = (!failures.is_empty())
            .then(|| error!(OutOfMemory, "the soak failed: {}", failures.join(", ")));
        Ok(report)
    }
}
