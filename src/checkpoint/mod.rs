//! Checkpoints: finding a folder's newest, reading it in the formats that trainers write, binding
//! its names, and publishing.
//!
//! Wherever a path names a checkpoint or a folder of them, it may also be `s3://bucket/key`.
#![forbid(unsafe_code)]

pub(crate) mod adapter;
pub(crate) mod bind;
pub(crate) mod discover;
pub(crate) mod pretrained;
pub(crate) mod publish;
pub(crate) mod read;
mod source;
pub(crate) mod store;

pub use publish::write::write;
pub use read::selection::{read, read_with};

pub(crate) use bind::binding::{Binding, unwrapped};
pub(crate) use bind::matching::{BoundTensors, Feed, Variable, Variables};
pub(crate) use publish::publisher::Publisher;
pub(crate) use publish::write::write_stamped;
pub(crate) use read::buffers::ReadBuffers;
pub(crate) use read::catalog::{Catalog, InMemory, SharedData, Stamp, StoredTensor, TensorData};
pub(crate) use read::changes::{CHANGES_AT_ONCE, ChangesReader};
pub(crate) use read::copies::HostCopies;
pub(crate) use read::element::StoredType;
pub(crate) use read::reader::{FilesRead, FoundFile, Reader};
pub(crate) use read::selection::{Selection, convert, with_selection};
pub(crate) use read::shards::ShardHistory;
pub(crate) use read::values::convert_integers;
pub(crate) use source::WeightSource;
pub(crate) use store::Fingerprint;
