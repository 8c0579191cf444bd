//! Reductions along one axis. Threads share the other axes, and never that one.

use super::frame::Frame;
use super::isa::Isa;
use super::threads::Team;
use crate::compile::Layout;
use crate::compile::kernel::{Reduce, SplitAtAxis};
use crate::graph::{BinaryOp, ReduceOp};
use crate::tensor::DType;
use bytemuck::{Pod, cast_slice_mut};

/// Threads share the columns in runs of this length, which are whole cache lines.
const MIN_COLUMNS: usize = 64;

pub(super) fn cost(reduce: &Reduce, layout: &Layout) -> usize {
    let SplitAtAxis { outer, length, inner, .. } = reduce.input;
    [outer, length, inner].into_iter().fold(4, |cost, size| cost.saturating_mul(layout.size(size)))
}

#[inline(never)]
pub(super) fn run<I: Isa>(
    isa: I,
    reduce: &Reduce,
    frame: &Frame,
    output: &mut [u8],
    team: &mut Team,
) {
    let dtype = reduce.input.view.dtype;
    let reduction = Reduction { isa, reduce, frame };
    let Some((op, start)) = reduce.op.as_fold(dtype) else {
        return match dtype {
            DType::Bool | DType::U8 => reduction.arg_reduce::<u8>(output, team),
            DType::I32 => reduction.arg_reduce::<i32>(output, team),
            DType::I64 => reduction.arg_reduce::<i64>(output, team),
            _ => reduction.arg_reduce::<f32>(output, team),
        };
    };
    let (float, int) = (start.float(), start.int());
    match (dtype, op) {
        (DType::Bool | DType::U8, _) => {
            reduction.fold(output, team, int as u8, |a, b| op.on_ints(a.into(), b.into()) as u8);
        }
        (DType::I32, _) => {
            reduction.fold(output, team, int as i32, |a, b| op.on_ints(a.into(), b.into()) as i32);
        }
        (DType::I64, _) => reduction.fold(output, team, int, |a, b| op.on_ints(a, b)),
        (_, BinaryOp::Max) => {
            reduction.fold(output, team, float, |a, b| BinaryOp::Max.on_floats(a, b))
        }
        (_, BinaryOp::Min) => {
            reduction.fold(output, team, float, |a, b| BinaryOp::Min.on_floats(a, b))
        }
        _ => reduction.fold(output, team, float, |a, b| a + b),
    }
}

struct Reduction<'a, I> {
    isa: I,
    reduce: &'a Reduce,
    frame: &'a Frame<'a>,
}

impl<I: Isa> Reduction<'_, I> {
    /// Calls `block` with some neighbouring results, the input from their first term to their last,
    /// and the distance between its rows.
    #[inline(always)]
    fn for_each_block<T: Pod + Sync, R: Pod + Send>(
        &self,
        output: &mut [u8],
        team: &mut Team,
        block: impl Fn(&mut [R], &[T], usize) + Sync,
    ) {
        let SplitAtAxis { view: data, outer, length, inner } = &self.reduce.input;
        let [outer, length, inner] = [*outer, *length, *inner].map(|size| self.frame.size(size));
        if inner == 0 {
            return;
        }
        let data: &[T] = self.frame.elements(data);
        let output = &mut cast_slice_mut(output)[..outer * inner];
        let unit =
            if outer == 1 && inner.is_multiple_of(MIN_COLUMNS) { MIN_COLUMNS } else { inner };
        team.for_each_chunk(cost(self.reduce, self.frame), output, unit, |first, part, _| {
            self.isa.vectorize(
                #[inline(always)]
                || {
                    let (row, column) = (first / inner, first % inner);
                    for (results, row) in part.chunks_mut(inner).zip(row..) {
                        let terms = &data[row * length * inner..][..length * inner];
                        block(results, terms.get(column..).unwrap_or_default(), inner);
                    }
                },
            );
        });
    }

    fn arg_reduce<T: Pod + Sync + PartialOrd>(&self, output: &mut [u8], team: &mut Team) {
        let op: ReduceOp = self.reduce.op;
        self.for_each_block(output, team, |results: &mut [i64], block: &[T], inner| {
            for (column, result) in results.iter_mut().enumerate() {
                let values = block[column..].iter().step_by(inner).zip(0..);
                let best = values.reduce(|best, x| if op.prefers(x.0, best.0) { x } else { best });
                *result = best.map_or(0, |(_, index)| index);
            }
        });
    }

    fn fold<T: Pod + Send + Sync>(
        &self,
        output: &mut [u8],
        team: &mut Team,
        start: T,
        combine: impl Fn(T, T) -> T + Sync,
    ) {
        self.for_each_block(
            output,
            team,
            #[inline(always)]
            |results: &mut [T], block: &[T], inner| match results {
                [result] => *result = fold_slice(block, start, &combine),
                _ => {
                    results.fill(start);
                    block.chunks(inner).for_each(|row| fold_into(results, row, &combine));
                }
            },
        );
    }
}

#[inline(always)]
fn fold_into<T: Copy>(totals: &mut [T], row: &[T], combine: &impl Fn(T, T) -> T) {
    for (total, &x) in totals.iter_mut().zip(row) {
        *total = combine(*total, x);
    }
}

/// Many accumulators let the loop vectorise, and keep the rounding error of a sum low.
#[inline(always)]
pub(super) fn fold_slice<T: Copy>(values: &[T], start: T, combine: &impl Fn(T, T) -> T) -> T {
    const TOTALS: usize = 32;
    let (rows, rest) = values.as_chunks::<TOTALS>();
    let mut totals = [start; TOTALS];
    if !rows.is_empty() {
        for row in rows {
            fold_into(&mut totals, row, combine);
        }
        for level in (0..TOTALS.ilog2()).rev() {
            let (low, high) = totals.split_at_mut(1 << level);
            fold_into(low, high, combine);
        }
    }
    rest.iter().fold(totals[0], |total, &x| combine(total, x))
}
