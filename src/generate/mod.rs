//! Language models: batched generation and scoring, with weights that can be replaced between any
//! two tokens.
//!
//! ```no_run
//! use steadygraph::generate::{Chat, LanguageModel, LanguageOptions, Sampling};
//!
//! let model = LanguageModel::load("HuggingFaceTB/SmolLM2-135M-Instruct", LanguageOptions::new())?;
//! let _follower = model.follow("checkpoints")?;
//! let sampling = Sampling::new().n(4).max_tokens(32).seed(0);
//! for completion in model.generate([Chat::user("Name a colour.")], &sampling)? {
//!     println!("{:?}, last token by version {:?}", completion.text, completion.versions.last());
//! }
//! # Ok::<(), steadygraph::Error>(())
//! ```
//!
//! With a seed, a completion has the same bits alone or in any batch, and
//! [`score`](LanguageModel::score) gives exactly the log-probabilities that generation gave.
#![forbid(unsafe_code)]

mod batch;
mod chat;
mod companions;
mod config;
mod decoder;
mod detokenizer;
mod engine;
mod folder;
mod generation;
mod hub;
mod language_model;
mod mailbox;
mod options;
mod progress;
mod request;
mod sampling;
mod scheduler;
mod tokenizer;

pub use chat::Chat;
pub use engine::Activity;
pub use generation::{Completion, FinishReason, Generation};
pub use language_model::{LanguageModel, Prompt};
pub use options::LanguageOptions;
pub use sampling::Sampling;
