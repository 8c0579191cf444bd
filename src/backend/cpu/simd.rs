//! Whole and masked vector loads and stores at raw addresses, and prefetching.
#![allow(unsafe_code)]

use super::isa::Isa;
use super::vector::{Mask, Vector};
#[cfg(target_arch = "aarch64")]
use std::arch::aarch64 as arm;
#[cfg(target_arch = "x86_64")]
use {super::isa::InstructionSet, std::arch::x86_64 as x86};

/// Floats in a cache line.
pub(super) const CACHE_LINE: usize = 16;

/// # Safety
/// `LANES` floats are readable at `from`.
#[inline(always)]
pub(super) unsafe fn load<I: Isa>(isa: I, from: *const f32) -> I::Vector {
    // Loading from a slice can leave a check for a null pointer in a kernel's innermost loop.
    let mut vector = isa.splat(0.0);
    // SAFETY: passed on from the caller.
    unsafe { vector.as_mut_slice().as_mut_ptr().copy_from_nonoverlapping(from, I::LANES) };
    vector
}

/// # Safety
/// `LANES` floats are writable at `to`.
#[inline(always)]
pub(super) unsafe fn store<I: Isa>(vector: I::Vector, to: *mut f32) {
    // SAFETY: passed on from the caller.
    vector.store_slice(unsafe { std::slice::from_raw_parts_mut(to, I::LANES) });
}

/// Loads the first `count` lanes, and zeroes the others.
///
/// # Safety
/// `count` floats are readable at `from`, and they are 1 to `LANES`.
#[inline(always)]
pub(super) unsafe fn load_masked<I: Isa>(isa: I, from: *const f32, count: usize) -> I::Vector {
    let mut vector = isa.splat(0.0);
    let to = vector.as_mut_slice().as_mut_ptr();
    // SAFETY: passed on from the caller, and the token proves the instructions.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if I::SET == InstructionSet::Avx512 {
            x86::_mm512_storeu_ps(to, x86::_mm512_maskz_loadu_ps(first_bits(count), from));
            return vector;
        } else if count < I::LANES && I::SET == InstructionSet::Avx2 {
            x86::_mm256_storeu_ps(to, x86::_mm256_maskload_ps(from, first_of_eight(count)));
            return vector;
        }
        #[cfg(target_arch = "aarch64")]
        if I::LANES == 4 && count < I::LANES {
            to.cast::<arm::float32x4_t>().write_unaligned(load_few(from, count));
            return vector;
        }
        // Not `==`, which would leave a call of `memcpy` in AVX2's code, and registers spilled for it.
        if count >= I::LANES {
            return load(isa, from);
        }
        to.copy_from_nonoverlapping(from, count);
    }
    vector
}

/// # Safety
/// `count` floats are writable at `to`, and they are 1 to `LANES`.
#[inline(always)]
pub(super) unsafe fn store_masked<I: Isa>(_isa: I, vector: I::Vector, to: *mut f32, count: usize) {
    let from = vector.as_slice().as_ptr();
    // SAFETY: passed on from the caller, and the token proves the instructions.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if I::SET == InstructionSet::Avx512 {
            return x86::_mm512_mask_storeu_ps(to, first_bits(count), x86::_mm512_loadu_ps(from));
        } else if count < I::LANES && I::SET == InstructionSet::Avx2 {
            return x86::_mm256_maskstore_ps(to, first_of_eight(count), x86::_mm256_loadu_ps(from));
        }
        #[cfg(target_arch = "aarch64")]
        if I::LANES == 4 && count < I::LANES {
            return store_few(from.cast::<arm::float32x4_t>().read_unaligned(), to, count);
        }
        if count >= I::LANES {
            store::<I>(vector, to)
        } else {
            to.copy_from_nonoverlapping(from, count)
        }
    }
}

/// Loads 1 to `LANES` values, with `fill` in the other lanes.
#[inline(always)]
pub(super) fn load_padded<I: Isa>(isa: I, values: &[f32], fill: f32) -> I::Vector {
    const LANES: [f32; CACHE_LINE] =
        [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    if values.len() == I::LANES {
        return isa.load(values);
    }
    assert!((1..I::LANES).contains(&values.len()));
    // SAFETY: the slice has that many.
    let loaded = unsafe { load_masked(isa, values.as_ptr(), values.len()) };
    isa.load(&LANES).simd_lt(isa.splat(values.len() as i32 as f32)).select(loaded, isa.splat(fill))
}

/// Stores the first lanes, which are 1 to `LANES`.
#[inline(always)]
pub(super) fn store_first<I: Isa>(isa: I, vector: I::Vector, to: &mut [f32]) {
    // A later load can take its values straight from a whole store, but not from a masked one.
    if to.len() == I::LANES {
        return vector.store_slice(to);
    }
    assert!((1..I::LANES).contains(&to.len()));
    // SAFETY: the slice has that many.
    unsafe { store_masked(isa, vector, to.as_mut_ptr(), to.len()) }
}

/// NEON has no masked loads. With `memcpy` or with branches that it can see, the compiler keeps a
/// whole tile in memory.
///
/// # Safety
/// `count` floats are readable at `from`, and they are 1 to 3.
#[cfg(target_arch = "aarch64")]
#[inline(always)]
unsafe fn load_few(from: *const f32, count: usize) -> arm::float32x4_t {
    let vector;
    // SAFETY: passed on from the caller.
    unsafe {
        std::arch::asm!(
            "ldr {v:s}, [{at}]",
            "tbz {count}, #1, 2f",
            "ldr {v:d}, [{at}], #8",
            "tbz {count}, #0, 2f",
            "ld1 {{ {v:v}.s }}[2], [{at}]",
            "2:",
            v = out(vreg) vector, at = inout(reg) from => _, count = in(reg) count,
            options(nostack, preserves_flags, readonly, pure),
        );
    }
    vector
}

/// # Safety
/// `count` floats are writable at `to`, and they are 1 to 3.
#[cfg(target_arch = "aarch64")]
#[inline(always)]
unsafe fn store_few(vector: arm::float32x4_t, to: *mut f32, count: usize) {
    // SAFETY: passed on from the caller.
    unsafe {
        std::arch::asm!(
            "str {v:s}, [{at}]",
            "tbz {count}, #1, 2f",
            "str {v:d}, [{at}], #8",
            "tbz {count}, #0, 2f",
            "st1 {{ {v:v}.s }}[2], [{at}]",
            "2:",
            v = in(vreg) vector, at = inout(reg) to => _, count = in(reg) count,
            options(nostack, preserves_flags),
        );
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn first_bits(count: usize) -> u16 {
    ((1u32 << count) - 1) as u16
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn first_of_eight(count: usize) -> x86::__m256i {
    static STEP: [i32; 16] = [-1, -1, -1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0];
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&STEP[8 - count..][..8]))
}

/// Prefetches a cache line into L2. The address need not be valid.
#[inline(always)]
pub(crate) fn prefetch(_address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        x86::_mm_prefetch::<{ x86::_MM_HINT_T1 }>(_address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _address, options(nostack, preserves_flags, readonly));
    }
}

/// Prefetches a cache line into L1 on x86-64, where some cores read memory a quarter faster this way.
/// Elsewhere it is [`prefetch`].
#[inline(always)]
pub(super) fn prefetch_near(_address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        x86::_mm_prefetch::<{ x86::_MM_HINT_T0 }>(_address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    prefetch(_address);
}

/// Prefetches a cache line to write it, which also takes it out of the other cores' caches.
#[inline(always)]
pub(super) fn prefetch_to_write(_address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and an x86-64 processor that lacks this one ignores it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, preserves_flags, readonly));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _address, options(nostack, preserves_flags, readonly));
    }
}
