//! The closed set of primitives, and the nodes that apply them.

use super::Condition;
use super::decoding::DecodingOp;
use super::window::WindowAxis;
use crate::tensor::{DType, Dim, Shape, Tensor, describe};
use smallvec::SmallVec;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

/// A node's position in its list. Operands always come before their users.
pub(crate) type NodeId = usize;

/// A primitive. Where it has several operands, its comment lists them first. Elementwise ops need
/// operands of one shape, since broadcasting is a node of its own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    Input(Arc<str>),
    Constant(Arc<Tensor>),
    /// The value that a dimension has in a run, as an `i64` scalar.
    Size(Dim),
    /// `0, 1, 2, ..` as `i64`, with this length.
    Iota(Dim),
    /// Uniform draws from `(0, 1)`. Each is a function of the run's key, the stream and its
    /// position.
    Random {
        shape: Shape,
        stream: u64,
    },
    /// The variable with this index, in the weight version that the run reads.
    Variable(usize),
    /// The placeholder through which a restore feeds this variable.
    Slot(usize),
    /// `(variable, slot)`: makes the slot's value the variable's, in the next version.
    Assign,
    /// `(variable, value, ..)`, all of one shape: a trainer's assign op. It writes in place, once
    /// everything else in its entry has been computed and every guard has passed.
    Update,
    /// Refuses the run unless its operand and the squares of that are finite. The text names the
    /// operand in the error.
    AssertFinite(Arc<str>),
    /// The identity, which refuses a run whose sizes do not meet the condition.
    Assume(Condition),
    /// `(one, faults)`: an assertion on values. It gives ones in the shape of `faults`, and refuses
    /// the run or the restore with this text unless all faults are 0. Back ends run it as a gather
    /// from the one-element `one`, whose check of its indices does the refusing.
    AssertZero(Arc<str>),
    /// The identity, through which no gradient flows.
    StopGradient,
    /// The identity. When the graph is copied in training mode, it becomes a dropout with this
    /// probability.
    Dropout(FloatBits),
    /// `(in eval mode, in training mode)`: the first operand. When the graph is copied in training
    /// mode, it becomes the second.
    SelectByMode,

    Unary(UnaryOp),
    Binary(BinaryOp),
    /// `(condition, if true, if false)`
    Select,
    Cast(DType),
    /// A reduction that keeps its axis, with length 1.
    Reduce {
        op: ReduceOp,
        axis: usize,
    },
    /// `[.., m, k]` times `[k, n]`, or times `[.., k, n]` with the same leading axes.
    MatMul,
    /// `[batch, in, ..]` correlated with `[out, in / groups, ..]`. Padding counts as zeros.
    Conv {
        strides: Vec<WindowAxis>,
        groups: usize,
    },
    /// The sum or maximum of each window of `[batch, channels, ..]`. Padding is left out.
    Pool {
        op: ReduceOp,
        kernel: Shape,
        strides: Vec<WindowAxis>,
    },

    Reshape(Shape),
    Transpose(SmallVec<[usize; 8]>),
    /// Adds leading axes and stretches those of length 1. Any other axis keeps its length, which
    /// may be written another way; a run then checks that the two agree.
    Broadcast(Shape),
    Slice {
        axis: usize,
        start: Dim,
        length: Dim,
        step: i64,
    },
    Concat {
        axis: usize,
    },
    /// `(data, indices)`: whole slices of `data`. Negative indices count from the end.
    Gather {
        axis: usize,
    },
    /// `(data, indices)`: one element of `data` per index. The shapes agree off the axis.
    GatherElements {
        axis: usize,
    },
    /// `(data, indices, updates)`: `data`, with the updates put where a gather with these indices
    /// would take them from, in row-major order.
    Scatter {
        axis: usize,
        per_element: bool,
        combine: Option<BinaryOp>,
    },

    /// One part of a scan. The scan's body is whatever depends on its items and carries.
    Scan(ScanOp),
    /// `(definition, operand)`: the value of its definition, which is written in primitives. It
    /// tells the compiler that one kernel would do.
    Composite(Composite),
    /// `(definition, x, weight, bias, mean, variance)`: the value of its definition, a batch norm
    /// in eval mode. It lets a copy in training mode use the batch's statistics instead.
    BatchNorm {
        epsilon: FloatBits,
        momentum: FloatBits,
    },
    /// `(definition, x, weight, bias, mean, std_dev)`: the value of its definition, a batch norm in
    /// training mode. Its own gradient rule takes fewer passes over `x` than the definition's
    /// would.
    BatchNormInTraining,
    /// `(definition, x, y, dy)`: the value of its definition, the gradient of the max pool from `x`
    /// to `y`. It has a kernel, so the compiler drops the definition.
    MaxPoolGradient {
        kernel: Shape,
        strides: Vec<WindowAxis>,
    },
    Decoding(DecodingOp),
    /// A fused kernel that the compiler puts in place of a composite, never in a sealed graph.
    Fused(Fused),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ScanOp {
    /// `(sequence)`: the sequence's slice along axis 0 for this iteration.
    Item { scan: usize },
    /// `(initial)`: what the previous iteration has left, or `initial` in the first.
    Carry { scan: usize, index: usize },
    /// `(carry, its next value, .., values to stack)`: runs the loop, and has no value itself.
    Loop { scan: usize, length: Dim, carries: usize, reverse: bool },
    /// `(loop, carry)`: the carry after the last iteration.
    Last,
    /// `(loop, one of its operands)`: that operand's value in every iteration, along a new axis 0
    /// in the order of the items.
    Stacked { length: Dim },
}

/// The row-wise functions, over the last axis, for which back ends have one kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Composite {
    Softmax,
    LogSoftmax,
    Normalize {
        epsilon: FloatBits,
    },
    /// Divides by the root of the mean square.
    RmsNormalize {
        epsilon: FloatBits,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fused {
    RowWise(Composite),
    /// `(queries, keys, values[, mask])`: `softmax(scale * queries keysᵀ + mask) values`. The
    /// operands agree in their number of matrices, however their leading axes divide it.
    Attention {
        scale: FloatBits,
        /// The keys come as `[.., width, count]`.
        keys_are_transposed: bool,
        /// A query whose weights are NaN, as when all keys are masked, gives zeros.
        zeroes_nan: bool,
    },
}

/// A float that compares and hashes by its bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct FloatBits(u32);

impl FloatBits {
    pub(crate) fn new(value: f32) -> Self {
        Self(value.to_bits())
    }

    pub(crate) fn get(self) -> f32 {
        f32::from_bits(self.0)
    }
}

impl fmt::Debug for FloatBits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum UnaryOp {
    Neg,
    Abs,
    Relu,
    Floor,
    Round,
    Sqrt,
    Exp,
    Log,
    Log1p,
    Tanh,
    Sigmoid,
    Erf,
    Gelu,
    Sin,
    Cos,
    /// With an alpha of 1.
    Elu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum BinaryOp {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    Pow,
    Max,
    Min,
    Equal,
    Less,
    LessEqual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ReduceOp {
    Sum,
    Max,
    Min,
    /// The first position of the largest element. NaN counts as largest, as in PyTorch.
    ArgMax,
    ArgMin,
}

impl Op {
    /// Whether this op's value comes from outside the graph, so that its type is declared and not
    /// inferred.
    pub(crate) fn is_fed(&self) -> bool {
        matches!(self, Self::Input(_) | Self::Variable(_) | Self::Slot(_))
    }

    /// Lists the dimensions among this op's attributes that its result's type does not show.
    pub(crate) fn hidden_dims(&self) -> Vec<&Dim> {
        match self {
            Self::Size(dim)
            | Self::Slice { start: dim, .. }
            | Self::Scan(ScanOp::Loop { length: dim, .. }) => vec![dim],
            Self::Conv { strides, .. } => strides.iter().flat_map(|axis| &axis.padding).collect(),
            Self::Pool { kernel, strides, .. } | Self::MaxPoolGradient { kernel, strides } => {
                strides.iter().flat_map(|axis| &axis.padding).chain(kernel).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Lists every dimension among this op's attributes.
    pub(super) fn dims_mut(&mut self) -> Vec<&mut Dim> {
        match self {
            Self::Size(dim)
            | Self::Iota(dim)
            | Self::Scan(ScanOp::Loop { length: dim, .. } | ScanOp::Stacked { length: dim }) => {
                vec![dim]
            }
            Self::Slice { start, length, .. } => vec![start, length],
            Self::Assume(condition) => vec![&mut condition.left, &mut condition.right],
            Self::Random { shape, .. } | Self::Reshape(shape) | Self::Broadcast(shape) => {
                shape.iter_mut().collect()
            }
            Self::Conv { strides, .. } => {
                strides.iter_mut().flat_map(|axis| &mut axis.padding).collect()
            }
            Self::Pool { kernel, strides, .. } | Self::MaxPoolGradient { kernel, strides } => {
                strides.iter_mut().flat_map(|axis| &mut axis.padding).chain(kernel).collect()
            }
            _ => Vec::new(),
        }
    }

    pub(crate) fn is_elementwise(&self) -> bool {
        matches!(self, Self::Unary(_) | Self::Binary(_) | Self::Select | Self::Cast(_))
    }
}

impl BinaryOp {
    pub(crate) fn compares(self) -> bool {
        matches!(self, Self::Equal | Self::Less | Self::LessEqual)
    }
}

impl ReduceOp {
    pub(crate) fn gives_index(self) -> bool {
        matches!(self, Self::ArgMax | Self::ArgMin)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Type {
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&describe(self.dtype, &self.shape))
    }
}

/// The source line that made a node and, for an imported one, its name in the file.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub(crate) line: &'static Location<'static>,
    pub(crate) label: Option<Arc<str>>,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.label {
            Some(label) => f.write_str(label),
            None => write!(f, "{}:{}", self.line.file(), self.line.line()),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub(crate) op: Op,
    pub(crate) operands: SmallVec<[NodeId; 3]>,
    pub(crate) ty: Type,
    pub(crate) origin: Origin,
}

impl Node {
    pub(crate) fn operand_types<'a>(&self, nodes: &'a [Node]) -> SmallVec<[&'a Type; 3]> {
        self.operands.iter().map(|&operand| &nodes[operand].ty).collect()
    }
}

/// Marks the roots and all that they depend on.
pub(crate) fn reachable(nodes: &[Node], roots: impl IntoIterator<Item = NodeId>) -> Vec<bool> {
    let mut marked = vec![false; nodes.len()];
    roots.into_iter().for_each(|root| marked[root] = true);
    for (id, node) in nodes.iter().enumerate().rev() {
        if marked[id] {
            node.operands.iter().for_each(|&operand| marked[operand] = true);
        }
    }
    marked
}
