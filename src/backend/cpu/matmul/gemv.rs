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
use crate::compile::kernel::{Epilogue, MatMul};
use crate::graph::UnaryOp;

/// The independent dependency chains that it takes to hide the latency of a multiply-add.
const CHAINS: usize = 8;

pub(super) struct Gemv<'a, T> {
    pub(super) a: &'a [f32],
    /// There are whole panels for every vector of the output.
    pub(super) b: &'a [T],
    /// The bias is padded to whole vectors.
    pub(super) bias: Option<&'a [f32]>,
    /// One of those that [`has_simple_epilogue`] accepts.
    pub(super) activation: Option<UnaryOp>,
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
    let gemv = Gemv::<T> {
        a: &frame.elements(&matmul.a)[..k],
        b: &frame.buffer(matmul.b)[..k * n.next_multiple_of(I::PANEL)],
        bias: epilogue.bias.map(|bias| &frame.buffer(bias)[..padded_n]),
        activation: epilogue.activation.filter(|_| is_simple),
    };
    team.for_each_chunk(4 * k * n, &mut output[..padded_n], CHAINS * I::LANES, |first, part, _| {
        isa.vectorize(
            #[inline(always)]
            || {
                gemv.multiply(isa, first, part);
                if !is_simple {
                    let rest = BoundEpilogue { bias: None, ..BoundEpilogue::new(epilogue, frame) };
                    let length = part.len().min(n - first);
                    rest.apply_to_row(isa, frame, 0, first, &mut part[..length]);
                }
            },
        );
    });
}

impl<T: Weight> Gemv<'_, T> {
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
            for round in 0..k / SETS {
                for (index, set) in sets.iter_mut().enumerate() {
                    let at = round * SETS + index;
                    set.rank1_update(&rows, at as isize, b, at);
                }
            }
            for rest in k - k % SETS..k {
                sets[0].rank1_update(&rows, rest as isize, b, rest);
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
