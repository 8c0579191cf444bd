use super::dataset::{DataArgs, OpenedData};
use super::progress::StatusLine;
use super::report::Report;
use crate::memory::parse_size;
use crate::tensor::{byte_length, describe};
use crate::{Result, data};
use serde_json::json;
use std::path::PathBuf;
use std::time::Instant;

#[derive(clap::Args)]
pub(super) struct PackCommand {
    /// The folder to write; the same command goes on with a pack that was stopped
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// About how large each shard is
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = parse_size)]
    shard_size: usize,
    #[command(flatten)]
    data: DataArgs,
}

impl PackCommand {
    pub(super) fn execute(self) -> Result<Report> {
        let OpenedData { source, note } = self.data.open(self.data.reading(&[]))?;
        let (sample, classes) = (describe(source.dtype(), source.shape()), source.classes()?);
        let bytes = byte_length(source.dtype(), source.shape()).unwrap_or(usize::MAX).max(1);
        let loading = self.data.loading((self.shard_size / bytes).max(1));

        let (mut progress, mut first) = (StatusLine::new(), None);
        note.iter().for_each(|note| progress.note(note));
        let packed = data::pack(source, &self.out, loading, |packed| {
            let (start, before) = *first.get_or_insert((Instant::now(), packed.remaining));
            let rate = (before - packed.remaining) as f64 / start.elapsed().as_secs_f64();
            progress.update(|| {
                let done = format!("{} packed, {} to go", packed.samples, packed.remaining);
                let left = packed.remaining as f64 / rate;
                if rate > 0.0 { format!("{done}  {rate:.0}/s  {left:.0} s left") } else { done }
            });
        })?;

        let data::Packed { samples, skipped, shards, resumed_shards, .. } = packed;
        let mut text = format!(
            "{} holds {samples} samples of {sample} in {classes} classes and {shards} shards",
            self.out.display()
        );
        if resumed_shards > 0 {
            text += &format!(", of which {resumed_shards} were there");
        }
        if skipped > 0 {
            text += &format!("; {skipped} bad samples were skipped");
        }
        let json = json!({
            "samples": samples,
            "skipped": skipped,
            "classes": classes,
            "shards": shards,
            "resumed_shards": resumed_shards,
            "path": self.out.to_string_lossy(),
        });
        Ok(Report::new(text, json))
    }
}
