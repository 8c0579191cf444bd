//! Converting and checking values on their way to a variable.

use crate::checkpoint::StoredTensor;
use crate::error::{Result, ensure, error};
use crate::tensor::DType;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// Floats of any width as `f32`: in place if they are that already and aligned, else in `spare`.
pub(crate) fn widen<'a>(dtype: DType, bytes: &'a [u8], spare: &'a mut [f32]) -> &'a [f32] {
    fn each<const N: usize>(bytes: &[u8], floats: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
        floats.iter_mut().zip(bytes.as_chunks().0).for_each(|(to, &from)| *to = convert(from));
    }
    if let (DType::F32, Ok(floats)) = (dtype, bytemuck::try_cast_slice(bytes)) {
        return floats;
    }
    let floats = &mut spare[..bytes.len() / dtype.size()];
    match (dtype, bytemuck::try_cast_slice::<u8, f16>(bytes)) {
        (DType::F16, Ok(halves)) => halves.convert_to_f32_slice(floats),
        (DType::F16, Err(_)) => each(bytes, floats, |x| f16::from_le_bytes(x).to_f32()),
        (DType::BF16, _) => each(bytes, floats, |x| bf16::from_le_bytes(x).to_f32()),
        (DType::F64, _) => each(bytes, floats, |x| f64::from_le_bytes(x) as f32),
        _ => each(bytes, floats, f32::from_le_bytes),
    }
    floats
}

/// Refuses NaN, and infinities unless they are allowed. `first` is the position of `values[0]`.
pub(crate) fn check_finite(
    name: &str,
    first: usize,
    values: &[f32],
    allow_infinite: bool,
) -> Result<()> {
    let is_refused = |value: &f32| value.is_nan() || (value.is_infinite() && !allow_infinite);
    let Some(index) = values.iter().position(is_refused) else { return Ok(()) };
    let (value, position) = (values[index], first + index);
    let cure = match value.is_nan() {
        true => "the training that made it has diverged",
        false => "if it is a mask, declare that with `allow_infinite` (--allow-infinite)",
    };
    Err(error!(NonFinite, "`{name}` is {value} as f32 at position {position}: {cure}"))
}

impl StoredTensor {
    /// Says what is wrong, if anything is, with a piece that is not all finite once it is `f32`.
    pub(crate) fn check_floats(
        &self,
        first: usize,
        bytes: &[u8],
        values: &[f32],
        allow_infinite: bool,
    ) -> Result<()> {
        if self.dtype.as_float() == Some(DType::F64) {
            let wide = bytes.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes));
            for ((wide, narrow), position) in wide.zip(values).zip(first..) {
                ensure!(
                    narrow.is_finite() || !wide.is_finite(),
                    NonFinite,
                    "`{}` is {wide:e} at position {position}, which overflows to {narrow} as f32",
                    self.name
                );
            }
        }
        check_finite(&self.name, first, values, allow_infinite)
    }
}

/// A piece of a tensor of integers or bools as `wanted`: in place if it is that, else in `spare`.
pub(crate) fn convert_integers<'a>(
    stored: &StoredTensor,
    first: usize,
    bytes: &'a [u8],
    wanted: DType,
    spare: &'a mut [u8],
) -> Result<&'a [u8]> {
    let from = stored.usable_dtype().ok();
    if from == Some(wanted) && wanted != DType::Bool {
        return Ok(bytes);
    }
    let (width, is_signed) = (stored.width()?, stored.dtype.as_integer() == Some(true));
    let range = match wanted {
        DType::Bool => 0..=1,
        DType::U8 => 0..=i128::from(u8::MAX),
        DType::I32 => i32::MIN.into()..=i32::MAX.into(),
        _ => i64::MIN.into()..=i64::MAX.into(),
    };
    let converted = &mut spare[..bytes.len() / width * wanted.size()];
    let pairs = bytes.chunks_exact(width).zip(converted.chunks_exact_mut(wanted.size()));
    for ((element, to), position) in pairs.zip(first..) {
        let mut wide = [if is_signed && element[width - 1] >= 0x80 { 0xff } else { 0 }; 16];
        wide[..width].copy_from_slice(element);
        let value = i128::from_le_bytes(wide);
        let value = if from == Some(DType::Bool) { value.min(1) } else { value };
        ensure!(
            range.contains(&value),
            Mismatch,
            "`{}` is {value} at position {position}, which overflows the model's {wanted}",
            stored.name
        );
        to.copy_from_slice(&value.to_le_bytes()[..wanted.size()]);
    }
    Ok(converted)
}
