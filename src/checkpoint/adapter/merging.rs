//! Adds low-rank updates to a checkpoint's matrices while they are read. The sums are `f32`.

use crate::checkpoint::{SharedData, TensorData};
use crate::error::{Error, Result};
use crate::tensor::{DType, Tensor, floats};
use std::collections::HashMap;
use std::ops::Range;

/// The elements that are read from the base at a time.
const CHUNK: usize = 8192;

/// `scale * b a`, where `b` is `[rows, rank]` and `a` is `[rank, columns]`.
pub(super) struct LowRank {
    a: Vec<f32>,
    scaled_b: Vec<f32>,
    rank: usize,
}

/// For a tensor's index, its type in the base and its update.
type Updates = HashMap<usize, (DType, LowRank)>;

impl LowRank {
    pub(super) fn new(a: Tensor, b: Tensor, scale: f32) -> Result<Self> {
        let scaled_b = b.as_slice::<f32>()?.iter().map(|x| x * scale).collect();
        Ok(Self { a: a.as_slice()?.to_vec(), scaled_b, rank: a.shape()[0] })
    }

    /// Writes the merged elements from `first` on, given at most a chunk of the base's.
    fn merge(&self, (dtype, base): (DType, &[u8]), first: usize, to: &mut [u8]) {
        let (columns, count) = (self.a.len() / self.rank, base.len() / dtype.size());
        let (mut merged, mut update) = ([0f32; CHUNK], [0f32; CHUNK]);
        floats::convert(dtype, base, DType::F32, bytemuck::cast_slice_mut(&mut merged));
        let mut done = 0;
        while done < count {
            let (row, column) = ((first + done) / columns, (first + done) % columns);
            let sums = &mut update[done..count.min(done + columns - column)];
            for (factor, a) in self.scaled_b[row * self.rank..].iter().zip(self.a.chunks(columns)) {
                sums.iter_mut().zip(&a[column..]).for_each(|(sum, x)| *sum += factor * x);
            }
            done += sums.len();
        }
        // The update is summed apart from the weight, beside which its terms would be rounded away.
        merged.iter_mut().zip(&update[..count]).for_each(|(weight, change)| *weight += change);
        to.copy_from_slice(bytemuck::cast_slice(&merged[..count]));
    }
}

/// Cuts a range of bytes of a merged tensor into chunks: each one's first element, its bytes in the
/// base, and its place in `to`.
fn chunks(
    range: Range<usize>,
    dtype: DType,
    to: &mut [u8],
) -> impl Iterator<Item = (usize, Range<usize>, &mut [u8])> {
    let firsts = (range.start / size_of::<f32>()..).step_by(CHUNK);
    firsts.zip(to[..range.len()].chunks_mut(CHUNK * size_of::<f32>())).map(move |(first, to)| {
        (first, first * dtype.size()..(first + to.len() / size_of::<f32>()) * dtype.size(), to)
    })
}

pub(super) struct Merging<'a> {
    base: Box<dyn TensorData + 'a>,
    updates: Updates,
    merged: Vec<u8>,
}

impl<'a> Merging<'a> {
    pub(super) fn new(base: Box<dyn TensorData + 'a>, updates: Updates) -> Self {
        Self { base, updates, merged: Vec::new() }
    }
}

impl TensorData for Merging<'_> {
    fn most_elements(&self) -> usize {
        self.base.most_elements()
    }

    fn read(&mut self, tensor: usize, range: Range<usize>) -> Result<&[u8]> {
        let Some((dtype, update)) = self.updates.get(&tensor) else {
            return self.base.read(tensor, range);
        };
        self.merged.resize(range.len(), 0);
        for (first, bytes, to) in chunks(range, *dtype, &mut self.merged) {
            update.merge((*dtype, self.base.read(tensor, bytes)?), first, to);
        }
        Ok(&self.merged)
    }

    fn share(&mut self, tensors: &[usize]) -> Result<Option<Box<dyn SharedData + '_>>> {
        let Some(base) = self.base.share(tensors)? else { return Ok(None) };
        Ok(Some(Box::new(SharedMerging { base, updates: &self.updates })))
    }

    fn check_unchanged(&self) -> Result<()> {
        self.base.check_unchanged()
    }

    fn diagnose(&mut self, failure: Error) -> Error {
        self.base.diagnose(failure)
    }
}

struct SharedMerging<'a> {
    base: Box<dyn SharedData + 'a>,
    updates: &'a Updates,
}

impl SharedData for SharedMerging<'_> {
    fn has(&self, tensor: usize) -> bool {
        self.base.has(tensor)
    }

    fn read<'a>(
        &'a self,
        tensor: usize,
        range: Range<usize>,
        scratch: &'a mut [u8],
    ) -> Result<&'a [u8]> {
        let Some((dtype, update)) = self.updates.get(&tensor) else {
            return self.base.read(tensor, range, scratch);
        };
        let mut stored = [0; CHUNK * size_of::<f64>()];
        for (first, bytes, to) in chunks(range.clone(), *dtype, scratch) {
            update.merge((*dtype, self.base.read(tensor, bytes, &mut stored)?), first, to);
        }
        Ok(&scratch[..range.len()])
    }
}
