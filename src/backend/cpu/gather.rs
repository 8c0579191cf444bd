//! Gathers and scatters. Indices are data, so each is checked.

use super::frame::Frame;
use super::narrow::{Weight, with_weight_type};
use crate::backend::refusal::out_of_range;
use crate::compile::kernel::{Gather, Indexing, Scatter, SplitAtAxis};
use crate::error::Result;
use crate::graph::{BinaryOp, Scalar};
use crate::tensor::DType;
use bytemuck::{Pod, cast_slice_mut};

#[inline(never)]
pub(super) fn gather(
    gather: &Gather,
    frame: &Frame,
    output: &mut [u8],
    panel_width: usize,
) -> Result<()> {
    fn take<T: Pod>(indexing: &Indexing, frame: &Frame, output: &mut [T]) -> Result<()> {
        let data: &[T] = frame.elements(&indexing.data.view);
        for_each_index(indexing, frame, |selected, place, length| match length {
            1 => output[selected] = data[place],
            _ => output[selected..][..length].copy_from_slice(&data[place..][..length]),
        })
    }
    let dtype = gather.indexing.data.view.dtype;
    if gather.packing.is_some() || dtype.size() == 2 {
        let output = cast_slice_mut(output);
        return with_weight_type!(dtype, T => gather_weights::<T>(gather, frame, output, panel_width));
    }
    match dtype.size() {
        1 => take(&gather.indexing, frame, output),
        4 => take::<u32>(&gather.indexing, frame, cast_slice_mut(output)),
        _ => take::<u64>(&gather.indexing, frame, cast_slice_mut(output)),
    }
}

/// Gathers from a weight that is narrow, packed or both.
fn gather_weights<T: Weight>(
    Gather { indexing, packing, .. }: &Gather,
    frame: &Frame,
    output: &mut [f32],
    panel_width: usize,
) -> Result<()> {
    let data: &[T] = frame.elements(&indexing.data.view);
    for_each_index(indexing, frame, |selected, place, length| {
        let output = output[selected..][..length].iter_mut();
        if packing.is_none() {
            return output.zip(&data[place..]).for_each(|(to, from)| *to = from.widen());
        }
        let (panel, lane) = (place / length / panel_width, place / length % panel_width);
        let column = data[panel * length * panel_width + lane..].iter().step_by(panel_width);
        output.zip(column).for_each(|(to, from)| *to = from.widen());
    })
}

#[inline(never)]
pub(super) fn scatter(scatter: &Scatter, frame: &Frame, data: &mut [u8]) -> Result<()> {
    let Scatter { indexing, updates, combine } = scatter;
    if updates.dtype == DType::F32 && *combine == Some(BinaryOp::Add) {
        let (data, updates): (&mut [f32], &[f32]) = (cast_slice_mut(data), frame.elements(updates));
        return for_each_index(indexing, frame, |selected, place, length| {
            data[place..][..length]
                .iter_mut()
                .zip(&updates[selected..])
                .for_each(|(sum, x)| *sum += x);
        });
    }
    let (dtype, width, first) = (updates.dtype, updates.dtype.size(), frame.size(updates.offset));
    let updates: &[u8] = frame.buffer(updates.buffer);
    for_each_index(indexing, frame, |selected, place, length| {
        let to = &mut data[place * width..][..length * width];
        let from = &updates[(first + selected) * width..][..length * width];
        let Some(op) = combine else { return to.copy_from_slice(from) };
        for (index, to) in to.chunks_exact_mut(width).enumerate() {
            op.on_scalars(Scalar::read(dtype, to, 0), Scalar::read(dtype, from, index))
                .write(dtype, to);
        }
    })
}

/// Calls `visit(offset among the selected, offset in the data, length)` for each contiguous piece.
#[inline(always)]
fn for_each_index(
    indexing: &Indexing,
    frame: &Frame,
    visit: impl FnMut(usize, usize, usize),
) -> Result<()> {
    match indexing.indices.dtype {
        DType::I32 => for_each_index_of::<i32>(indexing, frame, visit),
        _ => for_each_index_of::<i64>(indexing, frame, visit),
    }
}

#[inline(always)]
fn for_each_index_of<N: Pod + Into<i64>>(
    indexing: &Indexing,
    frame: &Frame,
    mut visit: impl FnMut(usize, usize, usize),
) -> Result<()> {
    let SplitAtAxis { outer, length, inner, .. } = indexing.data;
    let [outer, length, inner, count] =
        [outer, length, inner, indexing.count].map(|size| frame.size(size));
    let indices: &[N] = frame.elements(&indexing.indices);
    let checked = |position: usize| {
        let index: i64 = indices[position].into();
        match if index < 0 { index + length as i64 } else { index } as usize {
            resolved if resolved < length => Ok(resolved),
            _ => Err(out_of_range(indexing, index, position, length)),
        }
    };
    for slab in 0..outer {
        for nth in 0..count {
            let (first, place) =
                ((slab * count + nth) * inner, |index| (slab * length + index) * inner);
            if indexing.per_element {
                for column in 0..inner {
                    visit(first + column, place(checked(first + column)?) + column, 1);
                }
            } else {
                visit(first, place(checked(nth)?), inner);
            }
        }
    }
    Ok(())
}
