//! Checkpoints: reading them in the formats that trainers write, binding their names, and
//! publishing them.
//!
//! Wherever a path names a checkpoint or a folder of them, it may also be `s3://bucket/key`.
#![forbid(unsafe_code)]

#[cfg(feature = "data")]
pub(crate) mod arrays;
mod background;
pub(crate) mod binding;
mod branch;
mod candidate;
mod contents;
mod copies;
mod element;
mod formats;
pub(crate) mod location;
mod markers;
mod matching;
mod names;
mod picks;
pub(crate) mod publisher;
mod reader;
mod rearrange;
#[cfg(feature = "rollout")]
pub(crate) mod recovery;
mod shelf;
mod source;
pub(crate) mod store;
mod suggest;
mod survey;
mod values;
mod window;
mod write;

pub use picks::{read, read_with};
pub use write::write;

pub(crate) use binding::Binding;
pub(crate) use copies::Copies;
pub(crate) use element::StoredType;
#[cfg(feature = "candle")]
pub(crate) use matching::Variable;
pub(crate) use matching::{Bound, Feed, Variables};
#[cfg(feature = "cli")]
pub(crate) use picks::convert;
#[cfg(any(feature = "candle", feature = "cli"))]
pub(crate) use picks::with_picks;
pub(crate) use publisher::Publisher;
pub(crate) use reader::{Buffers, Reader, Writer};
pub(crate) use source::{Catalog, InMemory, ReadBytes, Stamp, Stored};
pub(crate) use store::Fingerprint;
pub(crate) use values::{check_finite, convert_integers, widen};
pub(crate) use write::write_stamped;
#[cfg(feature = "candle")]
pub(crate) use {binding::unwrapped, picks::Picks};
