//! The fields that we read of TensorFlow's messages.

use prost::Message;
use std::fmt::Debug;

/// The value of the empty key.
#[derive(Message)]
pub(super) struct Header {
    #[prost(int32, tag = "1")]
    pub(super) shards: i32,
    #[prost(bool, tag = "2")]
    pub(super) is_big_endian: bool,
}

#[derive(Message)]
pub(super) struct Entry {
    #[prost(int32, tag = "1")]
    pub(super) dtype: i32,
    #[prost(message, optional, tag = "2")]
    pub(super) shape: Option<Shape>,
    #[prost(uint32, tag = "3")]
    pub(super) shard: u32,
    #[prost(uint64, tag = "4")]
    pub(super) offset: u64,
    #[prost(uint64, tag = "5")]
    pub(super) size: u64,
    #[prost(fixed32, tag = "6")]
    pub(super) masked_crc32c: u32,
    /// If there are any, the data is in entries of their own.
    #[prost(message, repeated, tag = "7")]
    pub(super) slices: Vec<Slice>,
}

#[derive(Message)]
pub(super) struct Shape {
    #[prost(message, repeated, tag = "2")]
    pub(super) axes: Vec<Axis>,
}

#[derive(Message)]
pub(super) struct Axis {
    #[prost(uint64, tag = "1")]
    pub(super) size: u64,
}

#[derive(Message)]
pub(super) struct Slice {
    #[prost(message, repeated, tag = "1")]
    pub(super) ranges: Vec<AxisRange>,
}

#[derive(Message)]
pub(super) struct AxisRange {
    #[prost(int64, tag = "1")]
    pub(super) start: i64,
    /// None is the whole axis.
    #[prost(int64, optional, tag = "2")]
    pub(super) length: Option<i64>,
}

/// The objects that a checkpoint of TensorFlow 2 was made from. With `()` for a tensor, they are
/// counted and take no memory.
#[derive(Message)]
pub(super) struct ObjectGraph<T: Message + Default + Debug> {
    /// A list that is read as one value is merged into one.
    #[prost(message, required, tag = "1")]
    pub(super) objects: Objects<T>,
}

#[derive(Message)]
pub(super) struct Objects<T: Message + Default + Debug> {
    #[prost(message, repeated, tag = "2")]
    pub(super) tensors: Vec<T>,
}

#[derive(Message)]
pub(super) struct SavedTensor {
    #[prost(string, tag = "2")]
    pub(super) variable_name: String,
    #[prost(string, tag = "3")]
    pub(super) key: String,
}
