//! Reading a delta. A model that holds an earlier version streams just the changes. For whoever needs
//! whole tensors, the base is opened, and the changes are laid over its data as that is read.

use super::changes::{GAP_BYTES, decode};
use super::checksum::{Checksum, Verifier};
use super::formats;
use super::header_cache::HeaderCache;
use super::window::{Files, SharedFiles};
use crate::checkpoint::discover::names::{FileKind, published_name};
use crate::checkpoint::{Catalog, SharedData, StoredTensor, store};
use crate::error::{Error, ErrorKind, Result, error};
use crate::memory::Region;
use std::collections::HashMap;
use std::ops::Range;

const DELTA: usize = 0;
const BASE: usize = 1;
/// A search for the first change of a piece starts at most this many records before it.
const RECORDS_PER_MARK: usize = 256;

pub(super) struct DeltaData {
    base_name: String,
    tensors: Vec<StoredTensor>,
    /// Where in the delta each tensor's records or data start.
    starts: Vec<u64>,
    /// It is set once the base is open and all the delta's data is in memory.
    overlay: Option<Vec<Overlay>>,
}

/// How one tensor is put together. It is left empty for a tensor that the delta holds whole.
#[derive(Default)]
struct Overlay {
    start_in_base: u64,
    /// For each group of records, the position after the record before it.
    marks: Vec<usize>,
}

/// A delta's data in memory, which is given back as soon as the reading ends.
pub(super) struct LoadedDelta<'a>(pub(super) &'a mut Region);

impl Drop for LoadedDelta<'_> {
    fn drop(&mut self) {
        self.0.trim();
    }
}

impl DeltaData {
    pub(super) fn new(
        (generation, base_step): (u64, u64),
        tensors: Vec<StoredTensor>,
        starts: Vec<u64>,
    ) -> Self {
        let base_name = published_name(generation, base_step, FileKind::Full);
        Self { base_name, tensors, starts, overlay: None }
    }

    pub(super) fn catalog(&self) -> Catalog {
        Catalog { tensors: self.tensors.clone(), ..Catalog::default() }
    }

    pub(super) fn base_name(&self) -> &str {
        &self.base_name
    }

    /// A tensor's records, or its data if the delta holds it whole.
    pub(super) fn read_own<'a>(
        &self,
        (files, loaded): (&'a mut Files<'_>, &'a LoadedDelta<'_>),
        tensor: usize,
        range: Range<usize>,
    ) -> Result<&'a [u8]> {
        match self.overlay {
            Some(_) => Ok(&self.loaded_part(loaded.0.bytes(), tensor)[range]),
            None => files.fetch(DELTA, self.starts[tensor] + range.start as u64, range.len()),
        }
    }

    pub(super) fn read<'a>(
        &mut self,
        (files, loaded): (&'a mut Files<'_>, &'a mut LoadedDelta<'_>),
        tensor: usize,
        range: Range<usize>,
    ) -> Result<&'a [u8]> {
        if self.tensors[tensor].changes.is_none() {
            return self.read_own((files, loaded), tensor, range);
        }
        self.open_base(files, loaded)?;
        let piece = files.fetch_to_change(BASE, self.in_base(tensor, range.start), range.len())?;
        self.apply(loaded.0.bytes(), tensor, range.start, piece).map(|()| &*piece)
    }

    pub(super) fn share<'a>(
        &'a mut self,
        (files, loaded): (&'a mut Files<'_>, &'a mut LoadedDelta<'_>),
        tensors: &[usize],
    ) -> Result<Box<dyn SharedData + 'a>> {
        if tensors.iter().any(|&tensor| self.tensors[tensor].changes.is_some()) {
            self.open_base(files, loaded)?;
        }
        Ok(Box::new(SharedDelta { delta: self, files: files.share(), loaded: loaded.0.bytes() }))
    }

    pub(super) fn share_changes<'a>(
        &'a self,
        files: &'a Files<'_>,
    ) -> Option<Box<dyn SharedData + 'a>> {
        let shared = || Box::new(SharedChanges { starts: &self.starts, files: files.share() }) as _;
        files.can_share(DELTA).then(shared)
    }

    /// The delta's own data has been verified by the time that its base is read.
    pub(super) fn diagnose(&self, failure: Error) -> Error {
        match self.overlay.is_some() && failure.kind() == ErrorKind::Corrupt {
            true => failure.context(format_args!("its base `{}`", self.base_name)),
            false => failure,
        }
    }

    /// Loading the delta's data first lets a remote store send each file from front to back.
    fn open_base(&mut self, files: &mut Files<'_>, loaded: &mut LoadedDelta<'_>) -> Result<()> {
        if self.overlay.is_some() {
            return Ok(());
        }
        let length = (files.length(DELTA) - self.starts[0]) as usize;
        loaded.0.grow_to(length)?;
        files.read_into(DELTA, self.starts[0], &mut loaded.0.bytes_mut()[..length])?;
        let marks = (0..self.tensors.len()).map(|tensor| self.verify(loaded.0.bytes(), tensor));
        let marks = marks.collect::<Result<Vec<_>>>()?;

        let name = &self.base_name;
        if files.count() == BASE {
            let path = store::resolved(files.path(DELTA)).with_file_name(name);
            files.add_part(&path, "base")?;
        }
        let base = formats::parse_single(files, BASE, &mut HeaderCache::default())
            .map_err(|cause| cause.context(format_args!("its base `{name}`")))?;
        let by_name: HashMap<_, _> = base.tensors.iter().map(|it| (&it.0.name, it)).collect();
        let overlay = |(own, marks): (&StoredTensor, Vec<usize>)| {
            let Some(changes) = own.changes else { return Ok(Overlay::default()) };
            let is_base = |(theirs, _): &&&(StoredTensor, _)| {
                (&theirs.dtype, &theirs.shape) == (&own.dtype, &own.shape)
                    && theirs.stored_crc32() == Some(changes.base_crc32)
            };
            let Some((_, placement)) = by_name.get(&own.name).filter(is_base) else {
                return Err(error!(
                    Corrupt,
                    "its base `{name}` has been replaced: `{}` is not what the delta was made from",
                    own.name
                ));
            };
            Ok(Overlay { start_in_base: placement.extent.start, marks })
        };
        self.overlay = Some(self.tensors.iter().zip(marks).map(overlay).collect::<Result<_>>()?);
        Ok(())
    }

    /// Verifies a tensor's part of the delta, and gives the marks of its records.
    fn verify(&self, loaded: &[u8], tensor: usize) -> Result<Vec<usize>> {
        let (stored, part) = (&self.tensors[tensor], self.loaded_part(loaded, tensor));
        let checksum = stored.changes.map(|list| Checksum::Crc32 { seed: 0, sum: list.crc32 });
        let mut verifier = Verifier::new(checksum.or(stored.checksum));
        verifier.update(part);
        verifier.finish(&stored.name)?;
        if stored.changes.is_none() {
            return Ok(Vec::new());
        }
        let ends = decode(part, stored.width()?, 0).map(|(position, _)| position + 1);
        Ok([0].into_iter().chain(ends).step_by(RECORDS_PER_MARK).collect())
    }

    fn loaded_part<'a>(&self, loaded: &'a [u8], tensor: usize) -> &'a [u8] {
        let stored = &self.tensors[tensor];
        let length = match stored.changes {
            Some(_) => stored.changes_bytes(),
            None => stored.byte_length(),
        };
        &loaded[(self.starts[tensor] - self.starts[0]) as usize..][..length.unwrap_or(0)]
    }

    fn overlay_of(&self, tensor: usize) -> &Overlay {
        &self.overlay.as_ref().expect("the base is open")[tensor]
    }

    fn in_base(&self, tensor: usize, offset: usize) -> u64 {
        self.overlay_of(tensor).start_in_base.saturating_add(offset as u64)
    }

    /// Writes the changes over a piece of the base's tensor, which starts at byte `start` of that.
    fn apply(&self, loaded: &[u8], tensor: usize, start: usize, piece: &mut [u8]) -> Result<()> {
        let (width, marks) = (self.tensors[tensor].width()?, &self.overlay_of(tensor).marks);
        let positions = start / width..(start + piece.len()) / width;
        let group = marks.partition_point(|&mark| mark <= positions.start) - 1;
        let skipped = group * RECORDS_PER_MARK * (GAP_BYTES + width);
        let changes = decode(&self.loaded_part(loaded, tensor)[skipped..], width, marks[group]);
        for (position, value) in changes.take_while(|change| change.0 < positions.end) {
            if let Some(place) = position.checked_sub(positions.start) {
                piece[place * width..][..width].copy_from_slice(value);
            }
        }
        Ok(())
    }
}

struct SharedChanges<'a> {
    starts: &'a [u64],
    files: SharedFiles<'a>,
}

impl SharedData for SharedChanges<'_> {
    fn has(&self, _: usize) -> bool {
        true
    }

    fn read<'a>(
        &'a self,
        tensor: usize,
        range: Range<usize>,
        scratch: &'a mut [u8],
    ) -> Result<&'a [u8]> {
        let start = self.starts[tensor] + range.start as u64;
        self.files.read(DELTA, start, &mut scratch[..range.len()])
    }
}

struct SharedDelta<'a> {
    delta: &'a DeltaData,
    files: SharedFiles<'a>,
    loaded: &'a [u8],
}

impl SharedData for SharedDelta<'_> {
    fn has(&self, tensor: usize) -> bool {
        match self.delta.tensors[tensor].changes {
            Some(_) => self.delta.overlay.is_some() && self.files.has(BASE),
            None => self.delta.overlay.is_some() || self.files.has(DELTA),
        }
    }

    fn read<'a>(
        &'a self,
        tensor: usize,
        range: Range<usize>,
        scratch: &'a mut [u8],
    ) -> Result<&'a [u8]> {
        let (Self { delta, files, loaded }, piece) = (self, &mut scratch[..range.len()]);
        match (delta.tensors[tensor].changes, &delta.overlay) {
            (None, Some(_)) => Ok(&delta.loaded_part(loaded, tensor)[range]),
            (None, None) => files.read(DELTA, delta.starts[tensor] + range.start as u64, piece),
            (Some(_), _) => {
                files.read_into(BASE, delta.in_base(tensor, range.start), piece)?;
                delta.apply(loaded, tensor, range.start, piece).map(|()| &*piece)
            }
        }
    }
}
