//! Dense row-major tensors, owned and borrowed.

use super::{DType, Element, Extents, bracketed, describe};
use crate::device::Device;
use crate::error::{Result, ensure, error};
use crate::memory::check_room;
use std::fmt;

/// A tensor's borrowed bytes, on the host or on a GPU.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Elements<'a> {
    Host(&'a [u8]),
    /// Only `backend::cuda` makes these, and it vouches for the range.
    Gpu {
        index: u32,
        address: u64,
        length: usize,
    },
}

/// A borrowed, dense, row-major tensor. Making one copies no data and allocates nothing.
///
/// ```
/// use steadygraph::{DType, TensorView};
///
/// let pixels = [0u8; 6];
/// let view = TensorView::new(&pixels, &[2, 3])?;
/// assert_eq!((view.dtype(), view.to_tensor()?.shape()), (DType::U8, &[2, 3][..]));
/// assert!(view.as_slice::<f32>().is_err());
/// # Ok::<(), steadygraph::Error>(())
/// ```
#[derive(Clone)]
pub struct TensorView<'a> {
    dtype: DType,
    shape: Extents,
    elements: Elements<'a>,
}

impl<'a> TensorView<'a> {
    /// Views `data` with the given shape. Fails if the element counts differ.
    #[inline]
    pub fn new<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        let bytes = bytemuck::cast_slice(data);
        check_length(T::DTYPE, shape, bytes.len())?;
        Ok(Self::trusted(T::DTYPE, shape, bytes))
    }

    /// Views little-endian bytes, which must be aligned for `dtype`. This is the way in for types
    /// that Rust lacks, such as [`DType::BF16`].
    pub fn from_bytes(dtype: DType, bytes: &'a [u8], shape: &[usize]) -> Result<Self> {
        check_length(dtype, shape, bytes.len())?;
        ensure!(
            bytes.is_empty() || bytes.as_ptr().addr().is_multiple_of(dtype.size()),
            InvalidArgument,
            "the bytes are not aligned for {dtype}; `Tensor::from_bytes` makes an aligned copy"
        );
        ensure!(
            dtype != DType::Bool || bytes.iter().all(|&byte| byte <= 1),
            InvalidArgument,
            "a bool tensor holds a byte that is neither 0 nor 1"
        );
        let bytes = if bytes.is_empty() { bytemuck::cast_slice::<u64, u8>(&[]) } else { bytes };
        Ok(Self::trusted(dtype, shape, bytes))
    }

    /// Makes a view with no checks, of bytes that are known to be aligned and to match the shape.
    #[inline]
    pub(crate) fn trusted(dtype: DType, shape: &[usize], bytes: &'a [u8]) -> Self {
        Self::of(dtype, shape, Elements::Host(bytes))
    }

    /// As [`trusted`](Self::trusted), on any device.
    #[inline]
    pub(crate) fn of(dtype: DType, shape: &[usize], elements: Elements<'a>) -> Self {
        // Most tensors have so few axes that calling `memcpy` for them would show in a small run.
        let shape = match *shape {
            [rows, columns] => Extents::from_buf_and_len([rows, columns, 0, 0, 0, 0, 0, 0], 2),
            _ => Extents::from_slice(shape),
        };
        Self { dtype, shape, elements }
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Where the bytes live.
    #[inline]
    pub fn device(&self) -> Device {
        match self.elements {
            Elements::Host(_) => Device::Cpu,
            Elements::Gpu { index, .. } => Device::Cuda(index),
        }
    }

    /// The elements. Fails if they are not of type `T`, or are on a GPU.
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T]> {
        ensure!(
            self.dtype == T::DTYPE,
            InvalidArgument,
            "the tensor is {self:?}, so it cannot be read as {}",
            T::DTYPE
        );
        bytemuck::checked::try_cast_slice(self.as_bytes()?)
            .map_err(|cause| error!(InvalidArgument, "the tensor {self:?} is unreadable: {cause}"))
    }

    /// The elements as little-endian bytes. Fails if they are on a GPU.
    #[inline]
    pub fn as_bytes(&self) -> Result<&'a [u8]> {
        match self.elements {
            Elements::Host(bytes) => Ok(bytes),
            Elements::Gpu { .. } => Err(error!(
                InvalidArgument,
                "the tensor is {self:?}; `to_tensor` copies it to the host"
            )),
        }
    }

    #[inline]
    pub(crate) fn elements(&self) -> Elements<'a> {
        self.elements
    }

    /// Fails unless a model on `device` can take it. `subject` says what it is.
    pub(crate) fn check_reachable(&self, device: Device, subject: impl fmt::Display) -> Result<()> {
        ensure!(
            [Device::Cpu, device].contains(&self.device()),
            InvalidInput,
            "{subject} is {self:?} and the model is on {device}; `to_tensor` copies it to the host"
        );
        Ok(())
    }
}

impl fmt::Debug for TensorView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&describe(self.dtype, &self.shape))?;
        match self.device() {
            Device::Cpu => Ok(()),
            device => write!(f, " on {device}"),
        }
    }
}

impl<'a> From<&'a Tensor> for TensorView<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

/// An owned, dense, row-major tensor on the host. Two are equal when they agree bit for bit.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Tensor {
    dtype: DType,
    shape: Extents,
    /// The bytes are held as words, so that they are aligned for every type.
    words: Vec<u64>,
}

impl Tensor {
    /// The same values as `f32`, if they are floats of another width.
    pub(crate) fn widened(self) -> Result<Self> {
        if self.dtype() == self.dtype().computed_as() {
            return Ok(self);
        }
        Self::filled(DType::F32, self.shape(), |to| {
            super::floats::convert(self.dtype(), self.bytes(), DType::F32, to);
            Ok(())
        })
    }

    /// Copies `data` into a tensor of the given shape. Fails if the element counts differ.
    pub fn new<T: Element>(data: &[T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, bytemuck::cast_slice(data), shape)
    }

    /// Copies little-endian bytes. As a bool, any byte other than 0 is true.
    pub fn from_bytes(dtype: DType, bytes: &[u8], shape: &[usize]) -> Result<Self> {
        check_length(dtype, shape, bytes.len())?;
        Self::filled(dtype, shape, |target| {
            target.copy_from_slice(bytes);
            Ok(())
        })
    }

    /// Makes a tensor whose bytes are written by `fill`, which finds them zeroed.
    pub(crate) fn filled(
        dtype: DType,
        shape: &[usize],
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let too_large = || error!(OutOfMemory, "no memory for {}", describe(dtype, shape));
        let length = byte_length(dtype, shape).ok_or_else(too_large)?;
        check_room(length).map_err(|cause| cause.context(too_large()))?;
        let mut words = Vec::new();
        words.try_reserve_exact(length.div_ceil(8)).map_err(|_| too_large())?;
        words.resize(length.div_ceil(8), 0);
        let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..length];
        fill(bytes)?;
        if dtype == DType::Bool {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Ok(Self { dtype, shape: shape.into(), words })
    }

    /// Borrows the tensor.
    pub fn view(&self) -> TensorView<'_> {
        TensorView::trusted(self.dtype, &self.shape, self.bytes())
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements. Fails if they are not of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.view().as_slice()
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len() * self.dtype.size()]
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}

#[inline]
pub(crate) fn byte_length(dtype: DType, shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(dtype.size(), |length, &extent| length.checked_mul(extent))
}

#[inline]
fn check_length(dtype: DType, shape: &[usize], bytes: usize) -> Result<()> {
    ensure!(
        byte_length(dtype, shape) == Some(bytes),
        InvalidArgument,
        "{} {dtype} elements ({bytes} bytes) do not fill the shape {}",
        bytes / dtype.size(),
        bracketed(shape)
    );
    Ok(())
}
