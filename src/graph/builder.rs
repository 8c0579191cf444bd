//! The only way to add nodes: a builder that sealing consumes.

use super::sealed::{Entry, Graph, Structure, TensorInfo};
use super::updates::TrainingEffects;
use super::{InitialValue, Naming, Node, NodeId, Op, Origin, Scalar, Type, Updates, is_under};
use crate::error::{Error, Result, ensure, error};
use crate::memory::check_room;
use crate::tensor::{DType, Dim, Tensor, shape_of};
use smallvec::SmallVec;
use std::collections::HashMap;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Writes a shape that mixes numbers and named sizes: `shape!["batch", 4]`.
#[macro_export]
macro_rules! shape {
    ($($dim:expr),* $(,)?) => { &[$(<$crate::Dim as ::core::convert::From<_>>::from($dim)),*] };
}

/// A tensor in a graph that is being built. Its operators and methods make a [formula](super::Expr).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    builder: BuilderId,
    pub(crate) node: NodeId,
}

/// Builds a [`Graph`]. Every node remembers the source line that made it.
///
/// Elementwise ops broadcast as in NumPy, and a negative axis counts from the end. Most ops can
/// also be written as operators and chains, with numbers as operands: see [`expr`](Self::expr).
///
/// ```
/// use steadygraph::{DType, GraphBuilder, Tensor, shape};
///
/// let mut builder = GraphBuilder::new();
/// let obs = builder.input("obs", DType::F32, shape!["batch", 2])?;
/// let weight = builder.variable("weight", Tensor::new(&[1f32, 0.0, 0.0, -1.0], &[2, 2])?)?;
/// let hidden = builder.linear(obs, weight, None)?;
/// let logits = builder.tanh(hidden)?;
/// builder.entry("act", &[obs], &[("logits", logits)])?;
/// let graph = builder.seal()?;
/// assert_eq!(graph.variables()[0].name(), "weight");
/// # Ok::<(), steadygraph::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct GraphBuilder {
    id: BuilderId,
    nodes: Vec<Node>,
    pub(super) variables: Vec<(TensorInfo, InitialValue)>,
    pub(super) variables_by_name: HashMap<Arc<str>, Value>,
    entries: Vec<Entry>,
    /// If set, new nodes name this in place of their caller's line. An importer sets it to the
    /// node's name in the file.
    pub(crate) origin: Option<Origin>,
    /// What is known about the variables beyond their types, such as what a model's file says.
    pub(crate) naming: Naming,
    pub(super) open_scan: Option<usize>,
    pub(super) random_streams: u64,
    /// Updates that a training entry also makes if it needs the node, as a batch norm's to its
    /// running statistics.
    pub(super) implied_updates: Vec<(NodeId, Updates)>,
    /// The seed of the layers' initial weights, and of a trainer's random draws.
    pub(crate) seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct BuilderId(u64);

impl Default for BuilderId {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl GraphBuilder {
    /// Starts an empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts an empty graph whose [layers](crate::nn) draw their initial weights from this seed in
    /// place of 0. A [`Trainer`](crate::Trainer) of the graph seeds its random draws with it too.
    pub fn with_seed(seed: u64) -> Self {
        Self { seed, ..Self::new() }
    }

    /// Adds a tensor that each run supplies.
    #[track_caller]
    pub fn input(&mut self, name: &str, dtype: DType, shape: &[Dim]) -> Result<Value> {
        let ty = Type { dtype, shape: shape.into() };
        ty.check_size().map_err(|cause| cause.context(format_args!("input `{name}`")))?;
        Ok(self.declare(Op::Input(name.into()), ty))
    }

    /// Adds a weight, which restores replace by name. A float of any width is kept as `f32`.
    #[track_caller]
    pub fn variable(&mut self, name: &str, initial: Tensor) -> Result<Value> {
        self.variable_from(name, InitialValue::InMemory(initial))
    }

    #[track_caller]
    pub(crate) fn variable_from(&mut self, name: &str, initial: InitialValue) -> Result<Value> {
        let ty = Type { dtype: initial.dtype().computed_as(), shape: shape_of(initial.shape()) };
        ty.check_size().map_err(|cause| cause.context(format_args!("variable `{name}`")))?;
        let is_new = !self.variables_by_name.contains_key(name);
        ensure!(is_new, InvalidGraph, "there is already a variable `{name}`");
        let value = self.declare(Op::Variable(self.variables.len()), ty);
        self.variables_by_name.insert(name.into(), value);
        self.variables.push((self.info(name, value)?, initial));
        Ok(value)
    }

    /// Keeps optimizers from training the variables under a name, such as `encoder` for
    /// `encoder.0.weight`, where `*` stands for any text. They are still saved and restored. Call
    /// it before `minimize`.
    pub fn freeze(&mut self, name: &str) -> Result<()> {
        let names = self.variables.iter().map(|(info, _)| info.name());
        let under = Vec::from_iter(names.filter(|full| is_under(name, full)).map(String::from));
        ensure!(!under.is_empty(), InvalidArgument, "there is no variable under `{name}`");
        self.naming.untrained.extend(under);
        Ok(())
    }

    /// The variables so far, with their names.
    pub fn variables(&self) -> Vec<(String, Value)> {
        self.variables.iter().map(|(info, _)| (info.name().into(), self.value(info.node))).collect()
    }

    /// Adds a tensor that never changes. It is in no checkpoint, and the compiler may fold it.
    #[track_caller]
    pub fn constant(&mut self, tensor: Tensor) -> Result<Value> {
        self.apply(Op::Constant(Arc::new(tensor)), &[])
    }

    /// Adds a constant with no axes and the element type of `like`.
    #[track_caller]
    pub fn scalar_like(&mut self, like: Value, number: f64) -> Result<Value> {
        let dtype = self.dtype(like)?;
        let scalar = match dtype.is_float() {
            true => Scalar::Float(number as f32),
            false => Scalar::Int(number as i64),
        };
        self.scalar(scalar, dtype)
    }

    #[track_caller]
    pub(super) fn scalar(&mut self, scalar: Scalar, dtype: DType) -> Result<Value> {
        self.constant(Tensor::filled(dtype, &[], |bytes| {
            scalar.write(dtype, bytes);
            Ok(())
        })?)
    }

    /// The value that a dimension has in each run, as an `i64` with no axes.
    #[track_caller]
    pub fn size(&mut self, dim: impl Into<Dim>) -> Result<Value> {
        self.apply(Op::Size(dim.into()), &[])
    }

    /// `0, 1, 2, ..` up to but not including `length`, as `i64`.
    #[track_caller]
    pub fn iota(&mut self, length: impl Into<Dim>) -> Result<Value> {
        self.apply(Op::Iota(length.into()), &[])
    }

    /// The type of a value's elements.
    pub fn dtype(&self, value: Value) -> Result<DType> {
        Ok(self.node(value)?.ty.dtype)
    }

    /// The shape of a value.
    pub fn shape(&self, value: Value) -> Result<Vec<Dim>> {
        Ok(self.node(value)?.ty.shape.to_vec())
    }

    /// Names a function of the graph, with its inputs in the order that a run passes them.
    /// Entries share the variables. The first is the one that sessions run unless told otherwise.
    #[track_caller]
    pub fn entry(&mut self, name: &str, inputs: &[Value], outputs: &[(&str, Value)]) -> Result<()> {
        ensure!(!outputs.is_empty(), InvalidGraph, "entry `{name}`: it has no output");
        let effects = TrainingEffects { seed: self.seed, ..TrainingEffects::default() };
        self.add_entry(name, inputs, outputs, effects)
    }

    pub(super) fn add_entry(
        &mut self,
        name: &str,
        inputs: &[Value],
        outputs: &[(&str, Value)],
        updates: TrainingEffects,
    ) -> Result<()> {
        let taken = self.entries.iter().any(|entry| entry.name() == name);
        ensure!(!taken, InvalidGraph, "there is already an entry `{name}`");
        let input_info = |&value: &Value| match &self.node(value)?.op {
            Op::Input(input) => self.info(input, value),
            op => Err(error!(InvalidGraph, "entry `{name}` lists {op} among its inputs")),
        };
        let inputs = inputs.iter().map(input_info).collect::<Result<_>>()?;
        let outputs = outputs.iter().map(|&(output, value)| self.info(output, value));
        let entry =
            Entry::new(name, inputs, outputs.collect::<Result<_>>()?, updates, &self.nodes)?;
        self.entries.push(entry);
        Ok(())
    }

    /// Gives each variable one placeholder slot and one assign op, checks the graph, and ends the
    /// building. Every later restore only feeds those slots, so it cannot add a node:
    ///
    /// ```compile_fail,E0382
    /// # use steadygraph::{DType, GraphBuilder, shape};
    /// let mut builder = GraphBuilder::new();
    /// let x = builder.input("x", DType::F32, shape![2])?;
    /// builder.entry("main", &[x], &[("y", x)])?;
    /// let graph = builder.seal()?;
    /// builder.tanh(x)?; // The builder is gone, and a `Graph` has no method that adds a node.
    /// # Ok::<(), steadygraph::Error>(())
    /// ```
    #[track_caller]
    pub fn seal(mut self) -> Result<Graph> {
        ensure!(!self.entries.is_empty(), InvalidGraph, "a graph needs an entry; call `entry`");
        let (variables, initial): (Vec<_>, _) =
            std::mem::take(&mut self.variables).into_iter().unzip();
        for (index, variable) in variables.iter().enumerate() {
            let slot = self.declare(Op::Slot(index), variable.ty.clone());
            self.apply(Op::Assign, &[self.value(variable.node), slot])?;
        }
        let structure = Structure::new(self.nodes, variables, self.entries, self.naming)?;
        Ok(Graph {
            structure: Arc::new(structure),
            initial: Arc::new(super::InitialWeights(initial)),
        })
    }

    /// Adds a primitive, if its operands have the types and shapes that it needs.
    #[track_caller]
    pub(crate) fn apply(&mut self, op: Op, operands: &[Value]) -> Result<Value> {
        let types = operands.iter().map(|&value| Ok(&self.node(value)?.ty));
        let types = types.collect::<Result<Vec<&Type>>>()?;
        let origin = self.origin();
        let (ty, _) = op.infer(&types).map_err(|cause| cause.context(&origin))?;
        // A failed allocation would abort, so check first for room for the node's own allocations,
        // and for the list of nodes if that is about to double.
        let moved = if self.nodes.len() == self.nodes.capacity() { self.nodes.len() } else { 0 };
        check_room((2 + moved) * size_of::<Node>())?;
        let operands = operands.iter().map(|value| value.node).collect();
        Ok(self.push(Node { op, operands, ty, origin }))
    }

    /// Makes an error that names the caller's line, or the imported node.
    #[track_caller]
    pub(crate) fn invalid(&self, message: impl std::fmt::Display) -> Error {
        error!(InvalidGraph, "{}: {message}", self.origin())
    }

    /// Fails with that error unless the condition holds.
    #[track_caller]
    pub(crate) fn require(&self, holds: bool, message: impl std::fmt::Display) -> Result<()> {
        if holds { Ok(()) } else { Err(self.invalid(message)) }
    }

    #[track_caller]
    pub(crate) fn axis(&self, axis: isize, rank: usize) -> Result<usize> {
        let resolved = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis as usize) };
        match resolved {
            Some(resolved) if resolved < rank => Ok(resolved),
            _ => Err(self.invalid(format_args!("axis {axis} is not among {rank} axes"))),
        }
    }

    pub(crate) fn rank(&self, value: Value) -> Result<usize> {
        Ok(self.node(value)?.ty.shape.len())
    }

    pub(crate) fn node(&self, value: Value) -> Result<&Node> {
        ensure!(value.builder == self.id, InvalidGraph, "the value belongs to another builder");
        Ok(&self.nodes[value.node])
    }

    pub(crate) fn value(&self, node: NodeId) -> Value {
        Value { builder: self.id, node }
    }

    #[track_caller]
    pub(crate) fn variable_name(&self, variable: Value) -> Result<String> {
        match &self.node(variable)?.op {
            Op::Variable(index) => Ok(self.variables[*index].0.name().into()),
            op => Err(self.invalid(format_args!("{op} is not a variable"))),
        }
    }

    pub(crate) fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Removes the nodes after the first `count`, none of which may be a variable or in an entry.
    #[cfg(feature = "onnx")]
    pub(crate) fn truncate(&mut self, count: usize) {
        self.nodes.truncate(count);
        self.open_scan = self.open_scan.filter(|&scan| scan < count);
    }

    #[cfg(feature = "onnx")]
    pub(crate) fn is_in_scan(&self) -> bool {
        self.open_scan.is_some()
    }

    fn info(&self, name: &str, value: Value) -> Result<TensorInfo> {
        let Node { ty, origin, .. } = self.node(value)?;
        Ok(TensorInfo { name: name.into(), ty: ty.clone(), node: value.node, line: origin.line })
    }

    #[track_caller]
    pub(crate) fn origin(&self) -> Origin {
        self.origin.clone().unwrap_or(Origin { line: Location::caller(), label: None })
    }

    /// Runs `build` so that its nodes and errors name `origin` in place of their caller's line.
    pub(crate) fn with_origin<T>(
        &mut self,
        origin: Origin,
        build: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let outer = self.origin.replace(origin);
        let built = build(self);
        self.origin = outer;
        built
    }

    #[track_caller]
    fn declare(&mut self, op: Op, ty: Type) -> Value {
        self.push(Node { op, operands: SmallVec::new(), ty, origin: self.origin() })
    }

    fn push(&mut self, node: Node) -> Value {
        self.nodes.push(node);
        Value { builder: self.id, node: self.nodes.len() - 1 }
    }
}
