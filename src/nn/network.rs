//! A sealed graph as a layer.

use super::Mode;
use super::norms::require_batches;
use crate::error::{Result, ensure, error};
use crate::graph::{Entry, Graph, GraphBuilder, Updates, Value, reachable};
use std::sync::Arc;

/// The first entry of a sealed graph, built or imported, as a layer of another. This is how a
/// model from PyTorch is trained, and how a network gets a target network.
#[derive(Clone, Debug)]
pub struct Network {
    graph: Graph,
    /// For those of the graph's that the entry needs.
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
        // A graph that trains has variables for that alone. Any other's are all the network's.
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

    /// The outputs for these inputs. The mode decides which statistics its batch norms use, and
    /// whether its dropouts drop.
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
            *output = require_batches(g, *output, first)?;
        }
        Ok(outputs)
    }

    pub(super) fn entry(&self) -> &Entry {
        &self.graph.entries()[0]
    }

    /// A hard update: gives each variable the value that it has in another network of the graph.
    #[track_caller]
    pub fn copy_from(&self, g: &mut GraphBuilder, source: &Self) -> Result<Updates> {
        self.follow(g, source, None)
    }

    /// A soft update: moves each variable this share of the way to its value in `source`.
    #[track_caller]
    pub fn move_towards(
        &self,
        g: &mut GraphBuilder,
        source: &Self,
        share: Value,
    ) -> Result<Updates> {
        let guard = g.require_finite(share, "the share of the soft update")?;
        Ok(self.follow(g, source, Some(share))?.and(guard))
    }

    #[track_caller]
    fn follow(&self, g: &mut GraphBuilder, source: &Self, share: Option<Value>) -> Result<Updates> {
        let is_alike = Arc::ptr_eq(&self.graph.structure, &source.graph.structure);
        ensure!(is_alike, InvalidArgument, "the two networks are not of one graph");
        let mut updates = Updates::default();
        for (&own, &other) in self.variables.iter().flatten().zip(source.variables.iter().flatten())
        {
            let dtype = g.dtype(own)?;
            let next = match share {
                Some(share) if dtype.is_float() => g.expr(own + (other - own) * share)?,
                // Masks and the like, which nothing writes.
                _ if dtype.size() < 8 && !dtype.is_float() => continue,
                _ => other,
            };
            updates = updates.and(g.assign(own, next)?);
        }
        Ok(updates)
    }
}
