//! A safetensors file: the length of a JSON header, the header, and the tensors with no gaps.

use super::integrity::{self, Metadata};
use super::limits::{MOST_INDEX_BYTES, MOST_TENSORS, check_count, check_tensor};
use crate::checkpoint::StoredTensor;
use crate::checkpoint::read::contents::{Contents, FileRange, Placement};
use crate::checkpoint::read::header_cache::{HeaderCache, HeaderKind};
use crate::checkpoint::read::window::Files;
use crate::error::{Error, Result, ensure, error};
use safetensors::tensor::TensorInfo;
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error as _, MapAccess, Visitor};
use smallvec::SmallVec;
use std::borrow::Cow;
use std::iter::empty;

const FORMAT: &str = "safetensors";
/// Our own files have one for each tensor, and a few more.
const MOST_NOTES: usize = 2 * MOST_TENSORS;

pub(super) fn header_length(start: &[u8]) -> Option<u64> {
    Some(u64::from_le_bytes(*start.first_chunk()?)).filter(|&length| length <= MOST_INDEX_BYTES)
}

pub(super) fn parse(
    files: &mut Files<'_>,
    file: usize,
    cache: &mut HeaderCache,
) -> Result<Contents> {
    let (length, header_length) =
        (files.length(file), header_length(files.fetch(file, 0, 8)?).unwrap_or(0));
    let data_start = 8 + header_length;
    ensure!(data_start <= length, Incomplete, "it ends in its header: truncated, or being written");
    let bytes: Cow<'_, [u8]> = match header_length as usize {
        fits if fits <= files.window() => files.fetch(file, 8, fits)?.into(),
        long => files.read_vec(file, 8, long)?.into(),
    };
    let (mut contents, metadata) = match recall(&bytes, cache) {
        Some(known) => known,
        None => parse_header(&bytes, cache)?,
    };

    let mut end = data_start;
    for (_, Placement { extent, .. }) in &mut contents.tensors {
        (extent.file, extent.start) = (file, end);
        end = end.saturating_add(extent.length);
    }
    let is_cut = |extent: FileRange| extent.start.saturating_add(extent.length) > length;
    if let Some((stored, _)) = contents.tensors.iter().find(|tensor| is_cut(tensor.1.extent)) {
        let (name, missing) = (&stored.name, end - length);
        return Err(error!(
            Incomplete,
            "it ends in `{name}`, {missing} bytes early: truncated, or being written"
        ));
    }
    let surplus = length - end;
    ensure!(surplus == 0, Corrupt, "{surplus} stray bytes follow its last tensor");
    integrity::decode(&metadata, &mut contents)?;
    Ok(contents)
}

/// Gives the tensors in the order of their data, with the lengths of their extents alone.
fn parse_header<'a>(bytes: &'a [u8], cache: &mut HeaderCache) -> Result<(Contents, Metadata<'a>)> {
    let Header { tensors, metadata, metadata_keys, .. } = Header::parse(bytes)?;
    let mut contents = Contents::new(FORMAT);
    contents.tensors.extend(tensors.into_iter().map(|(name, info)| {
        let length = (info.data_offsets.1 - info.data_offsets.0) as u64;
        let extent = FileRange { length, ..FileRange::default() };
        (StoredTensor::new(name, info.dtype.into(), info.shape[..].into()), Placement::of(extent))
    }));
    let parts = match metadata_keys[..] {
        _ if contents.tensors.len() > cache.most_tensors() => None,
        [] => Some((None, [unpadded(bytes), &[]])),
        [Cow::Borrowed(key)] => {
            let at = key.as_ptr().addr() - bytes.as_ptr().addr() + key.len() + "\"".len();
            let after = split_metadata(&bytes[at..]).map(|(_, after)| after);
            after.map(|after| (Some(at), [&bytes[..at], after]))
        }
        _ => None,
    };
    if let Some((metadata_at, parts)) = parts {
        cache.store(HeaderKind::Safetensors { metadata_at }, parts, &contents.tensors, empty());
    }
    Ok((contents, metadata))
}

/// What `parse_header` gives, if the header is the cached one but for its metadata and its padding.
fn recall<'a>(bytes: &'a [u8], cache: &HeaderCache) -> Option<(Contents, Metadata<'a>)> {
    let Some((HeaderKind::Safetensors { metadata_at }, known)) = cache.header() else {
        return None;
    };
    let metadata = match metadata_at {
        None => (unpadded(bytes) == known).then(Metadata::new)?,
        Some(at) => {
            let (metadata, after) = split_metadata(bytes.strip_prefix(&known[..at])?)?;
            (after == &known[at..]).then_some(metadata)?
        }
    };
    let (tensors, has_distinct_names) = (cache.tensors(), true);
    Some((Contents { tensors, has_distinct_names, ..Contents::new(FORMAT) }, metadata))
}

/// Takes what follows the key of the metadata. Gives its value, and the rest of the header.
fn split_metadata(bytes: &[u8]) -> Option<(Metadata<'_>, &[u8])> {
    let bytes = bytes.strip_prefix(b":")?;
    let mut values = serde_json::Deserializer::from_slice(bytes).into_iter();
    let MetadataValue(metadata) = values.next()?.ok()?;
    Some((metadata, unpadded(&bytes[values.byte_offset()..])))
}

fn unpadded(header: &[u8]) -> &[u8] {
    &header[..header.iter().rposition(|&byte| byte != b' ').map_or(0, |last| last + 1)]
}

/// A text that stays in the header, unless it has escapes.
#[derive(Deserialize)]
#[serde(transparent)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// The library's own type buffers the whole JSON first, which takes a third of a small restore.
#[derive(Default)]
struct Header<'a> {
    /// The tensors are in the order of their data.
    tensors: Vec<(String, TensorInfo)>,
    metadata: Metadata<'a>,
    /// The first two keys of metadata. There is at most one, except in a file that was made by hand.
    metadata_keys: SmallVec<[Cow<'a, str>; 2]>,
    data_length: u64,
    /// The refusal for a limit that the header has passed. The JSON parser's errors have no kind.
    refusal: Option<Error>,
}

impl<'a> Header<'a> {
    fn parse(bytes: &'a [u8]) -> Result<Self> {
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

impl<'de> Visitor<'de> for &mut Header<'de> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(Text(name)) = map.next_key()? {
            if name == "__metadata__" {
                map.next_value_seed(MetadataVisitor(self))?;
                self.metadata_keys.extend((self.metadata_keys.len() < 2).then_some(name));
                continue;
            }
            let info: TensorInfo = map.next_value()?;
            self.stop_at(check_tensor(&name, info.shape.len()))?;
            self.tensors.push((name.into(), info));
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
struct MetadataVisitor<'a, 'de>(&'a mut Header<'de>);

/// A header's metadata by itself.
struct MetadataValue<'a>(Metadata<'a>);

impl<'de> Deserialize<'de> for MetadataValue<'de> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let mut header = Header::default();
        MetadataVisitor(&mut header).deserialize(from).map(|()| Self(header.metadata))
    }
}

impl<'de> DeserializeSeed<'de> for MetadataVisitor<'_, 'de> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for MetadataVisitor<'_, 'de> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object of texts")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        // A later one replaces an earlier one, as with any key that comes twice.
        self.0.metadata = Metadata::new();
        let mut count = 0;
        while let Some((Text(key), Text(value))) = map.next_entry()? {
            count += 1;
            self.0.stop_at(check_count(count, MOST_NOTES, "entries of metadata"))?;
            self.0.metadata.insert(key, value);
        }
        Ok(())
    }
}
