//! Arithmetic on a block whose running value stays in the vector registers.
#![allow(unsafe_code)]

use super::BLOCK;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::math;
use crate::backend::cpu::simd::{LINE, load, prefetch, store};
use crate::graph::{BinaryOp, UnaryOp};
use fearless_simd::{Select, SimdBase, SimdFloat};

/// The index of a block's address in a table.
pub(super) type Place = u8;

/// What is done to the running value. A truth value is the float 0 or 1.
#[derive(Clone, Copy)]
pub(super) enum Step {
    Load(Place),
    Store(Place),
    /// Asks for the block after the next, which keeps memory busy meanwhile.
    Fetch(Place),
    Add(Place),
    Sub(Place),
    SubFrom(Place),
    Mul(Place),
    Div(Place),
    DivInto(Place),
    Max(Place),
    Min(Place),
    Equal(Place),
    Less(Place),
    Greater(Place),
    LessEqual(Place),
    GreaterEqual(Place),
    Select(Place, Place),
    Neg,
    Relu,
    Sqrt,
}

impl Step {
    pub(super) fn unary(op: UnaryOp) -> Option<Self> {
        match op {
            UnaryOp::Neg => Some(Self::Neg),
            UnaryOp::Relu => Some(Self::Relu),
            UnaryOp::Sqrt => Some(Self::Sqrt),
            _ => None,
        }
    }

    /// With the running value as the first operand, or else as the second.
    pub(super) fn binary(op: BinaryOp, is_first: bool, other: Place) -> Option<Self> {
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
/// Each place that a step names is a whole block, which nothing else writes or, if it is stored, reads.
#[inline(never)]
pub(super) unsafe fn run<I: Isa>(isa: I, steps: &[Step], places: &[*mut f32]) {
    isa.enter(
        #[inline(always)]
        // SAFETY: passed on from the caller.
        || unsafe {
            // Half of the registers.
            match I::LANES {
                16 => run_with::<I, 16>(isa, steps, places),
                _ => run_with::<I, 8>(isa, steps, places),
            }
        },
    );
}

/// # Safety
/// As for [`run`].
#[inline(always)]
// Indexing by constants is what lets the compiler keep the array in registers.
#[allow(clippy::needless_range_loop)]
unsafe fn run_with<I: Isa, const VECTORS: usize>(isa: I, steps: &[Step], places: &[*mut f32]) {
    let (zero, one) = (isa.splat(0.0), isa.splat(1.0));
    for first in (0..BLOCK).step_by(VECTORS * I::LANES) {
        let mut values = [zero; VECTORS];
        macro_rules! each {
            ($x:pat $(, $operand:ident)* => $result:expr) => {{
                $(let $operand = places[usize::from($operand)].wrapping_add(first);)*
                for vector in 0..VECTORS {
                    let $x = values[vector];
                    // SAFETY: passed on from the caller.
                    $(let $operand = unsafe { load(isa, $operand.add(vector * I::LANES)) };)*
                    values[vector] = $result;
                }
            }};
        }
        for &step in steps {
            match step {
                Step::Load(y) => each!(_, y => y),
                Step::Store(to) => {
                    let to = places[usize::from(to)].wrapping_add(first);
                    for vector in 0..VECTORS {
                        // SAFETY: passed on from the caller.
                        unsafe { store::<I>(values[vector], to.add(vector * I::LANES)) };
                    }
                }
                Step::Fetch(from) => {
                    let from = places[usize::from(from)].wrapping_add(2 * BLOCK + first);
                    for at in (0..VECTORS * I::LANES).step_by(LINE) {
                        prefetch(from.wrapping_add(at));
                    }
                }
                Step::Add(y) => each!(x, y => x + y),
                Step::Sub(y) => each!(x, y => x - y),
                Step::SubFrom(y) => each!(x, y => y - x),
                Step::Mul(y) => each!(x, y => x * y),
                Step::Div(y) => each!(x, y => x / y),
                Step::DivInto(y) => each!(x, y => y / x),
                Step::Max(y) => each!(x, y => math::max::<I>(x, y)),
                Step::Min(y) => each!(x, y => math::min::<I>(x, y)),
                Step::Equal(y) => each!(x, y => x.simd_eq(y).select(one, zero)),
                Step::Less(y) => each!(x, y => x.simd_lt(y).select(one, zero)),
                Step::Greater(y) => each!(x, y => x.simd_gt(y).select(one, zero)),
                Step::LessEqual(y) => each!(x, y => x.simd_le(y).select(one, zero)),
                Step::GreaterEqual(y) => each!(x, y => x.simd_ge(y).select(one, zero)),
                Step::Select(yes, no) => each!(x, yes, no => x.simd_eq(zero).select(no, yes)),
                Step::Neg => each!(x => -x),
                Step::Relu => each!(x => math::relu(isa, x)),
                Step::Sqrt => each!(x => x.sqrt()),
            }
        }
    }
}
