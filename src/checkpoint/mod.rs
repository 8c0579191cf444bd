//! Checkpoints: finding a folder's newest, reading it in the formats that trainers write, binding
//! its names, and publishing.
//!
//! Wherever a path names a checkpoint or a folder of them, it may also be `s3://bucket/key`.
#![forbid(unsafe_code)]

pub(crate) mod bind;
pub(crate) mod discover;
pub(crate) mod publish;
pub(crate) mod read;
pub(crate) mod store;

pub use publish::write::write;
pub use read::picks::{read, read_with};

pub(crate) use bind::binding::Binding;
#[cfg(feature = "candle")]
pub(crate) use bind::matching::Variable;
pub(crate) use bind::matching::{Bound, Feed, Variables};
pub(crate) use publish::publisher::Publisher;
pub(crate) use publish::write::write_stamped;
pub(crate) use read::copies::Copies;
pub(crate) use read::element::StoredType;
#[cfg(feature = "cli")]
pub(crate) use read::picks::convert;
#[cfg(any(feature = "candle", feature = "cli"))]
pub(crate) use read::picks::with_picks;
pub(crate) use read::reader::{Buffers, Found, Provenance, Reader};
pub(crate) use read::shards::History;
pub(crate) use read::source::{Catalog, InMemory, ReadBytes, Stamp, Stored};
pub(crate) use read::values::{check_finite, convert_integers, widen};
pub(crate) use store::Fingerprint;
#[cfg(feature = "candle")]
pub(crate) use {bind::binding::unwrapped, read::picks::Picks};
