//! The end of a training step: guards, and updates in place.
#![allow(unsafe_code)]

use super::fast_path::{self, FastPath, FloatChunk, MAX_RESULTS};
use super::map::{self, ChunkRange};
use super::{CHUNK, Routine};
use crate::backend::cpu::frame::Frame;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::math;
use crate::backend::cpu::threads::{SharedOutput, Team};
use crate::backend::refusal::{TOO_LARGE, not_finite};
use crate::compile::kernel::{Guard, Instruction, Update};
use crate::error::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use smallvec::SmallVec;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[inline(never)]
pub(crate) fn guard<I: Isa>(isa: I, guard: &Guard, frame: &Frame, team: &mut Team) -> Result<()> {
    let values: &[f32] = &frame.elements(&guard.values)[..frame.size(guard.count)];
    let passes = AtomicBool::new(true);
    team.for_each_range(values.len().saturating_mul(4), values.len(), CHUNK, |range, _| {
        if !math::all_below(isa, &values[range], TOO_LARGE) {
            passes.store(false, Relaxed);
        }
    });
    if passes.into_inner() {
        return Ok(());
    }
    let worst = values.iter().find(|value| value.is_nan() || value.abs() >= TOO_LARGE);
    Err(not_finite(guard, worst.copied().unwrap_or(f32::NAN)))
}

#[inline(never)]
pub(crate) fn run<I: Isa>(isa: I, update: &Update, frame: &mut Frame, team: &mut Team) {
    let (frame, variables) = frame.open_all(update.stores.iter().map(|store| store.0));
    let variables: SmallVec<[_; 4]> = variables.into_iter().map(SharedOutput::new).collect();
    let (count, cost) = (frame.size(update.count), map::cost(update.count, &update.code, frame));
    let is_computed =
        |store: &(_, usize)| !matches!(update.code[store.1].0, Instruction::Current(_));
    let results: SmallVec<[_; MAX_RESULTS]> = update.stores.iter().map(|store| store.1).collect();
    let is_fast = count >= CHUNK
        && results.len() <= MAX_RESULTS
        && fast_path::supports(&update.code)
        && update.stores.iter().all(is_computed);
    let routine = Routine { code: &update.code, registers: &update.registers };
    team.for_each_range(cost, count, CHUNK, |mut range, scratch| {
        if is_fast {
            let mut fast = FastPath::new(isa, (routine, &results), frame, &range, scratch);
            while range.len() >= CHUNK {
                // SAFETY: no other task has this chunk.
                unsafe { update_floats(&mut fast, &variables, range.start) };
                range.start += CHUNK;
            }
        }
        for first in range.clone().step_by(CHUNK) {
            let chunk = ChunkRange { frame, first, count: CHUNK.min(range.end - first) };
            let elements = |store: usize| {
                let width = update.code[update.stores[store].1].1.size();
                // SAFETY: no other task has this chunk, and each slice is dropped before the next.
                unsafe { variables[store].part(first * width, chunk.count * width) }
            };
            for (position, (instruction, _)) in update.code.iter().enumerate() {
                if let Instruction::Current(store) = *instruction {
                    let (current, register): (_, &mut [u8]) =
                        (elements(store), cast_slice_mut(routine.result(position, scratch)));
                    register[..current.len()].copy_from_slice(current);
                    // Stale bits in the last vector could be subnormal floats, which are slow.
                    register[current.len()..current.len().next_multiple_of(4 * I::LANES)].fill(0);
                }
            }
            chunk.compute(isa, routine, first == range.start, scratch);
            for (store, &(_, result)) in update.stores.iter().enumerate() {
                let next = elements(store);
                next.copy_from_slice(&cast_slice(routine.result(result, scratch))[..next.len()]);
            }
        }
    });
}

/// # Safety
/// Nothing else touches this chunk of the variables.
#[inline(always)]
unsafe fn update_floats<I: Isa>(
    fast: &mut FastPath<I>,
    variables: &[SharedOutput<u8>],
    first: usize,
) {
    let place = |variable: &SharedOutput<u8>| {
        // SAFETY: passed on from the caller.
        let bytes = unsafe { variable.part(first * size_of::<f32>(), size_of::<FloatChunk>()) };
        std::ptr::from_mut(bytemuck::from_bytes_mut::<FloatChunk>(bytes))
    };
    let places: SmallVec<[_; 4]> = variables.iter().map(place).collect();
    // SAFETY: passed on from the caller. No result is a variable itself, which could be written first.
    unsafe { fast.compute(first, &places) };
}
