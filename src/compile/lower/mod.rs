//! Lowers nodes to kernels over numbered buffers, in one list for all entries. The split decides
//! afterwards where each buffer lives.

mod along_axis;
mod attention;
mod conv;
mod decoding;
mod entry_io;
mod epilogue;
mod map;
mod matmul;
mod padding;
mod scan;
mod update;

use super::fusion::{Chain, Fusion, NodeRole, Stage, fuse};
use super::kernel::{BufferId, Code, Instruction, Kernel, Map, SizeId, Sliced, StridedAxis, View};
use super::lowered::{BufferInfo, BufferKind, Lowered};
use super::strided::{AxisOrder, Strided};
use super::target::Target;
use super::working_graph::WorkingGraph;
use crate::graph::{Fused, Node, NodeId, Op, Origin, Structure, TensorInfo};
use crate::tensor::{DType, Dim, element_count};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

struct Lowering<'a> {
    nodes: &'a [Node],
    variables: &'a [TensorInfo],
    fusion: Fusion,
    target: Target,
    /// Whether the graph is a decoding step, whose rows must not affect each other's bits.
    is_batch_invariant: bool,
    values: HashMap<NodeId, Strided>,
    size_ids: HashMap<Dim, SizeId>,
    dense_copies: HashMap<(Strided, Stage), Strided>,
    packed_copies: HashMap<(Strided, Dim), BufferId>,
    padded_buffers: PaddedBuffers,
    /// The concatenations that append to a state in place.
    appends: HashSet<NodeId>,
    scans: Scans,
    /// The origin of the node that is being lowered.
    origin: Option<&'a Origin>,
    out: Lowered,
}

/// For each spatial axis, the zeros before and after it.
type Padding = Vec<[Dim; 2]>;

struct PaddedBuffers {
    /// The padding that the first convolution to pad a value asks for.
    wanted: HashMap<NodeId, Padding>,
    /// The buffers that have padding, each with the view of its interior.
    made: HashMap<BufferId, (Strided, Padding)>,
    /// The padded copies of values that were not computed into a padded buffer.
    copies: HashMap<(NodeId, Padding), Strided>,
}

#[derive(Default)]
struct Scans {
    body: Vec<Kernel>,
    items: Vec<Sliced>,
    /// Each loop, with each node of its body whose values are stacked.
    stacked: BTreeSet<(NodeId, NodeId)>,
    /// The key is the loop, the node in its body, and whether the result is stacked.
    results: HashMap<(NodeId, NodeId, bool), Strided>,
}

pub(super) fn lower(graph: &WorkingGraph, sealed: &Structure, target: Target) -> Lowered {
    let mut lowering = Lowering {
        nodes: &graph.nodes,
        variables: &sealed.variables,
        fusion: fuse(graph, target),
        target,
        is_batch_invariant: graph.nodes.iter().any(|node| matches!(node.op, Op::Decoding(_))),
        values: HashMap::new(),
        size_ids: HashMap::new(),
        dense_copies: HashMap::new(),
        packed_copies: HashMap::new(),
        padded_buffers: PaddedBuffers::new(&graph.nodes),
        appends: HashSet::new(),
        scans: Scans::new(&graph.nodes),
        origin: None,
        out: Lowered::default(),
    };
    lowering.place_state(graph, &sealed.entries);
    for id in 0..graph.nodes.len() {
        if let Some(value) = lowering.node(id) {
            lowering.values.insert(id, value);
        }
    }
    lowering.origin = None;
    for (index, entry) in sealed.entries.iter().enumerate() {
        let mut io = lowering.io(entry, &graph.inputs[index], &graph.outputs[index]);
        io.commit = lowering.commit(&graph.effects[index]);
        lowering.out.io.push(io);
    }
    lowering.out
}

impl Lowering<'_> {
    /// Emits a node's kernels and says where its value is, if it has one.
    fn node(&mut self, id: NodeId) -> Option<Strided> {
        let node = &self.nodes[id];
        self.origin = Some(&node.origin);
        match self.fusion.roles[id] {
            NodeRole::FusedInto(_) => return None,
            NodeRole::ChainEnd(chain) => return Some(self.chain(id, chain)),
            NodeRole::Standalone => {}
        }
        if self.target.fuses_sum && self.try_map_sum(id) {
            return None;
        }
        Some(match &node.op {
            Op::Input(_) if self.values.contains_key(&id) => return None,
            Op::Input(_) => self.buffer_for(id, BufferKind::Input),
            Op::Constant(tensor) => self.buffer_for(id, BufferKind::Constant(Arc::clone(tensor))),
            Op::Variable(_) => self.buffer_for(id, BufferKind::Variable),
            Op::Slot(_) | Op::Update | Op::AssertFinite(_) => return None,
            Op::Assign => {
                self.out.variables.push(self.values[&node.operands[0]].buffer);
                return None;
            }
            Op::Size(_)
            | Op::Iota(_)
            | Op::Random { .. }
            | Op::Unary(_)
            | Op::Binary(_)
            | Op::Select
            | Op::Cast(_) => self.map(id),
            Op::MatMul | Op::Conv { .. } | Op::Pool { .. } | Op::Fused(Fused::RowWise(_)) => {
                unreachable!("fusion makes it the head of a chain")
            }
            Op::Composite(_)
            | Op::BatchNorm { .. }
            | Op::BatchNormInTraining
            | Op::StopGradient
            | Op::Dropout(_)
            | Op::SelectByMode
            | Op::Assume(_) => {
                unreachable!("the passes remove it")
            }
            Op::Fused(Fused::Attention { scale, keys_are_transposed, zeroes_nan }) => {
                self.attention(id, scale.get(), *keys_are_transposed, *zeroes_nan)
            }
            Op::Decoding(op) => self.decoding(id, *op),
            Op::MaxPoolGradient { kernel, strides } => self.unpool(id, kernel, strides),
            Op::Reduce { op, axis } => self.reduce(id, *op, *axis),
            Op::AssertZero(_) => self.gather(id, 0, false),
            Op::Gather { axis } => self.gather(id, *axis, false),
            Op::GatherElements { axis } => self.gather(id, *axis, true),
            Op::Scatter { axis, per_element, combine } => {
                self.scatter(id, *axis, *per_element, *combine)
            }
            Op::Scan(op) => return self.scan(id, op),
            Op::Reshape(shape) => self.reshaped(&self.operand(id, 0), shape),
            Op::Transpose(order) => self.operand(id, 0).transposed(order),
            Op::Broadcast(shape) => self.operand(id, 0).broadcast(shape),
            Op::Slice { axis, start, length, step } => {
                self.operand(id, 0).sliced(*axis, start, length, *step)
            }
            Op::Concat { axis } => self.concat(id, *axis),
        })
    }

    fn chain(&mut self, last: NodeId, chain: Chain) -> Strided {
        self.origin = Some(&self.nodes[chain.head].origin);
        match &self.nodes[chain.head].op {
            Op::MatMul => self.matmul(last, chain),
            Op::Conv { strides, groups } => self.conv(last, chain, strides, *groups),
            Op::Pool { op, kernel, strides } => self.pool(last, chain, *op, kernel, strides),
            Op::Fused(Fused::RowWise(function)) => self.rowwise(last, chain, *function),
            op => unreachable!("{op} has no epilogue"),
        }
    }

    fn concat(&mut self, id: NodeId, axis: usize) -> Strided {
        let parts = (0..self.nodes[id].operands.len()).map(|position| self.operand(id, position));
        let (parts, appends): (Vec<Strided>, _) = (parts.collect(), self.appends.contains(&id));
        let whole = match appends {
            true => Strided { shape: self.nodes[id].ty.shape.clone(), ..parts[0].clone() },
            false => self.buffer_in_order(id, &self.order_among(id, &parts)),
        };
        let mut start = Dim::ZERO;
        for (position, mut part) in parts.into_iter().enumerate() {
            if !appends || position > 0 {
                if part.buffer == whole.buffer {
                    part = self.dense_copy(&part, Stage::Step);
                }
                self.copy(&part, &whole.sliced(axis, &start, &part.shape[axis], 1));
            }
            start = start + &part.shape[axis];
        }
        whole
    }

    /// A result lies in memory as its operands do, so that channels stay last between convolutions.
    fn order_among(&self, id: NodeId, operands: &[Strided]) -> AxisOrder {
        let inherited = operands.iter().find_map(Strided::order);
        inherited.unwrap_or_else(|| (0..self.nodes[id].ty.shape.len()).collect())
    }

    fn operand(&self, id: NodeId, position: usize) -> Strided {
        self.values[&self.nodes[id].operands[position]].clone()
    }

    /// Whether the value densely fills a buffer that has alignment padding, which inputs lack.
    fn fills_buffer(&self, value: &Strided) -> bool {
        let kind = &self.out.buffers[value.buffer].kind;
        !matches!(kind, BufferKind::Input | BufferKind::State)
            && value.is_dense()
            && self.spans_buffer(value)
    }

    fn spans_buffer(&self, value: &Strided) -> bool {
        let bytes = &self.out.sizes[self.out.buffers[value.buffer].bytes.0];
        value.offset.is(0) && *bytes == element_count(&value.shape) * value.dtype.size()
    }

    /// The earliest stage at which a view can be read.
    fn stage_of(&self, value: &Strided) -> Stage {
        let mut dims = value.shape.iter().chain(&value.strides).chain([&value.offset]);
        let own = if dims.all(|dim| dim.fixed().is_some()) { Stage::Assign } else { Stage::Step };
        own.max(self.out.buffers[value.buffer].stage)
    }

    /// If the value has to be copied, the copy keeps the order of its axes where that is possible.
    fn reshaped(&mut self, value: &Strided, shape: &[Dim]) -> Strided {
        if let Some(view) = value.reshaped(shape) {
            return view;
        }
        let closed_up = value.order().and_then(|order| {
            let view = Strided::in_order(0, value.dtype, &value.shape, &order).reshaped(shape)?;
            Some((value.transposed(&order), view))
        });
        let (source, view) =
            closed_up.unwrap_or_else(|| (value.clone(), Strided::dense(0, value.dtype, shape)));
        Strided { buffer: self.dense_copy(&source, Stage::Assign).buffer, ..view }
    }

    fn dense(&mut self, value: Strided) -> Strided {
        if value.is_dense() { value } else { self.dense_copy(&value, Stage::Assign) }
    }

    fn whole_buffer(&mut self, value: &Strided) -> BufferId {
        if self.fills_buffer(value) {
            value.buffer
        } else {
            self.dense_copy(value, Stage::Assign).buffer
        }
    }

    /// Copies a value into a buffer of its own, as early as possible but not before `earliest`.
    fn dense_copy(&mut self, value: &Strided, earliest: Stage) -> Strided {
        let stage = self.stage_of(value).max(earliest);
        let key = (value.clone(), stage);
        if let Some(copy) = self.dense_copies.get(&key) {
            return copy.clone();
        }
        let copy = self.buffer(BufferKind::Computed, stage, value.dtype, &value.shape);
        self.copy(value, &copy);
        self.dense_copies.insert(key, copy.clone());
        copy
    }

    fn copy(&mut self, from: &Strided, to: &Strided) {
        let order = to.order().unwrap_or_else(|| (0..to.shape.len()).collect());
        let [mut from, mut to] = [from, to].map(|value| value.transposed(&order));
        if (from.dtype, to.dtype) == (DType::F64, DType::F64) {
            // Kernels hold every float as `f32`, so only integers carry all 64 bits.
            (from.dtype, to.dtype) = (DType::I64, DType::I64);
        }
        let code = vec![(Instruction::Load(self.view(&from)), from.dtype)];
        self.emit_map(code, &to);
    }

    fn emit_map(&mut self, code: Code, to: &Strided) {
        let (count, output) = (self.size(&element_count(&to.shape)), self.view(to));
        let registers = self.registers(&code, [code.len() - 1]);
        self.emit(Kernel::Map(Map { count, code, registers, output }));
    }

    fn emit(&mut self, kernel: Kernel) {
        match self.out.buffers[kernel.output()].stage {
            Stage::Iteration => self.scans.body.push(kernel),
            Stage::Assign | Stage::Step => self.out.kernels.push(kernel),
        }
    }

    fn buffer_in_order(&mut self, id: NodeId, order: &[usize]) -> Strided {
        let plain = self.buffer_for(id, BufferKind::Computed);
        Strided::in_order(plain.buffer, plain.dtype, &plain.shape, order)
    }

    fn buffer_for(&mut self, id: NodeId, kind: BufferKind) -> Strided {
        let ty = &self.nodes[id].ty;
        self.buffer(kind, self.fusion.stages[id], ty.dtype, &ty.shape)
    }

    fn buffer(&mut self, kind: BufferKind, stage: Stage, dtype: DType, shape: &[Dim]) -> Strided {
        let bytes = self.size(&(element_count(shape) * dtype.size()));
        self.out.buffers.push(BufferInfo { kind, stage, bytes, origin: self.origin.cloned() });
        Strided::dense(self.out.buffers.len() - 1, dtype, shape)
    }

    fn view(&mut self, value: &Strided) -> View {
        let axes = value.merged_axes();
        let axes = axes.iter().map(|(length, stride)| self.axis(length, stride)).collect();
        View { buffer: value.buffer, dtype: value.dtype, offset: self.size(&value.offset), axes }
    }

    fn axis(&mut self, length: &Dim, stride: &Dim) -> StridedAxis {
        StridedAxis { length: self.size(length), stride: self.size(stride) }
    }

    fn size(&mut self, dim: &Dim) -> SizeId {
        *self.size_ids.entry(dim.clone()).or_insert_with(|| {
            self.out.sizes.push(dim.clone());
            SizeId(self.out.sizes.len() - 1)
        })
    }
}
