//! The map kernel, and the interpreter that handles every type.
#![allow(unsafe_code)]

use super::fast_path::{self, AlignedChunk, FastPath, FloatChunk};
use super::{CHUNK, ChunkRegister, Routine, copy, start_in_row};
use crate::backend::cpu::frame::Frame;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::math;
use crate::backend::cpu::strided::for_each_segment;
use crate::backend::cpu::threads::{Scratch, SharedOutput, Team};
use crate::compile::Layout;
use crate::compile::kernel::{Code, Instruction, Map, SizeId, View};
use crate::graph::{BinaryOp, Scalar, mix, round_to, uniform, wrap_to};
use crate::tensor::DType;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};

pub(crate) fn cost(count: SizeId, code: &Code, layout: &Layout) -> usize {
    layout.size(count).saturating_mul(4 * (code.len() + 1))
}

#[inline(never)]
pub(crate) fn run<I: Isa>(isa: I, map: &Map, frame: &Frame, output: &mut [u8], team: &mut Team) {
    let cost = cost(map.count, &map.code, frame);
    if map.code.len() == 1 && copy::try_run(isa, map, frame, output, (team, cost)) {
        return;
    }
    let (count, output) = (frame.size(map.count), SharedOutput::new(output));
    let routine = Routine { code: &map.code, registers: &map.registers };
    team.for_each_range(cost, count, CHUNK, |mut range, scratch| {
        if range.len() >= CHUNK && map.output.dtype == DType::F32 && fast_path::supports(&map.code)
        {
            let (results, mut spare) = ([map.code.len() - 1], AlignedChunk([0.0; CHUNK]));
            let mut fast = FastPath::new(isa, (routine, &results), frame, &range, scratch);
            while range.len() >= CHUNK {
                let chunk = ChunkRange { frame, first: range.start, count: CHUNK };
                chunk.compute_floats(isa, &mut fast, (&map.output, &output), &mut spare);
                range.start += CHUNK;
            }
        }
        for first in range.clone().step_by(CHUNK) {
            let chunk = ChunkRange { frame, first, count: CHUNK.min(range.end - first) };
            chunk.compute(isa, routine, first == range.start, scratch);
            let result = routine.result(map.code.len() - 1, scratch);
            isa.vectorize(
                #[inline(always)]
                || chunk.store(&map.output, result, &output),
            );
        }
    });
}

/// A map's output. Its view has no element twice, so no two chunks write the same element.
type Destination<'a> = SharedOutput<'a, u8>;

#[derive(Clone, Copy)]
pub(super) struct ChunkRange<'a> {
    pub(super) frame: &'a Frame<'a>,
    pub(super) first: usize,
    pub(super) count: usize,
}

impl ChunkRange<'_> {
    #[inline(always)]
    fn compute_floats<I: Isa>(
        self,
        isa: I,
        fast: &mut FastPath<I>,
        (view, to): (&View, &Destination),
        spare: &mut AlignedChunk,
    ) {
        let mut place = None;
        for_each_segment(view, self.frame, self.first, CHUNK, |_, segment| {
            if segment.stride == 1 && segment.length == CHUNK {
                // SAFETY: see `Destination`.
                let bytes =
                    unsafe { to.part(segment.start * size_of::<f32>(), size_of::<FloatChunk>()) };
                place = Some(std::ptr::from_mut(bytemuck::from_bytes_mut::<FloatChunk>(bytes)));
            }
        });
        // SAFETY: see `Destination`.
        unsafe { fast.compute(self.first, &[place.unwrap_or(&raw mut spare.0)]) };
        if place.is_none() {
            isa.vectorize(
                #[inline(always)]
                || self.store_as(view, &spare.0, to, |x: f32| x),
            );
        }
    }

    /// Fills each instruction's register. The caller fills those of [`Instruction::Current`].
    #[inline(never)]
    pub(super) fn compute<I: Isa>(
        self,
        isa: I,
        routine: Routine,
        is_first: bool,
        scratch: &mut Scratch,
    ) {
        isa.vectorize(
            #[inline(always)]
            || {
                for (position, register) in routine.registers.iter().enumerate() {
                    if is_first || !register.is_dedicated {
                        self.execute(isa, routine, position, scratch);
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn execute<I: Isa>(self, isa: I, routine: Routine, position: usize, scratch: &mut Scratch) {
        let Routine { code, registers } = routine;
        let ((instruction, dtype), own) = (&code[position], registers[position].index);
        let (below, rest) = scratch.split_at_mut(own);
        let (result, above) = rest.split_at_mut(1);
        let result = &mut result[0][start_in_row(own, *dtype)..];
        let operand = |position: usize| {
            let row = registers[position].index;
            let words = if row < own { &below[row] } else { &above[row - own - 1] };
            &words[start_in_row(row, code[position].1)..]
        };
        // The loops take whole vectors. Lanes past the count are computed and never stored.
        let lanes = self.count.next_multiple_of(I::LANES);
        let floats = |position: usize| &cast_slice::<_, f32>(operand(position))[..lanes];
        let ints = |position: usize| &cast_slice::<_, i64>(operand(position))[..lanes];
        let holds_floats = |position: usize| code[position].1.is_float();
        match *instruction {
            Instruction::Load(ref view) => {
                self.load(view, result);
                // Stale bits could be subnormal floats, which are slow.
                if dtype.is_float() && self.count < lanes {
                    cast_slice_mut::<_, f32>(result)[self.count..lanes].fill(1.0);
                }
            }
            Instruction::Current(_) => {}
            Instruction::Size(size) => result[0] = self.frame.signed(size) as u64,
            Instruction::Position => {
                result[..lanes].iter_mut().zip(self.first as u64..).for_each(|(to, at)| *to = at);
            }
            Instruction::Zero => result[..lanes].fill(0),
            Instruction::Random(stream) => {
                let (key, draws) =
                    (mix(self.frame.key, stream), &mut cast_slice_mut(result)[..lanes]);
                draws
                    .iter_mut()
                    .zip(self.first as u64..)
                    .for_each(|(to, at)| *to = uniform(key, at));
            }
            Instruction::Unary(op, x) => {
                let result = &mut cast_slice_mut(result)[..lanes];
                convert(floats(x), result, |x| x);
                math::apply_in_place(isa, op, result);
            }
            Instruction::Binary(op, a, b) if holds_floats(a) => {
                float_binary(op, floats(a), floats(b), result);
            }
            Instruction::Binary(op, a, b) => int_binary(op, *dtype, ints(a), ints(b), result),
            Instruction::Select(condition, a, b) if holds_floats(a) => {
                select(ints(condition), floats(a), floats(b), result);
            }
            Instruction::Select(condition, a, b) => {
                select(ints(condition), ints(a), ints(b), result)
            }
            Instruction::Cast(x) if holds_floats(x) => cast_floats(floats(x), *dtype, result),
            Instruction::Cast(x) => cast_ints(ints(x), code[x].1, *dtype, result),
        }
    }

    #[inline(always)]
    fn load(self, view: &View, register: &mut ChunkRegister) {
        match view.dtype {
            DType::Bool | DType::U8 => self.load_as(view, register, |x: u8| i64::from(x)),
            DType::I32 => self.load_as(view, register, |x: i32| i64::from(x)),
            DType::I64 => self.load_as(view, register, |x: i64| x),
            DType::F16 => self.load_as(view, register, f16::to_f32),
            DType::BF16 => self.load_as(view, register, bf16::to_f32),
            DType::F32 => self.load_as(view, register, |x: f32| x),
            DType::F64 => self.load_as(view, register, |x: f64| x as f32),
        }
    }

    #[inline(always)]
    fn load_as<T: Pod, R: Pod>(
        self,
        view: &View,
        register: &mut ChunkRegister,
        widen: impl Fn(T) -> R,
    ) {
        let (source, register): (&[T], &mut [R]) =
            (self.frame.buffer(view.buffer), cast_slice_mut(register));
        for_each_segment(
            view,
            self.frame,
            self.first,
            self.count,
            #[inline(always)]
            |done, segment| {
                let lanes = &mut register[done..][..segment.length];
                match segment.stride {
                    0 => lanes.fill(widen(source[segment.start])),
                    1 => convert(&source[segment.start..][..segment.length], lanes, &widen),
                    _ => (0..)
                        .zip(lanes)
                        .for_each(|(i, to)| *to = widen(source[segment.position(i)])),
                }
            },
        );
    }

    #[inline(always)]
    fn store(self, view: &View, register: &ChunkRegister, to: &Destination) {
        let (ints, floats): (&[i64], &[f32]) = (cast_slice(register), cast_slice(register));
        match view.dtype {
            DType::Bool | DType::U8 => self.store_as(view, ints, to, |x| x as u8),
            DType::I32 => self.store_as(view, ints, to, |x| x as i32),
            DType::I64 => self.store_as(view, ints, to, |x| x),
            DType::F16 => self.store_as(view, floats, to, f16::from_f32),
            DType::BF16 => self.store_as(view, floats, to, bf16::from_f32),
            DType::F32 => self.store_as(view, floats, to, |x| x),
            DType::F64 => self.store_as(view, floats, to, f64::from),
        }
    }

    #[inline(always)]
    fn store_as<R: Pod, T: Pod>(
        self,
        view: &View,
        register: &[R],
        to: &Destination,
        narrow: impl Fn(R) -> T,
    ) {
        let part = |start: usize, length: usize| -> &mut [T] {
            // SAFETY: see `Destination`.
            cast_slice_mut(unsafe { to.part(start * size_of::<T>(), length * size_of::<T>()) })
        };
        for_each_segment(
            view,
            self.frame,
            self.first,
            self.count,
            #[inline(always)]
            |done, segment| {
                let lanes = &register[done..][..segment.length];
                match segment.stride {
                    1 => convert(lanes, part(segment.start, segment.length), &narrow),
                    _ => (0..)
                        .zip(lanes)
                        .for_each(|(i, &x)| part(segment.position(i), 1)[0] = narrow(x)),
                }
            },
        );
    }
}

#[inline(always)]
fn convert<T: Copy, R>(from: &[T], to: &mut [R], function: impl Fn(T) -> R) {
    for (to, &from) in to.iter_mut().zip(from) {
        *to = function(from);
    }
}

#[inline(always)]
fn combine<T: Copy, R: Pod>(
    a: &[T],
    b: &[T],
    result: &mut ChunkRegister,
    function: impl Fn(T, T) -> R,
) {
    for ((to, &a), &b) in cast_slice_mut(result).iter_mut().zip(a).zip(b) {
        *to = function(a, b);
    }
}

/// Repeats the body for each op with `$known` a constant, so that each loop is vectorised alone.
macro_rules! specialise {
    ($op:expr, $known:ident, $($variant:ident)|+ => $body:expr) => {
        match $op {
            $(BinaryOp::$variant => {
                const $known: BinaryOp = BinaryOp::$variant;
                $body
            })+
        }
    };
}

#[inline(always)]
fn float_binary(op: BinaryOp, a: &[f32], b: &[f32], result: &mut ChunkRegister) {
    specialise!(op, OP, Add | Sub | Mul | Div | Rem | Pow | Max | Min | Equal | Less | LessEqual => {
        match OP.compares() {
            true => combine(a, b, result, |a, b| i64::from(OP.on_floats(a, b) != 0.0)),
            false => combine(a, b, result, |a, b| OP.on_floats(a, b)),
        }
    });
}

#[inline(always)]
fn int_binary(op: BinaryOp, dtype: DType, a: &[i64], b: &[i64], result: &mut ChunkRegister) {
    specialise!(op, OP, Add | Sub | Mul | Div | Rem | Pow | Max | Min | Equal | Less | LessEqual => {
        combine(a, b, result, |a, b| OP.on_ints(a, b));
    });
    if matches!(dtype, DType::U8 | DType::I32) {
        let lanes: &mut [i64] = &mut cast_slice_mut(result)[..a.len()];
        lanes.iter_mut().for_each(|lane| *lane = wrap_to(dtype, *lane));
    }
}

#[inline(always)]
fn select<T: Pod>(condition: &[i64], a: &[T], b: &[T], result: &mut ChunkRegister) {
    for (((to, &condition), &a), &b) in
        cast_slice_mut(result).iter_mut().zip(condition).zip(a).zip(b)
    {
        *to = if condition != 0 { a } else { b };
    }
}

#[inline(always)]
fn cast_floats(x: &[f32], to: DType, result: &mut ChunkRegister) {
    match to.is_float() {
        true => convert(x, cast_slice_mut(result), |x| round_to(to, x)),
        false => convert(x, cast_slice_mut(result), |x| Scalar::Float(x).cast(to).int()),
    }
}

#[inline(always)]
fn cast_ints(x: &[i64], from: DType, to: DType, result: &mut ChunkRegister) {
    match to {
        // Below AVX-512 only 32-bit integers convert as vectors.
        DType::F32 if from != DType::I64 => convert(x, cast_slice_mut(result), |x| x as i32 as f32),
        _ if to.is_float() => convert(x, cast_slice_mut(result), |x| round_to(to, x as f32)),
        _ => convert(x, cast_slice_mut(result), |x| wrap_to(to, x)),
    }
}
