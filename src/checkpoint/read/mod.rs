//! Reading one checkpoint, of any format and from any store, a piece at a time.

#[cfg(feature = "data")]
pub(crate) mod arrays;
mod contents;
pub(super) mod copies;
pub(super) mod element;
pub(super) mod formats;
pub(super) mod picks;
pub(super) mod reader;
pub(super) mod rearrange;
mod settle;
pub(super) mod shards;
pub(super) mod source;
pub(super) mod values;
mod window;
