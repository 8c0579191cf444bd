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
        let is_scalar = ty.dtype == DType::F32 && element_count(&ty.shape).is(1);
        self.require(is_scalar, format_args!("a loss is one f32, not {ty}; take its mean"))?;
        let sources = values.iter().map(|&value| self.node(value).map(|_| value.node));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        let scans = scans_of(self.nodes())?;
        let are_outside = sources.iter().chain([&loss.node]).all(|&id| scans[id].is_none());
        self.require(are_outside, "gradients are taken from outside a scan")?;
        let mut pass = BackwardPass::new(self.nodes(), &sources);
        let one = self.scalar_like(loss, 1.0)?;
        pass.gradients.insert(loss.node, self.broadcast(one, &ty.shape)?);
        pass.run(self, (0..=loss.node).filter(|&id| scans[id].is_none()))?;
        Ok(sources.iter().map(|id| pass.gradients.get(id).copied()).collect())
    }
}

/// One backward pass, from later nodes to earlier ones.
#[derive(Default)]
struct BackwardPass {
    /// For each node, whether it may depend on a value whose gradient is sought.
    requires_grad: Vec<bool>,
    /// The gradients so far, which are always `f32` and have the shapes of their nodes.
    gradients: HashMap<NodeId, Value>,
    /// For each loop, the gradients of its results, from the last result to the first.
    loop_results: HashMap<NodeId, Vec<LoopResult>>,
}

struct LoopResult {
    /// The node in the loop's body whose values are stacked, or else the carry.
    node: NodeId,
    is_stacked: bool,
    gradient: Value,
}

impl BackwardPass {
    fn new(nodes: &[Node], sources: &[NodeId]) -> Self {
        let mut requires_grad = vec![false; nodes.len()];
        sources.iter().for_each(|&id| requires_grad[id] = true);
        for (id, node) in nodes.iter().enumerate() {
            let inherits = node.operands.iter().any(|&operand| requires_grad[operand]);
            requires_grad[id] = match node.op {
                Op::StopGradient => requires_grad[id],
                Op::Scan(ScanOp::Loop { .. }) => inherits,
                // A carry may need a gradient through its next value, which is a later node.
                Op::Scan(ScanOp::Carry { .. }) => node.ty.dtype.is_float(),
                _ => (requires_grad[id] || inherits) && node.ty.dtype.is_float(),
            };
        }
        Self { requires_grad, ..Self::default() }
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
            g.with_origin(node.origin.clone(), |g| self.backpropagate(g, id, &node))?;
        }
        Ok(())
    }

    fn backpropagate(&mut self, g: &mut GraphBuilder, id: NodeId, node: &Node) -> Result<()> {
        let gradient = match (&node.op, self.gradients.get(&id)) {
            (Op::Scan(ScanOp::Loop { .. }), _) => return self.through_loop(g, id),
            (Op::Scan(op @ (ScanOp::Last | ScanOp::Stacked { .. })), Some(&gradient)) => {
                let is_stacked = *op != ScanOp::Last;
                let result = LoopResult { node: node.operands[1], is_stacked, gradient };
                self.loop_results.entry(node.operands[0]).or_default().push(result);
                return Ok(());
            }
            (Op::Scan(_), _) | (_, None) => return Ok(()),
            (&Op::Concat { axis }, Some(&gradient)) => {
                return self.through_concat(g, &node.operands, axis, gradient);
            }
            (_, Some(&gradient)) => gradient,
        };
        for (position, &operand) in node.operands.iter().enumerate() {
            if self.requires_grad[operand]
                && let Some(contribution) = rules::gradient(g, id, position, gradient)?
            {
                self.add(g, operand, contribution)?;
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
            if self.requires_grad[part] {
                let contribution = g.slice(gradient, axis as isize, &start, &length)?;
                self.add(g, part, contribution)?;
            }
            start = start + length;
        }
        Ok(())
    }

    fn add(&mut self, g: &mut GraphBuilder, id: NodeId, contribution: Value) -> Result<()> {
        // The rule may have given equal symbolic lengths in another form.
        let mut total = g.broadcast(contribution, &g.nodes()[id].ty.shape.clone())?;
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
