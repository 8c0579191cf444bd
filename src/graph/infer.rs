//! Type and shape inference for each primitive.

use super::condition::{Condition, Relation};
use super::{BinaryOp, Op, ReduceOp, ScanOp, Type, WindowAxis};
use crate::error::{Error, Result, ensure, error};
use crate::tensor::{DType, Dim, MAX_RANK, Shape, bracketed, check_terms, element_count, shape_of};

/// No value may have more elements than this, so that byte counts cannot overflow.
const MAX_ELEMENTS: i64 = 1 << 48;

/// A symbolic length can double in size with each layer, so its complexity is bounded.
const MAX_COMPLEXITY: usize = 1000;

/// Decides each condition on sizes at once if it can, and otherwise collects it for the runs to
/// check.
#[derive(Default)]
struct Conditions(Vec<Condition>);

impl Conditions {
    fn equal(&mut self, a: &Dim, b: &Dim) -> Result<()> {
        if a != b {
            ensure!((a - b).fixed().is_none(), InvalidGraph, "{a} and {b} differ");
            self.0.push(Condition::equal(a.clone(), b.clone()));
        }
        Ok(())
    }

    fn at_most(&mut self, a: &Dim, b: &Dim) -> Result<()> {
        if !b.at_least(a) {
            ensure!(!a.at_least(b + 1), InvalidGraph, "{a} exceeds {b}");
            self.0.push(Condition::at_most(a.clone(), b.clone()));
        }
        Ok(())
    }

    fn require(&mut self, condition: &Condition) -> Result<()> {
        let Condition { left, relation, right } = condition;
        match relation {
            Relation::Equal => self.equal(left, right),
            Relation::AtMost => self.at_most(left, right),
            Relation::Unequal => {
                ensure!(left != right, InvalidGraph, "it needs a length other than {right}");
                self.0.extend((left - right).fixed().is_none().then(|| condition.clone()));
                Ok(())
            }
        }
    }

    fn shape(&mut self, shape: &[Dim]) -> Result<Shape> {
        for dim in shape {
            let negative = |_| error!(InvalidGraph, "the length {dim} is negative");
            self.at_most(&Dim::ZERO, dim).map_err(negative)?;
        }
        Ok(shape.into())
    }
}

impl Op {
    /// Infers the result's type, and the conditions on sizes under which the op is valid. Inputs,
    /// variables and slots have no rule, since their types are declared.
    pub(crate) fn infer(&self, operands: &[&Type]) -> Result<(Type, Vec<Condition>)> {
        let mut conditions = Conditions::default();
        let ty = self.rule(operands, &mut conditions).and_then(|ty| ty.check_size().map(|()| ty));
        Ok((ty.map_err(|cause| self.describe_failure(operands, cause))?, conditions.0))
    }

    pub(super) fn describe_failure(&self, operands: &[&Type], cause: Error) -> Error {
        let types: Vec<String> = operands.iter().take(100).map(ToString::to_string).collect();
        let mut subject = format!("{self} of ({})", types.join(", "));
        if let Some((end, _)) = subject.char_indices().nth(300) {
            subject.replace_range(end.., "...");
        }
        cause.context(subject)
    }

    fn rule(&self, operands: &[&Type], conditions: &mut Conditions) -> Result<Type> {
        if let Some(narrow) = operands.iter().find(|ty| ty.dtype != ty.dtype.computed_as()) {
            let takes_any = matches!(self, Self::Cast(_) | Self::Assume(_));
            ensure!(takes_any, InvalidGraph, "{} must be cast to f32 first", narrow.dtype);
        }
        let typed = |dtype, shape| Ok(Type { dtype, shape });
        match (self, operands) {
            (Self::Constant(tensor), []) => typed(tensor.dtype(), shape_of(tensor.shape())),
            (Self::Size(_), []) => typed(DType::I64, Shape::new()),
            (Self::Iota(length), []) => {
                typed(DType::I64, conditions.shape(std::slice::from_ref(length))?)
            }
            (Self::Random { shape, .. }, []) => typed(DType::F32, conditions.shape(shape)?),
            (Self::Assign, [variable, slot]) => same_type(variable, slot),
            (Self::Update, [first, ..]) => {
                operands
                    .chunks(2)
                    .try_for_each(|pair| same_type(pair[0], pair[pair.len() - 1]).map(drop))?;
                let are_alike = operands.iter().all(|ty| ty.shape == first.shape);
                ensure!(are_alike, InvalidGraph, "the shapes differ");
                let is_wide = operands.iter().all(|ty| matches!(ty.dtype, DType::F32 | DType::I64));
                ensure!(is_wide, Unsupported, "only f32 and i64 variables can be written");
                Ok((*first).clone())
            }
            (Self::Assume(condition), [x]) => conditions.require(condition).map(|()| (*x).clone()),
            (Self::StopGradient | Self::Dropout(_), [x])
            | (Self::BatchNorm { .. }, [x, _, _, _, _, _]) => Ok((*x).clone()),
            (Self::SelectByMode, [a, b]) => same_type(a, b),
            (Self::BatchNormInTraining | Self::MaxPoolGradient { .. }, [x, _, _, ..]) => {
                Ok((*x).clone())
            }
            (Self::Unary(_) | Self::AssertFinite(_), [x]) => floats(x).map(|()| (*x).clone()),
            (Self::Binary(op), [a, b]) => binary(*op, a, b),
            (Self::Select, [condition, a, b]) => {
                ensure!(condition.dtype == DType::Bool, InvalidGraph, "the condition is not bool");
                ensure!(condition.shape == a.shape, InvalidGraph, "the shapes differ");
                same_type(a, b)
            }
            (Self::Cast(dtype), [x]) => typed(*dtype, x.shape.clone()),
            (Self::Reduce { op, axis }, [x]) => reduce(*op, *axis, x, conditions),
            (Self::MatMul, [a, b]) => matmul(a, b),
            (Self::Conv { strides, groups }, [x, weight]) => {
                conv(x, weight, strides, *groups, conditions)
            }
            (Self::Pool { kernel, strides, .. }, [x]) => windows(x, kernel, strides, conditions),
            (Self::Reshape(shape), [x]) => {
                conditions.equal(&element_count(&x.shape), &element_count(shape))?;
                typed(x.dtype, conditions.shape(shape)?)
            }
            (Self::Transpose(order), [x]) => {
                let rank = x.shape.len();
                let permutes = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
                ensure!(permutes, InvalidGraph, "each axis must be named once");
                typed(x.dtype, order.iter().map(|&axis| x.shape[axis].clone()).collect())
            }
            (Self::Broadcast(shape), [x]) => {
                ensure!(shape.len() >= x.shape.len(), InvalidGraph, "it cannot drop axes");
                for (from, to) in x.shape.iter().rev().zip(shape.iter().rev()) {
                    conditions.equal(if from.is(1) { to } else { from }, to)?;
                }
                typed(x.dtype, conditions.shape(shape)?)
            }
            (Self::Slice { axis, start, length, step }, [x]) => {
                slice_bounds(x.dim(*axis)?, start, length, *step, conditions)?;
                Ok(x.with_dim(*axis, length.clone()))
            }
            (Self::Concat { axis }, [first, ..]) => {
                let mut total = Dim::ZERO;
                for part in operands {
                    total = total + part.dim(*axis)?;
                    check_terms(std::slice::from_ref(&total))?;
                    same_type(first, &part.with_dim(*axis, first.shape[*axis].clone()))?;
                }
                Ok(first.with_dim(*axis, total))
            }
            (Self::AssertZero(_), [one, faults]) => gathered(one, faults, 0, false),
            (Self::Gather { axis }, [data, indices]) => gathered(data, indices, *axis, false),
            (Self::GatherElements { axis }, [data, indices]) => {
                gathered(data, indices, *axis, true)
            }
            (Self::Scatter { axis, per_element, combine }, [data, indices, updates]) => {
                let wanted = gathered(data, indices, *axis, *per_element)?;
                same_type(&wanted, updates)?;
                combine.map(|op| binary(op, &wanted, updates)).transpose()?;
                Ok((*data).clone())
            }
            (Self::Decoding(op), _) => op.infer(operands),
            (Self::Scan(op), _) => scan(op, operands),
            (Self::Composite(_), [definition, x]) => same_type(definition, x),
            _ => Err(error!(InvalidGraph, "it does not take {} operands", operands.len())),
        }
    }
}

impl Type {
    fn dim(&self, axis: usize) -> Result<&Dim> {
        self.shape.get(axis).ok_or_else(|| error!(InvalidGraph, "there is no axis {axis}"))
    }

    fn with_dim(&self, axis: usize, dim: Dim) -> Type {
        let mut changed = self.clone();
        changed.shape[axis] = dim;
        changed
    }

    pub(super) fn check_size(&self) -> Result<()> {
        let is_tractable = self.shape.iter().all(|dim| dim.complexity() <= MAX_COMPLEXITY);
        ensure!(
            is_tractable,
            Unsupported,
            "a symbolic length has grown too complex; export that axis with a fixed length"
        );
        check_terms(&self.shape)?;
        let shape = || bracketed(&self.shape);
        ensure!(self.shape.len() <= MAX_RANK, Unsupported, "{} has over {MAX_RANK} axes", shape());
        let fixed = self.shape.iter().filter_map(Dim::fixed);
        ensure!(fixed.clone().all(|dim| dim >= 0), InvalidGraph, "{} is negative", shape());
        let count = fixed.fold(1i64, |count, dim| count.saturating_mul(dim.max(1)));
        ensure!(count <= MAX_ELEMENTS, InvalidGraph, "{} is too large", shape());
        Ok(())
    }
}

fn same_type(a: &Type, b: &Type) -> Result<Type> {
    ensure!(a.dtype == b.dtype, InvalidGraph, "the types differ; cast one of them");
    ensure!(a.shape == b.shape, InvalidGraph, "the shapes differ");
    Ok(a.clone())
}

fn floats(x: &Type) -> Result<()> {
    ensure!(x.dtype == DType::F32, InvalidGraph, "it needs f32");
    Ok(())
}

fn integers(indices: &Type) -> Result<()> {
    let fits = matches!(indices.dtype, DType::I32 | DType::I64);
    ensure!(fits, InvalidGraph, "indices must be i32 or i64");
    Ok(())
}

fn binary(op: BinaryOp, a: &Type, b: &Type) -> Result<Type> {
    let ty = same_type(a, b)?;
    if op.compares() {
        return Ok(Type { dtype: DType::Bool, ..ty });
    }
    let logical = matches!(op, BinaryOp::Max | BinaryOp::Min);
    ensure!(ty.dtype != DType::Bool || logical, InvalidGraph, "bool has no arithmetic; cast it");
    Ok(ty)
}

fn reduce(op: ReduceOp, axis: usize, x: &Type, conditions: &mut Conditions) -> Result<Type> {
    let length = x.dim(axis)?;
    let sums_bools = op == ReduceOp::Sum && x.dtype == DType::Bool;
    ensure!(!sums_bools, InvalidGraph, "bool has no arithmetic; cast it");
    let mut result = x.with_dim(axis, Dim::ONE);
    if op.gives_index() {
        conditions.at_most(&Dim::ONE, length)?;
        result.dtype = DType::I64;
    }
    Ok(result)
}

fn matmul(a: &Type, b: &Type) -> Result<Type> {
    floats(a).and_then(|()| floats(b))?;
    let ([a_batch @ .., _, a_inner], [b_batch @ .., b_inner, n]) = (&a.shape[..], &b.shape[..])
    else {
        return Err(error!(InvalidGraph, "both operands need two axes or more"));
    };
    ensure!(a_inner == b_inner, InvalidGraph, "the inner lengths {a_inner} and {b_inner} differ");
    ensure!(b_batch.is_empty() || a_batch == b_batch, InvalidGraph, "the leading axes differ");
    Ok(a.with_dim(a.shape.len() - 1, n.clone()))
}

fn gathered(data: &Type, indices: &Type, axis: usize, per_element: bool) -> Result<Type> {
    data.dim(axis).and_then(|_| integers(indices))?;
    if per_element {
        let result = data.with_dim(axis, indices.dim(axis)?.clone());
        ensure!(result.shape == indices.shape, InvalidGraph, "the other axes differ");
        return Ok(result);
    }
    let shape = [&data.shape[..axis], &indices.shape, &data.shape[axis + 1..]].concat();
    Ok(Type { dtype: data.dtype, shape: shape.into() })
}

fn conv(
    x: &Type,
    weight: &Type,
    strides: &[WindowAxis],
    groups: usize,
    conditions: &mut Conditions,
) -> Result<Type> {
    floats(weight)?;
    let (inputs, outputs) = (weight.dim(1)? * groups, weight.dim(0)?);
    ensure!(groups > 0, InvalidGraph, "it needs a group");
    conditions.equal(x.dim(1)?, &inputs).map_err(|cause| cause.context("the input channels"))?;
    let divides = conditions.equal(outputs, &(outputs.floor_div(groups) * groups));
    divides
        .map_err(|_| error!(InvalidGraph, "{groups} groups do not divide {outputs} channels"))?;
    Ok(windows(x, &weight.shape[2..], strides, conditions)?.with_dim(1, outputs.clone()))
}

fn windows(
    x: &Type,
    kernel: &[Dim],
    strides: &[WindowAxis],
    conditions: &mut Conditions,
) -> Result<Type> {
    const MAX_STRIDE: usize = 1 << 24;
    floats(x)?;
    let agree = x.shape.len() == kernel.len() + 2 && strides.len() == kernel.len();
    ensure!(
        agree,
        InvalidGraph,
        "it needs a batch, channels, and an axis for each of the window's"
    );
    ensure!((1..=3).contains(&kernel.len()), Unsupported, "a window has one to three axes");
    let mut result = x.clone();
    for ((length, kernel), stride) in result.shape[2..].iter_mut().zip(kernel).zip(strides) {
        let is_in_range =
            [stride.step, stride.dilation].iter().all(|step| (1..=MAX_STRIDE).contains(step));
        ensure!(is_in_range, InvalidGraph, "strides and dilations must be 1 to {MAX_STRIDE}");
        conditions.shape(&stride.padding)?;
        stride.padding.iter().try_for_each(|side| conditions.at_most(side, &MAX_STRIDE.into()))?;
        let fits = conditions.at_most(&Dim::ONE, kernel);
        let fits =
            fits.and_then(|()| conditions.at_most(&stride.span(kernel), &stride.padded(length)));
        fits.map_err(|cause| cause.context("the window does not fit"))?;
        *length = stride.count(length, kernel);
    }
    Ok(result)
}

fn scan(op: &ScanOp, operands: &[&Type]) -> Result<Type> {
    let typed = |like: &Type, shape: &[Dim]| Ok(Type { dtype: like.dtype, shape: shape.into() });
    match (op, operands) {
        (ScanOp::Item { .. }, [sequence]) => {
            sequence.dim(0).and_then(|_| typed(sequence, &sequence.shape[1..]))
        }
        (ScanOp::Carry { .. }, [carry]) | (ScanOp::Last, [_, carry]) => Ok((*carry).clone()),
        (ScanOp::Loop { carries, .. }, _) => {
            for pair in operands.chunks_exact(2).take(*carries) {
                same_type(pair[0], pair[1]).map_err(|cause| cause.context("a carry changes"))?;
            }
            Ok(Type { dtype: DType::Bool, shape: shape_of(&[0]) })
        }
        (ScanOp::Stacked { length }, [_, value]) => {
            typed(value, &[std::slice::from_ref(length), &value.shape].concat())
        }
        _ => Err(error!(InvalidGraph, "it does not take {} operands", operands.len())),
    }
}

fn slice_bounds(
    extent: &Dim,
    start: &Dim,
    length: &Dim,
    step: i64,
    conditions: &mut Conditions,
) -> Result<()> {
    ensure!(step != 0, InvalidGraph, "the step is 0");
    conditions.shape(std::slice::from_ref(length))?;
    // An empty slice reads nothing, wherever it starts: `any` is then 0 and so are both sides.
    let any = length.min(1);
    for position in [start.clone(), start + (length - 1) * Dim::int(step)] {
        conditions.at_most(&Dim::ZERO, &(&position * &any))?;
        conditions.at_most(&((position + 1) * &any), &(extent * &any))?;
    }
    Ok(())
}
