//! What a loader reads from.

use crate::error::{Error, ErrorKind, Result, error};
use crate::graph::mix;
use crate::memory::{Owner, Purpose, Region};
use crate::tensor::{DType, describe};
use std::fmt;
use std::ops::Range;

/// A data set that is read by index, like PyTorch's map-style `Dataset`: samples of one type and
/// shape, each with the number of its class.
///
/// ```
/// use steadygraph::data::{Samples, Source};
/// use steadygraph::{DType, Result};
///
/// struct Parity;
///
/// impl Source for Parity {
///     fn samples(&self) -> u64 { 256 }
///     fn dtype(&self) -> DType { DType::U8 }
///     fn shape(&self) -> &[usize] { &[1] }
///     fn classes(&self) -> Result<usize> { Ok(2) }
///
///     fn read(&self, first: u64, to: &mut Samples<'_>) -> Result<()> {
///         for (place, index) in (first..).take(to.labels.len()).enumerate() {
///             (to.x[place], to.labels[place]) = (index as u8, index as i64 % 2);
///         }
///         Ok(())
///     }
/// }
/// ```
pub trait Source: Send + Sync {
    /// The number of samples.
    fn samples(&self) -> u64;

    /// The element type of a sample.
    fn dtype(&self) -> DType;

    /// The shape of one sample.
    fn shape(&self) -> &[usize];

    /// The number of classes: one more than the highest label. Finding it may read all labels.
    fn classes(&self) -> Result<usize>;

    /// Fills `to` with the samples from number `first` on, the same way each time.
    ///
    /// An error of the kind `Corrupt`, `InvalidInput`, `NotFound` or `Unsupported` says that a
    /// sample is bad. The loader then reads them singly, and names or skips the bad ones. Any other
    /// kind, such as `Io` for a failure that may pass, stops it.
    fn read(&self, first: u64, to: &mut Samples<'_>) -> Result<()>;

    /// A hint that these samples will be read soon, so that a disk or a network can start on them.
    /// It should not block.
    fn prefetch(&self, _samples: Range<u64>) {}

    /// The names of the classes in the order of their labels, or none if they are just numbers.
    fn class_names(&self) -> &[String] {
        &[]
    }

    /// The sample's name in error messages.
    fn name(&self, index: u64) -> String {
        format!("sample {index}")
    }

    /// Whether consecutive samples are cheaper to read together, as in a file. The loader then
    /// shuffles runs of samples, and otherwise single samples.
    fn prefers_runs(&self) -> bool {
        false
    }

    /// A hash that identifies the data, so that a resume with other data of this size is refused.
    fn identity(&self) -> u64 {
        0
    }

    /// Checksums of its contents, so that a resume after an edit is refused. Each has the name of
    /// what it covers. They are stored, and compared in order as far as both lists go; `None` is
    /// for what is damaged, and so may be replaced. A loader asks once, when it first records or
    /// resumes.
    fn checksums(&self) -> Result<Vec<(String, Option<u32>)>> {
        Ok(Vec::new())
    }

    /// A number that changes when a sample is edited, which shows that a pack of it is stale.
    fn revision(&self, _index: u64) -> u64 {
        0
    }
}

impl fmt::Debug for dyn Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} samples of {}", self.samples(), describe(self.dtype(), self.shape()))
    }
}

/// The buffers that [`Source::read`] fills with consecutive samples.
pub struct Samples<'a> {
    /// The samples' elements: row-major, little-endian, and aligned for their type.
    pub x: &'a mut [u8],
    /// One label for each sample.
    pub labels: &'a mut [i64],
    /// The epoch's key for augmentation, which only training has.
    pub(super) key: Option<u64>,
    pub(super) scratch: &'a mut PixelBuffers,
}

impl Samples<'_> {
    /// Random bits with which to augment sample `index`. They follow from the seed and the epoch,
    /// and there are none in evaluation.
    pub fn draw(&self, index: u64) -> Option<u64> {
        self.key.map(|key| mix(key, index))
    }

    /// The buffers of `count` samples, from the one at `place` on.
    pub(super) fn slice(&mut self, place: usize, count: usize) -> Samples<'_> {
        let bytes = self.x.len() / self.labels.len();
        Samples {
            x: &mut self.x[place * bytes..][..count * bytes],
            labels: &mut self.labels[place..][..count],
            key: self.key,
            scratch: self.scratch,
        }
    }
}

impl fmt::Debug for Samples<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "room for {} samples", self.labels.len())
    }
}

/// A thread's buffers to decode and resize a picture. Each stage reads one and writes the other.
pub(super) struct PixelBuffers {
    pub(super) pixels: Region,
    pub(super) spare: Region,
    pub(super) resizer: fast_image_resize::Resizer,
}

impl PixelBuffers {
    pub(super) fn new(owner: &Owner) -> Self {
        let [pixels, spare] = [(); 2].map(|()| owner.host_region(Purpose::Samples));
        Self { pixels, spare, resizer: fast_image_resize::Resizer::new() }
    }
}

/// Whether the error is the sample's own, so that it will be the same in a resumed run.
pub(super) fn is_bad_sample(cause: &Error) -> bool {
    use ErrorKind::{Corrupt, InvalidInput, NotFound, Unsupported};
    matches!(cause.kind(), Corrupt | InvalidInput | NotFound | Unsupported)
}

pub(super) fn unknown_class(name: &str) -> Error {
    error!(InvalidInput, "its class `{name}` is not among those that were trained on")
}

/// Identities are stored, so this must stay as it is, which the standard hasher does not promise.
pub(super) fn digest(so_far: u64, bytes: impl AsRef<[u8]>) -> u64 {
    mix(so_far, crc32fast::hash(bytes.as_ref()).into())
}
