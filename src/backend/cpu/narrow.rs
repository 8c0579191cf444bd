//! The types in which weights are stored, which kernels widen to `f32` as they load them.
#![allow(unsafe_code)]

use super::isa::Isa;
use super::simd::{self, CACHE_LINE};
use super::vector::Vector;
use bytemuck::Pod;
use half::{bf16, f16};
#[cfg(target_arch = "aarch64")]
use std::arch::aarch64 as arm;
#[cfg(target_arch = "x86_64")]
use {super::isa::InstructionSet, std::arch::x86_64 as x86};

/// The mask of a word's high half, hidden from the compiler. It would turn the masking into a blend,
/// which takes a port from the multiply-adds.
#[derive(Clone, Copy)]
pub(crate) struct HighHalves(u32);

impl HighHalves {
    #[inline(always)]
    pub(super) fn new() -> Self {
        Self(std::hint::black_box(0xffff_0000))
    }
}

pub(crate) trait Weight: Pod + Send + Sync {
    /// Whether [`load_pair`](Self::load_pair) gives the even and the odd elements, and not two halves.
    const SPLITS_BY_PARITY: bool = false;

    fn widen(self) -> f32;

    /// # Safety
    /// Twice `LANES` elements are readable at `from`.
    #[inline(always)]
    unsafe fn load_pair<I: Isa>(isa: I, from: *const Self, _: HighHalves) -> [I::Vector; 2] {
        // SAFETY: passed on from the caller.
        unsafe { [Self::load(isa, from), Self::load(isa, from.add(I::LANES))] }
    }

    /// # Safety
    /// `LANES` elements are readable at `from`.
    #[inline(always)]
    unsafe fn load<I: Isa>(isa: I, from: *const Self) -> I::Vector {
        // SAFETY: passed on from the caller.
        unsafe { load_each(isa, from) }
    }
}

/// Evaluates the body with `$type` as the [`Weight`] of a [`DType`](crate::DType).
macro_rules! with_weight_type {
    ($dtype:expr, $type:ident => $body:expr) => {
        match $dtype {
            $crate::tensor::DType::BF16 => {
                type $type = half::bf16;
                $body
            }
            $crate::tensor::DType::F16 => {
                type $type = half::f16;
                $body
            }
            _ => {
                type $type = f32;
                $body
            }
        }
    };
}

pub(super) use with_weight_type;

/// # Safety
/// As for [`Weight::load`].
#[inline(always)]
unsafe fn load_each<I: Isa, T: Weight>(isa: I, from: *const T) -> I::Vector {
    let mut vector = isa.splat(0.0);
    for (lane, to) in vector.as_mut_slice().iter_mut().enumerate() {
        // SAFETY: passed on from the caller.
        *to = unsafe { *from.add(lane) }.widen();
    }
    vector
}

/// # Safety
/// As for [`Weight::load`], with elements of 16 bits.
#[cfg(target_arch = "aarch64")]
#[inline(always)]
unsafe fn load_four<I: Isa>(
    isa: I,
    from: *const u16,
    widen: impl Fn(arm::uint16x4_t) -> arm::uint32x4_t,
) -> I::Vector {
    const { assert!(I::LANES == 4) };
    let mut vector = isa.splat(0.0);
    // SAFETY: passed on from the caller, and every AArch64 processor has NEON.
    unsafe {
        arm::vst1q_u32(vector.as_mut_slice().as_mut_ptr().cast(), widen(arm::vld1_u16(from)))
    };
    vector
}

impl Weight for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    unsafe fn load<I: Isa>(isa: I, from: *const Self) -> I::Vector {
        // SAFETY: passed on from the caller.
        unsafe { simd::load(isa, from) }
    }
}

impl Weight for bf16 {
    const SPLITS_BY_PARITY: bool = true;

    /// A shift and a mask widen two vectors, with no shuffle to compete with the multiply-adds.
    #[inline(always)]
    unsafe fn load_pair<I: Isa>(isa: I, from: *const Self, mask: HighHalves) -> [I::Vector; 2] {
        // SAFETY: passed on from the caller, and a panel's rows are aligned.
        let pairs = unsafe { simd::load(isa, from.cast()) };
        [pairs.bits_shl(16), pairs.bits_and(isa.splat(f32::from_bits(mask.0)))]
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn load<I: Isa>(isa: I, from: *const Self) -> I::Vector {
        let mut vector = isa.splat(0.0);
        let to = vector.as_mut_slice().as_mut_ptr();
        // SAFETY: passed on from the caller, and the token proves the instructions.
        unsafe {
            if I::SET == InstructionSet::Avx512 {
                let words = x86::_mm512_cvtepu16_epi32(x86::_mm256_loadu_si256(from.cast()));
                x86::_mm512_storeu_si512(to.cast(), x86::_mm512_slli_epi32::<16>(words));
            } else if I::SET == InstructionSet::Avx2 {
                let words = x86::_mm256_cvtepu16_epi32(x86::_mm_loadu_si128(from.cast()));
                x86::_mm256_storeu_si256(to.cast(), x86::_mm256_slli_epi32::<16>(words));
            } else {
                return load_each(isa, from);
            }
        }
        vector
    }

    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    unsafe fn load<I: Isa>(isa: I, from: *const Self) -> I::Vector {
        // SAFETY: passed on from the caller.
        unsafe { load_four(isa, from.cast(), |bits| arm::vshll_n_u16::<16>(bits)) }
    }
}

impl Weight for f16 {
    /// Unlike the library's conversion this has no branch, so it vectorises without F16C.
    #[inline(always)]
    fn widen(self) -> f32 {
        let bits = u32::from(self.to_bits());
        // The factor corrects the exponent's bias, for subnormal numbers too.
        let magnitude = f32::from_bits((bits & 0x7fff) << 13) * f32::from_bits(0x7780_0000);
        let not_finite = if bits & 0x7c00 == 0x7c00 { f32::INFINITY.to_bits() } else { 0 };
        f32::from_bits(magnitude.to_bits() | not_finite | (bits & 0x8000) << 16)
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn load<I: Isa>(isa: I, from: *const Self) -> I::Vector {
        let mut vector = isa.splat(0.0);
        let to = vector.as_mut_slice().as_mut_ptr();
        // SAFETY: passed on from the caller, and the token proves the instructions, F16C among them.
        unsafe {
            if I::SET == InstructionSet::Avx512 {
                x86::_mm512_storeu_ps(
                    to,
                    x86::_mm512_cvtph_ps(x86::_mm256_loadu_si256(from.cast())),
                );
            } else if I::SET == InstructionSet::Avx2 {
                x86::_mm256_storeu_ps(to, x86::_mm256_cvtph_ps(x86::_mm_loadu_si128(from.cast())));
            } else {
                return load_each(isa, from);
            }
        }
        vector
    }

    #[cfg(target_arch = "aarch64")]
    #[inline(always)]
    unsafe fn load<I: Isa>(isa: I, from: *const Self) -> I::Vector {
        // SAFETY: passed on from the caller, and every AArch64 processor has this conversion.
        unsafe {
            load_four(isa, from.cast(), |bits| {
                // The oldest Rust that we support has no intrinsic for it.
                let wide;
                std::arch::asm!(
                    "fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) bits,
                    options(nostack, preserves_flags, nomem, pure),
                );
                wide
            })
        }
    }
}

/// A type that packing moves through vector registers with its bits intact. The bits of an `f16`
/// travel as a `bf16`.
pub(crate) trait Packable: Weight {
    /// Loads `count` elements, and zeroes the other lanes.
    ///
    /// # Safety
    /// They are readable at `from`, and are 1 to `LANES`.
    unsafe fn load_first<I: Isa>(isa: I, from: *const Self, count: usize) -> I::Vector;

    /// Writes a vector that was loaded from this type to the front of `to`.
    fn store<I: Isa>(isa: I, vector: I::Vector, to: &mut [Self]);
}

impl Packable for f32 {
    #[inline(always)]
    unsafe fn load_first<I: Isa>(isa: I, from: *const Self, count: usize) -> I::Vector {
        // SAFETY: passed on from the caller.
        unsafe { simd::load_masked(isa, from, count) }
    }

    #[inline(always)]
    fn store<I: Isa>(_: I, vector: I::Vector, to: &mut [Self]) {
        vector.store_slice(&mut to[..I::LANES]);
    }
}

impl Packable for bf16 {
    #[inline(always)]
    unsafe fn load_first<I: Isa>(isa: I, from: *const Self, count: usize) -> I::Vector {
        #[cold]
        fn padded(elements: &[bf16]) -> [bf16; CACHE_LINE] {
            std::array::from_fn(|lane| elements.get(lane).copied().unwrap_or_default())
        }
        // SAFETY: passed on from the caller, and no vector is longer than the padded copy.
        unsafe {
            match count == I::LANES {
                true => Self::load(isa, from),
                false => Self::load(isa, padded(std::slice::from_raw_parts(from, count)).as_ptr()),
            }
        }
    }

    #[inline(always)]
    fn store<I: Isa>(_: I, vector: I::Vector, to: &mut [Self]) {
        for (to, value) in to[..I::LANES].iter_mut().zip(vector.as_slice()) {
            *to = bf16::from_bits((value.to_bits() >> 16) as u16);
        }
    }
}

#[cfg(test)]
#[test]
fn every_narrow_value_widens_as_the_library_has_it() {
    use super::isa::{AnyIsa, with_isa};
    fn check<I: Isa, T: Weight + Into<f32>>(isa: I, values: &[T]) {
        for values in values.chunks(I::LANES) {
            // SAFETY: the lanes divide the number of values.
            let vector = isa.vectorize(|| unsafe { T::load(isa, values.as_ptr()) });
            for (&value, found) in values.iter().zip(vector.as_slice()) {
                let wanted: f32 = value.into();
                assert!(found.to_bits() == wanted.to_bits() || found.is_nan() && wanted.is_nan());
            }
        }
    }
    let bits = Vec::from_iter(0..=u16::MAX);
    for (_, any_isa) in AnyIsa::all() {
        with_isa!(any_isa, isa => check::<_, f16>(isa, bytemuck::cast_slice(&bits)));
        with_isa!(any_isa, isa => check::<_, bf16>(isa, bytemuck::cast_slice(&bits)));
    }
}
