//! What passes between one call and the scheduler's thread.

use crate::error::Error;
use crate::runtime::Version;
use crate::sync::lock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Waker;

pub(super) struct Token {
    /// The completion's place among the call's.
    pub(super) completion: usize,
    pub(super) id: u32,
    pub(super) logprob: f32,
    pub(super) alternatives: Vec<(u32, f32)>,
    pub(super) version: Version,
}

pub(super) struct Mailbox {
    contents: Mutex<Contents>,
    /// For each completion, whether the caller wants no more of it.
    is_unwanted: Box<[AtomicBool]>,
}

#[derive(Default)]
struct Contents {
    tokens: Vec<Token>,
    failure: Option<Error>,
    is_closed: bool,
    waker: Option<Waker>,
    /// Otherwise the caller sleeps until the end, and leaves the cores to the model.
    wakes_for_tokens: bool,
}

/// The scheduler's side, which a call's requests share. Dropping it closes the mailbox.
pub(super) struct Sender(pub(super) Arc<Mailbox>);

impl Mailbox {
    pub(super) fn new(completions: usize) -> Arc<Self> {
        let is_unwanted = (0..completions).map(|_| AtomicBool::new(false)).collect();
        Arc::new(Self { contents: Mutex::default(), is_unwanted })
    }

    pub(super) fn is_wanted(&self, completion: usize) -> bool {
        !self.is_unwanted[completion].load(Relaxed)
    }

    pub(super) fn cancel(&self, completion: usize) {
        self.is_unwanted[completion].store(true, Relaxed);
    }

    pub(super) fn cancel_all(&self) {
        (0..self.is_unwanted.len()).for_each(|completion| self.cancel(completion));
    }

    /// Moves the new tokens to `tokens`. Once the mailbox is closed it gives the outcome, and until then
    /// it arranges for the waker to be called.
    pub(super) fn receive(
        &self,
        tokens: &mut Vec<Token>,
        waker: &Waker,
        wakes_for_tokens: bool,
    ) -> Option<Result<(), Error>> {
        let mut contents = lock(&self.contents);
        tokens.append(&mut contents.tokens);
        (contents.waker, contents.wakes_for_tokens) = (Some(waker.clone()), wakes_for_tokens);
        contents.is_closed.then(|| contents.failure.clone().map_or(Ok(()), Err))
    }
}

impl Sender {
    pub(super) fn send(&self, token: Token) {
        lock(&self.0.contents).tokens.push(token);
    }

    /// Wakes a caller that waits for the tokens that have been sent.
    pub(super) fn flush(&self) {
        let mut contents = lock(&self.0.contents);
        let wakes = contents.wakes_for_tokens && !contents.tokens.is_empty();
        let waker = contents.waker.take_if(|_| wakes);
        drop(contents);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Ends the whole call. Only its first failure is kept.
    pub(super) fn fail(&self, cause: Error) {
        lock(&self.0.contents).failure.get_or_insert(cause);
        self.0.cancel_all();
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        let mut contents = lock(&self.0.contents);
        contents.is_closed = true;
        let waker = contents.waker.take();
        drop(contents);
        waker.into_iter().for_each(Waker::wake);
    }
}
