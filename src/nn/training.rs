//! The graph that trains a whole network, as `fit`, `bench` and Python's `Trainer` need it.

use super::network::move_variables;
use super::{Mode, Network, Optimizer, cross_entropy, huber, mse};
use crate::error::{Result, ensure, error};
use crate::graph::{Graph, GraphBuilder, Origin, TensorInfo, Value};
use crate::tensor::DType;

const TARGET: &str = "steadygraph.target";
const TAU: &str = "steadygraph.tau";
const LEARNING_RATE: &str = "steadygraph.rate";

/// How a prediction is compared with its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// [`mse`]
    Mse,
    /// [`huber`], with a `delta` of 1.
    Huber,
    /// [`cross_entropy`], whose target is a label for each row of logits.
    CrossEntropy,
}

/// Builds a graph around a network, whose variables keep their names. Its training entry takes the
/// network's inputs, then the target if there is one, then the learning rate, and gives `loss`.
///
/// Its users wrote no Rust, so its errors name the model, the loss or the optimizer in place of a
/// source line.
#[derive(Debug)]
pub struct TrainingGraph {
    pub(crate) builder: GraphBuilder,
    pub(crate) inputs: Vec<Value>,
    network: Network,
    target: Option<Value>,
}

impl TrainingGraph {
    /// Starts with the network's variables and inputs. Dropout draws from `seed`.
    pub fn new(network: &Graph, seed: u64) -> Result<Self> {
        let mut builder = GraphBuilder::with_seed(seed);
        let g = labelled(&mut builder, "the model");
        let inputs = g.inputs_like(&network.entries()[0])?;
        let network = Network::new(g, "", network)?;
        Ok(Self { builder, inputs, network, target: None })
    }

    /// Gives the network's outputs, in this mode.
    pub fn forward(&mut self, mode: Mode) -> Result<Vec<Value>> {
        self.network.forward(labelled(&mut self.builder, "the model"), &self.inputs, mode)
    }

    /// Adds an entry that gives all of the network's outputs in eval mode, under their own names.
    pub fn eval_entry(&mut self, name: &str) -> Result<()> {
        let values = self.forward(Mode::Eval)?;
        let names = self.network.entry().outputs().iter().map(TensorInfo::name);
        self.builder.entry(name, &self.inputs, &Vec::from_iter(names.zip(values)))
    }

    /// Adds the input for the target, and gives the loss of `prediction` against it.
    pub fn loss(&mut self, loss: Loss, prediction: Value) -> Result<Value> {
        let g = labelled(&mut self.builder, "the loss");
        let prediction = g.cast(prediction, DType::F32)?;
        let (mut shape, mut dtype) = (g.shape(prediction)?, DType::F32);
        if loss == Loss::CrossEntropy {
            shape.pop();
            dtype = DType::I64;
        }
        let target = *self.target.insert(g.input(TARGET, dtype, &shape)?);
        match loss {
            Loss::Mse => mse(g, prediction, target),
            Loss::Huber => huber(g, prediction, target, 1.0),
            Loss::CrossEntropy => cross_entropy(g, prediction, target),
        }
    }

    /// Adds the entry that takes one step down `loss`, and seals the graph.
    pub fn minimize(mut self, entry: &str, loss: Value, optimizer: &Optimizer) -> Result<Graph> {
        self.step_entry(entry, &[("loss", loss)], optimizer)?;
        self.seal()
    }

    /// Adds an entry that gives `outputs`, and takes one step down the first of them.
    pub fn step_entry(
        &mut self,
        entry: &str,
        outputs: &[(&str, Value)],
        optimizer: &Optimizer,
    ) -> Result<()> {
        let g = labelled(&mut self.builder, "the optimizer");
        let &(_, loss) = outputs.first().ok_or_else(|| g.invalid("there is no loss"))?;
        let (loss, lr) = (g.reshape(loss, &[])?, g.input(LEARNING_RATE, DType::F32, &[])?);
        let step = optimizer.minimize(g, loss, lr)?;
        let inputs = Vec::from_iter(self.inputs.iter().copied().chain(self.target).chain([lr]));
        g.training_entry(entry, &inputs, outputs, step)
    }

    /// Adds an entry that takes `tau`, and moves the variables under each first name that fraction
    /// of the way to those under the second. No optimizer that is added later trains them.
    pub fn target_entry(&mut self, entry: &str, targets: &[(String, String)]) -> Result<()> {
        let g = labelled(&mut self.builder, "the targets");
        let (variables, mut pairs) = (g.variables(), Vec::new());
        for (target, source) in targets {
            let [own, others] = [target, source].map(|prefix| variables_under(&variables, prefix));
            ensure!(!own.is_empty(), InvalidArgument, "there is no variable under `{target}`");
            for &(rest, variable) in &own {
                let name = format!("{}{rest}", source.trim_end_matches('.'));
                let found =
                    others.iter().find(|other| other.0 == rest).filter(|it| it.1 != variable);
                let &(_, other) = found.ok_or_else(|| {
                    error!(
                        InvalidArgument,
                        "`{target}` is no copy of `{source}`: there is no other `{name}`"
                    )
                })?;
                let is_alike = g.node(variable)?.ty == g.node(other)?.ty;
                ensure!(is_alike, InvalidArgument, "`{target}` has another shape for `{name}`");
                pairs.push((variable, other));
            }
            g.freeze(target)?;
        }
        let tau = g.input(TAU, DType::F32, &[])?;
        let updates = move_variables(g, pairs, Some(tau))?;
        g.training_entry(entry, &[tau], &[], updates)
    }

    /// Ends the building.
    pub fn seal(self) -> Result<Graph> {
        self.builder.seal()
    }

    /// As [`minimize`](Self::minimize), but `add_entry` only accumulates a batch's gradients, and
    /// takes no learning rate. `step_entry` takes just the rate, and steps.
    pub fn accumulate(
        mut self,
        add_entry: &str,
        step_entry: &str,
        loss: Value,
        optimizer: &Optimizer,
    ) -> Result<Graph> {
        let g = labelled(&mut self.builder, "the optimizer");
        let lr = g.input(LEARNING_RATE, DType::F32, &[])?;
        let parts = optimizer.accumulate(g, loss, lr)?;
        self.inputs.extend(self.target);
        g.training_entry(add_entry, &self.inputs, &[("loss", loss)], parts.add)?;
        g.training_entry(step_entry, &[lr], &[], parts.step)?;
        self.builder.seal()
    }
}

/// The variables under a prefix, each with the rest of its name.
fn variables_under<'a>(variables: &'a [(String, Value)], prefix: &str) -> Vec<(&'a str, Value)> {
    let under = variables.iter().filter_map(|(name, variable)| {
        let rest = name.strip_prefix(prefix.trim_end_matches('.'))?;
        (rest.is_empty() || rest.starts_with(['.', '/'])).then_some((rest, *variable))
    });
    under.collect()
}

/// Makes later nodes and their errors name `label` as their origin.
fn labelled<'a>(g: &'a mut GraphBuilder, label: &str) -> &'a mut GraphBuilder {
    g.origin = Some(Origin { label: Some(label.into()), ..g.origin() });
    g
}
