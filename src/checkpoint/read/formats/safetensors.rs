//! A safetensors file: the length of a JSON header, the header, and the tensors with no gaps.

use super::integrity;
use super::limits::{MOST_INDEX_BYTES, MOST_TENSORS, check_count, check_tensor};
use crate::checkpoint::StoredTensor;
use crate::checkpoint::read::contents::{Contents, FileRange, Placement};
use crate::checkpoint::read::window::Files;
use crate::error::{Error, Result, ensure, error};
use safetensors::tensor::TensorInfo;
use serde::de::{DeserializeSeed, Deserializer, Error as _, MapAccess, Visitor};
use std::collections::HashMap;

/// Our own files have one for each tensor, and a few more.
const MOST_NOTES: usize = 2 * MOST_TENSORS;

pub(super) fn header_length(start: &[u8]) -> Option<u64> {
    Some(u64::from_le_bytes(*start.first_chunk()?)).filter(|&length| length <= MOST_INDEX_BYTES)
}

pub(super) fn parse(files: &mut Files<'_>, file: usize) -> Result<Contents> {
    let (length, header_length) =
        (files.length(file), header_length(files.fetch(file, 0, 8)?).unwrap_or(0));
    let data_start = 8 + header_length;
    ensure!(data_start <= length, Incomplete, "it ends in its header: truncated, or being written");
    let Header { tensors: listed, metadata, data_length, .. } = match header_length as usize {
        fits if fits <= files.window() => Header::parse(files.fetch(file, 8, fits)?)?,
        long => Header::parse(&files.read_vec(file, 8, long)?)?,
    };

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
        let extent = FileRange {
            file,
            start: data_start + start,
            length: end - start,
            ..FileRange::default()
        };
        (StoredTensor::new(name, info.dtype.into(), info.shape[..].into()), Placement::of(extent))
    }));
    integrity::decode(&metadata, &mut contents)?;
    Ok(contents)
}

/// The library's own type buffers the whole JSON first, which takes a third of a small restore.
#[derive(Default)]
struct Header {
    /// The tensors are in the order of their data.
    tensors: Vec<(String, TensorInfo)>,
    metadata: HashMap<String, String>,
    data_length: u64,
    /// The refusal for a limit that the header has passed. The JSON parser's errors have no kind.
    refusal: Option<Error>,
}

impl Header {
    fn parse(bytes: &[u8]) -> Result<Self> {
        let (mut header, mut json) = (Self::default(), serde_json::Deserializer::from_slice(bytes));
        match json.deserialize_map(&mut header).and_then(|()| json.end()) {
            Ok(()) => Ok(header),
            Err(cause) => {
                integrity::check_version_in(bytes)?;
                let malformed = || error!(Corrupt, "its safetensors header is malformed: {cause}");
                Err(header.refusal.unwrap_or_else(malformed))
            }
        }
    }

    fn stop_at<E: serde::de::Error>(&mut self, check: Result<()>) -> Result<(), E> {
        check.map_err(|cause| E::custom(self.refusal.insert(cause)))
    }
}

impl<'de> Visitor<'de> for &mut Header {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value_seed(MetadataVisitor(self))?;
                continue;
            }
            let info: TensorInfo = map.next_value()?;
            self.stop_at(check_tensor(&name, info.shape.len()))?;
            self.tensors.push((name, info));
            self.stop_at(check_count(self.tensors.len(), MOST_TENSORS, "tensors"))?;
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
        Ok(())
    }
}

/// Reads a header's metadata, which may be null.
struct MetadataVisitor<'a>(&'a mut Header);

impl<'de> DeserializeSeed<'de> for MetadataVisitor<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for MetadataVisitor<'_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object of texts")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        // A later one replaces an earlier one, as with any key that comes twice.
        self.0.metadata = HashMap::new();
        let mut count = 0;
        while let Some((key, value)) = map.next_entry()? {
            count += 1;
            self.0.stop_at(check_count(count, MOST_NOTES, "entries of metadata"))?;
            self.0.metadata.insert(key, value);
        }
        Ok(())
    }
}
