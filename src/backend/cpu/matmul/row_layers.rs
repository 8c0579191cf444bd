//! Runs consecutive small layers on one row in a single call. For a policy that acts on one
//! observation, looking up each kernel's sizes and buffers would take a third of the time.
#![allow(unsafe_code)]

use super::gemv::{Gemv, has_simple_epilogue, is_wide, skips_zeros};
use crate::backend::cpu::frame::{Frame, Place};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::threads::partition::threads_for;
use crate::compile::kernel::{BufferId, Kernel, MatMul};
use crate::compile::{Layout, Program, Space};
use crate::graph::UnaryOp;
use crate::tensor::DType;
use smallvec::SmallVec;
use std::ops::Range;

/// They are kept inline, so that a new shape allocates nothing.
const MAX_LAYERS: usize = 8;

struct Layer {
    a: Place,
    b: Place,
    /// The buffer of `b`, if the layer is wide enough to skip zeros.
    wide_buffer: Option<BufferId>,
    bias: Option<Place>,
    output: Place,
    activation: Option<UnaryOp>,
}

/// The first run of such layers in a program, at one layout.
#[derive(Default)]
pub(crate) struct RowLayers {
    pub(crate) kernels: Range<usize>,
    layers: SmallVec<[Layer; MAX_LAYERS]>,
}

impl RowLayers {
    pub(crate) fn find(program: &Program, layout: &Layout, lanes: usize) -> Self {
        let layer = |kernel: &Kernel| match kernel {
            Kernel::MatMul(product) => Layer::of(product, program, layout, lanes),
            _ => None,
        };
        let first = program.kernels.iter().position(|kernel| layer(kernel).is_some());
        let Some(first) = first else { return Self::default() };
        let layers = program.kernels[first..].iter().map_while(layer).take(MAX_LAYERS);
        let layers = SmallVec::from_iter(layers);
        Self { kernels: first..first + layers.len(), layers }
    }

    #[inline(always)]
    pub(crate) fn run<I: Isa>(&self, isa: I, frame: &mut Frame) {
        isa.vectorize(
            #[inline(always)]
            || {
                for Layer { a, b, wide_buffer, bias, output, activation } in &self.layers {
                    // SAFETY: `Layer::of` has seen that the output lies in the arena, apart from the rest.
                    let (gemv, output) = unsafe {
                        let bias = bias.as_ref().map(|bias| frame.floats_at(bias).as_ref());
                        let (a, b) = (frame.floats_at(a).as_ref(), frame.floats_at(b).as_ref());
                        (
                            Gemv { a, b, bias, activation: *activation, skips_zeros: false },
                            frame.floats_at(output).as_mut(),
                        )
                    };
                    match *wide_buffer {
                        Some(b) => {
                            let skips_zeros = skips_zeros(isa, gemv.a, (b, DType::F32), frame);
                            Gemv { skips_zeros, ..gemv }.multiply_out_of_line(isa, 0, output);
                        }
                        None => gemv.multiply(isa, 0, output),
                    }
                }
            },
        );
    }
}

impl Layer {
    fn of(product: &MatMul, program: &Program, layout: &Layout, lanes: usize) -> Option<Self> {
        let MatMul { a, b, epilogue, output, .. } = product;
        let [batch, m, k, n] =
            [product.batch, product.m, product.k, product.n].map(|it| layout.size(it));
        let suits = (batch, m) == (1, 1)
            && (product.is_dense && !product.is_batch_invariant && product.b_dtype == DType::F32)
            && has_simple_epilogue(epilogue)
            && program.spaces[output.buffer] == Space::Arena
            && (k > 0 && threads_for(k.saturating_mul(4 * n), 1, 2) == 1);
        suits.then_some(())?;
        let place = |buffer, floats| Place::of(program, layout, buffer, floats);
        let (start, padded) = (layout.size(a.offset), n.next_multiple_of(lanes));
        let layer = Self {
            a: place(a.buffer, start..start + k)?,
            b: place(*b, 0..k * n.next_multiple_of(2 * lanes))?,
            wide_buffer: is_wide(k, n, lanes).then_some(*b),
            bias: epilogue.bias.map_or(Some(None), |bias| place(bias, 0..padded).map(Some))?,
            output: place(output.buffer, 0..padded)?,
            activation: epilogue.activation,
        };
        let operands = [Some(&layer.a), Some(&layer.b), layer.bias.as_ref()];
        assert!(!operands.iter().flatten().any(|operand| operand.overlaps(&layer.output)));
        Some(layer)
    }
}
