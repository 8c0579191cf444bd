//! `config.json`, read as the settings of one decoder. Whatever that decoder cannot do is refused.

use super::folder::{self, Folder};
use crate::error::{Result, ensure, error, quoted};
use crate::graph::decoding::AttentionLayer;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use std::f32::consts::TAU;

const FAMILIES: [&str; 5] = ["llama", "mistral", "qwen2", "qwen3", "smollm3"];

pub(super) struct Config {
    pub(super) vocabulary: usize,
    pub(super) hidden: usize,
    pub(super) intermediate: usize,
    pub(super) context_length: usize,
    pub(super) epsilon: f32,
    /// There is at least one, and all have the same heads.
    pub(super) layers: Vec<Layer>,
    /// The rotary embedding's angle for each position, for each pair of a head's elements.
    pub(super) frequencies: Vec<f32>,
    pub(super) has_qkv_bias: bool,
    pub(super) has_output_bias: bool,
    pub(super) has_mlp_bias: bool,
    pub(super) has_qk_norm: bool,
    pub(super) ties_embeddings: bool,
    pub(super) eos_token_ids: Vec<u32>,
}

#[derive(PartialEq)]
pub(super) struct Layer {
    pub(super) attention: AttentionLayer,
    pub(super) is_rotary: bool,
}

/// A JSON object, in which `null` counts as absent.
#[derive(Default, serde::Deserialize)]
struct Settings(Map<String, Value>);

impl Settings {
    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.0.get(key).filter(|value| !value.is_null());
        value.map(T::deserialize).transpose().map_err(|cause| error!(Corrupt, "`{key}`: {cause}"))
    }

    fn need<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| error!(Corrupt, "`{key}` is missing"))
    }

    fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    fn size(&self, key: &str, default: Option<usize>, most: usize) -> Result<usize> {
        let size = self.get(key)?.or(default).map_or_else(|| self.need(key), Ok)?;
        ensure!((1..=most).contains(&size), Unsupported, "`{key}` must be 1 to {most}, not {size}");
        Ok(size)
    }

    fn positive(&self, key: &str) -> Result<f32> {
        let number: f32 = self.need(key)?;
        ensure!(
            number > 0.0 && number.is_finite(),
            Corrupt,
            "`{key}` must be positive, not {number}"
        );
        Ok(number)
    }

    /// Refuses a setting that is present and is none of these.
    fn allow_only(&self, key: &str, allowed: &[Value]) -> Result<()> {
        match self.get::<Value>(key)? {
            Some(value) if !allowed.contains(&value) => {
                Err(error!(Unsupported, "the setting `{key}` = {value} is not supported"))
            }
            _ => Ok(()),
        }
    }

    /// Fills in the keys that are absent. One that is `null` stays so.
    fn or_defaults(mut self, defaults: Value) -> Self {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.0.entry(key).or_insert_with(|| value.clone());
        }
        self
    }

    fn token_ids(&self, key: &str) -> Result<Option<Vec<u32>>> {
        self.get(key).map(|id| id.map(|id| vec![id])).or_else(|_| self.get(key))
    }
}

/// What transformers takes for the keys that a family's file leaves out.
fn defaults_of(family: &str) -> Value {
    match family {
        "llama" => json!({"max_position_embeddings": 2048}),
        "mistral" => {
            json!({"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096})
        }
        "qwen2" => json!({"num_key_value_heads": 32, "sliding_window": 4096}),
        "qwen3" => json!({"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128}),
        _ => json!({"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": true}),
    }
}

impl Config {
    pub(super) fn read(folder: &Folder) -> Result<Self> {
        let path = folder.0.join(folder::CONFIG);
        let settings = folder.json(folder::CONFIG)?.ok_or_else(|| {
            error!(
                NotFound,
                "{} does not exist; to use a run's folder, load its model and then follow it",
                path.display()
            )
        })?;
        let generation = folder.json(folder::GENERATION_CONFIG)?.unwrap_or_default();
        Self::new(settings, generation).map_err(|cause| cause.context(path.display()))
    }

    pub(super) fn new(
        settings: Map<String, Value>,
        generation: Map<String, Value>,
    ) -> Result<Self> {
        let (settings, generation) = (Settings(settings), Settings(generation));
        let eos = generation.token_ids("eos_token_id");
        let eos = eos.map_err(|cause| cause.context(folder::GENERATION_CONFIG))?;
        let family: String = settings.need("model_type")?;
        let family = family.as_str();
        ensure!(
            FAMILIES.contains(&family),
            Unsupported,
            "the architecture `{family}` is not supported; these are: {}",
            quoted(FAMILIES)
        );
        for class in settings.get::<Vec<String>>("architectures")?.unwrap_or_default() {
            // PyTorch's FSDP2 renames the class that it shards.
            let generates =
                class.trim_start_matches("FSDP").to_lowercase() == format!("{family}forcausallm");
            ensure!(generates, Unsupported, "the architecture `{class}` is not supported");
        }
        settings.allow_only("hidden_act", &[json!("silu"), json!("swish")])?;
        settings.allow_only("quantization_config", &[])?;
        settings.allow_only("is_causal", &[json!(true)])?;
        settings.allow_only("rope_interleaved", &[json!(false)])?;
        let common = json!({
            "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
            "max_window_layers": 28, "no_rope_layer_interval": 4,
        });
        let settings = settings.or_defaults(defaults_of(family)).or_defaults(common);

        const WIDEST: usize = 1 << 18;
        let hidden = settings.size("hidden_size", None, WIDEST)?;
        let heads = settings.size("num_attention_heads", None, 1024)?;
        let kv_heads = settings.size("num_key_value_heads", Some(heads), heads)?;
        let head_dim = settings.size("head_dim", Some(hidden / heads), 256)?;
        ensure!(
            heads.is_multiple_of(kv_heads) && head_dim.is_multiple_of(2),
            Unsupported,
            "`num_key_value_heads` must divide `num_attention_heads`, and `head_dim` must be even"
        );
        let attention = AttentionLayer { index: 0, heads, kv_heads, head_dim, window: None };
        let has_bias =
            matches!(family, "llama" | "qwen3" | "smollm3") && settings.flag("attention_bias")?;
        Ok(Self {
            vocabulary: settings.size("vocab_size", None, (1 << 24) - 1)?,
            hidden,
            intermediate: settings.size("intermediate_size", None, WIDEST)?,
            context_length: settings.size("max_position_embeddings", None, 1 << 24)?,
            epsilon: settings.positive("rms_norm_eps")?,
            layers: layers(&settings, family, attention)?,
            frequencies: frequencies(&settings, head_dim)?,
            has_qkv_bias: has_bias || family == "qwen2",
            has_output_bias: has_bias,
            has_mlp_bias: matches!(family, "llama" | "smollm3") && settings.flag("mlp_bias")?,
            has_qk_norm: family == "qwen3",
            ties_embeddings: settings.flag("tie_word_embeddings")?,
            eos_token_ids: eos.or(settings.token_ids("eos_token_id")?).unwrap_or_default(),
        })
    }

    pub(super) fn attention(&self) -> AttentionLayer {
        self.layers[0].attention
    }
}

fn layers(settings: &Settings, family: &str, attention: AttentionLayer) -> Result<Vec<Layer>> {
    let count = settings.size("num_hidden_layers", None, 1024)?;
    let has_window =
        family == "mistral" || (family != "llama" && settings.flag("use_sliding_window")?);
    let window = settings.get::<Value>("sliding_window")?.filter(|_| has_window);
    let window = window.map(|_| settings.size("sliding_window", None, 1 << 30)).transpose()?;
    let kinds: Option<Vec<String>> = settings.get("layer_types")?;
    let rotary: Option<Vec<u8>> = settings.get("no_rope_layers")?.filter(|_| family == "smollm3");
    for (key, length) in [
        ("layer_types", kinds.as_ref().map(Vec::len)),
        ("no_rope_layers", rotary.as_ref().map(Vec::len)),
    ] {
        ensure!(
            length.is_none_or(|it| it >= count),
            Corrupt,
            "`{key}` has fewer than {count} layers"
        );
    }
    let interval = settings.size("no_rope_layer_interval", None, usize::MAX)?;
    let layer = |index: usize| {
        let is_rotary = match &rotary {
            Some(flags) => flags[index] != 0,
            None => family != "smollm3" || !(index + 1).is_multiple_of(interval),
        };
        let slides = match (kinds.as_ref().map(|kinds| kinds[index].as_str()), family) {
            (Some("full_attention"), _) => false,
            (Some("sliding_attention"), _) if window.is_some() => true,
            (Some(kind), _) => {
                return Err(error!(
                    Unsupported,
                    "`layer_types` has `{kind}`, which is not supported here"
                ));
            }
            (None, "qwen2" | "qwen3") => index >= settings.need("max_window_layers")?,
            (None, "smollm3") => !is_rotary,
            (None, _) => true,
        };
        let window = window.filter(|_| slides);
        Ok(Layer { attention: AttentionLayer { index, window, ..attention }, is_rotary })
    };
    (0..count).map(layer).collect()
}

/// transformers 5 keeps all of this in `rope_parameters`. Earlier versions have `rope_scaling`, and
/// `rope_theta` beside it.
fn frequencies(settings: &Settings, head_dim: usize) -> Result<Vec<f32>> {
    let rope: Option<Settings> = settings.get("rope_scaling")?.or(settings.get("rope_parameters")?);
    let inherited =
        ["rope_theta", "partial_rotary_factor"].map(|key| (key, settings.0.get(key).cloned()));
    let rope = rope.unwrap_or_default().or_defaults(Value::from_iter(inherited));
    rope.allow_only("partial_rotary_factor", &[json!(1), json!(1.0)])?;
    let kind: Option<String> = rope.get("rope_type")?.or(rope.get("type")?);
    let kind = kind.as_deref().unwrap_or("default");
    let own_keys: &[&str] = match kind {
        "default" => &[],
        "linear" => &["factor"],
        "llama3" => {
            &["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
        }
        _ => return Err(error!(Unsupported, "the `rope_type` `{kind}` is not supported")),
    };
    let common_keys = ["rope_type", "type", "rope_theta", "partial_rotary_factor"];
    for key in rope.0.keys().filter(|key| !common_keys.iter().chain(own_keys).any(|it| it == key)) {
        rope.allow_only(key, &[]).map_err(|cause| cause.context("in the rotary embedding"))?;
    }
    let own = own_keys.iter().map(|key| rope.positive(key)).collect::<Result<Vec<_>>>()?;
    let theta = f64::from(rope.positive("rope_theta")?);
    let frequency = |pair: usize| {
        // Each step is rounded to f32, as transformers rounds it.
        let exponent = (2 * pair) as f32 / head_dim as f32;
        let plain = (libm::pow(theta, exponent.into()) as f32).recip();
        match own[..] {
            [factor] => plain / factor,
            // Slow rotations are stretched, fast ones are kept, and those between are blended.
            [factor, low, high, original] => {
                let turns = original / (TAU / plain);
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * plain / factor + kept * plain
            }
            _ => plain,
        }
    };
    Ok((0..head_dim / 2).map(frequency).collect())
}
