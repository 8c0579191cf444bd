//! Column sums fused with the elementwise code of their terms, which are added row by row.
#![allow(unsafe_code)]

use super::fast_path::{self, AlignedChunk, FastPath};
use super::map::ChunkRange;
use super::{CHUNK, Routine};
use crate::backend::cpu::frame::Frame;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::threads::Team;
use crate::compile::Layout;
use crate::compile::kernel::MapSum;
use bytemuck::{cast_slice, cast_slice_mut};

pub(crate) fn cost(sum: &MapSum, layout: &Layout) -> usize {
    let each = 4 * (sum.code.len() + 1);
    sum.lengths.into_iter().fold(each, |cost, size| cost.saturating_mul(layout.size(size)))
}

#[inline(never)]
pub(crate) fn run<I: Isa>(isa: I, sum: &MapSum, frame: &Frame, output: &mut [u8], team: &mut Team) {
    let [outer, length, inner] = sum.lengths.map(|size| frame.size(size));
    let (routine, last) =
        (Routine { code: &sum.code, registers: &sum.registers }, sum.code.len() - 1);
    let output = &mut cast_slice_mut(output)[..outer * inner];
    team.for_each_chunk(cost(sum, frame), output, inner, |start, totals, scratch| {
        totals.fill(0.0);
        let mut range = start * length..(start + totals.len()) * length;
        let mut totals = ColumnSums { rest: totals, length, inner, row: 0, column: 0 };
        if range.len() >= CHUNK && fast_path::supports(&sum.code) {
            let mut fast = FastPath::new(isa, (routine, &[last]), frame, &range, scratch);
            let mut terms = AlignedChunk([0.0; CHUNK]);
            while range.len() >= CHUNK {
                // SAFETY: `terms` is a local.
                unsafe { fast.compute(range.start, &[&raw mut terms.0]) };
                totals.add(isa, &terms.0);
                range.start += CHUNK;
            }
        }
        for first in range.clone().step_by(CHUNK) {
            let chunk = ChunkRange { frame, first, count: CHUNK.min(range.end - first) };
            chunk.compute(isa, routine, first == range.start, scratch);
            totals.add(isa, &cast_slice(routine.result(last, scratch))[..chunk.count]);
        }
    });
}

/// Where the next term goes.
struct ColumnSums<'a> {
    rest: &'a mut [f32],
    length: usize,
    inner: usize,
    row: usize,
    column: usize,
}

impl ColumnSums<'_> {
    #[inline(never)]
    fn add<I: Isa>(&mut self, isa: I, mut terms: &[f32]) {
        isa.vectorize(
            #[inline(always)]
            || {
                while !terms.is_empty() {
                    let (now, later) = terms.split_at(terms.len().min(self.inner - self.column));
                    let totals = &mut self.rest[self.column..][..now.len()];
                    totals.iter_mut().zip(now).for_each(|(total, term)| *total += term);
                    (terms, self.column) = (later, self.column + now.len());
                    if self.column == self.inner {
                        (self.column, self.row) = (0, self.row + 1);
                    }
                    if self.row == self.length {
                        (self.rest, self.row) =
                            (&mut std::mem::take(&mut self.rest)[self.inner..], 0);
                    }
                }
            },
        );
    }
}
