//! What a restore sees of a checkpoint, whether that is a file or tensors in memory.

use super::changes::{ChangeList, no_changes};
use super::checksum::{Checksum, Verifier, crc32_append};
use crate::checkpoint::StoredType;
use crate::error::{Error, Result, error};
use crate::graph::OnnxIdentity;
use crate::tensor::{DType, Elements, Extents, Tensor, TensorView};
use std::ops::Range;
use std::path::Path;

/// The publisher's generation and step, where they are known.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
)]
pub(crate) struct Stamp {
    pub(crate) generation: Option<u64>,
    pub(crate) step: Option<u64>,
}

/// A checkpoint's tensors, without their data.
#[derive(Default)]
pub(crate) struct Catalog {
    /// The tensors come in the order of their data, and aliases last.
    pub(crate) tensors: Vec<StoredTensor>,
    /// What the names in each nested container start with, such as `model.`.
    pub(crate) branches: Vec<String>,
    /// The branch that holds the weights, if the format says.
    pub(crate) main_branch: &'static str,
    pub(crate) graph: Option<FileGraph>,
}

/// The graph of an ONNX file, whose tensors mean nothing in any other.
pub(crate) struct FileGraph {
    pub(crate) identity: OnnxIdentity,
    /// How a message refers to each node.
    pub(crate) labels: Vec<String>,
}

/// One tensor of a checkpoint.
#[derive(Clone, Debug)]
pub(crate) struct StoredTensor {
    pub(crate) name: String,
    pub(crate) dtype: StoredType,
    pub(crate) shape: Extents,
    pub(crate) checksum: Option<Checksum>,
    /// The first tensor that the file gives the very same data.
    pub(crate) same_data_as: Option<usize>,
    /// An alias is no key of the file, only another name that the file records for a tensor.
    pub(crate) is_alias: bool,
    /// A restore may use it, and need not.
    pub(crate) is_extra: bool,
    /// A delta can give the tensor as changes to its base, as well as whole.
    pub(crate) changes: Option<ChangeList>,
}

/// The data of a checkpoint's tensors, a piece at a time: dense, row-major and little-endian.
pub(crate) trait TensorData {
    /// The most elements that one call can give, whatever their type.
    fn most_elements(&self) -> usize {
        usize::MAX / 2
    }

    /// Whole elements of tensor number `tensor`. The bytes need not be aligned.
    fn read(&mut self, tensor: usize, range: Range<usize>) -> Result<&[u8]>;

    /// Bytes of the records of a tensor that has [`changes`](StoredTensor::changes).
    fn read_changes(&mut self, _tensor: usize, _range: Range<usize>) -> Result<&[u8]> {
        Err(no_changes())
    }

    /// What `read_changes` gives, for many threads at once.
    fn share_changes(&self) -> Option<Box<dyn SharedData + '_>> {
        None
    }

    /// The whole tensor, if it is in memory already. Only this reaches one on a GPU.
    fn view(&self, _tensor: usize) -> Option<TensorView<'_>> {
        None
    }

    /// Prepares `tensors` for reading from many threads at once, as far as they allow it. An error,
    /// from this or from the reads, is one for `conclude`.
    fn share(&mut self, _tensors: &[usize]) -> Result<Option<Box<dyn SharedData + '_>>> {
        Ok(None)
    }

    /// Fails if what has been read may be parts of several states of a file.
    fn check_unchanged(&self) -> Result<()> {
        Ok(())
    }

    /// The real cause of a failure to read, which may be that the file was changing.
    fn diagnose(&mut self, failure: Error) -> Error {
        failure
    }
}

/// The tensors that any thread can read, in any order. The caller verifies their checksums.
pub(crate) trait SharedData: Sync {
    /// Whether `read` serves this tensor, of those that were shared. The others must be streamed.
    fn has(&self, tensor: usize) -> bool;

    /// Reads bytes of a tensor into the front of `scratch`, or lends them if they are in memory
    /// already. They need not be aligned.
    fn read<'a>(
        &'a self,
        tensor: usize,
        range: Range<usize>,
        scratch: &'a mut [u8],
    ) -> Result<&'a [u8]>;
}

impl<T: SharedData> SharedData for &T {
    fn has(&self, tensor: usize) -> bool {
        T::has(self, tensor)
    }

    fn read<'a>(
        &'a self,
        tensor: usize,
        range: Range<usize>,
        scratch: &'a mut [u8],
    ) -> Result<&'a [u8]> {
        T::read(self, tensor, range, scratch)
    }
}

impl dyn TensorData + '_ {
    /// Passes on the outcome of reading the file at `path`, unless that changed meanwhile.
    pub(crate) fn conclude<T>(&mut self, path: &Path, outcome: Result<T>) -> Result<T> {
        let outcome = match outcome {
            Ok(done) => self.check_unchanged().map(|()| done),
            Err(failure) => Err(self.diagnose(failure)),
        };
        outcome.map_err(|cause| cause.context(path.display()))
    }
}

impl StoredTensor {
    pub(crate) fn new(name: String, dtype: StoredType, shape: Extents) -> Self {
        Self {
            name,
            dtype,
            shape,
            checksum: None,
            same_data_as: None,
            is_alias: false,
            is_extra: false,
            changes: None,
        }
    }

    pub(crate) fn usable_dtype(&self) -> Result<DType> {
        match self.dtype {
            StoredType::Ours(dtype) => Ok(dtype),
            _ => Err(self.unusable()),
        }
    }

    pub(crate) fn width(&self) -> Result<usize> {
        self.dtype.width().ok_or_else(|| self.unusable())
    }

    pub(crate) fn unusable(&self) -> Error {
        let dtype = self.dtype.to_string();
        let cure = match dtype == "wrapper_subclass" {
            true => ", as a DTensor has; save its `full_tensor()`",
            false => "",
        };
        error!(Unsupported, "`{}` has the type {dtype}{cure}", self.name)
    }

    /// The CRC-32 of its data alone, if the file has that.
    pub(crate) fn stored_crc32(&self) -> Option<u32> {
        if let Some(Checksum::Crc32 { seed: 0, sum }) = self.checksum { Some(sum) } else { None }
    }

    /// Opening a file has checked that this does not overflow.
    pub(crate) fn byte_length(&self) -> Result<usize> {
        Ok(self.width()? * self.shape.iter().product::<usize>())
    }

    /// Passes the data to `take` in pieces of at most `piece` elements, each with the position of its
    /// first, and verifies the checksum. A failed checksum outranks an error from `take`, since it
    /// is the cause.
    pub(crate) fn stream(
        &self,
        index: usize,
        source: &mut dyn TensorData,
        piece: usize,
        mut take: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (width, count) = (self.width()?, self.shape.iter().product());
        let piece = piece.min(source.most_elements());
        let (mut verifier, mut outcome) = (Verifier::new(self.checksum), Ok(()));
        for first in (0..count).step_by(piece) {
            let bytes = source.read(index, first * width..count.min(first + piece) * width)?;
            verifier.update(bytes);
            outcome = outcome.and_then(|()| take(first, bytes));
        }
        verifier.finish(&self.name).and(outcome)
    }

    /// The sum of one piece of the data, for `verify_pieces`. It is zero if there is no checksum.
    pub(crate) fn piece_checksum(&self, bytes: &[u8]) -> u32 {
        self.checksum.map_or(0, |checksum| checksum.append(0, bytes))
    }

    /// Verifies the checksum, given each piece's sum and its length in bytes, in order.
    pub(crate) fn verify_pieces(&self, pieces: impl Iterator<Item = (u32, usize)>) -> Result<()> {
        let mut verifier = Verifier::new(self.checksum);
        pieces.for_each(|piece| verifier.combine(piece));
        verifier.finish(&self.name)
    }

    /// The CRC-32 of the data, whatever checksum the file has for it.
    pub(crate) fn crc32(&self, index: usize, source: &mut dyn TensorData) -> Result<u32> {
        let mut sum = 0;
        self.stream(index, source, usize::MAX, |_, bytes| {
            sum = crc32_append(sum, bytes);
            Ok(())
        })?;
        Ok(sum)
    }

    pub(crate) fn read_whole(&self, index: usize, source: &mut dyn TensorData) -> Result<Tensor> {
        // Only its base backs a delta's claim of a shape, so that is opened before memory is taken.
        if self.changes.is_some() {
            source.read(index, 0..0)?;
        }
        Tensor::filled(self.usable_dtype()?, &self.shape, |to| self.read_into(index, source, to))
    }

    /// Fills the front of `to`, and verifies the checksum.
    pub(crate) fn read_into(
        &self,
        index: usize,
        source: &mut dyn TensorData,
        to: &mut [u8],
    ) -> Result<()> {
        let width = self.width()?;
        self.stream(index, source, usize::MAX, |first, bytes| {
            to[first * width..][..bytes.len()].copy_from_slice(bytes);
            Ok(())
        })
    }
}

/// Named tensors that the caller holds.
pub(crate) struct InMemory<'a>(Vec<TensorView<'a>>);

impl<'a> InMemory<'a> {
    pub(crate) fn new<N: AsRef<str>, T: Into<TensorView<'a>>>(
        tensors: impl IntoIterator<Item = (N, T)>,
    ) -> (Self, Catalog) {
        let describe = |(name, tensor): (N, T)| {
            let (name, view): (_, TensorView) = (name.as_ref().into(), tensor.into());
            let stored =
                StoredTensor::new(name, StoredType::Ours(view.dtype()), view.shape().into());
            (view, stored)
        };
        let (views, tensors) = tensors.into_iter().map(describe).unzip();
        (Self(views), Catalog { tensors, ..Catalog::default() })
    }
}

impl TensorData for InMemory<'_> {
    fn read(&mut self, tensor: usize, range: Range<usize>) -> Result<&[u8]> {
        Ok(&self.0[tensor].as_bytes()?[range])
    }

    fn view(&self, tensor: usize) -> Option<TensorView<'_>> {
        Some(self.0[tensor].clone())
    }

    fn share(&mut self, _tensors: &[usize]) -> Result<Option<Box<dyn SharedData + '_>>> {
        Ok(Some(Box::new(&*self)))
    }
}

impl SharedData for InMemory<'_> {
    fn has(&self, tensor: usize) -> bool {
        matches!(self.0[tensor].elements(), Elements::Host(_))
    }

    fn read<'a>(&'a self, tensor: usize, range: Range<usize>, _: &'a mut [u8]) -> Result<&'a [u8]> {
        Ok(&self.0[tensor].as_bytes()?[range])
    }
}
