//! GEMV: one row times a packed matrix, as in every layer of a policy that acts on one observation.
#![allow(unsafe_code)]

use super::microkernel::Tile;
use super::panels::Panels;
use crate::backend::cpu::epilogue::{BoundEpilogue, RELU};
use crate::backend::cpu::frame::Frame;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::math;
use crate::backend::cpu::narrow::Weight;
use crate::backend::cpu::threads::Team;
use crate::backend::cpu::vector::{Mask, Vector};
use crate::compile::kernel::{BufferId, Epilogue, MatMul};
use crate::graph::UnaryOp;
use crate::tensor::DType;

/// The independent dependency chains that it takes to hide the latency of a multiply-add.
const CHAINS: usize = 8;
/// Zeros are looked for among this many elements at a time.
const BLOCK: usize = u64::BITS as usize;

pub(super) struct Gemv<'a, T> {
    pub(super) a: &'a [f32],
    /// There are whole panels for every vector of the output.
    pub(super) b: &'a [T],
    /// The bias is padded to whole vectors.
    pub(super) bias: Option<&'a [f32]>,
    /// One of those that [`has_simple_epilogue`] accepts.
    pub(super) activation: Option<UnaryOp>,
    /// Whether the rows of B that a zero multiplies are left unread.
    pub(super) skips_zeros: bool,
}

/// Whether the epilogue is applied in registers: a bias, and an activation that small policies use.
pub(super) fn has_simple_epilogue(epilogue: &Epilogue) -> bool {
    let Epilogue { scale, shift, residual, activation, clamp, .. } = epilogue;
    (scale.is_none() && shift.is_none() && residual.is_none() && matches!(clamp, [None, None]))
        && matches!(activation, None | Some(UnaryOp::Relu | UnaryOp::Tanh | UnaryOp::Elu))
}

/// The product has one row, and [`is_dense`](MatMul::is_dense).
#[inline(never)]
pub(super) fn run<I: Isa, T: Weight>(
    isa: I,
    matmul: &MatMul,
    frame: &Frame,
    output: &mut [f32],
    team: &mut Team,
) {
    let (k, n) = (frame.size(matmul.k), frame.size(matmul.n));
    let padded_n = n.next_multiple_of(I::LANES);
    let (epilogue, is_simple) = (&matmul.epilogue, has_simple_epilogue(&matmul.epilogue));
    let a = &frame.elements(&matmul.a)[..k];
    let gemv = Gemv::<T> {
        a,
        b: &frame.buffer(matmul.b)[..k * n.next_multiple_of(I::PANEL)],
        bias: epilogue.bias.map(|bias| &frame.buffer(bias)[..padded_n]),
        activation: epilogue.activation.filter(|_| is_simple),
        skips_zeros: is_wide(k, n, I::LANES)
            && skips_zeros(isa, a, (matmul.b, matmul.b_dtype), frame),
    };
    team.for_each_chunk(4 * k * n, &mut output[..padded_n], CHAINS * I::LANES, |first, part, _| {
        gemv.multiply_out_of_line(isa, first, part);
        if !is_simple {
            let rest = BoundEpilogue { bias: None, ..BoundEpilogue::new(epilogue, frame) };
            let length = part.len().min(n - first);
            isa.vectorize(
                #[inline(always)]
                || rest.apply_to_row(isa, frame, 0, first, &mut part[..length]),
            );
        }
    });
}

/// A bit for each element that is not zero. A NaN is not zero.
#[inline(always)]
fn nonzeros<I: Isa>(isa: I, block: &[f32; BLOCK]) -> u64 {
    let mut bits = 0;
    for first in (0..BLOCK).step_by(I::LANES) {
        bits |= isa.load(&block[first..]).simd_ne(isa.splat(0.0)).to_bitmask() << first;
    }
    bits
}

/// Whether a product with these sizes has a part that can skip zeros.
pub(super) fn is_wide(k: usize, n: usize, lanes: usize) -> bool {
    k >= BLOCK && n.div_ceil(lanes) >= CHAINS - 1
}

/// Reading B is what bounds a [wide](is_wide) layer, and after a ReLU half of A or more is zero. So
/// zeros are skipped if they make up a quarter of A's first block.
#[inline(never)]
pub(super) fn skips_zeros<I: Isa>(isa: I, a: &[f32], b: (BufferId, DType), frame: &Frame) -> bool {
    let zeros = isa.vectorize(
        #[inline(always)]
        || nonzeros(isa, &a.as_chunks().0[0]).count_zeros(),
    );
    zeros >= u64::BITS / 4 && frame.has_finite_weights(isa, b.0, b.1)
}

impl<T: Weight> Gemv<'_, T> {
    /// [`multiply`](Self::multiply) as a function of its own, for products that dwarf a call.
    #[inline(never)]
    pub(super) fn multiply_out_of_line<I: Isa>(
        &self,
        isa: I,
        first_column: usize,
        output: &mut [f32],
    ) {
        isa.vectorize(
            #[inline(always)]
            || self.multiply(isa, first_column, output),
        );
    }

    /// Computes whole vectors, from `first_column` on.
    #[inline(always)]
    pub(super) fn multiply<I: Isa>(&self, isa: I, first_column: usize, output: &mut [f32]) {
        for (index, part) in output.chunks_mut(CHAINS * I::LANES).enumerate() {
            let column = first_column + index * CHAINS * I::LANES;
            match part.len() / I::LANES {
                1 => self.part::<I, 1, 8>(isa, column, part),
                2 => self.part::<I, 2, 4>(isa, column, part),
                3 => self.part::<I, 3, 4>(isa, column, part),
                4 => self.part::<I, 4, 2>(isa, column, part),
                5 => self.part::<I, 5, 2>(isa, column, part),
                6 => self.part::<I, 6, 2>(isa, column, part),
                7 => self.part::<I, 7, 1>(isa, column, part),
                _ => self.part::<I, 8, 1>(isa, column, part),
            }
        }
    }

    /// A narrow part has too few accumulators to hide the latency, so it interleaves `SETS` sets.
    #[inline(always)]
    fn part<I: Isa, const VECTORS: usize, const SETS: usize>(
        &self,
        isa: I,
        column: usize,
        output: &mut [f32],
    ) {
        let (k, rows, output) =
            (self.a.len(), [self.a.as_ptr()], &mut output[..VECTORS * I::LANES]);
        let b = Panels { start: self.b[column * k..].as_ptr(), stride: k * I::PANEL };
        let mut sets = [Tile::<I, 1, VECTORS>::zeros(isa, VECTORS * I::LANES); SETS];
        // SAFETY: `a` has `k` elements, and the bias and the panels span every vector of the output.
        unsafe {
            if let Some(bias) = self.bias {
                sets[0].combine(
                    [bias.as_ptr().add(column)],
                    #[inline(always)]
                    |_, bias| bias,
                );
            }
            // With several sets, skipping would change the order of the sums.
            let blocks = if SETS == 1 && self.skips_zeros { self.a.as_chunks().0 } else { &[] };
            for (index, block) in blocks.iter().enumerate() {
                let mut left = nonzeros(isa, block);
                while left != 0 {
                    let at = index * BLOCK + left.trailing_zeros() as usize;
                    sets[0].rank1_update(&rows, at as isize, b, at);
                    left &= left - 1;
                }
            }
            for round in blocks.len() * BLOCK..k / SETS {
                for (index, set) in sets.iter_mut().enumerate() {
                    let at = round * SETS + index;
                    set.rank1_update(&rows, at as isize, b, at);
                }
            }
            for rest in k - k % SETS..k {
                sets[0].rank1_update(&rows, rest as isize, b, rest);
            }
            if SETS == 1 {
                // A sum of minus zero becomes plus zero, as a skipped term might have made it.
                sets[0].add(&Tile::zeros(isa, VECTORS * I::LANES));
            }
            for level in (0..SETS.ilog2()).rev() {
                for index in 0..1 << level {
                    let other = sets[index + (1 << level)];
                    sets[index].add(&other);
                }
            }
            match self.activation {
                Some(UnaryOp::Relu) => sets[0].clamp(RELU),
                Some(UnaryOp::Elu) => sets[0].map(
                    #[inline(always)]
                    |x| math::elu(isa, x),
                ),
                Some(_) => sets[0].map(
                    #[inline(always)]
                    |x| math::tanh(isa, x),
                ),
                None => {}
            }
            sets[0].store([output.as_mut_ptr().cast_const()]);
        }
    }
}
