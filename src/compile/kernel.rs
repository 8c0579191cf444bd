//! The kernels that a back end implements. All their sizes are indices into a table that is
//! evaluated when a run's shapes change, so no kernel is ever rebuilt.

use crate::graph::{BinaryOp, Composite, ReduceOp, UnaryOp};
use crate::tensor::DType;
use smallvec::{SmallVec, smallvec};
use std::sync::Arc;

/// The most instructions in a [`Map`].
pub(crate) const MOST_INSTRUCTIONS: usize = 48;

/// The most axes in all the loads and stores of a [`Map`] or an [`Update`]. A GPU takes them as a
/// kernel's argument, which has 4 KiB.
pub(crate) const MOST_AXES: usize = 128;

/// The widest queries, keys and values of an [`Attention`].
pub(crate) const WIDEST_HEAD: usize = 256;

/// An index into the table of sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Size(pub(super) usize);

/// An index into the table of buffers. Every buffer but an input is aligned and padded to
/// [`ALIGNMENT`](crate::memory::ALIGNMENT), and kernels may read and write that padding.
pub(crate) type BufferId = usize;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Axis {
    pub(crate) length: Size,
    pub(crate) stride: Size,
}

/// Elements of a buffer, in row-major order of the axes. Offset and strides count elements. Axes
/// that run on without a gap are merged, and a single element has none.
#[derive(Clone, Debug)]
pub(crate) struct View {
    pub(crate) buffer: BufferId,
    pub(crate) dtype: DType,
    pub(crate) offset: Size,
    pub(crate) axes: SmallVec<[Axis; 2]>,
}

/// A kernel reads a buffer that it writes only through its output.
#[derive(Clone, Debug)]
pub(crate) enum Kernel {
    Map(Map),
    Sums(Sums),
    Pack(Pack),
    MatMul(MatMul),
    Pool(Pool),
    Unpool(Unpool),
    Lines(Lines),
    Attention(Attention),
    Reduce(Reduce),
    Gather(Gather),
    Scatter(Scatter),
    Loop(Loop),
    Guard(Guard),
    Update(Update),
}

/// A fused chain of elementwise ops. With a single load it is a strided copy.
#[derive(Clone, Debug)]
pub(crate) struct Map {
    pub(crate) count: Size,
    /// The last result is stored.
    pub(crate) code: Code,
    pub(crate) registers: Registers,
    pub(crate) output: View,
}

/// The sums along the middle axis of what elementwise code gives as `[outer, length, inner]`.
#[derive(Clone, Debug)]
pub(crate) struct Sums {
    pub(crate) code: Code,
    pub(crate) registers: Registers,
    pub(crate) lengths: [Size; 3],
    pub(crate) output: BufferId,
}

/// Operands are the positions of earlier instructions.
pub(crate) type Code = Vec<(Instruction, DType)>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Register {
    pub(crate) index: usize,
    /// No other instruction fills it.
    pub(crate) is_kept: bool,
}

/// Per instruction, its register, which is none of its operands'.
pub(crate) type Registers = Vec<Register>;

/// Elementwise code whose results replace whole variables.
#[derive(Clone, Debug)]
pub(crate) struct Update {
    pub(crate) count: Size,
    pub(crate) code: Code,
    pub(crate) registers: Registers,
    /// Each variable, and the instruction that gives its next value.
    pub(crate) stores: Vec<(BufferId, usize)>,
}

/// See [`Op::Guard`](crate::graph::Op::Guard).
#[derive(Clone, Debug)]
pub(crate) struct Guard {
    /// Dense.
    pub(crate) values: View,
    pub(crate) count: Size,
    pub(crate) subject: Arc<str>,
    /// Empty.
    pub(crate) output: BufferId,
}

#[derive(Clone, Debug)]
pub(crate) enum Instruction {
    Load(View),
    /// In an [`Update`], the value that the variable of this store has had so far.
    Current(usize),
    Size(Size),
    /// The element's position in row-major order.
    Position,
    Zero,
    /// A draw from this stream, for the element's position.
    Random(u64),
    Unary(UnaryOp, usize),
    Binary(BinaryOp, usize, usize),
    Select(usize, usize, usize),
    Cast(usize),
}

impl Instruction {
    /// The positions of the instructions whose results it takes.
    pub(crate) fn operands(&self) -> impl Iterator<Item = usize> + use<> {
        let operands = match *self {
            Self::Unary(_, x) | Self::Cast(x) => [Some(x), None, None],
            Self::Binary(_, a, b) => [Some(a), Some(b), None],
            Self::Select(condition, a, b) => [Some(condition), Some(a), Some(b)],
            _ => [None; 3],
        };
        operands.into_iter().flatten()
    }
}

/// Rearranges `[k, n]` matrices into panels of `[k, panel width]`, the last one padded with zeros.
#[derive(Clone, Debug)]
pub(crate) struct Pack {
    /// The first element of each matrix.
    pub(crate) matrices: View,
    pub(crate) batch: Size,
    pub(crate) k: Axis,
    pub(crate) n: Axis,
    /// The rows come as `[k / taps, taps]`, and are packed as `[taps, k / taps]`.
    pub(crate) taps: Size,
    pub(crate) output: BufferId,
}

/// What a kernel does to each row of its result before it stores it:
/// `(row + bias) * scale + shift + addend`, and then its activation or its bounds. The first three
/// have a value per column.
#[derive(Clone, Debug, Default)]
pub(crate) struct Epilogue {
    pub(crate) bias: Option<BufferId>,
    pub(crate) scale: Option<BufferId>,
    pub(crate) shift: Option<BufferId>,
    /// The start of each row.
    pub(crate) addend: Option<View>,
    pub(crate) activation: Option<UnaryOp>,
    pub(crate) bounds: Bounds,
}

/// The lowest and the highest result, neither of them NaN.
pub(crate) type Bounds = [Option<f32>; 2];

/// `batch` products of `[m, k]` and packed `[k, n]`.
///
/// The left operand is read where it lies, through two views that add up. So a convolution is this
/// kernel too, with a row for each window, and its patches are never stored.
#[derive(Clone, Debug)]
pub(crate) struct MatMul {
    /// The start of each of the `batch * m` rows.
    pub(crate) a: View,
    /// From there, the `k` elements of a row.
    pub(crate) depth: View,
    pub(crate) b: BufferId,
    /// Set if `b` is not packed.
    pub(crate) unpacked: Option<Unpacked>,
    pub(crate) epilogue: Epilogue,
    /// How far the epilogue's columns move from one product to the next: `n` for groups, else 0.
    pub(crate) column_step: Size,
    pub(crate) batch: Size,
    pub(crate) m: Size,
    pub(crate) k: Size,
    pub(crate) n: Size,
    /// The start of each row.
    pub(crate) output: View,
    /// The depth is dense, `b` is packed, and the output is densely all of its buffer.
    pub(crate) is_plain: bool,
    /// The height and width of its result, if it is one convolution by 3×3 with no steps or gaps.
    /// The channels then lie side by side, in multiples of 16, and `b` is packed.
    pub(crate) three_by_three: Option<[Size; 2]>,
}

/// A right operand that the kernel packs itself, a block at a time.
#[derive(Clone, Debug)]
pub(crate) struct Unpacked {
    /// The first element of each matrix.
    pub(crate) matrices: View,
    /// From there, the start of each row.
    pub(crate) rows: View,
    pub(crate) column_stride: Size,
}

/// Windows of each channel by itself, from and to dense `[images, .., channels]`.
#[derive(Clone, Debug)]
pub(crate) struct Pool {
    pub(crate) op: PoolOp,
    pub(crate) input: View,
    pub(crate) images: Size,
    pub(crate) axes: [WindowAxis; 3],
    pub(crate) channels: Size,
    pub(crate) epilogue: Epilogue,
    pub(crate) output: BufferId,
}

/// See [`Op::Unpool`](crate::graph::Op::Unpool). All is dense, as for a [`Pool`].
#[derive(Clone, Debug)]
pub(crate) struct Unpool {
    /// The pool's input, its result, and the gradient of that.
    pub(crate) operands: [View; 3],
    pub(crate) images: Size,
    pub(crate) axes: [WindowAxis; 3],
    pub(crate) channels: Size,
    pub(crate) output: BufferId,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum PoolOp {
    Max,
    Sum,
    /// A depthwise convolution, with its weights as `[taps, channels]`.
    Weighted(BufferId),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct WindowAxis {
    pub(crate) input: Size,
    pub(crate) output: Size,
    pub(crate) kernel: Size,
    pub(crate) padding: Size,
    pub(crate) step: usize,
    pub(crate) dilation: usize,
}

/// A function of each line of a dense `[count, length]`.
#[derive(Clone, Debug)]
pub(crate) struct Lines {
    pub(crate) function: Composite,
    pub(crate) input: View,
    pub(crate) count: Size,
    pub(crate) length: Size,
    pub(crate) epilogue: Epilogue,
    pub(crate) output: BufferId,
}

/// Matrices with no gap inside a row.
#[derive(Clone, Debug)]
pub(crate) struct Matrices {
    pub(crate) starts: View,
    pub(crate) rows: Axis,
    pub(crate) width: Size,
}

/// See [`Fused::Attention`](crate::graph::Fused::Attention).
#[derive(Clone, Debug)]
pub(crate) struct Attention {
    pub(crate) batch: Size,
    pub(crate) queries: Matrices,
    pub(crate) keys: Matrices,
    pub(crate) values: Matrices,
    pub(crate) mask: Option<Matrices>,
    pub(crate) scale: f32,
    pub(crate) zeroes_nan: bool,
    pub(crate) output: Matrices,
}

/// A dense tensor seen as `[outer, length, inner]`.
#[derive(Clone, Debug)]
pub(crate) struct AroundAxis {
    pub(crate) data: View,
    pub(crate) outer: Size,
    pub(crate) length: Size,
    pub(crate) inner: Size,
}

#[derive(Clone, Debug)]
pub(crate) struct Reduce {
    pub(crate) op: ReduceOp,
    pub(crate) input: AroundAxis,
    pub(crate) output: BufferId,
}

/// Takes `[outer, picks, inner]` from a dense `[outer, length, inner]`.
#[derive(Clone, Debug)]
pub(crate) struct Picks {
    pub(crate) from: AroundAxis,
    /// Dense: `[picks]`, or `[outer, picks, inner]` if there is an index per element.
    pub(crate) indices: View,
    pub(crate) per_element: bool,
    pub(crate) count: Size,
    pub(crate) subject: Subject,
}

/// What the error about an index out of range speaks of.
#[derive(Clone, Debug)]
pub(crate) enum Subject {
    /// Names the indices and the data.
    Indexing(Arc<str>),
    /// The indices are a check's faults, and this is its reason.
    Requirement(Arc<str>),
}

#[derive(Clone, Debug)]
pub(crate) struct Gather {
    pub(crate) picks: Picks,
    pub(crate) output: BufferId,
}

/// Changes the picked elements in place.
#[derive(Clone, Debug)]
pub(crate) struct Scatter {
    pub(crate) picks: Picks,
    /// Dense.
    pub(crate) updates: View,
    pub(crate) combine: Option<BinaryOp>,
}

/// Repeats kernels. All its buffers are dense and whole.
#[derive(Clone, Debug)]
pub(crate) struct Loop {
    pub(crate) turns: Size,
    pub(crate) reverse: bool,
    /// Copied from the whole before each turn.
    pub(crate) items: Vec<Sliced>,
    pub(crate) carries: Vec<Carry>,
    pub(crate) body: Vec<Kernel>,
    /// Copied to the whole after each turn.
    pub(crate) stacks: Vec<Sliced>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sliced {
    pub(crate) whole: BufferId,
    pub(crate) slice: BufferId,
    pub(crate) slice_bytes: Size,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Carry {
    pub(crate) initial: BufferId,
    pub(crate) current: BufferId,
    pub(crate) next: BufferId,
    pub(crate) last: BufferId,
    pub(crate) bytes: Size,
}

type Buffers = SmallVec<[BufferId; 4]>;

impl Kernel {
    pub(super) fn reads(&self) -> Buffers {
        let with = |epilogue: &Epilogue, operands: &[BufferId]| {
            let addend = epilogue.addend.as_ref().map(|addend| addend.buffer);
            let extras = [epilogue.bias, epilogue.scale, epilogue.shift, addend];
            operands.iter().copied().chain(extras.into_iter().flatten()).collect()
        };
        match self {
            Self::Guard(guard) => smallvec![guard.values.buffer],
            Self::Map(Map { code, .. })
            | Self::Sums(Sums { code, .. })
            | Self::Update(Update { code, .. }) => {
                let loads = code.iter().filter_map(|(instruction, _)| match instruction {
                    Instruction::Load(view) => Some(view.buffer),
                    _ => None,
                });
                loads.collect()
            }
            Self::Pack(pack) => smallvec![pack.matrices.buffer],
            Self::MatMul(product) => with(&product.epilogue, &[product.a.buffer, product.b]),
            Self::Pool(pool) => match pool.op {
                PoolOp::Weighted(weights) => with(&pool.epilogue, &[pool.input.buffer, weights]),
                PoolOp::Max | PoolOp::Sum => with(&pool.epilogue, &[pool.input.buffer]),
            },
            Self::Unpool(unpool) => unpool.operands.iter().map(|view| view.buffer).collect(),
            Self::Lines(lines) => with(&lines.epilogue, &[lines.input.buffer]),
            Self::Attention(Attention { queries, keys, values, mask, .. }) => {
                [queries, keys, values].into_iter().chain(mask).map(|x| x.starts.buffer).collect()
            }
            Self::Reduce(reduce) => smallvec![reduce.input.data.buffer],
            Self::Gather(Gather { picks, .. }) => {
                smallvec![picks.from.data.buffer, picks.indices.buffer]
            }
            Self::Scatter(scatter) => {
                smallvec![scatter.picks.indices.buffer, scatter.updates.buffer]
            }
            Self::Loop(Loop { items, carries, body, stacks, .. }) => {
                let wholes = items.iter().map(|item| item.whole);
                let carried = carries.iter().flat_map(|carry| [carry.initial, carry.next]);
                let slices = stacks.iter().map(|stack| stack.slice);
                wholes
                    .chain(carried)
                    .chain(slices)
                    .chain(body.iter().flat_map(Self::reads))
                    .collect()
            }
        }
    }

    /// The buffer that it is there to write. Only loops and updates have others.
    #[inline]
    pub(crate) fn output(&self) -> BufferId {
        match self {
            Self::Map(Map { output, .. }) | Self::MatMul(MatMul { output, .. }) => output.buffer,
            Self::Attention(attention) => attention.output.starts.buffer,
            Self::Scatter(scatter) => scatter.picks.from.data.buffer,
            Self::Update(update) => update.stores[0].0,
            Self::Guard(Guard { output, .. })
            | Self::Pack(Pack { output, .. })
            | Self::Sums(Sums { output, .. })
            | Self::Pool(Pool { output, .. })
            | Self::Unpool(Unpool { output, .. })
            | Self::Lines(Lines { output, .. })
            | Self::Reduce(Reduce { output, .. })
            | Self::Gather(Gather { output, .. }) => *output,
            Self::Loop(Loop { carries, stacks, .. }) => {
                carries.first().map_or_else(|| stacks[0].whole, |carry| carry.last)
            }
        }
    }

    pub(super) fn writes(&self) -> Buffers {
        let Self::Loop(Loop { items, carries, body, stacks, .. }) = self else {
            return smallvec![self.output()];
        };
        let slices = items.iter().map(|item| item.slice);
        let carried = carries.iter().flat_map(|carry| [carry.current, carry.last]);
        let wholes = stacks.iter().map(|stack| stack.whole);
        slices.chain(carried).chain(wholes).chain(body.iter().map(Self::output)).collect()
    }
}
