//! DLPack capsules: reading another library's, and making ours.
#![allow(unsafe_code)]

use crate::failure::{Outcome, refusal};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use smallvec::SmallVec;
use std::ffi::CStr;
use std::{ptr, slice};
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

/// A `DLManagedTensor` of ours, followed by what it points to.
#[repr(C)]
struct Exported {
    header: Header,
    manager_context: *const (),
    deleter: unsafe extern "C" fn(*mut Exported),
    shape: Vec<usize>,
    _owner: Box<dyn Send>,
}

/// A consumer renames the capsule, and from then on is the one to call the deleter.
const UNCONSUMED: &CStr = c"dltensor";

const CPU: i32 = 1;
pub const CUDA: i32 = 2;
const PAGE_LOCKED: i32 = 3;

/// Each type with DLPack's code for its kind, and its bits.
const TYPES: [(DType, u8, u8); 8] = [
    (DType::I32, 0, 32),
    (DType::I64, 0, 64),
    (DType::U8, 1, 8),
    (DType::F16, 2, 16),
    (DType::F32, 2, 32),
    (DType::F64, 2, 64),
    (DType::BF16, 4, 16),
    (DType::Bool, 6, 8),
];

/// A capsule of a tensor on a GPU. `owner` keeps the tensor's memory until the consumer is done.
pub fn capsule<'py>(
    py: Python<'py>,
    view: &TensorView<'_>,
    gpu: u32,
    owner: Box<dyn Send>,
) -> PyResult<Bound<'py, PyCapsule>> {
    unsafe extern "C" fn delete(exported: *mut Exported) {
        // SAFETY: the pointer is from the box below, and the protocol has it deleted once.
        drop(unsafe { Box::from_raw(exported) });
    }
    unsafe extern "C" fn delete_unconsumed(capsule: *mut ffi::PyObject) {
        // SAFETY: Python passes the capsule, which owns the tensor for as long as it has this name.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, UNCONSUMED.as_ptr()) != 0 {
                delete(ffi::PyCapsule_GetPointer(capsule, UNCONSUMED.as_ptr()).cast());
            }
        }
    }
    let (shape, dtype) = (view.shape().to_vec(), view.dtype());
    let (Some(address), Some(&(_, code, bits))) =
        (view.cuda_address(), TYPES.iter().find(|known| known.0 == dtype))
    else {
        return Err(refusal(ErrorKind::Unsupported, format_args!("cannot export {view:?}")).into());
    };
    let header = Header {
        data: ptr::without_provenance(if shape.contains(&0) { 0 } else { address as usize }),
        device_type: CUDA,
        device_index: gpu,
        rank: shape.len() as u32,
        code,
        bits,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: ptr::null(),
        byte_offset: 0,
    };
    let exported =
        Exported { header, manager_context: ptr::null(), deleter: delete, shape, _owner: owner };
    let exported = Box::into_raw(Box::new(exported));
    // SAFETY: the name is static, and the capsule takes over the box unless making it fails.
    unsafe {
        let made =
            ffi::PyCapsule_New(exported.cast(), UNCONSUMED.as_ptr(), Some(delete_unconsumed));
        let made = Bound::from_owned_ptr_or_err(py, made).inspect_err(|_| delete(exported))?;
        Ok(made.cast_into_unchecked())
    }
}

/// Reads a capsule without consuming it, so that its own destructor frees the tensor.
///
/// # Safety
/// The view is not used after the capsule is dropped.
pub unsafe fn view<'a>(capsule: &Bound<'_, PyCapsule>, name: &str) -> Outcome<TensorView<'a>> {
    let unfit = |why: &str| refusal(ErrorKind::InvalidInput, format_args!("`{name}` {why}"));
    // SAFETY: by the protocol, a capsule of this name points at a tensor.
    let header = unsafe { capsule.pointer_checked(Some(UNCONSUMED))?.cast::<Header>().as_ref() };
    let known = TYPES.iter().find(|it| (it.1, it.2, 1) == (header.code, header.bits, header.lanes));
    let Some(&(dtype, ..)) = known else {
        return Err(unfit("has a type that is not supported; convert it first"));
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
        CPU | PAGE_LOCKED => {
            // SAFETY: the capsule keeps that many dense elements alive.
            let bytes =
                unsafe { slice::from_raw_parts(start, count * usize::from(header.bits / 8)) };
            Ok(TensorView::from_bytes(dtype, bytes, &shape)?)
        }
        // SAFETY: as above, and the work that writes them is waited for before the view is used.
        CUDA => Ok(unsafe {
            TensorView::on_cuda(header.device_index, start.addr() as u64, dtype, &shape)
        }?),
        _ => Err(unfit("is neither on the CPU nor on an NVIDIA GPU")),
    }
}
