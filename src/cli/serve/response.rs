//! Completions as OpenAI's JSON: whole, or in chunks of what is new.

use super::Server;
use super::request::{Format, Route};
use crate::cli::generate::version_json;
use crate::generate::Completion;
use serde_json::{Map, Value, json};
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

/// How much of a completion has been sent.
#[derive(Clone, Copy, Default)]
struct Sent {
    tokens: usize,
    text_bytes: usize,
    /// The characters in the texts of those tokens.
    offset: usize,
}

pub(super) struct Answer {
    server: Arc<Server>,
    pub(super) format: Format,
    id: String,
    created: u64,
    sent: Vec<Sent>,
}

pub(super) fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// JSON has no infinity, and this is what OpenAI gives in its place.
fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

impl Answer {
    pub(super) fn new(server: Arc<Server>, format: Format, completions: usize) -> Self {
        let kind = if format.route == Route::Chat { "chatcmpl" } else { "cmpl" };
        let id = format!("{kind}-{:016x}", crate::seed::entropy());
        Self {
            server,
            format,
            id,
            created: unix_seconds(),
            sent: vec![Sent::default(); completions],
        }
    }

    pub(super) fn whole(&mut self, completions: &[Completion]) -> Value {
        let choices =
            completions.iter().enumerate().map(|(index, it)| self.choice(index, it)).collect();
        let mut answer = self.envelope(choices, completions.first());
        answer["usage"] = self.usage(completions);
        answer
    }

    /// The chunks for the completions that have new tokens.
    pub(super) fn chunks(&mut self, completions: &[Completion]) -> Vec<Value> {
        let mut chunks = Vec::new();
        for (index, completion) in completions.iter().enumerate() {
            let sent = self.sent[index].tokens;
            if completion.token_ids.len() == sent {
                continue;
            }
            // OpenAI's client would count the log-probabilities of a chat's first chunk twice.
            if sent == 0 && self.format.route == Route::Chat {
                let delta = json!({"role": "assistant", "content": ""});
                let opening = json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null});
                chunks.push(self.envelope(vec![opening], Some(completion)));
            }
            let choice = self.choice(index, completion);
            chunks.push(self.envelope(vec![choice], None));
        }
        chunks
    }

    pub(super) fn usage_chunk(&self, completions: &[Completion]) -> Value {
        let mut chunk = self.envelope(Vec::new(), None);
        chunk["usage"] = self.usage(completions);
        chunk
    }

    fn envelope(&self, choices: Vec<Value>, with_prompt_of: Option<&Completion>) -> Value {
        let object = match (self.format.route, self.format.streams) {
            (Route::Text, _) => "text_completion",
            (Route::Chat, false) => "chat.completion",
            (Route::Chat, true) => "chat.completion.chunk",
        };
        let mut envelope = json!({"id": self.id, "object": object, "created": self.created, "model": self.server.name});
        envelope["choices"] = choices.into();
        // A chat has one prompt, so vLLM puts its ids here.
        if let Some(completion) =
            with_prompt_of.filter(|_| self.format.has_token_ids && self.format.route == Route::Chat)
        {
            envelope["prompt_token_ids"] = json!(*completion.prompt_ids);
        }
        envelope
    }

    fn usage(&self, completions: &[Completion]) -> Value {
        let read: usize =
            completions.iter().step_by(self.format.n).map(|it| it.prompt_ids.len()).sum();
        let generated: usize = completions.iter().map(|it| it.token_ids.len()).sum();
        json!({"prompt_tokens": read, "completion_tokens": generated, "total_tokens": read + generated})
    }

    /// All of a completion that has not been sent yet.
    fn choice(&mut self, index: usize, completion: &Completion) -> Value {
        let (sent, Format { route, streams, .. }) = (self.sent[index], self.format);
        let (new, text) =
            (sent.tokens..completion.token_ids.len(), &completion.text[sent.text_bytes..]);
        let mut choice = json!({
            "index": index,
            "finish_reason": completion.finish_reason.map(|reason| reason.to_string()),
            "versions": Vec::from_iter(completion.versions[new.clone()].iter().copied().map(version_json)),
        });
        let (key, content) = match route {
            Route::Text => ("text", json!(text)),
            Route::Chat if streams => ("delta", json!({"content": text})),
            Route::Chat => ("message", json!({"role": "assistant", "content": text})),
        };
        choice[key] = content;
        choice["logprobs"] = match route {
            _ if !self.format.has_logprobs => Value::Null,
            Route::Text => self.text_logprobs(index, completion, new.clone()),
            Route::Chat => self.chat_logprobs(completion, new.clone()),
        };
        if self.format.has_token_ids {
            choice["token_ids"] = json!(completion.token_ids[new.clone()]);
            if sent.tokens == 0 {
                choice["prompt_token_ids"] = json!(*completion.prompt_ids);
            }
        }
        self.sent[index] =
            Sent { tokens: new.end, text_bytes: completion.text.len(), ..self.sent[index] };
        choice
    }

    fn token_name(&self, id: u32) -> String {
        let text = (!self.format.names_tokens_by_id).then(|| self.server.model.token_text(id));
        // Parts of characters would all have one name.
        let text = text.flatten().filter(|text| !text.contains(char::REPLACEMENT_CHARACTER));
        text.unwrap_or_else(|| format!("token_id:{id}"))
    }

    fn text_logprobs(&mut self, index: usize, completion: &Completion, new: Range<usize>) -> Value {
        let (mut tokens, mut offsets, mut tops) = (Vec::new(), Vec::new(), Vec::new());
        for position in new.clone() {
            let chosen = (completion.token_ids[position], completion.logprobs[position]);
            let alternatives = completion.top_logprobs.get(position).into_iter().flatten().rev();
            let top = alternatives
                .chain([&chosen])
                .map(|&(id, logprob)| (self.token_name(id), json!(finite(logprob))));
            tops.push(Map::from_iter(top));
            tokens.push(self.token_name(chosen.0));
            offsets.push(self.sent[index].offset);
            self.sent[index].offset +=
                self.server.model.token_text(chosen.0).map_or(0, |text| text.chars().count());
        }
        let logprobs = Vec::from_iter(completion.logprobs[new].iter().copied().map(finite));
        json!({"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets})
    }

    fn chat_logprobs(&self, completion: &Completion, new: Range<usize>) -> Value {
        let entry = |&(id, logprob): &(u32, f32)| {
            // A token that is only a part of a character has no text to take the bytes from.
            let text = self
                .server
                .model
                .token_text(id)
                .filter(|text| !text.contains(char::REPLACEMENT_CHARACTER));
            json!({"token": self.token_name(id), "logprob": finite(logprob), "bytes": text.map(String::into_bytes)})
        };
        let content = new.map(|position| {
            let mut chosen =
                entry(&(completion.token_ids[position], completion.logprobs[position]));
            chosen["top_logprobs"] =
                completion.top_logprobs.get(position).into_iter().flatten().map(entry).collect();
            chosen
        });
        json!({"content": Vec::from_iter(content)})
    }
}
