//! Which nodes are computed once per version, and which share a kernel.

use super::draft::{Draft, filling};
use super::kernel::{Bounds, MOST_AXES, MOST_INSTRUCTIONS};
use super::target::Target;
use crate::graph::{BinaryOp, Fused, Node, NodeId, Op, ReduceOp, ScanOp, UnaryOp};
use crate::tensor::{DType, element_count, fixed_extents};

use std::collections::{HashMap, HashSet};

/// When a value is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Stage {
    /// Once per version: it depends on constants alone, and on variables that no entry writes.
    Assign,
    /// In each run.
    Step,
    /// In each turn of a loop.
    Turn,
}

/// A node whose kernel has an epilogue, with the nodes that this takes over.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Chain {
    pub(super) head: NodeId,
    /// The axis that runs along the kernel's rows.
    pub(super) columns: usize,
    /// Bias, scale and shift, each with one value per column.
    pub(super) rows: [Option<NodeId>; 3],
    pub(super) addend: Option<NodeId>,
    pub(super) activation: Option<UnaryOp>,
    pub(super) bounds: Bounds,
    may_bound: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Role {
    /// Lowered by itself or, if elementwise, with the nodes inside it.
    Own,
    /// Computed inside the kernel of this later node, and never stored.
    Inside(NodeId),
    /// The last node of a chain.
    Chain(Chain),
}

pub(super) struct Fusion {
    pub(super) stages: Vec<Stage>,
    pub(super) roles: Vec<Role>,
    /// The sum that is all that becomes of an elementwise node, directly or after a reshape.
    pub(super) sums: HashMap<NodeId, NodeId>,
}

pub(super) fn fuse(draft: &Draft, target: Target) -> Fusion {
    let nodes = &draft.nodes;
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
            Op::Scan(ScanOp::Item { .. } | ScanOp::Carry { .. }) => Stage::Turn,
            Op::Scan(_) => Stage::Step,
            _ if written.contains(&id) => Stage::Step,
            _ => inherited.fold(own_stage(node), Stage::max),
        });
    }
    draft.outputs.iter().flatten().for_each(|&output| users[output].push(None));

    let mut fusion = Fusion { stages, roles: vec![Role::Own; nodes.len()], sums: HashMap::new() };
    for (head, node) in nodes.iter().enumerate() {
        let columns = match node.op {
            Op::MatMul | Op::Fused(Fused::Lines(_)) => node.ty.shape.len() - 1,
            Op::Conv { .. } | Op::Pool { .. } => 1,
            _ => continue,
        };
        let chain = Chain { head, columns, may_bound: target.fuses_clamp, ..Chain::default() };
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
    /// Takes in the nodes that follow, while nothing else reads them and the epilogue has room.
    fn extend_chain(&mut self, mut chain: Chain, nodes: &[Node], users: &[Vec<Option<NodeId>>]) {
        let mut members = vec![chain.head];
        let mut last = chain.head;
        while let [Some(user)] = users[last][..]
            && self.stages[user] == self.stages[last]
            && matches!(self.roles[user], Role::Own)
            && chain.take(last, &nodes[user], nodes)
        {
            members.push(user);
            last = user;
        }
        members.iter().for_each(|&member| self.roles[member] = Role::Inside(last));
        self.roles[last] = Role::Chain(chain);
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
                && matches!(self.roles[terms], Role::Own)
                && self.stages[terms] == Stage::Step
                && [terms, operand].iter().all(|&id| users[id].len() == 1)
            {
                self.sums.insert(terms, sum);
            }
        }
    }

    /// From the outputs back, a node joins the kernel that all its users are in.
    fn group_elementwise(&mut self, nodes: &[Node], users: &[Vec<Option<NodeId>>]) {
        // Per root, the instructions, and the loads and stores, if no further operand is taken in.
        let (mut lengths, mut accesses) = (vec![0; nodes.len()], vec![0; nodes.len()]);
        for (id, node) in nodes.iter().enumerate().rev() {
            let may_be_root = node.op.is_elementwise() || node.op == Op::Update;
            if !may_be_root || !matches!(self.roles[id], Role::Own) {
                continue;
            }
            let root_of = |user: &Option<NodeId>| match self.roles[(*user)?] {
                Role::Inside(root) => Some(root),
                _ => *user,
            };
            let accesses_with =
                |root: NodeId| accesses[root] - users[id].len() + node.operands.len();
            let root = users[id].first().and_then(root_of).filter(|&root| {
                lengths[root] > 0
                    && lengths[root] + node.operands.len() <= MOST_INSTRUCTIONS
                    && self.stages[root] == self.stages[id]
                    && users[id].iter().all(|user| root_of(user) == Some(root))
                    && accesses_with(root) * node.ty.shape.len() <= MOST_AXES
            });
            match root {
                Some(root) => {
                    self.roles[id] = Role::Inside(root);
                    lengths[root] += node.operands.len();
                    accesses[root] = accesses_with(root);
                }
                None => [lengths[id], accesses[id]] = [1 + node.operands.len(); 2],
            }
        }
    }
}

impl Chain {
    /// Whether the epilogue can also do what `user` does to its result so far, `last`.
    fn take(&mut self, last: NodeId, user: &Node, nodes: &[Node]) -> bool {
        if self.activation.is_some() {
            return false;
        }
        let other = user.operands.iter().copied().find(|&operand| operand != last);
        let other = other.filter(|_| matches!(user.op, Op::Binary(_)));
        let number = other.and_then(|other| filling(nodes, other));
        match (&user.op, number.filter(|x| self.may_bound && !x.is_nan()), self.bounds) {
            (Op::Binary(BinaryOp::Max), low @ Some(_), [None, None]) => self.bounds[0] = low,
            (Op::Binary(BinaryOp::Min), high @ Some(_), [_, None]) => self.bounds[1] = high,
            (.., [None, None]) => return self.take_unbounded(other, user, nodes),
            _ => return false,
        }
        true
    }

    fn take_unbounded(&mut self, other: Option<NodeId>, user: &Node, nodes: &[Node]) -> bool {
        let row = other.and_then(|other| as_row(nodes, other, self.columns));
        let is_open = self.addend.is_none();
        match (&user.op, row, self.rows) {
            (Op::Unary(op), ..) => self.activation = Some(*op),
            (Op::Binary(BinaryOp::Add), Some(_), [None, None, None]) if is_open => {
                self.rows[0] = row
            }
            (Op::Binary(BinaryOp::Mul), Some(_), [_, None, None]) if is_open => self.rows[1] = row,
            (Op::Binary(BinaryOp::Add), Some(_), [_, _, None]) if is_open => self.rows[2] = row,
            (Op::Binary(BinaryOp::Add), ..) if is_open => self.addend = other,
            _ => return false,
        }
        true
    }
}

/// The one line along the axis `columns` that a value repeats, if it is such a value.
fn as_row(nodes: &[Node], id: NodeId, columns: usize) -> Option<NodeId> {
    let row = if matches!(nodes[id].op, Op::Broadcast(_)) { nodes[id].operands[0] } else { id };
    let (whole, shape) = (&nodes[id].ty.shape, &nodes[row].ty.shape);
    let length = &shape[(columns + shape.len()).checked_sub(whole.len())?];
    (*length == whole[columns] && element_count(shape) == *length).then_some(row)
}
