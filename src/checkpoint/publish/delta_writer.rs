//! Decides whether a step is written as a delta or in full, and writes it.
//!
//! A delta lists every element that has differed from the base in any step since, with its present
//! value. So it may be applied to the base, or to what any earlier delta made of that.

use super::diff::{Encoder, GROUP, compare};
use super::retention::{CheckpointId, PublishedFile};
use super::write::write_tensors;
use crate::checkpoint::discover::names::FileKind;
use crate::checkpoint::read::changes::GAP_BYTES;
use crate::checkpoint::read::formats::delta::{Header, HeaderChanges, HeaderEntry};
use crate::checkpoint::{Fingerprint, HostCopies, StoredTensor, TensorData, store};
use crate::error::Result;
use crate::memory::{Owner, Purpose, Region};
use crc32fast::Hasher;
use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

/// This many elements stay in the cache while they are compared, summed and encoded.
const PIECE: usize = 256 * GROUP;

pub(super) struct DeltaWriter {
    tensors: Vec<StoredTensor>,
    /// The values of the last step. All that is written comes from here, so it agrees with `sums` even
    /// if the caller's tensors change meanwhile.
    previous: HostCopies,
    sums: Vec<u32>,
    /// A bit for each element, which is set once that has differed from the base.
    flags: Region,
    /// The full checkpoint that `flags` refer to. Without one, the next step is written in full.
    base: Option<Base>,
}

struct Base {
    id: CheckpointId,
    fingerprint: Fingerprint,
    series: u64,
    sums: Vec<u32>,
    /// For each tensor, whether so much of it has changed that deltas hold all of it.
    is_whole: Vec<bool>,
    /// The number of deltas that have been made, and the size of those and the base together.
    deltas: u64,
    bytes: u64,
}

/// The records of all tensors, and which of them are each tensor's. A whole tensor has none.
type Records = (Vec<u8>, Vec<Option<Range<usize>>>);

impl DeltaWriter {
    pub(super) fn new(owner: &Owner) -> Self {
        let [previous, flags] = [(); 2].map(|()| owner.host_region(Purpose::Staging));
        let previous = HostCopies::new(previous);
        Self { tensors: Vec::new(), previous, sums: Vec::new(), flags, base: None }
    }

    pub(super) fn write(
        &mut self,
        (folder, id): (&Path, CheckpointId),
        tensors: &[StoredTensor],
        data: &mut dyn TensorData,
    ) -> Result<PublishedFile> {
        // Whatever fails from here on, the next step is written in full.
        let base = self.base.take().filter(|base| base.id < id && base.is_intact(folder));
        match base.zip(self.places_in(tensors)) {
            Some((mut base, places)) => {
                let records = self.compare(&mut base, (tensors, &places), data)?;
                if let Some(records) = records
                    && let Some(file) = self.write_delta((folder, id), &mut base, &records)?
                {
                    self.base = Some(base);
                    return Ok(file);
                }
            }
            None => self.copy(tensors, data)?,
        }
        self.write_base(folder, id)
    }

    /// Where each of the last step's tensors is among these, if names, types and shapes are the same.
    fn places_in(&self, tensors: &[StoredTensor]) -> Option<Vec<usize>> {
        let by_name: HashMap<_, _> = tensors.iter().map(|stored| &stored.name).zip(0..).collect();
        let place = |own: &StoredTensor| {
            let fits = |it: &StoredTensor| (&it.dtype, &it.shape) == (&own.dtype, &own.shape);
            by_name.get(&own.name).copied().filter(|&place: &usize| fits(&tensors[place]))
        };
        (tensors.len() == self.tensors.len()).then(|| self.tensors.iter().map(place).collect())?
    }

    fn copy(&mut self, tensors: &[StoredTensor], data: &mut dyn TensorData) -> Result<()> {
        self.tensors = tensors.to_vec();
        self.flags.grow_to(tensors.iter().map(flag_words).sum::<usize>() * size_of::<u64>())?;
        self.previous.fill(tensors, (0..tensors.len()).map(|index| (index, false)), data)?;
        let sum = |(index, stored): (usize, &StoredTensor)| stored.crc32(index, &mut self.previous);
        self.sums = tensors.iter().enumerate().map(sum).collect::<Result<_>>()?;
        Ok(())
    }

    /// Takes the step's values. There are no records if they would be too many to pay.
    fn compare(
        &mut self,
        base: &mut Base,
        (tensors, places): (&[StoredTensor], &[usize]),
        data: &mut dyn TensorData,
    ) -> Result<Option<Records>> {
        let mut all_flags: &mut [u64] = bytemuck::cast_slice_mut(self.flags.bytes_mut());
        let (mut records, mut ranges, mut room) =
            (Vec::new(), Vec::new(), Some(base.largest_delta()));
        for (index, &place) in places.iter().enumerate() {
            let (stored, start) = (&tensors[place], records.len());
            let (width, bytes) = (stored.width()?, stored.byte_length()?);
            let flags = all_flags.split_off_mut(..flag_words(stored)).expect("they were counted");
            let previous = &mut self.previous.bytes_mut(index)[..bytes];
            // Only floats are patched in a bank, and other tensors are small.
            let most = if stored.dtype.as_float().is_some() { bytes } else { 0 };
            let most = room.filter(|_| !base.is_whole[index]).map(|room| room.min(most));
            let is_listed = |encoder: &Encoder| Some(encoder.records.len() - start) <= most;
            let (mut encoder, mut sum) =
                (Encoder { records: &mut records, next: 0 }, Hasher::new());
            stored.stream(place, data, PIECE, |first, now| {
                let piece = &mut previous[first * width..][..now.len()];
                let flags = &mut flags[first / GROUP..][..(now.len() / width).div_ceil(GROUP)];
                compare(width, now, piece, flags);
                sum.update(piece);
                if is_listed(&encoder) {
                    encoder.encode(width, previous, first, flags);
                }
                Ok(())
            })?;
            (self.sums[index], base.is_whole[index]) = (sum.finalize(), !is_listed(&encoder));
            let range = Some(start..records.len()).filter(|_| !base.is_whole[index]);
            records.truncate(range.as_ref().map_or(start, |range| range.end));
            room = room.and_then(|room| room.checked_sub(range.as_ref().map_or(bytes, Range::len)));
            ranges.push(range);
        }
        Ok(room.map(|_| (records, ranges)))
    }

    /// Writes nothing if the header makes the delta too large to pay, as for a tiny model.
    fn write_delta(
        &mut self,
        (folder, id): (&Path, CheckpointId),
        base: &mut Base,
        (records, ranges): &Records,
    ) -> Result<Option<PublishedFile>> {
        let (mut entries, mut parts) = (Vec::new(), Vec::new());
        for (index, (stored, range)) in self.tensors.iter().zip(ranges).enumerate() {
            let (own, record_bytes) =
                (range.clone().map(|it| &records[it]), GAP_BYTES + stored.width()?);
            parts.push(own.unwrap_or(&self.previous.bytes(index)[..stored.byte_length()?]));
            entries.push(HeaderEntry {
                name: stored.name.clone(),
                dtype: stored.dtype.in_safetensors().ok_or_else(|| stored.unusable())?,
                shape: stored.shape.to_vec(),
                crc32: self.sums[index],
                changes: own.map(|own| HeaderChanges {
                    count: own.len() / record_bytes,
                    crc32: crc32fast::hash(own),
                    base_crc32: base.sums[index],
                }),
            });
        }
        let (CheckpointId { generation, step }, sequence) = (id, base.deltas + 1);
        let header = Header {
            generation,
            step,
            base_step: base.id.step,
            series: base.series,
            sequence,
            tensors: entries,
        };
        let header = header.encode();
        parts.insert(0, &header);
        let bytes: usize = parts.iter().map(|part| part.len()).sum();
        if bytes > base.largest_delta() {
            return Ok(None);
        }
        let file = PublishedFile { id, kind: FileKind::Delta };
        store::of(folder)?.replace(&file.path(folder), &mut |to| {
            parts.iter().try_for_each(|part| to.write_all(part))
        })?;
        (base.deltas, base.bytes) = (sequence, base.bytes + bytes as u64);
        Ok(Some(file))
    }

    fn write_base(&mut self, folder: &Path, id: CheckpointId) -> Result<PublishedFile> {
        let file = PublishedFile { id, kind: FileKind::Full };
        let path = file.path(folder);
        write_tensors(&path, id.stamp(), &self.tensors, Some(&self.sums), &mut self.previous)?;
        self.flags.bytes_mut().fill(0);
        self.base = fingerprint(&path).map(|fingerprint| Base {
            id,
            fingerprint,
            // Any reader of JSON keeps 53 bits.
            series: crate::seed::entropy() >> 11,
            sums: self.sums.clone(),
            is_whole: vec![false; self.tensors.len()],
            deltas: 0,
            bytes: fingerprint.length,
        });
        Ok(file)
    }
}

impl Base {
    /// A worker that starts late needs the base, so deltas are made only while it is as it was written.
    fn is_intact(&self, folder: &Path) -> bool {
        let path = PublishedFile { id: self.id, kind: FileKind::Full }.path(folder);
        fingerprint(&path) == Some(self.fingerprint)
    }

    /// Deltas only grow, so the bytes for each step are fewest if a new base comes as soon as a delta
    /// would raise their mean. Beyond half of the base, a delta is also slower to restore.
    fn largest_delta(&self) -> usize {
        (self.bytes / (self.deltas + 1)).min(self.fingerprint.length / 2) as usize
    }
}

fn fingerprint(path: &Path) -> Option<Fingerprint> {
    Some(store::of(path).ok()?.open(path).ok()??.fingerprint())
}

fn flag_words(stored: &StoredTensor) -> usize {
    stored.shape.iter().product::<usize>().div_ceil(GROUP)
}
