//! Reading a checkpoint of any format, from any store, a piece at a time.

use super::contents::{Extent, Placement};
use super::formats;
use super::rearrange::{dense_strides, gather, offset_of};
use super::source::Verifier;
use super::window::{Files, READ_AHEAD};
use crate::checkpoint::discover::candidate::CLEAR_GAP;
use crate::checkpoint::discover::{location, markers, names};
use crate::checkpoint::store::{self, Blob};
use crate::checkpoint::{
    Binding, Bound, Catalog, Fingerprint, ReadBytes, Stamp, Stored, Variables,
};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::files::clock_tick;
use crate::memory::{Owner, Purpose, Region};
use std::collections::HashSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// After this long with no change, shards that are newer than their index are taken to be a copy.
const SHARDS_REST: Duration = Duration::from_secs(20);

/// The memory that reading takes. Only the window is needed for dense, uncompressed tensors.
pub(crate) struct Buffers {
    window: Region,
    /// The data of one tensor that is strided, sliced or compressed.
    unpacked: Region,
    pub(crate) transposed: Region,
}

impl Buffers {
    pub(crate) fn new(owner: &Owner) -> Self {
        let [window, unpacked, transposed] = [(); 3].map(|()| owner.host_region(Purpose::Staging));
        Self { window, unpacked, transposed }
    }

    /// For reading that belongs to no model.
    #[track_caller]
    pub(crate) fn unowned() -> Result<Self> {
        let mut buffers =
            Self::new(&Owner::new("checkpoint reader", std::panic::Location::caller()));
        buffers.widen_window(8 << 10).map(|()| buffers)
    }

    /// For pieces of this many elements, of any type.
    pub(crate) fn window_bytes(piece: usize) -> usize {
        (piece * size_of::<f64>()).max(READ_AHEAD)
    }

    pub(crate) fn widen_window(&mut self, piece: usize) -> Result<()> {
        self.window.grow_to(Self::window_bytes(piece))
    }

    pub(crate) fn trim(&mut self) {
        [&mut self.window, &mut self.unpacked, &mut self.transposed]
            .into_iter()
            .for_each(Region::trim);
    }
}

/// What is known of whoever wrote a checkpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writer {
    Done,
    /// It may be writing over this very checkpoint.
    AtWork,
}

pub(crate) struct Reader<'a> {
    pub(crate) path: PathBuf,
    pub(crate) format: &'static str,
    pub(crate) stamp: Stamp,
    /// Its checksums cover every byte that matters, so it may change once it has been read.
    is_ours: bool,
    files: Files<'a>,
    /// Per tensor.
    placements: Vec<Placement>,
    /// Per tensor, unless all are plain and stream with their checksums.
    tensors: Vec<Stored>,
    verified: HashSet<(usize, u64)>,
    unpacked: &'a mut Region,
    /// The tensor that is unpacked, and where its first element is.
    held: Option<(usize, usize)>,
    transposed: Option<&'a mut Region>,
}

impl<'a> Reader<'a> {
    /// Opens a checkpoint, or a folder's newest.
    pub(crate) fn open(
        path: &Path,
        buffers: &'a mut Buffers,
        writer: Writer,
    ) -> Result<(Self, Catalog)> {
        let (path, first) = find(path)?;
        if writer == Writer::AtWork
            && let Ok(age) = first.fingerprint().modified.elapsed()
        {
            // From then on, no write can leave its time as it is.
            std::thread::sleep(clock_tick().saturating_sub(age));
        }
        let mut reader = Self {
            path,
            format: "",
            stamp: Stamp::default(),
            is_ours: false,
            files: Files::new(first, buffers.window.bytes_mut()),
            placements: Vec::new(),
            tensors: Vec::new(),
            verified: HashSet::new(),
            unpacked: &mut buffers.unpacked,
            held: None,
            transposed: Some(&mut buffers.transposed),
        };
        let catalog = reader.parse(writer).or_else(|cause| reader.conclude(Err(cause)))?;
        Ok((reader, catalog))
    }

    fn parse(&mut self, writer: Writer) -> Result<Catalog> {
        let contents = formats::parse(&mut self.files, &self.path)?;
        (self.format, self.is_ours) = (contents.format, contents.stamp.is_some());
        self.stamp = contents.stamp.unwrap_or_else(|| names::stamp_in_name(&self.path));
        if self.format == formats::SHARDED {
            self.check_shards_belong_together(writer)?;
        }
        let (catalog, placements) = contents.finish()?;
        let streams = |(stored, placement): (&Stored, &Placement)| {
            placement.is_plain() && stored.checksum == placement.extent.checksum
        };
        if !catalog.tensors.iter().zip(&placements).all(streams) {
            self.tensors = catalog.tensors.clone();
        }
        self.placements = placements;
        Ok(catalog)
    }

    /// Nothing but their times ties shards together. Trainers write the index last, and a copy or a
    /// download may bring it at any moment.
    fn check_shards_belong_together(&self, writer: Writer) -> Result<()> {
        let index = self.fingerprint().modified;
        let shards = || self.files.blobs[1..].iter().map(|blob| blob.fingerprint().modified);
        let Some(latest) = shards().max().filter(|&latest| latest > index) else { return Ok(()) };
        let is_much_newer = latest.duration_since(index).is_ok_and(|gap| gap > CLEAR_GAP);
        ensure!(
            !(is_much_newer && shards().any(|shard| shard <= index)),
            Incomplete,
            "some shards are newer than the index and some are not, as in a save that has not ended; \
             if they belong together, `touch` the index"
        );
        ensure!(
            writer == Writer::Done || latest.elapsed().is_ok_and(|rested| rested >= SHARDS_REST),
            Incomplete,
            "a shard is newer than the index, so a save may be under way; waiting for the index, \
             or for {SHARDS_REST:?} without a change"
        );
        Ok(())
    }

    /// Of the file that was named.
    pub(crate) fn fingerprint(&self) -> Fingerprint {
        self.files.blobs[0].fingerprint()
    }

    #[cfg(feature = "cli")]
    pub(crate) fn has_checksums(&self) -> bool {
        self.placements.iter().any(|placement| placement.extent.checksum.is_some())
    }

    /// Binds the names, lets `work` read what feeds the variables, and [concludes](Self::conclude).
    pub(crate) fn feed<T>(
        mut self,
        catalog: Catalog,
        (variables, binding): (&Variables, &Binding),
        work: impl FnOnce(&Bound, &mut dyn ReadBytes) -> Result<T>,
    ) -> Result<(Bound, T)> {
        let scratch = self.take_scratch()?;
        let outcome = binding.bind(variables, catalog).and_then(|mut bound| {
            bound.path = Some(self.path.clone());
            let done = bound.read(&mut self, scratch, work)?;
            Ok((bound, done))
        });
        self.conclude(outcome)
    }

    pub(super) fn take_scratch(&mut self) -> Result<&'a mut Region> {
        self.transposed.take().ok_or_else(|| error!(InvalidArgument, "it has been read already"))
    }

    /// Passes on the outcome of reading, with the path in its error. If a file changed meanwhile
    /// and no checksum vouches for what was read, the change is the outcome.
    pub(crate) fn conclude<T>(&self, outcome: Result<T>) -> Result<T> {
        let outcome = match outcome {
            Ok(done) => self.check_unchanged().map(|()| done),
            Err(cause) => self.check_files().and(Err(cause)),
        };
        outcome.map_err(|cause| cause.context(self.path.display()))
    }

    fn check_files(&self) -> Result<()> {
        let is_unchanged = self.files.blobs.iter().all(|blob| blob.is_unchanged());
        ensure!(is_unchanged, Incomplete, "it changed while it was read; try again");
        Ok(())
    }

    /// A tensor's extent, without any header.
    fn resolved(&mut self, tensor: usize) -> Result<Extent> {
        let extent = &mut self.placements[tensor].extent;
        *extent = formats::without_header(&mut self.files, *extent)?;
        Ok(*extent)
    }

    /// For an extent of which a tensor is only a part. It is read once, however many share it.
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
        let start = if !self.placements[tensor].slices.is_empty() {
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
            self.unpacked.grow_to(span)?;
            let to = &mut self.unpacked.bytes_mut()[..span];
            self.files.read_into(extent.file, extent.start + offset, to)?;
            0
        };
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

impl ReadBytes for Reader<'_> {
    fn most_elements(&self) -> usize {
        self.files.window() / size_of::<f64>()
    }

    fn read(&mut self, tensor: usize, range: Range<usize>) -> Result<&[u8]> {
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

    fn check_unchanged(&self) -> Result<()> {
        if self.is_ours { Ok(()) } else { self.check_files() }
    }
}

fn read_extent(files: &mut Files<'_>, extent: &Extent, to: &mut [u8], name: &str) -> Result<()> {
    formats::unpack(files, extent, to).map_err(|cause| cause.context(format_args!("`{name}`")))?;
    let mut verifier = Verifier::new(extent.checksum);
    verifier.update(to);
    verifier.finish(name)
}

/// The file that a path stands for. TensorFlow's checkpoints go by several names.
fn find(path: &Path) -> Result<(PathBuf, Box<dyn Blob>)> {
    let path =
        markers::folder_of_state_file(path).or(names::index_of_data(path)).unwrap_or(path.into());
    let store = store::of(&path)?;
    let missing = match store.open(&path) {
        Ok(Some(blob)) => return Ok((path, blob)),
        Ok(None) => None,
        Err(cause) if cause.kind() == ErrorKind::NotFound => Some(cause),
        Err(cause) => return Err(cause),
    };
    let newest = location::newest(&path).map_err(|cause| {
        missing.filter(|_| cause.kind() == ErrorKind::NotFound).unwrap_or(cause)
    })?;
    let blob = store.open(&newest)?;
    let blob = blob.ok_or_else(|| error!(NotFound, "{} is no longer a file", newest.display()))?;
    Ok((newest, blob))
}
