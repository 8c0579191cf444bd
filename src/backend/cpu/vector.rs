//! The operations on a vector of `f32` that kernels are written over.
//!
//! `fearless_simd` supplies them for every instruction set but [AVX-512](super::avx512).

use fearless_simd::{Bytes, Select, Simd, SimdBase, SimdFloat, SimdMask};
use std::ops::{Add, AddAssign, BitOr, Div, Mul, MulAssign, Neg, Sub};

/// A value of such a type proves that the processor has its instructions.
pub(super) trait Vector:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
    + AddAssign
    + MulAssign
{
    type Mask: Mask<Self>;

    const LANES: usize;

    fn as_slice(&self) -> &[f32];
    fn as_mut_slice(&mut self) -> &mut [f32];

    /// `self * factor + term`, which is fused where the processor can.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// What a NaN gives depends on the architecture.
    fn max(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;
    fn abs(self) -> Self;
    fn sqrt(self) -> Self;
    fn floor(self) -> Self;
    fn round_ties_even(self) -> Self;

    fn simd_eq(self, other: Self) -> Self::Mask;
    fn simd_ne(self, other: Self) -> Self::Mask;
    fn simd_lt(self, other: Self) -> Self::Mask;
    fn simd_le(self, other: Self) -> Self::Mask;

    fn reduce_sum(self) -> f32;
    fn reduce_max(self) -> f32;
    /// Alternates the lanes of the two, and gives the first and the second half of that.
    fn interleave(self, other: Self) -> (Self, Self);

    // These take each lane's bits for a `u32`.
    fn bits_sub(self, other: Self) -> Self;
    fn bits_and(self, other: Self) -> Self;
    fn bits_shl(self, count: u32) -> Self;
    fn bits_shr(self, count: u32) -> Self;

    /// `self * 2^exponent` for whole exponents, if one instruction does that.
    #[inline(always)]
    fn times_power_of_two(self, _exponent: Self) -> Option<Self> {
        None
    }

    #[inline(always)]
    fn simd_gt(self, other: Self) -> Self::Mask {
        other.simd_lt(self)
    }

    #[inline(always)]
    fn simd_ge(self, other: Self) -> Self::Mask {
        other.simd_le(self)
    }

    /// `to` has exactly the vector's length.
    #[inline(always)]
    fn store_slice(self, to: &mut [f32]) {
        to.copy_from_slice(self.as_slice());
    }
}

/// The result of a comparison in each lane.
pub(super) trait Mask<V>: Copy + BitOr<Output = Self> {
    fn select(self, if_true: V, if_false: V) -> V;
    fn any_true(self) -> bool;
    /// A bit for each lane, with the first as the lowest.
    fn to_bitmask(self) -> u64;
}

/// Defines methods that are always inlined, since only inlined code gets the target's features.
macro_rules! inlined {
    ($(fn $name:ident $parameters:tt $(-> $output:ty)? $body:block)*) => {
        $(#[inline(always)] fn $name $parameters $(-> $output)? $body)*
    };
}

#[cfg(target_arch = "x86_64")]
pub(super) use inlined;

macro_rules! from_library {
    ($floats:ident, $bits:ident, $mask:ident) => {
        impl<S: Simd> Vector for fearless_simd::$floats<S> {
            type Mask = fearless_simd::$mask<S>;

            const LANES: usize = <Self as SimdBase<S>>::LEN;

            inlined! {
                fn as_slice(&self) -> &[f32] { SimdBase::as_slice(self) }
                fn as_mut_slice(&mut self) -> &mut [f32] { SimdBase::as_mut_slice(self) }
                fn store_slice(self, to: &mut [f32]) { SimdBase::store_slice(&self, to) }
                fn mul_add(self, factor: Self, term: Self) -> Self {
                    SimdFloat::mul_add(self, factor, term)
                }
                fn max(self, other: Self) -> Self { SimdBase::max(self, other) }
                fn min(self, other: Self) -> Self { SimdBase::min(self, other) }
                fn abs(self) -> Self { SimdBase::abs(self) }
                fn sqrt(self) -> Self { SimdFloat::sqrt(self) }
                fn floor(self) -> Self { SimdFloat::floor(self) }
                fn round_ties_even(self) -> Self { SimdFloat::round_ties_even(self) }
                fn simd_eq(self, other: Self) -> <Self as Vector>::Mask { SimdBase::simd_eq(self, other) }
                fn simd_ne(self, other: Self) -> <Self as Vector>::Mask { SimdBase::simd_ne(self, other) }
                fn simd_lt(self, other: Self) -> <Self as Vector>::Mask { SimdBase::simd_lt(self, other) }
                fn simd_le(self, other: Self) -> <Self as Vector>::Mask { SimdBase::simd_le(self, other) }
                fn reduce_sum(self) -> f32 { SimdBase::reduce_sum(self) }
                fn reduce_max(self) -> f32 { SimdBase::reduce_max(self) }
                fn interleave(self, other: Self) -> (Self, Self) { SimdBase::interleave(self, other) }
                fn bits_sub(self, other: Self) -> Self {
                    let [a, b]: [fearless_simd::$bits<S>; 2] = [self.bitcast(), other.bitcast()];
                    (a - b).bitcast()
                }
                fn bits_and(self, other: Self) -> Self {
                    let [a, b]: [fearless_simd::$bits<S>; 2] = [self.bitcast(), other.bitcast()];
                    (a & b).bitcast()
                }
                fn bits_shl(self, count: u32) -> Self {
                    (self.bitcast::<fearless_simd::$bits<S>>() << count).bitcast()
                }
                fn bits_shr(self, count: u32) -> Self {
                    (self.bitcast::<fearless_simd::$bits<S>>() >> count).bitcast()
                }
            }
        }

        impl<S: Simd> Mask<fearless_simd::$floats<S>> for fearless_simd::$mask<S> {
            inlined! {
                fn select(
                    self,
                    if_true: fearless_simd::$floats<S>,
                    if_false: fearless_simd::$floats<S>
                ) -> fearless_simd::$floats<S> {
                    Select::select(self, if_true, if_false)
                }
                fn any_true(self) -> bool { SimdMask::any_true(self) }
                fn to_bitmask(self) -> u64 { SimdMask::to_bitmask(self) }
            }
        }
    };
}

from_library!(f32x4, u32x4, mask32x4);
from_library!(f32x8, u32x8, mask32x8);
#[cfg(test)]
from_library!(f32x16, u32x16, mask32x16);
