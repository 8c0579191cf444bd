//! Products whose elements are computed as dot products, with the vectors along `k`.
//!
//! A layer with a few outputs, such as a policy's head, would leave most lanes of a tile empty. And a
//! few rows would spend longer on transposing an unpacked weight than on using it.
#![allow(unsafe_code)]

use super::macrokernel::{IN_A, IN_OUTPUT, RowOffsets};
use super::operands::Gemm;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::narrow::{Weight, with_weight_type};
use crate::backend::cpu::simd::{load, load_masked};
use crate::backend::cpu::strided::{for_each_segment, position};
use crate::backend::cpu::threads::bump;
use crate::backend::cpu::vector::Vector;
use crate::compile::kernel::View;
use std::ops::Range;

const MAX_COLUMNS: usize = 4;
const MAX_ROWS: usize = 12;
/// The few columns are copied to the scratch memory, which bounds their length.
const MAX_COPIED: usize = 16 << 10;

/// The stride of a view that has one axis.
fn only_stride(view: &View, gemm: &Gemm) -> Option<isize> {
    match &view.axes[..] {
        [axis] => Some(gemm.frame.signed(axis.stride)),
        _ => None,
    }
}

/// Whether B is unpacked, and each of its columns is contiguous.
fn has_contiguous_columns(gemm: &Gemm) -> bool {
    gemm.matmul.unpacked.as_ref().is_some_and(|it| only_stride(&it.rows, gemm) == Some(1))
}

/// Whether this method is the faster one for the product's shape.
pub(super) fn suits<I: Isa>(gemm: &Gemm) -> bool {
    let Gemm { matmul, frame, epilogue, .. } = gemm;
    let (m, k, n) = (frame.size(matmul.whole_m), frame.size(matmul.k), frame.size(matmul.n));
    let has_few_columns = n <= MAX_COLUMNS && k * n <= MAX_COPIED;
    (has_few_columns || (m <= MAX_ROWS && has_contiguous_columns(gemm)))
        && k >= 4 * I::LANES
        && only_stride(&matmul.k_offsets, gemm) == Some(1)
        && (epilogue.scale.is_none() && epilogue.shift.is_none() && epilogue.residual.is_none())
}

struct Dots<'a> {
    gemm: &'a Gemm<'a>,
    k: usize,
    /// The block's first column of B, and the distance to the next.
    b: (*const f32, isize),
    /// It starts at the block's first column.
    bias: Option<&'a [f32]>,
}

/// Applies all of the epilogue but its `other_activation`.
///
/// # Safety
/// As for [`Gemm::run_rows`], for a product that this [`suits`].
#[inline(never)]
pub(super) unsafe fn run<I: Isa>(
    isa: I,
    gemm: &Gemm,
    matrix: usize,
    (rows, columns): (&[RowOffsets], Range<usize>),
    mut scratch: &mut [u64],
) {
    let Gemm { matmul, frame, epilogue, .. } = gemm;
    let (k, width) = (frame.size(matmul.k), columns.len());
    let b = match &matmul.unpacked {
        Some(unpacked) => {
            let (all, stride) =
                (frame.buffer::<f32>(matmul.b), frame.signed(unpacked.column_stride));
            let corner = position(&unpacked.matrices, frame, matrix);
            let start = |column: usize| {
                corner.wrapping_add_signed((columns.start + column) as isize * stride)
            };
            if has_contiguous_columns(gemm) {
                assert!([0, width - 1].into_iter().all(|column| k <= all[start(column)..].len()));
                (all[start(0)..].as_ptr(), stride)
            } else {
                let copy: &mut [f32] = bump(&mut scratch, k * width);
                for_each_segment(&unpacked.rows, frame, 0, k, |done, segment| {
                    for (column, to) in copy.chunks_exact_mut(k).enumerate() {
                        for (at, to) in to[done..][..segment.length].iter_mut().enumerate() {
                            *to = all[start(column).wrapping_add(segment.position(at))];
                        }
                    }
                });
                (copy.as_ptr(), k as isize)
            }
        }
        None => with_weight_type!(matmul.b_dtype, T => {
            // So few columns lie in one panel.
            let panel = &bytemuck::cast_slice::<_, T>(gemm.b)[matrix * k * I::PANEL..][..k * I::PANEL];
            let copy: &mut [f32] = bump(&mut scratch, k * width);
            for (to, column) in copy.chunks_exact_mut(k).zip(columns.clone()) {
                let from = panel.chunks_exact(I::PANEL);
                to.iter_mut().zip(from).for_each(|(to, row)| *to = row[column].widen());
            }
            (copy.as_ptr(), k as isize)
        }),
    };
    let first = matrix * frame.size(matmul.epilogue_stride) + columns.start;
    let dots = Dots { gemm, k, b, bias: epilogue.bias.map(|bias| &bias[first..][..width]) };
    // SAFETY: the columns were just checked or copied, and the caller vouches for the rest.
    unsafe {
        match (rows.len(), width) {
            (_, 1) => dots.run::<I, 8, 1>(isa, rows, width),
            (_, 2) => dots.run::<I, 4, 2>(isa, rows, width),
            (1, _) => dots.run::<I, 1, 8>(isa, rows, width),
            _ => dots.run::<I, 2, 4>(isa, rows, width),
        }
    }
}

impl Dots<'_> {
    /// A tile at an edge computes its last row or column several times.
    ///
    /// # Safety
    /// As for [`run`], and B has `width` columns.
    #[inline(never)]
    // Indexing by constants is what lets the compiler keep the arrays in registers.
    #[allow(clippy::needless_range_loop)]
    unsafe fn run<I: Isa, const ROWS: usize, const COLUMNS: usize>(
        &self,
        isa: I,
        rows: &[RowOffsets],
        width: usize,
    ) {
        let (Gemm { a, output, epilogue, .. }, k) = (self.gemm, self.k);
        let a = a.as_ptr().wrapping_add(self.gemm.frame.size(self.gemm.matmul.k_offsets.offset));
        let [low, high] = epilogue.clamp;
        let (low, high) = (low.unwrap_or(f32::NEG_INFINITY), high.unwrap_or(f32::INFINITY));
        isa.vectorize(
            #[inline(always)]
            || {
                for first in (0..width).step_by(COLUMNS) {
                    let (mut b, mut bias) = ([self.b.0; COLUMNS], [-0.0; COLUMNS]);
                    for column in 0..COLUMNS {
                        let own = (first + column).min(width - 1);
                        b[column] = self.b.0.wrapping_offset(own as isize * self.b.1);
                        bias[column] = self.bias.map_or(-0.0, |bias| bias[own]);
                    }
                    for rows in rows.chunks(ROWS) {
                        let mut starts = [a; ROWS];
                        for row in 0..ROWS {
                            starts[row] = a.wrapping_add(rows[row.min(rows.len() - 1)][IN_A]);
                        }
                        let mut sums = [[isa.splat(0.0); COLUMNS]; ROWS];
                        macro_rules! add_products {
                            (|$from:ident| $load:expr, $at:expr) => {
                                for row in 0..ROWS {
                                    let $from = starts[row].wrapping_add($at);
                                    // SAFETY: each row and each column has `k` elements.
                                    let x = unsafe { $load };
                                    for column in 0..COLUMNS {
                                        let $from = b[column].wrapping_add($at);
                                        // SAFETY: as above.
                                        let y = unsafe { $load };
                                        sums[row][column] = x.mul_add(y, sums[row][column]);
                                    }
                                }
                            };
                        }
                        for vector in 0..k / I::LANES {
                            add_products!(|from| load(isa, from), vector * I::LANES);
                        }
                        if let rest @ 1.. = k % I::LANES {
                            add_products!(|from| load_masked(isa, from, rest), k - rest);
                        }
                        for row in 0..ROWS {
                            let to = output
                                .as_ptr()
                                .wrapping_add(rows[row.min(rows.len() - 1)][IN_OUTPUT]);
                            for column in 0..COLUMNS {
                                let sum = sums[row][column].reduce_sum() + bias[column];
                                // These comparisons keep a NaN.
                                let sum = if sum < low { low } else { sum };
                                let sum = if sum > high { high } else { sum };
                                // SAFETY: the element is in the caller's block.
                                unsafe { *to.add((first + column).min(width - 1)) = sum };
                            }
                        }
                    }
                }
            },
        );
    }
}
