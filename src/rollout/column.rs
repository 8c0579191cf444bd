//! One field of a batch, whose type and shape are known only at run time.

use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Element, Extents, TensorView, describe};
use std::fmt;
use std::ops::Range;

/// A named array with a row for each transition of a [`Batch`](super::Batch).
#[derive(Clone)]
pub struct Column {
    name: String,
    dtype: DType,
    row_shape: Extents,
    row_bytes: usize,
    rows: usize,
    /// The bytes are held as words, so that they are aligned for every type.
    words: Vec<u64>,
}

impl Column {
    pub(super) fn new(name: &str, (dtype, shape): (DType, Vec<usize>)) -> Self {
        let row_bytes = shape.iter().fold(dtype.size(), |bytes, &n| bytes.saturating_mul(n));
        let (name, row_shape) = (name.into(), shape.into());
        Self { name, dtype, row_shape, row_bytes, rows: 0, words: Vec::new() }
    }

    pub(super) fn empty_like(&self) -> Self {
        Self::new(&self.name, (self.dtype, self.row_shape.to_vec()))
    }

    /// The column's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// All the rows as an input: `[rows, ..]`.
    #[inline]
    pub fn view(&self) -> TensorView<'_> {
        self.view_of(0..self.rows)
    }

    /// The elements, row after row. Fails if they are not of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.view().as_slice()
    }

    /// As [`as_slice`](Self::as_slice), to change them.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.rows_mut(0..self.rows)
    }

    /// Appends whole rows.
    pub fn extend<T: Element>(&mut self, elements: &[T]) -> Result<()> {
        let (first, added) = (self.rows, size_of_val(elements) / self.row_bytes.max(1));
        ensure!(
            T::DTYPE == self.dtype && added * self.row_bytes == size_of_val(elements),
            InvalidArgument,
            "{} element(s) of {} are not whole rows of {self:?}",
            elements.len(),
            T::DTYPE
        );
        self.resize(first + added);
        self.bytes_mut(first..first + added).copy_from_slice(bytemuck::cast_slice(elements));
        Ok(())
    }

    /// Replaces the contents with a tensor whose last axes are a row's.
    #[doc(hidden)]
    pub fn fill(&mut self, tensor: &TensorView<'_>) -> Result<()> {
        let bytes = tensor.as_bytes()?;
        let fits = tensor.dtype() == self.dtype && bytes.len().is_multiple_of(self.row_bytes);
        ensure!(fits, InvalidInput, "{tensor:?} is not whole rows of {self:?}");
        self.set_bytes(bytes);
        Ok(())
    }

    /// One row's memory, for the Python binding to write an observation into.
    #[doc(hidden)]
    pub fn row_bytes_mut(&mut self, row: usize) -> (DType, &mut [u8]) {
        (self.dtype, self.bytes_mut(row..row + 1))
    }

    pub(super) fn dtype(&self) -> DType {
        self.dtype
    }

    pub(super) fn row_shape(&self) -> &[usize] {
        &self.row_shape
    }

    pub(super) fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    /// A single number may have an axis or none.
    pub(super) fn has_rows_like(&self, dtype: DType, shape: &[usize]) -> bool {
        let is_single = || self.row_shape.iter().chain(shape).all(|&length| length == 1);
        self.dtype == dtype && (self.row_shape[..] == *shape || is_single())
    }

    /// Takes a shape that [is like](Self::has_rows_like) its own, and keeps its own otherwise.
    pub(super) fn adopt_shape(&mut self, shape: Extents) {
        if self.has_rows_like(self.dtype, &shape) {
            self.row_shape = shape;
        }
    }

    #[inline]
    pub(super) fn view_of(&self, rows: Range<usize>) -> TensorView<'_> {
        // Building a shape takes a tenth of a small policy's step, so the usual one is spelled out.
        if let [length] = self.row_shape[..] {
            return TensorView::trusted(self.dtype, &[rows.len(), length], self.bytes(rows));
        }
        let shape: Extents =
            [rows.len()].into_iter().chain(self.row_shape.iter().copied()).collect();
        TensorView::trusted(self.dtype, &shape, self.bytes(rows))
    }

    #[inline]
    pub(super) fn bytes(&self, rows: Range<usize>) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[rows.start * self.row_bytes..rows.end * self.row_bytes]
    }

    #[inline]
    pub(super) fn bytes_mut(&mut self, rows: Range<usize>) -> &mut [u8] {
        let bytes = rows.start * self.row_bytes..rows.end * self.row_bytes;
        &mut bytemuck::cast_slice_mut(&mut self.words)[bytes]
    }

    #[inline]
    pub(super) fn rows_mut<T: Element>(&mut self, rows: Range<usize>) -> Result<&mut [T]> {
        ensure!(T::DTYPE == self.dtype, InvalidArgument, "{self:?} cannot be read as {}", T::DTYPE);
        bytemuck::checked::try_cast_slice_mut(self.bytes_mut(rows))
            .map_err(|cause| error!(InvalidArgument, "a column is unreadable: {cause}"))
    }

    pub(super) fn set_bytes(&mut self, bytes: &[u8]) {
        self.resize(bytes.len() / self.row_bytes.max(1));
        let own = self.bytes_mut(0..self.rows);
        own.copy_from_slice(&bytes[..own.len()]);
    }

    #[inline]
    pub(super) fn resize(&mut self, rows: usize) {
        self.words.resize((rows * self.row_bytes).div_ceil(8), 0);
        self.rows = rows;
    }

    /// Overwrites the rows from `to` on.
    #[inline]
    pub(super) fn copy(&mut self, to: usize, from: &Self, rows: Range<usize>) {
        self.bytes_mut(to..to + rows.len()).copy_from_slice(from.bytes(rows));
    }

    /// Moves the last row into the place of this one.
    pub(super) fn swap_remove(&mut self, row: usize) {
        let (last, width) = (self.rows - 1, self.row_bytes);
        self.bytes_mut(0..self.rows).copy_within(last * width.., row * width);
        self.resize(last);
    }

    /// Replaces the contents with these rows of `from`.
    pub(super) fn gather(&mut self, from: &Self, rows: &[usize]) {
        fn gather<const WIDTH: usize>(to: &mut [u8], from: &[u8], rows: &[usize]) {
            let (to, from) = (to.as_chunks_mut::<WIDTH>().0, from.as_chunks::<WIDTH>().0);
            to.iter_mut().zip(rows).for_each(|(to, &row)| *to = from[row]);
        }
        self.resize(rows.len());
        let (width, all) = (self.row_bytes, from.bytes(0..from.rows));
        let to = self.bytes_mut(0..rows.len());
        // A copy of a known length is an instruction or two, and any other is a call.
        match width {
            0 => {}
            4 => gather::<4>(to, all, rows),
            8 => gather::<8>(to, all, rows),
            16 => gather::<16>(to, all, rows),
            _ => (to.chunks_exact_mut(width).zip(rows))
                .for_each(|(to, &row)| to.copy_from_slice(&all[row * width..][..width])),
        }
    }
}

impl fmt::Debug for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "`{}`, {} row(s) of {}",
            self.name,
            self.rows,
            describe(self.dtype, &self.row_shape)
        )
    }
}
