//! Putting in row-major order what is stored in another.

use crate::checkpoint::{SharedData, StoredTensor, TensorData};
use crate::error::{Error, Result};
use crate::memory::Region;
use crate::tensor::{Extents, TensorView};
use std::collections::HashMap;
use std::ops::Range;

/// The strides of a row-major tensor, in elements.
pub(super) fn dense_strides(shape: &[usize]) -> Extents {
    let mut strides = Extents::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
    }
    strides
}

/// Where the element at this row-major position lies.
pub(super) fn offset_of(mut position: usize, shape: &[usize], strides: &[usize]) -> usize {
    let mut offset = 0;
    for (&length, &stride) in shape.iter().zip(strides).rev() {
        offset += position % length * stride;
        position /= length;
    }
    offset
}

/// Fills `to` with the elements of a strided tensor, from row-major position `first` on.
pub(super) fn gather(
    from: &[u8],
    (shape, strides): (&[usize], &[usize]),
    width: usize,
    first: usize,
    to: &mut [u8],
) {
    fn rows<const WIDTH: usize>(
        from: &[u8],
        (shape, strides): (&[usize], &[usize]),
        mut position: usize,
        to: &mut [u8],
    ) {
        let (from, mut rest) = (from.as_chunks::<WIDTH>().0, to.as_chunks_mut::<WIDTH>().0);
        let (length, stride) = (*shape.last().unwrap_or(&1), *strides.last().unwrap_or(&1));
        while !rest.is_empty() {
            let (row, after) = rest.split_at_mut(rest.len().min(length - position % length));
            let start = offset_of(position, shape, strides);
            row.iter_mut().zip(0..).for_each(|(to, step)| *to = from[start + step * stride]);
            (position, rest) = (position + row.len(), after);
        }
    }
    match width {
        1 => rows::<1>(from, (shape, strides), first, to),
        2 => rows::<2>(from, (shape, strides), first, to),
        4 => rows::<4>(from, (shape, strides), first, to),
        _ => rows::<8>(from, (shape, strides), first, to),
    }
}

/// From TensorFlow's `[…, in, out]` to PyTorch's `[out, in, …]`.
pub(crate) fn transposed(axes: &[usize]) -> Extents {
    match axes {
        [window @ .., inputs, outputs] => {
            [*outputs, *inputs].iter().chain(window).copied().collect()
        }
        _ => axes.into(),
    }
}

pub(crate) struct Transposing<'a> {
    source: Box<dyn TensorData + 'a>,
    /// The tensors to transpose, as the source describes them.
    originals: HashMap<usize, StoredTensor>,
    /// One whole tensor, and then a piece of its transpose.
    scratch: &'a mut Region,
    held: Option<usize>,
}

impl<'a> Transposing<'a> {
    /// Transposes the `chosen` tensors, and changes `tensors` to say what reading will give.
    pub(crate) fn wrap(
        source: impl TensorData + 'a,
        tensors: &mut [StoredTensor],
        chosen: &[usize],
        scratch: &'a mut Region,
    ) -> Box<dyn TensorData + 'a> {
        let source = Box::new(source);
        if chosen.is_empty() {
            return source;
        }
        let describe = |&index: &usize| {
            let (original, stored) = (tensors[index].clone(), &mut tensors[index]);
            (stored.shape, stored.checksum, stored.changes) =
                (transposed(&stored.shape), None, None);
            (index, original)
        };
        let originals = chosen.iter().map(describe).collect();
        Box::new(Self { source, originals, scratch, held: None })
    }
}

impl TensorData for Transposing<'_> {
    fn most_elements(&self) -> usize {
        self.source.most_elements()
    }

    fn read(&mut self, tensor: usize, range: Range<usize>) -> Result<&[u8]> {
        let Some(original) = self.originals.get(&tensor) else {
            return self.source.read(tensor, range);
        };
        let (width, length) = (original.width()?, original.byte_length()?);
        self.scratch.grow_to(length + range.len())?;
        let (whole, rest) = self.scratch.bytes_mut().split_at_mut(length);
        if self.held.take() != Some(tensor) {
            original.read_into(tensor, &mut *self.source, whole)?;
        }
        self.held = Some(tensor);
        let shape = &original.shape;
        let (shape, strides) = (transposed(shape), transposed(&dense_strides(shape)));
        let piece = &mut rest[..range.len()];
        gather(whole, (&shape, &strides), width, range.start / width, piece);
        Ok(piece)
    }

    fn read_changes(&mut self, tensor: usize, range: Range<usize>) -> Result<&[u8]> {
        self.source.read_changes(tensor, range)
    }

    fn share_changes(&self) -> Option<Box<dyn SharedData + '_>> {
        self.source.share_changes()
    }

    fn view(&self, tensor: usize) -> Option<TensorView<'_>> {
        self.source.view(tensor).filter(|_| !self.originals.contains_key(&tensor))
    }

    fn share(&mut self, tensors: &[usize]) -> Result<Option<Box<dyn SharedData + '_>>> {
        let Some(source) = self.source.share(tensors)? else { return Ok(None) };
        Ok(Some(Box::new(Untransposed { source, transposed: &self.originals })))
    }

    fn check_unchanged(&self) -> Result<()> {
        self.source.check_unchanged()
    }

    fn diagnose(&mut self, failure: Error) -> Error {
        self.source.diagnose(failure)
    }
}

/// The tensors of a shared source that are read as they are.
struct Untransposed<'a> {
    source: Box<dyn SharedData + 'a>,
    transposed: &'a HashMap<usize, StoredTensor>,
}

impl SharedData for Untransposed<'_> {
    fn has(&self, tensor: usize) -> bool {
        self.source.has(tensor) && !self.transposed.contains_key(&tensor)
    }

    fn read<'a>(
        &'a self,
        tensor: usize,
        range: Range<usize>,
        scratch: &'a mut [u8],
    ) -> Result<&'a [u8]> {
        self.source.read(tensor, range, scratch)
    }
}
