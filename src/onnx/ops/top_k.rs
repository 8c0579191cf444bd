//! `TopK`, by selection: each of `k` rounds takes the best element that is left. Of equal elements
//! the first is taken, and NaN counts as the largest, as in PyTorch.

use super::Handler::Many;
use super::{NodeContext, OnnxValue, OpTable, tensors};
use crate::error::{Result, error};
use crate::graph::{Condition, GraphBuilder, Op, ReduceOp, Scalar, Value};
use crate::tensor::Dim;

pub(super) const OPS: OpTable = &[("TopK", Many(top_k))];

/// More rounds than this run as a scan, unless they are inside one already.
const MAX_UNROLLED: usize = 8;

/// The priorities of the elements. They keep an infinity or a NaN apart from what has been taken.
const TAKEN: f32 = 0.0;
const LAST_NAN: f32 = 1.0;
const NUMBER: f32 = 2.0;
const FIRST_NAN: f32 = 3.0;

struct Selection {
    /// The candidates lie along the last axis.
    x: Value,
    positions: Value,
    op: ReduceOp,
    worst: Value,
}

impl Selection {
    /// Gives the best element's index, and the priorities for the next round.
    fn round(&self, g: &mut GraphBuilder, priorities: Value) -> Result<(Value, Value)> {
        let left = g.expr(priorities.equal(NUMBER).select(self.x, self.worst))?;
        let best = g.reduce(self.op, left, &[-1], true)?;
        let scores = g.expr(self.x.equal(best).select(priorities + 0.5, priorities))?;
        let index = g.reduce(ReduceOp::ArgMax, scores, &[-1], true)?;
        Ok((index, g.expr(self.positions.equal(index).select(TAKEN, priorities))?))
    }
}

fn top_k(c: &mut NodeContext) -> Result<Vec<OnnxValue>> {
    // A sorted result also serves where any order would.
    c.ignore_attributes(&["sorted"]);
    let k = match c.opset() {
        ..10 => Dim::from(c.count("k", 0)?),
        _ => c.dims(1).and_then(|k| c.single(k, 1))?,
    };
    let (input, is_largest) = (c.arg(0)?, c.flag("largest", true));
    let (axis, mut shape) = (c.axis_of(input, -1)?, c.shape(input)?);
    let length = shape.remove(axis);
    let x = c.apply(Op::Assume(Condition::at_most(k.clone(), length.clone())), &[input])?;
    let x = c.move_axis(x, axis, shape.len())?;
    let x = c.stop_gradient(x)?;

    let (op, of_nan) =
        if is_largest { (ReduceOp::Max, FIRST_NAN) } else { (ReduceOp::Min, LAST_NAN) };
    let worst = match op.as_fold(c.dtype(x)?).ok_or_else(|| error!(InvalidGraph, "no order"))?.1 {
        Scalar::Float(worst) => c.scalar_like(x, worst.into())?,
        Scalar::Int(worst) => c.scalar_like(x, worst as f64)?,
    };
    let selection = Selection { x, positions: c.iota(length)?, op, worst };
    let mut priorities = c.expr(x.equal(x).select(NUMBER, of_nan))?;
    let indices = match k.as_usize().filter(|&k| k > 0 && (k <= MAX_UNROLLED || c.is_in_scan())) {
        Some(k) => {
            let mut indices = Vec::new();
            for _ in 0..k {
                let (index, next) = selection.round(c, priorities)?;
                c.importer.charge_new_nodes()?;
                indices.push(index);
                priorities = next;
            }
            let joined = c.concat(&indices, -1)?;
            c.move_axis(joined, shape.len(), axis)?
        }
        None => {
            let rounds = c.iota(k)?;
            let (_, stacked) = c.scan(&[rounds], &[priorities], false, |g, _, priorities| {
                let (index, next) = selection.round(g, priorities[0])?;
                Ok((vec![next], vec![g.squeeze(index, -1)?]))
            })?;
            c.move_axis(stacked[0], 0, axis)?
        }
    };
    Ok(tensors([c.gather_elements(input, indices, axis as isize)?, indices]))
}
