//! Partial evaluation: finding the values that are constants, or integer expressions over the named
//! sizes. This is what turns an export's shape arithmetic into symbolic shapes.

use super::budget::{ImportBudget, dim_bytes};
use crate::error::Result;
use crate::graph::evaluate::{MAX_FOLDED_ELEMENTS, evaluate, fold};
use crate::graph::{BinaryOp, Node, Op, ReduceOp, Scalar, Type};
use crate::tensor::{DType, Dim, Tensor, fixed_extents};
use std::sync::Arc;

const MAX_COMPLEXITY: usize = 200;
/// Dividing by an expression is long division, each step of which is a product.
const DIVISION_STEPS: usize = 64;
/// Shapes, axes and paddings are short.
const MAX_SYMBOLIC_ELEMENTS: usize = 256;
/// An `f32` holds every integer below this.
const EXACT_IN_F32: f32 = (1 << f32::MANTISSA_DIGITS) as f32;

#[derive(Clone)]
enum StaticValue {
    Tensor(Arc<Tensor>),
    Symbolic(Vec<Dim>),
    /// An integer that has been cast to a float, as tf2onnx does before it compares two counts.
    AsFloat(Dim),
    Unknown,
}

/// Caches what is known about each node before any run, once that has been asked for.
#[derive(Default)]
pub(super) struct PartialEvaluator(Vec<Option<StaticValue>>);

impl PartialEvaluator {
    /// Evaluates a node and those that it depends on, and stops at the first operand that is
    /// unknown.
    pub(super) fn evaluate_statically(
        &mut self,
        wanted: usize,
        nodes: &[Node],
        budget: &mut ImportBudget,
    ) -> Result<()> {
        self.0.resize(nodes.len(), None);
        // Each pending node is paired with the number of its operands that are already known.
        let mut pending = vec![(wanted, 0)];
        while let Some((id, known)) = pending.pop() {
            let next = nodes[id].operands.get(known).map(|&operand| (operand, &self.0[operand]));
            match next {
                _ if self.0[id].is_some() => {}
                Some((operand, None)) => pending.extend([(id, known), (operand, 0)]),
                Some((_, Some(StaticValue::Unknown))) => self.0[id] = Some(StaticValue::Unknown),
                Some(_) => pending.push((id, known + 1)),
                None => self.0[id] = Some(self.evaluate_node(&nodes[id], nodes, budget)?),
            }
        }
        Ok(())
    }

    /// Forgets all but the first `count` nodes.
    pub(super) fn truncate(&mut self, count: usize) {
        self.0.truncate(count);
    }

    /// Evaluates a node whose operands are all known.
    fn evaluate_node(
        &self,
        node: &Node,
        nodes: &[Node],
        budget: &mut ImportBudget,
    ) -> Result<StaticValue> {
        if let Op::Constant(tensor) = &node.op {
            return Ok(StaticValue::Tensor(Arc::clone(tensor)));
        }
        let Some(count) = fixed_count(node).filter(|&count| count <= MAX_FOLDED_ELEMENTS) else {
            return Ok(StaticValue::Unknown);
        };
        budget.charge(elements_read(node, nodes, count).saturating_mul(size_of::<i64>()))?;
        if let Some(tensor) = fold(node, |operand| self.tensor(operand)) {
            return Ok(StaticValue::Tensor(tensor));
        }
        if let (Op::Cast(_) | Op::Reshape(_) | Op::Broadcast(_), DType::F32, 1) =
            (&node.op, node.ty.dtype, count)
        {
            let integer = self.comparands(node.operands[0]).and_then(|mut dims| dims.pop());
            return Ok(integer.map_or(StaticValue::Unknown, StaticValue::AsFloat));
        }
        if count > MAX_SYMBOLIC_ELEMENTS
            || !matches!(node.ty.dtype, DType::I64 | DType::I32 | DType::Bool)
        {
            return Ok(StaticValue::Unknown);
        }
        budget.charge(self.symbolic_cost(node))?;
        let symbolic = self.evaluate_symbolic(node, nodes, budget);
        budget.check_steps()?;
        Ok(match symbolic {
            Some(dims) => as_tensor(&dims, &node.ty)
                .map_or(StaticValue::Symbolic(dims), |tensor| {
                    StaticValue::Tensor(Arc::new(tensor))
                }),
            None => StaticValue::Unknown,
        })
    }

    /// Estimates the bytes that symbolic evaluation touches: each operand is copied, and
    /// expressions multiply term by term.
    fn symbolic_cost(&self, node: &Node) -> usize {
        let (mut bytes, mut parts) = (0, Vec::new());
        for &operand in &node.operands {
            bytes += match &self.0[operand] {
                Some(StaticValue::Symbolic(dims)) => {
                    parts.extend(dims.iter().map(Dim::complexity).max());
                    dim_bytes(dims)
                }
                Some(StaticValue::AsFloat(dim)) => dim_bytes([dim]),
                _ => self.tensor(operand).map_or(0, Tensor::len) * size_of::<Dim>(),
            };
        }
        parts.sort_unstable();
        match (&node.op, &parts[..]) {
            (Op::Binary(BinaryOp::Div | BinaryOp::Rem), [shorter, _]) => {
                bytes * shorter * DIVISION_STEPS
            }
            (Op::Binary(_) | Op::Select, [.., shorter, _]) => bytes * shorter,
            _ => bytes,
        }
    }

    pub(super) fn tensor(&self, node: usize) -> Option<&Tensor> {
        if let Some(StaticValue::Tensor(tensor)) = &self.0[node] { Some(tensor) } else { None }
    }

    /// Gives the elements of an integer or bool value, in row-major order.
    pub(super) fn dims(&self, node: usize) -> Option<Vec<Dim>> {
        match self.0[node].as_ref()? {
            StaticValue::Tensor(tensor) if !tensor.dtype().is_float() => {
                Some(scalars(tensor).map(|x| Dim::int(x.int())).collect())
            }
            StaticValue::Symbolic(dims) => Some(dims.clone()),
            _ => None,
        }
    }

    /// As [`dims`](Self::dims), and also for floats that are whole numbers. Those may be compared,
    /// but their arithmetic is not that of integers.
    pub(super) fn comparands(&self, node: usize) -> Option<Vec<Dim>> {
        let whole =
            |x: f32| (x.fract() == 0.0 && x.abs() < EXACT_IN_F32).then(|| Dim::int(x as i64));
        match self.0[node].as_ref()? {
            StaticValue::AsFloat(dim) => Some(vec![dim.clone()]),
            StaticValue::Tensor(tensor) if tensor.dtype().is_float() => {
                scalars(tensor).map(|x| whole(x.float())).collect()
            }
            _ => self.dims(node),
        }
    }

    fn evaluate_symbolic(
        &self,
        node: &Node,
        nodes: &[Node],
        budget: &ImportBudget,
    ) -> Option<Vec<Dim>> {
        let operand = |position: usize| self.dims(node.operands[position]);
        let binary = |op, a: &Dim, b: &Dim| budget.has_steps_left().then(|| binary(op, a, b))?;
        match &node.op {
            Op::Size(dim) => Some(vec![if_simple(dim.clone())?]),
            Op::Cast(DType::Bool) => {
                operand(0)?.iter().map(|x| if_simple(differs(x, &Dim::ZERO))).collect()
            }
            Op::Cast(_) => operand(0),
            Op::Binary(op) => {
                let read = if op.compares() { Self::comparands } else { Self::dims };
                let operand = |position: usize| read(self, node.operands[position]);
                operand(0)?.iter().zip(&operand(1)?).map(|(a, b)| binary(*op, a, b)).collect()
            }
            Op::Select => {
                let choices = operand(1)?.into_iter().zip(operand(2)?);
                let choose = |(chosen, (a, b)): (Dim, (Dim, Dim))| if_simple((a - &b) * chosen + b);
                operand(0)?.into_iter().zip(choices).map(choose).collect()
            }
            Op::Reduce { op: op @ (ReduceOp::Sum | ReduceOp::Max | ReduceOp::Min), .. }
                if fixed_count(node) == Some(1) =>
            {
                let (combine, mut dims) = (op.as_fold(node.ty.dtype)?.0, operand(0)?.into_iter());
                let first = dims.next()?;
                dims.try_fold(first, |total, x| binary(combine, &total, &x))
                    .map(|total| vec![total])
            }
            Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Broadcast(_)
            | Op::Slice { .. }
            | Op::Concat { .. } => self.rearranged(node, nodes, node.operands.len()),
            Op::Gather { .. } => self.rearranged(node, nodes, 1),
            _ => None,
        }
    }

    /// Evaluates an op that only moves the elements of its first operands, by running it on their
    /// positions.
    fn rearranged(&self, node: &Node, nodes: &[Node], moved_operands: usize) -> Option<Vec<Dim>> {
        let (mut elements, mut operands) = (Vec::new(), Vec::new());
        for &operand in &node.operands[..moved_operands] {
            let first = elements.len() as i64;
            elements.extend(self.dims(operand)?);
            let positions: Vec<i64> = (first..elements.len() as i64).collect();
            operands.push(Tensor::new(&positions, &fixed_extents(&nodes[operand].ty.shape)?).ok()?);
        }
        for &operand in &node.operands[moved_operands..] {
            operands.push(self.tensor(operand)?.clone());
        }
        let on_positions =
            Node { ty: Type { dtype: DType::I64, ..node.ty.clone() }, ..node.clone() };
        let moved =
            evaluate(&on_positions, &operands.iter().collect::<Vec<_>>(), &|_| None).ok()?;
        Some(scalars(&moved).map(|position| elements[position.int() as usize].clone()).collect())
    }
}

pub(super) fn fixed_count(node: &Node) -> Option<usize> {
    Some(fixed_extents(&node.ty.shape)?.iter().product())
}

/// Counts the elements that are read to fold a node whose result has `count`.
fn elements_read(node: &Node, nodes: &[Node], count: usize) -> usize {
    let operand = |position: usize| &nodes[node.operands[position]];
    match node.op {
        Op::MatMul => count * operand(0).ty.shape.last().and_then(Dim::as_usize).unwrap_or(0),
        Op::Concat { .. } => count * node.operands.len(),
        Op::Reduce { .. } => count + fixed_count(operand(0)).unwrap_or(0),
        Op::Scatter { .. } => count + fixed_count(operand(2)).unwrap_or(0),
        _ => count,
    }
}

fn if_simple(dim: Dim) -> Option<Dim> {
    (dim.complexity() <= MAX_COMPLEXITY).then_some(dim)
}

pub(super) fn scalars(tensor: &Tensor) -> impl Iterator<Item = Scalar> {
    (0..tensor.len()).map(|index| Scalar::read(tensor.dtype(), tensor.bytes(), index))
}

fn as_tensor(dims: &[Dim], ty: &Type) -> Option<Tensor> {
    let numbers: Vec<i64> = dims.iter().map(Dim::fixed).collect::<Option<_>>()?;
    let filled = Tensor::filled(ty.dtype, &fixed_extents(&ty.shape)?, |bytes| {
        let elements = bytes.chunks_exact_mut(ty.dtype.size()).zip(numbers);
        elements.for_each(|(element, number)| Scalar::Int(number).write(ty.dtype, element));
        Ok(())
    });
    filled.ok()
}

/// 1 if `a < b`, else 0.
pub(super) fn is_less(a: &Dim, b: &Dim) -> Dim {
    (b - a).max(0).min(1)
}

fn differs(a: &Dim, b: &Dim) -> Dim {
    is_less(a, b) + is_less(b, a)
}

fn binary(op: BinaryOp, a: &Dim, b: &Dim) -> Option<Dim> {
    let truncated = || {
        (b.at_least(0) && !b.is(0)).then(|| match a.floor_div(b) {
            exact if &exact * b == *a => exact,
            _ => a.max(0).floor_div(b) - (-a).max(0).floor_div(b),
        })
    };
    if_simple(match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => truncated()?,
        BinaryOp::Rem => a - truncated()? * b,
        BinaryOp::Pow => return None,
        BinaryOp::Max => a.max(b),
        BinaryOp::Min => a.min(b),
        BinaryOp::Equal => Dim::ONE - differs(a, b),
        BinaryOp::Less => is_less(a, b),
        BinaryOp::LessEqual => Dim::ONE - is_less(b, a),
    })
}
