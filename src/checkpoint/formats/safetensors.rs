//! A safetensors file: the length of a JSON header, the header, and the tensors with no gaps.

use super::integrity;
use crate::checkpoint::Stored;
use crate::checkpoint::contents::{Contents, Extent, Placement};
use crate::checkpoint::window::Files;
use crate::error::{Result, ensure, error};
use safetensors::tensor::TensorInfo;
use serde::de::{Deserialize, Deserializer, Error as _, MapAccess, Visitor};
use std::collections::HashMap;

/// The safetensors library's own limit.
const MOST_HEADER_BYTES: u64 = 100_000_000;

pub(super) fn header_length(start: &[u8]) -> Option<u64> {
    Some(u64::from_le_bytes(*start.first_chunk()?)).filter(|&length| length <= MOST_HEADER_BYTES)
}

pub(super) fn parse(files: &mut Files<'_>, file: usize) -> Result<Contents> {
    let (length, header_length) =
        (files.length(file), header_length(files.fetch(file, 0, 8)?).unwrap_or(0));
    let data_start = 8 + header_length;
    ensure!(data_start <= length, Incomplete, "it ends in its header: truncated, or being written");
    let header: serde_json::Result<Header> = match header_length as usize {
        fits if fits <= files.window() => serde_json::from_slice(files.fetch(file, 8, fits)?),
        long => serde_json::from_slice(&files.read_vec(file, 8, long)?),
    };
    let Header { tensors: listed, metadata, data_length } =
        header.map_err(|cause| error!(Corrupt, "its safetensors header is malformed: {cause}"))?;

    let available = length - data_start;
    if let Some((name, _)) = listed.iter().find(|(_, t)| t.data_offsets.1 as u64 > available) {
        let missing = data_length - available;
        return Err(error!(
            Incomplete,
            "it ends in `{name}`, {missing} bytes early: truncated, or being written"
        ));
    }
    let surplus = available - data_length;
    ensure!(surplus == 0, Corrupt, "{surplus} stray bytes follow its last tensor");

    let mut contents = Contents::new("safetensors");
    contents.tensors.extend(listed.into_iter().map(|(name, info)| {
        let (start, end) = (info.data_offsets.0 as u64, info.data_offsets.1 as u64);
        let extent =
            Extent { file, start: data_start + start, length: end - start, ..Extent::default() };
        (Stored::new(name, info.dtype.into(), info.shape[..].into()), Placement::of(extent))
    }));
    if let Some(metadata) = &metadata {
        integrity::decode(metadata, &mut contents)?;
    }
    Ok(contents)
}

/// The library's own type buffers the whole JSON first, which takes a third of a small restore.
#[derive(Default)]
struct Header {
    /// In the order of their data.
    tensors: Vec<(String, TensorInfo)>,
    metadata: Option<HashMap<String, String>>,
    data_length: u64,
}

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(from: D) -> std::result::Result<Self, D::Error> {
        from.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> std::result::Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            match name == "__metadata__" {
                true => self.metadata = map.next_value()?,
                false => self.tensors.push((name, map.next_value()?)),
            }
        }
        self.tensors.sort_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
        for (name, TensorInfo { dtype, shape, data_offsets: (start, end) }) in &self.tensors {
            let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &axis| bits.checked_mul(axis));
            let room = end.checked_sub(*start).and_then(|bytes| bytes.checked_mul(8));
            if *start as u64 != self.data_length || bits.is_none() || bits != room {
                return Err(A::Error::custom(format_args!(
                    "`{name}` is {dtype:?} of {shape:?} and should start at byte {}, but its \
                     offsets are {start} and {end}, in the header that ends",
                    self.data_length
                )));
            }
            self.data_length = *end as u64;
        }
        Ok(self)
    }
}
