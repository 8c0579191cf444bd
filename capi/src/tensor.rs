//! Tensors and their descriptions, as C lays them out.

use crate::arguments::{array, invalid, number, text};
use crate::status::c_string;
use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::null;
use steadygraph::{DType, Dim, Error, ErrorKind, Result, TensorInfo, TensorView};

/// The most axes that a tensor may have.
pub const SG_MAX_RANK: usize = 8;

/// The type of a tensor's elements. None is 0, so one that was left out is refused.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum sg_dtype {
    /// One byte, 0 or 1.
    SG_BOOL = 1,
    SG_U8 = 2,
    SG_I32 = 3,
    SG_I64 = 4,
    SG_F16 = 5,
    SG_BF16 = 6,
    SG_F32 = 7,
    SG_F64 = 8,
}

/// The commonest comes first.
const DTYPES: [(sg_dtype, DType); 8] = [
    (sg_dtype::SG_F32, DType::F32),
    (sg_dtype::SG_I64, DType::I64),
    (sg_dtype::SG_BOOL, DType::Bool),
    (sg_dtype::SG_U8, DType::U8),
    (sg_dtype::SG_I32, DType::I32),
    (sg_dtype::SG_F16, DType::F16),
    (sg_dtype::SG_BF16, DType::BF16),
    (sg_dtype::SG_F64, DType::F64),
];

#[inline(always)]
pub(crate) unsafe fn dtype_from_c(dtype: MaybeUninit<sg_dtype>) -> Result<DType> {
    // SAFETY: the crate's contract.
    let given = unsafe { number(dtype) };
    let found = DTYPES.iter().find(|pair| pair.0 as u32 == given).map(|pair| pair.1);
    found.ok_or_else(|| invalid("dtype", format_args!("is {given}, which is no `sg_dtype`")))
}

fn dtype_to_c(dtype: DType) -> Result<sg_dtype> {
    let found = DTYPES.iter().find(|pair| pair.1 == dtype).map(|pair| pair.0);
    found.ok_or_else(|| Error::new(ErrorKind::Unsupported, format!("C has no type for {dtype}")))
}

/// A borrowed, dense, row-major tensor in the host's memory.
#[repr(C)]
pub struct sg_tensor_view {
    /// A run's inputs and a state may leave all their names null, and then go by position.
    pub name: *const c_char,
    pub dtype: MaybeUninit<sg_dtype>,
    /// The elements, aligned for their type.
    pub data: *const c_void,
    /// The size of `data`, which must be what the type and the shape need.
    pub size_bytes: usize,
    /// The number of axes.
    pub rank: usize,
    /// The length of each axis. Entries past `rank` are not read.
    pub shape: [usize; SG_MAX_RANK],
}

impl sg_tensor_view {
    /// An empty view with the name and the type of `info`.
    pub(crate) fn described_by(info: &sg_tensor_info) -> Self {
        let (name, dtype) = (info.name, MaybeUninit::new(info.dtype));
        Self { name, dtype, data: null(), size_bytes: 0, rank: 0, shape: [0; SG_MAX_RANK] }
    }

    /// Points it at a tensor of its type.
    #[inline(always)]
    pub(crate) fn show(&mut self, shape: &[usize], bytes: &[u8]) {
        (self.data, self.size_bytes, self.rank) = (bytes.as_ptr().cast(), bytes.len(), shape.len());
        // The shape seldom changes, and a plain copy would be a call of `memcpy`.
        if self.shape.iter().zip(shape).any(|(ours, length)| ours != length) {
            self.shape[..shape.len()].copy_from_slice(shape);
        }
    }

    #[inline(always)]
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let end = |view: &Self| view.data.addr().saturating_add(view.size_bytes);
        self.data.addr().max(other.data.addr()) < end(self).min(end(other))
    }

    /// The view must not be used once the call has ended.
    #[inline(always)]
    pub(crate) unsafe fn borrow<'a>(&self) -> Result<TensorView<'a>> {
        let Some(shape) = self.shape.get(..self.rank) else {
            let rank = self.rank;
            return Err(invalid("rank", format_args!("is {rank}, and the most is {SG_MAX_RANK}")));
        };
        // SAFETY: the crate's contract.
        let (dtype, bytes) = unsafe {
            (dtype_from_c(self.dtype)?, array(self.data.cast::<u8>(), self.size_bytes, "data")?)
        };
        // SAFETY: any bytes are valid floats.
        match (dtype, unsafe { bytes.align_to::<f32>() }) {
            // This form is inlined, which matters beside a run that takes well under a microsecond.
            (DType::F32, ([], floats, [])) => TensorView::new(floats, shape),
            _ => TensorView::from_bytes(dtype, bytes, shape),
        }
    }
}

/// Puts the tensors into `views` in the order of `wanted`, by name if they have names. It allocates
/// nothing if `views` has room for as many as are wanted.
pub(crate) unsafe fn borrow_in_order(
    given: &[sg_tensor_view],
    wanted: &[TensorInfo],
    views: &mut Vec<TensorView<'_>>,
) -> Result<()> {
    views.clear();
    if given.len() != wanted.len() {
        return Err(wrong_tensors(wanted, format_args!("got {}", given.len())));
    }
    let is_named = given.iter().any(|tensor| !tensor.name.is_null());
    for (in_position, info) in given.iter().zip(wanted) {
        // SAFETY: the crate's contract.
        let view = unsafe {
            if is_named { named(given, info.name(), wanted)? } else { in_position }.borrow()
        };
        views.push(view.map_err(|cause| in_tensor(info.name(), &cause))?);
    }
    Ok(())
}

unsafe fn named<'a>(
    given: &'a [sg_tensor_view],
    name: &str,
    wanted: &[TensorInfo],
) -> Result<&'a sg_tensor_view> {
    for tensor in given {
        if tensor.name.is_null() {
            return Err(wrong_tensors(wanted, "only some have a `name`; name all or none"));
        }
        // SAFETY: the crate's contract.
        if unsafe { text(tensor.name, "name") }? == name {
            return Ok(tensor);
        }
    }
    Err(wrong_tensors(wanted, format_args!("none is named `{name}`")))
}

#[cold]
fn wrong_tensors(wanted: &[TensorInfo], fault: impl std::fmt::Display) -> Error {
    let (count, names) = (wanted.len(), Vec::from_iter(wanted.iter().map(TensorInfo::name)));
    let message = format!("expected {count} tensor(s), [{}], and {fault}", names.join(", "));
    Error::new(ErrorKind::InvalidInput, message)
}

#[cold]
pub(crate) fn in_tensor(name: &str, cause: &Error) -> Error {
    Error::new(cause.kind(), format!("the tensor for `{name}`: {cause}"))
}

/// An input, an output, a part of the state or a variable.
#[repr(C)]
pub struct sg_tensor_info {
    pub name: *const c_char,
    pub dtype: sg_dtype,
    /// The number of axes.
    pub rank: usize,
    /// The length of each axis, or -1 where it varies.
    pub shape: [i64; SG_MAX_RANK],
    /// For each axis that varies, its size, such as "batch" or "past + seq". The others have null.
    pub sizes: [*const c_char; SG_MAX_RANK],
}

/// Descriptions for C, with the texts that they point to.
pub(crate) struct Descriptions {
    pub(crate) list: Vec<sg_tensor_info>,
    _texts: Vec<CString>,
}

impl Descriptions {
    pub(crate) fn new(infos: &[TensorInfo]) -> Result<Self> {
        let mut texts = Vec::new();
        let mut keep = |text: &str| {
            texts.push(c_string(text));
            texts[texts.len() - 1].as_ptr()
        };
        let describe = |info: &TensorInfo| {
            let dims = info.shape();
            let length = |dim: &Dim| dim.fixed().unwrap_or(-1);
            let varying = |axis| dims.get(axis).filter(|dim: &&Dim| dim.fixed().is_none());
            Ok(sg_tensor_info {
                name: keep(info.name()),
                dtype: dtype_to_c(info.dtype())?,
                rank: dims.len(),
                shape: std::array::from_fn(|axis| dims.get(axis).map_or(0, length)),
                sizes: std::array::from_fn(|axis| {
                    varying(axis).map_or(null(), |dim| keep(&dim.to_string()))
                }),
            })
        };
        let list = infos.iter().map(describe).collect::<Result<_>>()?;
        Ok(Self { list, _texts: texts })
    }

    pub(crate) fn empty_views(&self) -> Vec<sg_tensor_view> {
        self.list.iter().map(sg_tensor_view::described_by).collect()
    }
}
