//! Applies an epilogue to a kernel's results while they are still in registers or in L1.
#![allow(unsafe_code)]

use super::frame::Frame;
use super::isa::Isa;
use super::math;
use super::matmul::microkernel::Tile;
use super::strided::position;
use crate::compile::kernel::{Clamp, Epilogue, View};
use crate::graph::UnaryOp;

pub(super) const RELU: Clamp = [Some(0.0), None];

/// An [`Epilogue`] whose buffer ids have been resolved to slices.
#[derive(Clone, Copy, Default)]
pub(super) struct BoundEpilogue<'a> {
    pub(super) bias: Option<&'a [f32]>,
    pub(super) scale: Option<&'a [f32]>,
    pub(super) shift: Option<&'a [f32]>,
    pub(super) residual: Option<(&'a [f32], &'a View)>,
    pub(super) gate: Option<UnaryOp>,
    /// ReLU counts as a clamp. No other activation is small enough to inline into every tile.
    pub(super) clamp: Clamp,
    pub(super) other_activation: Option<UnaryOp>,
}

impl<'a> BoundEpilogue<'a> {
    #[inline(always)]
    pub(super) fn new(epilogue: &'a Epilogue, frame: &'a Frame) -> Self {
        let Epilogue { bias, scale, shift, residual, gate, activation, clamp } = epilogue;
        Self {
            bias: bias.map(|buffer| frame.buffer(buffer)),
            scale: scale.map(|buffer| frame.buffer(buffer)),
            shift: shift.map(|buffer| frame.buffer(buffer)),
            residual: residual.as_ref().map(|view| (frame.buffer(view.buffer), view)),
            gate: *gate,
            clamp: if *activation == Some(UnaryOp::Relu) { RELU } else { *clamp },
            other_activation: activation.filter(|&op| op != UnaryOp::Relu),
        }
    }

    /// Applies the whole epilogue to a part of row number `row`, from `column` on.
    #[inline(always)]
    pub(super) fn apply_to_row<I: Isa>(
        &self,
        isa: I,
        frame: &Frame,
        row: usize,
        column: usize,
        values: &mut [f32],
    ) {
        let (mut done, end) = (0, column + values.len());
        let residual = self.residual.map(|(all, starts)| (all, position(starts, frame, row)));
        let per_column = [self.bias, self.scale, self.shift];
        assert!(residual.is_none_or(|(all, start)| end <= all[start..].len()));
        assert!(per_column.iter().flatten().all(|all| end <= all.len()));
        if residual.is_some()
            || per_column.iter().any(Option::is_some)
            || self.clamp.iter().any(Option::is_some)
        {
            let residual = residual.map_or(0, |(_, start)| start);
            while done < values.len() {
                let (rest, at) = (&mut values[done..], [column + done, residual + column + done]);
                // SAFETY: the buffers were just checked.
                done += unsafe {
                    match rest.len() >= 4 * I::LANES {
                        true => self.apply_to_front::<I, 4>(isa, rest, at, 4 * I::LANES),
                        false => {
                            self.apply_to_front::<I, 1>(isa, rest, at, rest.len().min(I::LANES))
                        }
                    }
                };
            }
        }
        if let Some(op) = self.other_activation {
            math::apply_in_place(isa, op, values);
        }
    }

    /// Returns `width`.
    ///
    /// # Safety
    /// That many elements are in `values`, in the per-column buffers from `column` on, and in the
    /// residual's from `residual` on.
    #[inline(always)]
    unsafe fn apply_to_front<I: Isa, const VECTORS: usize>(
        &self,
        isa: I,
        values: &mut [f32],
        [column, residual]: [usize; 2],
        width: usize,
    ) -> usize {
        let (mut tile, row) =
            (Tile::<I, 1, VECTORS>::zeros(isa, width), [values.as_mut_ptr().cast_const()]);
        // SAFETY: passed on from the caller.
        unsafe {
            tile.combine(
                row,
                #[inline(always)]
                |_, value| value,
            );
            tile.finish(
                self,
                column,
                #[inline(always)]
                |all| [all.wrapping_add(residual)],
            );
            tile.store(row);
        }
        width
    }
}

impl<I: Isa, const ROWS: usize, const VECTORS: usize> Tile<I, ROWS, VECTORS> {
    /// Applies all of an epilogue but its `other_activation`. The tile starts at `column` in the
    /// per-column buffers, and `residual` gives its rows in the residual's buffer.
    ///
    /// # Safety
    /// The buffers have those elements.
    #[inline(always)]
    pub(super) unsafe fn finish(
        &mut self,
        epilogue: &BoundEpilogue,
        column: usize,
        residual: impl FnOnce(*const f32) -> [*const f32; ROWS],
    ) {
        let isa = self.isa;
        // SAFETY: passed on from the caller.
        unsafe {
            if let Some(bias) = epilogue.bias {
                self.combine_broadcast(
                    bias.as_ptr().add(column),
                    #[inline(always)]
                    |a, b| a + b,
                );
            }
            if let Some(scale) = epilogue.scale {
                self.combine_broadcast(
                    scale.as_ptr().add(column),
                    #[inline(always)]
                    |a, b| a * b,
                );
            }
            if let Some(shift) = epilogue.shift {
                self.combine_broadcast(
                    shift.as_ptr().add(column),
                    #[inline(always)]
                    |a, b| a + b,
                );
            }
            if let Some((all, _)) = epilogue.residual {
                let rows = residual(all.as_ptr());
                macro_rules! gated {
                    ($op:expr) => {
                        self.combine(
                            rows,
                            #[inline(always)]
                            |dy, y| math::gated(isa, $op, dy, y),
                        )
                    };
                }
                match epilogue.gate {
                    Some(UnaryOp::Tanh) => gated!(UnaryOp::Tanh),
                    Some(UnaryOp::Elu) => gated!(UnaryOp::Elu),
                    Some(_) => gated!(UnaryOp::Relu),
                    None => self.combine(
                        rows,
                        #[inline(always)]
                        |a, b| a + b,
                    ),
                }
            }
        }
        self.clamp(epilogue.clamp);
    }
}
