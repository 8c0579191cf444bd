//! A graph's initial weights as a source, which streams those that are still in the model's file.

use crate::checkpoint::{Catalog, SharedData, StoredTensor, StoredType, TensorData, WeightSource};
use crate::error::Result;
use crate::graph::{InitialValue, TensorInfo};
use std::ops::Range;

struct InitialData<'a> {
    values: Vec<&'a InitialValue>,
    window: Vec<u8>,
}

/// Each value comes with the index of its variable.
pub(super) fn initial_source<'a>(
    variables: &[TensorInfo],
    values: impl Iterator<Item = (usize, &'a InitialValue)>,
) -> WeightSource<'a> {
    let (indices, values): (Vec<_>, Vec<_>) = values.unzip();
    let describe = |(&index, value): (&usize, &&InitialValue)| {
        let name = variables[index].name().into();
        StoredTensor::new(name, StoredType::Ours(value.dtype()), value.shape().into())
    };
    let tensors = indices.iter().zip(&values).map(describe).collect();
    let data = InitialData { values, window: Vec::new() };
    let mut source = WeightSource::in_order((data, Catalog { tensors, ..Catalog::default() }));
    source.bound.feeds.iter_mut().zip(indices).for_each(|(feed, index)| feed.variable = index);
    source
}

fn read<'a>(value: &'a InitialValue, range: Range<usize>, to: &'a mut [u8]) -> Result<&'a [u8]> {
    match value {
        InitialValue::InMemory(tensor) => Ok(&tensor.bytes()[range]),
        InitialValue::InFile { file, offset, .. } => {
            let to = &mut to[..range.len()];
            file.read_at(to, offset + range.start as u64).map(|()| &*to)
        }
        InitialValue::Absent(_) => Err(InitialValue::absent()),
    }
}

impl TensorData for InitialData<'_> {
    fn read(&mut self, tensor: usize, range: Range<usize>) -> Result<&[u8]> {
        self.window.resize(range.len(), 0);
        read(self.values[tensor], range, &mut self.window)
    }

    fn share(&mut self, _tensors: &[usize]) -> Result<Option<Box<dyn SharedData + '_>>> {
        Ok(Some(Box::new(&*self)))
    }

    fn check_unchanged(&self) -> Result<()> {
        self.values.iter().try_for_each(|value| value.check_unchanged())
    }
}

impl SharedData for InitialData<'_> {
    fn has(&self, _tensor: usize) -> bool {
        true
    }

    fn read<'a>(
        &'a self,
        tensor: usize,
        range: Range<usize>,
        scratch: &'a mut [u8],
    ) -> Result<&'a [u8]> {
        read(self.values[tensor], range, scratch)
    }
}
