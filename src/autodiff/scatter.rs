//! Gradients of scatters, for each way of combining.

use super::zeros;
use crate::error::Result;
use crate::graph::BinaryOp::{self, Add, Mul};
use crate::graph::{GraphBuilder, Value};
use crate::tensor::DType;

pub(super) struct Scatter {
    pub(super) indices: Value,
    pub(super) axis: usize,
    pub(super) per_element: bool,
}

impl Scatter {
    /// For the data or else the updates, which are the two `operands`.
    pub(super) fn gradient(
        &self,
        g: &mut GraphBuilder,
        combine: Option<BinaryOp>,
        operands: [Value; 2],
        of_updates: bool,
        y: Value,
        dy: Value,
    ) -> Result<Value> {
        // From one value per element of the result to one per element of the operand.
        let seen = |g: &mut GraphBuilder, values| {
            if of_updates { self.gather(g, values) } else { Ok(values) }
        };
        let own = usize::from(of_updates);
        match combine {
            None if !of_updates => {
                let nothing = zeros(g, operands[1])?;
                self.scatter(g, [dy, nothing], None)
            }
            None | Some(Add) => seen(g, dy),
            // The product of the other factors, which dividing cannot give where one is 0.
            Some(Mul) => {
                let (mut vanish, mut factors) = (operands, operands);
                for (vanishes, factor) in vanish.iter_mut().zip(&mut factors) {
                    *vanishes = g.expr(factor.equal(0.0).cast(DType::F32))?;
                    *factor = g.add(*factor, *vanishes)?;
                }
                let (count, product) =
                    (self.scatter(g, vanish, Some(Add))?, self.scatter(g, factors, Some(Mul))?);
                let scaled = g.mul(dy, product)?;
                let (count, scaled) = (seen(g, count)?, seen(g, scaled)?);
                g.expr(count.equal(vanish[own]).select(scaled / factors[own], 0.0))
            }
            // Those that equal the extreme share its gradient.
            Some(_) => {
                let mut hits = [y, self.gather(g, y)?];
                for (hit, operand) in hits.iter_mut().zip(operands) {
                    *hit = g.expr(hit.equal(operand).cast(DType::F32))?;
                }
                let count = self.scatter(g, hits, Some(Add))?;
                let each = g.div(dy, count)?;
                let each = seen(g, each)?;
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
