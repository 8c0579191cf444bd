//! The caller's side of a call: completions that grow as the scheduler's tokens arrive.

use super::detokenizer::Detokenizer;
use super::mailbox::{Mailbox, Token};
use super::progress::ProgressLine;
use super::tokenizer::Tokenizer;
use crate::error::{Result, ensure};
use crate::fork;
use crate::runtime::Version;
use std::fmt;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// What a model wrote after a prompt.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// The tokens as text, without special tokens and without the stop that ended it. It is empty if
    /// the model has no tokenizer.
    pub text: String,
    /// The prompt, as the model read it.
    pub prompt_ids: Arc<[u32]>,
    /// The generated tokens, with the one that ended it.
    pub token_ids: Vec<u32>,
    /// Each token's log-probability, after the temperature and before top-k and top-p.
    pub logprobs: Vec<f32>,
    /// For each token, the likeliest ids there with their log-probabilities, if they were
    /// [asked for](super::Sampling::top_logprobs).
    pub top_logprobs: Vec<Vec<(u32, f32)>>,
    /// The version of the weights that chose each token.
    pub versions: Vec<Version>,
    /// Why it ended, or `None` while it goes on.
    pub finish_reason: Option<FinishReason>,
}

/// Why a completion ended. It prints as OpenAI's `stop` or `length`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FinishReason {
    /// It met an end-of-sequence token, a stop token or a stop string.
    Stop,
    /// It reached `max_tokens`.
    Length,
}

impl fmt::Display for FinishReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Stop { "stop" } else { "length" })
    }
}

/// What ends the completions of a call, beside their lengths.
#[derive(Default)]
pub(super) struct Stops {
    /// They are sorted.
    pub(super) tokens: Arc<[u32]>,
    pub(super) strings: Vec<String>,
}

/// What is needed to extend one completion.
#[derive(Clone)]
pub(super) struct Draft {
    pub(super) max_tokens: usize,
    pub(super) detokenizer: Detokenizer,
}

/// A call that is under way. Dropping it cancels the call, whose pages are freed after the present step.
///
/// A completion only ever grows, its text included, so a stream can send what is new since it last looked.
pub struct Generation {
    mailbox: Arc<Mailbox>,
    tokenizer: Option<Arc<Tokenizer>>,
    stops: Stops,
    completions: Vec<Completion>,
    drafts: Vec<Draft>,
    arrived: Vec<Token>,
    is_finished: bool,
    progress: ProgressLine,
    fork_depth: usize,
}

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Generation {
    pub(super) fn new(
        mailbox: Arc<Mailbox>,
        tokenizer: Option<Arc<Tokenizer>>,
        stops: Stops,
        (completions, drafts): (Vec<Completion>, Vec<Draft>),
    ) -> Self {
        let (arrived, progress, fork_depth) = (Vec::new(), ProgressLine::new(), fork::depth());
        Self {
            mailbox,
            tokenizer,
            stops,
            completions,
            drafts,
            arrived,
            is_finished: false,
            progress,
            fork_depth,
        }
    }

    /// The completions so far: `n` for each prompt in turn.
    pub fn completions(&self) -> &[Completion] {
        &self.completions
    }

    /// Whether the call is over, and holds no memory of the model any more.
    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// Waits until there are new tokens or the call is over, but no longer than `timeout`.
    pub fn advance(&mut self, timeout: Duration) -> Result<()> {
        self.block(timeout, true)
    }

    /// [`advance`](Self::advance) for async code, with any executor. It is safe to cancel.
    pub async fn advance_async(&mut self) -> Result<()> {
        std::future::poll_fn(|context| self.poll(context.waker(), true)).await
    }

    /// Waits until the call is over, but no longer than `timeout`, and says whether it is. If the call
    /// has lasted a few seconds, a terminal shows its progress.
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        self.block(timeout, false)?;
        if !self.is_finished {
            let finished = self.completions.iter().filter(|it| it.finish_reason.is_some()).count();
            let tokens = self.completions.iter().map(|it| it.token_ids.len()).sum();
            let all = self.completions.len();
            self.progress.update(format_args!("{finished} of {all} sequences"), tokens, "tokens");
        }
        Ok(self.is_finished)
    }

    /// Waits until the call is over, for async code. It is safe to cancel.
    pub async fn wait_async(&mut self) -> Result<()> {
        std::future::poll_fn(|context| self.poll(context.waker(), false)).await
    }

    /// Waits for the end, and gives the completions.
    pub fn finish(mut self) -> Result<Vec<Completion>> {
        while !self.wait(Duration::from_millis(200))? {}
        Ok(std::mem::take(&mut self.completions))
    }

    /// Asks for no more tokens. The call is over after the present step.
    pub fn cancel(&self) {
        self.mailbox.cancel_all();
    }

    fn block(&mut self, timeout: Duration, returns_for_tokens: bool) -> Result<()> {
        let (waker, started) = (Waker::from(Arc::new(Unparker(thread::current()))), Instant::now());
        loop {
            match (self.poll(&waker, returns_for_tokens), timeout.checked_sub(started.elapsed())) {
                (Poll::Ready(outcome), _) => return outcome,
                (Poll::Pending, Some(left)) => thread::park_timeout(left),
                (Poll::Pending, None) => return Ok(()),
            }
        }
    }

    fn poll(&mut self, waker: &Waker, returns_for_tokens: bool) -> Poll<Result<()>> {
        ensure_same_process(self.fork_depth)?;
        // A stop string is found here, and the sooner that is the fewer tokens are wasted.
        let wakes_for_tokens = returns_for_tokens || !self.stops.strings.is_empty();
        let mut arrived = std::mem::take(&mut self.arrived);
        let outcome = self.mailbox.receive(&mut arrived, waker, wakes_for_tokens);
        let is_ready = returns_for_tokens && !arrived.is_empty();
        arrived.drain(..).try_for_each(|token| self.extend(token))?;
        (self.arrived, self.is_finished) = (arrived, outcome.is_some());
        outcome.or(is_ready.then_some(Ok(()))).map_or(Poll::Pending, Poll::Ready)
    }

    fn extend(&mut self, token: Token) -> Result<()> {
        let (completion, draft) =
            (&mut self.completions[token.completion], &mut self.drafts[token.completion]);
        if completion.finish_reason.is_some() {
            return Ok(());
        }
        completion.token_ids.push(token.id);
        completion.logprobs.push(token.logprob);
        completion.versions.push(token.version);
        completion.top_logprobs.extend(Some(token.alternatives).filter(|it| !it.is_empty()));
        let mut is_stop = self.stops.tokens.binary_search(&token.id).is_ok();
        let is_last = is_stop || completion.token_ids.len() == draft.max_tokens;
        if let Some(tokenizer) = &self.tokenizer {
            let next = (Some(token.id).filter(|_| !is_stop), is_last);
            is_stop |= draft.detokenizer.push(
                tokenizer,
                next,
                &self.stops.strings,
                &mut completion.text,
            )?;
        }
        if is_stop || is_last {
            completion.finish_reason =
                Some(if is_stop { FinishReason::Stop } else { FinishReason::Length });
            self.mailbox.cancel(token.completion);
        }
        Ok(())
    }
}

fn ensure_same_process(fork_depth: usize) -> Result<()> {
    ensure!(
        fork_depth == fork::depth(),
        Unsupported,
        "the call began in the parent of this process"
    );
    Ok(())
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.cancel();
        self.progress.clear();
    }
}

impl fmt::Debug for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Generation");
        fields.field("completions", &self.completions).field("is_finished", &self.is_finished);
        fields.finish_non_exhaustive()
    }
}
