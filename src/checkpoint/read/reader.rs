//! Reading a checkpoint of any format, from any store, a piece at a time.

use super::buffers::{Caches, ReadBuffers};
use super::changes::no_changes;
use super::checksum::Verifier;
use super::contents::{Contents, FileRange, Placement};
use super::delta::{DeltaData, LoadedDelta};
use super::formats;
use super::header_cache::HeaderCache;
use super::rearrange::{dense_strides, gather, offset_of};
use super::shards::{self, ShardHistory};
use super::window::{CHANGED, Files, READ_AHEAD, SharedFiles};
use crate::checkpoint::store::{self, Blob};
use crate::checkpoint::{
    Binding, BoundTensors, Catalog, Fingerprint, SharedData, Stamp, StoredTensor, TensorData,
    Variables,
};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::files::clock_tick;
use crate::memory::Region;
use std::collections::HashSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime};

/// The file that discovery has settled on.
pub(crate) struct FoundFile<'a> {
    pub(crate) path: PathBuf,
    pub(crate) blob: Box<dyn Blob>,
    /// The step that the file's or its folder's name gives.
    pub(crate) step: Option<u64>,
    pub(crate) history: ShardHistory<'a>,
}

/// Which state of a checkpoint's files was read.
#[derive(Clone)]
pub(crate) struct FilesRead {
    /// The file that was named, and then its shards.
    pub(crate) files: Vec<Fingerprint>,
}

impl FilesRead {
    pub(crate) fn written(&self) -> Option<SystemTime> {
        self.files.iter().map(Fingerprint::written).max()
    }
}

pub(crate) struct Reader<'a> {
    pub(crate) format: &'static str,
    pub(crate) stamp: Stamp,
    pub(crate) started: Instant,
    /// The checksums of our files cover every byte that matters, so one may change after a read.
    is_ours: bool,
    files: Files<'a>,
    /// Per tensor.
    placements: Vec<Placement>,
    /// A copy of the catalog's tensors. It is empty if all stream as they lie, with their checksums.
    tensors: Vec<StoredTensor>,
    verified: HashSet<(usize, u64)>,
    unpacked: &'a mut Region,
    /// The tensor that is unpacked, and where its first element is.
    held: Option<(usize, usize)>,
    transposed: Option<&'a mut Region>,
    caches: &'a mut Caches,
    /// If the file is a delta, this serves all its tensors.
    delta: Option<DeltaData>,
    loaded_delta: LoadedDelta<'a>,
}

impl<'a> Reader<'a> {
    /// Reads a checkpoint's header, once its writer is done with it.
    pub(crate) fn open(
        found: FoundFile<'_>,
        buffers: &'a mut ReadBuffers,
    ) -> Result<(Self, Catalog)> {
        let FoundFile { path, blob, step, history } = found;
        Self::start(|window| Files::new(path, blob, window), step, history, buffers)
    }

    /// Reads the header of a checkpoint that is one file's bytes.
    pub(crate) fn of_bytes(
        bytes: &'a [u8],
        buffers: &'a mut ReadBuffers,
    ) -> Result<(Self, Catalog)> {
        Self::start(|window| Files::of_bytes(bytes, window), None, ShardHistory::default(), buffers)
    }

    fn start(
        files: impl FnOnce(&'a mut [u8]) -> Files<'a>,
        step: Option<u64>,
        history: ShardHistory<'_>,
        buffers: &'a mut ReadBuffers,
    ) -> Result<(Self, Catalog)> {
        let mut reader = Self {
            format: "",
            stamp: Stamp { generation: None, step },
            started: Instant::now(),
            is_ours: false,
            files: files(buffers.window.bytes_mut()),
            placements: Vec::new(),
            tensors: Vec::new(),
            verified: HashSet::new(),
            unpacked: &mut buffers.unpacked,
            held: None,
            transposed: Some(&mut buffers.transposed),
            caches: &mut buffers.caches,
            delta: None,
            loaded_delta: LoadedDelta(&mut buffers.delta),
        };
        let catalog = reader.parse(history).or_else(|cause| reader.conclude(Err(cause)))?;
        Ok((reader, catalog))
    }

    /// A checkpoint's names and shapes, and its stamp if it is ours, whether or not its writer is done.
    pub(crate) fn peek(path: &Path) -> Result<(Catalog, Stamp)> {
        let blob = store::of(path)?.open(path)?;
        let blob = blob.ok_or_else(|| error!(NotFound, "{} is not a file", path.display()))?;
        let mut window = vec![0; READ_AHEAD];
        let mut files = Files::new(path.into(), blob, &mut window);
        let parsed =
            formats::parse(&mut files, &mut HeaderCache::default()).and_then(|mut contents| {
                let stamp = contents.stamp.unwrap_or_default();
                Ok((contents.finish()?.0, stamp))
            });
        files.check_unchanged().and(parsed).map_err(|cause| cause.context(path.display()))
    }

    /// Checksums show a file that is half written. All others need evidence that they are not.
    fn parse_settled(&mut self, history: ShardHistory<'_>) -> Result<Contents> {
        let mut contents = formats::parse(&mut self.files, &mut self.caches.header)?;
        let is_sharded = contents.format == formats::SHARDED;
        let has_checksums = contents.tensors.iter().all(|(stored, placement)| {
            placement.extent.checksum.is_some() || stored.shape.contains(&0)
        });
        if self.files.is_in_memory || (has_checksums && !is_sharded) {
            return Ok(contents);
        }
        // Within a tick of the clock, a write leaves a file's times as they are.
        if self.files.unchanged_for() < self.started.elapsed() + clock_tick()
            && !store::is_remote(self.path())
        {
            let before = self.files_read().files;
            self.files.wait_for_quiet(clock_tick())?;
            self.files.start_again();
            contents = formats::parse(&mut self.files, &mut self.caches.header)?;
            ensure!(self.files.fingerprints().eq(before), Incomplete, "{CHANGED}");
        }
        let mut quiet =
            if has_checksums { Default::default() } else { self.files.check_writers()? };
        if is_sharded {
            quiet = quiet.max(shards::check_one_save(&self.files, history)?);
        }
        self.files.wait_for_quiet(quiet)?;
        if is_sharded {
            self.files.check_in_place()?;
        }
        Ok(contents)
    }

    fn parse(&mut self, history: ShardHistory<'_>) -> Result<Catalog> {
        let mut contents = self.parse_settled(history)?;
        (self.format, self.is_ours) = (contents.format, contents.stamp.is_some());
        self.stamp = contents.stamp.unwrap_or(self.stamp);
        let (catalog, placements) = contents.finish()?;
        let streams = |(stored, placement): (&StoredTensor, &Placement)| {
            placement.is_plain() && stored.checksum == placement.extent.checksum
        };
        if !catalog.tensors.iter().zip(&placements).all(streams) {
            self.tensors = catalog.tensors.clone();
        }
        (self.placements, self.delta) = (placements, contents.delta);
        Ok(catalog)
    }

    /// Matches the checkpoint's tensors to the variables.
    pub(crate) fn bind(
        &mut self,
        binding: &Binding,
        variables: &Variables,
        catalog: Catalog,
    ) -> Result<BoundTensors> {
        let bound = self.caches.bind(binding, variables, catalog);
        let bound = bound.or_else(|cause| self.conclude(Err(cause)))?;
        Ok(BoundTensors { path: (!self.files.is_in_memory).then(|| self.path().into()), ..bound })
    }

    pub(crate) fn path(&self) -> &Path {
        self.files.path(0)
    }

    pub(crate) fn files_read(&self) -> FilesRead {
        FilesRead {
            files: self.files.fingerprints().filter(|_| !self.files.is_in_memory).collect(),
        }
    }

    pub(crate) fn has_checksums(&self) -> bool {
        self.is_ours || self.placements.iter().any(|placement| placement.extent.checksum.is_some())
    }

    /// The name of the file that a delta rests on.
    pub(crate) fn base_name(&self) -> Option<&str> {
        self.delta.as_ref().map(DeltaData::base_name)
    }

    pub(crate) fn take_scratch(&mut self) -> Result<&'a mut Region> {
        self.transposed.take().ok_or_else(|| error!(InvalidArgument, "it has been read already"))
    }

    /// Passes on the outcome of reading, unless the file changed meanwhile.
    pub(crate) fn conclude<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let path = self.path().to_owned();
        <dyn TensorData>::conclude(self, &path, outcome)
    }

    /// A tensor's extent, without any header.
    fn resolved(&mut self, tensor: usize) -> Result<FileRange> {
        let extent = &mut self.placements[tensor].extent;
        *extent = formats::without_header(&mut self.files, *extent)?;
        Ok(*extent)
    }

    /// Verifies an extent of which a tensor is only a part, once for all the tensors that share it.
    fn verify(&mut self, tensor: usize) -> Result<()> {
        let (extent, window) = (self.resolved(tensor)?, self.files.window());
        if extent.checksum.is_none() || self.verified.contains(&(extent.file, extent.start)) {
            return Ok(());
        }
        let mut verifier = Verifier::new(extent.checksum);
        for done in (0..extent.length).step_by(window) {
            let length = (extent.length - done).min(window as u64) as usize;
            verifier.update(self.files.fetch(extent.file, extent.start + done, length)?);
        }
        verifier.finish(&self.tensors[tensor].name)?;
        self.verified.insert((extent.file, extent.start));
        Ok(())
    }

    /// Gives the position of the tensor's first element among the unpacked bytes.
    fn unpack(&mut self, tensor: usize) -> Result<usize> {
        if let Some((_, start)) = self.held.filter(|held| held.0 == tensor) {
            return Ok(start);
        }
        let before = self.held.take().map(|(other, _)| self.placements[other].extent);
        let (extent, offset) = (self.resolved(tensor)?, self.placements[tensor].offset);
        let text_bytes = self.placements[tensor].text_bytes.map(|length| length as usize);
        let mut start = if !self.placements[tensor].slices.is_empty() {
            self.assemble(tensor).map(|()| 0)?
        } else if extent.deflated_length.is_some() && before == Some(extent) {
            // Views of one storage follow each other, so it is inflated once for all of them.
            offset as usize
        } else if extent.deflated_length.is_some() {
            self.unpacked.grow_to(extent.length as usize)?;
            let to = &mut self.unpacked.bytes_mut()[..extent.length as usize];
            read_extent(&mut self.files, &extent, to, &self.tensors[tensor].name)?;
            offset as usize
        } else {
            self.verify(tensor)?;
            let stored = &self.tensors[tensor];
            let span = self.placements[tensor].span(&stored.shape, stored.width()?).unwrap_or(0);
            let span = text_bytes.unwrap_or(span);
            self.unpacked.grow_to(span)?;
            let to = &mut self.unpacked.bytes_mut()[..span];
            self.files.read_into(extent.file, extent.start + offset, to)?;
            0
        };
        if let Some(length) = text_bytes {
            // An inflated extent stays as it is, for the other tensors in it.
            let to = if extent.deflated_length.is_some() { extent.length as usize } else { 0 };
            self.unpacked.grow_to(to + length)?;
            let (bytes, stored) = (self.unpacked.bytes_mut(), &self.tensors[tensor]);
            bytes.copy_within(start..start + length, to);
            let fits = narrow_to_latin1(&mut bytes[to..to + length]) == Some(stored.byte_length()?);
            ensure!(fits, Corrupt, "the data of `{}` does not fit its shape", stored.name);
            start = to;
        }
        self.held = Some((tensor, start));
        Ok(start)
    }

    fn assemble(&mut self, tensor: usize) -> Result<()> {
        let stored = &self.tensors[tensor];
        let (width, length) = (stored.width()?, stored.byte_length()?);
        let strides = dense_strides(&stored.shape);
        for slice in self.placements[tensor].slices.iter().filter(|slice| slice.extent.length > 0) {
            self.unpacked.grow_to(length + slice.extent.length as usize)?;
            let (whole, rest) = self.unpacked.bytes_mut().split_at_mut(length);
            let block = &mut rest[..slice.extent.length as usize];
            read_extent(&mut self.files, &slice.extent, block, &stored.name)?;
            let corner: usize = slice.origin.iter().zip(&strides).map(|(at, step)| at * step).sum();
            let row_length = *slice.shape.last().unwrap_or(&1);
            for (row, bytes) in block.chunks_exact(row_length * width).enumerate() {
                let start = corner + offset_of(row * row_length, &slice.shape, &strides);
                whole[start * width..][..bytes.len()].copy_from_slice(bytes);
            }
        }
        Ok(())
    }
}

impl TensorData for Reader<'_> {
    fn most_elements(&self) -> usize {
        self.files.window() / size_of::<f64>()
    }

    fn read(&mut self, tensor: usize, range: Range<usize>) -> Result<&[u8]> {
        if let Some(delta) = &mut self.delta {
            return delta.read((&mut self.files, &mut self.loaded_delta), tensor, range);
        }
        if self.placements[tensor].is_plain() {
            if self.tensors.get(tensor).is_some_and(|stored| stored.checksum.is_none()) {
                self.verify(tensor)?;
            }
            let (extent, offset) = (self.resolved(tensor)?, self.placements[tensor].offset);
            let start = extent.start.saturating_add(offset + range.start as u64);
            return self.files.fetch(extent.file, start, range.len());
        }
        let start = self.unpack(tensor)?;
        let (stored, placement) = (&self.tensors[tensor], &self.placements[tensor]);
        let (from, width) = (&self.unpacked.bytes()[start..], stored.width()?);
        let piece = &mut self.files.spare()[..range.len()];
        match &placement.strides {
            Some(strides) => {
                gather(from, (&stored.shape, strides), width, range.start / width, piece)
            }
            None => piece.copy_from_slice(&from[range]),
        }
        if placement.is_big_endian {
            piece.chunks_exact_mut(width).for_each(<[u8]>::reverse);
        }
        Ok(piece)
    }

    fn read_changes(&mut self, tensor: usize, range: Range<usize>) -> Result<&[u8]> {
        let delta = self.delta.as_ref().ok_or_else(no_changes)?;
        delta.read_own((&mut self.files, &self.loaded_delta), tensor, range)
    }

    fn share_changes(&self) -> Option<Box<dyn SharedData + '_>> {
        self.delta.as_ref()?.share_changes(&self.files)
    }

    fn share(&mut self, tensors: &[usize]) -> Result<Option<Box<dyn SharedData + '_>>> {
        for &tensor in tensors {
            let is_shared = |it: &Placement| it.is_plain() && self.files.can_share(it.extent.file);
            if self.placements.get(tensor).is_some_and(is_shared) {
                self.resolved(tensor)?;
            }
        }
        if let Some(delta) = &mut self.delta {
            return delta.share((&mut self.files, &mut self.loaded_delta), tensors).map(Some);
        } else if !self.files.can_share(0) {
            return Ok(None);
        }
        let (placements, tensors) = (&self.placements[..], &self.tensors[..]);
        Ok(Some(Box::new(SharedReader { files: self.files.share(), placements, tensors })))
    }

    fn check_unchanged(&self) -> Result<()> {
        if self.is_ours { Ok(()) } else { self.files.check_unchanged() }
    }

    fn diagnose(&mut self, mut failure: Error) -> Error {
        if let Some(delta) = &self.delta {
            failure = delta.diagnose(failure);
        }
        if failure.kind() == ErrorKind::Corrupt && self.files.has_writer() {
            failure =
                error!(Corrupt, "{failure}; it is open for writing, so it may be half written");
        }
        self.files.check_unchanged().err().unwrap_or(failure)
    }
}

struct SharedReader<'a> {
    files: SharedFiles<'a>,
    placements: &'a [Placement],
    tensors: &'a [StoredTensor],
}

impl SharedData for SharedReader<'_> {
    fn has(&self, tensor: usize) -> bool {
        let placement = &self.placements[tensor];
        let FileRange { file, has_header, checksum, .. } = placement.extent;
        // The checksum of a storage that a tensor is only a part of takes a pass of its own.
        let is_own = self.tensors.get(tensor).is_none_or(|stored| stored.checksum == checksum);
        placement.is_plain() && !has_header && is_own && self.files.has(file)
    }

    fn read<'a>(
        &'a self,
        tensor: usize,
        range: Range<usize>,
        scratch: &'a mut [u8],
    ) -> Result<&'a [u8]> {
        let Placement { extent, offset, .. } = self.placements[tensor];
        let start = extent.start.saturating_add(offset + range.start as u64);
        self.files.read(extent.file, start, &mut scratch[..range.len()])
    }
}

/// Turns each character of a UTF-8 text into one byte at its front, and gives their number.
fn narrow_to_latin1(text: &mut [u8]) -> Option<usize> {
    let (mut from, mut to) = (0, 0);
    while from < text.len() {
        (text[to], from) = match text[from..] {
            [byte @ ..0x80, ..] => (byte, from + 1),
            [high @ (0xc2 | 0xc3), low @ 0x80..0xc0, ..] => (high << 6 | low & 0x3f, from + 2),
            _ => return None,
        };
        to += 1;
    }
    Some(to)
}

fn read_extent(files: &mut Files<'_>, extent: &FileRange, to: &mut [u8], name: &str) -> Result<()> {
    formats::unpack(files, extent, to).map_err(|cause| cause.context(format_args!("`{name}`")))?;
    let mut verifier = Verifier::new(extent.checksum);
    verifier.update(to);
    verifier.finish(name)
}
