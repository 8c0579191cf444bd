use super::report::Report;
use crate::Result;
use serde_json::json;
use std::path::PathBuf;

#[derive(clap::Args)]
pub(super) struct HoldCommand {
    /// A folder of checkpoints, also as an s3:// URL
    location: PathBuf,
    /// The step to serve; its checkpoint must still be there
    step: u64,
}

#[derive(clap::Args)]
pub(super) struct ReleaseCommand {
    /// A folder of checkpoints, also as an s3:// URL
    location: PathBuf,
}

impl HoldCommand {
    pub(super) fn execute(self) -> Result<Report> {
        let path = crate::hold(&self.location, self.step)?;
        let text = format!("followers serve {} until `release`", path.display());
        Ok(Report::new(text, json!({"step": self.step, "path": path.to_string_lossy()})))
    }
}

impl ReleaseCommand {
    pub(super) fn execute(self) -> Result<Report> {
        let step = crate::release(&self.location)?;
        let was = step.map_or("no step was held".into(), |step| format!("released step {step}"));
        Ok(Report::new(
            format!("{was}; followers serve the newest checkpoint"),
            json!({"step": step}),
        ))
    }
}
