//! One row times a packed matrix, as in every layer of a policy that acts on one observation.
#![allow(unsafe_code)]

use super::microkernel::Tile;
use super::operands::Panels;
use crate::backend::cpu::epilogue::{Finish, RELU};
use crate::backend::cpu::frame::Frame;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::math;
use crate::backend::cpu::threads::Crew;
use crate::compile::kernel::{Epilogue, MatMul};
use crate::graph::UnaryOp;

/// Independent sums that it takes to hide the latency of a multiply-add.
const CHAINS: usize = 8;

struct Operands<'a> {
    a: &'a [f32],
    /// Whole panels, for every vector of the output.
    b: &'a [f32],
    /// Padded to whole vectors.
    bias: Option<&'a [f32]>,
    /// Those of small policies, which are done in the registers: ReLU and tanh.
    activation: Option<UnaryOp>,
}

/// For a plain product of one row.
#[inline(always)]
pub(super) fn run<I: Isa>(
    isa: I,
    product: &MatMul,
    frame: &Frame,
    output: &mut [f32],
    crew: &mut Crew,
) {
    let (k, n) = (frame.size(product.k), frame.size(product.n));
    let padded_n = n.next_multiple_of(I::LANES);
    let Epilogue { bias, scale, shift, addend, activation, bounds } = &product.epilogue;
    let has_more = scale.is_some() || shift.is_some() || addend.is_some() || *bounds != [None; 2];
    let operands = Operands {
        a: &frame.elements(&product.a)[..k],
        b: &frame.buffer(product.b)[..k * n.next_multiple_of(I::PANEL)],
        bias: bias.map(|bias| &frame.buffer(bias)[..padded_n]),
        activation: activation
            .filter(|op| !has_more && matches!(op, UnaryOp::Relu | UnaryOp::Tanh)),
    };
    crew.each_part(4 * k * n, &mut output[..padded_n], CHAINS * I::LANES, |first, part, _| {
        isa.enter(
            #[inline(always)]
            || {
                operands.multiply(isa, first, part);
                if has_more {
                    finish(isa, &product.epilogue, frame, first, &mut part[..], n);
                } else if let Some(op) = activation.filter(|_| operands.activation.is_none()) {
                    math::apply_in_place(isa, op, part);
                }
            },
        );
    });
}

#[inline(never)]
fn finish<I: Isa>(
    isa: I,
    epilogue: &Epilogue,
    frame: &Frame,
    first: usize,
    part: &mut [f32],
    n: usize,
) {
    let (rest, length) =
        (Finish { bias: None, ..Finish::new(epilogue, frame) }, part.len().min(n - first));
    isa.enter(
        #[inline(always)]
        || rest.row(isa, frame, 0, first, &mut part[..length]),
    );
}

impl Operands<'_> {
    /// Computes whole vectors, from `first_column` on.
    #[inline(always)]
    fn multiply<I: Isa>(&self, isa: I, first_column: usize, output: &mut [f32]) {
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

    /// A narrow part has too few sums to keep the processor busy, so it takes `TURNS` sets in turn.
    #[inline(always)]
    fn part<I: Isa, const VECTORS: usize, const TURNS: usize>(
        &self,
        isa: I,
        column: usize,
        output: &mut [f32],
    ) {
        let (k, rows, output) =
            (self.a.len(), [self.a.as_ptr()], &mut output[..VECTORS * I::LANES]);
        let b = Panels { start: self.b[column * k..].as_ptr(), stride: k * I::PANEL };
        let mut sets = [Tile::<I, 1, VECTORS>::zeros(isa, VECTORS * I::LANES); TURNS];
        // SAFETY: `a` has `k` elements, and the bias and the panels span every vector of the output.
        unsafe {
            if let Some(bias) = self.bias {
                sets[0].combine(
                    [bias.as_ptr().add(column)],
                    #[inline(always)]
                    |_, bias| bias,
                );
            }
            for round in 0..k / TURNS {
                for (turn, set) in sets.iter_mut().enumerate() {
                    let at = round * TURNS + turn;
                    set.step(&rows, at as isize, b, at);
                }
            }
            for rest in k - k % TURNS..k {
                sets[0].step(&rows, rest as isize, b, rest);
            }
            for level in (0..TURNS.ilog2()).rev() {
                for turn in 0..1 << level {
                    let other = sets[turn + (1 << level)];
                    sets[turn].add(&other);
                }
            }
            match self.activation {
                Some(UnaryOp::Relu) => sets[0].clamp(RELU),
                Some(_) => sets[0].map(
                    #[inline(always)]
                    |x| math::tanh(isa, x),
                ),
                None => {}
            }
            sets[0].store([output.as_mut_ptr()]);
        }
    }
}
