//! Sums of columns whose terms are computed on the way. Each is added row by row.
#![allow(unsafe_code)]

use super::fast_path::{self, Machine, Spare};
use super::map::Block;
use super::{BLOCK, Routine};
use crate::backend::cpu::frame::Frame;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::threads::Crew;
use crate::compile::Layout;
use crate::compile::kernel::Sums;
use bytemuck::{cast_slice, cast_slice_mut};

pub(crate) fn cost(sums: &Sums, layout: &Layout) -> usize {
    let each = 4 * (sums.code.len() + 1);
    sums.lengths.into_iter().fold(each, |cost, size| cost.saturating_mul(layout.size(size)))
}

#[inline(never)]
pub(crate) fn run<I: Isa>(isa: I, sums: &Sums, frame: &Frame, output: &mut [u8], crew: &mut Crew) {
    let [outer, length, inner] = sums.lengths.map(|size| frame.size(size));
    let (routine, last) =
        (Routine { code: &sums.code, registers: &sums.registers }, sums.code.len() - 1);
    let output = &mut cast_slice_mut(output)[..outer * inner];
    crew.each_part(cost(sums, frame), output, inner, |start, totals, scratch| {
        totals.fill(0.0);
        let mut range = start * length..(start + totals.len()) * length;
        let mut totals = Totals { rest: totals, length, inner, row: 0, column: 0 };
        if range.len() >= BLOCK && fast_path::suits(&sums.code) {
            let mut machine = Machine::new(isa, (routine, &[last]), frame, &range, scratch);
            let mut terms = Spare([0.0; BLOCK]);
            while range.len() >= BLOCK {
                // SAFETY: the place is its own.
                unsafe { machine.compute(range.start, &[&raw mut terms.0]) };
                totals.add(isa, &terms.0);
                range.start += BLOCK;
            }
        }
        for first in range.clone().step_by(BLOCK) {
            let block = Block { frame, first, count: BLOCK.min(range.end - first) };
            block.compute(isa, routine, first == range.start, scratch);
            totals.add(isa, &cast_slice(routine.result(last, scratch))[..block.count]);
        }
    });
}

/// Where the next term goes.
struct Totals<'a> {
    rest: &'a mut [f32],
    length: usize,
    inner: usize,
    row: usize,
    column: usize,
}

impl Totals<'_> {
    #[inline(never)]
    fn add<I: Isa>(&mut self, isa: I, mut terms: &[f32]) {
        isa.enter(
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
