//! Decides which nodes are computed once per weight version, and which share a kernel.

use super::kernel::{Clamp, MAX_AXES, MAX_INSTRUCTIONS};
use super::patterns::activation_gradient;
use super::target::Target;
use super::working_graph::{WorkingGraph, splat_value};
use crate::graph::{BinaryOp, Fused, Node, NodeId, Op, ReduceOp, ScanOp, UnaryOp};
use crate::tensor::{DType, element_count, fixed_extents};

use std::collections::{HashMap, HashSet};

/// When a value is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Stage {
    /// Once per weight version: it depends only on constants and variables that no entry writes.
    Assign,
    /// In each run.
    Step,
    /// In each iteration of a scan.
    Iteration,
}

/// A node whose kernel has an epilogue, with the later nodes that are fused into that epilogue.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Chain {
    pub(super) head: NodeId,
    /// The axis of the result that indexes the kernel's columns.
    pub(super) columns: usize,
    /// Bias, scale and shift, each with one value per column.
    pub(super) affine: [Option<NodeId>; 3],
    pub(super) residual: Option<NodeId>,
    /// As for [`Epilogue`](super::kernel::Epilogue).
    pub(super) gate: Option<UnaryOp>,
    pub(super) activation: Option<UnaryOp>,
    pub(super) clamp: Clamp,
    may_clamp: bool,
    may_gate: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum NodeRole {
    /// The node gets a kernel. If it is elementwise, that includes the nodes fused into it.
    Standalone,
    /// The node is computed inside the kernel of this later node, and never stored.
    FusedInto(NodeId),
    /// The node is the last of this chain, so it stands for the kernel's output.
    ChainEnd(Chain),
}

pub(super) struct Fusion {
    pub(super) stages: Vec<Stage>,
    pub(super) roles: Vec<NodeRole>,
    /// Maps an elementwise node to the sum that is its only user, directly or through a reshape.
    pub(super) sums: HashMap<NodeId, NodeId>,
}

pub(super) fn fuse(graph: &WorkingGraph, target: Target) -> Fusion {
    let nodes = &graph.nodes;
    // `None` stands for the caller, who reads the outputs.
    let mut users: Vec<Vec<Option<NodeId>>> = vec![Vec::new(); nodes.len()];
    let mut stages: Vec<Stage> = Vec::with_capacity(nodes.len());
    let updates = nodes.iter().filter(|node| node.op == Op::Update);
    let written: HashSet<NodeId> =
        updates.flat_map(|node| node.operands.iter().step_by(2)).copied().collect();
    for (id, node) in nodes.iter().enumerate() {
        node.operands.iter().for_each(|&operand| users[operand].push(Some(id)));
        let inherited = node.operands.iter().map(|&operand| stages[operand]);
        stages.push(match node.op {
            Op::Scan(ScanOp::Item { .. } | ScanOp::Carry { .. }) => Stage::Iteration,
            Op::Scan(_) => Stage::Step,
            _ if written.contains(&id) => Stage::Step,
            _ => inherited.fold(own_stage(node), Stage::max),
        });
    }
    graph.outputs.iter().flatten().for_each(|&output| users[output].push(None));

    let mut fusion =
        Fusion { stages, roles: vec![NodeRole::Standalone; nodes.len()], sums: HashMap::new() };
    for (head, node) in nodes.iter().enumerate() {
        let columns = match node.op {
            Op::MatMul | Op::Fused(Fused::RowWise(_)) => node.ty.shape.len() - 1,
            Op::Conv { .. } | Op::Pool { .. } => 1,
            _ => continue,
        };
        let (may_clamp, may_gate) = (target.fuses_clamp, target.fuses_gate);
        let chain = Chain { head, columns, may_clamp, may_gate, ..Chain::default() };
        fusion.extend_chain(chain, nodes, &users);
    }
    fusion.group_elementwise(nodes, &users);
    fusion.find_sums(nodes, &users);
    fusion
}

fn own_stage(node: &Node) -> Stage {
    let varies = matches!(node.op, Op::Input(_) | Op::Random { .. })
        || node.op.hidden_dims().iter().any(|dim| dim.fixed().is_none());
    if varies || fixed_extents(&node.ty.shape).is_none() { Stage::Step } else { Stage::Assign }
}

impl Fusion {
    /// Fuses the nodes that follow, while each has one user and the epilogue has room for it.
    fn extend_chain(&mut self, mut chain: Chain, nodes: &[Node], users: &[Vec<Option<NodeId>>]) {
        let mut members = vec![chain.head];
        let mut last = chain.head;
        while let [Some(user)] = users[last][..]
            && self.stages[user] == self.stages[last]
            && matches!(self.roles[user], NodeRole::Standalone)
        {
            let is_private = |&node: &NodeId| {
                users[node].len() == 1
                    && self.stages[node] == self.stages[user]
                    && matches!(self.roles[node], NodeRole::Standalone)
            };
            match activation_gradient(last, &nodes[user], nodes)
                .filter(|_| chain.has_room_for_gate())
            {
                Some(found) if found.inner.iter().all(is_private) => {
                    (chain.residual, chain.gate) = (Some(found.result), Some(found.activation));
                    members.extend(found.inner);
                }
                _ if chain.try_fuse(last, &nodes[user], nodes) => {}
                _ => break,
            }
            members.push(user);
            last = user;
        }
        members.iter().for_each(|&member| self.roles[member] = NodeRole::FusedInto(last));
        self.roles[last] = NodeRole::ChainEnd(chain);
    }

    fn find_sums(&mut self, nodes: &[Node], users: &[Vec<Option<NodeId>>]) {
        for (sum, node) in nodes.iter().enumerate() {
            let (Op::Reduce { op: ReduceOp::Sum, .. }, DType::F32) = (&node.op, node.ty.dtype)
            else {
                continue;
            };
            let operand = node.operands[0];
            let terms = match nodes[operand].op {
                Op::Reshape(_) => nodes[operand].operands[0],
                _ => operand,
            };
            if nodes[terms].op.is_elementwise()
                && matches!(self.roles[terms], NodeRole::Standalone)
                && self.stages[terms] == Stage::Step
                && [terms, operand].iter().all(|&id| users[id].len() == 1)
            {
                self.sums.insert(terms, sum);
            }
        }
    }

    /// Walks back from the outputs, and fuses a node into the kernel that all its users are in.
    fn group_elementwise(&mut self, nodes: &[Node], users: &[Vec<Option<NodeId>>]) {
        // For each root: its instructions, and its loads and stores, if nothing more is fused.
        let (mut lengths, mut accesses) = (vec![0; nodes.len()], vec![0; nodes.len()]);
        for (id, node) in nodes.iter().enumerate().rev() {
            let may_be_root = node.op.is_elementwise() || node.op == Op::Update;
            if !may_be_root || !matches!(self.roles[id], NodeRole::Standalone) {
                continue;
            }
            let root_of = |user: &Option<NodeId>| match self.roles[(*user)?] {
                NodeRole::FusedInto(root) => Some(root),
                _ => *user,
            };
            let accesses_with =
                |root: NodeId| accesses[root] - users[id].len() + node.operands.len();
            let root = users[id].first().and_then(root_of).filter(|&root| {
                lengths[root] > 0
                    && lengths[root] + node.operands.len() <= MAX_INSTRUCTIONS
                    && self.stages[root] == self.stages[id]
                    && users[id].iter().all(|user| root_of(user) == Some(root))
                    && accesses_with(root) * node.ty.shape.len() <= MAX_AXES
            });
            match root {
                Some(root) => {
                    self.roles[id] = NodeRole::FusedInto(root);
                    lengths[root] += node.operands.len();
                    accesses[root] = accesses_with(root);
                }
                None => [lengths[id], accesses[id]] = [1 + node.operands.len(); 2],
            }
        }
    }
}

impl Chain {
    pub(super) fn has_epilogue(&self) -> bool {
        let mut operands = self.affine.iter().chain([&self.residual]);
        operands.any(Option::is_some) || self.activation.is_some() || self.clamp != [None; 2]
    }

    fn has_room_for_gate(&self) -> bool {
        self.may_gate
            && self.residual.is_none()
            && self.activation.is_none()
            && self.clamp == [None; 2]
    }

    /// Adds `user` to the epilogue, whose result so far is `last`, and says whether that worked.
    fn try_fuse(&mut self, last: NodeId, user: &Node, nodes: &[Node]) -> bool {
        if self.activation.is_some() {
            return false;
        }
        let other = user.operands.iter().copied().find(|&operand| operand != last);
        let other = other.filter(|_| matches!(user.op, Op::Binary(_)));
        let number = other.and_then(|other| splat_value(nodes, other));
        match (&user.op, number.filter(|x| self.may_clamp && !x.is_nan()), self.clamp) {
            (Op::Binary(BinaryOp::Max), low @ Some(_), [None, None]) => self.clamp[0] = low,
            (Op::Binary(BinaryOp::Min), high @ Some(_), [_, None]) => self.clamp[1] = high,
            (.., [None, None]) => return self.try_fuse_unclamped(other, user, nodes),
            _ => return false,
        }
        true
    }

    fn try_fuse_unclamped(&mut self, other: Option<NodeId>, user: &Node, nodes: &[Node]) -> bool {
        let row = other.and_then(|other| as_column_vector(nodes, other, self.columns));
        let is_open = self.residual.is_none();
        match (&user.op, row, self.affine) {
            (Op::Unary(op), ..) => self.activation = Some(*op),
            (Op::Binary(BinaryOp::Add), Some(_), [None, None, None]) if is_open => {
                self.affine[0] = row
            }
            (Op::Binary(BinaryOp::Mul), Some(_), [_, None, None]) if is_open => {
                self.affine[1] = row
            }
            (Op::Binary(BinaryOp::Add), Some(_), [_, _, None]) if is_open => self.affine[2] = row,
            (Op::Binary(BinaryOp::Add), ..) if is_open => self.residual = other,
            _ => return false,
        }
        true
    }
}

/// The vector with one value per column that a value broadcasts, if it is such a broadcast.
fn as_column_vector(nodes: &[Node], id: NodeId, columns: usize) -> Option<NodeId> {
    let row = if matches!(nodes[id].op, Op::Broadcast(_)) { nodes[id].operands[0] } else { id };
    let (whole, shape) = (&nodes[id].ty.shape, &nodes[row].ty.shape);
    let length = &shape[(columns + shape.len()).checked_sub(whole.len())?];
    (*length == whole[columns] && element_count(shape) == *length).then_some(row)
}
