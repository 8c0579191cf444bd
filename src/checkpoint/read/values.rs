//! Converting and checking values on their way to a variable.

use crate::checkpoint::{StoredTensor, TensorData};
use crate::error::{Error, Result, ensure, error};
use crate::tensor::DType;
use crate::tensor::floats::{self, Allowed, Refused};

impl StoredTensor {
    /// Verifies the checksum, and that floats are finite.
    pub(crate) fn check_values(
        &self,
        index: usize,
        source: &mut dyn TensorData,
        allow_infinite: bool,
    ) -> Result<()> {
        let allowed = if allow_infinite { Allowed::AllButNan } else { Allowed::Finite };
        self.check_values_as(index, source, DType::F32, allowed)
    }

    /// Verifies the checksum, and that floats may be stored as `to`.
    pub(crate) fn check_values_as(
        &self,
        index: usize,
        source: &mut dyn TensorData,
        to: DType,
        allowed: Allowed,
    ) -> Result<()> {
        self.stream(index, source, 32 << 10, |first, bytes| {
            let is_fine = |&from: &DType| to == DType::F32 && floats::all_finite(from, bytes);
            let from = self.dtype.as_float().filter(|from| !is_fine(from));
            match from.and_then(|from| floats::first_refused(from, bytes, to, allowed)) {
                Some(refused) => Err(self.refusal(first + refused.position, &refused, to)),
                None => Ok(()),
            }
        })
    }

    /// Says why the value at this position may not be stored as `to`.
    pub(crate) fn refusal(&self, position: usize, refused: &Refused, to: DType) -> Error {
        let (name, Refused { given, stored, .. }) = (&self.name, refused);
        if given.is_finite() {
            return error!(
                NonFinite,
                "`{name}` is {given:e} at position {position}, which overflows to {stored} as {to}{}",
                if to == DType::F16 { "; use the dtype bf16 or f32" } else { "" }
            );
        }
        let cure = match given.is_nan() {
            true => "the training that made it has diverged",
            false => "if it is a mask, declare that with `allow_infinite` (--allow-infinite)",
        };
        error!(NonFinite, "`{name}` is {stored} as {to} at position {position}: {cure}")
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
