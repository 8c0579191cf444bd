//! A model's `tokenizer.json` and chat template.

use super::chat::{Chat, ChatTemplate};
use super::folder::{self, Folder};
use crate::error::{Result, error};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper};

pub(super) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// A model whose template is missing or broken still takes text and ids.
    template: Result<ChatTemplate>,
}

impl Tokenizer {
    /// Gives `None` for a folder that has none.
    pub(super) fn load(folder: &Folder) -> Result<Option<Self>> {
        let Some(json) = folder.text(folder::TOKENIZER)? else { return Ok(None) };
        let corrupt =
            |cause| error!(Corrupt, "{}: {cause}", folder.0.join(folder::TOKENIZER).display());
        let mut inner: tokenizers::Tokenizer = json.parse().map_err(corrupt)?;
        // A trainer saves the settings of its last batch, which would cut or pad prompts.
        inner.with_padding(None).with_truncation(None).map_err(corrupt)?;
        let settings: serde_json::Value =
            folder.json(folder::TOKENIZER_CONFIG)?.unwrap_or_default();
        let model: serde_json::Value = folder.json(folder::CONFIG)?.unwrap_or_default();
        // A prompt should have the ids that it has in the trainer, and transformers 5 builds some steps
        // from the class in place of the file, except for Mistral.
        match settings["tokenizer_class"].as_str().map(|class| class.trim_end_matches("Fast")) {
            Some("GPT2Tokenizer") => drop_digit_splitting(&mut inner),
            Some("LlamaTokenizer") if model["model_type"] != "mistral" => {
                use_metaspace(&mut inner, &settings).map_err(corrupt)?
            }
            _ => {}
        }
        Ok(Some(Self { inner, template: ChatTemplate::load(folder) }))
    }

    pub(super) fn encode(&self, text: &str, adds_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.inner.encode_fast(text, adds_special_tokens);
        Ok(encoding
            .map_err(|cause| error!(InvalidInput, "cannot tokenize it: {cause}"))?
            .get_ids()
            .into())
    }

    pub(super) fn render(&self, chat: &Chat) -> Result<String> {
        self.template.as_ref().map_err(Clone::clone)?.render(chat)
    }

    /// Leaves out special tokens, and ids that the tokenizer does not have.
    pub(super) fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, true).map_err(|cause| error!(InvalidInput, "cannot decode: {cause}"))
    }

    /// The text of one token, special or not, as it reads inside a text.
    pub(super) fn token_text(&self, id: u32) -> String {
        // Some decoders drop a space at the start, so the token is read after a copy of itself.
        let [once, twice] =
            [&[id][..], &[id, id]].map(|ids| self.inner.decode(ids, false).unwrap_or_default());
        twice.strip_prefix(&once).filter(|rest| rest.ends_with(&once)).unwrap_or(&once).into()
    }

    pub(super) fn special_token(&self, text: &str) -> Option<u32> {
        self.inner
            .token_to_id(text)
            .filter(|_| self.inner.get_added_vocabulary().is_special_token(text))
    }
}

/// Llama 2's file puts a space after each special token, and a second before a text that has one.
fn use_metaspace(
    tokenizer: &mut tokenizers::Tokenizer,
    settings: &serde_json::Value,
) -> tokenizers::Result<()> {
    let prepends = matches!(tokenizer.get_normalizer(), Some(NormalizerWrapper::Sequence(steps))
        if matches!(steps.as_ref(), [NormalizerWrapper::Prepend(_), _]));
    if prepends || matches!(tokenizer.get_pre_tokenizer(), Some(PreTokenizerWrapper::Metaspace(_)))
    {
        let scheme = match (settings["add_prefix_space"].as_bool(), settings["legacy"].as_bool()) {
            (Some(false), _) => PrependScheme::Never,
            (_, Some(true)) => PrependScheme::Always,
            _ => PrependScheme::First,
        };
        tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
        tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
    }
    Ok(())
}

/// This step of SmolLM2's file changes the tokens of white space before a digit.
fn drop_digit_splitting(tokenizer: &mut tokenizers::Tokenizer) {
    if let Some(PreTokenizerWrapper::Sequence(steps)) = tokenizer.get_pre_tokenizer()
        && let [PreTokenizerWrapper::Digits(_), rest] = steps.as_ref()
    {
        let rest = rest.clone();
        tokenizer.with_pre_tokenizer(Some(rest));
    }
}
