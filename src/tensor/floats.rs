//! Converting and checking floats of any width, given as little-endian bytes that need not be aligned.
//!
//! The loops are plain so that they vectorise, for whichever instruction set their caller enables.

use super::DType;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// Which values a weight may have. A finite value must always stay finite in the weight's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Allowed {
    Finite,
    /// Infinities too, as in a mask.
    AllButNan,
    All,
}

/// Converts to `to`, which is not `f64`, rounding to nearest even. `output` is aligned for that type.
#[inline(always)]
pub(crate) fn convert(from: DType, bytes: &[u8], to: DType, output: &mut [u8]) {
    const CHUNK: usize = 1024;
    let output = &mut output[..bytes.len() / from.size() * to.size()];
    if from == to {
        return output.copy_from_slice(bytes);
    } else if to == DType::F32 {
        return widen(from, bytes, bytemuck::cast_slice_mut(output));
    }
    let mut floats = [0.0; CHUNK];
    for (bytes, output) in bytes.chunks(CHUNK * from.size()).zip(output.chunks_mut(CHUNK * 2)) {
        let floats = &mut floats[..output.len() / 2];
        widen(from, bytes, floats);
        if to == DType::F16 {
            bytemuck::cast_slice_mut::<_, f16>(output).convert_from_f32_slice(floats);
        } else {
            for (to, &value) in bytemuck::cast_slice_mut(output).iter_mut().zip(&*floats) {
                *to = bf16::from_f32(value);
            }
        }
    }
}

#[inline(always)]
fn widen(from: DType, bytes: &[u8], floats: &mut [f32]) {
    #[inline(always)]
    fn each<const N: usize>(bytes: &[u8], floats: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
        for (to, &from) in floats.iter_mut().zip(bytes.as_chunks().0) {
            *to = convert(from);
        }
    }
    match (from, bytemuck::try_cast_slice::<u8, f16>(bytes)) {
        (DType::F16, Ok(halves)) => halves.convert_to_f32_slice(floats),
        (DType::F16, Err(_)) => each(bytes, floats, |x| f16::from_le_bytes(x).to_f32()),
        (DType::BF16, _) => each(bytes, floats, |x| bf16::from_le_bytes(x).to_f32()),
        (DType::F64, _) => each(bytes, floats, |x| f64::from_le_bytes(x) as f32),
        _ => each(bytes, floats, f32::from_le_bytes),
    }
}

/// Whether all values are finite, and for `f64` also within the range of `f32`.
#[inline(always)]
pub(crate) fn all_finite(dtype: DType, bytes: &[u8]) -> bool {
    // Without the sign, the bits of floats order as their magnitudes do. The sign of a difference
    // compares them, since baseline x86-64 has no vector maximum of integers this wide.
    macro_rules! all_below {
        ($bits:ty, $bound:expr) => {{
            let values = bytes.as_chunks().0.iter().map(|&it| <$bits>::from_le_bytes(it));
            let largest = $bound.to_bits() as $bits - 1;
            values.fold(0, |signs, bits| signs | largest.wrapping_sub(bits & <$bits>::MAX)) >= 0
        }};
    }
    match dtype {
        DType::F16 => all_below!(i16, f16::INFINITY),
        DType::BF16 => all_below!(i16, bf16::INFINITY),
        DType::F64 => all_below!(i64, f64::from(f32::MAX)),
        _ => all_below!(i32, f32::INFINITY),
    }
}

/// A value that a weight may not have.
pub(crate) struct Refused {
    pub(crate) position: usize,
    pub(crate) given: f64,
    /// What it would be stored as.
    pub(crate) stored: f32,
}

/// Finds the first value that may not be stored as `to`. It is slow, so ask [`all_finite`] first.
#[cold]
pub(crate) fn first_refused(
    from: DType,
    bytes: &[u8],
    to: DType,
    allowed: Allowed,
) -> Option<Refused> {
    bytes.chunks_exact(from.size()).enumerate().find_map(|(position, bytes)| {
        let mut single = [0.0];
        widen(from, bytes, &mut single);
        let given = bytes.try_into().map_or(single[0].into(), f64::from_le_bytes);
        let stored = match to {
            DType::F16 => f16::from_f32(single[0]).to_f32(),
            DType::BF16 => bf16::from_f32(single[0]).to_f32(),
            _ => single[0],
        };
        let is_allowed = match allowed {
            _ if given.is_finite() => stored.is_finite(),
            Allowed::Finite => false,
            Allowed::AllButNan => !given.is_nan(),
            Allowed::All => true,
        };
        (!is_allowed).then_some(Refused { position, given, stored })
    })
}
