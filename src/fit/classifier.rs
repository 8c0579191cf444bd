//! A network behind the preparation of its input, and the graphs that train and score it.

use super::input::Wanted;
use super::{Normalization, Sample};
use crate::error::{Result, ensure, error};
use crate::graph::{Composite, Graph, GraphBuilder, Op, TensorInfo, Value};
use crate::nn::{Loss, Mode, Network, Optimizer, ResNet, TrainingGraph};
use crate::onnx::{self, metadata::Skeleton};
use crate::tensor::{DType, Dim, fixed_extents};
use std::path::Path;

/// From samples to logits.
pub(super) const SCORE: &str = "score";
/// From samples, labels and the rate to the loss. If gradients accumulate, it takes no rate.
pub(super) const LEARN: &str = "learn";
/// Follows the accumulated gradients, at a rate.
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

    /// It also gives the file's [`PROPERTY`], if `fit` wrote one.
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

    /// Tells it from other models. It does not depend on where the file is, or on the release.
    pub(crate) fn identity(&self, name: &Path) -> Result<String> {
        Ok(match self {
            Self::Imported(_) => format!("onnx:{:08x}", onnx::checksum(name)?),
            Self::ResNet(_) => name.display().to_string(),
        })
    }

    /// The `[channels, height, width]` that it demands of pictures, or nothing.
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

    fn wanted(&self) -> Wanted {
        let any = Dim::named("batch");
        let Self::Imported(graph) = self else {
            let shape = vec![3.into(), "height".into(), "width".into()];
            return Wanted { name: "x".into(), dtype: DType::F32, batch: any, shape };
        };
        let input = &graph.entries()[0].inputs()[0];
        let batch = input.shape()[0].as_usize().map_or(any, Dim::from);
        let shape = input.shape()[1..].into();
        Wanted { name: input.name().into(), dtype: input.dtype(), batch, shape }
    }
}

/// It takes samples as their data set gives them.
pub(crate) struct Classifier {
    /// Its one entry has the network's own outputs.
    graph: Graph,
    /// The position of the output that scores the classes.
    output: usize,
    pub(crate) classes: usize,
    /// `None` if the samples are no bytes, or the network takes bytes itself.
    pub(crate) normalization: Option<Normalization>,
}

impl Classifier {
    /// `classes` is asked only for a network that is built here.
    pub(crate) fn new(
        architecture: Architecture,
        sample: &Sample,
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
                let outputs = copy(g, graph)?.forward(g, &[prepared], Mode::Eval)?;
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

    /// The graph of [`SCORE`] alone.
    pub(super) fn scoring(self) -> Result<Graph> {
        let mut g = GraphBuilder::new();
        let inputs = g.inputs_like(&self.graph.entries()[0])?;
        let outputs = copy(&mut g, &self.graph)?.forward(&mut g, &inputs, Mode::Eval)?;
        self.score_entry(&mut g, &inputs, &outputs)?;
        g.seal()
    }

    /// The graph of all entries. It has the only copy of the weights, and the skeleton is that of
    /// the model's file.
    pub(super) fn training(
        self,
        optimizer: &Optimizer,
        accumulates: bool,
        seed: u64,
    ) -> Result<(Graph, Skeleton)> {
        if let Some(reason) = self.graph.why_not_restorable() {
            return Err(error!(NotRestorable, "this model cannot be trained: {reason}"));
        }
        let skeleton = Skeleton::of(&self.graph, SERVE)?;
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
        Ok((graph, skeleton))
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
fn copy(g: &mut GraphBuilder, graph: &Graph) -> Result<Network> {
    match graph.why_not_restorable() {
        None => Network::new(g, "", graph),
        Some(_) => Network::frozen(g, "", graph),
    }
}

/// Of `[batch, classes]`, or the same with axes of length 1, as a last convolution leaves.
fn classes_of(output: &TensorInfo, batch: &Dim) -> Option<usize> {
    let (first, rest) = output.shape().split_first()?;
    let mut long = fixed_extents(rest)?.into_iter().filter(|&length| length != 1);
    let classes = long.next().filter(|&classes| classes > 1 && long.next().is_none());
    classes.filter(|_| first == batch && output.dtype().is_float())
}

/// The loss has a softmax of its own, and through two a network hardly learns.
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
