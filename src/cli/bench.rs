use super::arguments::{BindingArgs, ModelArgs, read_inputs, seconds};
use super::profile;
use super::regression::{regression, trained_output};
use super::report::Report;
use crate::monitor::timing::median_micros;
use crate::{DType, Device, Result, Tensor, TensorView, Trainer};
use serde_json::json;
use std::path::PathBuf;
use std::time::Duration;

#[derive(clap::Args)]
#[command(mut_args = super::arguments::needs_weights)]
pub(super) struct BenchCommand {
    #[command(flatten)]
    model: ModelArgs,
    /// A safetensors file keyed by input name
    #[arg(long, value_name = "IN")]
    input: PathBuf,
    /// Also time restores, from file to serving, cycling through these; may be repeated
    #[arg(long, value_name = "CKPT", num_args = 1..)]
    weights: Vec<PathBuf>,
    /// Also time a step of Adam on the mean squared error of the first float output
    #[arg(long)]
    train: bool,
    /// Also time each kernel of the run or, with --train, of the step
    #[arg(long)]
    profile: bool,
    /// Write that profile as a trace, which ui.perfetto.dev opens
    #[arg(long, value_name = "FILE.json", requires = "profile")]
    trace: Option<PathBuf>,
    /// How long to spend on each measurement
    #[arg(long, value_name = "S", default_value = "1", value_parser = seconds)]
    seconds: Duration,
    #[command(flatten)]
    names: BindingArgs,
}

impl BenchCommand {
    pub(super) fn execute(self) -> Result<Report> {
        let options = self.names.adapt(self.model.options()?, !self.weights.is_empty());
        let (model, binding) = (self.model.model(options)?, self.names.binding());
        let mut session = model.session()?;
        let inputs = read_inputs(&self.input, session.entry())?;
        let inputs: Vec<_> = inputs.iter().map(Tensor::view).collect();

        let mut checkpoints = self.weights.iter().cycle();
        let restore = || {
            checkpoints.next().map_or(Ok(()), |path| model.restore_with(path, &binding).map(drop))
        };
        let restore_us =
            (!self.weights.is_empty()).then(|| median_micros(self.seconds, restore)).transpose()?;
        let run_us = median_micros(self.seconds, || session.run(&inputs).map(drop))?;

        let (device, kernels) = (model.device(), model.instruction_set().to_string());
        let precision = model.precision();
        let (peak_bytes, mut step_us, mut step_peak_bytes) =
            (model.memory().peak_bytes, None, None);
        let timed;
        if self.train {
            let graph = self.model.graph()?;
            let output = session.run(&inputs)?.get(trained_output(&graph)?)?;
            let target = Tensor::filled(DType::F32, output.shape(), |_| Ok(()))?;
            // The model makes room for the trainer.
            drop((session, model));
            let mut trainer = Trainer::new(&regression(&graph)?, self.model.options()?)?;
            // The learning rate is tiny, so that the gradients stay the same however long this
            // runs.
            let inputs =
                [&inputs[..], &[target.view(), TensorView::new(&[1e-9f32], &[])?]].concat();
            step_us =
                Some(median_micros(self.seconds, || trainer.run("train", &inputs).map(drop))?);
            step_peak_bytes = Some(trainer.memory().peak_bytes);
            timed = self.profile.then(|| trainer.profile("train", &inputs, self.seconds));
        } else {
            timed = self.profile.then(|| session.profile(&inputs, self.seconds));
        }
        let timed = timed.transpose()?;
        if let Some((path, timed)) = self.trace.as_ref().zip(timed.as_ref()) {
            profile::write_trace(path, timed)?;
        }

        let place = if device == Device::Cpu { kernels.clone() } else { device.to_string() };
        let is_rounded = precision != crate::Precision::F32;
        let place = if is_rounded { format!("{place}, {precision}") } else { place };
        let mut text = format!("run      {run_us:>12.3} µs  ({place})");
        text.extend(restore_us.map(|restore_us| format!("\nrestore  {restore_us:>12.3} µs")));
        text.extend(step_us.map(|step_us| format!("\nstep     {step_us:>12.3} µs")));
        text.extend(timed.as_deref().map(|timed| format!("\n\n{}", profile::table(timed))));
        Ok(Report::new(
            text,
            json!({"run_us": run_us, "restore_us": restore_us, "step_us": step_us,
                "peak_bytes": peak_bytes, "step_peak_bytes": step_peak_bytes,
                "profile": timed.as_deref().map(profile::to_json),
                "instruction_set": kernels, "device": device.to_string(),
                "precision": precision.to_string()}),
        ))
    }
}
