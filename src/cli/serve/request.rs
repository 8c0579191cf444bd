//! The body of a request for completions. A parameter that is not understood is refused, since it may
//! be meant to change the result.

use super::failure::Failure;
use crate::generate::{Chat, LanguageModel, Prompt, Sampling};
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// Bounds the size of an answer. Each alternative that is reported counts as a token.
const MAX_TOKENS_ASKED_FOR: usize = 1 << 20;

/// These say something about the caller, and nothing about the tokens.
const WITHOUT_EFFECT: [&str; 11] = [
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "parallel_tool_calls",
    "request_id",
    "cache_salt",
    "priority",
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    Text,
    Chat,
}

/// What the answer is to look like.
#[derive(Clone, Copy)]
pub(super) struct Format {
    pub(super) route: Route,
    pub(super) n: usize,
    pub(super) streams: bool,
    pub(super) streams_usage: bool,
    pub(super) has_logprobs: bool,
    pub(super) has_token_ids: bool,
    pub(super) names_tokens_by_id: bool,
}

pub(super) struct Request {
    pub(super) prompts: Vec<Prompt>,
    pub(super) sampling: Sampling,
    pub(super) format: Format,
}

/// The parameters that have not been taken yet.
struct Parameters<'a>(BTreeMap<String, &'a RawValue>);

impl Parameters<'_> {
    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Failure> {
        let parsed = self.0.remove(name).map(|raw| serde_json::from_str(raw.get())).transpose();
        parsed.map_err(|cause| {
            Failure::of_parameter(
                name,
                cause.to_string().split(" at line").next().unwrap_or_default(),
            )
        })
    }

    fn flag(&mut self, name: &str) -> Result<bool, Failure> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    fn prompts(&mut self, most: usize) -> Result<Vec<Prompt>, Failure> {
        fn each<P: DeserializeOwned + Into<Prompt>>(raw: &str) -> Option<Vec<Prompt>> {
            let many = serde_json::from_str::<Vec<P>>(raw)
                .or_else(|_| serde_json::from_str(raw).map(|one| vec![one]));
            Some(many.ok()?.into_iter().map(Into::into).collect())
        }
        let raw = self.0.remove("prompt").map_or("", RawValue::get);
        let prompts = each::<String>(raw)
            .or_else(|| each::<Vec<u32>>(raw))
            .filter(|all| (1..=most).contains(&all.len()));
        prompts.ok_or_else(|| {
            Failure::of_parameter(
                "prompt",
                format_args!(
                    "give a text or a list of token ids, or a list of up to {most} of either"
                ),
            )
        })
    }

    fn chat(&mut self) -> Result<Chat, Failure> {
        let mut variables: BTreeMap<String, Box<RawValue>> =
            self.take("chat_template_kwargs")?.unwrap_or_default();
        let messages = self
            .take("messages")?
            .ok_or_else(|| Failure::of_parameter("messages", "it is missing"))?;
        variables.insert("messages".into(), messages);
        if let Some(adds) = self.take("add_generation_prompt")? {
            variables.insert("add_generation_prompt".into(), adds);
        }
        Ok(Chat::from_json(&serde_json::to_string(&variables).map_err(Failure::bad_request)?)?)
    }

    fn sampling(&mut self) -> Result<Sampling, Failure> {
        let stop = match self.take::<Value>("stop")? {
            Some(Value::String(one)) => Ok(vec![one]),
            many => many.map_or(Ok(Vec::new()), serde_json::from_value::<Vec<String>>),
        };
        let sampling = Sampling::new()
            .temperature(self.take("temperature")?.unwrap_or(1.0))
            .top_p(self.take("top_p")?.unwrap_or(1.0))
            .stop(stop.map_err(|cause| Failure::of_parameter("stop", cause))?)
            .stop_token_ids(self.take::<Vec<u32>>("stop_token_ids")?.unwrap_or_default())
            .ignore_eos(self.flag("ignore_eos")?);
        // vLLM's clients turn top-k off with 0 or -1.
        let top_k = self.take::<i64>("top_k")?.filter(|count| ![0, -1].contains(count));
        let sampling =
            top_k.into_iter().fold(sampling, |it, count| it.top_k(count.try_into().unwrap_or(0)));
        let seed = self.take::<i128>("seed")?.map(|seed| seed as u64);
        Ok(seed.into_iter().fold(sampling, Sampling::seed))
    }

    /// Refuses whatever is left, unless it has the value that asks for nothing.
    fn finish(self, format: Format) -> Result<(), Failure> {
        for (name, raw) in
            self.0.iter().filter(|(name, _)| !WITHOUT_EFFECT.contains(&name.as_str()))
        {
            let neutral = match name.as_str() {
                "frequency_penalty" | "presence_penalty" | "min_p" | "min_tokens" => json!(0),
                "repetition_penalty" | "length_penalty" => json!(1),
                "best_of" => json!(format.n),
                "echo"
                | "use_beam_search"
                | "include_stop_str_in_output"
                | "continue_final_message" => json!(false),
                "skip_special_tokens" | "spaces_between_special_tokens" => json!(true),
                "add_special_tokens" => json!(format.route == Route::Text),
                "logit_bias" => json!({}),
                "tools" | "bad_words" => json!([]),
                // Tools are refused, so there is none to choose.
                "tool_choice" if raw.get() == r#""auto""# => continue,
                "tool_choice" => json!("none"),
                "suffix" => json!(""),
                "response_format" => json!({"type": "text"}),
                _ => return Err(Failure::of_parameter(name, "it is not supported")),
            };
            let given: Value = serde_json::from_str(raw.get()).unwrap_or_default();
            if given != neutral
                && given.as_f64().is_none_or(|number| Some(number) != neutral.as_f64())
            {
                return Err(Failure::of_parameter(
                    name,
                    format_args!("only {neutral} is supported"),
                ));
            }
        }
        Ok(())
    }
}

impl Request {
    /// `max_sequences` bounds the prompts times `n`.
    pub(super) fn parse(
        route: Route,
        body: &[u8],
        model: &LanguageModel,
        max_sequences: usize,
    ) -> Result<Self, Failure> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let parameters = serde_json::from_slice(body).map(Parameters);
        let mut given = parameters.map_err(|cause| {
            Failure::bad_request(format_args!("the body is not a JSON object: {cause}"))
        })?;
        given.0.retain(|_, raw| raw.get() != "null");
        let (n, sampling) = (given.take("n")?.unwrap_or(1usize), given.sampling()?);
        let max_tokens: Option<usize> =
            given.take("max_completion_tokens")?.or(given.take("max_tokens")?);
        let alternatives: Option<usize> = match route {
            Route::Text => given.take("logprobs")?,
            Route::Chat => {
                match (given.flag("logprobs")?, given.take("top_logprobs")?.unwrap_or(0)) {
                    (false, 1..) => {
                        return Err(Failure::of_parameter("top_logprobs", "it needs `logprobs`"));
                    }
                    (is_wanted, count) => is_wanted.then_some(count),
                }
            }
        };
        let stream_options: BTreeMap<String, Value> =
            given.take("stream_options")?.unwrap_or_default();
        let format = Format {
            route,
            n,
            streams: given.flag("stream")?,
            streams_usage: stream_options.get("include_usage").is_some_and(|it| it == true),
            has_logprobs: alternatives.is_some(),
            has_token_ids: given.flag("return_token_ids")?,
            names_tokens_by_id: given.flag("return_tokens_as_token_ids")?,
        };
        let prompts = match route {
            Route::Text => given.prompts(max_sequences)?,
            Route::Chat => vec![given.chat()?.into()],
        };
        given.finish(format)?;

        let (sequences, alternatives) =
            (prompts.len().saturating_mul(n), alternatives.unwrap_or(0));
        if sequences > max_sequences {
            return Err(Failure::bad_request(format_args!(
                "it asks for {sequences} completions, and the most is {max_sequences}"
            )));
        }
        let most_tokens = MAX_TOKENS_ASKED_FOR / sequences.max(1) / (1 + alternatives.min(100));
        let (prompts, max_tokens) = match (route, max_tokens) {
            (_, Some(asked)) if asked > most_tokens => {
                return Err(Failure::of_parameter(
                    "max_tokens",
                    format_args!("the most for this request is {most_tokens}"),
                ));
            }
            (_, Some(asked)) => (prompts, asked),
            (Route::Text, None) => (prompts, 16),
            // A reply may be as long as there is room for.
            (Route::Chat, None) => {
                let ids = model.encode(&prompts[0])?;
                let room = model.max_sequence_length().saturating_sub(ids.len());
                (vec![ids.into()], room.min(most_tokens).max(1))
            }
        };
        Ok(Self {
            prompts,
            sampling: sampling.n(n).max_tokens(max_tokens).top_logprobs(alternatives),
            format,
        })
    }
}
