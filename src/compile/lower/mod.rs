//! Nodes to kernels over numbered buffers, in one list for all entries. Where each buffer lives is
//! decided afterwards, by the split.

mod attention;
mod border;
mod ends;
mod epilogue;
mod map;
mod pick;
mod product;
mod scan;
mod update;
mod window;

use super::draft::Draft;
use super::fusion::{Chain, Fusion, Role, Stage, fuse};
use super::kernel::{Axis, BufferId, Code, Instruction, Kernel, Map, Size, Sliced, View};
use super::lowered::{Buffer, Contents, Lowered};
use super::strided::{Order, Strided};
use super::target::Target;
use crate::graph::{Fused, Node, NodeId, Op, Origin, Structure, TensorInfo};
use crate::tensor::{DType, Dim, element_count};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

struct Lowering<'a> {
    nodes: &'a [Node],
    variables: &'a [TensorInfo],
    fusion: Fusion,
    target: Target,
    values: HashMap<NodeId, Strided>,
    size_ids: HashMap<Dim, Size>,
    dense_copies: HashMap<(Strided, Stage), Strided>,
    packed_copies: HashMap<(Strided, Dim), BufferId>,
    borders: Borders,
    /// The concatenations that append to a state in place.
    appends: HashSet<NodeId>,
    scans: Scans,
    /// That of the node that is being lowered.
    origin: Option<&'a Origin>,
    out: Lowered,
}

/// Per spatial axis, before and after.
type Border = Vec<[Dim; 2]>;

struct Borders {
    /// What the first convolution that pads a value asks for.
    wanted: HashMap<NodeId, Border>,
    /// The buffers that have one, with what lies inside it.
    made: HashMap<BufferId, (Strided, Border)>,
    /// Of values that had to be copied into one.
    copies: HashMap<(NodeId, Border), Strided>,
}

#[derive(Default)]
struct Scans {
    body: Vec<Kernel>,
    items: Vec<Sliced>,
    /// Each loop with each node whose values are wanted from every turn.
    stacked: BTreeSet<(NodeId, NodeId)>,
    /// By the loop, the node in its body, and whether it is stacked.
    results: HashMap<(NodeId, NodeId, bool), Strided>,
}

pub(super) fn lower(draft: &Draft, graph: &Structure, target: Target) -> Lowered {
    let mut lowering = Lowering {
        nodes: &draft.nodes,
        variables: &graph.variables,
        fusion: fuse(draft, target),
        target,
        values: HashMap::new(),
        size_ids: HashMap::new(),
        dense_copies: HashMap::new(),
        packed_copies: HashMap::new(),
        borders: Borders::new(&draft.nodes),
        appends: HashSet::new(),
        scans: Scans::new(&draft.nodes),
        origin: None,
        out: Lowered::default(),
    };
    lowering.place_state(draft, &graph.entries);
    for id in 0..draft.nodes.len() {
        if let Some(value) = lowering.node(id) {
            lowering.values.insert(id, value);
        }
    }
    lowering.origin = None;
    for (index, entry) in graph.entries.iter().enumerate() {
        let mut ends = lowering.ends(entry, &draft.inputs[index], &draft.outputs[index]);
        ends.commit = lowering.commit(&draft.effects[index]);
        lowering.out.ends.push(ends);
    }
    lowering.out
}

impl Lowering<'_> {
    /// Emits a node's kernels and says where its value is, if it has one.
    fn node(&mut self, id: NodeId) -> Option<Strided> {
        let node = &self.nodes[id];
        self.origin = Some(&node.origin);
        match self.fusion.roles[id] {
            Role::Inside(_) => return None,
            Role::Chain(chain) => return Some(self.chain(id, chain)),
            Role::Own => {}
        }
        if self.target.fuses_sum && self.try_sums(id) {
            return None;
        }
        Some(match &node.op {
            Op::Input(_) if self.values.contains_key(&id) => return None,
            Op::Input(_) => self.buffer_for(id, Contents::Input),
            Op::Constant(tensor) => self.buffer_for(id, Contents::Constant(Arc::clone(tensor))),
            Op::Variable(_) => self.buffer_for(id, Contents::Variable),
            Op::Slot(_) | Op::Update | Op::Guard(_) => return None,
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
            Op::MatMul | Op::Conv { .. } | Op::Pool { .. } | Op::Fused(Fused::Lines(_)) => {
                unreachable!("fusion makes it the head of a chain")
            }
            Op::Composite(_)
            | Op::BatchNorm { .. }
            | Op::TrainedNorm
            | Op::StopGradient
            | Op::Dropout(_)
            | Op::ByMode
            | Op::Assume(_) => {
                unreachable!("the passes remove it")
            }
            Op::Fused(Fused::Attention { scale, keys_are_transposed, zeroes_nan }) => {
                self.attention(id, scale.get(), *keys_are_transposed, *zeroes_nan)
            }
            Op::Unpool { kernel, strides } => self.unpool(id, kernel, strides),
            Op::Reduce { op, axis } => self.reduce(id, *op, *axis),
            Op::Require(_) => self.gather(id, 0, false),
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
            Op::MatMul => self.product(last, chain),
            Op::Conv { strides, groups } => self.conv(last, chain, strides, *groups),
            Op::Pool { op, kernel, strides } => self.pool(last, chain, *op, kernel, strides),
            Op::Fused(Fused::Lines(function)) => self.lines(last, chain, *function),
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
    fn order_among(&self, id: NodeId, operands: &[Strided]) -> Order {
        let inherited = operands.iter().find_map(Strided::order);
        inherited.unwrap_or_else(|| (0..self.nodes[id].ty.shape.len()).collect())
    }

    fn operand(&self, id: NodeId, position: usize) -> Strided {
        self.values[&self.nodes[id].operands[position]].clone()
    }

    /// Whether the value is densely all of a padded buffer.
    fn is_own(&self, value: &Strided) -> bool {
        let contents = &self.out.buffers[value.buffer].contents;
        !matches!(contents, Contents::Input | Contents::State)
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

    /// If it has to be copied, it keeps the order of its axes where that will do.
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

    fn own_buffer(&mut self, value: &Strided) -> BufferId {
        if self.is_own(value) { value.buffer } else { self.dense_copy(value, Stage::Assign).buffer }
    }

    /// A copy in a buffer of its own, made as early as can be but not before `earliest`.
    fn dense_copy(&mut self, value: &Strided, earliest: Stage) -> Strided {
        let stage = self.stage_of(value).max(earliest);
        let key = (value.clone(), stage);
        if let Some(copy) = self.dense_copies.get(&key) {
            return copy.clone();
        }
        let copy = self.buffer(Contents::Computed, stage, value.dtype, &value.shape);
        self.copy(value, &copy);
        self.dense_copies.insert(key, copy.clone());
        copy
    }

    fn copy(&mut self, from: &Strided, to: &Strided) {
        let order = to.order().unwrap_or_else(|| (0..to.shape.len()).collect());
        let code = vec![(Instruction::Load(self.view(&from.transposed(&order))), from.dtype)];
        self.emit_map(code, &to.transposed(&order));
    }

    fn emit_map(&mut self, code: Code, to: &Strided) {
        let (count, output) = (self.size(&element_count(&to.shape)), self.view(to));
        let registers = self.registers(&code, [code.len() - 1]);
        self.emit(Kernel::Map(Map { count, code, registers, output }));
    }

    fn emit(&mut self, kernel: Kernel) {
        match self.out.buffers[kernel.output()].stage {
            Stage::Turn => self.scans.body.push(kernel),
            Stage::Assign | Stage::Step => self.out.kernels.push(kernel),
        }
    }

    fn buffer_in_order(&mut self, id: NodeId, order: &[usize]) -> Strided {
        let plain = self.buffer_for(id, Contents::Computed);
        Strided::in_order(plain.buffer, plain.dtype, &plain.shape, order)
    }

    fn buffer_for(&mut self, id: NodeId, contents: Contents) -> Strided {
        let ty = &self.nodes[id].ty;
        self.buffer(contents, self.fusion.stages[id], ty.dtype, &ty.shape)
    }

    fn buffer(&mut self, contents: Contents, stage: Stage, dtype: DType, shape: &[Dim]) -> Strided {
        let bytes = self.size(&(element_count(shape) * dtype.size()));
        self.out.buffers.push(Buffer { contents, stage, bytes, origin: self.origin.cloned() });
        Strided::dense(self.out.buffers.len() - 1, dtype, shape)
    }

    fn view(&mut self, value: &Strided) -> View {
        let axes = value.merged_axes();
        let axes = axes.iter().map(|(length, stride)| self.axis(length, stride)).collect();
        View { buffer: value.buffer, dtype: value.dtype, offset: self.size(&value.offset), axes }
    }

    fn axis(&mut self, length: &Dim, stride: &Dim) -> Axis {
        Axis { length: self.size(length), stride: self.size(stride) }
    }

    fn size(&mut self, dim: &Dim) -> Size {
        *self.size_ids.entry(dim.clone()).or_insert_with(|| {
            self.out.sizes.push(dim.clone());
            Size(self.out.sizes.len() - 1)
        })
    }
}
