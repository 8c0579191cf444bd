use super::arguments::{ModelArgs, count, named_size};
use super::regression::regression;
use super::report::Report;
use crate::memory::{self, human_bytes};
use crate::{Device, Dim, Model, Result, Trainer};
use serde_json::json;
use std::collections::BTreeMap;

#[derive(clap::Args)]
pub(super) struct EstimateCommand {
    #[command(flatten)]
    model: ModelArgs,
    /// A named size of the inputs, such as batch=256; may be repeated [default: 1 for each]
    #[arg(long, value_name = "NAME=N", value_parser = named_size)]
    dim: Vec<(String, usize)>,
    /// For a step of Adam on the mean squared error of the first float output
    #[arg(long)]
    train: bool,
    /// Also give the sum for this many processes that follow with --shared
    #[arg(long, value_name = "N", value_parser = count(1 << 20), conflicts_with = "train")]
    shared_by: Option<usize>,
}

impl EstimateCommand {
    pub(super) fn execute(self) -> Result<Report> {
        let (graph, compute) = (self.model.graph()?, &self.model.compute);
        let inputs = graph.entries()[0].inputs();
        let batch = inputs.iter().flat_map(|input| input.shape()).find_map(Dim::name);
        let mut sizes: BTreeMap<&str, usize> =
            graph.entries()[0].size_names().map(|name| (name, 1)).collect();
        sizes.extend(self.dim.iter().map(|(name, value)| (name.as_str(), *value)));
        let (given, options) = (
            Vec::from_iter(sizes.clone()),
            compute.options_without_limit().dtype(self.model.storage.dtype),
        );
        let estimate = match self.train {
            true => Trainer::estimate(&regression(&graph)?, &options, &given)?,
            false => Model::estimate(&graph, &options, &given)?,
        };

        let shown: Vec<_> = given.iter().map(|(name, value)| format!("{name} = {value}")).collect();
        let mut text =
            if shown.is_empty() { String::new() } else { format!("with {}:\n", shown.join(", ")) };
        text += &estimate.to_string();
        let (once, each) =
            (estimate.shareable_bytes, estimate.total_bytes - estimate.shareable_bytes);
        let fleet_bytes =
            self.shared_by.map(|count| each.saturating_mul(count).saturating_add(once));
        if let Some((count, bytes)) = self.shared_by.zip(fleet_bytes) {
            text +=
                &format!("\n{:>10}  for {count} processes with shared banks", human_bytes(bytes));
        }
        let limit = compute
            .memory_limit
            .or_else(|| (compute.device == Device::Cpu).then(memory::available));
        let fits = limit.map(|limit| estimate.fits(limit));
        let recomputes = fits == Some(true) && limit < Some(estimate.least_limit_bytes);
        let largest = batch
            .zip(limit)
            .map(|(batch, limit)| estimate.largest(batch, limit))
            .transpose()?
            .flatten();
        if let Some((limit, fits)) = limit.zip(fits) {
            let which = if compute.memory_limit.is_some() { "allowed" } else { "available" };
            text += &format!(
                "\nit {} in the {} {which}",
                if fits { "fits" } else { "does not fit" },
                human_bytes(limit)
            );
            let (how, otherwise) = if recomputes {
                (", by recomputing activations", "without that, ")
            } else {
                ("", "")
            };
            text += how;
            text.extend(
                batch
                    .zip(largest)
                    .map(|(batch, largest)| format!("; {otherwise}{batch} may be up to {largest}")),
            );
        }
        let mut json = json!({
            "total_bytes": estimate.total_bytes, "resume_bytes": estimate.resume_bytes,
            "shareable_bytes": estimate.shareable_bytes, "fleet_bytes": fleet_bytes,
            "least_limit_bytes": estimate.least_limit_bytes, "dims": sizes,
            "limit_bytes": limit, "fits": fits, "recomputes": recomputes, "largest_batch": largest,
        });
        for (kind, bytes) in estimate.kinds() {
            json[format!("{kind}_bytes")] = bytes.into();
        }
        Ok(Report::new(text, json))
    }
}
