//! Random graphs, for what the passes, the views and fusion do in combination.

use super::CaseBuilder;
use crate::graph::{BinaryOp, Op, ReduceOp, UnaryOp};
use crate::tensor::element_count;
use crate::{DType, Dim, Result, Value, shape};

pub(super) fn graph(s: &mut CaseBuilder, seed: u64) -> Result<Vec<Value>> {
    let rows = s.varying([0, 1, 2, 5, 9][seed as usize % 5]);
    let constant = s.data(DType::F32, &[4, 6], 1);
    let mut values = vec![s.floats(shape![&rows, 4, 6]), s.weight(&[6, 4]), s.constant(constant)?];
    for _ in 0..25 {
        let mut pick = || values[values.len() - 1 - s.rng.usize(..values.len().min(5))];
        let (x, y) = (pick(), pick());
        // Operands that do not fit are refused, and that step is skipped.
        if let Ok(value) = step(s, x, y, false) {
            let extents = s.extents(&s.shape(value)?);
            values.extend(
                (!extents.is_empty() && extents.iter().product::<usize>() < 2000).then_some(value),
            );
        }
    }
    Ok(values.into_iter().rev().step_by(4).collect())
}

pub(super) fn step(s: &mut CaseBuilder, x: Value, y: Value, is_smooth: bool) -> Result<Value> {
    let mut shape = s.shape(x)?;
    let (extents, axis) = (s.extents(&shape), s.rng.usize(..shape.len()));
    // Lengths that are only assumed to agree would fail the run.
    let fits = |s: &CaseBuilder, skipped: Option<usize>| {
        let pairs = shape.iter().enumerate().rev().zip(s.shape(y).unwrap().into_iter().rev());
        pairs.into_iter().all(|((at, a), b)| {
            Some(at) == skipped || *a == b || (skipped.is_none() && (a.is(1) || b.is(1)))
        })
    };
    match s.rng.u8(..11) {
        0 => {
            let activation = if is_smooth { UnaryOp::Sigmoid } else { UnaryOp::Relu };
            let op = [UnaryOp::Tanh, activation, UnaryOp::Neg][s.rng.usize(..3)];
            s.unary(op, x)
        }
        1..=3 if fits(s, None) => {
            let third = if is_smooth { BinaryOp::Sub } else { BinaryOp::Max };
            let op = [BinaryOp::Add, BinaryOp::Mul, third][s.rng.usize(..3)];
            s.binary(op, x, y)
        }
        4 => {
            let mut order: Vec<usize> = (0..shape.len()).collect();
            s.rng.shuffle(&mut order);
            s.transpose(x, &order)
        }
        5 if axis > 0 => {
            let merged = element_count(&shape[axis - 1..=axis]);
            shape.splice(axis - 1..=axis, [merged]);
            s.reshape(x, &shape)
        }
        5 | 6 => {
            let factor = if shape[axis].fixed().is_some_and(|n| n % 2 == 0) { 2 } else { 1 };
            shape.splice(axis..=axis, [shape[axis].floor_div(factor), factor.into()]);
            s.reshape(x, &shape)
        }
        7 if extents[axis] > 1 => {
            let (start, length, step) = match s.rng.u8(..3) {
                0 => (Dim::ONE, &shape[axis] - 1, 1),
                1 => (&shape[axis] - 1, shape[axis].clone(), -1),
                _ => (Dim::ZERO, shape[axis].floor_div(2), 2),
            };
            s.apply(Op::Slice { axis, start, length, step }, &[x])
        }
        8 if fits(s, Some(axis)) => s.concat(&[x, y], axis as isize),
        9 if shape[shape.len() - 1].fixed().is_some() => {
            let (inner, columns) = (extents[extents.len() - 1], s.rng.usize(1..9));
            let (weight, bias) = (s.weight(&[columns, inner]), s.weight(&[columns]));
            s.linear(x, weight, Some(bias))
        }
        _ => {
            let keep = s.rng.bool();
            s.reduce(ReduceOp::Sum, x, &[axis as isize], keep)
        }
    }
}
