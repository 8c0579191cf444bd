//! The files beside a checkpoint. Weights of the right shapes may still be meant for other settings,
//! and a loaded model cannot change its own.

use super::config::Config;
use super::folder::{CONFIG, GENERATION_CONFIG};
use crate::checkpoint::adapter::ADAPTER_CONFIG;
use crate::checkpoint::store;
use crate::error::{Result, ensure, error};
use serde_json::{Map, Value};
use std::path::Path;

/// Refuses a whole checkpoint that would give other results if it were loaded from its folder.
pub(super) fn check(loaded: &Config, weights: &Path) -> Result<()> {
    let shown = weights.display();
    ensure!(
        object(weights, ADAPTER_CONFIG)?.is_none(),
        Mismatch,
        "{shown} lies beside an adapter, which may be merged into it or not; move one of them away"
    );
    // A trainer's own settings often have this name too.
    let Some(settings) = object(weights, CONFIG)?.filter(|it| it.contains_key("model_type")) else {
        return Ok(());
    };
    let found = Config::new(settings, object(weights, GENERATION_CONFIG)?.unwrap_or_default());
    let found =
        found.map_err(|cause| error!(Mismatch, "{shown}: the {CONFIG} beside it: {cause}"))?;
    let differences = [
        ("rotary embedding", found.frequencies != loaded.frequencies),
        ("`rms_norm_eps`", found.epsilon != loaded.epsilon),
        ("attention, in its heads, window or `no_rope_layers`", found.layers != loaded.layers),
        (
            "end-of-sequence token",
            found.eos_token_ids.iter().any(|id| !loaded.eos_token_ids.contains(id)),
        ),
    ];
    match differences.into_iter().find(|&(_, differs)| differs) {
        Some((what, _)) => Err(error!(
            Mismatch,
            "{shown} was saved with another {what}; load the model from its folder"
        )),
        None => Ok(()),
    }
}

/// Gives `None` for a file that is missing, or is no JSON object and so says nothing.
fn object(weights: &Path, name: &str) -> Result<Option<Map<String, Value>>> {
    let bytes = store::read_start(&weights.with_file_name(name), 1 << 20)?.unwrap_or_default();
    Ok(serde_json::from_reader(encoding_rs_io::DecodeReaderBytes::new(&bytes[..])).ok())
}
