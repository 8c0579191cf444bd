//! Turns a completion's tokens into text as they come, and finds its stop strings.

use super::tokenizer::Tokenizer;
use crate::error::Result;

#[derive(Clone, Default)]
pub(super) struct Detokenizer {
    /// The tokens that are not text yet, after some that are. A token's text can depend on the one
    /// before it, as a leading space does.
    window: Vec<u32>,
    /// How many of the window's tokens are text already.
    context: usize,
    /// Text that may be the start of a stop string.
    held: String,
}

impl Detokenizer {
    /// Makes the text continue that of these tokens.
    pub(super) fn after(tokens: &[u32]) -> Self {
        const CONTEXT_TOKENS: usize = 4;
        let window = tokens[tokens.len().saturating_sub(CONTEXT_TOKENS)..].to_vec();
        Self { context: window.len(), window, held: String::new() }
    }

    /// Appends to `text` what can no longer change, and says whether a stop string has ended it.
    /// With `is_last`, nothing is held back.
    pub(super) fn push(
        &mut self,
        tokenizer: &Tokenizer,
        (token, is_last): (Option<u32>, bool),
        stops: &[String],
        text: &mut String,
    ) -> Result<bool> {
        /// A character has at most four bytes, so more tokens than this will not complete it.
        const MOST_PENDING: usize = 16;
        self.window.extend(token);
        let before = tokenizer.decode(&self.window[..self.context])?;
        let all = tokenizer.decode(&self.window)?;
        let is_cut = all.ends_with(char::REPLACEMENT_CHARACTER);
        if is_last || !is_cut || self.window.len() - self.context > MOST_PENDING {
            let same = before.chars().zip(all.chars()).take_while(|(a, b)| a == b);
            let new = &all[same.map(|(a, _)| a.len_utf8()).sum()..];
            self.held.push_str(new);
            // Tokens with no text, such as special ones, are no context.
            match new.is_empty() && !is_cut && self.window.len() > MOST_PENDING {
                true => self.window.truncate(self.context),
                false if new.is_empty() => {}
                false => {
                    self.window.drain(..self.context);
                    self.context = self.window.len();
                }
            }
        }
        if let Some(end) = stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            text.push_str(&self.held[..end]);
            return Ok(true);
        }
        let may_start_stop =
            |&at: &usize| stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let kept =
            self.held.char_indices().map(|(at, _)| at).find(may_start_stop).filter(|_| !is_last);
        text.extend(self.held.drain(..kept.unwrap_or(self.held.len())));
        Ok(false)
    }
}
