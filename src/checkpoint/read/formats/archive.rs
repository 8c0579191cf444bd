//! Which kind of checkpoint a zip archive is.

use super::foreign::convertible;
use super::limits::CatalogBudget;
use super::{numpy, torch, zip};
use crate::checkpoint::read::contents::{Contents, FileRange};
use crate::checkpoint::read::header_cache::HeaderCache;
use crate::checkpoint::read::window::Files;
use crate::error::{Result, ensure, error, quoted};

const SB3_WEIGHTS: &str = "policy.pth";

pub(super) fn parse(
    files: &mut Files<'_>,
    file: usize,
    cache: &mut HeaderCache,
) -> Result<Contents> {
    let whole = FileRange { file, length: files.length(file), ..FileRange::default() };
    let members = zip::members(files, whole)?;
    if let Some(&policy) = members.get(SB3_WEIGHTS) {
        let parsed = zip::nested(files, SB3_WEIGHTS, policy).and_then(|policy| {
            let members = zip::members(files, policy)?;
            // Each level of compression would multiply what a small file can hold.
            let is_plain = members.values().all(|member| member.deflated_length.is_none());
            ensure!(is_plain, Unsupported, "its own members are compressed; unzip the outer file");
            torch::parse(files, &members, "policy.", whole.length, cache)
        });
        let contents = parsed.map_err(|cause| cause.context(format_args!("`{SB3_WEIGHTS}`")))?;
        return Ok(Contents { format: "Stable-Baselines3", main_branch: "policy.", ..contents });
    }
    let has = |end: &str| members.keys().any(|name| name.ends_with(end));
    if has("/archive_format") || has("serialized_exported_program.json") {
        let line = "torch.save(torch.export.load(path).state_dict, 'weights.pt')";
        Err(convertible("a program from `torch.export`", line))
    } else if has("/data.pkl") {
        zip::check_inflated_lengths(files, &members)?;
        torch::parse(files, &members, "", whole.length, cache)
    } else if has(".npy") {
        zip::check_inflated_lengths(files, &members)?;
        numpy::parse(files, &members, CatalogBudget::for_file(whole.length))
    } else if has("model.weights.h5") {
        let line = "numpy.savez('weights.npz', **{w.path: w.numpy() for w in keras.saving.load_model(path).weights})";
        Err(convertible("a Keras archive, with its weights in HDF5", line))
    } else {
        Err(error!(
            Unsupported,
            "it is a zip archive of no known kind, which holds {}",
            quoted(members.keys())
        ))
    }
}
