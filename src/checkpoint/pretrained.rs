//! Where transformers and huggingface_hub keep a model.

use std::env;
use std::path::PathBuf;

/// Where the weights may be in a model's folder, in transformers' order of preference.
pub(crate) const WEIGHTS: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];

/// Whether it has the form of a name on the Hub, `owner/model`.
pub(crate) fn is_model_name(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/').is_some_and(|(owner, model)| is_part(owner) && is_part(model))
}

/// The folder of the Hub's cache, which need not exist.
pub(crate) fn hub_cache() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let home = || variable("HF_HOME").or_else(|| Some(env::home_dir()?.join(".cache/huggingface")));
    variable("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")))
}
