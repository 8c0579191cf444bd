//! One row's step of the largest tiles, as instructions that the compiler cannot take apart.
//!
//! Those tiles have one register to spare. Left to itself, the compiler may load all rows' elements
//! first and keep sums in memory, at half the speed, and small changes elsewhere decide whether it does.
#![allow(unsafe_code)]

use super::isa::Isa;
use fearless_simd::Simd;
use std::arch::asm;
use std::arch::x86_64::{__m256, __m512};
use std::mem::transmute_copy;

/// Adds `row[at] * columns` to the sums, if this is such a tile, and says whether it was.
///
/// # Safety
/// That element is readable.
#[inline(always)]
pub(super) unsafe fn try_add_row<I: Isa, const VECTORS: usize>(
    isa: I,
    sums: &mut [I::Floats; VECTORS],
    columns: &[I::Floats; VECTORS],
    (row, at): (*const f32, isize),
) -> bool {
    let level = isa.token().level();
    // SAFETY: the token proves the instructions, the sizes are the same, and the caller vouches for
    // the element.
    unsafe {
        if (I::LANES, VECTORS) == (16, 4) && level.as_avx512().is_some() {
            *sums = transmute_copy(&wide(transmute_copy(sums), transmute_copy(columns), row, at));
        } else if (I::LANES, VECTORS) == (8, 2) && level.as_avx2().is_some() {
            *sums = transmute_copy(&narrow(transmute_copy(sums), transmute_copy(columns), row, at));
        } else {
            return false;
        }
    }
    true
}

/// # Safety
/// The element is readable.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn wide(mut sums: [__m512; 4], b: [__m512; 4], row: *const f32, at: isize) -> [__m512; 4] {
    // Without a type, LLVM can give a high register a wrong name.
    let _element: __m512;
    // SAFETY: passed on from the caller.
    unsafe {
        asm!(
            "vbroadcastss {a}, dword ptr [{row} + 4 * {at}]",
            "vfmadd231ps {0}, {a}, {4}",
            "vfmadd231ps {1}, {a}, {5}",
            "vfmadd231ps {2}, {a}, {6}",
            "vfmadd231ps {3}, {a}, {7}",
            inout(zmm_reg) sums[0], inout(zmm_reg) sums[1],
            inout(zmm_reg) sums[2], inout(zmm_reg) sums[3],
            in(zmm_reg) b[0], in(zmm_reg) b[1], in(zmm_reg) b[2], in(zmm_reg) b[3],
            a = out(zmm_reg) _element, row = in(reg) row, at = in(reg) at,
            options(nostack, preserves_flags, readonly, pure),
        );
    }
    sums
}

/// # Safety
/// The element is readable.
#[inline]
#[target_feature(enable = "avx2,fma")]
unsafe fn narrow(mut sums: [__m256; 2], b: [__m256; 2], row: *const f32, at: isize) -> [__m256; 2] {
    let _element: __m256;
    // SAFETY: passed on from the caller.
    unsafe {
        asm!(
            "vbroadcastss {a}, dword ptr [{row} + 4 * {at}]",
            "vfmadd231ps {0}, {a}, {2}",
            "vfmadd231ps {1}, {a}, {3}",
            inout(ymm_reg) sums[0], inout(ymm_reg) sums[1], in(ymm_reg) b[0], in(ymm_reg) b[1],
            a = out(ymm_reg) _element, row = in(reg) row, at = in(reg) at,
            options(nostack, preserves_flags, readonly, pure),
        );
    }
    sums
}
