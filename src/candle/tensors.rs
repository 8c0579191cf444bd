//! candle's tensors as ours, and ours as candle's.

use super::failure;
use crate::checkpoint::{Binding, Publisher};
use crate::error::{Result, error};
use crate::runtime::{Model, RestoreReport, Session, Version};
use crate::tensor::{DType, TensorView};
use bytemuck::cast_slice;
use candle_core::{CpuStorage, DType as CandleType, Device, Storage, StorageRef, Tensor};
use std::fmt;
use std::ops::Range;
use std::path::PathBuf;

const TYPES: [(CandleType, DType); 7] = [
    (CandleType::U8, DType::U8),
    (CandleType::I32, DType::I32),
    (CandleType::I64, DType::I64),
    (CandleType::F16, DType::F16),
    (CandleType::BF16, DType::BF16),
    (CandleType::F32, DType::F32),
    (CandleType::F64, DType::F64),
];

/// A candle tensor that can be [viewed](Self::view). While it lives, setting a `Var` of the same
/// storage waits.
pub struct Lent<'a> {
    dtype: DType,
    shape: &'a [usize],
    data: LentData<'a>,
}

enum LentData<'a> {
    InPlace(StorageRef<'a>, Range<usize>),
    Copied(crate::tensor::Tensor),
}

/// Borrows a tensor, with no copy if it is contiguous and on the CPU. `u32` and `i16` become `i64`.
pub fn lend(tensor: &Tensor) -> Result<Lent<'_>> {
    let (theirs, dtype) = nearest(tensor.dtype());
    let (storage, layout) = tensor.storage_and_layout();
    let data = match layout.contiguous_offsets() {
        Some((start, end)) if tensor.device().is_cpu() && theirs == tensor.dtype() => {
            LentData::InPlace(storage, start * dtype.size()..end * dtype.size())
        }
        _ => {
            drop(storage);
            let on_host = tensor.detach().to_device(&Device::Cpu);
            let dense = on_host.and_then(|tensor| tensor.to_dtype(theirs)?.force_contiguous());
            LentData::Copied(lend(&dense.map_err(failure)?)?.view().to_tensor()?)
        }
    };
    Ok(Lent { dtype, shape: tensor.dims(), data })
}

/// The type of ours that holds every value of one of candle's, as each of the two names it.
pub(super) fn nearest(dtype: CandleType) -> (CandleType, DType) {
    let wider =
        if dtype.is_int() { (CandleType::I64, DType::I64) } else { (CandleType::F32, DType::F32) };
    TYPES.into_iter().find(|pair| pair.0 == dtype).unwrap_or(wider)
}

impl Lent<'_> {
    /// The tensor as an input or a weight.
    pub fn view(&self) -> TensorView<'_> {
        let (storage, range) = match &self.data {
            LentData::InPlace(storage, range) => (&**storage, range.clone()),
            LentData::Copied(tensor) => return tensor.view(),
        };
        let bytes: &[u8] = match storage {
            Storage::Cpu(CpuStorage::U8(data)) => data,
            Storage::Cpu(CpuStorage::I32(data)) => cast_slice(data),
            Storage::Cpu(CpuStorage::I64(data)) => cast_slice(data),
            Storage::Cpu(CpuStorage::F16(data)) => cast_slice(data),
            Storage::Cpu(CpuStorage::BF16(data)) => cast_slice(data),
            Storage::Cpu(CpuStorage::F32(data)) => cast_slice(data),
            Storage::Cpu(CpuStorage::F64(data)) => cast_slice(data),
            _ => unreachable!("`lend` copies all others"),
        };
        // An empty view may start beyond its storage.
        TensorView::trusted(
            self.dtype,
            self.shape,
            if range.is_empty() { &bytes[..0] } else { &bytes[range] },
        )
    }
}

impl fmt::Debug for Lent<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}

/// A copy on one of candle's devices. Bools become `u8`.
pub fn to_tensor(view: &TensorView<'_>, device: &Device) -> Result<Tensor> {
    let Ok(bytes) = view.as_bytes() else { return to_tensor(&view.to_tensor()?.view(), device) };
    let dtype =
        TYPES.iter().find(|pair| pair.1 == view.dtype()).map_or(CandleType::U8, |pair| pair.0);
    Tensor::from_raw_buffer(bytes, dtype, view.shape(), device).map_err(failure)
}

/// [`Session::run`] on candle's tensors. The outputs are on the device of the first input.
///
/// candle has no bools, so an input that is one takes `u8`.
pub fn run(session: &mut Session, inputs: &[&Tensor]) -> Result<(Vec<Tensor>, Version)> {
    let lent = inputs.iter().map(|input| lend(input)).collect::<Result<Vec<_>>>()?;
    let mut views: Vec<_> = lent.iter().map(Lent::view).collect();
    for (view, wanted) in views.iter_mut().zip(session.entry().inputs()) {
        if (view.dtype(), wanted.dtype()) == (DType::U8, DType::Bool) {
            let flags = TensorView::from_bytes(DType::Bool, view.as_bytes()?, view.shape());
            *view = flags.map_err(|cause| error!(InvalidInput, "`{}`: {cause}", wanted.name()))?;
        }
    }
    let outputs = session.run(&views)?;
    let device = inputs.first().map_or(&Device::Cpu, |input| input.device());
    let tensors = outputs.iter().map(|(_, output)| to_tensor(&output, device));
    Ok((tensors.collect::<Result<_>>()?, outputs.version()))
}

/// [`Model::assign_with`] from candle's tensors, such as the [`weights`](super::weights) of a `VarMap`.
pub fn assign<'a, N: AsRef<str>>(
    model: &Model,
    tensors: impl IntoIterator<Item = (N, &'a Tensor)>,
    binding: &Binding,
) -> Result<RestoreReport> {
    model.assign_with(lend_all(tensors)?.iter().map(|(name, lent)| (name, lent.view())), binding)
}

/// [`Publisher::publish`] of candle's tensors, such as the [`weights`](super::weights) of a `VarMap`.
pub fn publish<'a, N: AsRef<str>>(
    publisher: &mut Publisher,
    tensors: impl IntoIterator<Item = (N, &'a Tensor)>,
    step: u64,
) -> Result<PathBuf> {
    publisher.publish(lend_all(tensors)?.iter().map(|(name, lent)| (name, lent.view())), step)
}

fn lend_all<'a, N>(
    tensors: impl IntoIterator<Item = (N, &'a Tensor)>,
) -> Result<Vec<(N, Lent<'a>)>> {
    tensors.into_iter().map(|(name, tensor)| Ok((name, lend(tensor)?))).collect()
}
