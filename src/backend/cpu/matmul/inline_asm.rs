//! The inner loop of the largest tiles in inline assembly, which the compiler cannot reschedule.
//!
//! Those tiles have one register to spare. Left to itself, the compiler may load all rows' elements
//! first and keep sums in memory, at half the speed, and small changes elsewhere decide whether it does.
#![allow(unsafe_code)]

use super::panels::LoopState;
use crate::backend::cpu::isa::{InstructionSet, Isa};
use crate::backend::cpu::simd::CACHE_LINE;
use std::arch::asm;
use std::arch::x86_64::{__m256, __m512};
use std::mem::transmute_copy;

/// Adds `row[at] * columns` to the sums if the tile has assembly, and says whether it has.
///
/// # Safety
/// That element is readable.
#[inline(always)]
pub(super) unsafe fn try_add_row<I: Isa, const VECTORS: usize>(
    _: I,
    sums: &mut [I::Vector; VECTORS],
    columns: &[I::Vector; VECTORS],
    (row, at): (*const f32, isize),
) -> bool {
    // SAFETY: the token proves the instructions, the sizes are the same, and the caller vouches for
    // the element.
    unsafe {
        if (I::LANES, VECTORS) == (16, 4) && I::SET == InstructionSet::Avx512 {
            *sums = transmute_copy(&fma512(transmute_copy(sums), transmute_copy(columns), row, at));
        } else if (I::LANES, VECTORS) == (8, 2) && I::SET == InstructionSet::Avx2 {
            *sums = transmute_copy(&fma256(transmute_copy(sums), transmute_copy(columns), row, at));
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
unsafe fn fma512(mut sums: [__m512; 4], b: [__m512; 4], row: *const f32, at: isize) -> [__m512; 4] {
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
unsafe fn fma256(mut sums: [__m256; 2], b: [__m256; 2], row: *const f32, at: isize) -> [__m256; 2] {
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

/// The steps in one iteration of [`unrolled_avx2`].
const UNROLL: usize = 4;

/// For AVX2's largest tile, does all steps but the last few with a quarter fewer instructions than
/// the plain loop, which is bound by instruction decoding on some cores.
///
/// # Safety
/// As for [`Tile::accumulate`](super::microkernel::Tile::accumulate).
#[inline(always)]
pub(super) unsafe fn try_unrolled_loop<I: Isa, const ROWS: usize, const VECTORS: usize>(
    _: I,
    sums: &mut [[I::Vector; VECTORS]; ROWS],
    (rows, ldb): (&[*const f32; ROWS], isize),
    state: &mut LoopState<'_>,
) {
    if (I::LANES, ROWS, VECTORS) == (8, 6, 2)
        && I::SET == InstructionSet::Avx2
        && state.strides.len() >= UNROLL
        && state.fetch.step * UNROLL <= CACHE_LINE
    {
        // SAFETY: the token proves the instructions, the sizes are the same, and the caller vouches
        // for the operands.
        unsafe {
            let (own, rows) = (transmute_copy(sums), transmute_copy(rows));
            *sums = transmute_copy(&unrolled_avx2(own, rows, ldb, state));
        }
    }
}

/// # Safety
/// At least [`UNROLL`] steps are left, and their operands are readable.
#[inline]
#[target_feature(enable = "avx2,fma")]
unsafe fn unrolled_avx2(
    mut sums: [__m256; 12],
    rows: [*const f32; 6],
    ldb: isize,
    LoopState { at, strides, b, fetch }: &mut LoopState<'_>,
) -> [__m256; 12] {
    macro_rules! step {
        ($stride:literal) => {
            step!($stride, 0 1 12, 2 3 13, 4 5 14, 6 7 15, 8 9 16, 10 11 17)
        };
        ($stride:literal, $($left:literal $right:literal $row:literal),*) => {
            concat!(
                "vmovups {b0}, [{b}]\n vmovups {b1}, [{b} + 32]\n add {b}, {ldb}\n",
                $(
                    "vbroadcastss {a}, dword ptr [{", $row, "} + 4 * {at}]\n",
                    "vfmadd231ps {", $left, "}, {a}, {b0}\n",
                    "vfmadd231ps {", $right, "}, {a}, {b1}\n",
                )*
                "add {at}, [{strides} + 8 * ", $stride, "]",
            )
        };
    }
    let (taken, left) = strides.split_at(strides.len() / UNROLL * UNROLL);
    *strides = left;
    let (_a, _b0, _b1): (__m256, __m256, __m256);
    // SAFETY: passed on from the caller.
    unsafe {
        asm!(
            ".p2align 5",
            "2:",
            "prefetcht1 [{fetch}]",
            "add {fetch}, {step}",
            step!(0), step!(1), step!(2), step!(3),
            "add {strides}, 32",
            "cmp {strides}, {end}",
            "jne 2b",
            inout(ymm_reg) sums[0], inout(ymm_reg) sums[1], inout(ymm_reg) sums[2],
            inout(ymm_reg) sums[3], inout(ymm_reg) sums[4], inout(ymm_reg) sums[5],
            inout(ymm_reg) sums[6], inout(ymm_reg) sums[7], inout(ymm_reg) sums[8],
            inout(ymm_reg) sums[9], inout(ymm_reg) sums[10], inout(ymm_reg) sums[11],
            in(reg) rows[0], in(reg) rows[1], in(reg) rows[2],
            in(reg) rows[3], in(reg) rows[4], in(reg) rows[5],
            a = out(ymm_reg) _a, b0 = out(ymm_reg) _b0, b1 = out(ymm_reg) _b1,
            at = inout(reg) *at, b = inout(reg) *b, ldb = in(reg) ldb.wrapping_mul(4),
            strides = inout(reg) taken.as_ptr() => _, end = in(reg) left.as_ptr(),
            fetch = inout(reg) fetch.start, step = in(reg) fetch.step * UNROLL * 4,
            options(nostack, readonly, pure),
        );
    }
    sums
}
