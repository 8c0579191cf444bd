//! Reading one checkpoint, of any format and from any store, a piece at a time.

#[cfg(feature = "data")]
pub(crate) mod arrays;
pub(super) mod buffers;
pub(super) mod catalog;
pub(super) mod changes;
pub(super) mod checksum;
mod contents;
pub(super) mod copies;
mod delta;
pub(super) mod element;
pub(super) mod formats;
mod header_cache;
pub(super) mod reader;
pub(super) mod rearrange;
pub(super) mod selection;
mod settle;
pub(super) mod shards;
#[cfg(test)]
mod tests;
pub(super) mod values;
mod window;
