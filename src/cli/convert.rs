use super::arguments::KeyArgs;
use super::report::Report;
use crate::{Result, checkpoint};
use serde_json::json;
use std::path::PathBuf;

#[derive(clap::Args)]
pub(super) struct ConvertCommand {
    /// A checkpoint of any format that can be read, or a folder for its newest
    #[arg(value_name = "CKPT")]
    from: PathBuf,
    /// The safetensors file to write
    #[arg(value_name = "OUT")]
    to: PathBuf,
    #[command(flatten)]
    keys: KeyArgs,
}

impl ConvertCommand {
    pub(super) fn execute(self) -> Result<Report> {
        let tensors = checkpoint::convert(&self.from, &self.to, &self.keys.binding())?;
        let text = format!("wrote {tensors} tensors to {}", self.to.display());
        Ok(Report::new(text, json!({"tensor_count": tensors, "path": self.to.to_string_lossy()})))
    }
}
