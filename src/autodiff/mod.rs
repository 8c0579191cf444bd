//! Reverse-mode gradients, as rewrites that add nodes to a graph that is being built.
#![forbid(unsafe_code)]

mod rules;
mod scan;
mod scatter;
#[cfg(test)]
mod tests;
mod windows;

use crate::error::Result;
use crate::graph::{GraphBuilder, Node, NodeId, Op, ScanOp, Value, scans_of};
use crate::tensor::{DType, Dim, element_count};
use std::collections::HashMap;

impl GraphBuilder {
    /// The gradient of `loss`, which has one element, with respect to each of the values. It is
    /// `None` where the loss does not depend on one. Gradients are values like any other, so they
    /// have gradients too.
    ///
    /// ```
    /// # use steadygraph::{DType, GraphBuilder, shape};
    /// let mut builder = GraphBuilder::new();
    /// let x = builder.input("x", DType::F32, shape!["n"])?;
    /// let total = builder.expr(x.sin().sum_all())?;
    /// let cosines = builder.gradients(total, &[x])?[0].unwrap();
    /// assert_eq!(builder.shape(cosines)?, shape!["n"]);
    /// # Ok::<(), steadygraph::Error>(())
    /// ```
    #[track_caller]
    pub fn gradients(&mut self, loss: Value, values: &[Value]) -> Result<Vec<Option<Value>>> {
        let ty = self.node(loss)?.ty.clone();
        if ty.dtype != DType::F32 || !element_count(&ty.shape).is(1) {
            return Err(self.invalid(format_args!("a loss is one f32, not {ty}; take its mean")));
        }
        let sources = values.iter().map(|&value| self.node(value).map(|_| value.node));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        let scans = scans_of(self.nodes())?;
        if sources.iter().chain([&loss.node]).any(|&id| scans[id].is_some()) {
            return Err(self.invalid("gradients are taken from outside a scan"));
        }
        let mut sweep = Sweep::new(self.nodes(), &sources);
        let one = self.scalar_like(loss, 1.0)?;
        sweep.gradients.insert(loss.node, self.broadcast(one, &ty.shape)?);
        sweep.run(self, (0..=loss.node).filter(|&id| scans[id].is_none()))?;
        Ok(sources.iter().map(|id| sweep.gradients.get(id).copied()).collect())
    }
}

/// One pass from later nodes to earlier ones.
#[derive(Default)]
struct Sweep {
    /// Per node, whether it may vary with the sources. Only those get gradients.
    varies: Vec<bool>,
    /// Always `f32`, with the shapes of their nodes.
    gradients: HashMap<NodeId, Value>,
    /// Per loop, from its last result back: the node in the body, whether it was stacked, and the
    /// gradient of that result.
    results: HashMap<NodeId, Vec<(NodeId, bool, Value)>>,
}

impl Sweep {
    fn new(nodes: &[Node], sources: &[NodeId]) -> Self {
        let mut varies = vec![false; nodes.len()];
        sources.iter().for_each(|&id| varies[id] = true);
        for (id, node) in nodes.iter().enumerate() {
            let inherits = node.operands.iter().any(|&operand| varies[operand]);
            varies[id] = match node.op {
                Op::StopGradient => varies[id],
                Op::Scan(ScanOp::Loop { .. }) => inherits,
                // A carry comes to vary through its next value, which is a later node.
                Op::Scan(ScanOp::Carry { .. }) => node.ty.dtype.is_float(),
                _ => (varies[id] || inherits) && node.ty.dtype.is_float(),
            };
        }
        Self { varies, ..Self::default() }
    }

    /// Passes the gradients of these nodes, which come in rising order, on to their operands.
    #[track_caller]
    fn run(
        &mut self,
        g: &mut GraphBuilder,
        ids: impl DoubleEndedIterator<Item = NodeId>,
    ) -> Result<()> {
        for id in ids.rev() {
            let node = g.nodes()[id].clone();
            g.with_origin(node.origin.clone(), |g| self.pass_on(g, id, &node))?;
        }
        Ok(())
    }

    fn pass_on(&mut self, g: &mut GraphBuilder, id: NodeId, node: &Node) -> Result<()> {
        let gradient = match (&node.op, self.gradients.get(&id)) {
            (Op::Scan(ScanOp::Loop { .. }), _) => return self.through_loop(g, id),
            (Op::Scan(op @ (ScanOp::Last | ScanOp::Stacked { .. })), Some(&gradient)) => {
                let result = (node.operands[1], *op != ScanOp::Last, gradient);
                self.results.entry(node.operands[0]).or_default().push(result);
                return Ok(());
            }
            (Op::Scan(_), _) | (_, None) => return Ok(()),
            (&Op::Concat { axis }, Some(&gradient)) => {
                return self.through_concat(g, &node.operands, axis, gradient);
            }
            (_, Some(&gradient)) => gradient,
        };
        for (position, &operand) in node.operands.iter().enumerate() {
            if self.varies[operand]
                && let Some(share) = rules::gradient(g, id, position, gradient)?
            {
                self.add(g, operand, share)?;
            }
        }
        Ok(())
    }

    fn through_concat(
        &mut self,
        g: &mut GraphBuilder,
        parts: &[NodeId],
        axis: usize,
        gradient: Value,
    ) -> Result<()> {
        let mut start = Dim::ZERO;
        for &part in parts {
            let length = g.nodes()[part].ty.shape[axis].clone();
            if self.varies[part] {
                let share = g.slice(gradient, axis as isize, &start, &length)?;
                self.add(g, part, share)?;
            }
            start = start + length;
        }
        Ok(())
    }

    fn add(&mut self, g: &mut GraphBuilder, id: NodeId, share: Value) -> Result<()> {
        // Symbolic lengths may have come out written another way.
        let mut total = g.broadcast(share, &g.nodes()[id].ty.shape.clone())?;
        if let Some(&earlier) = self.gradients.get(&id) {
            total = g.add(earlier, total)?;
        }
        self.gradients.insert(id, total);
        Ok(())
    }
}

fn zeros(g: &mut GraphBuilder, like: Value) -> Result<Value> {
    let (zero, shape) = (g.expr(0.0)?, g.shape(like)?);
    g.broadcast(zero, &shape)
}
