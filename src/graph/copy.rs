//! Copying an entry of a sealed graph into a builder.

use super::ScanOp::{Carry, Item, Loop};
use super::{Entry, Graph, GraphBuilder, Op, Value, reachable, scans_of};
use crate::error::{Result, ensure};
use crate::tensor::Dim;
use std::collections::HashMap;

impl GraphBuilder {
    /// Adds an input with the name and type of each of the entry's.
    #[track_caller]
    pub(crate) fn inputs_like(&mut self, entry: &Entry) -> Result<Vec<Value>> {
        let mut inputs = Vec::new();
        for input in entry.inputs() {
            inputs.push(self.input(input.name(), input.dtype(), input.shape())?);
        }
        Ok(inputs)
    }

    /// Adds those variables of a graph that `is_wanted` marks by node, under a prefix, with their
    /// initial values and what is known about their names.
    #[track_caller]
    pub(crate) fn copy_variables(
        &mut self,
        graph: &Graph,
        is_wanted: &[bool],
        prefix: &str,
    ) -> Result<Vec<Option<Value>>> {
        let (naming, mut values) = (&graph.structure.naming, Vec::new());
        let named = |name: &str| [prefix, name].concat();
        for (info, initial) in graph.variables().iter().zip(graph.initial.0.iter()) {
            let copy = is_wanted[info.node]
                .then(|| self.variable_from(&named(info.name()), initial.clone()));
            self.naming.unused.extend(copy.is_none().then(|| named(info.name())));
            values.push(copy.transpose()?);
        }
        let own = &mut self.naming;
        own.ties.extend(naming.ties.iter().map(|(key, variable)| (named(key), named(variable))));
        own.unused.extend(naming.unused.iter().map(|key| named(key)));
        own.frozen.extend(naming.frozen.iter().map(|name| named(name)));
        own.may_be_infinite.extend(naming.may_be_infinite.iter().map(|name| named(name)));
        own.untrained.extend(naming.untrained.iter().map(|name| named(name)));
        own.prefixes.extend(naming.prefixes.iter().map(|wrapper| named(wrapper)));
        own.why_not_restorable =
            own.why_not_restorable.take().or(naming.why_not_restorable.clone());
        own.why_not_trainable = own.why_not_trainable.take().or(naming.why_not_trainable.clone());
        own.onnx_identity = own.onnx_identity.take().or(naming.onnx_identity.clone());
        own.may_have_lost_weights |= naming.may_have_lost_weights;
        Ok(values)
    }

    /// Computes an entry's outputs from these inputs and variables. Named sizes become those of the
    /// inputs. If `training`, batch norms use the batch's statistics, and dropout drops.
    #[track_caller]
    pub(crate) fn copy_entry(
        &mut self,
        graph: &Graph,
        entry: &Entry,
        inputs: &[Value],
        variables: &[Option<Value>],
        training: bool,
    ) -> Result<Vec<Value>> {
        let (nodes, mut scans) = (&graph.structure.nodes, HashMap::new());
        let (sizes, mut copies) = self.match_inputs(entry, inputs)?;
        let (is_needed, scan_of) = (reachable(nodes, entry.roots()), scans_of(nodes)?);
        for (id, node) in nodes.iter().enumerate().filter(|&(id, _)| is_needed[id]) {
            let operands: Vec<Value> =
                node.operands.iter().map(|operand| copies[operand]).collect();
            let mut op = node.op.clone();
            op.dims_mut()
                .into_iter()
                .for_each(|dim| *dim = dim.substitute(&|name| sizes.get(name).cloned()));
            let outer =
                node.origin.label.as_ref().map(|_| self.origin.replace(node.origin.clone()));
            let copy = match (&mut op, &operands[..]) {
                (Op::Input(_), _) => Ok(copies[&id]),
                (Op::Variable(index), _) => {
                    variables[*index].ok_or_else(|| self.invalid("a variable is missing"))
                }
                (Op::Random { shape, .. }, _) => self.uniform(shape),
                (Op::BatchNorm { epsilon, momentum }, &[_, x, weight, bias, mean, variance])
                    if training =>
                {
                    let operands = [x, weight, bias, mean, variance];
                    self.batch_norm_in_training(operands, epsilon.get(), momentum.get())
                }
                (Op::Dropout(_), _) if training && scan_of[id].is_some() => {
                    Err(self.invalid("a dropout inside a scan cannot be trained"))
                }
                (Op::Dropout(probability), &[x]) if training => {
                    self.apply_dropout(x, probability.get())
                }
                (Op::SelectByMode, &[_, in_training]) if training => Ok(in_training),
                (Op::Scan(_), _) if self.open_scan.is_some() => {
                    Err(self.invalid("scans do not nest"))
                }
                (Op::Scan(Item { scan } | Carry { scan, .. } | Loop { scan, .. }), _) => {
                    *scan = *scans.entry(*scan).or_insert(self.nodes().len());
                    self.apply(op, &operands)
                }
                _ => self.apply(op, &operands),
            };
            outer.into_iter().for_each(|outer| self.origin = outer);
            copies.insert(id, copy?);
        }
        Ok(entry.outputs().iter().map(|output| copies[&output.node]).collect())
    }

    /// Gives what each of the entry's named sizes stands for, and the value for each of its input
    /// nodes.
    #[track_caller]
    fn match_inputs(
        &mut self,
        entry: &Entry,
        inputs: &[Value],
    ) -> Result<(HashMap<String, Dim>, HashMap<usize, Value>)> {
        let is_plain = entry.state().is_empty() && !entry.trains();
        ensure!(is_plain, Unsupported, "{entry} has state or updates, and cannot be called");
        let count = inputs.len();
        self.require(count == entry.inputs().len(), format_args!("{entry} got {count} input(s)"))?;
        let (mut sizes, mut values) = (HashMap::new(), HashMap::new());
        for (info, &input) in entry.inputs().iter().zip(inputs) {
            for (dim, given) in info.shape().iter().zip(self.shape(input)?) {
                if let Some(name) = dim.name() {
                    sizes.entry(name.into()).or_insert(given);
                }
            }
        }
        for (info, &input) in entry.inputs().iter().zip(inputs) {
            let substitute = |dim: &Dim| dim.substitute(&|name| sizes.get(name).cloned());
            let shape: Vec<Dim> = info.shape().iter().map(substitute).collect();
            let given = self.node(input)?.ty.clone();
            let agree =
                |(a, b): (&Dim, &Dim)| (a - b).fixed().is_none_or(|difference| difference == 0);
            if given.dtype != info.dtype()
                || given.shape.len() != shape.len()
                || !given.shape.iter().zip(&shape).all(agree)
            {
                return Err(self.invalid(format_args!("{entry} got {given} for `{}`", info.name())));
            }
            values.insert(info.node, self.broadcast(input, &shape)?);
        }
        Ok((sizes, values))
    }
}

impl Graph {
    /// Copies the entries that write nothing, with the variables that they read. Checkpoints of the
    /// whole graph restore into the copy.
    pub(crate) fn without_training(&self) -> Result<Graph> {
        let entries: Vec<&Entry> = self.entries().iter().filter(|entry| !entry.trains()).collect();
        if entries.len() == self.entries().len() {
            return Ok(self.clone());
        }
        ensure!(
            !entries.is_empty(),
            InvalidArgument,
            "every entry writes variables, which takes a `Trainer`"
        );
        self.with_only_entries(&entries)
    }

    pub(crate) fn with_only_entries(&self, entries: &[&Entry]) -> Result<Graph> {
        let mut builder = GraphBuilder::new();
        let is_needed =
            reachable(&self.structure.nodes, entries.iter().flat_map(|entry| entry.roots()));
        let variables = builder.copy_variables(self, &is_needed, "")?;
        builder.naming.unused.retain(|key| !key.starts_with(super::RESERVED));
        for entry in entries {
            let inputs = builder.inputs_like(entry)?;
            let outputs = builder.copy_entry(self, entry, &inputs, &variables, false)?;
            let named: Vec<_> =
                entry.outputs().iter().map(|output| output.name()).zip(outputs).collect();
            builder.entry(entry.name(), &inputs, &named)?;
        }
        builder.seal()
    }
}
