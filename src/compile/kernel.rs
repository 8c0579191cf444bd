//! The kernels that a back end implements. All their sizes are indices into a table that is
//! evaluated when a run's shapes change, so no kernel is ever rebuilt.

use crate::graph::decoding::AttentionLayer;
use crate::graph::{BinaryOp, Composite, ReduceOp, UnaryOp};
use crate::tensor::DType;
use smallvec::{SmallVec, smallvec};
use std::sync::Arc;

pub(crate) const MAX_INSTRUCTIONS: usize = 48;

/// Bounds the axes in all the loads and stores of a [`Map`] or an [`Update`]. A GPU takes them in a
/// kernel's argument, which has 4 KiB.
pub(crate) const MAX_AXES: usize = 128;

/// The largest head dimension that [`Attention`] supports.
pub(crate) const MAX_HEAD_DIM: usize = 256;

/// How a dense tensor maps to the panels of a `[k, n]` matrix.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packing {
    pub(crate) k: usize,
    pub(crate) n: usize,
    /// The tensor is `[n, k]`, as PyTorch's weights are.
    pub(crate) by_columns: bool,
    /// As for [`Pack`]. More than one only with `by_columns`.
    pub(crate) taps: usize,
}

impl Packing {
    /// Turns rising positions in the dense tensor into positions among panels of this width.
    pub(crate) fn place(self, panel_width: usize, positions: &mut [usize]) {
        let Self { k, n, by_columns, taps } = self;
        let of_column =
            |column: usize| column / panel_width * k * panel_width + column % panel_width;
        let of_row = |row: usize| match taps {
            1 => row * panel_width,
            _ => (row % taps * (k / taps) + row / taps) * panel_width,
        };
        // Most positions lie in the same row of the tensor as the one before, and need no division.
        let (length, mut line, mut start) = (if by_columns { k } else { n }, 0..0, 0);
        for position in positions {
            if *position >= line.end {
                let index = *position / length;
                line = index * length..(index + 1) * length;
                start = if by_columns { of_column(index) } else { of_row(index) };
            }
            let within = *position - line.start;
            *position = start + if by_columns { of_row(within) } else { of_column(within) };
        }
    }
}

/// An index into the table of sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SizeId(pub(super) usize);

/// An index into the table of buffers. Every buffer but an input or a slab is aligned and padded to
/// [`ALIGNMENT`](crate::memory::ALIGNMENT), and kernels may read and write that padding.
pub(crate) type BufferId = usize;

#[derive(Clone, Copy, Debug)]
pub(crate) struct StridedAxis {
    pub(crate) length: SizeId,
    pub(crate) stride: SizeId,
}

/// A strided view of a buffer, visited in row-major order. The offset and the strides count
/// elements. Axes that are contiguous with each other are merged, and a scalar has none.
#[derive(Clone, Debug)]
pub(crate) struct View {
    pub(crate) buffer: BufferId,
    pub(crate) dtype: DType,
    pub(crate) offset: SizeId,
    pub(crate) axes: SmallVec<[StridedAxis; 2]>,
}

/// A kernel reads a buffer that it writes only through its output.
#[derive(Clone, Debug)]
pub(crate) enum Kernel {
    Map(Map),
    MapSum(MapSum),
    Pack(Pack),
    MatMul(MatMul),
    Pool(Pool),
    Unpool(Unpool),
    RowWise(RowWise),
    Attention(Attention),
    PagedAttention(PagedAttention),
    Sample(Sample),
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
    pub(crate) count: SizeId,
    /// The last instruction's result goes to `output`.
    pub(crate) code: Code,
    pub(crate) registers: Registers,
    pub(crate) output: View,
}

/// A [`Map`] over `[outer, length, inner]` fused with a sum along the middle axis.
#[derive(Clone, Debug)]
pub(crate) struct MapSum {
    pub(crate) code: Code,
    pub(crate) registers: Registers,
    pub(crate) lengths: [SizeId; 3],
    pub(crate) output: BufferId,
}

/// Instructions in SSA form: an operand is the position of an earlier instruction.
pub(crate) type Code = Vec<(Instruction, DType)>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Register {
    pub(crate) index: usize,
    /// No other instruction writes this register, so its value lasts from one chunk to the next.
    pub(crate) is_dedicated: bool,
}

/// The register of each instruction's result, which is never one of its operands' registers.
pub(crate) type Registers = Vec<Register>;

/// An optimizer's update: elementwise code whose results overwrite whole variables in place.
#[derive(Clone, Debug)]
pub(crate) struct Update {
    pub(crate) count: SizeId,
    pub(crate) code: Code,
    pub(crate) registers: Registers,
    /// Each variable, and the instruction that gives its next value.
    pub(crate) stores: Vec<(BufferId, usize)>,
}

/// Refuses a training step if a value is not finite. See [`Op::AssertFinite`](crate::graph::Op::AssertFinite).
#[derive(Clone, Debug)]
pub(crate) struct Guard {
    /// The values are contiguous.
    pub(crate) values: View,
    pub(crate) count: SizeId,
    pub(crate) subject: Arc<str>,
    /// An empty buffer, whose id tells which guard refused.
    pub(crate) output: BufferId,
}

#[derive(Clone, Debug)]
pub(crate) enum Instruction {
    Load(View),
    /// In an [`Update`], the present value of the variable at this index of `stores`.
    Current(usize),
    Size(SizeId),
    /// The element's position in row-major order.
    Position,
    Zero,
    /// A uniform random number from this stream, for the element's position.
    Random(u64),
    Unary(UnaryOp, usize),
    Binary(BinaryOp, usize, usize),
    Select(usize, usize, usize),
    Cast(usize),
}

impl Instruction {
    /// The positions of the instructions whose results this one reads.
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
/// The output has the type of the matrices.
#[derive(Clone, Debug)]
pub(crate) struct Pack {
    /// The first element of each matrix.
    pub(crate) matrices: View,
    pub(crate) batch: SizeId,
    pub(crate) k: StridedAxis,
    pub(crate) n: StridedAxis,
    /// The positions in a convolution's filter, or 1. The rows come as `[k / taps, taps]` and are
    /// packed as `[taps, k / taps]`, to match channels-last input.
    pub(crate) taps: SizeId,
    pub(crate) output: BufferId,
}

/// What a kernel applies to each row before it stores it: `(row + bias) * scale + shift +
/// residual`, and then the activation or the clamp. Bias, scale and shift have a value per column.
#[derive(Clone, Debug, Default)]
pub(crate) struct Epilogue {
    pub(crate) bias: Option<BufferId>,
    pub(crate) scale: Option<BufferId>,
    pub(crate) shift: Option<BufferId>,
    /// The start of each row.
    pub(crate) residual: Option<View>,
    /// Set if the residual is not added, but is the result of this activation: ReLU, tanh or ELU. The
    /// row is then multiplied by the activation's derivative, as in a backward pass.
    pub(crate) gate: Option<UnaryOp>,
    pub(crate) activation: Option<UnaryOp>,
    pub(crate) clamp: Clamp,
}

/// The lower and the upper limit, neither of them NaN.
pub(crate) type Clamp = [Option<f32>; 2];

/// `batch` products of A, which is `[m, k]`, and B, which is `[k, n]`.
///
/// A is read in place: an element's address is the sum of an offset from `a` and one from
/// `k_offsets`. So a convolution is this kernel too (implicit GEMM), and needs no im2col buffer.
#[derive(Clone, Debug)]
pub(crate) struct MatMul {
    /// The start of each of the `batch * m` rows.
    pub(crate) a: View,
    /// The offsets of a row's `k` elements from its start.
    pub(crate) k_offsets: View,
    pub(crate) b: BufferId,
    /// Only a packed `b` can be narrower than `f32`. The kernel widens it, and sums in `f32`.
    pub(crate) b_dtype: DType,
    /// Set if `b` is not packed.
    pub(crate) unpacked: Option<Unpacked>,
    pub(crate) epilogue: Epilogue,
    /// How far the epilogue's columns advance per product: `n` for a grouped convolution, else 0.
    pub(crate) epilogue_stride: SizeId,
    pub(crate) batch: SizeId,
    pub(crate) m: SizeId,
    /// The `m` of the whole batch, of which this kernel may have a microbatch. It chooses the method.
    pub(crate) whole_m: SizeId,
    pub(crate) k: SizeId,
    pub(crate) n: SizeId,
    /// The start of each row.
    pub(crate) output: View,
    /// A's rows are contiguous, B is packed, and the output densely fills its buffer.
    pub(crate) is_dense: bool,
    /// The order of each sum depends on `k` and `n` alone, so a row's bits do not depend on the others.
    pub(crate) is_batch_invariant: bool,
    /// The output's height and width, if Winograd's algorithm applies: an ungrouped 3×3 convolution
    /// with stride and dilation 1, channels last and in multiples of 16, and B packed.
    pub(crate) winograd_size: Option<[SizeId; 2]>,
}

/// A B operand that the kernel packs on the fly, a block at a time.
#[derive(Clone, Debug)]
pub(crate) struct Unpacked {
    /// The first element of each matrix.
    pub(crate) matrices: View,
    /// The offset of each row from the start of its matrix.
    pub(crate) rows: View,
    pub(crate) column_stride: SizeId,
}

/// Pooling or a depthwise convolution, from and to dense `[images, .., channels]`.
#[derive(Clone, Debug)]
pub(crate) struct Pool {
    pub(crate) op: PoolOp,
    pub(crate) input: View,
    pub(crate) images: SizeId,
    pub(crate) axes: [PoolWindow; 3],
    pub(crate) channels: SizeId,
    pub(crate) epilogue: Epilogue,
    pub(crate) output: BufferId,
}

/// The gradient of a max pool, with dense operands as for a [`Pool`].
#[derive(Clone, Debug)]
pub(crate) struct Unpool {
    /// The pool's input, its result, and the gradient of that.
    pub(crate) operands: [View; 3],
    pub(crate) images: SizeId,
    pub(crate) axes: [PoolWindow; 3],
    pub(crate) channels: SizeId,
    pub(crate) output: BufferId,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum PoolOp {
    Max,
    Sum,
    /// The buffer holds the weights as `[taps, channels]`.
    Depthwise(BufferId),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct PoolWindow {
    pub(crate) input: SizeId,
    pub(crate) output: SizeId,
    pub(crate) kernel: SizeId,
    pub(crate) padding: SizeId,
    pub(crate) step: usize,
    pub(crate) dilation: usize,
}

/// Softmax, log-softmax or normalisation of each row of a dense `[count, length]`.
#[derive(Clone, Debug)]
pub(crate) struct RowWise {
    pub(crate) function: Composite,
    pub(crate) input: View,
    pub(crate) count: SizeId,
    pub(crate) length: SizeId,
    pub(crate) epilogue: Epilogue,
    pub(crate) output: BufferId,
}

/// A batch of matrices whose rows are each contiguous.
#[derive(Clone, Debug)]
pub(crate) struct Matrices {
    pub(crate) starts: View,
    pub(crate) rows: StridedAxis,
    pub(crate) width: SizeId,
}

/// See [`Fused::Attention`](crate::graph::Fused::Attention).
#[derive(Clone, Debug)]
pub(crate) struct Attention {
    pub(crate) batch: SizeId,
    pub(crate) queries: Matrices,
    pub(crate) keys: Matrices,
    pub(crate) values: Matrices,
    pub(crate) mask: Option<Matrices>,
    pub(crate) scale: f32,
    pub(crate) zeroes_nan: bool,
    pub(crate) output: Matrices,
}

/// See [`DecodingOp`](crate::graph::decoding::DecodingOp). All operands are dense.
#[derive(Clone, Debug)]
pub(crate) struct PagedAttention {
    pub(crate) layer: AttentionLayer,
    pub(crate) queries: View,
    pub(crate) keys: View,
    pub(crate) values: View,
    pub(crate) spans: View,
    pub(crate) pages: View,
    pub(crate) rotations: Option<View>,
    pub(crate) span_count: SizeId,
    pub(crate) output: BufferId,
}

/// See [`DecodingOp`](crate::graph::decoding::DecodingOp). All operands are dense.
#[derive(Clone, Debug)]
pub(crate) struct Sample {
    pub(crate) logits: View,
    pub(crate) settings: View,
    pub(crate) rows: SizeId,
    pub(crate) vocabulary: SizeId,
    pub(crate) output: BufferId,
}

/// A dense tensor seen as `[outer, length, inner]`.
#[derive(Clone, Debug)]
pub(crate) struct SplitAtAxis {
    pub(crate) view: View,
    pub(crate) outer: SizeId,
    pub(crate) length: SizeId,
    pub(crate) inner: SizeId,
}

#[derive(Clone, Debug)]
pub(crate) struct Reduce {
    pub(crate) op: ReduceOp,
    pub(crate) input: SplitAtAxis,
    pub(crate) output: BufferId,
}

/// Selects `[outer, count, inner]` from a dense `[outer, length, inner]`.
#[derive(Clone, Debug)]
pub(crate) struct Indexing {
    pub(crate) data: SplitAtAxis,
    /// The indices are a dense `[count]`, or `[outer, count, inner]` if `per_element`.
    pub(crate) indices: View,
    pub(crate) per_element: bool,
    pub(crate) count: SizeId,
    pub(crate) subject: ErrorContext,
}

/// What the error about an index out of range says.
#[derive(Clone, Debug)]
pub(crate) enum ErrorContext {
    /// The text names the indices and the data.
    Indexing(Arc<str>),
    /// The gather implements a check, whose failures are bad indices. The text is its reason.
    Requirement(Arc<str>),
}

/// Data of a narrow float type is a weight, and is widened: the output is then `f32`.
#[derive(Clone, Debug)]
pub(crate) struct Gather {
    pub(crate) indexing: Indexing,
    /// Set if the data's buffer is a packed matrix, whose column `i` is the data's row `i`. Then
    /// `outer` is 1, and the indices are not per element.
    pub(crate) packing: Option<Packing>,
    pub(crate) output: BufferId,
}

/// Writes or accumulates into the indexed elements, in place.
#[derive(Clone, Debug)]
pub(crate) struct Scatter {
    pub(crate) indexing: Indexing,
    /// The view is dense.
    pub(crate) updates: View,
    pub(crate) combine: Option<BinaryOp>,
}

/// A scan: runs `body` once per iteration. Every value that it names densely fills its buffer.
#[derive(Clone, Debug)]
pub(crate) struct Loop {
    pub(crate) iterations: SizeId,
    pub(crate) reverse: bool,
    /// The scanned inputs, of which a slice is copied in before each iteration.
    pub(crate) items: Vec<Sliced>,
    pub(crate) carries: Vec<LoopCarry>,
    pub(crate) body: Vec<Kernel>,
    /// The stacked outputs, of which a slice is copied out after each iteration.
    pub(crate) stacks: Vec<Sliced>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sliced {
    pub(crate) whole: BufferId,
    pub(crate) slice: BufferId,
    pub(crate) slice_bytes: SizeId,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LoopCarry {
    pub(crate) initial: BufferId,
    pub(crate) current: BufferId,
    pub(crate) next: BufferId,
    pub(crate) last: BufferId,
    pub(crate) bytes: SizeId,
}

type BufferIds = SmallVec<[BufferId; 4]>;

impl Kernel {
    pub(super) fn reads(&self) -> BufferIds {
        let mut reads = self.own_reads();
        if let Self::Loop(repeated) = self {
            reads.extend(repeated.body.iter().flat_map(Self::reads));
        }
        reads
    }

    /// For a loop, these leave out what its body reads.
    pub(super) fn own_reads(&self) -> BufferIds {
        let with = |epilogue: &Epilogue, operands: &[BufferId]| {
            let residual = epilogue.residual.as_ref().map(|residual| residual.buffer);
            let extras = [epilogue.bias, epilogue.scale, epilogue.shift, residual];
            operands.iter().copied().chain(extras.into_iter().flatten()).collect()
        };
        match self {
            Self::Guard(guard) => smallvec![guard.values.buffer],
            Self::Map(Map { code, .. })
            | Self::MapSum(MapSum { code, .. })
            | Self::Update(Update { code, .. }) => {
                let loads = code.iter().filter_map(|(instruction, _)| match instruction {
                    Instruction::Load(view) => Some(view.buffer),
                    _ => None,
                });
                loads.collect()
            }
            Self::Pack(pack) => smallvec![pack.matrices.buffer],
            Self::MatMul(matmul) => with(&matmul.epilogue, &[matmul.a.buffer, matmul.b]),
            Self::Pool(pool) => match pool.op {
                PoolOp::Depthwise(weights) => with(&pool.epilogue, &[pool.input.buffer, weights]),
                PoolOp::Max | PoolOp::Sum => with(&pool.epilogue, &[pool.input.buffer]),
            },
            Self::Unpool(unpool) => unpool.operands.iter().map(|view| view.buffer).collect(),
            Self::RowWise(rowwise) => with(&rowwise.epilogue, &[rowwise.input.buffer]),
            Self::Attention(Attention { queries, keys, values, mask, .. }) => {
                [queries, keys, values].into_iter().chain(mask).map(|x| x.starts.buffer).collect()
            }
            Self::PagedAttention(PagedAttention {
                queries,
                keys,
                values,
                spans,
                pages,
                rotations,
                ..
            }) => [queries, keys, values, spans, pages]
                .into_iter()
                .chain(rotations)
                .map(|x| x.buffer)
                .collect(),
            Self::Sample(sample) => smallvec![sample.logits.buffer, sample.settings.buffer],
            Self::Reduce(reduce) => smallvec![reduce.input.view.buffer],
            Self::Gather(Gather { indexing, .. }) => {
                smallvec![indexing.data.view.buffer, indexing.indices.buffer]
            }
            Self::Scatter(scatter) => {
                smallvec![scatter.indexing.indices.buffer, scatter.updates.buffer]
            }
            Self::Loop(Loop { items, carries, stacks, .. }) => {
                let wholes = items.iter().map(|item| item.whole);
                let carried = carries.iter().flat_map(|carry| [carry.initial, carry.next]);
                let slices = stacks.iter().map(|stack| stack.slice);
                wholes.chain(carried).chain(slices).collect()
            }
        }
    }

    /// The kernel's main output. Only loops and updates write further buffers.
    #[inline]
    pub(crate) fn output(&self) -> BufferId {
        match self {
            Self::Map(Map { output, .. }) | Self::MatMul(MatMul { output, .. }) => output.buffer,
            Self::Attention(attention) => attention.output.starts.buffer,
            Self::Scatter(scatter) => scatter.indexing.data.view.buffer,
            Self::Update(update) => update.stores[0].0,
            Self::Guard(Guard { output, .. })
            | Self::Pack(Pack { output, .. })
            | Self::MapSum(MapSum { output, .. })
            | Self::Pool(Pool { output, .. })
            | Self::Unpool(Unpool { output, .. })
            | Self::RowWise(RowWise { output, .. })
            | Self::PagedAttention(PagedAttention { output, .. })
            | Self::Sample(Sample { output, .. })
            | Self::Reduce(Reduce { output, .. })
            | Self::Gather(Gather { output, .. }) => *output,
            Self::Loop(Loop { carries, stacks, .. }) => {
                carries.first().map_or_else(|| stacks[0].whole, |carry| carry.last)
            }
        }
    }

    pub(super) fn writes(&self) -> BufferIds {
        let Self::Loop(Loop { items, carries, body, stacks, .. }) = self else {
            return smallvec![self.output()];
        };
        let slices = items.iter().map(|item| item.slice);
        let carried = carries.iter().flat_map(|carry| [carry.current, carry.last]);
        let wholes = stacks.iter().map(|stack| stack.whole);
        slices.chain(carried).chain(wholes).chain(body.iter().map(Self::output)).collect()
    }
}
