//! A sealed graph as a layer.

use super::Mode;
use super::norms::require_batch_variance;
use crate::error::{Result, ensure, error};
use crate::graph::{Entry, Graph, GraphBuilder, Updates, Value, reachable};
use std::sync::Arc;

/// The first entry of a sealed graph, built or imported, as a layer of another. This is how a
/// model from PyTorch is trained, and how a network gets a target network.
#[derive(Clone, Debug)]
pub struct Network {
    graph: Graph,
    /// For each of the graph's variables, its copy in the builder if the entry needs it.
    variables: Vec<Option<Value>>,
}

impl Network {
    /// Makes its variables, with their initial values, under `prefix` and their own names.
    ///
    /// An export that is [not restorable](Graph::why_not_restorable) is refused: with its weights
    /// merged or folded, it would train as another model. So is one whose module does something in
    /// training that the file could not record.
    #[track_caller]
    pub fn new(g: &mut GraphBuilder, prefix: &str, graph: &Graph) -> Result<Self> {
        if let Some(reason) = graph.why_not_restorable() {
            return Err(error!(
                NotRestorable,
                "this model cannot be trained, only run by `Network::frozen`: {reason}"
            ));
        }
        match &graph.structure.naming.why_not_trainable {
            Some(reason) => Err(error!(Unsupported, "this model cannot be trained: {reason}")),
            None => Self::copy(g, prefix, graph),
        }
    }

    #[track_caller]
    fn copy(g: &mut GraphBuilder, prefix: &str, graph: &Graph) -> Result<Self> {
        // A graph with several entries may have variables that only training needs.
        let roots = graph.entries()[0].roots();
        let is_wanted = match graph.entries().len() {
            1 => vec![true; graph.node_count()],
            _ => reachable(&graph.structure.nodes, roots),
        };
        let variables = g.copy_variables(graph, &is_wanted, prefix)?;
        Ok(Self { graph: Graph { initial: Arc::default(), ..graph.clone() }, variables })
    }

    /// As [`new`](Self::new), with variables that no optimizer trains, as a target network's.
    #[track_caller]
    pub fn frozen(g: &mut GraphBuilder, prefix: &str, graph: &Graph) -> Result<Self> {
        let network = Self::copy(g, prefix, graph)?;
        for &variable in network.variables.iter().flatten() {
            g.naming.untrained.insert(g.variable_name(variable)?);
        }
        Ok(network)
    }

    /// Computes the outputs for these inputs. The mode decides which statistics batch norms use,
    /// and whether dropouts drop.
    #[track_caller]
    pub fn forward(
        &self,
        g: &mut GraphBuilder,
        inputs: &[Value],
        mode: Mode,
    ) -> Result<Vec<Value>> {
        let (entry, first) = (self.entry(), g.nodes().len());
        let mut outputs =
            g.copy_entry(&self.graph, entry, inputs, &self.variables, mode == Mode::Train)?;
        for output in &mut outputs {
            *output = require_batch_variance(g, *output, first)?;
        }
        Ok(outputs)
    }

    pub(super) fn entry(&self) -> &Entry {
        &self.graph.entries()[0]
    }

    /// A hard update: gives each variable the value that it has in another network of the graph.
    #[track_caller]
    pub fn copy_from(&self, g: &mut GraphBuilder, source: &Self) -> Result<Updates> {
        self.update_towards(g, source, None)
    }

    /// A soft (Polyak) update: moves each variable the fraction `tau` of the way to its value in
    /// `source`.
    #[track_caller]
    pub fn move_towards(&self, g: &mut GraphBuilder, source: &Self, tau: Value) -> Result<Updates> {
        self.update_towards(g, source, Some(tau))
    }

    #[track_caller]
    fn update_towards(
        &self,
        g: &mut GraphBuilder,
        source: &Self,
        tau: Option<Value>,
    ) -> Result<Updates> {
        let is_same_graph = Arc::ptr_eq(&self.graph.structure, &source.graph.structure);
        ensure!(is_same_graph, InvalidArgument, "the two networks are not of one graph");
        let pairs = self.variables.iter().flatten().zip(source.variables.iter().flatten());
        move_variables(g, pairs.map(|(&own, &other)| (own, other)), tau)
    }
}

/// Moves the first variable of each pair the fraction `tau` of the way to the second, or all of it.
#[track_caller]
pub(super) fn move_variables(
    g: &mut GraphBuilder,
    pairs: impl IntoIterator<Item = (Value, Value)>,
    tau: Option<Value>,
) -> Result<Updates> {
    let guard = tau.map(|tau| g.require_finite(tau, "the soft update's `tau`")).transpose()?;
    let mut updates = guard.unwrap_or_default();
    for (own, other) in pairs {
        let dtype = g.dtype(own)?;
        let next = match tau {
            // In this form a `tau` of 1 is an exact copy, and one of 0 changes nothing.
            Some(tau) if dtype.is_float() => g.expr(own * (1.0 - tau) + other * tau)?,
            // Nothing writes masks and other narrow integers, so they are already equal.
            _ if dtype.size() < 8 && !dtype.is_float() => continue,
            _ => other,
        };
        updates = updates.and(g.assign(own, next)?);
    }
    Ok(updates)
}
