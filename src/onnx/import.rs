//! The walk over a model: inputs, initializers, nodes and outputs.

use super::branches::{Choices, with_valid_branches};
use super::budget::{ImportBudget, check_count, check_list_length, dim_bytes};
use super::context::NodeContext;
use super::exporters::ExportAnalysis;
use super::initializers::Initializers;
use super::partial_eval::PartialEvaluator;
use super::sizes::{FixedSizes, InputSizes, check_fixed};
use super::{ops, proto, tensors};
use crate::error::{Result, ensure, error, quoted};
use crate::graph::{Condition, Graph, GraphBuilder, InitialValue, Op, Origin, Value};
use crate::tensor::{DType, Dim, Tensor};
use prost::Message;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::panic::Location;
use std::path::Path;
use std::rc::Rc;

/// Initializers that are also listed as inputs do not count.
const MAX_INPUTS: usize = 10_000;
/// A message may show the name of a size a thousand times.
const MAX_SIZE_NAME_BYTES: usize = 1024;
/// A manifest is JSON, which takes many times its own size once it is parsed.
const MAX_MANIFEST_BYTES: usize = 16 << 20;

const OLDEST_OPSET: i64 = 7;
/// Before that opset these ops meant something else, with no attribute to show it.
const CHANGED_OPS: [&str; 4] = ["BatchNormalization", "Dropout", "PRelu", "Upsample"];

/// Begins the refusal of a run whose sizes the export did not trace.
const UNTRACED_SIZES: &str =
    "the module takes another path at these sizes, so export it again for them: this file";

/// What a name in the file stands for.
#[derive(Clone)]
pub(super) enum OnnxValue {
    Tensor(Value),
    Sequence(Rc<[Value]>),
}

impl OnnxValue {
    pub(super) fn tensor(&self) -> Result<Value> {
        match self {
            Self::Tensor(value) => Ok(*value),
            Self::Sequence(_) => Err(error!(Unsupported, "a sequence stands where a tensor must")),
        }
    }
}

pub(super) struct Importer<'a> {
    pub(super) builder: GraphBuilder,
    pub(super) evaluator: PartialEvaluator,
    pub(super) budget: ImportBudget,
    /// The number of the builder's nodes that have been charged to the budget.
    charged_nodes: usize,
    pub(super) opset: i64,
    pub(super) path: &'a Path,
    /// The names of the values that some node computes from.
    pub(super) used: HashSet<&'a str>,
    /// The names of the values that the outputs copy, and their own.
    pub(super) returned: HashSet<&'a str>,
    pub(super) choices: Choices,
    /// What runs must check beyond the nodes' own needs, each with the words that begin its refusal.
    pub(super) assumptions: Vec<(Condition, String)>,
    /// The lengths of the inputs' axes, as the file states them.
    stated_lengths: Vec<Dim>,
    pub(super) float_types: HashMap<&'a str, DType>,
    pub(super) cancellations: ops::Cancellations<'a>,
    /// The `f64` inputs as they are given, by their own names and those of their copies.
    unrounded_inputs: HashMap<&'a str, Value>,
    line: &'static Location<'static>,
    /// The main graph's names, then those of each subgraph that is being imported. An output that
    /// is not supported is an error only once it is used.
    pub(super) scopes: Vec<HashMap<&'a str, Result<OnnxValue>>>,
}

/// A point in an import to which it can be rolled back.
pub(super) struct Mark {
    nodes: usize,
    scopes: usize,
    assumptions: usize,
    why_not_trainable: Option<String>,
}

fn is_standard(domain: &str) -> bool {
    domain.is_empty() || domain == "ai.onnx"
}

pub(super) fn import(
    model: &proto::Model,
    initializers: &mut dyn Initializers,
    path: &Path,
    fixed: FixedSizes,
    line: &'static Location<'static>,
) -> Result<Graph> {
    let graph =
        model.graph.as_ref().ok_or_else(|| error!(InvalidGraph, "it holds no ONNX graph"))?;
    // A later manifest is the likelier reason for anything else that is not understood.
    check_manifest_length(model)?;
    let analysis = ExportAnalysis::new(model, graph)?;
    check_ops_are_supported(graph)?;
    let opset = model.opset_import.iter().find(|set| is_standard(&set.domain));
    let opset = opset.ok_or_else(|| error!(InvalidGraph, "it names no ONNX opset"))?.version;
    tensors::check_external_total(all_graphs(graph).flat_map(own_tensors), path)?;
    let mut importer = Importer {
        builder: GraphBuilder::new(),
        evaluator: PartialEvaluator::default(),
        budget: ImportBudget::for_file(model.encoded_len() + initializers.absent_bytes()),
        charged_nodes: 0,
        opset,
        path,
        used: used_names(graph),
        returned: returned_names(graph),
        choices: Choices::default(),
        assumptions: Vec::new(),
        stated_lengths: Vec::new(),
        float_types: HashMap::new(),
        cancellations: ops::Cancellations::new(graph),
        unrounded_inputs: HashMap::new(),
        line,
        scopes: vec![HashMap::new()],
    };

    importer.builder.naming = analysis.naming();
    importer.builder.naming.onnx_identity =
        super::identity::of_import(model, &analysis, initializers, path);
    for (position, initializer) in graph.initializers.iter().enumerate() {
        let value = initializers.value(position, initializer);
        importer.initializer(initializer, value, analysis.is_variable(initializer))?;
    }
    let is_weight = |input: &&proto::ValueInfo| importer.lookup(&input.name).is_ok();
    let inputs: Vec<_> = graph.inputs.iter().filter(|input| !is_weight(input)).collect();
    check_count(inputs.len(), MAX_INPUTS, "inputs")?;
    let is_passed_through =
        |name: &str| importer.returned.contains(name) && !importer.used.contains(name);
    let sizes = InputSizes::new(&inputs, analysis.manifest.is_some(), is_passed_through, fixed);
    let inputs = inputs.into_iter().map(|input| importer.input(input, &sizes));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    check_fixed(fixed, &importer.stated_lengths)?;
    for text in analysis.manifest.iter().flat_map(|manifest| &manifest.assumes) {
        importer.assume(text, &sizes)?;
    }
    let outputs = with_valid_branches(&mut importer, |importer| importer.main_graph(graph))?;

    importer.builder.origin = Some(Origin { line, label: Some("sealing".into()) });
    importer.builder.entry("main", &inputs, &outputs)?;
    importer.builder.seal()
}

pub(super) fn check_manifest_length(model: &proto::Model) -> Result<()> {
    let mut ours = model.metadata.iter().filter(|note| note.key.starts_with("steadygraph."));
    ensure!(
        ours.all(|note| note.value.len() <= MAX_MANIFEST_BYTES),
        Unsupported,
        "its manifest is too long: the limit is {} MiB",
        MAX_MANIFEST_BYTES >> 20
    );
    Ok(())
}

/// Lists a graph and its subgraphs at any depth.
pub(super) fn all_graphs(graph: &proto::Graph) -> impl Iterator<Item = &proto::Graph> {
    let mut graphs = vec![graph];
    std::iter::from_fn(move || {
        let graph = graphs.pop()?;
        graphs.extend(attributes(graph).filter_map(|attribute| attribute.graph.as_ref()));
        Some(graph)
    })
}

fn attributes(graph: &proto::Graph) -> impl Iterator<Item = &proto::Attribute> {
    graph.nodes.iter().flat_map(|node| &node.attributes)
}

pub(super) fn own_tensors(graph: &proto::Graph) -> impl Iterator<Item = &proto::Tensor> {
    let constants = attributes(graph).filter_map(|attribute| attribute.tensor.as_ref());
    graph.initializers.iter().chain(constants)
}

fn used_names(graph: &proto::Graph) -> HashSet<&str> {
    let mut used = HashSet::new();
    for node in graph.nodes.iter().rev() {
        let branches = node.attributes.iter().filter_map(|attribute| attribute.graph.as_ref());
        for branch in branches {
            used.extend(used_names(branch));
            used.extend(returned_names(branch));
        }
        if node.op_type != "Identity"
            || node.outputs.iter().any(|output| used.contains(output.as_str()))
        {
            used.extend(node.inputs.iter().map(String::as_str));
        }
    }
    used
}

fn returned_names(graph: &proto::Graph) -> HashSet<&str> {
    let mut names: HashSet<_> = graph.outputs.iter().map(|output| output.name.as_str()).collect();
    for node in graph.nodes.iter().rev().filter(|node| node.op_type == "Identity") {
        if node.outputs.iter().any(|output| names.contains(output.as_str())) {
            names.extend(node.inputs.iter().map(String::as_str));
        }
    }
    names
}

/// Lists all unsupported ops in one error, so that nobody has to find them one export at a time.
fn check_ops_are_supported(graph: &proto::Graph) -> Result<()> {
    let mut unsupported: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for node in all_graphs(graph).flat_map(|graph| &graph.nodes) {
        let op = match is_standard(&node.domain) {
            true if ops::find(&node.op_type).is_some() => continue,
            true => node.op_type.clone(),
            false => format!("{}.{}", node.domain, node.op_type),
        };
        unsupported.entry(op).or_default().push(node.label());
    }
    let lines: String =
        unsupported.iter().map(|(op, nodes)| format!("\n  {op}: {}", quoted(nodes))).collect();
    let is_quantized = |op: &String| {
        ["Quantize", "Dequantize", "QLinear", "Integer", "NBits"]
            .iter()
            .any(|part| op.contains(part))
    };
    let subject = match unsupported.keys().any(is_quantized) {
        true => "the model is quantized, so load the float model that it was made from; these ops",
        false => "these ops",
    };
    ensure!(lines.is_empty(), Unsupported, "{subject} are not supported:{lines}");
    Ok(())
}

impl<'a> Importer<'a> {
    /// Imports the main graph's nodes, and gives its outputs.
    fn main_graph(&mut self, graph: &'a proto::Graph) -> Result<Vec<(&'a str, Value)>> {
        for node in &graph.nodes {
            self.node(node)?;
            if let ("Identity", [from], [to]) =
                (&*node.op_type, &node.inputs[..], &node.outputs[..])
                && let Some(&input) = self.unrounded_inputs.get(from.as_str())
            {
                self.unrounded_inputs.insert(to, input);
            }
        }
        let assumptions = self.assumptions.iter().cloned().chain(self.choices.assumptions());
        let assumptions: Vec<_> = assumptions.collect();
        let named = |output: &'a proto::ValueInfo| {
            Ok((output.name.as_str(), self.output(output, &assumptions)?))
        };
        graph.outputs.iter().map(named).collect()
    }

    pub(super) fn mark(&self) -> Mark {
        Mark {
            nodes: self.builder.nodes().len(),
            scopes: self.scopes.len(),
            assumptions: self.assumptions.len(),
            why_not_trainable: self.builder.naming.why_not_trainable.clone(),
        }
    }

    /// Undoes what has been imported since. The budget stays charged, so it bounds the retries.
    pub(super) fn roll_back(&mut self, mark: &Mark) {
        self.builder.truncate(mark.nodes);
        self.evaluator.truncate(mark.nodes);
        self.cancellations.truncate(mark.nodes);
        self.charged_nodes = self.charged_nodes.min(mark.nodes);
        self.scopes.truncate(mark.scopes);
        self.assumptions.truncate(mark.assumptions);
        self.builder.naming.why_not_trainable = mark.why_not_trainable.clone();
    }

    /// Gives a named size that no input has, and that differs at each depth of subgraphs.
    pub(super) fn unused_size(&self) -> Dim {
        let taken: HashSet<&str> = self.stated_lengths.iter().filter_map(Dim::name).collect();
        let mut name = format!("iteration{}", self.scopes.len());
        while taken.contains(name.as_str()) {
            name.push('_');
        }
        Dim::named(&name)
    }

    /// Imports a branch or a body in place, and gives its outputs.
    pub(super) fn inline(
        &mut self,
        branch: &'a proto::Graph,
        inputs: &[Value],
    ) -> Result<Vec<OnnxValue>> {
        ensure!(
            inputs.len() == branch.inputs.len(),
            InvalidGraph,
            "its subgraph must take {} inputs",
            inputs.len()
        );
        let inputs = branch.inputs.iter().zip(inputs);
        let scope = inputs.map(|(info, &x)| (info.name.as_str(), Ok(OnnxValue::Tensor(x))));
        self.scopes.push(scope.collect());
        for tensor in &branch.initializers {
            let value = tensors::decode(tensor, self.path).map(InitialValue::InMemory);
            self.initializer(tensor, value, false)?;
        }
        branch.nodes.iter().try_for_each(|node| self.node(node))?;
        let outputs =
            branch.outputs.iter().map(|output| self.lookup(&output.name).cloned()).collect();
        self.scopes.pop();
        outputs
    }

    /// Adds a constant, cast to the type that it is computed in.
    pub(super) fn constant(&mut self, tensor: Tensor) -> Result<Value> {
        let dtype = tensor.dtype().computed_as();
        let constant = self.builder.constant(tensor)?;
        self.builder.cast(constant, dtype)
    }

    /// Charges the budget for the nodes that were added since the last call.
    pub(super) fn charge_new_nodes(&mut self) -> Result<()> {
        let nodes = self.builder.nodes();
        let new = &nodes[std::mem::replace(&mut self.charged_nodes, nodes.len())..];
        self.budget.charge_nodes(new)
    }

    /// An op may work on the most complex of its operands' shapes once for each of them.
    pub(super) fn charge_operands(&mut self, values: &[Value]) -> Result<()> {
        let mut largest = 0;
        for &value in values {
            let own = dim_bytes(&self.builder.node(value)?.ty.shape);
            self.budget.charge(own)?;
            largest = largest.max(own);
        }
        self.budget.charge(values.len() * (size_of::<Value>() + largest))
    }

    fn initializer(
        &mut self,
        initializer: &'a proto::Tensor,
        value: Result<InitialValue>,
        is_variable: bool,
    ) -> Result<()> {
        self.with_label(format!("initializer `{}`", initializer.name), |this| {
            this.note_type(&initializer.name, tensors::dtype(initializer.data_type.into())?);
            let value = match is_variable {
                true => this.builder.variable_from(&initializer.name, value?)?,
                false => this.constant(value?.into_tensor()?)?,
            };
            this.define(&initializer.name, Ok(OnnxValue::Tensor(value)))
        })
    }

    fn assume(&mut self, text: &str, sizes: &InputSizes) -> Result<()> {
        let condition = Condition::parse(text, &|name| sizes.is_variable(name));
        self.budget.charge(text.len())?;
        let condition = condition
            .ok_or_else(|| error!(InvalidGraph, "its manifest: `assumes` is malformed"))?;
        self.assumptions.push((condition.map_sides(|dim| sizes.fix(dim)), UNTRACED_SIZES.into()));
        Ok(())
    }

    fn input(&mut self, input: &'a proto::ValueInfo, sizes: &InputSizes) -> Result<Value> {
        self.with_label(format!("input `{}`", input.name), |this| {
            let ty =
                input.tensor_type().ok_or_else(|| error!(Unsupported, "it is not a tensor"))?;
            let shape =
                ty.shape.as_ref().ok_or_else(|| error!(Unsupported, "its rank is unknown"))?;
            let dim = |(axis, dim)| sizes.stated(&input.name, axis, dim);
            tensors::check_rank(shape.dims.len())?;
            let shape: Vec<Dim> = shape.dims.iter().enumerate().map(dim).collect();
            ensure!(
                shape.iter().filter_map(Dim::name).all(|name| name.len() <= MAX_SIZE_NAME_BYTES),
                Unsupported,
                "the name of a size is too long: the limit is {MAX_SIZE_NAME_BYTES} bytes"
            );
            this.budget.charge(dim_bytes(&shape))?;
            this.stated_lengths.extend(shape.iter().filter(|dim| dim.fixed().is_none()).cloned());
            let shape: Vec<Dim> = shape.iter().map(|dim| sizes.fix(dim)).collect();
            let dtype = tensors::dtype(ty.element.into())?;
            this.note_type(&input.name, dtype);
            let value = this.builder.input(&input.name, dtype, &shape)?;
            this.unrounded_inputs.extend((dtype == DType::F64).then_some((&*input.name, value)));
            let computed = this.builder.cast(value, dtype.computed_as())?;
            this.define(&input.name, Ok(OnnxValue::Tensor(computed))).map(|()| value)
        })
    }

    fn output(
        &mut self,
        output: &proto::ValueInfo,
        assumptions: &[(Condition, String)],
    ) -> Result<Value> {
        self.with_label(format!("output `{}`", output.name), |this| {
            let mut value = match this.unrounded_inputs.get(output.name.as_str()) {
                Some(&input) => input,
                None => this.lookup(&output.name)?.tensor()?,
            };
            // Exporters' declared shapes are unreliable, so they only help to choose a branch.
            let declared = output.tensor_type().and_then(|ty| ty.shape.as_ref());
            if let Some(declared) = declared.filter(|_| !this.choices.is_empty()) {
                let (found, stated) = (this.builder.rank(value)?, declared.dims.len());
                ensure!(
                    found == stated,
                    InvalidGraph,
                    "it has {found} axes, and declares {stated}"
                );
            }
            for (condition, subject) in assumptions {
                value = this.with_label(subject.clone(), |this| {
                    this.builder.apply(Op::Assume(condition.clone()), &[value])
                })?;
                this.charge_new_nodes()?;
            }
            this.charge_operands(&[value])?;
            let declared =
                output.tensor_type().and_then(|ty| tensors::dtype(ty.element.into()).ok());
            match declared {
                Some(dtype) if dtype.computed_as() == this.builder.dtype(value)? => {
                    this.builder.cast(value, dtype)
                }
                _ => Ok(value),
            }
        })
    }

    fn node(&mut self, node: &'a proto::Node) -> Result<()> {
        self.with_label(format!("{} `{}`", node.op_type, node.label()), |this| {
            check_list_length(node.inputs.len(), "inputs")?;
            check_list_length(node.outputs.len(), "outputs")?;
            let given = |name: &String| (!name.is_empty()).then(|| this.lookup(name).cloned());
            let inputs: Vec<_> =
                node.inputs.iter().map(|name| given(name).transpose()).collect::<Result<_>>()?;
            let values = inputs.iter().flatten().filter_map(|input| input.tensor().ok());
            this.charge_operands(&values.collect::<Vec<_>>())?;
            let outputs = match this.opset {
                OLDEST_OPSET.. => NodeContext::new(this, node, inputs).run()?,
                opset => {
                    let is_changed = CHANGED_OPS.contains(&node.op_type.as_str())
                        || (node.op_type == "Concat" && opset < 4);
                    let refusal = |cause: String| {
                        error!(
                            Unsupported,
                            "its form in opset {opset} is not supported{cause}; convert the file to \
                             opset {OLDEST_OPSET} or later with `onnx.version_converter`"
                        )
                    };
                    if is_changed {
                        return Err(refusal(String::new()));
                    }
                    let outputs = NodeContext::new(this, node, inputs).run();
                    outputs.map_err(|cause| refusal(format!(" ({cause})")))?
                }
            };
            this.charge_new_nodes()?;
            for (position, name) in
                node.outputs.iter().enumerate().filter(|(_, name)| !name.is_empty())
            {
                let op = &node.op_type;
                let missing =
                    || error!(Unsupported, "output {position} of {op}, `{name}`, is not supported");
                this.define(name, outputs.get(position).cloned().ok_or_else(missing))?;
            }
            Ok(())
        })
    }

    /// Labels the nodes that `work` adds, and its error.
    fn with_label<T>(
        &mut self,
        label: String,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let origin = Origin { line: self.line, label: Some(label.as_str().into()) };
        let outer = self.builder.origin.replace(origin);
        let outcome = work(self);
        self.builder.origin = outer;
        outcome.map_err(|cause| {
            if cause.to_string().starts_with(&label) { cause } else { cause.context(label) }
        })
    }

    fn note_type(&mut self, name: &'a str, dtype: DType) {
        self.float_types.extend(dtype.is_float().then_some((name, dtype)));
    }

    fn define(&mut self, name: &'a str, item: Result<OnnxValue>) -> Result<()> {
        let earlier = self.scopes.last_mut().and_then(|scope| scope.insert(name, item));
        ensure!(earlier.is_none(), InvalidGraph, "the file defines the name `{name}` twice");
        Ok(())
    }

    fn lookup(&self, name: &str) -> Result<&OnnxValue> {
        let found = self.scopes.iter().rev().find_map(|scope| scope.get(name));
        found
            .ok_or_else(|| error!(InvalidGraph, "`{name}` is used before it is defined"))?
            .as_ref()
            .map_err(Clone::clone)
    }
}
