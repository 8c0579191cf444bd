//! Reading a DLPack capsule. It is not consumed, so its own destructor frees the tensor.
#![allow(unsafe_code)]

use crate::failure::{Outcome, refusal};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use smallvec::SmallVec;
use std::slice;
use steadygraph::{DType, ErrorKind, TensorView};

/// `DLTensor`, with which a `DLManagedTensor` begins.
#[repr(C)]
struct Header {
    data: *const u8,
    device_type: i32,
    device_index: u32,
    rank: u32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const usize,
    /// In elements. Null if it is row-major.
    strides: *const isize,
    byte_offset: usize,
}

const CPU: i32 = 1;
const CUDA: i32 = 2;
const PINNED: i32 = 3;

/// # Safety
/// The view is not used after the capsule is dropped.
pub unsafe fn view<'a>(capsule: &Bound<'_, PyCapsule>, name: &str) -> Outcome<TensorView<'a>> {
    let unfit = |why: &str| refusal(ErrorKind::InvalidInput, format_args!("`{name}` {why}"));
    // SAFETY: by the protocol, a capsule of this name points at a tensor.
    let header = unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Header>().as_ref() };
    let dtype = match (header.code, header.bits, header.lanes) {
        (0, 32, 1) => DType::I32,
        (0, 64, 1) => DType::I64,
        (1, 8, 1) => DType::U8,
        (2, 16, 1) => DType::F16,
        (2, 32, 1) => DType::F32,
        (2, 64, 1) => DType::F64,
        (4, 16, 1) => DType::BF16,
        (6, 8, 1) => DType::Bool,
        _ => return Err(unfit("has a type that is not supported; convert it first")),
    };
    let (mut shape, mut count) = (SmallVec::<[usize; 8]>::new(), 1usize);
    let mut is_dense = true;
    for axis in (0..header.rank as usize).rev() {
        // SAFETY: the shape has one number for each axis, and so have the strides if there are any.
        let (length, stride) = unsafe {
            (
                *header.shape.add(axis),
                (!header.strides.is_null()).then(|| *header.strides.add(axis)),
            )
        };
        is_dense &= length == 1 || stride.is_none_or(|stride| stride == count.cast_signed());
        count = count.saturating_mul(length);
        shape.insert(0, length);
    }
    let start = header.data.wrapping_add(header.byte_offset);
    match header.device_type {
        _ if count == 0 => Ok(TensorView::from_bytes(dtype, &[], &shape)?),
        _ if !is_dense => Err(unfit("is not contiguous; on a GPU it has to be")),
        _ if header.data.is_null() => Err(unfit("has no data")),
        CPU | PINNED => {
            // SAFETY: the capsule keeps that many dense elements alive.
            let bytes =
                unsafe { slice::from_raw_parts(start, count * usize::from(header.bits / 8)) };
            Ok(TensorView::from_bytes(dtype, bytes, &shape)?)
        }
        // SAFETY: as above, and `_arrays.adapt` has waited for the work that writes them.
        CUDA => Ok(unsafe {
            TensorView::on_cuda(header.device_index, start.addr() as u64, dtype, &shape)
        }?),
        _ => Err(unfit("is neither on the CPU nor on an NVIDIA GPU")),
    }
}
