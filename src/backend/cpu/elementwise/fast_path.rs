//! The fast path for elementwise code that has only `f32` values and their comparisons.
//!
//! It takes whole chunks, and translates the code into [`MicroOp`]s. An operand is an address, so
//! dense loads and stores copy nothing. The results equal the general interpreter's bit for bit.
#![allow(unsafe_code)]

use super::accumulator::{self, AddressId, MicroOp};
use super::{CHUNK, Routine};
use crate::backend::cpu::frame::Frame;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::math;
use crate::backend::cpu::strided::for_each_segment;
use crate::backend::cpu::threads::Scratch;
use crate::compile::kernel::{Code, Instruction, MAX_INSTRUCTIONS, View};
use crate::tensor::DType;
use smallvec::SmallVec;
use std::marker::PhantomData;
use std::ops::Range;

pub(super) type FloatChunk = [f32; CHUNK];

/// Holds a result that cannot be written straight to its destination.
#[repr(align(64))]
pub(super) struct AlignedChunk(pub(super) FloatChunk);

pub(super) const MAX_RESULTS: usize = 8;
/// Fewer elements are likely to be in the cache already, so they are not prefetched.
const MIN_PREFETCHED: usize = 8 << 10;

pub(super) fn supports(code: &Code) -> bool {
    code.len() <= MAX_INSTRUCTIONS
        && code.iter().all(|(instruction, dtype)| match (instruction, dtype) {
            (Instruction::Binary(..) | Instruction::Select(..), DType::Bool) => true,
            (Instruction::Random(_), _) => false,
            _ => *dtype == DType::F32,
        })
}

/// Code that the fast path [`supports`], translated to run on one chunk after another.
pub(super) struct FastPath<'a, I> {
    isa: I,
    routine: Routine<'a>,
    frame: &'a Frame<'a>,
    scratch: (*mut FloatChunk, PhantomData<&'a mut Scratch>),
    /// Where each instruction's value is, and then where each result goes.
    addresses: [*mut f32; MAX_INSTRUCTIONS + MAX_RESULTS],
    dense_loads: SmallVec<[(usize, &'a [f32]); MAX_INSTRUCTIONS]>,
    /// The position of each [`Instruction::Current`], with its store.
    currents: SmallVec<[[u8; 2]; MAX_INSTRUCTIONS]>,
    ops: SmallVec<[MicroOp; 3 * MAX_INSTRUCTIONS + 2 * MAX_RESULTS]>,
    /// The instructions that have no micro-op, each with the number of micro-ops before it.
    slow_ops: SmallVec<[[u8; 2]; MAX_INSTRUCTIONS]>,
}

impl<'a, I: Isa> FastPath<'a, I> {
    /// `results` are the instructions that are stored, and `range` is the elements to come.
    pub(super) fn new(
        isa: I,
        (routine, results): (Routine<'a>, &[usize]),
        frame: &'a Frame<'a>,
        range: &Range<usize>,
        scratch: &'a mut Scratch,
    ) -> Self {
        let rows: &mut [FloatChunk] = bytemuck::cast_slice_mut(scratch);
        assert!(routine.registers.iter().all(|register| register.index < rows.len()));
        let mut fast = Self {
            isa,
            routine,
            frame,
            scratch: (rows.as_mut_ptr(), PhantomData),
            addresses: [std::ptr::null_mut(); MAX_INSTRUCTIONS + MAX_RESULTS],
            dense_loads: SmallVec::new(),
            currents: SmallVec::new(),
            ops: SmallVec::new(),
            slow_ops: SmallVec::new(),
        };
        fast.translate(results, range);
        fast
    }

    fn register(&self, position: usize) -> *mut FloatChunk {
        self.scratch.0.wrapping_add(self.routine.registers[position].index)
    }

    fn translate(&mut self, results: &[usize], range: &Range<usize>) {
        let Routine { code, registers } = self.routine;
        let mut last_uses = [0; MAX_INSTRUCTIONS];
        for (position, (instruction, _)) in code.iter().enumerate() {
            instruction.operands().for_each(|operand| last_uses[operand] = position);
        }
        let is_read_after = |result: usize, position: usize| {
            let mut uses = code.iter().zip(last_uses);
            uses.any(|((own, _), last)| {
                last > position && matches!(*own, Instruction::Current(store) if store == result)
            })
        };
        // `held` is the instruction whose value is only in the accumulator.
        let (mut held, mut stored) = (None, [false; MAX_RESULTS]);
        for (position, (instruction, _)) in code.iter().enumerate() {
            self.addresses[position] = self.register(position).cast();
            let prefetch =
                (range.len() >= MIN_PREFETCHED).then_some(MicroOp::Prefetch(position as AddressId));
            match instruction {
                Instruction::Current(store) => {
                    self.ops
                        .extend(prefetch.map(|_| MicroOp::PrefetchToWrite(position as AddressId)));
                    self.currents.push([position as u8, *store as u8]);
                    continue;
                }
                _ if registers[position].is_dedicated => {
                    self.execute(position, range.start);
                    continue;
                }
                Instruction::Load(view) if self.is_dense(view) => {
                    self.ops.extend(prefetch);
                    self.dense_loads.push((position, self.frame.elements(view)));
                    continue;
                }
                _ => {}
            }
            let micro_op = as_micro_op(instruction, held);
            if let Some(held) = held {
                let uses = instruction.operands().filter(|&operand| operand == held).count();
                let is_owed = (0..).zip(results).any(|(at, &own)| own == held && !stored[at]);
                let is_taken = micro_op.is_some_and(|(taken, _)| taken == held);
                if last_uses[held] > position || uses > usize::from(is_taken) || is_owed {
                    self.ops.push(MicroOp::Store(held as AddressId));
                }
            }
            let Some((taken, micro_op)) = micro_op else {
                self.slow_ops.push([self.ops.len() as u8, position as u8]);
                self.ops.extend(prefetch.filter(|_| matches!(instruction, Instruction::Load(_))));
                held = None;
                continue;
            };
            self.ops.extend((held != Some(taken)).then_some(MicroOp::Load(taken as AddressId)));
            self.ops.push(micro_op);
            held = Some(position);
            for (result, _) in results.iter().enumerate().filter(|result| *result.1 == position) {
                stored[result] = !is_read_after(result, position);
                let address = (MAX_INSTRUCTIONS + result) as AddressId;
                self.ops.extend(stored[result].then_some(MicroOp::Store(address)));
            }
        }
        // Nothing is read after the last micro-op, so its results have been stored.
        for (result, &position) in results.iter().enumerate().filter(|result| !stored[result.0]) {
            let address = (MAX_INSTRUCTIONS + result) as AddressId;
            self.ops.extend([MicroOp::Load(position as AddressId), MicroOp::Store(address)]);
        }
    }

    fn is_dense(&self, view: &View) -> bool {
        matches!(view.axes[..], [axis] if self.frame.signed(axis.stride) == 1)
    }

    /// Computes the chunk that starts at `first`, which follows the previous one.
    ///
    /// # Safety
    /// There is an address for each result, which is also where [`Instruction::Current`] finds its
    /// variable. Nothing else touches those chunks meanwhile.
    #[inline(never)]
    pub(super) unsafe fn compute(&mut self, first: usize, results: &[*mut FloatChunk]) {
        for (result, &address) in results.iter().enumerate() {
            self.addresses[MAX_INSTRUCTIONS + result] = address.cast();
        }
        for index in 0..self.currents.len() {
            let [position, store] = self.currents[index].map(usize::from);
            self.addresses[position] = results[store].cast();
        }
        for index in 0..self.dense_loads.len() {
            let (position, elements) = self.dense_loads[index];
            self.addresses[position] = elements[first..][..CHUNK].as_ptr().cast_mut();
        }
        let mut done = 0;
        for index in 0..=self.slow_ops.len() {
            let other = self.slow_ops.get(index).map(|other| other.map(usize::from));
            let end = other.map_or(self.ops.len(), |[before, _]| before);
            if end > done {
                // SAFETY: an address is a register, a part of a borrowed buffer, or the caller's.
                // Only registers and results are stored to.
                unsafe { accumulator::run(self.isa, &self.ops[done..end], &self.addresses) };
            }
            if let Some([_, position]) = other {
                self.execute(position, first);
            }
            done = end;
        }
    }

    /// Executes an instruction that has no micro-op.
    #[inline(never)]
    fn execute(&mut self, position: usize, first: usize) {
        // SAFETY: no instruction has the register of one of its operands.
        let to = unsafe { &mut *self.register(position) };
        // SAFETY: as in `compute`.
        let value = |operand: usize| unsafe { &*self.addresses[operand].cast::<FloatChunk>() };
        let mut elsewhere = None;
        self.isa.vectorize(
            #[inline(always)]
            || match self.routine.code[position].0 {
                Instruction::Load(ref view) => elsewhere = self.load(view, first, to),
                Instruction::Binary(op, a, b) => {
                    let pairs = value(a).iter().zip(value(b));
                    to.iter_mut().zip(pairs).for_each(|(to, (&a, &b))| *to = op.on_floats(a, b));
                }
                Instruction::Unary(op, x) => {
                    *to = *value(x);
                    math::apply_in_place(self.isa, op, to);
                }
                Instruction::Cast(x) => *to = *value(x),
                _ => to.fill(0.0),
            },
        );
        self.addresses[position] = elsewhere.unwrap_or(to.as_mut_ptr());
    }

    /// Fills `to`, or returns the chunk's address if it is contiguous in its buffer.
    #[inline(always)]
    fn load(&self, view: &View, first: usize, to: &mut FloatChunk) -> Option<*mut f32> {
        let (source, mut whole): (&[f32], _) = (self.frame.buffer(view.buffer), None);
        for_each_segment(
            view,
            self.frame,
            first,
            CHUNK,
            #[inline(always)]
            |done, segment| {
                let lanes = &mut to[done..][..segment.length];
                match segment.stride {
                    0 => lanes.fill(source[segment.start]),
                    1 if segment.length == CHUNK => whole = Some(&source[segment.start..][..CHUNK]),
                    1 => {
                        lanes.iter_mut().zip(&source[segment.start..]).for_each(|(to, x)| *to = *x)
                    }
                    _ => (0..).zip(lanes).for_each(|(i, to)| *to = source[segment.position(i)]),
                }
            },
        );
        whole.map(|floats| floats.as_ptr().cast_mut())
    }
}

/// The micro-op for an instruction, with the operand that has to be in the accumulator.
fn as_micro_op(instruction: &Instruction, held: Option<usize>) -> Option<(usize, MicroOp)> {
    match *instruction {
        Instruction::Unary(op, x) => Some((x, MicroOp::unary(op)?)),
        Instruction::Select(condition, a, b) => {
            Some((condition, MicroOp::Select(a as AddressId, b as AddressId)))
        }
        Instruction::Binary(op, a, b) => {
            let reversed = MicroOp::binary(op, false, a as AddressId).filter(|_| held == Some(b));
            reversed
                .map(|micro_op| (b, micro_op))
                .or(MicroOp::binary(op, true, b as AddressId).map(|micro_op| (a, micro_op)))
        }
        _ => None,
    }
}
