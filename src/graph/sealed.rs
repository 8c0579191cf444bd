//! A finished graph, and what it tells about itself.

use super::InitialWeights;
use super::state::Growth;
use super::updates::TrainingEffects;
use super::verify::{entry_conditions, verify_structure};
use super::{Condition, Naming, Node, NodeId, Origin, Type};
use crate::error::Result;
use crate::tensor::{DType, Dim};
use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static LIVE_NODES: AtomicUsize = AtomicUsize::new(0);

/// Counts the nodes of all sealed graphs that this process holds.
pub(crate) fn live_nodes() -> usize {
    LIVE_NODES.load(Relaxed)
}

/// A sealed graph with the initial values of its variables. Nothing can add a node to it.
///
/// It prints as one line per node. A [`Model`](crate::Model) keeps no reference to the initial
/// values, so drop the graph to get their memory back.
#[derive(Clone)]
pub struct Graph {
    pub(crate) structure: Arc<Structure>,
    pub(crate) initial: Arc<InitialWeights>,
}

impl Graph {
    /// The number of nodes, slots and assign ops included.
    pub fn node_count(&self) -> usize {
        self.structure.nodes.len()
    }

    /// The named functions of the graph. There is at least one.
    pub fn entries(&self) -> &[Entry] {
        &self.structure.entries
    }

    /// The weights, under the names by which checkpoints feed them.
    pub fn variables(&self) -> &[TensorInfo] {
        &self.structure.variables
    }

    /// Why restores of this graph are refused, and the cure, if they are. It still runs.
    pub fn why_not_restorable(&self) -> Option<&str> {
        self.structure.naming.why_not_restorable.as_deref()
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Graph");
        fields.field("nodes", &self.node_count()).field("entries", &self.entries());
        fields.finish_non_exhaustive()
    }
}

/// All of a graph but its weights.
pub(crate) struct Structure {
    pub(crate) nodes: Vec<Node>,
    pub(crate) variables: Vec<TensorInfo>,
    pub(crate) entries: Vec<Entry>,
    pub(crate) naming: Naming,
}

impl Structure {
    pub(super) fn new(
        nodes: Vec<Node>,
        variables: Vec<TensorInfo>,
        entries: Vec<Entry>,
        naming: Naming,
    ) -> Result<Self> {
        LIVE_NODES.fetch_add(nodes.len(), Relaxed);
        let structure = Self { nodes, variables, entries, naming };
        verify_structure(&structure)?;
        Ok(structure)
    }
}

impl Drop for Structure {
    fn drop(&mut self) {
        LIVE_NODES.fetch_sub(self.nodes.len(), Relaxed);
    }
}

/// The name and type of an input, output or variable.
#[derive(Clone)]
pub struct TensorInfo {
    pub(super) name: Arc<str>,
    pub(crate) ty: Type,
    pub(crate) node: NodeId,
    pub(super) line: &'static Location<'static>,
}

impl TensorInfo {
    /// The name by which runs or checkpoints refer to the tensor.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    /// The length of each axis, which may be a named size.
    pub fn shape(&self) -> &[Dim] {
        &self.ty.shape
    }

    /// The source line that made it or, if it was imported, that loaded its file.
    pub fn made_at(&self) -> &'static Location<'static> {
        self.line
    }
}

impl fmt::Display for TensorInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.ty)
    }
}

impl fmt::Debug for TensorInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A named function of a graph.
#[derive(Clone)]
pub struct Entry {
    name: Arc<str>,
    pub(super) inputs: Vec<TensorInfo>,
    pub(super) outputs: Vec<TensorInfo>,
    pub(super) state: Vec<TensorInfo>,
    pub(crate) next_state: Vec<TensorInfo>,
    pub(crate) growths: Vec<Growth>,
    pub(crate) updates: TrainingEffects,
    /// The conditions on a run's sizes, each with the origin of the node that needs it.
    pub(crate) conditions: Vec<(Condition, Origin)>,
}

impl Entry {
    pub(super) fn new(
        name: &str,
        inputs: Vec<TensorInfo>,
        outputs: Vec<TensorInfo>,
        updates: TrainingEffects,
        nodes: &[Node],
    ) -> Result<Self> {
        let conditions = entry_conditions(&inputs, &outputs, &updates.nodes, nodes)
            .map_err(|cause| cause.context(format_args!("entry `{name}`")))?;
        let (name, (state, next_state, growths)) = (name.into(), Default::default());
        Ok(Self { name, inputs, outputs, state, next_state, growths, updates, conditions })
    }

    /// The name by which a session or trainer selects this entry.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The tensors that a run takes, in order.
    pub fn inputs(&self) -> &[TensorInfo] {
        &self.inputs
    }

    /// The tensors that a run gives, in order.
    pub fn outputs(&self) -> &[TensorInfo] {
        &self.outputs
    }

    /// The tensors that a session keeps between runs, under the names that they had as inputs.
    pub fn state(&self) -> &[TensorInfo] {
        &self.state
    }

    /// Whether it writes variables, and so needs a [`Trainer`](crate::Trainer).
    pub fn trains(&self) -> bool {
        !self.updates.nodes.is_empty()
    }

    /// Lists the nodes from which all that a run needs is reachable.
    pub(crate) fn roots(&self) -> impl Iterator<Item = NodeId> {
        let tensors =
            [&self.inputs, &self.outputs, &self.state, &self.next_state].into_iter().flatten();
        tensors.map(|tensor| tensor.node).chain(self.updates.nodes.iter().copied())
    }

    /// Lists the named sizes of a run, possibly with repeats.
    pub(crate) fn size_names(&self) -> impl Iterator<Item = &str> {
        self.inputs.iter().chain(&self.state).flat_map(TensorInfo::shape).filter_map(Dim::name)
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |tensors: &[TensorInfo]| {
            tensors.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
        };
        write!(f, "{}({}) -> ({})", self.name, list(&self.inputs), list(&self.outputs))
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
