//! The quick way through elementwise code that has nothing but floats and their comparisons.
//!
//! It takes whole blocks. An operand is an address, so dense loads and stores copy nothing, and a
//! truth value is the float 0 or 1. The results are those of the general way, bit for bit.
#![allow(unsafe_code)]

use super::frame::Frame;
use super::isa::Isa;
use super::map::{BLOCK, Routine, specialise};
use super::math;
use super::strided::for_each_run;
use super::threads::Scratch;
use super::tile::prefetch;
use crate::compile::kernel::{Code, Instruction, MOST_INSTRUCTIONS, View};
use crate::graph::{BinaryOp, UnaryOp};
use crate::tensor::DType;
use std::marker::PhantomData;

pub(super) type Floats = [f32; BLOCK];

pub(super) fn suits(code: &Code) -> bool {
    code.len() <= MOST_INSTRUCTIONS
        && code.iter().all(|(instruction, dtype)| match (instruction, dtype) {
            (Instruction::Binary(..) | Instruction::Select(..), DType::Bool) => true,
            (Instruction::Random(_), _) => false,
            _ => *dtype == DType::F32,
        })
}

/// Code that it [`suits`], at work on one block after another.
pub(super) struct Machine<'a, I> {
    isa: I,
    routine: Routine<'a>,
    frame: &'a Frame<'a>,
    /// Per instruction, its register and where its last result is.
    registers: [*mut Floats; MOST_INSTRUCTIONS],
    results: [*const Floats; MOST_INSTRUCTIONS],
    is_warm: bool,
    scratch: PhantomData<&'a mut Scratch>,
}

impl<'a, I: Isa> Machine<'a, I> {
    pub(super) fn new(
        isa: I,
        routine: Routine<'a>,
        frame: &'a Frame<'a>,
        scratch: &'a mut Scratch,
    ) -> Self {
        let rows: &mut [Floats] = bytemuck::cast_slice_mut(scratch);
        let (count, rows) = (rows.len(), rows.as_mut_ptr());
        let mut registers = [rows; MOST_INSTRUCTIONS];
        for (place, register) in registers.iter_mut().zip(routine.registers) {
            assert!(register.index < count);
            *place = rows.wrapping_add(register.index);
        }
        let results = registers.map(<*mut Floats>::cast_const);
        Self { isa, routine, frame, registers, results, is_warm: false, scratch: PhantomData }
    }

    /// That of the last block.
    pub(super) fn result(&self, position: usize) -> &Floats {
        // SAFETY: it is a register, a part of a borrowed buffer, or vouched for by the caller.
        unsafe { &*self.results[position] }
    }

    /// Computes the block from `first` on, which follows the one before.
    ///
    /// # Safety
    /// `current` gives a store's variable, and `output` is where the last instruction may leave its
    /// result. Nothing else touches them while they are results.
    #[inline(never)]
    pub(super) unsafe fn compute(
        &mut self,
        first: usize,
        current: &[*const Floats],
        output: Option<*mut Floats>,
    ) {
        let (isa, Routine { code, registers }) = (self.isa, self.routine);
        isa.enter(
            #[inline(always)]
            || {
                for (position, (instruction, _)) in code.iter().enumerate() {
                    if let Instruction::Current(store) = *instruction {
                        self.results[position] = current[store];
                        fetch_after(current[store]);
                    } else if !(self.is_warm && registers[position].is_kept) {
                        let is_last = position + 1 == code.len() && !registers[position].is_kept;
                        let to = output.filter(|_| is_last).unwrap_or(self.registers[position]);
                        // SAFETY: no instruction has the register of one of its operands.
                        let result = self.execute(instruction, first, unsafe { &mut *to });
                        self.results[position] = result.unwrap_or(to);
                    }
                }
            },
        );
        self.is_warm = true;
    }

    /// Fills `to`, or else says where the result is already.
    #[inline(always)]
    fn execute(
        &self,
        instruction: &Instruction,
        first: usize,
        to: &mut Floats,
    ) -> Option<*const Floats> {
        match *instruction {
            Instruction::Load(ref view) => return self.load(view, first, to),
            Instruction::Binary(op, a, b) => {
                let operands = [self.result(a), self.result(b)];
                specialise!(op, OP, Add | Sub | Mul | Div | Rem | Pow | Max | Min | Equal | Less | LessEqual => {
                    each(to, operands, |[a, b]| OP.on_floats(a, b))
                });
            }
            Instruction::Select(condition, a, b) => {
                let operands = [self.result(condition), self.result(a), self.result(b)];
                each(to, operands, |[condition, a, b]| if condition != 0.0 { a } else { b });
            }
            Instruction::Unary(UnaryOp::Relu, x) => {
                each(to, [self.result(x)], |[x]| if x < 0.0 { 0.0 } else { x })
            }
            Instruction::Unary(UnaryOp::Sqrt, x) => each(to, [self.result(x)], |[x]| x.sqrt()),
            Instruction::Unary(op, x) => {
                *to = *self.result(x);
                math::apply_in_place(self.isa, op, to);
            }
            Instruction::Cast(x) => *to = *self.result(x),
            _ => to.fill(0.0),
        }
        None
    }

    #[inline(always)]
    fn load(&self, view: &View, first: usize, to: &mut Floats) -> Option<*const Floats> {
        let (source, mut whole): (&[f32], _) = (self.frame.buffer(view.buffer), None);
        for_each_run(
            view,
            self.frame,
            first,
            BLOCK,
            #[inline(always)]
            |done, run| {
                let lanes = &mut to[done..][..run.length];
                match run.stride {
                    0 => lanes.fill(source[run.start]),
                    1 if run.length == BLOCK => whole = Some(&source[run.start..][..BLOCK]),
                    1 => lanes.iter_mut().zip(&source[run.start..]).for_each(|(to, x)| *to = *x),
                    _ => (0..).zip(lanes).for_each(|(i, to)| *to = source[run.position(i)]),
                }
            },
        );
        whole.map(|floats| floats.as_ptr().cast()).inspect(|&floats| fetch_after(floats))
    }
}

/// Keeps memory busy while the block is computed.
#[inline(always)]
fn fetch_after(block: *const Floats) {
    let ahead = block.wrapping_add(2).cast::<f32>();
    (0..BLOCK).step_by(16).for_each(|line| prefetch(ahead.wrapping_add(line)));
}

#[inline(always)]
fn each<const N: usize>(to: &mut Floats, from: [&Floats; N], function: impl Fn([f32; N]) -> f32) {
    // Groups are read before they are written, so the compiler need not fear an overlap.
    const GROUP: usize = 32;
    for (index, to) in to.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
        let mut group = [0.0; GROUP];
        for (lane, result) in group.iter_mut().enumerate() {
            let mut operands = [0.0; N];
            (0..N).for_each(|operand| operands[operand] = from[operand][index * GROUP + lane]);
            *result = function(operands);
        }
        *to = group;
    }
}
