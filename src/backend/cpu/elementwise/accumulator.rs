//! An accumulator machine over one chunk. The accumulator stays in the vector registers.
#![allow(unsafe_code)]

use super::CHUNK;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::math;
use crate::backend::cpu::simd::{CACHE_LINE, load, prefetch, prefetch_to_write, store};
use crate::backend::cpu::vector::{Mask, Vector};
use crate::graph::{BinaryOp, UnaryOp};

/// The index of a chunk's address in a table.
pub(super) type AddressId = u8;

/// An operation on the accumulator. A boolean is the float 0 or 1.
#[derive(Clone, Copy)]
pub(super) enum MicroOp {
    Load(AddressId),
    Store(AddressId),
    /// Prefetches the chunk after the next, which keeps the memory bus busy meanwhile.
    Prefetch(AddressId),
    PrefetchToWrite(AddressId),
    Add(AddressId),
    Sub(AddressId),
    SubFrom(AddressId),
    Mul(AddressId),
    Div(AddressId),
    DivInto(AddressId),
    Max(AddressId),
    Min(AddressId),
    Equal(AddressId),
    Less(AddressId),
    Greater(AddressId),
    LessEqual(AddressId),
    GreaterEqual(AddressId),
    Select(AddressId, AddressId),
    Neg,
    Relu,
    Sqrt,
}

impl MicroOp {
    pub(super) fn unary(op: UnaryOp) -> Option<Self> {
        match op {
            UnaryOp::Neg => Some(Self::Neg),
            UnaryOp::Relu => Some(Self::Relu),
            UnaryOp::Sqrt => Some(Self::Sqrt),
            _ => None,
        }
    }

    /// The accumulator is the first operand if `is_first`, and otherwise the second.
    pub(super) fn binary(op: BinaryOp, is_first: bool, other: AddressId) -> Option<Self> {
        Some(match (op, is_first) {
            (BinaryOp::Add, _) => Self::Add(other),
            (BinaryOp::Mul, _) => Self::Mul(other),
            (BinaryOp::Equal, _) => Self::Equal(other),
            (BinaryOp::Sub, true) => Self::Sub(other),
            (BinaryOp::Sub, false) => Self::SubFrom(other),
            (BinaryOp::Div, true) => Self::Div(other),
            (BinaryOp::Div, false) => Self::DivInto(other),
            (BinaryOp::Less, true) => Self::Less(other),
            (BinaryOp::Less, false) => Self::Greater(other),
            (BinaryOp::LessEqual, true) => Self::LessEqual(other),
            (BinaryOp::LessEqual, false) => Self::GreaterEqual(other),
            (BinaryOp::Max, true) => Self::Max(other),
            (BinaryOp::Min, true) => Self::Min(other),
            _ => return None,
        })
    }
}

/// # Safety
/// Each address that a micro-op names is a whole chunk. Nothing else writes it, or reads it if it
/// is stored to.
#[inline(never)]
pub(super) unsafe fn run<I: Isa>(isa: I, ops: &[MicroOp], addresses: &[*mut f32]) {
    isa.vectorize(
        #[inline(always)]
        // SAFETY: passed on from the caller.
        || unsafe {
            // The accumulator takes half of the vector registers.
            match I::REGISTERS {
                32 => run_with::<I, 16>(isa, ops, addresses),
                _ => run_with::<I, 8>(isa, ops, addresses),
            }
        },
    );
}

/// # Safety
/// As for [`run`].
#[inline(always)]
// Indexing by constants is what lets the compiler keep the array in registers.
#[allow(clippy::needless_range_loop)]
unsafe fn run_with<I: Isa, const VECTORS: usize>(isa: I, ops: &[MicroOp], addresses: &[*mut f32]) {
    let (zero, one) = (isa.splat(0.0), isa.splat(1.0));
    for first in (0..CHUNK).step_by(VECTORS * I::LANES) {
        let mut values = [zero; VECTORS];
        macro_rules! each {
            ($x:pat $(, $operand:ident)* => $result:expr) => {{
                $(let $operand = addresses[usize::from($operand)].wrapping_add(first);)*
                for vector in 0..VECTORS {
                    let $x = values[vector];
                    // SAFETY: passed on from the caller.
                    $(let $operand = unsafe { load(isa, $operand.add(vector * I::LANES)) };)*
                    values[vector] = $result;
                }
            }};
        }
        for &micro_op in ops {
            match micro_op {
                MicroOp::Load(y) => each!(_, y => y),
                MicroOp::Store(to) => {
                    let to = addresses[usize::from(to)].wrapping_add(first);
                    for vector in 0..VECTORS {
                        // SAFETY: passed on from the caller.
                        unsafe { store::<I>(values[vector], to.add(vector * I::LANES)) };
                    }
                }
                MicroOp::Prefetch(from) => {
                    let from = addresses[usize::from(from)].wrapping_add(2 * CHUNK + first);
                    for at in (0..VECTORS * I::LANES).step_by(CACHE_LINE) {
                        prefetch(from.wrapping_add(at));
                    }
                }
                MicroOp::PrefetchToWrite(to) => {
                    let to = addresses[usize::from(to)].wrapping_add(2 * CHUNK + first);
                    for at in (0..VECTORS * I::LANES).step_by(CACHE_LINE) {
                        prefetch_to_write(to.wrapping_add(at));
                    }
                }
                MicroOp::Add(y) => each!(x, y => x + y),
                MicroOp::Sub(y) => each!(x, y => x - y),
                MicroOp::SubFrom(y) => each!(x, y => y - x),
                MicroOp::Mul(y) => each!(x, y => x * y),
                MicroOp::Div(y) => each!(x, y => x / y),
                MicroOp::DivInto(y) => each!(x, y => y / x),
                MicroOp::Max(y) => each!(x, y => math::max::<I>(x, y)),
                MicroOp::Min(y) => each!(x, y => math::min::<I>(x, y)),
                MicroOp::Equal(y) => each!(x, y => x.simd_eq(y).select(one, zero)),
                MicroOp::Less(y) => each!(x, y => x.simd_lt(y).select(one, zero)),
                MicroOp::Greater(y) => each!(x, y => x.simd_gt(y).select(one, zero)),
                MicroOp::LessEqual(y) => each!(x, y => x.simd_le(y).select(one, zero)),
                MicroOp::GreaterEqual(y) => each!(x, y => x.simd_ge(y).select(one, zero)),
                MicroOp::Select(yes, no) => each!(x, yes, no => x.simd_eq(zero).select(no, yes)),
                MicroOp::Neg => each!(x => -x),
                MicroOp::Relu => each!(x => math::relu(isa, x)),
                MicroOp::Sqrt => each!(x => x.sqrt()),
            }
        }
    }
}
