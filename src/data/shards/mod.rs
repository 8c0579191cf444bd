//! Shards of arrays: pairs of `.npy` files, or safetensors files that hold `x` and `y`.

mod array;
pub(super) mod files;

use super::naming::{ClassIndex, canonical, number};
use super::source::{PixelBuffers, Samples, Source, digest, is_bad_sample, unknown_class};
use super::transform::Transform;
use super::{Crop, Reading};
use crate::checkpoint::StoredType;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::graph::mix;
use crate::tensor::{DType, Extents, describe};
use array::{ArrayLayout, LabelType, ShardArray};
use std::ops::Range;
use std::path::Path;

/// This many shards keep their files open. Reads are spread evenly, so a cache would do no better.
const MAX_OPEN_SHARDS: usize = 32;
/// This much of the start of each array goes into the identity.
const PROBE_BYTES: usize = 2048;
/// Where shards have no checksums, a resume compares this many blocks, evenly spread.
const COMPARED_BLOCKS: u64 = 1024;
const BLOCK_BYTES: u64 = 256 << 10;

/// The array in which a pack's shard has the names of its classes, as a list in JSON.
pub(super) const CLASS_NAMES: &str = "steadygraph.class_names";

/// The class names that a shard holds itself.
pub(super) fn class_names_in(path: &Path) -> Result<Option<Vec<String>>> {
    let text = ShardArray::read_whole(path, CLASS_NAMES).map_err(with_cure)?;
    let names = text.map(|text| serde_json::from_slice(&text)).transpose();
    names.map_err(|cause| {
        error!(Corrupt, "the classes in {} are malformed: {cause}", path.display())
    })
}

pub(super) fn has_checksums(path: &Path) -> Result<bool> {
    Ok(ShardArray::open(path, "y", false)?.0.checksum.is_some())
}

/// Adds what a reader can do about damage. Packing into the same folder would be refused.
#[cold]
pub(super) fn with_cure(cause: Error) -> Error {
    match cause.kind() {
        ErrorKind::Corrupt => {
            error!(Corrupt, "{cause}; put a good copy there, or pack into a new folder")
        }
        _ => cause,
    }
}

struct DataShard {
    /// The index of its first sample in the data set.
    first: u64,
    rows: u64,
    x: ShardArray,
    y: ShardArray,
    label_type: LabelType,
}

pub(super) struct Shards {
    shards: Vec<DataShard>,
    dtype: DType,
    /// The shape of a sample as it is stored.
    shape: Extents,
    /// Crops or flips arrays that are pictures, such as a pack's, as they are read.
    transform: Option<Transform>,
    identity: u64,
    class_names: Vec<String>,
    /// Each stored class's name, with its number among `class_names`. Empty if all keep theirs.
    renumbered: Vec<(String, Option<usize>)>,
}

impl DataShard {
    fn open(
        folder: &Path,
        [x, y]: &files::FilePair,
        first: u64,
        stays_open: bool,
    ) -> Result<(Self, ArrayLayout)> {
        let (x, samples) = ShardArray::open(&folder.join(x), "x", stays_open)?;
        let (y, labels) = ShardArray::open(&folder.join(y), "y", stays_open)?;
        let label_type = LabelType::of(&labels).map_err(|cause| cause.context(y.path.display()))?;
        ensure!(
            samples.rows == labels.rows,
            Mismatch,
            "{} has {} samples, and {} has {} labels",
            x.path.display(),
            samples.rows,
            y.path.display(),
            labels.rows
        );
        Ok((Self { first, rows: samples.rows, x, y, label_type }, samples))
    }

    fn read_labels(&self, row: u64, labels: &mut [i64]) -> Result<()> {
        let (width, count) = (self.label_type.width(), labels.len());
        self.y.verify().map_err(with_cure)?;
        self.y.read(row * width as u64, &mut bytemuck::cast_slice_mut(labels)[..count * width])?;
        self.label_type.widen(labels)
    }

    /// The shard's name and times are left out, so that a run can resume on a copy of the data.
    fn digest(&self, so_far: u64, sample_bytes: usize) -> Result<u64> {
        let mut sum = mix(so_far, self.rows);
        for (array, width) in [(&self.x, sample_bytes), (&self.y, self.label_type.width())] {
            let probe = &mut [0; PROBE_BYTES][..PROBE_BYTES.min(self.rows as usize * width)];
            array.read(0, probe)?;
            sum = digest(sum, probe);
        }
        Ok(sum)
    }
}

impl Shards {
    pub(super) fn open(folder: &Path, pairs: &[files::FilePair]) -> Result<Self> {
        let (mut shards, mut kind) = (Vec::with_capacity(pairs.len()), None);
        let (mut samples, mut identity) = (0u64, 0);
        for pair in pairs {
            let (shard, layout) =
                DataShard::open(folder, pair, samples, shards.len() < MAX_OPEN_SHARDS)?;
            if layout.rows == 0 {
                continue;
            }
            let path = shard.x.path.display();
            let StoredType::Ours(dtype) = layout.dtype else {
                let dtype = layout.dtype;
                return Err(error!(
                    Unsupported,
                    "{path} holds {dtype}; save it as uint8 or float32"
                ));
            };
            let (wanted, shape) = kind.get_or_insert_with(|| (dtype, layout.shape.clone()));
            ensure!(
                (dtype, &layout.shape) == (*wanted, shape),
                Mismatch,
                "{path} has samples of {}, and the shards before it of {}",
                describe(dtype, &layout.shape),
                describe(*wanted, shape)
            );
            identity = shard.digest(identity, dtype.size() * shape.iter().product::<usize>())?;
            samples += shard.rows;
            shards.push(shard);
        }
        let (dtype, shape) = kind
            .ok_or_else(|| error!(InvalidInput, "the shards in {} are empty", folder.display()))?;
        let (class_names, renumbered) = Default::default();
        Ok(Self { shards, dtype, shape, transform: None, identity, class_names, renumbered })
    }

    pub(super) fn with_transform(self, reading: &Reading) -> Result<Self> {
        let keeps_size = reading.size.is_none_or(|size| self.shape.ends_with(&size));
        if keeps_size && reading.resize.is_none() && reading.crop != Crop::Resized && !reading.flip
        {
            return Ok(self);
        }
        let (DType::U8, &[channels @ (1 | 3), height @ (1..), width @ (1..)]) =
            (self.dtype, &self.shape[..])
        else {
            return Err(error!(
                InvalidArgument,
                "these are {:?}, and only u8[1 or 3, height, width] can be resized, cropped or flipped",
                &self as &dyn Source
            ));
        };
        let [height, width] = reading.size.unwrap_or([height, width]);
        let transform = Transform::new(reading, [channels, height, width], true)?;
        Ok(Self { transform: Some(transform), ..self })
    }

    /// Names the stored labels, and renumbers them by `reading`'s class names, if it has any.
    pub(super) fn name_classes(&mut self, stored: Vec<String>, reading: &Reading) {
        let wanted = &reading.class_names;
        let own = |name: &str| usize::try_from(number(&canonical(name))?).ok();
        let are_numbers = reading.keeps_numbers && stored.iter().all(|name| own(name).is_some());
        if stored.is_empty() || (wanted.is_empty() && !are_numbers) || *wanted == stored {
            self.class_names = stored;
            return;
        }
        let named = ClassIndex::new(wanted);
        let renumber = |name: String| {
            let number = if are_numbers { own(&name) } else { named.find(&name) };
            (name, number)
        };
        self.renumbered = stored.into_iter().map(renumber).collect();
        self.class_names = wanted.clone();
    }

    fn read_rows(&self, first: u64, x: &mut [u8], labels: &mut [i64]) -> Result<()> {
        let (bytes, mut place) = (x.len() / labels.len(), 0);
        while place < labels.len() {
            let shard = self.shard_of(first + place as u64);
            let row = first + place as u64 - shard.first;
            let count = (labels.len() - place).min((shard.rows - row) as usize);
            shard.x.verify().map_err(with_cure)?;
            shard.x.read(row * bytes as u64, &mut x[place * bytes..][..count * bytes])?;
            shard.read_labels(row, &mut labels[place..][..count])?;
            place += count;
        }
        for label in labels {
            if let Some((name, number)) = self.renumbered.get(*label as usize) {
                *label = number.ok_or_else(|| unknown_class(name))? as i64;
            }
        }
        Ok(())
    }

    fn arrays(&self) -> impl Iterator<Item = &ShardArray> {
        self.shards.iter().flat_map(|shard| [&shard.x, &shard.y])
    }

    /// Checks every array that has a checksum.
    pub(super) fn verify(&self) -> Result<()> {
        self.arrays()
            .try_for_each(|one| one.verify().map_err(|cause| cause.context(one.path.display())))
    }

    /// A digest of the files' own checksums, which reads nothing.
    pub(super) fn digest_of_checksums(&self) -> u64 {
        self.arrays().map(|array| array.checksum.map_or(u64::MAX, u64::from)).fold(0, mix)
    }

    fn shard_of(&self, index: u64) -> &DataShard {
        &self.shards[self.shards.partition_point(|shard| shard.first <= index) - 1]
    }
}

impl Source for Shards {
    fn samples(&self) -> u64 {
        self.shards.last().map_or(0, |last| last.first + last.rows)
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        self.transform.as_ref().map_or(&self.shape, |transform| &transform.shape)
    }

    fn classes(&self) -> Result<usize> {
        if !self.class_names.is_empty() {
            return Ok(self.class_names.len());
        }
        if let Some(highest) = self.renumbered.iter().filter_map(|class| class.1).max() {
            return Ok(highest + 1);
        }
        let (mut labels, mut highest) = (vec![0; 8192], -1);
        for shard in &self.shards {
            for row in (0..shard.rows).step_by(labels.len()) {
                let count = labels.len().min((shard.rows - row) as usize);
                let read = shard.read_labels(row, &mut labels[..count]);
                read.or_else(|cause| if is_bad_sample(&cause) { Ok(()) } else { Err(cause) })?;
                highest = labels[..count].iter().copied().fold(highest, i64::max);
            }
        }
        Ok(highest.saturating_add(1) as usize)
    }

    fn read(&self, first: u64, to: &mut Samples<'_>) -> Result<()> {
        let Some(transform) = &self.transform else {
            return self.read_rows(first, to.x, to.labels);
        };
        let (channels, sides) = (self.shape[0], [self.shape[1], self.shape[2]]);
        let area = sides[0] * sides[1];
        for (place, index) in (first..).take(to.labels.len()).enumerate() {
            let one = &mut to.slice(place, 1);
            let PixelBuffers { pixels, spare, .. } = one.scratch;
            pixels.regrow_to(3 * area)?;
            spare.regrow_to(channels * area)?;
            let planes = &mut spare.bytes_mut()[..channels * area];
            self.read_rows(index, planes, one.labels)?;
            let pixels = pixels.bytes_mut().as_chunks_mut::<3>().0;
            for (channel, plane) in planes.chunks_exact(area).cycle().take(3).enumerate() {
                pixels.iter_mut().zip(plane).for_each(|(pixel, &value)| pixel[channel] = value);
            }
            transform.apply(sides, index, one)?;
        }
        Ok(())
    }

    fn prefetch(&self, mut samples: Range<u64>) {
        let bytes = self.dtype.size() * self.shape.iter().product::<usize>();
        while !samples.is_empty() {
            let shard = self.shard_of(samples.start);
            let rows = samples.start - shard.first..shard.rows.min(samples.end - shard.first);
            for (array, width) in [(&shard.x, bytes), (&shard.y, shard.label_type.width())] {
                array.prefetch(rows.start * width as u64..rows.end * width as u64);
            }
            samples.start = shard.first + rows.end;
        }
    }

    fn class_names(&self) -> &[String] {
        &self.class_names
    }

    fn name(&self, index: u64) -> String {
        let shard = self.shard_of(index);
        format!("row {} of {}", index - shard.first, shard.x.path.display())
    }

    fn prefers_runs(&self) -> bool {
        self.transform.is_none()
    }

    fn checksums(&self) -> Result<Vec<(String, Option<u32>)>> {
        let all: u64 = self.shards.iter().map(|shard| shard.x.bytes).sum();
        let stride = all.div_ceil(COMPARED_BLOCKS).max(BLOCK_BYTES);
        let (mut sums, mut start) = (Vec::new(), 0);
        for DataShard { x, y, .. } in &self.shards {
            // The blocks lie in all shards' samples, laid end to end.
            let end = start + x.bytes;
            let blocks = (start / stride * stride..end).step_by(stride as usize);
            let mut blocks = blocks
                .map(|at| at.max(start) - start..(at + BLOCK_BYTES).clamp(start, end) - start);
            let of_x =
                x.checksum.map_or_else(|| blocks.try_fold(0, |sum, at| x.crc32(sum, at)), Ok)?;
            let of_y = y.checksum.map_or_else(|| y.crc32(0, 0..y.bytes), Ok)?;
            sums.extend(
                [(x, of_x), (y, of_y)]
                    .map(|(one, sum)| (one.path.display().to_string(), Some(sum))),
            );
            start = end;
        }
        Ok(sums)
    }

    fn identity(&self) -> u64 {
        let identity = self.class_names.iter().fold(self.identity, digest);
        self.transform.as_ref().map_or(identity, |transform| transform.digest(identity))
    }
}
