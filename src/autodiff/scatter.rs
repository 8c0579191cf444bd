//! Gradients of scatters, for each way of combining.

use super::zeros;
use crate::error::Result;
use crate::graph::BinaryOp::{self, Add, Mul};
use crate::graph::{GraphBuilder, Value};
use crate::tensor::DType;

pub(super) struct ScatterRule {
    pub(super) indices: Value,
    pub(super) axis: usize,
    pub(super) per_element: bool,
}

impl ScatterRule {
    /// Gives the gradient for the data or for the updates, which are the two `operands`.
    pub(super) fn gradient(
        &self,
        g: &mut GraphBuilder,
        combine: Option<BinaryOp>,
        operands: [Value; 2],
        of_updates: bool,
        y: Value,
        dy: Value,
    ) -> Result<Value> {
        // This maps one value per element of the result to one per element of the operand.
        let per_operand = |g: &mut GraphBuilder, values| {
            if of_updates { self.gather(g, values) } else { Ok(values) }
        };
        let own = usize::from(of_updates);
        match combine {
            None if !of_updates => {
                let cleared = zeros(g, operands[1])?;
                self.scatter(g, [dy, cleared], None)
            }
            None | Some(Add) => per_operand(g, dy),
            // Each gradient is the product of the other factors, which division cannot give where
            // one is 0.
            Some(Mul) => {
                let (mut zero_masks, mut factors) = (operands, operands);
                for (zero_mask, factor) in zero_masks.iter_mut().zip(&mut factors) {
                    *zero_mask = g.expr(factor.equal(0.0).cast(DType::F32))?;
                    *factor = g.add(*factor, *zero_mask)?;
                }
                let (count, product) =
                    (self.scatter(g, zero_masks, Some(Add))?, self.scatter(g, factors, Some(Mul))?);
                let scaled = g.mul(dy, product)?;
                let (count, scaled) = (per_operand(g, count)?, per_operand(g, scaled)?);
                g.expr(count.equal(zero_masks[own]).select(scaled / factors[own], 0.0))
            }
            // The elements that equal the maximum or minimum share its gradient.
            Some(_) => {
                let mut hits = [y, self.gather(g, y)?];
                for (hit, operand) in hits.iter_mut().zip(operands) {
                    *hit = g.expr(hit.equal(operand).cast(DType::F32))?;
                }
                let count = self.scatter(g, hits, Some(Add))?;
                let each = g.div(dy, count)?;
                let each = per_operand(g, each)?;
                g.mul(each, hits[own])
            }
        }
    }

    fn gather(&self, g: &mut GraphBuilder, values: Value) -> Result<Value> {
        match self.per_element {
            true => g.gather_elements(values, self.indices, self.axis as isize),
            false => g.gather(values, self.indices, self.axis as isize),
        }
    }

    fn scatter(
        &self,
        g: &mut GraphBuilder,
        [data, updates]: [Value; 2],
        combine: Option<BinaryOp>,
    ) -> Result<Value> {
        g.scatter([data, self.indices, updates], self.axis, self.per_element, combine)
    }
}
