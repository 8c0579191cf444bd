//! NumPy's arrays: reading them where they lie, and making and filling them.
#![allow(unsafe_code)]

use crate::failure::{Outcome, refusal};
use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NPY_TYPES, PY_ARRAY_API, PyArrayObject_fields};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use std::ffi::c_int;
use std::ptr;
use steadygraph::{DType, ErrorKind, Tensor, TensorView};

pub type Array<'py> = Bound<'py, PyUntypedArray>;

/// Each type with NumPy's kind, width and number for it.
const TYPES: [(DType, u8, usize, NPY_TYPES); 7] = [
    (DType::F32, b'f', 4, NPY_TYPES::NPY_FLOAT),
    (DType::F64, b'f', 8, NPY_TYPES::NPY_DOUBLE),
    (DType::I64, b'i', 8, NPY_TYPES::NPY_LONG),
    (DType::U8, b'u', 1, NPY_TYPES::NPY_UBYTE),
    (DType::Bool, b'b', 1, NPY_TYPES::NPY_BOOL),
    (DType::I32, b'i', 4, NPY_TYPES::NPY_INT),
    (DType::F16, b'f', 2, NPY_TYPES::NPY_HALF),
];

/// The name that NumPy and PyTorch have for a type.
pub fn type_name(dtype: DType) -> String {
    match dtype {
        DType::BF16 => "bfloat16".into(),
        DType::Bool => "bool".into(),
        DType::U8 => "uint8".into(),
        _ => dtype.to_string().replace('f', "float").replace('i', "int"),
    }
}

/// `None` for a type that the runtime lacks, and for the other byte order.
#[inline]
pub fn type_of(array: &Array<'_>) -> Option<DType> {
    let descr = array.dtype();
    let own = (descr.kind(), descr.itemsize());
    let found = TYPES.iter().find(|known| (known.1, known.2) == own)?;
    (descr.is_native_byteorder() != Some(false)).then_some(found.0)
}

/// NumPy has no bfloat16, so that comes out as float32.
pub fn shown_as(dtype: DType) -> DType {
    if dtype == DType::BF16 { DType::F32 } else { dtype }
}

#[inline]
pub fn is_dense(array: &Array<'_>) -> bool {
    array.is_c_contiguous() && array.is_aligned()
}

pub fn is_writable(array: &Array<'_>) -> bool {
    fields(array).flags & NPY_ARRAY_WRITEABLE != 0
}

fn fields<'a>(array: &'a Array<'_>) -> &'a PyArrayObject_fields {
    // SAFETY: it is an array, and the GIL is held.
    unsafe { &*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr()) }
}

/// Whether both have the same first element.
pub fn is_same(a: &Array<'_>, b: &Array<'_>) -> bool {
    !a.is_empty() && !b.is_empty() && fields(a).data == fields(b).data
}

/// Where the elements of a dense array lie.
#[inline]
pub fn memory(array: &Array<'_>) -> *mut [u8] {
    let length = array.len() * array.dtype().itemsize();
    let start = if length == 0 { ptr::dangling_mut() } else { fields(array).data.cast() };
    ptr::slice_from_raw_parts_mut(start, length)
}

#[inline]
fn empty<'py>(py: Python<'py>, dtype: DType, shape: &[usize]) -> Outcome<Array<'py>> {
    let Some(known) = TYPES.iter().find(|known| known.0 == dtype) else {
        return Err(refusal(ErrorKind::Unsupported, format_args!("NumPy has no {dtype}")));
    };
    // SAFETY: NumPy only reads the shape, and takes over the reference to the type. It gives a new
    // reference to an array, or null with an exception.
    unsafe {
        let made = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, npyffi::NpyTypes::PyArray_Type),
            PY_ARRAY_API.PyArray_DescrFromType(py, known.3 as c_int),
            shape.len() as c_int,
            shape.as_ptr().cast_mut().cast(),
            ptr::null_mut(),
            ptr::null_mut(),
            0,
            ptr::null_mut(),
        );
        Ok(Bound::from_owned_ptr_or_err(py, made)?.cast_into_unchecked())
    }
}

/// NumPy casts and follows the strides.
fn assign(target: &Array<'_>, source: &Array<'_>) -> Outcome<()> {
    let py = target.py();
    // SAFETY: both are arrays.
    match unsafe { PY_ARRAY_API.PyArray_CopyInto(py, target.as_array_ptr(), source.as_array_ptr()) }
    {
        0 => Ok(()),
        _ => Err(PyErr::fetch(py).into()),
    }
}

/// A dense copy in this type.
pub fn converted<'py>(array: &Array<'py>, dtype: DType) -> Outcome<Array<'py>> {
    let copy = empty(array.py(), dtype, array.shape())?;
    assign(&copy, array).map(|()| copy)
}

#[inline]
pub fn copy_of<'py>(py: Python<'py>, view: &TensorView<'_>) -> Outcome<Array<'py>> {
    let array = empty(py, shown_as(view.dtype()), view.shape())?;
    fill(&array, view).map(|()| array)
}

/// Copies a view into a writable array of its shape and [shown](shown_as) type.
pub fn fill(array: &Array<'_>, view: &TensorView<'_>) -> Outcome<()> {
    if !is_dense(array) {
        return assign(array, &copy_of(array.py(), view)?);
    }
    // SAFETY: the array is dense and alive, and the view is of the runtime's own memory.
    let (to, from) = (unsafe { &mut *memory(array) }, view.as_bytes()?);
    if view.dtype() == DType::BF16 {
        let pairs = to.chunks_exact_mut(4).zip(from.chunks_exact(2));
        pairs.for_each(|(wide, upper)| wide.copy_from_slice(&[0, 0, upper[0], upper[1]]));
    } else {
        to.copy_from_slice(from);
    }
    Ok(())
}

/// Copies the elements of a dense array, which are as many bytes as `to` has.
pub fn copy_out(array: &Array<'_>, to: &mut [u8]) {
    assert!(is_dense(array));
    // SAFETY: the array is dense and alive, and the GIL is held.
    to.copy_from_slice(unsafe { &*memory(array) });
}

/// Each tensor is freed once it is copied.
pub fn dict_of<'py>(
    py: Python<'py>,
    tensors: impl IntoIterator<Item = (String, Tensor)>,
) -> Outcome<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    for (name, tensor) in tensors {
        dict.set_item(name, copy_of(py, &tensor.view())?)?;
    }
    Ok(dict)
}
