//! ONNX's tensors, with their data in the model or in a file beside it.

use super::proto::{self, property};
use crate::error::{Error, Result, ensure, error};
use crate::graph::{InitialValue, WeightsFile};
use crate::tensor::{DType, Extents, MAX_RANK, Tensor};
use bytemuck::cast_slice;
use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

/// Tied weights may share their external data, so a file may be read this many times over.
const MAX_READS: u64 = 16;
const BASE_BYTES: u64 = 16 << 20;

const CODES: [(i32, DType); 8] = [
    (1, DType::F32),
    (2, DType::U8),
    (6, DType::I32),
    (7, DType::I64),
    (9, DType::Bool),
    (10, DType::F16),
    (11, DType::F64),
    (16, DType::BF16),
];

pub(super) fn code(dtype: DType) -> i32 {
    CODES.iter().find(|pair| pair.1 == dtype).map_or(0, |pair| pair.0)
}

pub(super) fn encode(name: &str, tensor: &Tensor) -> proto::Tensor {
    proto::Tensor {
        name: name.into(),
        dims: tensor.shape().iter().map(|&length| length as i64).collect(),
        data_type: code(tensor.dtype()),
        raw_data: tensor.bytes().to_vec().into(),
        ..proto::Tensor::default()
    }
}

pub(super) fn dtype(code: i64) -> Result<DType> {
    if let Some(&(_, dtype)) = CODES.iter().find(|pair| i64::from(pair.0) == code) {
        return Ok(dtype);
    }
    let name = match code {
        3 => "int8".into(),
        4 => "uint16".into(),
        5 => "int16".into(),
        8 => "string".into(),
        12 => "uint32".into(),
        13 => "uint64".into(),
        other => format!("number {other}"),
    };
    Err(error!(Unsupported, "the element type {name} is not supported"))
}

/// Call this before any work that is done for each axis.
pub(super) fn check_rank(rank: usize) -> Result<()> {
    ensure!(rank <= MAX_RANK, Unsupported, "a shape of {rank} lengths has over {MAX_RANK} axes");
    Ok(())
}

pub(super) fn type_of(tensor: &proto::Tensor) -> Result<(DType, Extents)> {
    let dtype = dtype(tensor.data_type.into())?;
    check_rank(tensor.dims.len())?;
    let shape: Option<Extents> = tensor.dims.iter().map(|&dim| usize::try_from(dim).ok()).collect();
    Ok((dtype, shape.ok_or_else(|| error!(InvalidGraph, "its shape is negative"))?))
}

pub(super) fn decode(tensor: &proto::Tensor, model_path: &Path) -> Result<Tensor> {
    if tensor.data_location == proto::EXTERNAL {
        return external(tensor, model_path, None)?.into_tensor();
    }
    let (dtype, shape) = type_of(tensor)?;
    let narrowed: Vec<u8>;
    let bytes: &[u8] = match dtype {
        _ if !tensor.raw_data.is_empty() => &tensor.raw_data,
        DType::F32 => cast_slice(&tensor.float_data),
        DType::F64 => cast_slice(&tensor.double_data),
        DType::I64 => cast_slice(&tensor.int64_data),
        // Every narrower type keeps its bits in the low bytes of an `int32`.
        _ => {
            let low_bytes = |word: &i32| word.to_le_bytes().into_iter().take(dtype.size());
            narrowed = tensor.int32_data.iter().flat_map(low_bytes).collect();
            &narrowed
        }
    };
    Tensor::from_bytes(dtype, bytes, &shape).map_err(|cause| error!(InvalidGraph, "{cause}"))
}

/// Finds a tensor's external data, and reads none. `open` is its file, if the caller has that.
pub(super) fn external(
    tensor: &proto::Tensor,
    model: &Path,
    open: Option<&Arc<WeightsFile>>,
) -> Result<InitialValue> {
    let (dtype, shape) = type_of(tensor)?;
    let number = |key: &str| {
        let parsed = property(&tensor.external_data, key).map(str::parse::<u64>).transpose();
        parsed.map_err(|_| error!(InvalidGraph, "the {key} of its external data is not a number"))
    };
    let file = match open {
        Some(file) => Arc::clone(file),
        None => {
            let path = external_path(location(tensor), model)?;
            let failed = |cause| Error::io("read the external data", &path, &cause);
            WeightsFile::open(&path).map_err(failed)?
        }
    };
    let offset = number("offset")?.unwrap_or(0);
    let length = byte_count(tensor, dtype);
    let agrees = number("length")?.is_none_or(|stated| stated == length);
    ensure!(agrees, InvalidGraph, "the length of its external data does not match its shape");
    let fits = offset.saturating_add(length) <= file.length();
    ensure!(fits, InvalidGraph, "its data lies past the end of {}", file.path.display());
    Ok(InitialValue::InFile { file, offset, dtype, shape })
}

pub(super) fn location(tensor: &proto::Tensor) -> &str {
    property(&tensor.external_data, "location").unwrap_or("")
}

pub(super) fn byte_count(tensor: &proto::Tensor, dtype: DType) -> u64 {
    tensor.dims.iter().fold(dtype.size() as u64, |length, &dim| length.saturating_mul(dim as u64))
}

/// Tensors that all named the same bytes would make any amount of data from one file. Their other
/// faults are left for [`decode`] to find.
pub(super) fn check_external_total<'a>(
    tensors: impl Iterator<Item = &'a proto::Tensor>,
    model: &Path,
) -> Result<()> {
    let (mut files, mut claims) = (HashMap::new(), HashMap::new());
    for tensor in tensors.filter(|tensor| tensor.data_location == proto::EXTERNAL) {
        let file = files.entry(location(tensor)).or_insert_with(|| {
            let found = external_path(location(tensor), model).ok()?.metadata().ok()?;
            Some(((found.dev(), found.ino()), found.len()))
        });
        let (Some((identity, length)), Ok(dtype)) = (*file, dtype(tensor.data_type.into())) else {
            continue;
        };
        let claimed: &mut u64 = claims.entry(identity).or_default();
        let bytes = Some(byte_count(tensor, dtype)).filter(|&bytes| bytes <= length);
        *claimed = claimed.saturating_add(bytes.unwrap_or(0));
        ensure!(
            *claimed <= length.saturating_mul(MAX_READS).saturating_add(BASE_BYTES),
            Unsupported,
            "its tensors take too much from `{}`: the limit is {} MiB plus {MAX_READS} times its size",
            location(tensor),
            BASE_BYTES >> 20
        );
    }
    Ok(())
}

/// A model file is not trusted to name files outside its folder, by path or through a link.
fn external_path(location: &str, model: &Path) -> Result<PathBuf> {
    let outside = || {
        error!(InvalidGraph, "its external data `{location}` is not a file in the model's folder")
    };
    let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if !Path::new(location).components().all(stays) {
        return Err(outside());
    }
    let resolve = |path: &Path| {
        path.canonicalize().map_err(|cause| Error::io("find the external data", path, &cause))
    };
    let folder = model.with_file_name(".");
    let path = resolve(&folder.join(location))?;
    // Download caches link a model and its data into one folder of blobs.
    let inside = path.starts_with(resolve(&folder)?) || path.parent() == resolve(model)?.parent();
    if inside && path.is_file() { Ok(path) } else { Err(outside()) }
}
