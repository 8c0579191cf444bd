use super::arguments::{ComputeArgs, count};
use super::report::{Report, printable};
use crate::generate::{Chat, LanguageModel, LanguageOptions, Prompt, Sampling};
use crate::runtime::parse_dtype;
use crate::{DType, Options, Result, Version};
use serde_json::json;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub(super) struct LanguageModelArgs {
    /// A folder that transformers saved, or a model's name on the Hugging Face Hub
    #[arg(value_name = "MODEL")]
    pub(super) source: PathBuf,
    #[command(flatten)]
    compute: ComputeArgs,
    /// The type that the weights are stored in: f32, bf16 or f16 [default: the checkpoint's]
    #[arg(long, value_name = "TYPE", value_parser = parse_dtype)]
    dtype: Option<DType>,
}

impl LanguageModelArgs {
    pub(super) fn options(
        &self,
        adapt: impl FnOnce(Options) -> Options,
    ) -> Result<LanguageOptions> {
        let options = LanguageOptions::new().runtime(adapt(self.compute.options()?));
        Ok(self.dtype.into_iter().fold(options, LanguageOptions::dtype))
    }
}

#[derive(clap::Args)]
pub(super) struct GenerateCommand {
    #[command(flatten)]
    model: LanguageModelArgs,
    /// The text to continue
    prompt: String,
    /// Send the prompt as a user's message, through the model's chat template
    #[arg(long)]
    chat: bool,
    /// A checkpoint or a LoRA adapter to restore first
    #[arg(long, value_name = "CHECKPOINT")]
    weights: Option<PathBuf>,
    /// The most tokens to generate
    #[arg(long, value_name = "N", default_value = "64", value_parser = count(1 << 24))]
    max_tokens: usize,
    /// Divides the logits; 0 takes the likeliest token
    #[arg(long, value_name = "T", default_value = "1")]
    temperature: f32,
    /// Draw from the likeliest tokens that together have this probability
    #[arg(long, value_name = "P", default_value = "1")]
    top_p: f32,
    /// Draw from this many of the likeliest tokens
    #[arg(long, value_name = "K", value_parser = count(1 << 24))]
    top_k: Option<usize>,
    /// End before this text (may be repeated)
    #[arg(long, value_name = "TEXT")]
    stop: Vec<String>,
    /// Go on past the model's end-of-sequence tokens
    #[arg(long)]
    ignore_eos: bool,
    /// Makes the completion repeat [default: from the system]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
}

pub(super) fn version_json(version: Version) -> serde_json::Value {
    json!({"sequence": version.sequence(), "step": version.step(), "generation": version.generation()})
}

impl GenerateCommand {
    pub(super) fn execute(self, streams: bool) -> Result<Report> {
        let model = LanguageModel::load(&self.model.source, self.model.options(|same| same)?)?;
        self.weights.iter().try_for_each(|path| model.restore(path).map(drop))?;
        let sampling = Sampling::new().max_tokens(self.max_tokens).temperature(self.temperature);
        let sampling = sampling.top_p(self.top_p).stop(self.stop).ignore_eos(self.ignore_eos);
        let sampling = self.top_k.into_iter().fold(sampling, Sampling::top_k);
        let sampling = self.seed.into_iter().fold(sampling, Sampling::seed);
        let prompt =
            if self.chat { Prompt::Chat(Chat::user(&self.prompt)) } else { self.prompt.into() };
        let (started, mut generation, mut printed) =
            (Instant::now(), model.start([prompt], &sampling)?, 0);
        while !generation.is_finished() {
            generation.advance(Duration::MAX)?;
            let text = &generation.completions()[0].text;
            if streams && print_now(&text[printed..]).is_err() {
                // Nobody reads on, as behind `head`.
                generation.cancel();
            }
            printed = text.len();
        }
        let (completion, seconds) = (&generation.completions()[0], started.elapsed().as_secs_f64());
        let json = json!({
            "text": completion.text, "prompt_ids": *completion.prompt_ids,
            "token_ids": completion.token_ids, "logprobs": completion.logprobs,
            "versions": Vec::from_iter(completion.versions.iter().copied().map(version_json)),
            "finish_reason": completion.finish_reason.map(|reason| reason.to_string()),
            "seconds": seconds,
        });
        Ok(Report::new(String::new(), json))
    }
}

/// A model's text must not be able to send a terminal commands either. Tabs are harmless.
fn print_now(text: &str) -> io::Result<()> {
    let text = Vec::from_iter(text.replace('\r', "").split('\t').map(printable)).join("\t");
    io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush())
}
