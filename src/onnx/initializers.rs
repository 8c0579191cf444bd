//! Where the values of a file's initializers come from.

use super::{proto, tensors};
use crate::error::{Result, ensure};
use crate::graph::{InitialValue, WeightsFile};
use crate::tensor::{Tensor, bracketed};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

/// Some exports have a file for each tensor. Those beyond this many are read at once, and closed.
const MAX_OPEN_FILES: usize = 64;

/// Gives the value of each of the main graph's initializers.
pub(super) trait Initializers {
    /// The bytes of the file that its decoded model lacks.
    fn absent_bytes(&self) -> usize;

    fn value(&mut self, position: usize, tensor: &proto::Tensor) -> Result<InitialValue>;

    /// Reads a value that may be asked for again.
    fn copy(&mut self, position: usize, tensor: &proto::Tensor) -> Result<Tensor> {
        self.value(position, tensor)?.into_tensor()
    }
}

/// Leaves large initializers where they lie, in the model's file or beside it.
pub(super) struct InFiles<'a> {
    path: &'a Path,
    own: Arc<WeightsFile>,
    skipped: BTreeMap<usize, Range<u64>>,
    external: HashMap<String, Arc<WeightsFile>>,
}

impl<'a> InFiles<'a> {
    pub(super) fn new(
        path: &'a Path,
        own: Arc<WeightsFile>,
        skipped: BTreeMap<usize, Range<u64>>,
    ) -> Self {
        Self { path, own, skipped, external: HashMap::new() }
    }

    fn external(&mut self, tensor: &proto::Tensor) -> Result<InitialValue> {
        let location = tensors::location(tensor);
        let value = tensors::external(tensor, self.path, self.external.get(location))?;
        match &value {
            _ if self.external.contains_key(location) => {}
            InitialValue::InFile { file, .. } if self.external.len() < MAX_OPEN_FILES => {
                self.external.insert(location.into(), Arc::clone(file));
            }
            _ => return value.into_tensor().map(InitialValue::InMemory),
        }
        Ok(value)
    }

    /// The tensor's data, if the decoded model lacks it.
    pub(super) fn absent(
        &mut self,
        position: usize,
        tensor: &proto::Tensor,
    ) -> Result<Option<Tensor>> {
        let is_absent = self.skipped.contains_key(&position);
        is_absent.then(|| self.value(position, tensor)?.into_tensor()).transpose()
    }
}

impl Initializers for InFiles<'_> {
    fn absent_bytes(&self) -> usize {
        self.skipped.values().map(|range| (range.end - range.start) as usize).sum()
    }

    fn value(&mut self, position: usize, tensor: &proto::Tensor) -> Result<InitialValue> {
        if tensor.data_location == proto::EXTERNAL {
            return self.external(tensor);
        }
        let Some(range) = self.skipped.get(&position) else {
            return tensors::decode(tensor, self.path).map(InitialValue::InMemory);
        };
        let ((dtype, shape), bytes) = (tensors::type_of(tensor)?, range.end - range.start);
        ensure!(
            tensors::byte_count(tensor, dtype) == bytes,
            InvalidGraph,
            "its {bytes} bytes of {dtype} do not fill the shape {}",
            bracketed(&shape)
        );
        Ok(InitialValue::InFile { file: Arc::clone(&self.own), offset: range.start, dtype, shape })
    }
}
