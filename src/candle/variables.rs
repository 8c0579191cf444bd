//! Checkpoints for candle's models.

use super::tensors::nearest;
use super::{failure, to_tensor};
use crate::checkpoint::discover::{self, Query};
use crate::checkpoint::{
    Binding, BoundTensors, Feed, FilesRead, FoundFile, ReadBuffers, Reader, Selection,
    StoredTensor, TensorData, WeightSource,
};
use crate::checkpoint::{
    InMemory, Variable, Variables, convert_integers, unwrapped, with_selection,
};
use crate::error::{Result, ensure};
use crate::graph::Naming;
use crate::runtime::{RestoreReport, Version};
use crate::sync::lock;
use crate::tensor::DType;
use candle_core::{DType as CandleType, Device, Tensor, Var};
use candle_nn::{VarBuilder, VarMap};
use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

/// The variables by name, for [`assign`](super::assign) and [`publish`](super::publish). They are no
/// copies, and change with training.
pub fn weights(vars: &VarMap) -> BTreeMap<String, Tensor> {
    lock(vars.data()).iter().map(|(name, var)| (name.clone(), var.as_tensor().clone())).collect()
}

/// Sets the variables from any checkpoint, with the checks of [`Model::restore_with`](crate::Model::restore_with).
/// All of it is read and checked first, so a refusal sets none. A `VarMap` keeps no count, so the
/// version's sequence number is always 1.
pub fn restore(
    vars: &VarMap,
    checkpoint: impl AsRef<Path>,
    binding: &Binding,
) -> Result<RestoreReport> {
    let mut loader = VarLoader::new(vars)?;
    let query = Query { wanted: Some((&loader.variables, binding)), ..Query::default() };
    let found = discover::find(checkpoint.as_ref(), &query)?;
    loader.read(found, binding)?.0.set()
}

/// A builder over any checkpoint, which is read whole.
///
/// Of the rules it takes `select`, `rename`, `ignore`, `transpose` and `allow_infinite`.
/// A tensor goes by every name
/// that the file records for it, with PyTorch's wrappers or without.
pub fn var_builder(
    checkpoint: impl AsRef<Path>,
    binding: &Binding,
    dtype: CandleType,
    device: &Device,
) -> Result<VarBuilder<'static>> {
    let tensors = with_selection(
        checkpoint.as_ref(),
        binding,
        |Selection { tensors, chosen, source, .. }| {
            let mut by_name = HashMap::new();
            for &index in chosen {
                let stored = &tensors[index];
                // What candle has no type for is missed by name if it is asked for.
                if stored.dtype.as_float().is_some() || stored.dtype.as_integer().is_some() {
                    let tensor = read(stored, index, source)?;
                    check_values(stored, &tensor, binding.allows_infinite(&stored.name))?;
                    let tensor = if tensor.dtype().is_float() {
                        narrowed(stored, tensor, dtype)?
                    } else {
                        tensor
                    };
                    let is_new = by_name.insert(stored.name.clone(), tensor).is_none();
                    ensure!(
                        is_new,
                        Mismatch,
                        "the rules give two tensors the name `{}`",
                        stored.name
                    );
                }
            }
            let mut plain = HashMap::new();
            for (name, tensor) in &by_name {
                let entry = plain.entry(unwrapped(name).into_owned());
                entry.and_modify(|only| *only = None).or_insert(Some(tensor.clone()));
            }
            by_name.extend(plain.into_iter().filter_map(|(name, only)| Some((name, only?))));
            Ok(by_name)
        },
    )?;
    Ok(VarBuilder::from_tensors(tensors, dtype, device))
}

/// The variables that a `VarMap` has now.
pub(super) struct VarLoader {
    vars: Vec<Var>,
    pub(super) variables: Arc<Variables>,
    buffers: ReadBuffers,
    version: Version,
}

/// A checkpoint that only remains to be set.
pub(super) struct Checked {
    values: Vec<(Var, Tensor)>,
    pub(super) report: RestoreReport,
}

impl VarLoader {
    pub(super) fn new(vars: &VarMap) -> Result<Self> {
        let sorted: BTreeMap<_, _> = lock(vars.data()).clone().into_iter().collect();
        ensure!(
            !sorted.is_empty(),
            InvalidArgument,
            "the `VarMap` has no variables; build the model first"
        );
        let describe = |(name, var): (&String, &Var)| Variable {
            name: name.clone(),
            dtype: nearest(var.dtype()).1,
            shape: var.dims().into(),
        };
        let variables =
            Arc::new(Variables::new(sorted.iter().map(describe).collect(), Naming::default()));
        Ok(Self {
            vars: sorted.into_values().collect(),
            variables,
            buffers: ReadBuffers::unowned()?,
            version: Version::default(),
        })
    }

    pub(super) fn read(
        &mut self,
        found: FoundFile<'_>,
        binding: &Binding,
    ) -> Result<(Checked, FilesRead)> {
        let file = Reader::open(found, &mut self.buffers)?;
        let mut source = WeightSource::file(file, &self.variables, binding)?;
        let mut values = Vec::new();
        let read = source.bound.feeds.iter().try_for_each(|feed| {
            let var = &self.vars[feed.variable];
            values.push((var.clone(), value_for(var, &source.bound, feed, &mut *source.data)?));
            Ok(())
        });
        source.conclude(read)?;
        self.version = self.version.next(source.stamp);
        let report = RestoreReport::new(self.version, &self.variables, source.bound);
        Ok((Checked { values, report }, source.files_read))
    }
}

impl Checked {
    pub(super) fn set(self) -> Result<RestoreReport> {
        self.values.iter().try_for_each(|(var, value)| var.set(value)).map_err(failure)?;
        Ok(self.report)
    }
}

fn value_for(
    var: &Var,
    bound: &BoundTensors,
    feed: &Feed,
    source: &mut dyn TensorData,
) -> Result<Tensor> {
    let stored = &bound.tensors[feed.tensor];
    let tensor = read(stored, feed.tensor, source)?;
    check_values(stored, &tensor, feed.allow_infinite)?;
    bound.check_ties(feed, source)?;
    narrowed(stored, tensor, var.dtype())?.to_device(var.device()).map_err(failure)
}

fn check_values(stored: &StoredTensor, tensor: &Tensor, allow_infinite: bool) -> Result<()> {
    let lent = super::lend(tensor)?;
    let (mut copy, catalog) = InMemory::new([(&stored.name, lent.view())]);
    catalog.tensors[0].check_values(0, &mut copy, allow_infinite)
}

/// Floats or integers, on the host. Integers of a type that is not ours become `i64`.
fn read(stored: &StoredTensor, index: usize, source: &mut dyn TensorData) -> Result<Tensor> {
    if stored.usable_dtype().is_ok() {
        return to_tensor(&stored.read_whole(index, source)?.view(), &Device::Cpu);
    }
    let wide = crate::tensor::Tensor::filled(DType::I64, &stored.shape, |to| {
        stored.stream(index, source, usize::MAX, |first, bytes| {
            convert_integers(stored, first, bytes, DType::I64, &mut to[first * size_of::<i64>()..])
                .map(drop)
        })
    });
    to_tensor(&wide?.view(), &Device::Cpu)
}

/// Refuses a value that `dtype` cannot hold. Floats may be rounded.
fn narrowed(stored: &StoredTensor, tensor: Tensor, dtype: CandleType) -> Result<Tensor> {
    const PIECE: usize = 1 << 16;
    if tensor.dtype() == dtype || (tensor.dtype().is_float() && !dtype.is_float()) {
        return Ok(tensor);
    }
    let converted = tensor.to_dtype(dtype).map_err(failure)?;
    let count = tensor.elem_count();
    for first in (0..count).step_by(PIECE) {
        let piece = |tensor: &Tensor| {
            let piece = tensor.flatten_all()?.narrow(0, first, PIECE.min(count - first))?;
            piece.to_dtype(CandleType::F64)?.to_vec1::<f64>()
        };
        let (before, after) =
            (piece(&tensor).map_err(failure)?, piece(&converted).map_err(failure)?);
        for ((before, after), position) in before.into_iter().zip(after).zip(first..) {
            let (name, shown) = (&stored.name, dtype.as_str());
            let overflows =
                || format!("`{name}` is {before} at position {position}, which overflows {shown}");
            ensure!(after.is_finite() || !before.is_finite(), NonFinite, "{}", overflows());
            ensure!(dtype.is_float() || before == after, Mismatch, "{}", overflows());
        }
    }
    Ok(converted)
}
