//! How tokens are chosen, and when a completion ends.

use crate::error::{Result, ensure};
use crate::graph::decoding::{MAX_ALTERNATIVES, SampleSettings};

const MAX_N: usize = 4096;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;

/// Settings for [`LanguageModel::generate`](super::LanguageModel::generate). The model's own
/// `generation_config.json` gives only its end-of-sequence tokens.
#[derive(Clone, Debug)]
#[must_use]
pub struct Sampling {
    pub(super) n: usize,
    pub(super) max_tokens: usize,
    temperature: f32,
    top_p: f32,
    top_k: Option<usize>,
    top_logprobs: usize,
    pub(super) stop: Vec<String>,
    pub(super) stop_token_ids: Vec<u32>,
    pub(super) ignore_eos: bool,
    pub(super) seeds: Seeds,
}

#[derive(Clone, Debug)]
pub(super) enum Seeds {
    FromSystem,
    Same(u64),
    Each(Vec<u64>),
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            n: 1,
            max_tokens: 64,
            temperature: 1.0,
            top_p: 1.0,
            top_k: None,
            top_logprobs: 0,
            stop: Vec::new(),
            stop_token_ids: Vec::new(),
            ignore_eos: false,
            seeds: Seeds::FromSystem,
        }
    }
}

impl Sampling {
    /// The defaults: one completion of up to 64 tokens, drawn from the model's own distribution.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many completions each prompt gets, up to 4,096. They share the prompt's cache.
    pub fn n(self, n: usize) -> Self {
        Self { n, ..self }
    }

    /// The most tokens in a completion.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Divides the logits, for drawing and for the log-probabilities alike. At 0 the likeliest token
    /// is taken, and the log-probabilities are those of temperature 1.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Draws only from the likeliest tokens that together have this probability, after top-k. It does
    /// not change the log-probabilities.
    pub fn top_p(self, top_p: f32) -> Self {
        Self { top_p, ..self }
    }

    /// Draws only from this many of the likeliest tokens. It does not change the log-probabilities.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k: Some(top_k), ..self }
    }

    /// Also reports this many of the likeliest tokens at each position, up to 20.
    pub fn top_logprobs(self, top_logprobs: usize) -> Self {
        Self { top_logprobs, ..self }
    }

    /// Ends a completion at the token that completes one of these strings. The text ends before it.
    pub fn stop<S: Into<String>>(self, strings: impl IntoIterator<Item = S>) -> Self {
        Self { stop: strings.into_iter().map(Into::into).collect(), ..self }
    }

    /// Ends a completion at one of these tokens, which is then its last and is left out of its text.
    pub fn stop_token_ids(self, ids: impl IntoIterator<Item = u32>) -> Self {
        Self { stop_token_ids: ids.into_iter().collect(), ..self }
    }

    /// Goes on past the model's end-of-sequence tokens.
    pub fn ignore_eos(self, ignore_eos: bool) -> Self {
        Self { ignore_eos, ..self }
    }

    /// Makes the draws a function of this seed, the prompt and the completion's place among its `n`.
    /// So a prompt that is given twice gets the same completions twice.
    pub fn seed(self, seed: u64) -> Self {
        Self { seeds: Seeds::Same(seed), ..self }
    }

    /// Gives each prompt a [`seed`](Self::seed) of its own.
    pub fn seeds(self, seeds: impl IntoIterator<Item = u64>) -> Self {
        Self { seeds: Seeds::Each(seeds.into_iter().collect()), ..self }
    }

    pub(super) fn check(&self, prompts: usize) -> Result<()> {
        let Self { n, max_tokens, temperature, top_p, top_k, top_logprobs, stop, .. } = self;
        ensure!((1..=MAX_N).contains(n), InvalidArgument, "n must be 1 to {MAX_N}, not {n}");
        ensure!(*max_tokens > 0, InvalidArgument, "max_tokens must be at least 1");
        let is_valid = (0.0..=f32::MAX).contains(temperature);
        ensure!(is_valid, InvalidArgument, "temperature must be 0 or more, not {temperature}");
        let is_valid = *top_p > 0.0 && *top_p <= 1.0;
        ensure!(is_valid, InvalidArgument, "top_p must be above 0 and at most 1, not {top_p}");
        ensure!(*top_k != Some(0), InvalidArgument, "top_k must be at least 1, or left out");
        ensure!(
            *top_logprobs <= MAX_ALTERNATIVES,
            InvalidArgument,
            "top_logprobs must be at most {MAX_ALTERNATIVES}, not {top_logprobs}"
        );
        ensure!(
            stop.len() <= MAX_STOPS
                && stop.iter().all(|it| (1..=MAX_STOP_BYTES).contains(&it.len())),
            InvalidArgument,
            "stop takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_BYTES} bytes"
        );
        if let Seeds::Each(seeds) = &self.seeds {
            let count = seeds.len();
            ensure!(
                count == prompts,
                InvalidArgument,
                "there are {count} seeds for {prompts} prompts"
            );
        }
        Ok(())
    }

    /// The kernel's settings, with no random number yet.
    pub(super) fn settings(&self) -> SampleSettings {
        /// Anything colder is greedy in effect, and its inverse would overflow the logits.
        const COLDEST: f32 = 1e-20;
        let is_greedy = self.temperature == 0.0;
        SampleSettings {
            inverse_temperature: if is_greedy {
                1.0
            } else {
                self.temperature.max(COLDEST).recip()
            },
            top_p: self.top_p,
            top_k: self.top_k.and_then(|count| count.try_into().ok()).unwrap_or(0),
            token: if is_greedy { SampleSettings::GREEDY } else { SampleSettings::DRAW },
            alternatives: self.top_logprobs as u32,
            random: [0; 2],
        }
    }
}
