//! A network with its input's preprocessing in front, and the graphs that train and score it.

use super::input::ModelInput;
use super::{Normalization, SampleType};
use crate::error::{Result, ensure, error};
use crate::graph::{Composite, Graph, GraphBuilder, Op, TensorInfo, Value};
use crate::nn::{Loss, Mode, Network, Optimizer, ResNet, TrainingGraph};
use crate::onnx::{self, metadata::ModelTemplate};
use crate::tensor::{DType, Dim, fixed_extents};
use std::path::Path;

/// The entry from samples to logits.
pub(super) const SCORE: &str = "score";
/// The entry from samples, labels and the learning rate to the loss. If gradients accumulate, it
/// takes no rate.
pub(super) const LEARN: &str = "learn";
/// The entry that takes a learning rate and applies the accumulated gradients.
pub(super) const STEP: &str = "step";
const SERVE: &str = "classify";
/// The key of the run's card in the model's file.
pub(super) const PROPERTY: &str = "steadygraph.classifier";

type MakeResNet = fn(&mut GraphBuilder, &str, usize) -> Result<ResNet>;

/// What a user names as the model.
pub(crate) enum Architecture {
    ResNet(MakeResNet),
    Imported(Graph),
}

impl Architecture {
    /// The ResNets' last layer.
    pub(crate) const HEAD: &str = "fc";

    /// Opens a built-in model or a file, and also gives the file's [`PROPERTY`] if `fit` wrote one.
    pub(crate) fn open(name: &Path) -> Result<(Self, Option<String>)> {
        match name.to_str() {
            Some("resnet18") => return Ok((Self::ResNet(ResNet::resnet18), None)),
            Some("resnet50") => return Ok((Self::ResNet(ResNet::resnet50), None)),
            _ => ensure!(
                name.exists(),
                NotFound,
                "there is no file {}, and the built-in models are resnet18 and resnet50",
                name.display()
            ),
        }
        let (graph, property) = onnx::metadata::load_with_property(name, PROPERTY)?;
        let entry = &graph.entries()[0];
        ensure!(
            matches!(entry.inputs(), [input] if !input.shape().is_empty()),
            Unsupported,
            "a classifier has one input, for a batch of samples, and {} is {entry}",
            name.display()
        );
        Ok((Self::Imported(graph), property))
    }

    /// Gives a text that identifies the model. It does not depend on where the file is, or on the
    /// release.
    pub(crate) fn identity(&self, name: &Path) -> Result<String> {
        Ok(match self {
            Self::Imported(_) => format!("onnx:{:08x}", onnx::checksum(name)?),
            Self::ResNet(_) => name.display().to_string(),
        })
    }

    /// Gives the `[channels, height, width]` that the model needs pictures to have, or nothing if
    /// it takes any size.
    pub(crate) fn picture_shape(&self) -> Vec<usize> {
        let mut shape = fixed_extents(&self.wanted().shape).unwrap_or_default().to_vec();
        if matches!(shape[..], [height, _, channels] if channels < height) {
            shape.rotate_right(1);
        }
        shape
    }

    /// The size of a batch, if the model was exported for just one.
    pub(crate) fn fixed_batch(&self) -> Option<usize> {
        self.wanted().batch.as_usize()
    }

    /// A file says nothing of what it was trained on, so it gets what `ToTensor` gives.
    pub(crate) fn normalization(&self) -> Normalization {
        match self {
            Self::ResNet(_) => Normalization::imagenet(),
            Self::Imported(_) => Normalization::Unit,
        }
    }

    fn wanted(&self) -> ModelInput {
        let any = Dim::named("batch");
        let Self::Imported(graph) = self else {
            let shape = vec![3.into(), "height".into(), "width".into()];
            return ModelInput { name: "x".into(), dtype: DType::F32, batch: any, shape };
        };
        let input = &graph.entries()[0].inputs()[0];
        let batch = input.shape()[0].as_usize().map_or(any, Dim::from);
        let shape = input.shape()[1..].into();
        ModelInput { name: input.name().into(), dtype: input.dtype(), batch, shape }
    }
}

/// A network that takes samples as their data set gives them.
pub(crate) struct Classifier {
    /// The graph's one entry has the network's own outputs.
    graph: Graph,
    /// The position of the output that scores the classes.
    output: usize,
    pub(crate) classes: usize,
    /// This is `None` if the samples are not bytes, or if the network takes bytes itself.
    pub(crate) normalization: Option<Normalization>,
}

impl Classifier {
    /// `classes` is called only for a built-in network.
    pub(crate) fn new(
        architecture: Architecture,
        sample: &SampleType,
        normalization: Normalization,
        classes: impl FnOnce() -> Result<usize>,
        seed: u64,
    ) -> Result<Self> {
        let (mut builder, wanted) = (GraphBuilder::with_seed(seed), architecture.wanted());
        let g = &mut builder;
        let x = g.input(&wanted.name, sample.dtype, &wanted.batched(&sample.shape))?;
        let prepared = wanted.prepare(g, x, sample, &normalization)?;
        let outputs = match &architecture {
            Architecture::ResNet(make) => {
                vec![("logits", make(g, "", classes()?)?.forward(g, prepared, Mode::Eval)?)]
            }
            Architecture::Imported(graph) => {
                let outputs = as_layer(g, graph)?.forward(g, &[prepared], Mode::Eval)?;
                graph.entries()[0].outputs().iter().map(TensorInfo::name).zip(outputs).collect()
            }
        };
        g.entry(SERVE, &[x], &outputs)?;
        let graph = builder.seal()?;

        let entry = &graph.entries()[0];
        let scores = |(position, output)| Some((position, classes_of(output, &wanted.batch)?));
        let (output, classes) =
            entry.outputs().iter().enumerate().find_map(scores).ok_or_else(|| {
                let rule = "a classifier gives a float for each of two or more classes";
                error!(Unsupported, "{rule}, and this model is {entry}")
            })?;
        let normalization = wanted.normalizes(sample).then_some(normalization);
        Ok(Self { graph, output, classes, normalization })
    }

    pub(super) fn scoring(self) -> Result<Graph> {
        let mut g = GraphBuilder::new();
        let inputs = g.inputs_like(&self.graph.entries()[0])?;
        let outputs = as_layer(&mut g, &self.graph)?.forward(&mut g, &inputs, Mode::Eval)?;
        self.score_entry(&mut g, &inputs, &outputs)?;
        g.seal()
    }

    /// Builds the graph with all entries, which has the only copy of the weights. The template is
    /// for writing the model's file.
    pub(super) fn training(
        self,
        optimizer: &Optimizer,
        accumulates: bool,
        seed: u64,
    ) -> Result<(Graph, ModelTemplate)> {
        if let Some(reason) = self.graph.why_not_restorable() {
            return Err(error!(NotRestorable, "this model cannot be trained: {reason}"));
        }
        let template = ModelTemplate::of(&self.graph, SERVE)?;
        let mut graph = TrainingGraph::new(&self.graph, seed)?;
        let outputs = graph.forward(Mode::Eval)?;
        self.score_entry(&mut graph.builder, &graph.inputs, &outputs)?;
        let outputs = graph.forward(Mode::Train)?;
        let logits = self.logits(&mut graph.builder, &outputs)?;
        let loss = graph.loss(Loss::CrossEntropy, logits)?;
        let graph = match accumulates {
            true => graph.accumulate(LEARN, STEP, loss, optimizer)?,
            false => graph.minimize(LEARN, loss, optimizer)?,
        };
        Ok((graph, template))
    }

    fn score_entry(&self, g: &mut GraphBuilder, inputs: &[Value], outputs: &[Value]) -> Result<()> {
        let logits = self.logits(g, outputs)?;
        g.entry(SCORE, inputs, &[("logits", logits)])
    }

    /// Makes `f32[batch, classes]` of the network's outputs.
    fn logits(&self, g: &mut GraphBuilder, outputs: &[Value]) -> Result<Value> {
        let output = outputs[self.output];
        let shape = [g.shape(output)?.remove(0), self.classes.into()];
        g.expr(before_softmax(g, output).unwrap_or(output).cast(DType::F32).reshape(&shape))
    }
}

/// A model that cannot be trained can still be scored.
fn as_layer(g: &mut GraphBuilder, graph: &Graph) -> Result<Network> {
    match graph.why_not_restorable() {
        None => Network::new(g, "", graph),
        Some(_) => Network::frozen(g, "", graph),
    }
}

/// Counts the classes of an output that is `[batch, classes]`, or the same with axes of length 1,
/// as a last convolution leaves.
fn classes_of(output: &TensorInfo, batch: &Dim) -> Option<usize> {
    let (first, rest) = output.shape().split_first()?;
    let mut long = fixed_extents(rest)?.into_iter().filter(|&length| length != 1);
    let classes = long.next().filter(|&classes| classes > 1 && long.next().is_none());
    classes.filter(|_| first == batch && output.dtype().is_float())
}

/// Finds the logits of a model that ends in a softmax. The loss has a softmax of its own, and
/// through two a network hardly learns.
fn before_softmax(g: &GraphBuilder, output: Value) -> Option<Value> {
    let node = g.node(output).ok()?;
    match node.op {
        Op::Composite(Composite::Softmax) => Some(g.value(node.operands[1])),
        // The classes are the only long axis of a sample, so these move nothing.
        Op::Assume(_) | Op::Reshape(_) | Op::Cast(_) => {
            before_softmax(g, g.value(node.operands[0]))
        }
        _ => None,
    }
}
