//! The `adapter_config.json` beside an adapter's weights.

use crate::checkpoint::{Fingerprint, store};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::interrupt::wait_until;
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";

#[derive(serde::Deserialize)]
pub(super) struct AdapterConfig {
    pub(super) base_model_name_or_path: Option<String>,
    r: usize,
    lora_alpha: f32,
    #[serde(default)]
    use_rslora: bool,
    #[serde(default)]
    rank_pattern: BTreeMap<String, usize>,
    #[serde(default)]
    alpha_pattern: BTreeMap<String, f32>,
}

impl AdapterConfig {
    pub(super) fn beside(weights: &Path, written: &Fingerprint) -> Result<Self> {
        const MAX_BYTES: usize = 1 << 20;
        /// PEFT writes the settings just after the weights, so until then they are the last adapter's.
        const LONGEST_GAP: Duration = Duration::from_millis(500);
        let path = weights.with_file_name(ADAPTER_CONFIG);
        let is_current = || match store::of(&path)?.open(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(false),
            opened => Ok(opened?
                .map(|blob| blob.fingerprint())
                .is_some_and(|it| it.changed >= written.changed && it.length > 0)),
        };
        wait_until(LONGEST_GAP.saturating_sub(written.unchanged_for()), is_current)?;
        let bytes = store::read_start(&path, MAX_BYTES)?;
        let bytes =
            bytes.ok_or_else(|| error!(Incomplete, "there is no {ADAPTER_CONFIG} beside it"))?;
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let unreadable = |cause| error!(Incomplete, "{ADAPTER_CONFIG}: {cause}");
        let settings: BTreeMap<String, Value> = serde_json::from_slice(json).map_err(unreadable)?;
        if let Some((key, value)) =
            settings.iter().find(|(key, value)| changes_the_result(key, value))
        {
            return Err(error!(
                Unsupported,
                "{ADAPTER_CONFIG}: the setting `{key}` = {value} is not supported"
            ));
        }
        serde_json::from_slice(json).map_err(unreadable)
    }

    /// The factor on the product of a module's two matrices.
    pub(super) fn scale(&self, module: &str, rank: usize) -> Result<f32> {
        let declared = for_module(&self.rank_pattern, module)?.unwrap_or(self.r);
        ensure!(
            rank == declared,
            Mismatch,
            "`{module}` has the rank {rank}, and {ADAPTER_CONFIG} says {declared}"
        );
        let alpha = for_module(&self.alpha_pattern, module)?.unwrap_or(self.lora_alpha);
        Ok(alpha / if self.use_rslora { (rank as f32).sqrt() } else { rank as f32 })
    }
}

/// Whether a setting makes the adapter anything but a scaled product that is added to an unchanged base.
fn changes_the_result(key: &str, value: &Value) -> bool {
    let is_set = match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    };
    match key {
        "peft_type" => value != "LORA",
        // The other ways, such as PiSSA, take their start out of the base.
        "init_lora_weights" => {
            value.as_str().is_some_and(|way| !["gaussian", "eva", "orthogonal"].contains(&way))
        }
        "use_rslora" | "eva_config" | "megatron_config" => false,
        "fan_in_fan_out"
        | "layer_replication"
        | "alora_invocation_tokens"
        | "target_parameters" => is_set,
        // PEFT names its variants of LoRA in these two ways.
        _ => is_set && (key.starts_with("use_") || key.ends_with("_config")),
    }
}

/// A pattern is a regular expression for the end of a module's name. Only plain ones are understood.
fn for_module<T: Copy + PartialEq>(
    patterns: &BTreeMap<String, T>,
    module: &str,
) -> Result<Option<T>> {
    let mut found = None;
    for (pattern, &value) in patterns {
        let is_plain = pattern.chars().all(|c| c.is_alphanumeric() || "._".contains(c));
        ensure!(
            is_plain,
            Unsupported,
            "{ADAPTER_CONFIG}: the pattern `{pattern}` is not a plain name"
        );
        if module
            .strip_suffix(pattern)
            .is_some_and(|front| front.is_empty() || front.ends_with('.'))
        {
            let agrees = found.replace(value).is_none_or(|other| other == value);
            ensure!(agrees, Unsupported, "{ADAPTER_CONFIG}: two patterns disagree on `{module}`");
        }
    }
    Ok(found)
}
