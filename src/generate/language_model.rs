//! A loaded language model, which checks each call before the scheduler sees it.

use super::chat::Chat;
use super::companions;
use super::config::Config;
use super::decoder;
use super::detokenizer::Detokenizer;
use super::engine::{Activity, Engine};
use super::folder::{self, Folder};
use super::generation::{Completion, Draft, FinishReason, Generation, Stops};
use super::mailbox::{Mailbox, Sender};
use super::options::LanguageOptions;
use super::request::{Call, Request};
use super::sampling::{Sampling, Seeds};
use super::scheduler::Limits;
use super::tokenizer::Tokenizer;
use crate::checkpoint::{Reader, unwrapped};
use crate::device::Device;
use crate::error::{Error, Result, ensure, error};
use crate::graph::decoding::PAGE_TOKENS;
use crate::memory::{Usage, human_bytes};
use crate::runtime::{Follower, Model, RestoreReport, Version};
use crate::seed::entropy;
use crate::tensor::DType;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// What a completion continues.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Prompt {
    /// Text, to which the tokenizer adds its special tokens, such as the one that begins a sequence.
    Text(String),
    /// Tokens, which are taken as they are and need no tokenizer.
    Ids(Vec<u32>),
    /// A conversation, which the model's chat template turns into text.
    Chat(Chat),
}

macro_rules! prompt_from {
    ($($type:ty => $variant:ident),+) => {
        $(impl From<$type> for Prompt {
            fn from(prompt: $type) -> Self {
                Self::$variant(prompt.into())
            }
        })+
    };
}

prompt_from!(&str => Text, String => Text, &[u32] => Ids, Vec<u32> => Ids, Chat => Chat);

/// A Llama, Mistral, Qwen2, Qwen3 or SmolLM3 model, whose weights can be replaced while it generates.
///
/// Clones are handles to the same model. Calls from all threads are batched together.
#[derive(Clone)]
pub struct LanguageModel {
    engine: Arc<Engine>,
    config: Arc<Config>,
    tokenizer: Option<Arc<Tokenizer>>,
}

impl LanguageModel {
    /// Loads a folder that transformers saved, or a model on the Hugging Face Hub by its name, as
    /// version 0. Any other architecture or setting is refused by name.
    #[track_caller]
    pub fn load(folder_or_name: impl AsRef<Path>, options: LanguageOptions) -> Result<Self> {
        let folder = Folder::find(folder_or_name.as_ref())?;
        let (config, weights) = (Arc::new(Config::read(&folder)?), folder.weights()?);
        for (name, limit) in
            [("max_step_tokens", options.max_step_tokens), ("max_sequences", options.max_sequences)]
        {
            let is_valid = limit.is_none_or(|limit| (1..=1 << 16).contains(&limit));
            ensure!(is_valid, InvalidArgument, "{name} must be 1 to 65,536");
        }
        let dtype = options.dtype.map_or_else(|| stored_dtype(&weights), Ok)?;
        // Parsing the tokenizer takes about as long as reading a small model.
        let tokenizer = std::thread::Builder::new().spawn(move || Tokenizer::load(&folder));
        let tokenizer = tokenizer.map_err(|cause| error!(Io, "cannot start a thread: {cause}"))?;
        let loaded = Arc::clone(&config);
        let model = Model::of_checkpoint(
            &decoder::graph(&config)?,
            options.runtime.clone().dtype(dtype),
            &weights,
            Box::new(move |weights| companions::check(&loaded, weights)),
        );
        let tokenizer = tokenizer
            .join()
            .unwrap_or_else(|_| Err(error!(Corrupt, "the tokenizer cannot be read")));
        let (model, tokenizer) = (model?, tokenizer?.map(Arc::new));
        let limits = limits(&config, &model, &options);
        Ok(Self { engine: Engine::new(model, limits), config, tokenizer })
    }

    /// Generates `n` completions for each prompt in turn. Bad input is refused before any work is done.
    pub fn generate<P: Into<Prompt>>(
        &self,
        prompts: impl IntoIterator<Item = P>,
        sampling: &Sampling,
    ) -> Result<Vec<Completion>> {
        self.start(prompts, sampling)?.finish()
    }

    /// Begins [`generate`](Self::generate) and returns, for a caller that streams or may cancel.
    pub fn start<P: Into<Prompt>>(
        &self,
        prompts: impl IntoIterator<Item = P>,
        sampling: &Sampling,
    ) -> Result<Generation> {
        let prompts = Vec::from_iter(prompts.into_iter().map(Into::into));
        sampling.check(prompts.len())?;
        let (stops, room, Sampling { n, max_tokens, .. }) =
            (self.stops(sampling)?, self.cache_room(), sampling);
        let mut checked = Vec::new();
        for (index, prompt) in prompts.iter().enumerate() {
            let ids = self
                .encode(prompt)
                .and_then(|ids| self.check_fits(&ids, *max_tokens, room).map(|()| ids));
            checked.push(Arc::<[u32]>::from(
                ids.map_err(|cause| about("prompt", index, prompts.len(), cause))?,
            ));
        }
        let (mailbox, call) = self.open_call(prompts.len() * n, sampling, &stops);
        let (mut requests, mut parts) = (Vec::new(), (Vec::new(), Vec::new()));
        for (index, (prompt, prompt_ids)) in prompts.iter().zip(checked).enumerate() {
            let seed = match &sampling.seeds {
                Seeds::FromSystem => entropy(),
                Seeds::Same(seed) => *seed,
                Seeds::Each(seeds) => seeds[index],
            };
            let (own, limits) = (index * n..(index + 1) * n, (*max_tokens, seed));
            requests.push(Request::generating(
                Arc::clone(&call),
                Arc::clone(&prompt_ids),
                own,
                limits,
            ));
            let detokenizer =
                Detokenizer::after(if let Prompt::Text(_) = prompt { &prompt_ids } else { &[] });
            let part = (
                Completion { prompt_ids, ..Completion::default() },
                Draft { max_tokens: *max_tokens, detokenizer },
            );
            parts.extend(std::iter::repeat_n(part, *n));
        }
        self.engine.submit(requests)?;
        Ok(Generation::new(mailbox, self.tokenizer.clone(), stops, parts))
    }

    /// For each sequence, the log-probabilities of all its tokens but the first, at this temperature.
    /// On the same weights they have the very bits that generating those tokens gave.
    pub fn score(
        &self,
        sequences: &[impl AsRef<[u32]>],
        temperature: f32,
    ) -> Result<Vec<Vec<f32>>> {
        let completions = self.start_scoring(sequences, temperature)?.finish()?;
        Ok(completions.into_iter().map(|completion| completion.logprobs).collect())
    }

    /// Begins [`score`](Self::score) and returns. Each sequence counts as a completion of its first
    /// token, with no text, so its versions are there too.
    pub fn start_scoring(
        &self,
        sequences: &[impl AsRef<[u32]>],
        temperature: f32,
    ) -> Result<Generation> {
        let (sampling, room) = (Sampling::new().temperature(temperature), self.cache_room());
        sampling.check(sequences.len())?;
        for (index, ids) in sequences.iter().enumerate() {
            self.check_fits(ids.as_ref(), 0, room)
                .map_err(|cause| about("sequence", index, sequences.len(), cause))?;
        }
        let (mailbox, call) = self.open_call(sequences.len(), &sampling, &Stops::default());
        let (mut requests, mut parts) = (Vec::new(), (Vec::new(), Vec::new()));
        for (index, ids) in sequences.iter().map(AsRef::as_ref).enumerate() {
            requests
                .extend((ids.len() > 1).then(|| Request::scoring(Arc::clone(&call), ids, index)));
            let finish_reason = (ids.len() == 1).then_some(FinishReason::Length);
            let completion =
                Completion { prompt_ids: ids[..1].into(), finish_reason, ..Completion::default() };
            parts.extend([(
                completion,
                Draft { max_tokens: ids.len() - 1, detokenizer: Detokenizer::default() },
            )]);
        }
        self.engine.submit(requests)?;
        Ok(Generation::new(mailbox, None, Stops::default(), parts))
    }

    /// The tokens that the model would read for a prompt.
    pub fn encode(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        /// No real text has so many to a token, and tokenizing it would take long to show that.
        const MOST_BYTES_PER_TOKEN: usize = 64;
        let (text, is_plain) = match prompt {
            Prompt::Ids(ids) => return Ok(ids.clone()),
            Prompt::Text(text) => (text, true),
            Prompt::Chat(chat) => (&self.tokenizer()?.render(chat)?, false),
        };
        let (bytes, context) = (text.len(), self.context_length());
        ensure!(
            bytes <= context * MOST_BYTES_PER_TOKEN,
            InvalidInput,
            "its {bytes} bytes exceed the model's context of {context} tokens"
        );
        // A template writes the special tokens itself.
        self.tokenizer()?.encode(text, is_plain)
    }

    /// The text of these tokens, without the special ones.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer()?.decode(ids)
    }

    /// The text of one token, special or not. There is none without a tokenizer.
    pub fn token_text(&self, id: u32) -> Option<String> {
        self.tokenizer.as_ref().map(|tokenizer| tokenizer.token_text(id))
    }

    /// The most tokens that a prompt and its completion may have together.
    pub fn context_length(&self) -> usize {
        self.config.context_length
    }

    /// The most tokens that a sequence could have now, by the context length and by the memory.
    pub fn max_sequence_length(&self) -> usize {
        self.context_length()
            .min((self.cache_room() / self.engine.limits.page_bytes).saturating_mul(PAGE_TOKENS))
    }

    /// What the scheduler is doing, and has done.
    pub fn activity(&self) -> Activity {
        self.engine.activity()
    }

    /// The model that holds the weights, for all the ways to replace and inspect them. It runs only
    /// through this type.
    pub fn model(&self) -> &Model {
        &self.engine.model
    }

    /// [`Model::restore`]. A sequence that is under way goes on with the new weights from its next
    /// token, on the keys and values that it has.
    pub fn restore(&self, checkpoint: impl AsRef<Path>) -> Result<RestoreReport> {
        self.model().restore(checkpoint)
    }

    /// [`Model::follow`].
    pub fn follow(&self, location: impl AsRef<Path>) -> Result<Follower> {
        self.model().follow(location)
    }

    /// [`Model::version`].
    pub fn version(&self) -> Version {
        self.model().version()
    }

    /// [`Model::memory`], with the KV cache.
    pub fn memory(&self) -> Usage {
        self.model().memory()
    }

    fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_deref().ok_or_else(|| {
            error!(
                Unsupported,
                "text needs a {} in the model's folder; without one, use ids",
                folder::TOKENIZER
            )
        })
    }

    fn open_call(
        &self,
        completions: usize,
        sampling: &Sampling,
        stops: &Stops,
    ) -> (Arc<Mailbox>, Arc<Call>) {
        let (mailbox, mut settings) = (Mailbox::new(completions), sampling.settings());
        settings.alternatives = settings.alternatives.min(self.config.vocabulary as u32);
        let (sender, stop_tokens) = (Sender(Arc::clone(&mailbox)), Arc::clone(&stops.tokens));
        (mailbox, Arc::new(Call { sender, settings, stop_tokens }))
    }

    fn stops(&self, sampling: &Sampling) -> Result<Stops> {
        self.check_ids(&sampling.stop_token_ids)
            .map_err(|cause| cause.context("stop_token_ids"))?;
        let mut tokens = sampling.stop_token_ids.clone();
        tokens.extend(self.config.eos_token_ids.iter().filter(|_| !sampling.ignore_eos));
        // A special token is not in the text, so a stop string that is one could never be found there.
        for string in &sampling.stop {
            tokens.extend(
                self.tokenizer().map_err(|cause| cause.context("stop"))?.special_token(string),
            );
        }
        tokens.sort_unstable();
        Ok(Stops { tokens: tokens.into(), strings: sampling.stop.clone() })
    }

    fn cache_room(&self) -> usize {
        self.model().room_for_runs().min(self.engine.limits.cache_bytes)
    }

    fn check_ids(&self, ids: &[u32]) -> Result<()> {
        let vocabulary = self.config.vocabulary;
        match ids.iter().find(|&&id| id as usize >= vocabulary) {
            Some(id) => {
                Err(error!(InvalidInput, "the token {id} is not in the vocabulary of {vocabulary}"))
            }
            None => Ok(()),
        }
    }

    fn check_fits(&self, ids: &[u32], max_tokens: usize, room: usize) -> Result<()> {
        let (length, context) = (ids.len(), self.context_length());
        ensure!(length > 0, InvalidInput, "it has no tokens, and a model needs one to go on from");
        self.check_ids(ids)?;
        let tokens = || match max_tokens {
            0 => format!("its {length} tokens"),
            _ => format!("its {length} tokens and max_tokens = {max_tokens}"),
        };
        let total = length.saturating_add(max_tokens);
        ensure!(
            total <= context,
            InvalidInput,
            "{} exceed the model's context of {context}",
            tokens()
        );
        let bytes = (total - 1).div_ceil(PAGE_TOKENS) * self.engine.limits.page_bytes;
        ensure!(
            bytes <= room,
            OutOfMemory,
            "{} need a KV cache of {}, and the limits leave {}",
            tokens(),
            human_bytes(bytes),
            human_bytes(room)
        );
        Ok(())
    }
}

fn about(noun: &str, index: usize, count: usize, cause: Error) -> Error {
    cause.context(if count == 1 { format!("the {noun}") } else { format!("{noun} {index}") })
}

/// The type that a checkpoint's matrices have in common, or else `f32`, which holds them all.
fn stored_dtype(weights: &Path) -> Result<DType> {
    let tensors = Reader::peek(weights)?.0.tensors;
    let embedding = tensors.iter().find(|it| unwrapped(&it.name) == decoder::EMBEDDING);
    let is_common = |it: &&crate::checkpoint::StoredTensor| {
        tensors.iter().all(|other| other.shape.len() != 2 || other.dtype == it.dtype)
    };
    let dtype = embedding.filter(is_common).and_then(|it| it.dtype.as_float());
    Ok(dtype.filter(|dtype| dtype.size() == 2).unwrap_or(DType::F32))
}

fn limits(config: &Config, model: &Model, options: &LanguageOptions) -> Limits {
    let (step_tokens, sequences) =
        if model.device() == Device::Cpu { (256, 128) } else { (4096, 256) };
    let step_tokens = options.max_step_tokens.unwrap_or(step_tokens);
    let (sequences, attention) = (options.max_sequences.unwrap_or(sequences), config.attention());
    let page_elements = config.layers.len() * attention.kv_heads * attention.head_elements();
    let activations = step_tokens * (3 * config.intermediate + 8 * config.hidden)
        + 2 * sequences * config.vocabulary;
    Limits {
        step_tokens,
        sequences,
        page_bytes: page_elements * model.cache_dtype(attention.head_dim).size(),
        cache_bytes: options.cache_limit.unwrap_or(usize::MAX),
        arena_bytes: activations * size_of::<f32>(),
    }
}

impl fmt::Debug for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("LanguageModel");
        fields.field("layers", &self.config.layers.len()).field("version", &self.version());
        fields.finish_non_exhaustive()
    }
}
