//! AVX-512 as every Xeon since Skylake has it. `fearless_simd` would ask for Ice Lake's extensions too.
#![allow(unsafe_code)]

use super::vector::{Mask, Vector, inlined};
use std::arch::x86_64::*;
use std::ops::{Add, AddAssign, BitOr, Div, Mul, MulAssign, Neg, Sub};

#[derive(Clone, Copy)]
pub(super) struct Avx512(());

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Floats(__m512);

#[derive(Clone, Copy)]
pub(super) struct Lanes(__mmask16);

/// Names the features once, so that no kernel is compiled with one that was not detected.
macro_rules! with_features {
    ($($feature:tt),*) => {
        impl Avx512 {
            pub(super) fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&*).then_some(Self(()))
            }
        }

        #[inline]
        $(#[target_feature(enable = $feature)])*
        fn vectorize<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
    };
}

with_features!("avx512f", "avx512bw", "avx512dq", "avx512vl", "bmi1", "bmi2", "lzcnt", "popcnt");

/// Defines methods whose bodies use the instructions.
macro_rules! intrinsics {
    ($(fn $name:ident $parameters:tt -> $output:ty $body:block)*) => {
        inlined! {
            $(fn $name $parameters -> $output {
                // SAFETY: every value of this module's types stems from `Avx512::detect`.
                unsafe { $body }
            })*
        }
    };
}

impl Avx512 {
    #[inline(always)]
    pub(super) fn with_features<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` stems from `detect`.
        unsafe { vectorize(work) }
    }

    #[inline(always)]
    pub(super) fn repeated(self, value: f32) -> Floats {
        // SAFETY: `self` stems from `detect`.
        Floats(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    pub(super) fn first_of(self, values: &[f32]) -> Floats {
        // SAFETY: `self` stems from `detect`, and the slice has a vector's length.
        Floats(unsafe { _mm512_loadu_ps(values[..16].as_ptr()) })
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $intrinsic:ident),*) => {
        $(impl $name for Floats {
            type Output = Self;

            intrinsics! {
                fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) }
            }
        })*
    };
}

operators!(
    Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps
);

impl Neg for Floats {
    type Output = Self;

    intrinsics! {
        fn neg(self) -> Self { Self(_mm512_xor_ps(self.0, _mm512_set1_ps(-0.0))) }
    }
}

impl AddAssign for Floats {
    inlined! { fn add_assign(&mut self, other: Self) { *self = *self + other } }
}

impl MulAssign for Floats {
    inlined! { fn mul_assign(&mut self, other: Self) { *self = *self * other } }
}

impl Vector for Floats {
    type Mask = Lanes;

    const LANES: usize = 16;

    intrinsics! {
        fn as_slice(&self) -> &[f32] { &*std::ptr::from_ref(self).cast::<[f32; 16]>() }
        fn as_mut_slice(&mut self) -> &mut [f32] { &mut *std::ptr::from_mut(self).cast::<[f32; 16]>() }
        fn mul_add(self, factor: Self, term: Self) -> Self {
            Self(_mm512_fmadd_ps(self.0, factor.0, term.0))
        }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(_mm512_min_ps(self.0, other.0)) }
        fn times_power_of_two(self, exponent: Self) -> Option<Self> {
            Some(Self(_mm512_scalef_ps(self.0, exponent.0)))
        }
        fn abs(self) -> Self { Self(_mm512_abs_ps(self.0)) }
        fn sqrt(self) -> Self { Self(_mm512_sqrt_ps(self.0)) }
        fn floor(self) -> Self {
            Self(_mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(self.0))
        }
        fn round_ties_even(self) -> Self {
            Self(_mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0))
        }
        fn simd_eq(self, other: Self) -> Lanes { Lanes(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0)) }
        fn simd_ne(self, other: Self) -> Lanes { Lanes(_mm512_cmp_ps_mask::<_CMP_NEQ_UQ>(self.0, other.0)) }
        fn simd_lt(self, other: Self) -> Lanes { Lanes(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0)) }
        fn simd_le(self, other: Self) -> Lanes { Lanes(_mm512_cmp_ps_mask::<_CMP_LE_OQ>(self.0, other.0)) }
        fn reduce_sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
        fn reduce_max(self) -> f32 { _mm512_reduce_max_ps(self.0) }
        fn interleave(self, other: Self) -> (Self, Self) {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            let first = Self(_mm512_permutex2var_ps(self.0, low, other.0));
            (first, Self(_mm512_permutex2var_ps(self.0, high, other.0)))
        }
        fn bits_sub(self, other: Self) -> Self {
            let (a, b) = (_mm512_castps_si512(self.0), _mm512_castps_si512(other.0));
            Self(_mm512_castsi512_ps(_mm512_sub_epi32(a, b)))
        }
        fn bits_and(self, other: Self) -> Self { Self(_mm512_and_ps(self.0, other.0)) }
        fn bits_shl(self, count: u32) -> Self {
            let count = _mm512_set1_epi32(count as i32);
            Self(_mm512_castsi512_ps(_mm512_sllv_epi32(_mm512_castps_si512(self.0), count)))
        }
        fn bits_shr(self, count: u32) -> Self {
            let count = _mm512_set1_epi32(count as i32);
            Self(_mm512_castsi512_ps(_mm512_srlv_epi32(_mm512_castps_si512(self.0), count)))
        }
    }
}

impl BitOr for Lanes {
    type Output = Self;

    inlined! { fn bitor(self, other: Self) -> Self { Self(self.0 | other.0) } }
}

impl Mask<Floats> for Lanes {
    intrinsics! {
        fn select(self, if_true: Floats, if_false: Floats) -> Floats {
            Floats(_mm512_mask_blend_ps(self.0, if_false.0, if_true.0))
        }
    }

    inlined! {
        fn any_true(self) -> bool { self.0 != 0 }
        fn to_bitmask(self) -> u64 { self.0.into() }
    }
}
