//! A model that is given as the bytes of its file.

use super::initializers::Initializers;
use super::sizes::FixedSizes;
use super::{check_length, decode, import, proto, tensors};
use crate::error::{Result, error};
use crate::graph::{Graph, InitialValue};
use crate::memory::check_room;
use std::panic::Location;
use std::path::Path;

#[track_caller]
pub(super) fn read(bytes: &[u8], sizes: FixedSizes) -> Result<(Graph, proto::Model)> {
    let line = Location::caller();
    let read = || -> Result<_> {
        check_length(bytes.len() as u64)?;
        check_room(bytes.len())?;
        let model = decode(bytes.to_vec(), 0)?;
        check_is_self_contained(&model)?;
        Ok((import::import(&model, &mut Embedded, Path::new(""), sizes, line)?, model))
    };
    read().map_err(|cause| cause.context("the model's bytes"))
}

/// Bytes have no folder, and the working directory must not stand in for one.
fn check_is_self_contained(model: &proto::Model) -> Result<()> {
    let mut all = model.graph.iter().flat_map(import::all_graphs).flat_map(import::own_tensors);
    all.find(|tensor| tensor.data_location == proto::EXTERNAL).map_or(Ok(()), |tensor| {
        Err(error!(
            Unsupported,
            "`{}` lies in the external data `{}`; load the model by its path, or save it as one file",
            tensor.name,
            tensors::location(tensor)
        ))
    })
}

/// Takes each initializer from the decoded model.
struct Embedded;

impl Initializers for Embedded {
    fn absent_bytes(&self) -> usize {
        0
    }

    fn value(&mut self, _: usize, tensor: &proto::Tensor) -> Result<InitialValue> {
        tensors::decode(tensor, Path::new("")).map(InitialValue::InMemory)
    }
}
