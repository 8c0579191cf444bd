use super::arguments::{BindingArgs, ModelArgs, read_inputs};
use super::report::Report;
use crate::{Result, Tensor, checkpoint};
use serde_json::json;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(mut_args = super::arguments::needs_weights)]
pub(super) struct RunCommand {
    #[command(flatten)]
    model: ModelArgs,
    /// A safetensors file keyed by input name
    #[arg(long, value_name = "IN")]
    input: PathBuf,
    /// The safetensors file to write, keyed by output name
    #[arg(long, value_name = "OUT")]
    output: PathBuf,
    /// A checkpoint, or a folder for its newest; may be repeated
    #[arg(long, value_name = "CKPT", num_args = 1..)]
    weights: Vec<PathBuf>,
    /// Seeds the draws of a model that samples [default: from the system]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    #[command(flatten)]
    names: BindingArgs,
}

impl RunCommand {
    pub(super) fn execute(self) -> Result<Report> {
        let options = self.names.adapt(self.model.options()?, !self.weights.is_empty());
        let (model, binding) = (self.model.model(options)?, self.names.binding());
        let mut session = model.session()?;
        self.seed.into_iter().for_each(|seed| session.seed(seed));
        let inputs = read_inputs(&self.input, session.entry())?;
        let mut restored = String::new();
        for checkpoint in &self.weights {
            restored += &format!("{}\n", model.restore_with(checkpoint, &binding)?);
        }
        let outputs = session.run(&inputs.iter().map(Tensor::view).collect::<Vec<_>>())?;
        checkpoint::write(&self.output, outputs.iter())?;

        let version = outputs.version();
        let written: Vec<_> =
            outputs.iter().map(|(name, output)| format!("{name}: {output:?}")).collect();
        Ok(Report::new(
            format!(
                "{restored}version {version} wrote {} to {}",
                written.join(", "),
                self.output.display()
            ),
            json!({"version": version.sequence(), "generation": version.generation(), "step": version.step()}),
        ))
    }
}
