//! The quick way through elementwise code that has nothing but floats and their comparisons.
//!
//! It takes whole blocks, and translates the code into [`Step`]s. An operand is an address, so dense
//! loads and stores copy nothing. The results are those of the general way, bit for bit.
#![allow(unsafe_code)]

use super::accumulator::{self, Place, Step};
use super::{BLOCK, Routine};
use crate::backend::cpu::frame::Frame;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::math;
use crate::backend::cpu::strided::for_each_run;
use crate::backend::cpu::threads::Scratch;
use crate::compile::kernel::{Code, Instruction, MOST_INSTRUCTIONS, View};
use crate::tensor::DType;
use smallvec::SmallVec;
use std::marker::PhantomData;
use std::ops::Range;

pub(super) type Floats = [f32; BLOCK];

/// Room for results that have no place of their own.
#[repr(align(64))]
pub(super) struct Spare(pub(super) Floats);

pub(super) const MOST_RESULTS: usize = 8;
/// Fewer elements are likely to be in the cache already.
const FEWEST_FETCHED: usize = 8 << 10;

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
    scratch: (*mut Floats, PhantomData<&'a mut Scratch>),
    /// Where each instruction's value is, and then where each result goes.
    places: [*mut f32; MOST_INSTRUCTIONS + MOST_RESULTS],
    /// The dense loads, each with its position and its elements.
    streams: SmallVec<[(usize, &'a [f32]); MOST_INSTRUCTIONS]>,
    /// The position of each [`Instruction::Current`], with its store.
    currents: SmallVec<[[u8; 2]; MOST_INSTRUCTIONS]>,
    steps: SmallVec<[Step; 3 * MOST_INSTRUCTIONS + 2 * MOST_RESULTS]>,
    /// The instructions that are no step, each with the number of steps before it.
    others: SmallVec<[[u8; 2]; MOST_INSTRUCTIONS]>,
}

impl<'a, I: Isa> Machine<'a, I> {
    /// `results` are the positions of those that are stored, and `range` the elements to come.
    pub(super) fn new(
        isa: I,
        (routine, results): (Routine<'a>, &[usize]),
        frame: &'a Frame<'a>,
        range: &Range<usize>,
        scratch: &'a mut Scratch,
    ) -> Self {
        let rows: &mut [Floats] = bytemuck::cast_slice_mut(scratch);
        assert!(routine.registers.iter().all(|register| register.index < rows.len()));
        let mut machine = Self {
            isa,
            routine,
            frame,
            scratch: (rows.as_mut_ptr(), PhantomData),
            places: [std::ptr::null_mut(); MOST_INSTRUCTIONS + MOST_RESULTS],
            streams: SmallVec::new(),
            currents: SmallVec::new(),
            steps: SmallVec::new(),
            others: SmallVec::new(),
        };
        machine.translate(results, range);
        machine
    }

    fn register(&self, position: usize) -> *mut Floats {
        self.scratch.0.wrapping_add(self.routine.registers[position].index)
    }

    fn translate(&mut self, results: &[usize], range: &Range<usize>) {
        let Routine { code, registers } = self.routine;
        let mut last_uses = [0; MOST_INSTRUCTIONS];
        for (position, (instruction, _)) in code.iter().enumerate() {
            instruction.operands().for_each(|operand| last_uses[operand] = position);
        }
        let is_read_after = |result: usize, position: usize| {
            let mut uses = code.iter().zip(last_uses);
            uses.any(|((own, _), last)| {
                last > position && matches!(*own, Instruction::Current(store) if store == result)
            })
        };
        // The running value, while its register lacks it, and the results that have been stored.
        let (mut held, mut stored) = (None, [false; MOST_RESULTS]);
        for (position, (instruction, _)) in code.iter().enumerate() {
            self.places[position] = self.register(position).cast();
            let fetch = (range.len() >= FEWEST_FETCHED).then_some(Step::Fetch(position as Place));
            match instruction {
                Instruction::Current(store) => {
                    self.steps.extend(fetch);
                    self.currents.push([position as u8, *store as u8]);
                    continue;
                }
                _ if registers[position].is_kept => {
                    self.execute(position, range.start);
                    continue;
                }
                Instruction::Load(view) if self.is_dense(view) => {
                    self.steps.extend(fetch);
                    self.streams.push((position, self.frame.elements(view)));
                    continue;
                }
                _ => {}
            }
            let step = as_step(instruction, held);
            if let Some(held) = held {
                let uses = instruction.operands().filter(|&operand| operand == held).count();
                let is_owed = (0..).zip(results).any(|(at, &own)| own == held && !stored[at]);
                let is_taken = step.is_some_and(|(taken, _)| taken == held);
                if last_uses[held] > position || uses > usize::from(is_taken) || is_owed {
                    self.steps.push(Step::Store(held as Place));
                }
            }
            let Some((taken, step)) = step else {
                self.others.push([self.steps.len() as u8, position as u8]);
                self.steps.extend(fetch.filter(|_| matches!(instruction, Instruction::Load(_))));
                held = None;
                continue;
            };
            self.steps.extend((held != Some(taken)).then_some(Step::Load(taken as Place)));
            self.steps.push(step);
            held = Some(position);
            for (result, _) in results.iter().enumerate().filter(|result| *result.1 == position) {
                stored[result] = !is_read_after(result, position);
                let place = (MOST_INSTRUCTIONS + result) as Place;
                self.steps.extend(stored[result].then_some(Step::Store(place)));
            }
        }
        // Nothing is read after the last step, so its results have been stored.
        for (result, &position) in results.iter().enumerate().filter(|result| !stored[result.0]) {
            let place = (MOST_INSTRUCTIONS + result) as Place;
            self.steps.extend([Step::Load(position as Place), Step::Store(place)]);
        }
    }

    fn is_dense(&self, view: &View) -> bool {
        matches!(view.axes[..], [axis] if self.frame.signed(axis.stride) == 1)
    }

    /// Computes the block from `first` on, which follows the one before.
    ///
    /// # Safety
    /// There is a place for each result, which is also where [`Instruction::Current`] finds its
    /// variable. Nothing else touches them meanwhile.
    #[inline(never)]
    pub(super) unsafe fn compute(&mut self, first: usize, results: &[*mut Floats]) {
        for (result, &place) in results.iter().enumerate() {
            self.places[MOST_INSTRUCTIONS + result] = place.cast();
        }
        for index in 0..self.currents.len() {
            let [position, store] = self.currents[index].map(usize::from);
            self.places[position] = results[store].cast();
        }
        for index in 0..self.streams.len() {
            let (position, elements) = self.streams[index];
            self.places[position] = elements[first..][..BLOCK].as_ptr().cast_mut();
        }
        let mut done = 0;
        for index in 0..=self.others.len() {
            let other = self.others.get(index).map(|other| other.map(usize::from));
            let end = other.map_or(self.steps.len(), |[before, _]| before);
            if end > done {
                // SAFETY: a place is a register, a part of a borrowed buffer, or the caller's. Only
                // registers and results are stored to.
                unsafe { accumulator::run(self.isa, &self.steps[done..end], &self.places) };
            }
            if let Some([_, position]) = other {
                self.execute(position, first);
            }
            done = end;
        }
    }

    /// Does an instruction that is no step.
    #[inline(never)]
    fn execute(&mut self, position: usize, first: usize) {
        // SAFETY: no instruction has the register of one of its operands.
        let to = unsafe { &mut *self.register(position) };
        // SAFETY: as in `compute`.
        let value = |operand: usize| unsafe { &*self.places[operand].cast::<Floats>() };
        let mut elsewhere = None;
        self.isa.enter(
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
        self.places[position] = elsewhere.unwrap_or(to.as_mut_ptr());
    }

    /// Fills `to`, or else says where the block is already.
    #[inline(always)]
    fn load(&self, view: &View, first: usize, to: &mut Floats) -> Option<*mut f32> {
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
        whole.map(|floats| floats.as_ptr().cast_mut())
    }
}

/// The step that does an instruction, with the operand that it takes as the running value.
fn as_step(instruction: &Instruction, held: Option<usize>) -> Option<(usize, Step)> {
    match *instruction {
        Instruction::Unary(op, x) => Some((x, Step::unary(op)?)),
        Instruction::Select(condition, a, b) => {
            Some((condition, Step::Select(a as Place, b as Place)))
        }
        Instruction::Binary(op, a, b) => {
            let reversed = Step::binary(op, false, a as Place).filter(|_| held == Some(b));
            reversed
                .map(|step| (b, step))
                .or(Step::binary(op, true, b as Place).map(|step| (a, step)))
        }
        _ => None,
    }
}
