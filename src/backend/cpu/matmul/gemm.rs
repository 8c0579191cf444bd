//! One thread's share of a product: the loops over `k` and `n` around the macro-kernel.
#![allow(unsafe_code)]

use super::dots;
use super::macrokernel::{
    IN_OUTPUT, IN_RESIDUAL, KC, MR, MacroKernel, NextPanels, RowOffsets, UNIT_STRIDES, nr,
};
use super::microkernel::RUN;
use super::operands::Gemm;
use super::pack_block::{pack_a, pack_b, widen_b};
use super::panels::Panels;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::math;
use crate::backend::cpu::narrow::with_weight_type;
use crate::backend::cpu::strided::{for_each_segment, position};
use crate::backend::cpu::threads::partition::share_of;
use crate::backend::cpu::threads::{Scratch, bump};
use crate::compile::Layout;
use crate::compile::kernel::MatMul;
use crate::graph::UnaryOp;
use crate::tensor::DType;
use half::{bf16, f16};
use std::ops::Range;

/// A block of A stays in L2, and a strip of B in L1.
pub(super) const MC: usize = 36 * MR;
pub(super) const NC: usize = 512;
/// Operands [packed on the fly](super::pack_block) take smaller blocks, to fit the scratch memory.
const PACKING_NC: usize = 128;
const PACKING_KC: usize = 256;

/// Up to this many rows, each tile widens a narrow B for itself. With more, they share a wide copy.
const MAX_ROWS_IN_REGISTERS: usize = 6 * MR;

/// This many floats are taken to be in L2 already, so they are not prefetched.
const MAX_CACHED: usize = 32 << 10;

/// The widest strips never fit L1, so their blocks are longer, and pass over the output less often.
const fn kc<I: Isa>() -> usize {
    if I::LANES == 16 { KC } else { 320 }
}

pub(crate) fn cost(matmul: &MatMul, layout: &Layout) -> usize {
    // With few rows, reading B takes longer than the arithmetic.
    let rows = layout.size(matmul.m).max(4);
    let is_transcendental = matmul.epilogue.activation.is_some_and(|op| op != UnaryOp::Relu);
    let each = layout.size(matmul.k).saturating_add(if is_transcendental { 24 } else { 4 });
    let columns = layout.size(matmul.n).next_multiple_of(16);
    [layout.size(matmul.batch), each, columns].into_iter().fold(rows, usize::saturating_mul)
}

impl Gemm<'_> {
    /// # Safety
    /// The ranges are within the sizes, and nothing else touches that block of the output.
    pub(super) unsafe fn run_block<I: Isa>(
        &self,
        isa: I,
        matrix: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        scratch: &mut Scratch,
    ) {
        let mut scratch = scratch.as_flattened_mut();
        let rows = self.row_starts(rows, columns.start, bump(&mut scratch, MC));
        // SAFETY: passed on from the caller.
        unsafe { self.run_rows(isa, matrix, rows, columns, scratch) }
    }

    /// # Safety
    /// As for [`run_block`](Self::run_block), with at most [`MC`] rows of the matrix. Their offsets
    /// in the output and the residual are those of the first of the columns.
    pub(super) unsafe fn run_rows<I: Isa>(
        &self,
        isa: I,
        matrix: usize,
        rows: &[RowOffsets],
        columns: Range<usize>,
        scratch: &mut [u64],
    ) {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.takes_dots {
                true => dots::run(isa, self, matrix, (rows, columns.clone()), scratch),
                false => self.run_tiles(isa, matrix, rows, columns.clone(), scratch),
            }
        }
        let Some(op) = self.epilogue.other_activation else { return };
        for joined in rows.chunk_by(|row, next| row[IN_OUTPUT] + columns.len() == next[IN_OUTPUT]) {
            // SAFETY: these rows are in the caller's block.
            math::apply_in_place(isa, op, unsafe {
                self.output.part(joined[0][IN_OUTPUT], joined.len() * columns.len())
            });
        }
    }

    /// # Safety
    /// As for [`run_rows`](Self::run_rows).
    unsafe fn run_tiles<I: Isa>(
        &self,
        isa: I,
        matrix: usize,
        rows: &[RowOffsets],
        columns: Range<usize>,
        mut scratch: &mut [u64],
    ) {
        let Self { matmul, frame, epilogue, .. } = self;
        let (k, n) = (frame.size(matmul.k), frame.size(matmul.n));
        let table: &mut [isize] = bump(&mut scratch, KC);
        let first_column = matrix * frame.size(matmul.epilogue_stride);
        let packs_b = matmul.unpacked.is_some();
        // A narrow B is widened a strip at a time. `k` is blocked as for `f32`, so the sums are too.
        let widens_b = matmul.b_dtype != DType::F32;
        let (max_kc, max_nc) = match (packs_b, widens_b) {
            (true, _) => (PACKING_KC, PACKING_NC),
            (_, true) => (kc::<I>(), nr::<I>()),
            _ => (kc::<I>(), NC),
        };
        let (panels, tiles, packed_rows): (&mut [f32], &mut [[f32; MR]], &mut [RowOffsets]) = (
            bump(&mut scratch, usize::from(packs_b || widens_b) * max_kc * max_nc),
            bump(&mut scratch, usize::from(self.packs_a) * PACKING_KC * MC / MR),
            bump(&mut scratch, usize::from(self.packs_a) * rows.len()),
        );
        let is_cached = k * n <= MAX_CACHED;
        let k_blocks = k.div_ceil(max_kc).max(1);
        for k_block in 0..k_blocks {
            let k_range = share_of(&(0..k), RUN, k_blocks, k_block);
            let (first, mut strides) = self.strides(&k_range, table);
            let (kc, mut a, mut rows) =
                (k_range.len(), self.a.as_ptr().wrapping_offset(first), rows);
            if self.packs_a && k > 0 {
                let tiles = &mut tiles[..rows.len().div_ceil(MR) * kc];
                pack_a(isa, self.a, rows, (first, strides), tiles);
                for (index, (packed, row)) in packed_rows.iter_mut().zip(rows).enumerate() {
                    let tile = index - index % MR;
                    *packed = [tile * kc + index % MR, row[IN_OUTPUT], row[IN_RESIDUAL]];
                }
                (a, rows) = (tiles.as_ptr().cast(), &*packed_rows);
                table[..kc].fill(MR as isize);
                strides = &table[..kc];
            }
            for start in columns.clone().step_by(max_nc) {
                let part = start..columns.end.min(start + max_nc);
                let packed = |column: usize, row: usize| {
                    let place =
                        (matrix * n.next_multiple_of(I::PANEL) + column) * k + row * I::PANEL;
                    self.packed_b(place, k * I::PANEL)
                };
                let is_full = part.len() > nr::<I>() - I::LANES;
                let widens_in_registers =
                    widens_b && is_full && rows.len() <= MAX_ROWS_IN_REGISTERS;
                let b = match (&matmul.unpacked, self.ldb) {
                    (None, _) if widens_b && !widens_in_registers => {
                        let (from, count) =
                            (packed(start, k_range.start), part.len().div_ceil(I::PANEL));
                        let to = &mut panels[..count * kc * I::PANEL];
                        // SAFETY: those panels of B have these rows.
                        with_weight_type!(matmul.b_dtype, T => unsafe {
                            widen_b::<I, T>(isa, from, kc, to)
                        });
                        Panels { start: panels.as_ptr(), stride: kc * I::PANEL }
                    }
                    (None, _) => packed(start, k_range.start),
                    (Some(unpacked), Some(_)) => {
                        let corner = position(&unpacked.matrices, frame, matrix)
                            .wrapping_add(position(&unpacked.rows, frame, k_range.start))
                            .wrapping_add(start);
                        let start = frame.buffer::<f32>(matmul.b).as_ptr().wrapping_add(corner);
                        Panels { start, stride: I::PANEL }
                    }
                    (Some(unpacked), None) => {
                        if k > 0 {
                            pack_b(isa, (unpacked, frame), matrix, [&k_range, &part], panels);
                        }
                        Panels { start: panels.as_ptr(), stride: kc * I::PANEL }
                    }
                };
                let length = kc * I::PANEL * matmul.b_dtype.size() / size_of::<f32>();
                let next_panels = NextPanels {
                    panels: packed(start + nr::<I>(), k_range.start),
                    length: if packs_b || is_cached { 0 } else { length },
                    // After the last strip comes the first one's next `k` block, or the next
                    // task's.
                    last: (k_range.end < k && part.end == columns.end)
                        .then(|| packed(columns.start, k_range.end).start),
                };
                let block = MacroKernel {
                    a,
                    rows,
                    strides,
                    b,
                    ldb: self.ldb.unwrap_or(I::PANEL as isize),
                    next_panels,
                    is_output_cold: frame.size(matmul.m) * n > MAX_CACHED,
                    output: self.output.as_ptr(),
                    columns: part.start - columns.start..part.end - columns.start,
                    accumulates: k_block > 0,
                    epilogue: (k_range.end == k)
                        .then_some((epilogue, first_column + columns.start)),
                };
                // SAFETY: the views were checked, and the caller vouches for the ranges.
                unsafe {
                    match matmul.b_dtype {
                        DType::BF16 if widens_in_registers => block.run_narrow::<I, bf16>(isa),
                        DType::F16 if widens_in_registers => block.run_narrow::<I, f16>(isa),
                        _ => block.run(isa),
                    }
                }
            }
        }
    }

    /// The panels of a packed B from this element on, `stride` elements apart. The result counts in
    /// floats whatever B's type, since panels have an even number of elements.
    #[inline(always)]
    pub(super) fn packed_b(&self, place: usize, stride: usize) -> Panels {
        let width = self.matmul.b_dtype.size();
        let start = self.b.as_ptr().wrapping_add(place * width).cast();
        Panels { start, stride: stride * width / size_of::<f32>() }
    }

    /// The offset of the first of these elements in a row of A, and the step from each to the next.
    fn strides<'a>(&self, k_range: &Range<usize>, table: &'a mut [isize]) -> (isize, &'a [isize]) {
        if k_range.is_empty() || self.matmul.is_dense {
            return (k_range.start as isize, &UNIT_STRIDES[..k_range.len()]);
        }
        let (mut first, mut last) = (0, 0usize);
        let view = &self.matmul.k_offsets;
        for_each_segment(view, self.frame, k_range.start, k_range.len(), |done, segment| {
            match done.checked_sub(1) {
                Some(before) => table[before] = segment.start.wrapping_sub(last) as isize,
                None => first = segment.start as isize,
            }
            table[done..][..segment.length].fill(segment.stride);
            last = segment.position(segment.length - 1);
        });
        (first, &table[..k_range.len()])
    }

    fn row_starts<'a>(
        &self,
        rows: Range<usize>,
        column: usize,
        starts: &'a mut [RowOffsets],
    ) -> &'a [RowOffsets] {
        let starts = &mut starts[..rows.len()];
        let residual = self.epilogue.residual.map(|residual| residual.1);
        let views = [(&self.matmul.a, 0), (&self.matmul.output, column)];
        for (which, (view, shift)) in
            views.into_iter().chain(residual.map(|view| (view, column))).enumerate()
        {
            for_each_segment(view, self.frame, rows.start, rows.len(), |done, segment| {
                let mut at = segment.start.wrapping_add(shift);
                for start in &mut starts[done..][..segment.length] {
                    (start[which], at) = (at, at.wrapping_add_signed(segment.stride));
                }
            });
        }
        starts
    }
}
