//! One prompt with its sequences, and the pages that they hold.

use super::batch::Batch;
use super::mailbox::{Sender, Token};
use crate::error::error;
use crate::graph::decoding::{PAGE_TOKENS, SampleSettings, Sampled};
use crate::graph::mix;
use crate::memory::{Page, PagedCache};
use crate::runtime::Version;
use std::ops::Range;
use std::sync::Arc;

/// What the requests of one call have in common.
pub(super) struct Call {
    pub(super) sender: Sender,
    pub(super) settings: SampleSettings,
    /// They are sorted.
    pub(super) stop_tokens: Arc<[u32]>,
}

pub(super) struct Request {
    pub(super) call: Arc<Call>,
    prompt: Arc<[u32]>,
    max_tokens: usize,
    /// The whole pages of the prompt, which its sequences share. Each reads the rest of the prompt for
    /// itself, so no page is ever copied.
    pub(super) shared_pages: Vec<Page>,
    /// How many tokens belong in the shared pages, and how many are there.
    shared_length: usize,
    shared_cached: usize,
    pub(super) sequences: Vec<Sequence>,
}

pub(super) struct Sequence {
    /// Its place among the call's completions.
    completion: usize,
    /// It decides the draws.
    key: u64,
    /// The tokens after the prompt: those drawn so far, or all that are to be scored.
    continuation: Vec<u32>,
    /// How many of them have been sent.
    sent: usize,
    /// Its own pages, which follow the shared ones. It is *resident* if it has any.
    pub(super) pages: Vec<Page>,
    /// How many tokens are in those pages.
    cached: usize,
    is_finished: bool,
}

impl Sequence {
    fn new(completion: usize, key: u64, continuation: Vec<u32>) -> Self {
        Self {
            completion,
            key,
            continuation,
            sent: 0,
            pages: Vec::new(),
            cached: 0,
            is_finished: false,
        }
    }

    /// Gives up its pages. Its tokens stay, so it can be recomputed.
    pub(super) fn evict(&mut self, cache: &mut PagedCache) {
        self.pages.drain(..).for_each(|page| cache.free(page));
        self.cached = 0;
    }
}

impl Request {
    /// The prompt is not empty.
    pub(super) fn generating(
        call: Arc<Call>,
        prompt: Arc<[u32]>,
        completions: Range<usize>,
        (max_tokens, seed): (usize, u64),
    ) -> Self {
        // With the prompt in the key, one seed gives different prompts independent draws.
        let key = prompt.iter().fold(mix(0, seed), |key, &token| mix(key, token.into()));
        let sequence = |(completion, nth)| Sequence::new(completion, mix(key, nth), Vec::new());
        let shared_length = match completions.len() {
            1 => 0,
            _ => (prompt.len() - 1) / PAGE_TOKENS * PAGE_TOKENS,
        };
        let sequences = completions.zip(0..).map(sequence).collect();
        Self {
            call,
            prompt,
            max_tokens,
            shared_pages: Vec::new(),
            shared_length,
            shared_cached: 0,
            sequences,
        }
    }

    /// Scoring is generating after the first token, with every later one given. There are at least two.
    pub(super) fn scoring(call: Arc<Call>, tokens: &[u32], completion: usize) -> Self {
        let mut request = Self::generating(
            call,
            tokens[..1].into(),
            completion..completion + 1,
            (tokens.len() - 1, 0),
        );
        request.sequences[0].continuation = tokens[1..].into();
        request
    }

    /// The positions of a sequence that have a token and are not in its own pages yet. The very last
    /// token is never read.
    fn pending(&self, sequence: &Sequence) -> Range<usize> {
        let known = self.prompt.len() + sequence.continuation.len().min(self.max_tokens - 1);
        self.shared_length + sequence.cached..known
    }

    pub(super) fn is_decoding(&self, sequence: usize) -> bool {
        let sequence = &self.sequences[sequence];
        sequence.cached > 0 && self.pending(sequence).len() == 1
    }

    /// How many more shared pages, and own pages, a sequence needs for all its tokens so far.
    pub(super) fn missing_pages(&self, sequence: usize) -> [usize; 2] {
        let (sequence, shared) = (&self.sequences[sequence], self.shared_length / PAGE_TOKENS);
        let own = self.pending(sequence).end.div_ceil(PAGE_TOKENS) - shared;
        [shared - self.shared_pages.len(), own - sequence.pages.len()]
    }

    /// Adds what the shared pages lack, as far as there is room, and gives the number of tokens.
    pub(super) fn add_shared(&self, batch: &mut Batch, cache: &PagedCache, room: usize) -> usize {
        let positions = self.shared_cached..self.shared_length.min(self.shared_cached + room);
        if !positions.is_empty() {
            let pages = self.shared_pages.iter().map(|page| cache.handle(page));
            batch.add(pages, positions.clone(), |position| (self.prompt[position], None));
        }
        positions.len()
    }

    /// Adds a sequence's pending tokens, within a room of tokens and of rows, and gives their number.
    pub(super) fn add_own(
        &self,
        sequence: usize,
        batch: &mut Batch,
        cache: &PagedCache,
        [tokens, rows]: [usize; 2],
    ) -> usize {
        let sequence = &self.sequences[sequence];
        let (pending, first_row) = (self.pending(sequence), self.prompt.len() - 1 + sequence.sent);
        let end = pending.end.min(pending.start + tokens).min(first_row + rows);
        let at = |position: usize| {
            let after_prompt = position.checked_sub(self.prompt.len());
            let token = after_prompt
                .map_or_else(|| self.prompt[position], |nth| sequence.continuation[nth]);
            let settings = || self.settings(sequence, position + 1 - self.prompt.len());
            (token, (position >= first_row).then(settings))
        };
        let pages = self.shared_pages.iter().chain(&sequence.pages).map(|page| cache.handle(page));
        batch.add(pages, pending.start..end, at);
        end - pending.start
    }

    fn settings(&self, sequence: &Sequence, nth: usize) -> SampleSettings {
        let (settings, random) = (self.call.settings, mix(sequence.key, nth as u64));
        let token = sequence.continuation.get(nth).map_or(settings.token, |&given| given as i32);
        SampleSettings { token, random: [random as u32, (random >> 32) as u32], ..settings }
    }

    pub(super) fn advance_shared(&mut self, tokens: usize) {
        self.shared_cached += tokens;
    }

    /// Notes that a step has read these tokens, and sends the results of their rows.
    pub(super) fn advance_own(
        &mut self,
        sequence: usize,
        tokens: usize,
        results: &[Sampled],
        version: Version,
    ) {
        let (Call { sender, settings, stop_tokens }, sequence) =
            (&*self.call, &mut self.sequences[sequence]);
        sequence.cached += tokens;
        for Sampled { token, alternatives } in results {
            if token.logprob.is_nan() {
                return sender
                    .fail(error!(NonFinite, "version {version} gives logits that are not finite"));
            }
            let (id, alternatives) =
                (token.id as u32, &alternatives[..settings.alternatives as usize]);
            let alternatives = alternatives.iter().map(|it| (it.id as u32, it.logprob)).collect();
            let completion = sequence.completion;
            sender.send(Token { completion, id, logprob: token.logprob, alternatives, version });
            sequence
                .continuation
                .extend((sequence.sent == sequence.continuation.len()).then_some(id));
            sequence.sent += 1;
            sequence.is_finished =
                sequence.sent == self.max_tokens || stop_tokens.binary_search(&id).is_ok();
        }
    }

    /// Drops the sequences that are finished or unwanted, and says whether any is left.
    pub(super) fn retire(&mut self, cache: &mut PagedCache) -> bool {
        let mailbox = &self.call.sender.0;
        let is_over = |it: &mut Sequence| it.is_finished || !mailbox.is_wanted(it.completion);
        self.sequences.extract_if(.., is_over).for_each(|mut sequence| sequence.evict(cache));
        if self.sequences.is_empty() {
            self.evict_shared(cache);
        }
        !self.sequences.is_empty()
    }

    /// No sequence may be resident.
    pub(super) fn evict_shared(&mut self, cache: &mut PagedCache) {
        self.shared_pages.drain(..).for_each(|page| cache.free(page));
        self.shared_cached = 0;
    }

    pub(super) fn resident_sequences(&self) -> usize {
        self.sequences.iter().filter(|sequence| !sequence.pages.is_empty()).count()
    }
}

impl Drop for Request {
    /// Only a panic, or a thread that could not start, drops a request that has work left.
    fn drop(&mut self) {
        if !self.sequences.is_empty() {
            self.call.sender.fail(error!(Io, "the scheduler has stopped"));
        }
    }
}
